//! Experts that follow a routing which was read back to the host. A rank runs only the pairs whose expert it holds.

use super::borrowed_experts::BorrowedExperts;
use super::expert_stack::ExpertStack;
use super::pair_graph::{self, Pair, PairGraph, PairPorts};
use crate::Error;
use crate::native::loader::Loader;
use crate::native::shape::bucket;
use pyrosome_ggml::{Device, Port};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

/// Graphs for up to this many pairs are kept, and so many of them. Larger ones take far longer to run than to build.
const MAX_CACHED_PAIRS: usize = 256;
const MAX_CACHED_GRAPHS: usize = 32;
/// With fewer pairs, a graph that is kept beats one that is built for their routing.
const GROUPING_PAIRS: usize = 32;
/// A CPU takes an indexed product one token at a time. From this many tokens per expert on, it is faster to
/// give each expert an ordinary matrix product.
const GROUPING_TOKENS: usize = 2;

/// A routing that was read back to the host.
#[derive(Default)]
pub(in crate::native) struct Routed {
    pub experts: Vec<i32>,
    pub weights: Vec<f32>,
    pairs: Vec<Pair>,
}

/// The ports that a rank's layers share. Each is made when the first layer needs it.
#[derive(Default)]
pub(in crate::native) struct ExpertPorts {
    /// In RAM, and on the GPU.
    pairs: [Option<Rc<PairPorts>>; 2],
    pub(super) borrowed: Option<[Port; 2]>,
}

impl ExpertPorts {
    pub(super) fn pairs(loader: &mut Loader, on_gpu: bool) -> Result<Rc<PairPorts>, Error> {
        let (device, config) = (if on_gpu { loader.device } else { loader.device.host() }, loader.config);
        let (tokens, per_token) =
            (loader.capacity.step_tokens, config.experts().map_or(1, |experts| experts.per_token));
        Ok(match &mut loader.expert_ports.pairs[usize::from(on_gpu)] {
            Some(ports) => ports.clone(),
            none => none.insert(Rc::new(PairPorts::new(device, config.hidden, tokens, per_token)?)).clone(),
        })
    }
}

pub(in crate::native) struct PairedExperts {
    stack: ExpertStack,
    ports: Rc<PairPorts>,
    /// Set if they lie in RAM beside a GPU.
    borrowed: Option<BorrowedExperts>,
    /// By their rows of input and their pairs.
    graphs: RefCell<HashMap<[usize; 2], Rc<PairGraph>>>,
}

impl PairedExperts {
    pub(super) fn new(loader: &mut Loader, stack: ExpertStack) -> Result<Self, Error> {
        let borrowed =
            (loader.device.is_gpu() && !stack.on_gpu).then(|| BorrowedExperts::new(loader, &stack)).transpose()?;
        let experts =
            Self { ports: ExpertPorts::pairs(loader, stack.on_gpu)?, stack, borrowed, graphs: RefCell::default() };
        let (device, Self { stack, ports, .. }) = (experts.device(loader.device), &experts);
        let largest = match stack.takes_pairs() {
            true => PairGraph::summing(device, ports, stack, ports.most_tokens, ports.most_tokens * ports.per_token),
            false => PairGraph::indexed(device, ports, stack, ports.most_rows()),
        };
        largest.graph.place(device)?;
        Ok(experts)
    }

    fn device<'d>(&self, own: &'d Device) -> &'d Device {
        if self.stack.on_gpu { own } else { own.host() }
    }

    fn gains_by_grouping(&self, pairs: usize) -> bool {
        pairs > GROUPING_PAIRS.max(GROUPING_TOKENS * self.stack.experts.len())
            && !self.stack.on_gpu
            && !self.stack.is_repacked()
    }

    fn cached(&self, key @ [_, pairs]: [usize; 2], build: impl FnOnce() -> PairGraph) -> Rc<PairGraph> {
        let mut graphs = self.graphs.borrow_mut();
        if pairs > MAX_CACHED_PAIRS {
            return Rc::new(build());
        }
        if graphs.len() >= MAX_CACHED_GRAPHS && !graphs.contains_key(&key) {
            graphs.clear();
        }
        graphs.entry(key).or_insert_with(|| Rc::new(build())).clone()
    }

    /// Adds the weighted outputs of the experts that are here to `states`.
    pub fn add_routed(
        &self,
        device: &Device,
        input: &[f32],
        routed: &mut Routed,
        states: &mut [f32],
    ) -> Result<(), Error> {
        let (Routed { experts, weights, pairs }, Self { stack, ports, .. }) = (routed, self);
        let tokens = input.len() / stack.hidden;
        if tokens > ports.most_tokens {
            return Err(Error::Step("other ranks sent more tokens than a step has"));
        }
        pair_graph::list(pairs, experts, weights, ports.per_token, &stack.experts);
        if let Some(borrowed) = self.borrowed.as_ref().filter(|_| BorrowedExperts::pay(tokens, pairs)) {
            return borrowed.add(device, stack, input, pairs, states);
        }
        let device = self.device(device);
        for pairs in pairs.chunks(if stack.takes_pairs() { usize::MAX } else { ports.most_rows() }) {
            let count = bucket(device, pairs.len(), ports.most_rows());
            let graph = if stack.takes_pairs() {
                self.cached([tokens, count], || PairGraph::summing(device, ports, stack, tokens, count))
            } else if self.gains_by_grouping(count) {
                Rc::new(PairGraph::grouped(device, ports, stack, pairs))
            } else {
                self.cached([count, count], || PairGraph::indexed(device, ports, stack, count))
            };
            graph.start(device, input, pairs)?;
            graph.finish(device, pairs, states);
        }
        Ok(())
    }
}
