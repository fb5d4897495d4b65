//! The weights that a model may have, named independently of any file format.

use crate::Config;
use serde::{Deserialize, Serialize};

/// A weight of one layer. Shapes are `[columns, rows, matrices]`, as in GGUF: a matrix takes `columns` inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    AttentionNorm,
    /// `[hidden, heads * head_size]`. Its input is `QueryDown`'s output where there is one (`q_b_proj`).
    Query,
    Key,
    Value,
    /// `[heads * value_size, hidden]`.
    AttentionOut,
    FfnNorm,
    /// `[hidden, experts]`.
    Router,
    /// `[hidden, ffn]`, and in a layer with experts `[hidden, Experts::ffn, experts]`.
    Gate,
    Up,
    /// `[ffn, hidden]`, and in a layer with experts `[Experts::ffn, hidden, experts]`.
    Down,
    /// `[head_size]`: normalizes each head's queries.
    QueryNorm,
    KeyNorm,
    /// `[heads]`: a logit that joins each head's softmax and has no value.
    Sinks,
    /// `[hidden, query_rank]`: compresses the queries of latent attention (`q_a_proj`).
    QueryDown,
    /// `[query_rank]`.
    QueryDownNorm,
    /// `[hidden, rank + Rope::size]`: the compressed keys and values, then the rotating key (`kv_a_proj_with_mqa`).
    KvDown,
    /// `[rank]`.
    KvDownNorm,
    /// `[head_size - Rope::size, rank, heads]`: takes a head's still query channels into the compressed space.
    /// It is the first `head_size - Rope::size` of each head's rows of `kv_b_proj`, transposed.
    KeyUp,
    /// `[rank, value_size, heads]`: expands a head's output. It is the rest of each head's rows of `kv_b_proj`.
    ValueUp,
    /// `[experts]`: steers which experts are chosen, but not their weights (`e_score_correction_bias`).
    SelectionBias,
    /// `[hidden, shared_ffn]`: all shared experts, as one dense block.
    SharedGate,
    SharedUp,
    /// `[shared_ffn, hidden]`.
    SharedDown,
}

impl Part {
    /// The parts of a layer.
    pub fn all(config: &Config, layer: usize) -> Vec<Self> {
        use Part::*;
        let (latent, experts) = (config.latent, config.experts_at(layer));
        let sets: [(bool, &[Self]); 9] = [
            (true, &[AttentionNorm, FfnNorm, Query, AttentionOut, Gate, Up, Down]),
            (latent.is_none(), &[Key, Value]),
            (config.head_norms, &[QueryNorm, KeyNorm]),
            (config.sinks, &[Sinks]),
            (latent.is_some(), &[KvDown, KvDownNorm, KeyUp, ValueUp]),
            (latent.is_some_and(|latent| latent.query_rank.is_some()), &[QueryDown, QueryDownNorm]),
            (experts.is_some(), &[Router]),
            (experts.is_some_and(|experts| experts.selection_bias), &[SelectionBias]),
            (experts.is_some_and(|experts| experts.shared_ffn > 0), &[SharedGate, SharedUp, SharedDown]),
        ];
        sets.into_iter().filter(|(present, _)| *present).flat_map(|(_, parts)| parts.iter().copied()).collect()
    }

    pub(crate) fn is_vector(self) -> bool {
        use Part::*;
        matches!(
            self,
            AttentionNorm | FfnNorm | QueryNorm | KeyNorm | Sinks | QueryDownNorm | KvDownNorm | SelectionBias
        )
    }

    fn shape(self, config: &Config, layer: usize) -> [usize; 3] {
        let Config { hidden, heads, head_size, .. } = *config;
        let dense = (config.ffn, 1, 0);
        let (ffn, experts, shared) = config.experts_at(layer).map_or(dense, |one| (one.ffn, one.count, one.shared_ffn));
        let query_input = config.latent.and_then(|latent| latent.query_rank).unwrap_or(hidden);
        let [compressed_key, rank] = config.attended_sizes();
        match self {
            Self::AttentionNorm | Self::FfnNorm => [hidden, 1, 1],
            Self::Query => [query_input, heads * head_size, 1],
            Self::Key | Self::Value => [hidden, config.kv_heads * head_size, 1],
            Self::AttentionOut => [heads * config.value_size(), hidden, 1],
            Self::Router => [hidden, experts, 1],
            Self::Gate | Self::Up => [hidden, ffn, experts],
            Self::Down => [ffn, hidden, experts],
            Self::QueryNorm | Self::KeyNorm => [head_size, 1, 1],
            Self::Sinks => [heads, 1, 1],
            Self::QueryDown => [hidden, query_input, 1],
            Self::QueryDownNorm => [query_input, 1, 1],
            Self::KvDown => [hidden, compressed_key, 1],
            Self::KvDownNorm => [rank, 1, 1],
            Self::KeyUp => [head_size - config.rope.size, rank, heads],
            Self::ValueUp => [rank, config.value_size(), heads],
            Self::SelectionBias => [experts, 1, 1],
            Self::SharedGate | Self::SharedUp => [hidden, shared, 1],
            Self::SharedDown => [shared, hidden, 1],
        }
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
        for layer in 0..config.layers {
            for part in Part::all(config, layer) {
                weights.push(Self::Layer(layer, part));
                weights.extend(config.biased.contains(&part).then_some(Self::Bias(layer, part)));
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
            Self::Layer(_, part) => part.is_vector() || part == Part::Router,
        }
    }

    /// Columns (the inputs of a matrix), rows (its outputs) and matrices.
    pub(crate) fn shape(self, config: &Config) -> [usize; 3] {
        match self {
            Self::Embedding | Self::Head => [config.hidden, config.vocabulary, 1],
            Self::FinalNorm => [config.hidden, 1, 1],
            Self::RopeFactors => [config.rope.size / 2, 1, 1],
            Self::Layer(layer, part) => part.shape(config, layer),
            Self::Bias(layer, part) => {
                let [_, rows, matrices] = part.shape(config, layer);
                [rows, 1, matrices]
            }
        }
    }
}
