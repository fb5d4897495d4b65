//! `/state`. Clients poll parts of it, so each part is gathered only when it is asked for.

use super::shapes::{Instance, memory};
use super::{downloads, not_found};
use crate::fields::quoted;
use crate::time::{now, rfc3339};
use crate::{ApiError, App};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use pyrosome_cluster::{Deployment, InstanceState, LinkStatus, NodeStatus, Status};
use serde_json::{Value, json};
use std::net::SocketAddr;

/// What exo has and Pyrosome lacks.
const EMPTY_MAPS: [&str; 7] = [
    "tasks",
    "nodeThunderbolt",
    "nodeThunderboltBridge",
    "nodeRdmaCtl",
    "nodeBackends",
    "instanceLinks",
    "prefillServerPorts",
];

pub(super) async fn whole(State(app): State<App>) -> Json<Value> {
    Json(gather(&app, |_| true).await)
}

pub(super) async fn part(
    State(app): State<App>,
    path: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(path) = path.map_err(ApiError::invalid)?;
    let steps: Vec<_> = path.split('/').filter(|step| !step.is_empty()).collect();
    let first = steps.first().copied();
    let state = gather(&app, |key| first.is_none_or(|first| first == key)).await;
    let found = steps.into_iter().try_fold(&state, |part, step| match part {
        Value::Array(items) => items.get(step.parse::<usize>().ok()?),
        _ => part.get(step),
    });
    found.cloned().map(Json).ok_or_else(|| not_found(format!("the state has no {}", quoted(&path))))
}

async fn gather(app: &App, wants: impl Fn(&str) -> bool) -> Value {
    let Status { mut nodes, links, downloads, .. } = app.node.status().await;
    nodes.retain(|node| node.state == "up");
    let by_node = |describe: &dyn Fn(&NodeStatus) -> Value| -> Value {
        nodes.iter().map(|node| (&node.id, describe(node))).collect()
    };
    let added = app.exo.cards.all().into_iter().filter(|card| card.is_custom);
    let mut state = json!({
        "instances": {}, "runners": {}, "topology": topology(&nodes, &links),
        "lastSeen": by_node(&|_| rfc3339(now()).into()), "lastEventAppliedIdx": -1,
        "nodeIdentities": by_node(&identity), "nodeMemory": by_node(&memory_of), "nodeSystem": by_node(&|_| json!({})),
        "nodeNetwork": by_node(&|node| network(node, &links)), "thunderboltBridgeCycles": [],
        "customModelCards": added.map(|card| (card.id.clone(), card.json())).collect::<Value>(),
    });
    EMPTY_MAPS.into_iter().for_each(|key| state[key] = json!({}));
    if wants("instances") || wants("runners") {
        for deployment in app.node.deployments().await {
            let instance = Instance::deployed(&deployment);
            instance.nodes.iter().for_each(|(node, _)| state["runners"][instance.runner(node)] = runner(&deployment));
            if wants("instances") {
                state["instances"][&instance.id] = app.instance_json(&deployment).await;
            }
        }
    }
    if wants("downloads") || wants("nodeDisk") {
        let catalog = app.node.catalog().await;
        let disk = |node: &NodeStatus| {
            let disk = catalog.disks.iter().find(|disk| disk.node == node.name)?;
            Some((node.id.clone(), json!({"total": memory(disk.total_bytes?), "available": memory(disk.free_bytes?)})))
        };
        state["nodeDisk"] = nodes.iter().filter_map(disk).collect();
        if wants("downloads") {
            state["downloads"] = downloads::list(app, &nodes, &catalog, &downloads).await;
        }
    }
    state
}

fn runner(Deployment { status, .. }: &Deployment) -> Value {
    match status.state {
        InstanceState::Ready if status.running_requests > 0 => json!({"RunnerRunning": {}}),
        InstanceState::Ready => json!({"RunnerReady": {"prefillServerPort": null}}),
        InstanceState::Failed => json!({"RunnerFailed": {"errorMessage": status.error, "diagnostics": []}}),
        InstanceState::Downloading => json!({"RunnerIdle": {}}),
        _ => json!({"RunnerLoading": {"layersLoaded": 0, "totalLayers": 0}}),
    }
}

fn identity(node: &NodeStatus) -> Value {
    json!({
        "modelId": "Unknown", "chipId": node.kernels, "friendlyName": node.name, "osVersion": "Unknown",
        "osBuildVersion": "Unknown",
    })
}

fn memory_of(node: &NodeStatus) -> Value {
    json!({
        "ramTotal": memory(node.memory_bytes), "ramAvailable": memory(node.free_bytes), "swapTotal": memory(0),
        "swapAvailable": memory(0),
    })
}

/// The addresses at which the node is reached.
fn network(node: &NodeStatus, links: &[LinkStatus]) -> Value {
    let dialed = links.iter().filter(|link| link.to == node.name).map(|link| &link.address);
    let mut ips: Vec<_> = dialed
        .chain([&node.address])
        .filter_map(|text| text.parse::<SocketAddr>().ok())
        .map(|address| address.ip())
        .collect();
    ips.sort();
    ips.dedup();
    let interface = |ip| json!({"name": "", "ipAddress": ip, "interfaceType": "unknown"});
    json!({"interfaces": ips.into_iter().map(interface).collect::<Value>()})
}

fn edge(link: &LinkStatus, links: &[LinkStatus]) -> Option<Value> {
    match &*link.kind.to_string() {
        "tcp" => {
            let address: SocketAddr = link.address.parse().ok()?;
            let (kind, ip, port) = (if address.is_ipv4() { "ip4" } else { "ip6" }, address.ip(), address.port());
            let address = format!("/{kind}/{ip}/tcp/{port}");
            Some(json!({"sinkMultiaddr": {"address": address, "address_type": kind, "ip_address": ip, "port": port}}))
        }
        "rdma" => {
            let back = links.iter().find(|back| (&back.from, &back.to, back.kind) == (&link.to, &link.from, link.kind));
            let [source, sink] = [Some(link), back].map(|link| link.and_then(|link| link.interface.as_deref()));
            Some(json!({"sourceRdmaIface": source.unwrap_or_default(), "sinkRdmaIface": sink.unwrap_or_default()}))
        }
        _ => None,
    }
}

fn topology(nodes: &[NodeStatus], links: &[LinkStatus]) -> Value {
    let connections = |from: &NodeStatus| -> Value {
        let edges = |to: &NodeStatus| {
            let between = links.iter().filter(|link| link.from == from.name && link.to == to.name);
            let edges: Vec<_> = between.filter_map(|link| edge(link, links)).collect();
            (to.id != from.id && !edges.is_empty()).then(|| (to.id.clone(), edges))
        };
        nodes.iter().filter_map(edges).collect()
    };
    let (ids, connections): (Vec<_>, Vec<_>) =
        nodes.iter().map(|node| (&node.id, (&node.id, connections(node)))).unzip();
    json!({"nodes": ids, "connections": connections.into_iter().collect::<Value>()})
}
