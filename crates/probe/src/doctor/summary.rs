//! The hosts and their cables, as `doctor` lists them above its findings.

use super::cables::{End, Wiring};
use super::finding::one_line;
use super::{Diagnosis, Machine, list};
use crate::BuildGpu;
use crate::facts::{Device, Gpu, Port};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct HostSummary {
    pub(super) name: String,
    /// The names of its inventories.
    pub(super) nodes: Vec<String>,
    pub(super) host_name: Option<String>,
    system: Option<String>,
    version: Option<String>,
    thunderbolt_ports: Vec<Port>,
    rdma_devices: Option<Vec<Device>>,
    gpus: Vec<Gpu>,
    /// Those that this build can drive.
    devices: Vec<BuildGpu>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Cable {
    pub ends: [CableEnd; 2],
    pub gigabits: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CableEnd {
    pub host: String,
    pub port: Option<u64>,
    pub interface: Option<String>,
    #[serde(skip)]
    label: String,
}

pub(super) fn cables(wiring: &Wiring) -> Vec<Cable> {
    let end = |End { host, port, .. }: End| CableEnd {
        host: host.name.clone(),
        port: port.number,
        interface: port.interface.clone(),
        label: port.label(),
    };
    let cable =
        |&(near, far): &(End, Option<End>)| Some(Cable { ends: [end(near), end(far?)], gigabits: near.port.gigabits });
    wiring.cables.iter().filter_map(cable).collect()
}

impl HostSummary {
    pub(super) fn new(machine: &Machine) -> Self {
        let host = &machine.views[0];
        Self {
            name: machine.name.clone(),
            nodes: machine.views.iter().map(|view| one_line(&view.inventory.name)).collect(),
            host_name: host.inventory.host_name.as_ref().map(one_line),
            system: host.system().or_else(|| host.mac.as_ref().map(|_| "macOS".to_owned())),
            version: host.inventory.build.as_ref().map(|build| build.version.clone()),
            thunderbolt_ports: host.mac.iter().flat_map(|mac| mac.ports.clone()).collect(),
            rdma_devices: host.rdma.known.clone(),
            gpus: host.gpus.clone(),
            devices: host.inventory.build.iter().flat_map(|build| build.gpus.clone()).collect(),
        }
    }

    /// A row of cells for each GPU that its build can drive.
    pub fn gpu_rows(&self) -> impl Iterator<Item = Vec<String>> {
        self.devices.iter().map(|gpu| {
            let size = |bytes: u64| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
            let memory = gpu.memory_bytes.map_or_else(|| "memory not known".to_owned(), size);
            [&self.name, &gpu.name, &gpu.description, &memory].map(one_line).into()
        })
    }

    /// Its cells in a table.
    pub fn row(&self) -> Vec<String> {
        let name =
            if self.nodes.len() > 1 { format!("{} ({})", self.name, list(&self.nodes)) } else { self.name.clone() };
        let devices = match self.rdma_devices.as_deref() {
            None => "RDMA devices not known".to_owned(),
            Some([]) => "no RDMA device".to_owned(),
            Some(all) if all.iter().all(|device| device.ports.is_empty()) => format!("RDMA devices: {}", all.len()),
            Some(all) => {
                format!("RDMA devices: {} of {} active", all.iter().filter(|one| one.is_active()).count(), all.len())
            }
        };
        let nvlinks: usize = self.gpus.iter().map(|gpu| gpu.nvlinks_up).sum();
        let gpus = match (self.gpus.len(), nvlinks) {
            (0, _) => String::new(),
            (count, 0) => format!("GPUs: {count}"),
            (count, _) => format!("GPUs: {count}, with {nvlinks} NVLinks up"),
        };
        let version = self.version.iter().map(|version| format!("Pyrosome {version}")).collect();
        [name, self.system.clone().unwrap_or_default(), version, devices, gpus].map(one_line).into()
    }
}

impl Diagnosis {
    /// A heading and a row for each Mac, whose cells name its port towards each other Mac. Empty for fewer than two.
    pub fn cable_matrix(&self) -> Vec<Vec<String>> {
        let is_wired = |host: &&HostSummary| host.thunderbolt_ports.iter().any(|port| port.plugged.is_some());
        let names: Vec<_> = self.hosts.iter().filter(is_wired).map(|host| &host.name).collect();
        let cell = |from: &String, to: &String| {
            let ways = self.cables.iter().flat_map(|Cable { ends: [a, b], .. }| [(a, b), (b, a)]);
            let ports = list(ways.filter(|(a, b)| (&a.host, &b.host) == (from, to)).map(|(near, _)| &near.label));
            if ports.is_empty() { if from == to { "-" } else { "none" }.to_owned() } else { ports }
        };
        let heading = [String::new()].into_iter().chain(names.iter().map(|name| format!("to {name}"))).collect();
        let row = |from: &&String| [(*from).clone()].into_iter().chain(names.iter().map(|to| cell(from, to))).collect();
        if names.len() < 2 { Vec::new() } else { [heading].into_iter().chain(names.iter().map(row)).collect() }
    }
}
