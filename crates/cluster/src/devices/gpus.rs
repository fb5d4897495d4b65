//! A node's GPUs: which there are, and which it offers.

use crate::processes::{LIST_GPUS_COMMAND, ask_child};
use pyrosome_engine::{Gpu, gpu_back_ends};
use pyrosome_planner::size;
use pyrosome_probe::machine_id;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tokio::process::Command;

/// As `PlannedRank::device` names it.
pub(crate) const CPU: &str = "CPU";
/// Metal compiles its kernels when it is first asked.
const LIST_DEADLINE: Duration = Duration::from_secs(45);
const MAX_GPUS: usize = 64;
/// For tests: a program to run in place of `LIST_GPUS_COMMAND`.
const MOCK_LISTER: &str = "PYROSOME_LIST_GPUS";

#[derive(Default, Serialize, Deserialize)]
struct Listing {
    gpus: Vec<Gpu>,
    /// Why modules were not loaded, as where their driver is missing.
    #[serde(default)]
    module_failures: Vec<String>,
    /// Why the module that the user named was not.
    error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeGpu {
    pub listed: Gpu,
    /// `None` if neither its driver nor the user said how much.
    pub offered_bytes: Option<u64>,
    /// Set if the memory was detected. Nodes with the same pool divide it.
    pub pool: Option<String>,
    pub is_chosen: bool,
}

/// What a node found at its start, and what its user chose of that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceList {
    pub gpus: Vec<NodeGpu>,
    /// Whether the CPU takes ranks of its own, if the user said.
    pub cpu: Option<bool>,
    /// Whether no GPU was looked for.
    pub is_off: bool,
    /// Why the GPUs could not be listed.
    pub error: Option<String>,
    pub module_failures: Vec<String>,
}

/// What `LIST_GPUS_COMMAND` prints.
pub fn list_gpus() -> String {
    let (gpus, failures) = (pyrosome_engine::gpus(), pyrosome_engine::gpu_module_failures());
    let error = failures.as_ref().err().map(ToString::to_string);
    serde_json::json!(Listing { gpus, module_failures: failures.unwrap_or_default(), error }).to_string()
}

async fn listed() -> Result<Listing, String> {
    let mock = std::env::var_os(MOCK_LISTER);
    if mock.is_none() && gpu_back_ends().is_empty() {
        return Ok(Listing::default());
    }
    let mut command = mock.map_or_else(|| pyrosome_probe::own_command().into(), Command::new);
    let mut listing: Listing = ask_child(command.arg(LIST_GPUS_COMMAND), LIST_DEADLINE).await?;
    listing.gpus.truncate(MAX_GPUS);
    Ok(listing)
}

fn answers_to(gpu: &Gpu, name: &str) -> bool {
    [gpu.name.as_str(), &gpu.back_end, "gpu"].iter().any(|own| own.eq_ignore_ascii_case(name.trim()))
}

impl NodeGpu {
    /// Why it takes no rank, as far as that is known before it is measured.
    pub fn obstacle(&self) -> Option<&'static str> {
        match self.offered_bytes {
            _ if !self.is_chosen => Some("--device leaves it out"),
            None => Some("its driver does not say how much memory it has; give --gpu-memory"),
            Some(_) => None,
        }
    }
}

impl DeviceList {
    /// Fails only if the user named a device or a module that is not here. The CPU alone calls no driver.
    pub async fn named(names: &[String], memory: Option<u64>) -> Result<Self, String> {
        pyrosome_engine::check_back_end_settings().map_err(|error| error.to_string())?;
        if !names.is_empty() && names.iter().all(|name| is_cpu(name)) {
            return Ok(Self { is_off: true, ..Self::default() });
        }
        let listed = listed().await;
        let error = listed.as_ref().err().cloned();
        let Listing { gpus: listed, module_failures, error: named_module_error } = listed.unwrap_or_default();
        named_module_error.map_or(Ok(()), Err)?;
        if let Some(name) = names.iter().find(|name| !is_cpu(name) && !listed.iter().any(|gpu| answers_to(gpu, name))) {
            let known: String = listed.iter().map(|gpu| format!(", {}", gpu.name)).collect();
            let why = match &error {
                Some(error) => format!(" (the GPUs cannot be listed: {error})"),
                None if !module_failures.is_empty() => format!(" ({})", module_failures.join("; ")),
                None if !listed.is_empty() => String::new(),
                None if gpu_back_ends().is_empty() => " (no GPU back end is built in or installed)".to_owned(),
                None => format!(" ({} finds no GPU)", gpu_back_ends().join(" or ")),
            };
            return Err(format!("--device {} is not here{why}; choose from cpu{known}", name.trim()));
        }
        for Gpu { name, memory_bytes, .. } in &listed {
            if let Some(own) = memory_bytes.filter(|&own| Some(own) < memory) {
                tracing::warn!("--gpu-memory is more than {name} has, so the node offers its {}", size(own));
            }
        }
        let offer = |gpu: Gpu| NodeGpu {
            offered_bytes: memory.map(|bytes| bytes.min(gpu.memory_bytes.unwrap_or(u64::MAX))).or(gpu.free_bytes),
            pool: memory.is_none().then(|| format!("{} {}", machine_id(), gpu.bus.as_ref().unwrap_or(&gpu.name))),
            is_chosen: names.is_empty() || names.iter().any(|name| answers_to(&gpu, name)),
            listed: gpu,
        };
        let cpu = (!names.is_empty()).then(|| names.iter().any(|name| is_cpu(name)));
        Ok(Self { gpus: listed.into_iter().map(offer).collect(), cpu, is_off: false, error, module_failures })
    }

    pub fn offered(&self) -> impl Iterator<Item = &NodeGpu> {
        self.gpus.iter().filter(|gpu| gpu.obstacle().is_none())
    }
}

fn is_cpu(name: &str) -> bool {
    name.trim().eq_ignore_ascii_case("cpu")
}
