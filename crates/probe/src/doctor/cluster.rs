//! What only running nodes can tell: who cannot dial whom, and which RDMA links passed their trial.

use super::Severity::{Error, Info, Warning};
use super::cables::Wiring;
use super::rdma::usable_devices;
use super::{Code, Finding, list};
use crate::facts::{Host, Mac};
use crate::inventory::{ClusterView, LinkView, ProblemView};
use std::collections::BTreeSet;

const SHARE_KEY: &str =
    "run `pyrosome key` on one node and `pyrosome key --set KEY` on the other, and restart that one";
const OPEN_FIREWALL: &str = "let the firewall of the host that is dialed allow the pyrosome program, on every port";
const WAKE_OR_OPEN: &str = "see that the host is awake and its node runs, and let its firewall allow the program";
const ALLOW_LOCAL_NETWORK: &str =
    "in System Settings > Privacy & Security > Local Network, allow the terminal that starts the node, and restart it";

/// The first row whose words are in a node's error. macOS gives error 65 for a connection that it forbids.
const PROBLEMS: [(&str, Code, &str, &str); 10] = [
    ("different cluster key", Code::KeyDiffers, "has another cluster key", SHARE_KEY),
    ("speaks protocol", Code::ProtocolDiffers, "speaks another protocol", "run the same version of Pyrosome on both"),
    ("(os error 65)", Code::LocalNetworkDenied, "has no route, as when macOS denies access", ALLOW_LOCAL_NETWORK),
    ("one-way", Code::LinkOneWay, "can dial this node but cannot be dialed", OPEN_FIREWALL),
    ("ranks cannot be reached", Code::RanksBlocked, "answers, but its ranks cannot be dialed", OPEN_FIREWALL),
    ("only through other nodes", Code::PortBlocked, "runs but cannot be dialed", OPEN_FIREWALL),
    ("no answer for", Code::PortBlocked, "does not answer, as when a firewall drops packets", WAKE_OR_OPEN),
    ("refused", Code::PeerUnreachable, "refuses connections", "start a node there, and compare its --listen port"),
    ("check the name", Code::PeerUnreachable, "does not resolve", "check the name given to --peer"),
    ("os error", Code::PeerUnreachable, "cannot be reached", "check the address, the cables and the routes"),
];

pub(super) fn check(cluster: Option<&ClusterView>, views: &[&Host], wiring: &Wiring) -> Vec<Finding> {
    let Some(cluster) = cluster else {
        let finding = |view: &&Host| {
            Finding::new(Code::NoNode, Info, &view.name, "no node answered, so no link between hosts was tried")
                .seen("there is no status")
                .fix("run `pyrosome serve` on each host, and then `pyrosome doctor` again")
                .run("pyrosome serve")
        };
        return views.first().filter(|view| view.inventory.build.is_some()).map(finding).into_iter().collect();
    };
    let down = cluster.nodes.iter().filter(|node| node.state != "up").map(|node| {
        Finding::new(Code::NodeDown, Warning, &node.name, "the node is down, so its host was not checked")
            .seen(format!("status: {}", node.state))
            .fix("wake the host, and run `pyrosome serve` there")
            .run("pyrosome serve")
    });
    let silent = cluster.silent.iter().map(|(node, cause)| {
        Finding::new(Code::NodeSilent, Warning, node, "the node sent no inventory, so its host was not checked")
            .seen(cause)
            .fix("run `pyrosome doctor` on that host")
            .run("pyrosome doctor")
    });
    let pairs = cluster.links.iter().map(|LinkView { from, to, .. }| (from.min(to), from.max(to)));
    let links = pairs.collect::<BTreeSet<_>>().into_iter().filter_map(|(a, b)| pair(cluster, views, wiring, a, b));
    // A node's inventory has the same about its GPUs, with the fix.
    let is_of_gpu = |ProblemView { node, address, .. }: &&ProblemView| {
        let builds = views.iter().filter(|view| view.inventory.name == *node).flat_map(|view| &view.inventory.build);
        builds.flat_map(|build| &build.gpus).any(|gpu| gpu.name == *address)
    };
    down.chain(silent).chain(cluster.problems.iter().filter(|one| !is_of_gpu(one)).map(problem)).chain(links).collect()
}

