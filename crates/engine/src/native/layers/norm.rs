use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::Weight;
use pyrosome_ggml::{Node, Tensor, Usage};

/// Every rank that needs it holds the whole of it.
pub(in crate::native) struct RmsNorm {
    weight: Tensor,
    epsilon: f32,
}

impl RmsNorm {
    pub fn load(loader: &mut Loader, weight: Weight) -> Result<Self, Error> {
        Ok(Self { weight: loader.fuse(&[weight], Usage::Plain)?, epsilon: loader.config.norm_epsilon })
    }

    pub fn with_epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Node<'g> {
        input.rms_norm(self.epsilon) * pass.graph.node(&self.weight)
    }
}
