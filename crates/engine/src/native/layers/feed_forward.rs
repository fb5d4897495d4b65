use super::linear::{Choice, Linear};
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{Activation, Part};
use pyrosome_ggml::{Builder, Kind, Node, Tensor, Usage};
use std::f32::consts::FRAC_2_PI;

/// The first half of a block, or of each of a stack of experts.
pub(super) enum Inner {
    Gated(Linear<2>, Activation),
    Squared(Linear<1>),
}

impl Inner {
    /// `None` if this rank's share is empty.
    pub fn load(
        loader: &mut Loader,
        layer: usize,
        [gate, up]: [Part; 2],
        activation: Activation,
        usage: Usage,
    ) -> Result<Option<Self>, Error> {
        Ok(match activation.has_gate() {
            true => Linear::load_gate_up(loader, layer, [gate, up], usage)?.map(|both| Self::Gated(both, activation)),
            false => Linear::load(loader, layer, [up], usage)?.map(Self::Squared),
        })
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Gated(both, _) => both.tensors().collect(),
            Self::Squared(up) => up.tensors().collect(),
        }
    }

    /// As `Linear::map`.
    pub fn map(&self, replace: &mut impl FnMut(&Tensor) -> Tensor) -> Self {
        match self {
            Self::Gated(both, activation) => Self::Gated(both.map(replace), *activation),
            Self::Squared(up) => Self::Squared(up.map(replace)),
        }
    }

    pub fn apply<'g>(&self, graph: &'g Builder, input: Node<'g>, choice: Choice<'g>) -> Node<'g> {
        if let Self::Gated(both, Activation::Silu) = self
            && let Some(gated) = both.swiglu(input, choice)
        {
            return gated;
        }
        let ([gate, up], activation) = match self {
            Self::Gated(both, activation) => (both.apply(graph, input, choice), *activation),
            Self::Squared(up) => ([up.apply(graph, input, choice)[0]; 2], Activation::SquaredRelu),
        };
        match activation {
            Activation::Silu => gate.swiglu(up),
            Activation::Gelu => geglu(graph, [gate, up], self.tensors()[0]),
            Activation::ClampedGate(limit) => gate.swiglu_within(up, limit),
            Activation::ClampedSilu(limit) => {
                gate.silu().clamp(f32::NEG_INFINITY, limit) * up.packed().clamp(-limit, limit)
            }
            Activation::Shifted { alpha, limit } => gate.clamped_swiglu(up, alpha, limit),
            Activation::SquaredRelu => up.relu().squared(),
        }
    }
}

/// `gelu(gate) * up`, for outputs of `matrix`. ggml's for CPUs rounds to F16, which only weights in F32 would notice.
pub(super) fn geglu<'g>(graph: &'g Builder, [gate, up]: [Node<'g>; 2], matrix: &Tensor) -> Node<'g> {
    if graph.is_for_gpu() || matrix.kind() != Kind::F32 {
        return gate.geglu(up);
    }
    let linear = 2.0 * FRAC_2_PI.sqrt();
    let slope = (gate * gate).scale_and_add(0.044715 * linear, linear);
    (gate * slope).swiglu(up) / slope
}

/// A dense block, sharded by its inner columns.
pub(in crate::native) struct FeedForward {
    share: Option<(Inner, Linear<1>)>,
    /// Gives the logit of what multiplies each token's output.
    scale: Option<Linear<1>>,
}

impl FeedForward {
    pub fn load(loader: &mut Loader, layer: usize, [gate, up, down]: [Part; 3]) -> Result<Self, Error> {
        let inner = Inner::load(loader, layer, [gate, up], loader.config.layers[layer].activation, Usage::Matrix)?;
        let share = inner.zip(Linear::load(loader, layer, [down], Usage::Matrix)?);
        Ok(Self { share, scale: Linear::load(loader, layer, [Part::SharedScale], Usage::Plain)? })
    }

    /// This rank's part of the output, if it has a share.
    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Option<Node<'g>> {
        let (inner, down) = self.share.as_ref()?;
        let output = down.of(pass, inner.apply(pass.graph, input, Choice::Only));
        Some(self.scale.as_ref().map_or(output, |scale| output * scale.of(pass, input).sigmoid()))
    }
}