fn problem(ProblemView { node, address, error }: &ProblemView) -> Finding {
    // A node's own faults have a subject where others have an address.
    let is_own = address.starts_with("its ") || address == "discovery";
    let finding = match PROBLEMS.iter().find(|(words, ..)| !is_own && error.contains(words)) {
        Some(&(_, code, what, fix)) => Finding::new(code, Error, node, format!("{address} {what}")).fix(fix),
        None => Finding::new(
            Code::NodeProblem,
            if is_own { Warning } else { Error },
            node,
            format!("it cannot use {address}"),
        )
        .fix(error.rsplit_once("; ").map_or("read `pyrosome logs` on that node", |parts| parts.1)),
    };
    if finding.code == Code::KeyDiffers { finding.run("pyrosome key") } else { finding }.seen(error)
}

fn pair(cluster: &ClusterView, views: &[&Host], wiring: &Wiring, a: &String, b: &String) -> Option<Finding> {
    let joins = |link: &LinkView, node: &String| link.from == *node || link.to == *node;
    let links: Vec<_> = cluster.links.iter().filter(|link| joins(link, a) && joins(link, b)).collect();
    if let Some(link) = links.iter().find(|link| link.kind == "rdma") {
        let latency = link.latency_us.map(|latency| format!(", {latency:.1} µs")).unwrap_or_default();
        let rate = link.bytes_per_s.map(|rate| format!(", {:.3} GB/s", rate / 1e9)).unwrap_or_default();
        let finding = Finding::new(Code::RdmaLink, Info, a, format!("RDMA between {a} and {b} passed a real exchange"));
        return Some(finding.seen(format!("status: {} -> {}{latency}{rate}", link.from, link.to)));
    }
    let reasons: BTreeSet<_> = links.iter().filter_map(|link| link.no_rdma.as_deref()).collect();
    let evidence = if reasons.is_empty() { "status has no rdma link for the pair".to_owned() } else { list(&reasons) };
    if let Some(node) = [a, b].into_iter().find(|node| reasons.iter().any(|reason| asks_to_restart(reason, node))) {
        let message = format!("it has run out of RDMA resources, so {a} and {b} do without RDMA");
        let finding = Finding::new(Code::RdmaExhausted, Error, node, message);
        return Some(finding.seen(evidence).fix(format!("restart {node}, if unloading a model does not help")));
    }
    let ready = |node| views.iter().find(|view| view.inventory.name == node && usable_devices(view).next().is_some());
    let (near, far) = (ready(a.as_str())?, ready(b.as_str())?);
    let was_tried = !reasons.is_empty() || links.iter().any(|link| link.bytes_per_s.is_some());
    let leaves_host = links.iter().any(|link| link.address.is_none_or(|address| !address.ip().is_loopback()));
    let are_cables_known = [near, far].iter().all(|host| host.mac.as_ref().is_some_and(Mac::knows_cables));
    if !was_tried || !leaves_host || are_cables_known && !wiring.joins(near, far) {
        return None;
    }
    // On Linux nothing shows the cables, and in a ring some pairs are meant to have none.
    let has_rdma = |node| cluster.links.iter().any(|link| link.kind == "rdma" && joins(link, node));
    let may_be_ring = !are_cables_known && has_rdma(a) && has_rdma(b);
    let severity = if may_be_ring || links.iter().any(|link| link.kind == "shm") { Warning } else { Error };
    let fix = match near.mac {
        Some(_) => "see that the cable's two ends share a subnet of their own, plug it in again, and restart both Macs",
        None => {
            "see that a cable or switch joins the two devices, that their subnet and MTU match, and that nothing \
                 drops UDP port 4791; `ibv_rc_pingpong` tries the same without Pyrosome"
        }
    };
    let message = format!("{a} and {b} both have an active RDMA device, but nothing passes between them");
    Some(Finding::new(Code::RdmaLinkDead, severity, a, message).seen(evidence).fix(fix))
}

fn asks_to_restart(reason: &str, node: &str) -> bool {
    let is_end = |rest: &str| !rest.starts_with(|c: char| c.is_alphanumeric() || c == '-' || c == '_');
    reason.split("restart ").skip(1).any(|rest| rest.strip_prefix(node).is_some_and(is_end))
}
