//! A model's sizes and constants, whatever format they came from.

use crate::Problem;
use serde::{Deserialize, Serialize};

const MAX_LAYERS: usize = 1024;
const MAX_HEAD_SIZE: usize = 1024;
const MAX_WIDTH: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Family {
    Llama,
    GraniteMoe,
}

impl Family {
    /// `model_type` in `config.json` and `general.architecture` in GGUF agree for these families.
    pub(crate) fn from_name(name: &str) -> Result<Self, Problem> {
        match name {
            "llama" => Ok(Self::Llama),
            "granitemoe" => Ok(Self::GraniteMoe),
            _ => Err(Problem::Unsupported(format!(
                "its architecture is {}, and only llama and granitemoe run",
                crate::error::quoted(name)
            ))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub per_token: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub base: f32,
    pub position_scale: f32,
    /// GGUF files store queries and keys so that neighbouring channels rotate together.
    pub interleaved: bool,
    /// What each frequency is divided by, where the config says so. GGUF stores these as a weight.
    pub factors: Option<Vec<f32>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub family: Family,
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The inner width of the feed-forward block, or of one expert.
    pub ffn: usize,
    pub experts: Option<Experts>,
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
    /// Query heads per KV head.
    pub fn group_size(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub(crate) fn validate(&self) -> Result<(), Problem> {
        let experts = self.experts.unwrap_or(Experts { count: 1, per_token: 1 });
        for (name, value, limit) in [
            ("layer count", self.layers, MAX_LAYERS),
            ("hidden size", self.hidden, MAX_WIDTH),
            ("head count", self.heads, MAX_WIDTH),
            ("KV head count", self.kv_heads, self.heads),
            ("head size", self.head_size, MAX_HEAD_SIZE),
            ("feed-forward size", self.ffn, MAX_WIDTH),
            ("expert count", experts.count, MAX_WIDTH),
            ("count of experts per token", experts.per_token, experts.count),
            ("vocabulary size", self.vocabulary, MAX_COUNT),
            ("context length", self.context, MAX_COUNT),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(Problem::Corrupt(format!("its {name} is {value}, outside 1 to {limit}")));
            }
        }
        let factors = self.rope.factors.iter().flatten().map(|&factor| ("RoPE scaling", factor));
        let constants = [
            ("norm epsilon", self.norm_epsilon),
            ("RoPE base", self.rope.base),
            ("RoPE scaling", self.rope.position_scale),
            ("attention scale", self.attention_scale),
            ("embedding scale", self.embedding_scale),
            ("residual scale", self.residual_scale),
            ("logit scale", self.logit_divisor),
        ];
        if let Some((name, value)) = factors.chain(constants).find(|(_, value)| !value.is_finite() || *value <= 0.0) {
            return Err(Problem::Corrupt(format!("its {name} is {value}, not a positive number")));
        }
        if !self.heads.is_multiple_of(self.kv_heads) || !self.head_size.is_multiple_of(2) {
            let Self { heads, kv_heads, head_size, .. } = self;
            return Err(Problem::Corrupt(format!(
                "{heads} heads of size {head_size} cannot share {kv_heads} KV heads"
            )));
        }
        match (self.family, self.experts) {
            (Family::Llama, Some(_)) => Err(Problem::Unsupported("it is a Llama with experts, such as Mixtral".into())),
            (Family::GraniteMoe, None) => Err(Problem::Corrupt("it gives no expert count".into())),
            _ => Ok(()),
        }
    }
}
