//! The cluster as `status` and `/v1/cluster` show it.

use crate::files::{Copies, DownloadStatus, Downloads, RemovalStatus};
use crate::instances::{InstanceState, InstanceStatus, Record, Snapshot};
use crate::named::{NameStatus, name_conflicts, name_statuses};
use pyrosome_comm::Transport;
use pyrosome_engine::check::Outcome;
use pyrosome_mesh::{Members, PeerProblem, Report};
use pyrosome_planner::{Options, Plan};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

use crate::devices::{CPU, Hardware, Links, NodeGpu, Rate, free_bytes, offered_bytes};
use pyrosome_engine::Gpu;
use std::net::SocketAddr;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    pub nodes: Vec<NodeStatus>,
    pub links: Vec<LinkStatus>,
    pub instances: Vec<InstanceStatus>,
    pub named_models: Vec<NameStatus>,
    pub downloads: Vec<DownloadStatus>,
    pub sole_copies: Vec<SoleCopy>,
    /// What nodes were downloading when they went down.
    #[serde(default)]
    pub stopped_downloads: Vec<DownloadStatus>,
    #[serde(default)]
    pub pending_removals: Vec<RemovalStatus>,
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

/// Microseconds, to two places.
fn microseconds(seconds: f64) -> f64 {
    (seconds * 1e8).round() / 100.0
}

fn gpu_status(members: &Members, node: &Report, gpu: &NodeGpu) -> GpuStatus {
    let Gpu { name, description, back_end, memory_bytes, unified, .. } = gpu.listed.clone();
    let hardware = node.section::<Hardware>();
    let speed = hardware.gpu_speeds.get(&name).and_then(|speed| speed.as_ref().ok());
    GpuStatus {
        offered_bytes: offered_bytes(members, node, &name),
        free_bytes: free_bytes(members, node, &name, &[]),
        bytes_per_s: speed.map(|speed| speed.bytes_per_s.round()),
        wait_us: speed.map(|speed| microseconds(speed.wait_s)),
        flops: speed.map(|speed| speed.flops.round()),
        unused: hardware.unused(gpu),
        name,
        description,
        back_end,
        memory_bytes,
        unified,
    }
}

fn node_status(members: &Members, node @ Report { profile, addresses, .. }: &Report) -> NodeStatus {
    let hardware @ Hardware { speed, .. } = node.section();
    let dialed = members.own.section::<Links>().best_to(&profile.id).map(|link| link.address);
    let announced = addresses.first().map(|&ip| SocketAddr::new(ip, profile.listen.port()));
    NodeStatus {
        id: profile.id.clone(),
        name: profile.name.clone(),
        state: if members.is_up(&profile.id) { "up" } else { "down" }.to_owned(),
        host: profile.host.clone(),
        address: dialed.or(announced).unwrap_or(profile.listen).to_string(),
        threads: hardware.threads,
        kernels: hardware.kernels.clone(),
        worker: hardware.worker,
        memory_bytes: offered_bytes(members, node, CPU),
        free_bytes: free_bytes(members, node, CPU, &[]),
        bytes_per_s: speed.map(|speed| speed.bytes_per_s.round()),
        flops: speed.map(|speed| speed.flops.round()),
        segment_us: speed.map(|speed| microseconds(speed.segment_s)),
        cpu_unused: hardware.basic_failure(CPU),
        failed_checks: hardware.failed_checks.clone(),
        gpus: hardware.devices.gpus.iter().map(|gpu| gpu_status(members, node, gpu)).collect(),
    }
}

fn link_statuses(members: &Members, from: &Report) -> Vec<LinkStatus> {
    let (mut statuses, links) = (Vec::new(), &from.section::<Links>().0);
    for (index, link) in links.iter().enumerate().filter(|(_, link)| members.is_up(&link.to)) {
        let is_best = links[..index].iter().all(|earlier| earlier.to != link.to);
        let guess = [Rate { kind: Transport::Tcp, latency_s: link.handshake_s / 2.0, bytes_per_s: None }];
        let rates = if link.rates.is_empty() { &guess[..] } else { &link.rates };
        statuses.extend(rates.iter().enumerate().map(|(index, rate)| LinkStatus {
            from: from.profile.name.clone(),
            to: members.name(&link.to),
            kind: rate.kind,
            address: link.address.to_string(),
            interface: link.interface.clone(),
            latency_us: microseconds(rate.latency_s),
            bytes_per_s: rate.bytes_per_s.map(f64::round),
            no_rdma: link.no_rdma.clone(),
            preferred: is_best && index == 0,
            one_way: members.get(&link.to).is_some_and(|to| to.unreached.contains(&from.profile.id)),
        }));
    }
    statuses.sort_by(|a, b| a.to.cmp(&b.to));
    statuses
}

/// On a single machine there is nothing to say.
fn sole_copies(cluster @ Snapshot { members, ledger, .. }: &Snapshot) -> Vec<SoleCopy> {
    let in_company = ledger.live().filter(|_| members.others().next().is_some());
    let sole = |(key, record): (&String, &Record)| {
        let mut holders = members.up().filter(|node| node.section::<Copies>().0.contains_key(key));
        let node = holders.next().map(|node| node.profile.name.clone());
        holders.next().is_none().then(|| SoleCopy { model: record.spec.model.to_string(), node })
    };
    in_company.filter(|(key, _)| cluster.state_of(key) == Some(InstanceState::Ready)).filter_map(sole).collect()
}

pub(crate) fn downloads(members: &Members) -> Vec<DownloadStatus> {
    let mut nodes = Vec::from_iter(members.up());
    nodes.sort_by_key(|node| (&node.profile.name, &node.profile.id));
    nodes.into_iter().flat_map(|node| node.section::<Downloads>().0.clone()).collect()
}

impl Status {
    pub(crate) fn of(cluster @ Snapshot { members, .. }: &Snapshot) -> Self {
        let mut nodes: Vec<_> = members.others().chain([&members.own]).collect();
        nodes.sort_by_key(|node| (&node.profile.name, &node.profile.id));
        let down = nodes.iter().filter(|node| !members.is_up(&node.profile.id));
        let up = || nodes.iter().filter(|node| members.is_up(&node.profile.id));
        Self {
            nodes: nodes.iter().map(|node| node_status(members, node)).collect(),
            links: up().flat_map(|node| link_statuses(members, node)).collect(),
            instances: cluster.instances().map(|(_, status)| status).collect(),
            named_models: name_statuses(members),
            downloads: downloads(members),
            sole_copies: sole_copies(cluster),
            stopped_downloads: down.flat_map(|node| node.section::<Downloads>().0.clone()).collect(),
            pending_removals: RemovalStatus::all(members),
            problems: up().flat_map(|node| node.problems.clone()).chain(name_conflicts(members)).collect(),
        }
    }
}

impl Deployment {
    pub(crate) fn all(cluster: &Snapshot) -> Vec<Self> {
        let deployment = |(Record { spec, assignment, version, .. }, status): (&Record, _)| Self {
            status,
            options: spec.options.clone(),
            plan: assignment.plan().cloned(),
            owner: if assignment.owner.is_empty() { &version.author } else { &assignment.owner }.clone(),
        };
        cluster.instances().map(deployment).collect()
    }
}
