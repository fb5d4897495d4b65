//! The gated delta rule, sharded by key heads. Each rank keeps the states of its own.

use super::RmsNorm;
use super::linear::Linear;
use crate::Error;
use crate::native::batch::StateInputs;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use crate::native::shape::StateBatch;
use pyrosome_checkpoint::{LayerShard, Part, Weight};
use pyrosome_ggml::{DeltaInputs, Node, Tensor, Usage};

/// What transformers adds to the squared length of a query or key before it divides by that length.
const LENGTH_EPSILON: f32 = 1e-6;

pub(in crate::native) struct DeltaRule {
    query_key_value: Tensor,
    gate: Linear<1>,
    /// Fused with the gate, their few rows could keep ggml from repacking it.
    beta_alpha: Linear<2>,
    kernel: Tensor,
    decay_rate: Tensor,
    decay_bias: Tensor,
    norm: RmsNorm,
    output: Linear<1>,
    /// Both have a row for each slot: the convolution's last inputs, and the value heads' states.
    histories: Tensor,
    states: Tensor,
    sizes: pyrosome_checkpoint::DeltaRule,
}

impl DeltaRule {
    /// `shard` must have heads.
    pub fn load(loader: &mut Loader, shard: &LayerShard, sizes: pyrosome_checkpoint::DeltaRule) -> Result<Self, Error> {
        use Part::*;
        let (layer, key_heads) = (shard.index, shard.heads.len());
        let [histories, states] =
            sizes.state_sizes().map(|values| loader.cache.add_states(loader.device, key_heads * values));
        let weight = |part| Weight::Layer(layer, part);
        Ok(Self {
            query_key_value: loader.fuse(&[DeltaQuery, DeltaKey, DeltaValue].map(weight), Usage::Matrix)?,
            gate: Linear::load(loader, layer, [DeltaGate], Usage::Matrix)?.ok_or(Error::Plan)?,
            beta_alpha: Linear::load(loader, layer, [DeltaBeta, DeltaAlpha], Usage::Matrix)?.ok_or(Error::Plan)?,
            kernel: loader.fuse(&[QueryKernel, KeyKernel, ValueKernel].map(weight), Usage::Plain)?,
            decay_rate: loader.fuse(&[weight(DecayRate)], Usage::Plain)?,
            decay_bias: loader.fuse(&[weight(DecayBias)], Usage::Plain)?,
            norm: RmsNorm::load(loader, weight(DeltaNorm))?,
            output: Linear::load(loader, layer, [DeltaOut], Usage::Matrix)?.ok_or(Error::Plan)?,
            histories: histories?,
            states: states?,
            sizes: pyrosome_checkpoint::DeltaRule { key_heads, ..sizes },
        })
    }

    /// This rank's part of the output.
    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Node<'g> {
        let graph = pass.graph;
        let (inputs, [gate]) = (input.project(&self.query_key_value), self.gate.forward(graph, input));
        let [beta, alpha] = self.beta_alpha.forward(graph, input);
        let decays = (alpha + graph.node(&self.decay_bias)).softplus() * graph.node(&self.decay_rate);
        let strengths = beta.packed().sigmoid();

        // A batch may go on from what the one before it has stored.
        let (mut histories, mut states, mut end) = (graph.node(&self.histories), graph.node(&self.states), 0);
        let batches = pass.batch.shape.state_batches.iter().zip(&pass.batch.states);
        let mixed = batches.map(|(&StateBatch { sequences, tokens, kept }, StateInputs { from, to })| {
            end += sequences * tokens;
            let own = |all: Node<'g>| all.slice(1, end - sequences * tokens..end);
            let (from, to) = (graph.node(from), graph.node(to));
            let window = own(inputs).following(histories.rows(from));
            let [queries, keys, values] = self.heads(window.convolve(graph.node(&self.kernel)));
            let tokens_in = DeltaInputs { queries, keys, values, decays: own(decays), strengths: own(strengths) };
            let [mixed, new_states] = states.rows(from).delta_rule(tokens_in, kept);

            let history = |back: usize| window.slice(0, tokens - back..window.shape()[0] - back);
            let new_histories = (1..kept).fold(history(0).contiguous(), |later, back| later.concat(history(back), 2));
            histories = histories.store_rows(to, new_histories.reshape([histories.shape()[0], kept * sequences, 1]));
            states = states.store_rows(to, new_states);
            [states, histories].into_iter().for_each(|stored| graph.compute(stored));
            mixed.split_heads(self.sizes.head_size)
        });
        let normed = self.norm.forward(pass, pass.join(mixed));
        let [output] = self.output.forward(graph, gate.swiglu(normed.reshape(gate.shape())));
        output
    }

    /// Queries and keys of length one, and values, in the order of heads that ggml takes.
    fn heads<'g>(&self, channels: Node<'g>) -> [Node<'g>; 3] {
        let pyrosome_checkpoint::DeltaRule { key_heads, values_per_key, head_size, tiled, .. } = self.sizes;
        let (heads, size) = (channels.split_heads(head_size), head_size as f32);
        let both = heads.slice(1, 0..2 * key_heads).rms_norm(LENGTH_EPSILON / size).scale(size.sqrt().recip());
        let both = if tiled || values_per_key == 1 { both } else { both.repeat_heads(values_per_key) };
        let half = both.shape()[1] / 2;
        [both.slice(1, 0..half), both.slice(1, half..2 * half), heads.slice(1, 2 * key_heads..heads.shape()[1])]
    }
}
