//! The experts of one layer that a rank holds.

use super::Routing;
use super::feed_forward::activate;
use super::linear::{Choice, Linear};
use crate::Error;
use crate::native::loader::Loader;
use pyrosome_checkpoint::{Clamp, LayerShard, Part};
use pyrosome_ggml::{Builder, Node, Pairs, Tensor, Usage};
use std::ops::Range;

pub(super) struct ExpertStack {
    gate_up: Linear<2>,
    down: Linear<1>,
    clamp: Option<Clamp>,
    pub experts: Range<usize>,
    pub hidden: usize,
    pub on_gpu: bool,
}

impl ExpertStack {
    /// `None` if this rank's share is empty.
    pub fn load(loader: &mut Loader, shard: &LayerShard) -> Result<Option<Self>, Error> {
        let is_lent = loader.device.is_gpu() && loader.ram_expert_layers.contains(&shard.index);
        let usage = if is_lent { Usage::LentExperts } else { Usage::Experts };
        loader.placing(is_lent, |loader| {
            let gate_up = Linear::load_gate_up(loader, shard.index, [Part::Gate, Part::Up], usage)?;
            let down = Linear::load(loader, shard.index, [Part::Down], usage)?;
            let (clamp, hidden, on_gpu) = (loader.config.clamp, loader.config.hidden, loader.device.is_gpu());
            Ok(gate_up.zip(down).map(|(gate_up, down)| Self {
                gate_up,
                down,
                clamp,
                experts: shard.experts.clone(),
                hidden,
                on_gpu,
            }))
        })
    }

    /// Its matrices and biases. Each is a stack with one entry for each expert.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.gate_up.tensors().chain(self.down.tensors())
    }

    /// A stack of `count` such experts on a GPU, in the tensors that `room` gives for each of `tensors` in turn.
    pub fn stand_in(&self, count: usize, mut room: impl FnMut(&Tensor) -> Tensor) -> Self {
        Self {
            gate_up: self.gate_up.map(&mut room),
            down: self.down.map(&mut room),
            experts: 0..count,
            on_gpu: true,
            ..*self
        }
    }

    pub fn is_repacked(&self) -> bool {
        self.tensors().any(Tensor::is_repacked)
    }

    pub fn takes_pairs(&self) -> bool {
        self.tensors().all(Tensor::takes_pairs)
    }

    pub fn swiglu<'g>(&self, graph: &'g Builder, input: Node<'g>, choice: Choice<'g>) -> Node<'g> {
        let inner = activate(self.gate_up.apply(graph, input, choice), self.clamp);
        let [output] = self.down.apply(graph, inner, choice);
        output
    }

    /// For a stack that takes pairs: from a row per token to the weighted sum of each.
    pub fn sum_pairs<'g>(&self, graph: &'g Builder, input: Node<'g>, pairs: Pairs<'g>, weights: Node<'g>) -> Node<'g> {
        let inner = activate(self.gate_up.apply(graph, input, Choice::ToPairs(pairs)), self.clamp);
        let [sums] = self.down.apply(graph, inner, Choice::FromPairs(pairs, weights));
        sums
    }

    /// The weighted sum of each token's chosen experts, which must all be here.
    pub fn mix<'g>(&self, graph: &'g Builder, input: Node<'g>, routing: Routing<'g>) -> Node<'g> {
        let outputs =
            self.swiglu(graph, input.reshape([self.hidden, 1, input.shape()[1]]), Choice::ByRow(routing.experts));
        (outputs * routing.weights).sum_terms()
    }
}
