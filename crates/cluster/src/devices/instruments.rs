//! How a node finds out what its devices and paths can do.

use super::gpus::NodeGpu;
use futures_util::future::BoxFuture;
use pyrosome_comm::Transport;
use pyrosome_engine::check::Outcome;
use pyrosome_mesh::Path;
use pyrosome_planner::Speed;
use serde::{Deserialize, Serialize};
use std::fs::File;

/// What a link is taken to carry until it has been measured: gigabit Ethernet.
const ASSUMED_BYTES_PER_S: f64 = 125e6;
/// Paths are ranked by the time that a message of this size takes.
const TYPICAL_MESSAGE_BYTES: f64 = 65_536.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rate {
    pub kind: Transport,
    /// One way.
    pub latency_s: f64,
    /// `None` if the test was left out so as not to disturb a running instance.
    pub bytes_per_s: Option<f64>,
}

impl Rate {
    pub fn bandwidth(&self) -> f64 {
        self.bytes_per_s.unwrap_or(ASSUMED_BYTES_PER_S)
    }

    pub fn message_s(&self) -> f64 {
        self.latency_s + TYPICAL_MESSAGE_BYTES / self.bandwidth()
    }
}

/// The transports that work, best first, and why RDMA is not among them.
pub(crate) type PathRates = (Vec<Rate>, Option<String>);

pub(crate) trait Instruments: Send + Sync {
    /// Waits until no other node on this host is measuring, and keeps them out until the file is dropped.
    fn turn(&self) -> BoxFuture<'_, Option<File>>;
    /// The outcomes of the known answers that a device does not pass.
    fn check<'a>(&'a self, device: &'a str, cases: &'a [String]) -> BoxFuture<'a, Vec<Outcome>>;
    /// A GPU's speed or the CPU's, within `free` bytes. With `again`, a stored one stands only if a new one is not
    /// clearly faster.
    fn measure<'a>(&'a self, gpu: Option<&'a NodeGpu>, free: u64, again: bool) -> BoxFuture<'a, Result<Speed, String>>;
    /// `None` if the other node is being measured already. A `gentle` test sends only a few small messages.
    fn probe<'a>(&'a self, path: &'a Path, gentle: bool) -> BoxFuture<'a, Result<Option<PathRates>, String>>;
}
