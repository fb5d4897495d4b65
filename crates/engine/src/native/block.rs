//! One layer of any family. A family is a list of such layers, which the `checkpoint` crate reads from its files.

use super::layers::{Attention, DeltaRule, Experts, FeedForward, LatentAttention, RmsNorm, Rotary};
use super::loader::Loader;
use super::pass::Pass;
use crate::Error;
use pyrosome_checkpoint::{LayerShard, Mixer, Part, Weight};
use pyrosome_ggml::Node;

pub(super) struct Block {
    attention_norm: RmsNorm,
    heads: Heads,
    ffn_norm: RmsNorm,
    /// Beside routed experts, these are the shared ones.
    dense: FeedForward,
    experts: Option<Experts>,
    residual_scale: f32,
}

enum Heads {
    /// Other ranks hold them all.
    None,
    Grouped(Attention),
    Latent(LatentAttention),
    Recurrent(DeltaRule),
}

impl Block {
    pub fn load(loader: &mut Loader, shard: &LayerShard, rotary: &Rotary) -> Result<Self, Error> {
        let (config, layer) = (loader.config, shard.index);
        let experts = config.experts_at(layer);
        let dense = match experts {
            Some(_) => [Part::SharedGate, Part::SharedUp, Part::SharedDown],
            None => [Part::Gate, Part::Up, Part::Down],
        };
        Ok(Self {
            attention_norm: RmsNorm::load(loader, Weight::Layer(layer, Part::AttentionNorm))?,
            heads: match config.layers[layer].mixer {
                _ if shard.heads.is_empty() => Heads::None,
                Mixer::Attention(sizes) => Heads::Grouped(Attention::load(loader, shard, rotary, sizes)?),
                Mixer::Latent(sizes) => Heads::Latent(LatentAttention::load(loader, shard, rotary, sizes)?),
                Mixer::DeltaRule(sizes) => Heads::Recurrent(DeltaRule::load(loader, shard, sizes)?),
            },
            ffn_norm: RmsNorm::load(loader, Weight::Layer(layer, Part::FfnNorm))?,
            dense: FeedForward::load(loader, layer, dense)?,
            experts: experts.map(|experts| Experts::load(loader, shard, experts)).transpose()?,
            residual_scale: config.residual_scale,
        })
    }

    pub fn forward<'g>(&self, pass: &mut Pass<'g>, states: Node<'g>) -> Node<'g> {
        let scaled = |branch: Node<'g>| branch.scale(self.residual_scale);
        let normed = self.attention_norm.forward(pass, states);
        let attended = match &self.heads {
            Heads::None => None,
            Heads::Grouped(attention) => Some(attention.forward(pass, normed)),
            Heads::Latent(attention) => Some(attention.forward(pass, normed)),
            Heads::Recurrent(rule) => Some(rule.forward(pass, normed)),
        };
        let states = pass.add(states, attended.map(scaled));
        let states = pass.narrow(states);
        let normed = self.ffn_norm.forward(pass, states);
        let mixed = self.dense.forward(pass, normed).map(scaled);
        match &self.experts {
            Some(experts) => experts.add(pass, states, mixed, normed),
            None => pass.add(states, mixed),
        }
    }
}
