//! A model's sizes and constants, whatever format they came from.

use crate::rope::Yarn;
use crate::{Family, Part, Problem, Rope};
use serde::{Deserialize, Serialize};

const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEAD_SIZE: usize = 1024;
const MAX_EXPERTS: usize = 1 << 14;
/// A layout names a rank for every expert of every layer, and a planner holds many layouts. Kimi K2 has 23,040.
const MAX_EXPERTS_IN_ALL: usize = 1 << 17;
const MAX_WIDTH: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 24;

/// How a router's outputs become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub per_token: usize,
    /// The inner width of one expert.
    pub ffn: usize,
    /// The inner width of the block that every token passes besides its experts, or zero.
    pub shared_ffn: usize,
    /// So many leading layers have a dense block instead.
    pub dense_layers: usize,
    pub scoring: Scoring,
    /// Whether `Part::SelectionBias` is added to the scores while experts are chosen.
    pub selection_bias: bool,
    /// Experts come from the best `chosen_groups` of this many equal groups. A group counts by its two best scores
    /// where there is a selection bias, and otherwise by its best.
    pub groups: usize,
    pub chosen_groups: usize,
    /// Whether the chosen experts' scores are made to sum to one, before `scale` multiplies them.
    pub normalized: bool,
    pub scale: f32,
}

impl Experts {
    /// Experts in every layer, weighted by a softmax over the chosen ones.
    pub(crate) fn plain(count: usize, per_token: usize, ffn: usize) -> Self {
        Self {
            count,
            per_token,
            ffn,
            shared_ffn: 0,
            dense_layers: 0,
            scoring: Scoring::Softmax,
            selection_bias: false,
            groups: 1,
            chosen_groups: 1,
            normalized: true,
            scale: 1.0,
        }
    }

    /// How many of a group's scores count towards its own.
    pub fn scores_per_group(&self) -> usize {
        if self.selection_bias { 2 } else { 1 }
    }
}

/// Latent attention. The cache holds one compressed row per token, which all heads share: `kv_heads` is 1.
///
/// The last `Rope::size` channels of each query and key head rotate, and the others do not.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latent {
    /// The width that queries pass through, if they are compressed too.
    pub query_rank: Option<usize>,
    /// The width of the compressed keys and values, without the rotating channels.
    pub rank: usize,
    /// The width of one head's values once they are expanded.
    pub value_size: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// How many tokens a token attends to, itself included.
    pub tokens: usize,
    /// By layer: whether the window applies.
    pub layers: Vec<bool>,
}

/// gpt-oss's activation: `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within it of zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clamp {
    pub alpha: f32,
    pub limit: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub family: Family,
    pub layers: usize,
    /// The files may hold so many more layers, for next-token prediction. They are not loaded.
    pub skipped_layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of one head's queries and keys.
    pub head_size: usize,
    /// Whether each head's queries and keys are normalized before they rotate.
    pub head_norms: bool,
    pub sinks: bool,
    pub latent: Option<Latent>,
    pub window: Option<Window>,
    /// The inner width of a dense feed-forward block.
    pub ffn: usize,
    pub experts: Option<Experts>,
    /// Replaces SwiGLU.
    pub clamp: Option<Clamp>,
    /// The matrices that have a bias, in every layer that has them.
    pub biased: Vec<Part>,
    pub vocabulary: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub attention_scale: f32,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_divisor: f32,
}

impl Config {
    /// A Llama without options, whose other sizes are still to be set.
    pub(crate) fn plain(family: Family, hidden: usize, heads: usize, head_size: usize) -> Self {
        Self {
            family,
            layers: 0,
            skipped_layers: 0,
            hidden,
            heads,
            kv_heads: heads,
            head_size,
            head_norms: false,
            sinks: false,
            latent: None,
            window: None,
            ffn: 0,
            experts: None,
            clamp: None,
            biased: Vec::new(),
            vocabulary: 0,
            context: 0,
            norm_epsilon: 0.0,
            rope: Rope::plain(head_size, false),
            attention_scale: (head_size as f32).sqrt().recip(),
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_divisor: 1.0,
        }
    }

