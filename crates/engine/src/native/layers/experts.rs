use super::linear::Linear;
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use bytemuck::cast_slice;
use pyrosome_checkpoint::{LayerShard, Part};
use pyrosome_ggml::{Builder, Device, Graph, Indices, Input, Node, Output, Segment, Usage};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

/// Graphs for up to this many (token, expert) pairs are kept. Larger ones take far longer to run than to build.
const MAX_CACHED_PAIRS: usize = 32;

/// For each token, its chosen experts and their weights, both `[per_token, tokens]`.
#[derive(Clone, Copy)]
pub(in crate::native) struct Routing<'g> {
    pub experts: Indices<'g>,
    pub weights: Node<'g>,
}

/// A routing that was read back to the host, with the experts' input and room to pack it.
#[derive(Default)]
pub(in crate::native) struct Routed {
    pub input: Vec<f32>,
    pub experts: Vec<i32>,
    pub weights: Vec<f32>,
    packed: Vec<f32>,
}

/// A mixture of SwiGLU experts. A rank holds some inner columns of each, or some whole ones.
pub(in crate::native) struct Experts {
    router: Linear<1>,
    per_token: usize,
    stack: Option<Rc<ExpertStack>>,
    placed_whole: bool,
    shared_routing: bool,
}

pub(in crate::native) struct ExpertStack {
    gate_up: Linear<2>,
    down: Linear<1>,
    experts: Range<usize>,
    hidden: usize,
    graphs: RefCell<HashMap<usize, Rc<PairGraph>>>,
}

/// Runs a fixed number of (token, expert) pairs.
struct PairGraph {
    graph: Graph,
    segment: Segment,
    rows: Input,
    experts: Input,
    output: Output,
}

impl Experts {
    pub fn load(loader: &mut Loader, shard: &LayerShard) -> Result<Self, Error> {
        let experts = loader.config.experts.ok_or(Error::Plan)?;
        let gate_up = Linear::load(loader, shard.index, [Part::Gate, Part::Up], Usage::Experts)?;
        let down = Linear::load(loader, shard.index, [Part::Down], Usage::Experts)?;
        let stack = gate_up.zip(down).map(|(gate_up, down)| {
            let (experts, hidden) = (shard.experts.clone(), loader.config.hidden);
            Rc::new(ExpertStack { gate_up, down, experts, hidden, graphs: RefCell::default() })
        });
        Ok(Self {
            router: Linear::load(loader, shard.index, [Part::Router], Usage::Plain)?.ok_or(Error::Plan)?,
            per_token: experts.per_token,
            stack,
            placed_whole: shard.experts.len() < experts.count,
            shared_routing: loader.mixed_kernels,
        })
    }

    /// A softmax over each token's best experts, times `scale`.
    pub fn route<'g>(&self, pass: &Pass<'g>, input: Node<'g>, scale: f32) -> Routing<'g> {
        let [scores] = self.router.forward(pass.graph, input);
        let [count, tokens, _] = scores.shape();
        let experts = scores.top_k(self.per_token);
        let chosen = scores.reshape([1, count, tokens]).rows(experts.node());
        Routing { experts, weights: chosen.reshape([self.per_token, tokens, 1]).softmax().scale(scale) }
    }

    /// `states` plus the weighted sum of the chosen experts, over all ranks.
    pub fn add<'g>(&self, pass: &mut Pass<'g>, states: Node<'g>, input: Node<'g>, routing: Routing<'g>) -> Node<'g> {
        if self.placed_whole || self.shared_routing {
            return pass.add_routed(states, input, routing, self.stack.clone(), self.shared_routing);
        }
        let [hidden, tokens, _] = input.shape();
        let branch = self.stack.as_ref().and_then(|stack| {
            let outputs = stack.forward(pass.graph, input.reshape([hidden, 1, tokens]), routing.experts);
            let weighted = outputs * routing.weights.reshape([1, self.per_token, tokens]);
            (0..self.per_token).map(|choice| weighted.row_of_each(choice)).reduce(|sum, next| sum + next)
        });
        pass.add(states, branch)
    }
}

impl ExpertStack {
    fn forward<'g>(&self, graph: &'g Builder, input: Node<'g>, experts: Indices<'g>) -> Node<'g> {
        let [gate, up] = self.gate_up.forward_experts(graph, input, experts);
        let [output] = self.down.forward_experts(graph, gate.swiglu(up), experts);
        output
    }

    fn graph(&self, pairs: usize) -> Rc<PairGraph> {
        let build = || {
            let builder = Builder::default();
            let (rows, input) = builder.input([self.hidden, 1, pairs]);
            let (experts, chosen) = builder.index_input([1, pairs, 1], self.experts.len());
            let output = builder.output(self.forward(&builder, input, chosen));
            Rc::new(PairGraph { segment: builder.cut(), graph: builder.finish(), rows, experts, output })
        };
        if pairs > MAX_CACHED_PAIRS {
            build()
        } else {
            self.graphs.borrow_mut().entry(pairs).or_insert_with(build).clone()
        }
    }

    /// Runs only the pairs whose expert is here, and adds their weighted outputs to `states`.
    pub fn add_routed(&self, device: &Device, routed: &mut Routed, states: &mut [f32]) -> Result<(), Error> {
        let Routed { input, experts, weights, packed } = routed;
        let per_token = experts.len() / (input.len() / self.hidden);
        let row = |pair: usize| pair / per_token * self.hidden..(pair / per_token + 1) * self.hidden;
        let pairs: Vec<usize> =
            (0..experts.len()).filter(|&pair| self.experts.contains(&(experts[pair] as usize))).collect();
        if pairs.is_empty() {
            return Ok(());
        }
        let local: Vec<i32> = pairs.iter().map(|&pair| experts[pair] - self.experts.start as i32).collect();
        packed.clear();
        pairs.iter().for_each(|&pair| packed.extend_from_slice(&input[row(pair)]));

        let PairGraph { graph, segment, rows, experts, output } = &*self.graph(pairs.len());
        graph.run(device, *segment, &[(*rows, cast_slice(packed)), (*experts, cast_slice(&local))])?;
        graph.read(device, *output, packed);
        for (&pair, output) in pairs.iter().zip(packed.chunks_exact(self.hidden)) {
            let weight = weights[pair];
            states[row(pair)].iter_mut().zip(output).for_each(|(state, value)| *state += weight * value);
        }
        Ok(())
    }
}
