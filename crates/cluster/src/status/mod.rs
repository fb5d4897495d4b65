//! The cluster as `status` and `/v1/cluster` show it.

mod gather;

use crate::files::DownloadStatus;
use crate::instances::InstanceStatus;
use pyrosome_comm::Transport;
use pyrosome_engine::check::Outcome;
use pyrosome_mesh::PeerProblem;
use pyrosome_planner::{Options, Plan};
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

/// An instance with the plan and options behind it.
#[non_exhaustive]
pub struct Deployment {
    pub status: InstanceStatus,
    pub options: Options,
    /// The one that it runs on now.
    pub plan: Option<Plan>,
    /// The id of the node that leads it, or that took the request while it has no plan.
    pub owner: String,
}

/// A loaded model that the loss of a node would take from the cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SoleCopy {
    pub model: String,
    /// `None` if only shards are left.
    pub node: Option<String>,
}

impl fmt::Display for SoleCopy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, node } = self;
        let is_plain = model.chars().all(|character| character.is_alphanumeric() || "-_.+/:".contains(character));
        let word = if is_plain { model.clone() } else { format!("'{}'", model.replace('\'', r"'\''")) };
        match node {
            Some(node) => write!(
                formatter,
                "losing node {node} would lose the only copy of {model}; make another with `pyrosome pull {word} --on NODE`"
            ),
            None => {
                write!(formatter, "no node that is up has all of {model}, so it can run only on the shards that it has")
            }
        }
    }
}
