use super::Block;
use crate::Error;
use crate::native::layers::{Attention, Experts, RmsNorm};
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{LayerShard, Part, Weight};
use pyrosome_ggml::{Node, Tensor};

pub(super) struct GraniteMoe {
    attention_norm: RmsNorm,
    attention: Attention,
    experts_norm: RmsNorm,
    experts: Experts,
    residual_scale: f32,
}

impl GraniteMoe {
    pub fn load(loader: &mut Loader, shard: &LayerShard, rope_factors: Option<&Tensor>) -> Result<Self, Error> {
        Ok(Self {
            attention_norm: RmsNorm::load(loader, Weight::Layer(shard.index, Part::AttentionNorm))?,
            attention: Attention::load(loader, shard, rope_factors)?,
            experts_norm: RmsNorm::load(loader, Weight::Layer(shard.index, Part::FfnNorm))?,
            experts: Experts::load(loader, shard)?,
            residual_scale: loader.config.residual_scale,
        })
    }
}

impl Block for GraniteMoe {
    fn forward<'g>(&self, pass: &mut Pass<'g>, states: Node<'g>) -> Node<'g> {
        let attended = self.attention.forward(pass, self.attention_norm.forward(pass, states));
        let states = pass.add(states, attended.map(|branch| branch.scale(self.residual_scale)));
        let states = pass.narrow(states);
        let normed = self.experts_norm.forward(pass, states);
        let routing = self.experts.route(pass, normed, self.residual_scale);
        self.experts.add(pass, states, normed, routing)
    }
}
