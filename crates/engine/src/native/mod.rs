//! The native engine: model graphs on ggml, sharded over ranks.
//!
//! Rank 0 leads. It turns each step into an order, which every rank carries out on its own shard.

mod batch;
mod block;
mod cache;
mod groups;
mod halves;
mod head;
mod lane;
mod layers;
mod leader;
mod loader;
mod order;
mod pass;
mod pool;
mod program;
mod progress;
mod rank;
mod shape;
mod shard_model;
mod stage;
mod tables;
mod transfers;
mod workspace;

pub(crate) use leader::Leader;
pub(crate) use loader::Weights;
pub(crate) use loader::kind;
pub(crate) use rank::Rank;

use pyrosome_checkpoint::{Capacity, KvType, Layout, Model};
use serde::{Deserialize, Serialize};

/// What all ranks of an instance agree on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankConfig {
    pub model: Model,
    pub layout: Layout,
    pub kv_type: KvType,
    pub capacity: Capacity,
    /// Whether one half of a large step computes while the other's sum travels.
    pub overlaps_sums: bool,
}

#[cfg(test)]
mod tests;
