//! What a runner has done and holds, for `status` and metrics.

use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// One rank's totals since it loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub computing: Duration,
    /// In all-reduces, dispatches and combines, which includes waiting for the slowest rank to arrive.
    pub collectives: Duration,
    /// Sending to the next stage.
    pub sending: Duration,
    /// For another stage's result.
    pub waiting: Duration,
    pub tokens: u64,
}

/// The KV pool, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolUse {
    /// Set aside for running sequences.
    pub used: usize,
    /// Kept from finished sequences, until their room is needed.
    pub cached: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub work: Work,
    /// This and the pool come from rank 0 alone.
    pub running: usize,
    pub pool: PoolUse,
}

/// Written between steps and read by the thread that reports, so that reporting costs a step nothing.
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Mutex<Figures>>);

impl Meter {
    pub fn update<T>(&self, change: impl FnOnce(&mut Figures) -> T) -> T {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
