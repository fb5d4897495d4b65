use super::Block;
use crate::Error;
use crate::native::layers::{Attention, FeedForward, RmsNorm};
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{LayerShard, Part, Weight};
use pyrosome_ggml::{Node, Tensor};

pub(super) struct Llama {
    attention_norm: RmsNorm,
    attention: Attention,
    ffn_norm: RmsNorm,
    ffn: FeedForward,
}

impl Llama {
    pub fn load(loader: &mut Loader, shard: &LayerShard, rope_factors: Option<&Tensor>) -> Result<Self, Error> {
        Ok(Self {
            attention_norm: RmsNorm::load(loader, Weight::Layer(shard.index, Part::AttentionNorm))?,
            attention: Attention::load(loader, shard, rope_factors)?,
            ffn_norm: RmsNorm::load(loader, Weight::Layer(shard.index, Part::FfnNorm))?,
            ffn: FeedForward::load(loader, shard)?,
        })
    }
}

impl Block for Llama {
    fn forward<'g>(&self, pass: &mut Pass<'g>, states: Node<'g>) -> Node<'g> {
        let attended = self.attention.forward(pass, self.attention_norm.forward(pass, states));
        let states = pass.add(states, attended);
        let states = pass.narrow(states);
        let mixed = self.ffn.forward(pass, self.ffn_norm.forward(pass, states));
        pass.add(states, mixed)
    }
}
