//! The cluster as `status` and `/v1/cluster` show it.

mod gather;

use crate::{DownloadStatus, SoleCopy};
use pyrosome_checkpoint::{KvType, Stage};
use pyrosome_comm::Transport;
use pyrosome_engine::check::Outcome;
use pyrosome_planner::{EngineKind, PlannedRank, Split};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    pub nodes: Vec<NodeStatus>,
    pub links: Vec<LinkStatus>,
    pub instances: Vec<InstanceStatus>,
    pub downloads: Vec<DownloadStatus>,
    pub sole_copies: Vec<SoleCopy>,
    /// What a node dials in vain or refuses, and its own faults.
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
    /// The measured rate of reading weights.
    pub bytes_per_s: Option<f64>,
    pub flops: Option<f64>,
    /// The measured cost of starting a graph segment.
    pub segment_us: Option<f64>,
    /// Why its CPU takes no rank, if it failed the known answers that every model needs.
    pub cpu_unused: Option<String>,
    /// By device, the known answers that it has failed. It takes no rank of a model that needs one of them.
    #[serde(default)]
    pub failed_checks: BTreeMap<String, Vec<Outcome>>,
    pub gpus: Vec<GpuStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuStatus {
    /// What `--device` takes, such as `CUDA0`.
    pub name: String,
    pub description: String,
    pub back_end: String,
    /// `None` if the driver does not say.
    pub memory_bytes: Option<u64>,
    pub offered_bytes: u64,
    pub free_bytes: u64,
    /// Whether its memory is the host's.
    pub unified: bool,
    pub bytes_per_s: Option<f64>,
    pub flops: Option<f64>,
    /// The measured cost of stopping for it.
    pub wait_us: Option<f64>,
    /// Why it takes no rank.
    pub unused: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkStatus {
    pub from: String,
    pub to: String,
    pub kind: Transport,
    pub address: String,
    /// On the side of `from`.
    pub interface: Option<String>,
    /// One way. Until the link is measured it is half of a TCP handshake.
    pub latency_us: f64,
    pub bytes_per_s: Option<f64>,
    /// Whether ranks take this link and not another between the two nodes.
    pub preferred: bool,
    /// There is no link back, so no instance spans the two nodes.
    pub one_way: bool,
    /// Why the two nodes have no RDMA link.
    pub no_rdma: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InstanceState {
    Downloading,
    Loading,
    Ready,
    Recovering,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InstanceStatus {
    pub id: String,
    pub model: String,
    pub aliases: Vec<String>,
    /// `None` while there is no plan.
    pub engine: Option<EngineKind>,
    /// What converting the model's weights costs.
    pub notes: Vec<String>,
    pub only_embeds: bool,
    pub split: Split,
    /// The split in words.
    pub shape: String,
    pub pinned: bool,
    pub degraded: bool,
    /// The last failure, unless the instance is ready on its chosen plan.
    pub error: Option<String>,
    pub state: InstanceState,
    pub context: usize,
    /// How many requests it can run at once.
    pub sequences: usize,
    pub kv_type: KvType,
    pub predicted_decode_tokens_per_s: Option<f64>,
    /// Over the last few hundred tokens of requests that ran alone.
    pub measured_decode_tokens_per_s: Option<f64>,
    pub running_requests: usize,
    pub queued_requests: usize,
    /// The KV pool: the room of running requests, what the prefix cache keeps, and its size.
    pub kv_used_tokens: usize,
    pub kv_cached_tokens: usize,
    pub kv_pool_tokens: usize,
    /// Speculative decoding: the model that guesses, and the tokens guessed and guessed right since the instance loaded.
    pub draft: Option<String>,
    pub guessed_tokens: u64,
    pub accepted_tokens: u64,
    /// The pipeline's stages, which take the ranks in order.
    pub stages: Vec<Stage>,
    pub ranks: Vec<RankStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStatus {
    pub node: String,
    pub pid: Option<u32>,
    /// The weights that it holds.
    pub bytes: u64,
    /// The memory set aside for it: weights, KV pool and compute buffers.
    pub reserved_bytes: u64,
    /// `CPU`, or the name of one of its node's GPUs.
    pub device: String,
    /// The parts of `reserved_bytes` and of `bytes` that lie on that GPU.
    pub gpu_bytes: u64,
    pub gpu_weight_bytes: u64,
    /// How many layers keep their experts in RAM beside a GPU.
    pub ram_expert_layers: usize,
    /// What it read from the model's files.
    pub read_bytes: u64,
    /// The weights that the native engine has loaded so far.
    pub loaded_bytes: u64,
    pub transports: Vec<Transport>,
    /// Why some link is not on a better transport.
    pub fallbacks: Vec<String>,
    /// Seconds since it loaded: computing, in collectives and transfers, and waiting for other ranks in a step.
    pub compute_s: f64,
    pub network_s: f64,
    pub wait_s: f64,
    /// The prompt and answer tokens that it has processed.
    pub tokens: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerProblem {
    pub node: String,
    pub address: String,
    pub error: String,
}

impl RankStatus {
    pub(crate) fn planned(rank: &PlannedRank) -> Self {
        Self {
            node: rank.name.clone(),
            pid: None,
            bytes: rank.weight_bytes,
            reserved_bytes: rank.bytes,
            device: rank.device().to_owned(),
            gpu_bytes: rank.gpu_bytes(),
            gpu_weight_bytes: 0,
            ram_expert_layers: rank.ram_expert_layers().len(),
            read_bytes: 0,
            loaded_bytes: 0,
            transports: Vec::new(),
            fallbacks: Vec::new(),
            compute_s: 0.0,
            network_s: 0.0,
            wait_s: 0.0,
            tokens: 0,
        }
    }
}

impl fmt::Display for PeerProblem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} cannot use {}: {}", self.node, self.address, self.error)
    }
}