    /// Query heads per KV head.
    pub fn group_size(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The width of one head's output.
    pub fn value_size(&self) -> usize {
        self.latent.map_or(self.head_size, |latent| latent.value_size)
    }

    /// The widths of the keys and of the values that a head attends over.
    pub fn attended_sizes(&self) -> [usize; 2] {
        self.latent.map_or([self.head_size; 2], |latent| [latent.rank + self.rope.size, latent.rank])
    }

    /// What the cache holds of one token for one KV head. Latent values are a part of the keys.
    pub fn cached_values(&self) -> usize {
        let [keys, values] = self.attended_sizes();
        if self.latent.is_some() { keys } else { keys + values }
    }

    /// `None` if the layer is dense.
    pub fn experts_at(&self, layer: usize) -> Option<Experts> {
        self.experts.filter(|experts| layer >= experts.dense_layers)
    }

    /// `None` if the layer attends to all earlier tokens.
    pub fn window_at(&self, layer: usize) -> Option<usize> {
        self.window.as_ref().filter(|window| window.layers.get(layer) == Some(&true)).map(|window| window.tokens)
    }

    /// Sets the window of the layers for which `slides` holds.
    pub(crate) fn slide(&mut self, tokens: Option<usize>, slides: impl Fn(usize) -> bool) {
        let layers: Vec<bool> = (0..self.layers.min(MAX_LAYERS)).map(slides).collect();
        self.window = tokens.filter(|_| layers.contains(&true)).map(|tokens| Window { tokens, layers });
    }

    /// Forgets experts that no layer has.
    pub(crate) fn drop_unused_experts(&mut self) {
        self.experts = self.experts.filter(|experts| experts.dense_layers < self.layers);
    }

    /// Applies YaRN, which multiplies the rotating channels of queries and keys by one number, and all by another.
    pub(crate) fn stretch(&mut self, yarn: &Yarn, of_rotating: f64, of_all: f64) {
        self.rope.stretch_as_yarn(yarn);
        self.rope.magnitude *= of_rotating as f32;
        self.attention_scale *= (of_all * of_all) as f32;
        self.context = self.context.max(yarn.context());
    }

    pub(crate) fn validate(&self) -> Result<(), Problem> {
        let experts = self.experts.unwrap_or(Experts::plain(1, 1, 1));
        let latent = self.latent.unwrap_or(Latent { query_rank: None, rank: 1, value_size: 1 });
        let most_rotating = self.head_size.saturating_sub(self.latent.is_some().into());
        let reachable = (experts.count / experts.groups.max(1)).saturating_mul(experts.chosen_groups);
        for (name, value, limit) in [
            ("layer count", self.layers, MAX_LAYERS),
            ("count of prediction layers", self.skipped_layers.max(1), MAX_LAYERS),
            ("hidden size", self.hidden, MAX_WIDTH),
            ("head count", self.heads, MAX_WIDTH),
            ("KV head count", self.kv_heads, if self.latent.is_some() { 1 } else { self.heads }),
            ("head size", self.head_size, MAX_HEAD_SIZE),
            ("count of rotating channels", self.rope.size, most_rotating),
            ("query rank", latent.query_rank.unwrap_or(1), MAX_WIDTH),
            ("KV rank", latent.rank, MAX_WIDTH),
            ("value size", latent.value_size, MAX_HEAD_SIZE),
            ("sliding window", self.window.as_ref().map_or(1, |window| window.tokens), MAX_COUNT),
            ("feed-forward size", self.ffn, MAX_WIDTH),
            ("expert count", experts.count, MAX_EXPERTS),
            ("count of experts in all layers", experts.count.saturating_mul(self.layers), MAX_EXPERTS_IN_ALL),
            ("expert size", experts.ffn, MAX_WIDTH),
            ("shared expert size", experts.shared_ffn.max(1), MAX_WIDTH),
            ("count of expert groups", experts.groups, experts.count),
            ("count of expert groups per token", experts.chosen_groups, experts.groups),
            ("count of experts per token", experts.per_token, reachable),
            ("count of layers with experts", self.layers.saturating_sub(experts.dense_layers), self.layers),
            ("vocabulary size", self.vocabulary, MAX_COUNT),
            ("context length", self.context, MAX_COUNT),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(Problem::Corrupt(format!("its {name} is {value}, outside 1 to {limit}")));
            }
        }
        let factors = self.rope.factors.iter().flatten().map(|&factor| ("RoPE scaling", factor));
        let clamp = self.clamp.iter().flat_map(|clamp| [("SwiGLU alpha", clamp.alpha), ("SwiGLU limit", clamp.limit)]);
        let constants = [
            ("norm epsilon", self.norm_epsilon),
            ("RoPE base", self.rope.base),
            ("RoPE scaling", self.rope.position_scale),
            ("RoPE attention factor", self.rope.magnitude),
            ("attention scale", self.attention_scale),
            ("embedding scale", self.embedding_scale),
            ("residual scale", self.residual_scale),
            ("expert scale", experts.scale),
            ("logit scale", self.logit_divisor),
        ];
        let mut numbers = constants.into_iter().chain(factors).chain(clamp);
        if let Some((name, value)) = numbers.find(|(_, value)| !value.is_finite() || *value <= 0.0) {
            return Err(Problem::Corrupt(format!("its {name} is {value}, not a positive number")));
        }
        let Self { heads, kv_heads, head_size, .. } = self;
        let Experts { count, groups, .. } = experts;
        let flaw = if !heads.is_multiple_of(*kv_heads) || !head_size.is_multiple_of(2) {
            format!("{heads} heads of size {head_size} cannot share {kv_heads} KV heads")
        } else if !self.rope.size.is_multiple_of(2) {
            format!("its {} rotating channels do not form pairs", self.rope.size)
        } else if !count.is_multiple_of(groups) || count / groups < experts.scores_per_group() {
            format!("its {count} experts do not form {groups} groups")
        } else {
            return Ok(());
        };
        Err(Problem::Corrupt(flaw))
    }
}
