//! The experts of one layer that a rank holds, and the ways to run them.

use super::Routing;
use super::feed_forward::activate;
use super::linear::{Choice, Linear};
use crate::Error;
use crate::native::loader::Loader;
use bytemuck::cast_slice;
use pyrosome_checkpoint::{Clamp, LayerShard, Part};
use pyrosome_ggml::{Builder, Device, Graph, Input, Node, Output, Pairs, Segment, Usage};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

/// Graphs for up to this many (token, expert) pairs are kept, and so many of them. Larger ones take far longer to run
/// than to build.
const MAX_CACHED_PAIRS: usize = 256;
const MAX_CACHED_GRAPHS: usize = 32;
/// With fewer pairs, a graph that is kept beats one that is built for their routing.
const GROUPING_PAIRS: usize = 32;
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
    pairs: PairLists,
}

/// The (token, expert) pairs whose expert is here, in order of experts.
#[derive(Default)]
struct PairLists {
    /// Their places in the routing.
    places: Vec<usize>,
    tokens: Vec<i32>,
    experts: Vec<i32>,
    weights: Vec<f32>,
}

impl PairLists {
    fn fill(&mut self, experts: &[i32], weights: &[f32], per_token: usize, held: &Range<usize>) {
        self.places.clear();
        self.places.extend((0..experts.len()).filter(|&place| held.contains(&(experts[place] as usize))));
        self.places.sort_unstable_by_key(|&place| (experts[place], place));
        self.tokens.clear();
        self.experts.clear();
        self.weights.clear();
        for &place in &self.places {
            self.tokens.push((place / per_token) as i32);
            self.experts.push(experts[place] - held.start as i32);
            self.weights.push(weights[place]);
        }
    }
}

pub(in crate::native) struct ExpertStack {
    gate_up: Linear<2>,
    down: Linear<1>,
    clamp: Option<Clamp>,
    experts: Range<usize>,
    hidden: usize,
    on_gpu: bool,
    /// By their rows of input and their pairs.
    graphs: RefCell<HashMap<[usize; 2], Rc<PairGraph>>>,
}

/// Runs a fixed number of pairs.
struct PairGraph {
    graph: Graph,
    segment: Segment,
    /// Its rows, and as many as it needs of the pairs' experts, tokens and weights.
    inputs: Vec<Input>,
    outputs: Vec<Output>,
}

impl PairGraph {
    fn new(builder: Builder, inputs: Vec<Input>, outputs: Vec<Output>) -> Rc<Self> {
        Rc::new(Self { segment: builder.cut(), graph: builder.finish(), inputs, outputs })
    }

    fn run(&self, device: &Device, rows: &[f32], pairs: &PairLists) -> Result<(), Error> {
        let bytes =
            [cast_slice(rows), cast_slice(&pairs.experts), cast_slice(&pairs.tokens), cast_slice(&pairs.weights)];
        let inputs: [_; 4] = std::array::from_fn(|index| (self.inputs[index % self.inputs.len()], bytes[index]));
        Ok(self.graph.run(device, self.segment, &inputs[..self.inputs.len()])?)
    }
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
            graphs: RefCell::default(),
        }))
    }

    fn gains_by_grouping(&self, pairs: usize) -> bool {
        pairs > GROUPING_PAIRS.max(GROUPING_TOKENS * self.experts.len())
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

    /// From a row per token to the weighted sum of each.
    fn summing_graph(&self, tokens: usize, pairs: usize) -> Rc<PairGraph> {
        let builder = Builder::default();
        let (rows, input) = builder.input([self.hidden, tokens, 1]);
        let (experts, chosen) = builder.index_input([1, pairs, 1], self.experts.len());
        let (tokens, choosing) = builder.index_input([1, pairs, 1], tokens);
        let (weights, factors) = builder.input([1, 1, pairs]);
        let pairs = Pairs { tokens: choosing, experts: chosen };
        let inner = activate(self.gate_up.apply(&builder, input, Choice::ToPairs(pairs)), self.clamp);
        let [sums] = self.down.apply(&builder, inner, Choice::FromPairs(pairs, factors));
        let outputs = vec![builder.output(sums)];
        PairGraph::new(builder, vec![rows, experts, tokens, weights], outputs)
    }

    /// From a row per pair to another.
    fn indexed_graph(&self, pairs: usize) -> Rc<PairGraph> {
        let builder = Builder::default();
        let (rows, input) = builder.input([self.hidden, 1, pairs]);
        let (experts, chosen) = builder.index_input([1, pairs, 1], self.experts.len());
        let output = self.swiglu(&builder, input, Choice::ByRow(chosen));
        let outputs = vec![builder.output(output)];
        PairGraph::new(builder, vec![rows, experts], outputs)
    }

    /// The same for one routing, with an output for each expert.
    fn grouped_graph(&self, experts: &[i32]) -> Rc<PairGraph> {
        let builder = Builder::default();
        let (rows, input) = builder.input([self.hidden, experts.len(), 1]);
        let (mut start, mut outputs) = (0, Vec::new());
        for group in experts.chunk_by(i32::eq) {
            let expert = Choice::Expert(group[0] as usize);
            outputs.push(builder.output(self.swiglu(&builder, input.slice(1, start..start + group.len()), expert)));
            start += group.len();
        }
        PairGraph::new(builder, vec![rows], outputs)
    }

    fn cached(&self, key @ [_, pairs]: [usize; 2], build: impl FnOnce() -> Rc<PairGraph>) -> Rc<PairGraph> {
        let mut graphs = self.graphs.borrow_mut();
        if pairs > MAX_CACHED_PAIRS {
            return build();
        }
        if graphs.len() >= MAX_CACHED_GRAPHS && !graphs.contains_key(&key) {
            graphs.clear();
        }
        graphs.entry(key).or_insert_with(build).clone()
    }

    /// Runs only the pairs whose expert is here, and adds their weighted outputs to `states`.
    pub fn add_routed(&self, device: &Device, routed: &mut Routed, states: &mut [f32]) -> Result<(), Error> {
        let Routed { input, experts, weights, packed, pairs } = routed;
        let tokens = input.len() / self.hidden;
        pairs.fill(experts, weights, experts.len() / tokens, &self.experts);
        let count = pairs.places.len();
        if count == 0 {
            return Ok(());
        }
        if self.gate_up.takes_pairs() && self.down.takes_pairs() {
            let summing = self.cached([tokens, count], || self.summing_graph(tokens, count));
            summing.run(device, input, pairs)?;
            summing.graph.read(device, summing.outputs[0], packed);
            states.iter_mut().zip(packed).for_each(|(state, sum)| *state += *sum);
            return Ok(());
        }

        let row = |token: i32| token as usize * self.hidden..(token as usize + 1) * self.hidden;
        packed.clear();
        pairs.tokens.iter().for_each(|&token| packed.extend_from_slice(&input[row(token)]));
        let by_pair = match self.gains_by_grouping(count) {
            true => self.grouped_graph(&pairs.experts),
            false => self.cached([count, count], || self.indexed_graph(count)),
        };
        by_pair.run(device, packed, pairs)?;
        let mut pairs = pairs.tokens.iter().zip(&pairs.weights);
        for &output in &by_pair.outputs {
            by_pair.graph.read(device, output, packed);
            for (values, (&token, weight)) in packed.chunks_exact(self.hidden).zip(&mut pairs) {
                states[row(token)].iter_mut().zip(values).for_each(|(state, value)| *state += weight * value);
            }
        }
        Ok(())
    }
}
