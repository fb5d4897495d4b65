//! The experts of one layer that a rank holds, and the ways to run them.

use super::Routing;
use super::feed_forward::activate;
use super::linear::{Choice, Linear};
use crate::Error;
use crate::native::loader::Loader;
use bytemuck::cast_slice;
use pyrosome_checkpoint::{Clamp, LayerShard, Part};
use pyrosome_ggml::{Builder, Device, Graph, Input, Node, Output, Segment, Usage};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

/// Graphs for up to this many (token, expert) pairs are kept. Larger ones take far longer to run than to build.
const MAX_CACHED_PAIRS: usize = 32;
/// A CPU takes an indexed product one token at a time. From this many tokens per expert on, it is faster to
/// give each expert an ordinary matrix product.
const GROUPING_TOKENS: usize = 2;

/// A routing that was read back to the host, with the experts' input and room to pack it.
#[derive(Default)]
pub(in crate::native) struct Routed {
    pub input: Vec<f32>,
    pub experts: Vec<i32>,
    pub weights: Vec<f32>,
    packed: Vec<f32>,
}

pub(in crate::native) struct ExpertStack {
    gate_up: Linear<2>,
    down: Linear<1>,
    clamp: Option<Clamp>,
    experts: Range<usize>,
    hidden: usize,
    on_gpu: bool,
    by_pair_count: RefCell<HashMap<usize, Rc<PairGraph>>>,
}

/// Runs a fixed number of (token, expert) pairs. Its outputs, one after another, hold a row per pair.
struct PairGraph {
    graph: Graph,
    segment: Segment,
    rows: Input,
    /// Absent if the graph was built for one routing.
    experts: Option<Input>,
    outputs: Vec<Output>,
}

impl ExpertStack {
    /// `None` if this rank's share is empty.
    pub fn load(loader: &mut Loader, shard: &LayerShard) -> Result<Option<Self>, Error> {
        loader.placing(loader.ram_expert_layers.contains(&shard.index), |loader| Self::load_placed(loader, shard))
    }

    fn load_placed(loader: &mut Loader, shard: &LayerShard) -> Result<Option<Self>, Error> {
        let gate_up = Linear::load(loader, shard.index, [Part::Gate, Part::Up], Usage::Experts)?;
        let down = Linear::load(loader, shard.index, [Part::Down], Usage::Experts)?;
        let (experts, hidden) = (shard.experts.clone(), loader.config.hidden);
        Ok(gate_up.zip(down).map(|(gate_up, down)| Self {
            gate_up,
            down,
            clamp: loader.config.clamp,
            experts,
            hidden,
            on_gpu: loader.device.is_gpu(),
            by_pair_count: RefCell::default(),
        }))
    }

    fn gains_by_grouping(&self, pairs: usize) -> bool {
        pairs > MAX_CACHED_PAIRS.max(GROUPING_TOKENS * self.experts.len())
            && !self.on_gpu
            && !self.gate_up.is_repacked()
            && !self.down.is_repacked()
    }

    fn swiglu<'g>(&self, graph: &'g Builder, input: Node<'g>, choice: Choice<'g>) -> Node<'g> {
        let inner = activate(self.gate_up.apply(graph, input, choice), self.clamp);
        let [output] = self.down.apply(graph, inner, choice);
        output
    }

    /// Whether a graph on a GPU can follow any routing over `count` experts by itself.
    pub fn is_whole_on_gpu(&self, count: usize) -> bool {
        self.on_gpu && self.experts == (0..count)
    }

    /// The weighted sum of each token's chosen experts, which must all be here.
    pub fn mix<'g>(&self, graph: &'g Builder, input: Node<'g>, routing: Routing<'g>) -> Node<'g> {
        let [chosen, tokens, _] = routing.weights.shape();
        let outputs = self.swiglu(graph, input.reshape([self.hidden, 1, tokens]), Choice::ByRow(routing.experts));
        let weighted = outputs * routing.weights.reshape([1, chosen, tokens]);
        let nth = |index: usize| weighted.slice(1, index..index + 1);
        (1..chosen).fold(nth(0), |sum, index| sum + nth(index)).reshape(input.shape())
    }

    fn indexed_graph(&self, pairs: usize) -> Rc<PairGraph> {
        let builder = Builder::default();
        let (rows, input) = builder.input([self.hidden, 1, pairs]);
        let (experts, chosen) = builder.index_input([1, pairs, 1], self.experts.len());
        let output = self.swiglu(&builder, input, Choice::ByRow(chosen));
        let outputs = vec![builder.output(output)];
        Rc::new(PairGraph { segment: builder.cut(), graph: builder.finish(), rows, experts: Some(experts), outputs })
    }

    /// `experts` gives the expert of each pair, in order.
    fn grouped_graph(&self, experts: &[i32]) -> Rc<PairGraph> {
        let builder = Builder::default();
        let (rows, input) = builder.input([self.hidden, experts.len(), 1]);
        let (mut start, mut outputs) = (0, Vec::new());
        // One token alone then goes first, and leaves the expert in the CPU's cache for the others.
        let leading = usize::from(self.gate_up.defeats_prefetching());
        let groups = experts.chunk_by(i32::eq).flat_map(|group| <[_; 2]>::from(group.split_at(leading)));
        for group in groups.filter(|group| !group.is_empty()) {
            let expert = Choice::Expert(group[0] as usize);
            outputs.push(builder.output(self.swiglu(&builder, input.slice(1, start..start + group.len()), expert)));
            start += group.len();
        }
        Rc::new(PairGraph { segment: builder.cut(), graph: builder.finish(), rows, experts: None, outputs })
    }

    /// Runs only the pairs whose expert is here, and adds their weighted outputs to `states`.
    pub fn add_routed(&self, device: &Device, routed: &mut Routed, states: &mut [f32]) -> Result<(), Error> {
        let Routed { input, experts, weights, packed } = routed;
        let per_token = experts.len() / (input.len() / self.hidden);
        let row = |pair: usize| pair / per_token * self.hidden..(pair / per_token + 1) * self.hidden;
        let mut pairs: Vec<usize> =
            (0..experts.len()).filter(|&pair| self.experts.contains(&(experts[pair] as usize))).collect();
        pairs.sort_by_key(|&pair| experts[pair]);
        let local: Vec<i32> = pairs.iter().map(|&pair| experts[pair] - self.experts.start as i32).collect();
        packed.clear();
        pairs.iter().for_each(|&pair| packed.extend_from_slice(&input[row(pair)]));

        let PairGraph { graph, segment, rows, experts, outputs } = &*match pairs.len() {
            0 => return Ok(()),
            count if self.gains_by_grouping(count) => self.grouped_graph(&local),
            count if count > MAX_CACHED_PAIRS => self.indexed_graph(count),
            count => self.by_pair_count.borrow_mut().entry(count).or_insert_with(|| self.indexed_graph(count)).clone(),
        };
        let indices = experts.map(|input| (input, cast_slice(&local)));
        graph.run(device, *segment, &[(*rows, cast_slice(packed))].into_iter().chain(indices).collect::<Vec<_>>())?;
        let mut pairs = pairs.into_iter();
        for &output in outputs {
            graph.read(device, output, packed);
            for (values, pair) in packed.chunks_exact(self.hidden).zip(&mut pairs) {
                let weight = weights[pair];
                states[row(pair)].iter_mut().zip(values).for_each(|(state, value)| *state += weight * value);
            }
        }
        Ok(())
    }
}
