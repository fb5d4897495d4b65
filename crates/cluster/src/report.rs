//! All that a node says about itself. Only the node writes its report, and the others pass it on.

use crate::check::Failures;
use crate::gpus::Devices;
use crate::identity::{Identity, Signature};
use crate::instance::Traffic;
use crate::ledger::Record;
use crate::{DownloadStatus, Error, InstanceState, PeerProblem, RankStatus};
use pyrosome_comm::Transport;
use pyrosome_planner::Speed;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

/// What a link is taken to carry until it has been measured: gigabit Ethernet.
const ASSUMED_BYTES_PER_S: f64 = 125e6;
/// Paths are ranked by the time that a message of this size takes.
const TYPICAL_MESSAGE_BYTES: f64 = 65_536.0;

/// What stays the same while a node runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub id: String,
    /// Grows with every start.
    pub incarnation: u64,
    pub name: String,
    pub host: String,
    pub listen: SocketAddr,
    /// Equal for nodes that share a loopback interface.
    pub network: String,
    pub has_rdma: bool,
    pub core_pool: String,
    pub cores: usize,
    pub threads: usize,
    pub kernels: String,
    pub worker: bool,
    pub memory_bytes: u64,
    /// Set if the memory was detected. Workers with the same pool divide it.
    pub memory_pool: Option<String>,
    pub devices: Devices,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub profile: Profile,
    pub sequence: u64,
    pub leaving: bool,
    /// The CPU's. `None` until it is measured, which it is after the GPUs.
    pub speed: Option<Speed>,
    /// By name, or why the GPU failed its test.
    pub gpu_speeds: BTreeMap<String, Result<Speed, String>>,
    pub failed_checks: Failures,
    pub addresses: Vec<IpAddr>,
    /// The nodes to which it has a connection, whoever dialed.
    pub neighbours: BTreeSet<String>,
    /// The paths that it dialed, the best to each node first.
    pub links: Vec<LinkReport>,
    /// The nodes that are up but that its ranks cannot dial.
    pub unreached: BTreeSet<String>,
    pub problems: Vec<PeerProblem>,
    pub downloads: Vec<DownloadStatus>,
    /// The instances that it has been asked for and that wait for a download.
    pub awaited: Vec<Record>,
    /// By record key: its whole copies of the instances' models.
    pub whole: BTreeMap<String, Signature>,
    /// By record key: the RAM set aside for its ranks.
    pub hosted: BTreeMap<String, u64>,
    /// The same for each GPU, by its name.
    pub hosted_on_gpus: BTreeMap<String, BTreeMap<String, u64>>,
    /// By record key: the instances of which it is the steward.
    pub duties: BTreeMap<String, DutyReport>,
}

impl Report {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            sequence: 0,
            leaving: false,
            speed: None,
            gpu_speeds: BTreeMap::new(),
            failed_checks: BTreeMap::new(),
            addresses: Vec::new(),
            neighbours: BTreeSet::new(),
            links: Vec::new(),
            unreached: BTreeSet::new(),
            problems: Vec::new(),
            downloads: Vec::new(),
            awaited: Vec::new(),
            whole: BTreeMap::new(),
            hosted: BTreeMap::new(),
            hosted_on_gpus: BTreeMap::new(),
            duties: BTreeMap::new(),
        }
    }

    pub fn version(&self) -> (u64, u64) {
        (self.profile.incarnation, self.sequence)
    }

    /// The measurements of the path that its ranks would take to this node.
    pub fn rates_to(&self, node: &str) -> &[Rate] {
        self.links.iter().find(|link| link.to == node).map_or(&[], |link| &link.rates)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkReport {
    pub to: String,
    pub address: SocketAddr,
    pub interface: Option<String>,
    /// How long TCP took to connect.
    pub handshake_s: f64,
    /// One for each transport that works. Empty until the path is measured.
    pub rates: Vec<Rate>,
    /// Why RDMA is not among them.
    pub no_rdma: Option<String>,
}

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DutyReport {
    pub generation: u64,
    pub state: InstanceState,
    /// The last failure.
    pub error: Option<Error>,
    pub run: Option<RunReport>,
    /// Of that run's files.
    pub identity: Option<Identity>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunReport {
    pub epoch: u64,
    pub nodes: Vec<String>,
    pub ranks: Vec<RankStatus>,
    /// It loads or serves, or did a moment ago.
    pub busy: bool,
    pub sample: Sample,
}

/// Figures that change with every token. They are brought up to date only when a node asks, to keep gossip quiet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// In microseconds since 1970. `None` while it loads or has open requests.
    pub idle_since: Option<u64>,
    pub decode_tokens_per_s: Option<f64>,
    pub traffic: Traffic,
}
