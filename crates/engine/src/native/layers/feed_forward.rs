use super::linear::Linear;
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{Clamp, Part};
use pyrosome_ggml::{Node, Usage};

pub(super) fn activate<'g>([gate, up]: [Node<'g>; 2], clamp: Option<Clamp>) -> Node<'g> {
    clamp.map_or_else(|| gate.swiglu(up), |Clamp { alpha, limit }| gate.clamped_swiglu(up, alpha, limit))
}

/// A SwiGLU block, sharded by its inner columns.
pub(in crate::native) struct FeedForward {
    share: Option<(Linear<2>, Linear<1>)>,
    /// Gives the logit of what multiplies each token's output.
    scale: Option<Linear<1>>,
    clamp: Option<Clamp>,
}

impl FeedForward {
    pub fn load(loader: &mut Loader, layer: usize, [gate, up, down]: [Part; 3]) -> Result<Self, Error> {
        let gate_up = Linear::load_gate_up(loader, layer, [gate, up], Usage::Matrix)?;
        let share = gate_up.zip(Linear::load(loader, layer, [down], Usage::Matrix)?);
        Ok(Self {
            share,
            scale: Linear::load(loader, layer, [Part::SharedScale], Usage::Plain)?,
            clamp: loader.config.clamp,
        })
    }

    /// This rank's part of the output, if it has a share.
    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Option<Node<'g>> {
        let (gate_up, down) = self.share.as_ref()?;
        let [output] = down.forward(pass.graph, activate(gate_up.forward(pass.graph, input), self.clamp));
        Some(self.scale.as_ref().map_or(output, |scale| output * scale.forward(pass.graph, input)[0].sigmoid()))
    }
}
