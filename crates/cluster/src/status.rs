//! The cluster as `status` and `/v1/cluster` show it.

use crate::Split;
use pyrosome_comm::Transport;
use pyrosome_engine::KvType;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    pub nodes: Vec<NodeStatus>,
    pub links: Vec<LinkStatus>,
    pub instances: Vec<InstanceStatus>,
    pub downloads: Vec<DownloadStatus>,
    /// Addresses that a node dials in vain, or refuses.
    pub problems: Vec<PeerProblem>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    pub id: String,
    pub name: String,
    /// `up` or `down`.
    pub state: String,
    pub host: String,
    pub address: String,
    pub threads: usize,
    /// The back end and the vector instructions in use.
    pub kernels: String,
    /// Whether it takes shards.
    pub worker: bool,
    pub memory_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkStatus {
    pub from: String,
    pub to: String,
    pub kind: Transport,
    /// Half of the fastest TCP handshake seen.
    pub latency_us: f64,
    /// Not measured.
    pub bytes_per_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InstanceState {
    Downloading,
    Loading,
    Ready,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InstanceStatus {
    pub id: String,
    pub model: String,
    pub aliases: Vec<String>,
    pub split: Split,
    pub degraded: bool,
    pub error: Option<String>,
    pub state: InstanceState,
    pub context: usize,
    pub kv_type: KvType,
    pub ranks: Vec<RankStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStatus {
    pub node: String,
    pub pid: Option<u32>,
    /// The weights that it holds.
    pub bytes: u64,
    /// What it read from the model's files.
    pub read_bytes: u64,
    pub transports: Vec<Transport>,
    /// Why some link is not on a better transport.
    pub fallbacks: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DownloadStatus {
    pub node: String,
    pub model: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerProblem {
    pub node: String,
    pub address: String,
    pub error: String,
}

impl InstanceStatus {
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        // Paths differ by case on most file systems. Other names do not.
        let same = |known: &String| known == name || (!name.starts_with('/') && known.eq_ignore_ascii_case(name));
        [&self.id, &self.model].into_iter().chain(&self.aliases).any(same)
    }
}

/// A byte count as people read it.
pub fn size(bytes: u64) -> String {
    let step = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][step as usize];
    format!("{:.*} {unit}", usize::from(step > 0), bytes as f64 / (1u64 << (10 * step)) as f64)
}
