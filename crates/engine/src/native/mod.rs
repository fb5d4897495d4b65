//! The native engine: model graphs on ggml, sharded over ranks.
//!
//! Rank 0 leads. It turns each step into an order, which every rank carries out on its own shard.

mod batch;
mod block;
mod cache;
mod extents;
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

use pyrosome_checkpoint::{KvType, Layout, Model};
use serde::{Deserialize, Serialize};

/// Extents and attention windows grow by this many tokens, and a decode graph is reused for as long.
const GRANULE: usize = 256;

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
    /// The most tokens in one step. It bounds the compute buffers.
    pub step_tokens: usize,
}

impl RankConfig {
    fn slots(&self) -> usize {
        self.pool_tokens.max(self.context).next_multiple_of(GRANULE)
    }
}

#[cfg(test)]
mod tests;
