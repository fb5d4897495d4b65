//! Reports and records turned into what users read.

use super::{Deployment, GpuStatus, LinkStatus, NodeStatus, SoleCopy, Status};
use crate::devices::{CPU, Hardware, Links, Listed, NodeGpu, Rate, free_bytes, offered_bytes};
use crate::files::{Copies, Downloads};
use crate::instances::{InstanceState, Record, Snapshot};
use pyrosome_comm::Transport;
use pyrosome_mesh::{Members, Report};
use std::net::SocketAddr;

/// Microseconds, to two places.
fn microseconds(seconds: f64) -> f64 {
    (seconds * 1e8).round() / 100.0
}

fn gpu_status(members: &Members, node: &Report, gpu: &NodeGpu) -> GpuStatus {
    let (hardware, Listed { name, description, back_end, memory_bytes, unified, .. }) =
        (node.section::<Hardware>(), gpu.listed.clone());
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
fn sole_copies(cluster @ Snapshot { members, ledger }: &Snapshot) -> Vec<SoleCopy> {
    let in_company = ledger.live().filter(|_| members.others().next().is_some());
    let sole = in_company.filter(|(key, _)| cluster.state_of(key) == Some(InstanceState::Ready)).filter_map(
        |(key, record)| {
            let mut holders = members.up().filter(|node| node.section::<Copies>().0.contains_key(key));
            let node = holders.next().map(|node| node.profile.name.clone());
            holders.next().is_none().then(|| SoleCopy { model: record.spec.model.to_string(), node })
        },
    );
    sole.collect()
}

impl Status {
    pub(crate) fn of(cluster @ Snapshot { members, .. }: &Snapshot) -> Self {
        let mut nodes: Vec<_> = members.others().chain([&members.own]).collect();
        nodes.sort_by_key(|node| (&node.profile.name, &node.profile.id));
        let up = || nodes.iter().filter(|node| members.is_up(&node.profile.id));
        Self {
            nodes: nodes.iter().map(|node| node_status(members, node)).collect(),
            links: up().flat_map(|node| link_statuses(members, node)).collect(),
            instances: cluster.instances().map(|(_, status)| status).collect(),
            downloads: up().flat_map(|node| node.section::<Downloads>().0.clone()).collect(),
            sole_copies: sole_copies(cluster),
            problems: up().flat_map(|node| node.problems.clone()).collect(),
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
