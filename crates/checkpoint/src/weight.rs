//! The weights that a model may have, named independently of any file format.

use crate::{Config, Spec};
use serde::{Deserialize, Serialize};

macro_rules! parts {
    ($($(#[$note:meta])* $part:ident,)+) => {
        /// A weight of one layer. `Layer::spec` gives its shape.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Part {
            $($(#[$note])* $part,)+
        }

        impl Part {
            pub(crate) const ALL: &[Self] = &[$(Self::$part),+];
        }
    };
}

parts! {
    AttentionNorm,
    /// Its input is `QueryDown`'s output where there is one.
    Query,
    Key,
    Value,
    AttentionOut,
    FfnNorm,
    Router,
    /// In a layer with experts, these three have a matrix for each.
    Gate,
    Up,
    Down,
    QueryNorm,
    KeyNorm,
    /// For each head, a logit that joins its softmax and has no value.
    Sinks,
    /// Compresses the queries of latent attention.
    QueryDown,
    QueryDownNorm,
    /// Gives the compressed keys and values, then the rotating key.
    KvDown,
    KvDownNorm,
    /// Takes a head's still query channels into the compressed space.
    KeyUp,
    /// Expands a head's output.
    ValueUp,
    /// Steers which experts are chosen, but not their weights.
    SelectionBias,
    /// These three are all shared experts, as one dense block.
    SharedGate,
    SharedUp,
    SharedDown,
    SharedScale,
    DeltaQuery,
    DeltaKey,
    DeltaValue,
    DeltaGate,
    /// How strongly a token writes to a state.
    DeltaBeta,
    /// How much of a state decays: the logarithm of what is left is `DecayRate * softplus(DeltaAlpha + DecayBias)`.
    DeltaAlpha,
    DecayRate,
    DecayBias,
    /// These three are the convolution.
    QueryKernel,
    KeyKernel,
    ValueKernel,
    DeltaNorm,
    DeltaOut,
}

impl Part {
    fn is_exact(self) -> bool {
        use Part::*;
        let norms = [AttentionNorm, FfnNorm, QueryNorm, KeyNorm, QueryDownNorm, KvDownNorm, DeltaNorm];
        let recurrent = [DecayRate, DecayBias, QueryKernel, KeyKernel, ValueKernel];
        norms.contains(&self)
            || recurrent.contains(&self)
            || matches!(self, Sinks | Router | SelectionBias | SharedScale)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Weight {
    Embedding,
    /// Absent where the embedding doubles as the output head.
    Head,
    FinalNorm,
    RopeFactors,
    Layer(usize, Part),
    /// `[rows, 1, matrices]` of its matrix, so that each expert's bias goes where the expert does.
    Bias(usize, Part),
}

impl Weight {
    /// Every weight that a model of this config may have.
    pub(crate) fn all(config: &Config) -> Vec<Self> {
        let mut weights = vec![Self::Embedding, Self::Head, Self::FinalNorm];
        weights.extend(config.rope.factors.is_none().then_some(Self::RopeFactors));
        for (index, layer) in config.layers.iter().enumerate() {
            for (part, _) in layer.specs(config.hidden) {
                weights.push(Self::Layer(index, part));
                weights.extend(config.biased.contains(&part).then_some(Self::Bias(index, part)));
            }
        }
        weights
    }

    /// The layer, if this weight has a matrix or a bias for each of that layer's experts.
    pub fn expert_layer(self, config: &Config) -> Option<usize> {
        let (Self::Layer(layer, part) | Self::Bias(layer, part)) = self else { return None };
        (matches!(part, Part::Gate | Part::Up | Part::Down) && config.experts_at(layer).is_some()).then_some(layer)
    }

    pub(crate) fn is_optional(self) -> bool {
        matches!(self, Self::Head | Self::RopeFactors)
    }

    /// Small weights whose rounding would matter are always held as F32.
    pub(crate) fn is_exact(self) -> bool {
        match self {
            Self::Embedding | Self::Head => false,
            Self::FinalNorm | Self::RopeFactors | Self::Bias(..) => true,
            Self::Layer(_, part) => part.is_exact(),
        }
    }

    /// That of a layer's weight, or of the matrix that a bias belongs to.
    pub fn spec(self, config: &Config) -> Option<Spec> {
        let (Self::Layer(layer, part) | Self::Bias(layer, part)) = self else { return None };
        config.layers.get(layer)?.spec(part, config.hidden)
    }

    /// As in `Spec`. It is empty for a weight that the model lacks.
    pub(crate) fn shape(self, config: &Config) -> [usize; 3] {
        match self {
            Self::Embedding | Self::Head => [config.hidden, config.vocabulary, 1],
            Self::FinalNorm => [config.hidden, 1, 1],
            Self::RopeFactors => [config.rope.size / 2, 1, 1],
            Self::Layer(..) => self.spec(config).map_or([0; 3], |spec| spec.shape),
            Self::Bias(..) => {
                self.spec(config).map_or([0; 3], |Spec { shape: [_, rows, matrices], .. }| [rows, 1, matrices])
            }
        }
    }
}
