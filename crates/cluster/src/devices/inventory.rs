//! What each node's host has, for `doctor`. A node looks for itself, so the limits shown are its own.

use super::gpus::{DeviceList, NodeGpu, listed};
use super::hardware::Hardware;
use crate::error::call;
use crate::in_flight::InFlight;
use futures_util::future::join_all;
use pyrosome_mesh::{Mesh, blocking, detached};
use pyrosome_probe::{Build, BuildGpu, Inventory};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// Longer than an inventory takes when a tool hangs, and shorter than a client waits.
const DEADLINE: Duration = Duration::from_secs(25);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inventories {
    /// Of the nodes that are up, starting with the one that was asked.
    pub inventories: Vec<Inventory>,
    /// Why a node gave none, by its name.
    pub silent: BTreeMap<String, String>,
}

/// This process's view of its host, under `name`. It blocks while the system's tools run.
pub fn take_inventory(name: String) -> Inventory {
    Inventory::take(name, build(&DeviceList::default(), |_| None), pyrosome_comm::rdma_survey)
}

/// The same, with the GPUs that a node would find. It fails where that would not start.
pub async fn inventory_without_node(name: String) -> Result<Inventory, String> {
    let settings = pyrosome_engine::check_back_end_settings().map_err(|error| error.to_string());
    let devices = settings.and(DeviceList::choose(listed().await, &[], None))?;
    let build = build(&devices, |gpu| gpu.obstacle().map(str::to_owned));
    Ok(blocking(move || Inventory::take(name, build, pyrosome_comm::rdma_survey)).await)
}

fn build(devices: &DeviceList, unused: impl Fn(&NodeGpu) -> Option<String>) -> Build {
    let owned = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    let gpu = |gpu: &NodeGpu| BuildGpu {
        name: gpu.listed.name.clone(),
        description: gpu.listed.description.clone(),
        memory_bytes: gpu.listed.memory_bytes,
        unused: unused(gpu),
        left_out: !gpu.is_chosen,
    };
    Build {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        kernels: pyrosome_engine::kernels(),
        unused_cpu_features: owned(&pyrosome_engine::unused_cpu_features()),
        gpu_back_ends: pyrosome_engine::gpu_back_ends(),
        module_failures: [pyrosome_engine::cpu_variant_failures(), &devices.module_failures].concat(),
        gpus: devices.gpus.iter().map(gpu).collect(),
        gpu_error: devices.error.clone(),
        gpus_off: devices.is_off,
    }
}

call!(struct TakeInventory => Inventory);

/// Calls that come while the tools run share their result, so that no number of calls starts more of them.
pub(super) fn serve(mesh: &Arc<Mesh>) {
    static TAKING: LazyLock<InFlight<Inventory>> = LazyLock::new(InFlight::default);
    mesh.serve(mesh, async |mesh, TakeInventory| {
        let (name, own) = (mesh.profile.name.clone(), mesh.members().own.section::<Hardware>().clone());
        let take = blocking(move || {
            Inventory::take(name, build(&own.devices, |gpu| own.unused(gpu)), pyrosome_comm::rdma_survey)
        });
        Ok(detached(async move { TAKING.share(mesh.id(), take).await }).await)
    });
}

impl Inventories {
    pub(crate) async fn gather(mesh: &Mesh) -> Self {
        let mut nodes: Vec<_> = mesh.members().up().map(|report| report.profile.clone()).collect();
        nodes.sort_by_key(|node| (node.id != mesh.id(), node.name.clone()));
        let asks = nodes.iter().map(|node| tokio::time::timeout(DEADLINE, mesh.ask(&node.id, &TakeInventory)));
        let mut all = Self::default();
        for (node, answer) in nodes.iter().zip(join_all(asks.collect::<Vec<_>>()).await) {
            match answer {
                Ok(Ok(inventory)) => all.inventories.push(inventory),
                Ok(Err(error)) => _ = all.silent.insert(node.name.clone(), error.to_string()),
                Err(_) => _ = all.silent.insert(node.name.clone(), format!("no answer for {} s", DEADLINE.as_secs())),
            }
        }
        all
    }
}
