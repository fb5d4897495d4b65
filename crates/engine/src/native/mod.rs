//! The native engine: model graphs on ggml, sharded over ranks.
//!
//! Rank 0 leads. It turns each step into an order, which every rank carries out on its own shard.

mod batch;
mod cache;
mod extents;
mod families;
mod layers;
mod leader;
mod loader;
mod order;
mod pass;
mod program;
mod rank;
mod shard_model;

pub(crate) use leader::Leader;
pub(crate) use rank::Rank;

use pyrosome_checkpoint::{DataType, Layout, Model};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// The most tokens in one step. It bounds the compute buffers.
const STEP_TOKENS: usize = 512;
/// Extents and attention windows grow by this many tokens, and a decode graph is reused for as long.
const GRANULE: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KvType {
    #[default]
    F16,
    F32,
    Q8_0,
}

impl KvType {
    pub fn data_type(self) -> DataType {
        match self {
            Self::F16 => DataType::F16,
            Self::F32 => DataType::F32,
            Self::Q8_0 => DataType::Q8_0,
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.data_type().to_string().to_lowercase())
    }
}

impl FromStr for KvType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |kv_type: &Self| kv_type.to_string().eq_ignore_ascii_case(text.trim());
        [Self::F16, Self::F32, Self::Q8_0].into_iter().find(named).ok_or("choose f16, f32 or q8_0")
    }
}

/// What all ranks of an instance agree on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankConfig {
    pub model: Model,
    pub layout: Layout,
    pub kv_type: KvType,
    /// The longest sequence.
    pub context: usize,
    /// The tokens of all sequences together. The pool holds at least one context.
    pub pool_tokens: usize,
}

impl RankConfig {
    fn slots(&self) -> usize {
        self.pool_tokens.max(self.context).next_multiple_of(GRANULE)
    }
}

#[cfg(test)]
mod tests;
