//! What each node's host has, for `doctor`. A node looks for itself, so the limits shown are its own.

use super::gpus::{DeviceList, NodeGpu};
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

/// This process's view of its host, with the GPUs that a node would find. It fails where that would not start.
pub async fn inventory_without_node(name: String) -> Result<Inventory, String> {
    Ok(take(name, Hardware { devices: DeviceList::named(&[], None).await?, ..Hardware::default() }).await)
}

async fn take(name: String, hardware: Hardware) -> Inventory {
    let gpu = |gpu: &NodeGpu| BuildGpu {
        name: gpu.listed.name.clone(),
        description: gpu.listed.description.clone(),
        memory_bytes: gpu.listed.memory_bytes,
        unused: hardware.unused(gpu),
        left_out: !gpu.is_chosen,
    };
    let build = Build {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        kernels: pyrosome_engine::kernels(),
        unused_cpu_features: pyrosome_engine::unused_cpu_features().iter().map(ToString::to_string).collect(),
        gpu_back_ends: pyrosome_engine::gpu_back_ends(),
        module_failures: [pyrosome_engine::cpu_variant_failures(), &hardware.devices.module_failures].concat(),
        gpus: hardware.devices.gpus.iter().map(gpu).collect(),
        gpu_error: hardware.devices.error.clone(),
        gpus_off: hardware.devices.is_off,
    };
    blocking(move || Inventory::take(name, build, pyrosome_comm::rdma_survey)).await
}

call!(struct TakeInventory => Inventory);

/// Calls that come while the tools run share their result, so that no number of calls starts more of them.
pub(super) fn serve(mesh: &Arc<Mesh>) {
    static TAKING: LazyLock<InFlight<Inventory>> = LazyLock::new(InFlight::default);
    mesh.serve(mesh, async |mesh, TakeInventory| {
        let take = take(mesh.profile.name.clone(), mesh.members().own.section::<Hardware>().clone());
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
