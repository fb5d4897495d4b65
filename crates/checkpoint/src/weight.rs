//! The weights that a model may have, named independently of any file format.

use crate::Config;
use serde::{Deserialize, Serialize};

/// A weight of one layer. In a model with experts, `Gate`, `Up` and `Down` are stacks of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOut,
    FfnNorm,
    Router,
    Gate,
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Weight {
    Embedding,
    /// Absent where the embedding doubles as the output head.
    Head,
    FinalNorm,
    RopeFactors,
    Layer(usize, Part),
    Bias(usize, Part),
}

impl Weight {
    /// Every weight that a model of this config may have.
    pub(crate) fn all(config: &Config) -> Vec<Self> {
        use Part::*;
        let dense = config.experts.is_none();
        let mut weights = vec![Self::Embedding, Self::Head, Self::FinalNorm, Self::RopeFactors];
        for layer in 0..config.layers {
            let attention = [Query, Key, Value, AttentionOut];
            let ffn = [Gate, Up, Down];
            let parts = [AttentionNorm, FfnNorm].into_iter().chain(attention).chain(ffn);
            weights.extend(parts.chain((!dense).then_some(Router)).map(|part| Self::Layer(layer, part)));
            let biased = attention.into_iter().chain(ffn.into_iter().filter(|_| dense));
            weights.extend(biased.map(|part| Self::Bias(layer, part)));
        }
        weights
    }

    pub(crate) fn is_optional(self) -> bool {
        matches!(self, Self::Head | Self::RopeFactors | Self::Bias(..))
    }

    /// Small weights whose rounding would matter are always held as F32.
    pub(crate) fn is_exact(self) -> bool {
        use Part::*;
        matches!(
            self,
            Self::FinalNorm | Self::RopeFactors | Self::Bias(..) | Self::Layer(_, AttentionNorm | FfnNorm | Router)
        )
    }

    /// Columns (the inputs of a matrix), rows (its outputs) and matrices.
    pub(crate) fn shape(self, config: &Config) -> [usize; 3] {
        let Config { hidden, ffn, head_size, .. } = *config;
        let experts = config.experts.map_or(1, |experts| experts.count);
        match self {
            Self::Embedding | Self::Head => [hidden, config.vocabulary, 1],
            Self::FinalNorm | Self::Layer(_, Part::AttentionNorm | Part::FfnNorm) => [hidden, 1, 1],
            Self::RopeFactors => [head_size / 2, 1, 1],
            Self::Layer(_, Part::Query) => [hidden, config.heads * head_size, 1],
            Self::Layer(_, Part::Key | Part::Value) => [hidden, config.kv_heads * head_size, 1],
            Self::Layer(_, Part::AttentionOut) => [config.heads * head_size, hidden, 1],
            Self::Layer(_, Part::Router) => [hidden, experts, 1],
            Self::Layer(_, Part::Gate | Part::Up) => [hidden, ffn, experts],
            Self::Layer(_, Part::Down) => [ffn, hidden, experts],
            Self::Bias(layer, part) => [Self::Layer(layer, part).shape(config)[1], 1, 1],
        }
    }
}
