//! What was read on each host, kept as text so that it travels and is saved unchanged.

mod gather;
mod linux;
mod saved;
mod tool;

pub(crate) use linux::Linux;
pub use saved::SavedError;
pub(crate) use tool::Tools;

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The name of each reading, which is also its name in a saved folder.
pub(crate) mod file {
    pub const SW_VERS: &str = "sw_vers.txt";
    pub const IFCONFIG: &str = "ifconfig.txt";
    pub const HARDWARE_PORTS: &str = "hardware-ports.txt";
    pub const THUNDERBOLT: &str = "thunderbolt.json";
    pub const RDMA_CTL: &str = "rdma_ctl.txt";
    pub const IBV_DEVICES: &str = "ibv_devices.txt";
    pub const IBV_DEVINFO: &str = "ibv_devinfo.txt";
    pub const PMSET: &str = "pmset.txt";
    pub const SYSCTL: &str = "sysctl.txt";
    pub const FIREWALL: &str = "firewall.txt";
    pub const LINUX: &str = "linux.json";
    pub const SYSFS: &str = "sysfs-infiniband.txt";
    pub const IBV_DEVINFO_LONG: &str = "ibv_devinfo-v.txt";
    pub const RDMA_LINK: &str = "rdma-link.txt";
    pub const NVIDIA_GPUS: &str = "nvidia-gpus.txt";
    pub const NVLINK: &str = "nvlink.txt";
    pub const VERBS: &str = "verbs.json";

    pub const OF_MACOS: [&str; 8] = [SW_VERS, IFCONFIG, HARDWARE_PORTS, THUNDERBOLT, RDMA_CTL, PMSET, SYSCTL, FIREWALL];
    pub const OF_LINUX: [&str; 5] = [LINUX, SYSFS, RDMA_LINK, NVIDIA_GPUS, NVLINK];

    pub fn all() -> impl Iterator<Item = &'static str> {
        OF_MACOS.into_iter().chain(OF_LINUX).chain([IBV_DEVICES, IBV_DEVINFO, IBV_DEVINFO_LONG, VERBS])
    }
}

/// All that `doctor` judges.
#[derive(Clone, Debug, Default)]
pub struct Examination {
    pub inventories: Vec<Inventory>,
    /// `None` if no node answered.
    pub cluster: Option<ClusterView>,
}

/// One process's view of its host. Nodes on one machine may differ in their limits and device nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    /// The node's name, or else the host's.
    pub name: String,
    pub(crate) host_name: Option<String>,
    /// As `machine_id` gives it.
    pub machine: Option<String>,
    pub(crate) build: Option<Build>,
    /// A reading that is absent is not known.
    pub(crate) files: BTreeMap<String, String>,
    /// By the file that would have held the reading.
    pub(crate) failures: BTreeMap<String, Failure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub command: String,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Missing,
    TimedOut { seconds: u64 },
    Failed(String),
}

/// What the program and its modules can use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Build {
    pub version: String,
    /// The CPU's instruction sets, as words.
    pub kernels: String,
    pub unused_cpu_features: Vec<String>,
    /// Why modules at hand were not loaded.
    pub module_failures: Vec<String>,
    pub gpu_back_ends: Vec<String>,
    /// What those find, or why they could not be asked.
    pub gpus: Vec<BuildGpu>,
    pub gpu_error: Option<String>,
    /// Whether the node was told to leave GPUs alone.
    pub gpus_off: bool,
}

/// A GPU that the program can drive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BuildGpu {
    pub name: String,
    pub description: String,
    pub memory_bytes: Option<u64>,
    /// Why it takes no rank, and whether the user chose that.
    pub unused: Option<String>,
    pub left_out: bool,
}

/// The part of `comm`'s survey that is judged: what the verbs library said when it was tried.
#[derive(Debug, Deserialize)]
pub(crate) struct Verbs {
    pub library_error: Option<String>,
    pub devices: Vec<VerbsDevice>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct VerbsDevice {
    pub name: String,
    pub open_errno: Option<i32>,
    pub domain_errno: Option<i32>,
    pub register_errno: Option<i32>,
}

/// The part of `status --json` that is judged, and the nodes that gave no inventory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterView {
    pub(crate) nodes: Vec<NodeView>,
    pub(crate) links: Vec<LinkView>,
    pub(crate) problems: Vec<ProblemView>,
    /// The reason, by the node's name.
    pub silent: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeView {
    pub name: String,
    pub state: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkView {
    pub from: String,
    pub to: String,
    pub kind: String,
    pub address: Option<std::net::SocketAddr>,
    pub latency_us: Option<f64>,
    pub bytes_per_s: Option<f64>,
    pub no_rdma: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProblemView {
    pub node: String,
    pub address: String,
    pub error: String,
}
