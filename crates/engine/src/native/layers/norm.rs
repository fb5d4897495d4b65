use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{Part, Weight};
use pyrosome_ggml::{Node, Tensor, Usage};

/// Every rank that needs it holds the whole of it.
pub(in crate::native) struct RmsNorm {
    weight: Tensor,
    epsilon: f32,
}

impl RmsNorm {
    /// `None` if the model has no such weight, or this rank no part of it.
    pub fn find(loader: &mut Loader, weight: Weight) -> Result<Option<Self>, Error> {
        Ok(loader.load(weight, Usage::Plain)?.map(|weight| Self { weight, epsilon: loader.config.norm_epsilon }))
    }

    pub fn load(loader: &mut Loader, layer: usize, part: Part) -> Result<Self, Error> {
        Self::find(loader, Weight::Layer(layer, part))?.ok_or(Error::Plan)
    }

    pub fn with_epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Node<'g> {
        input.weighted_norm(pass.graph.node(&self.weight), self.epsilon)
    }

    /// For rows that are several runs of `size`, each of which is normalized by itself. Gives `[size, runs, rows]`.
    pub fn by_runs<'g>(&self, pass: &Pass<'g>, input: Node<'g>, size: usize) -> Node<'g> {
        let runs = input.split_heads(size);
        runs.rms_norm(self.epsilon) * pass.graph.node(&self.weight).reshape([size, self.weight.shape()[0] / size, 1])
    }

    /// The second half of it alone.
    pub fn weigh<'g>(&self, pass: &Pass<'g>, normalized: Node<'g>) -> Node<'g> {
        normalized * pass.graph.node(&self.weight)
    }
}

/// `input` through the norm, if there is one.
pub(in crate::native) fn normed<'g>(norm: &Option<RmsNorm>, pass: &Pass<'g>, input: Node<'g>) -> Node<'g> {
    norm.as_ref().map_or(input, |norm| norm.forward(pass, input))
}
