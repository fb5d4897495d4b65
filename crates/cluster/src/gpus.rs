//! A node's GPUs: which there are, which it offers, and how much of each is free.
//!
//! Drivers crash and hang, so only child processes ever call one.

use crate::check::CPU;
use crate::report::{Profile, Report};
use crate::state::State;
use crate::{GpuStatus, LIST_GPUS_COMMAND, NodeConfig};
use pyrosome_engine::gpu_back_ends;
use pyrosome_planner::Gpu;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;

/// Metal compiles its kernels when it is first asked.
const LIST_DEADLINE: Duration = Duration::from_secs(45);
const MAX_GPUS: usize = 64;
/// For tests: a program to run in place of `LIST_GPUS_COMMAND`.
const MOCK_LISTER: &str = "PYROSOME_LIST_GPUS";

/// A GPU as its driver describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Listed {
    pub name: String,
    pub description: String,
    pub back_end: String,
    pub memory_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub unified: bool,
    pub bus: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub gpus: Vec<Listed>,
    /// Why modules were not loaded, as where their driver is missing.
    #[serde(default)]
    pub module_failures: Vec<String>,
    /// Why the module that the user named was not.
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeGpu {
    pub listed: Listed,
    /// `None` if neither its driver nor the user said how much.
    pub offered_bytes: Option<u64>,
    /// Set if the memory was detected. Nodes with the same pool divide it.
    pub pool: Option<String>,
    pub is_chosen: bool,
}

/// What a node found at its start, and what its user chose of that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Devices {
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
    let listed = pyrosome_engine::gpus().into_iter().map(|gpu| Listed {
        name: gpu.name,
        description: gpu.description,
        back_end: gpu.back_end,
        memory_bytes: gpu.memory_bytes,
        free_bytes: gpu.free_bytes,
        unified: gpu.unified,
        bus: gpu.bus,
    });
    let failures = pyrosome_engine::gpu_module_failures();
    let error = failures.as_ref().err().map(ToString::to_string);
    let listing = Listing { gpus: listed.collect(), module_failures: failures.unwrap_or_default(), error };
    serde_json::to_string(&listing).unwrap_or_default()
}

/// Runs a child that may crash, and reads the JSON on its last line. Drivers print lines of their own.
pub(crate) async fn ask_child<T: DeserializeOwned>(command: &mut Command, deadline: Duration) -> Result<T, String> {
    command.env("GGML_NO_BACKTRACE", "1").stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    let output = crate::wire::within(deadline, command.output()).await.map_err(|error| error.to_string())?;
    let (printed, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let answer = printed.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    answer.ok_or_else(|| {
        format!(
            "{} ({})",
            errors.lines().last().unwrap_or("the test ended").trim_start_matches("error: "),
            output.status
        )
    })
}

pub(crate) async fn listed(executable: &Path) -> Result<Listing, String> {
    let mock = std::env::var_os(MOCK_LISTER);
    if mock.is_none() && gpu_back_ends().is_empty() {
        return Ok(Listing::default());
    }
    let mut command = Command::new(mock.as_deref().unwrap_or(executable.as_os_str()));
    let mut listing: Listing = ask_child(command.arg(LIST_GPUS_COMMAND), LIST_DEADLINE).await?;
    listing.gpus.truncate(MAX_GPUS);
    Ok(listing)
}

impl Listed {
    fn answers_to(&self, name: &str) -> bool {
        [self.name.as_str(), &self.back_end, "gpu"].iter().any(|own| own.eq_ignore_ascii_case(name))
    }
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

impl Devices {
    /// Fails only if the user named a device or a module that is not here.
    pub async fn find(config: &NodeConfig) -> Result<Self, String> {
        let names = if config.worker { &config.devices[..] } else { &[CPU.to_owned()] };
        Self::named(&config.executable, names, config.gpu_memory_bytes).await
    }

    /// The CPU alone calls no driver.
    pub async fn named(executable: &Path, names: &[String], memory: Option<u64>) -> Result<Self, String> {
        pyrosome_engine::check_back_end_settings().map_err(|error| error.to_string())?;
        if !names.is_empty() && names.iter().all(|name| is_cpu(name)) {
            return Ok(Self { is_off: true, ..Self::default() });
        }
        Self::choose(listed(executable).await, names, memory)
    }

    pub fn choose(listed: Result<Listing, String>, names: &[String], memory: Option<u64>) -> Result<Self, String> {
        let error = listed.as_ref().err().cloned();
        let Listing { gpus: listed, module_failures, error: named_module_error } = listed.unwrap_or_default();
        named_module_error.map_or(Ok(()), Err)?;
        let names: Vec<&str> = names.iter().map(|name| name.trim()).collect();
        if let Some(name) = names.iter().find(|name| !is_cpu(name) && !listed.iter().any(|gpu| gpu.answers_to(name))) {
            let known: String = listed.iter().map(|gpu| format!(", {}", gpu.name)).collect();
            let why = match &error {
                Some(error) => format!(" (the GPUs cannot be listed: {error})"),
                None if !module_failures.is_empty() => format!(" ({})", module_failures.join("; ")),
                None if !listed.is_empty() => String::new(),
                None if gpu_back_ends().is_empty() => " (no GPU back end is built in or installed)".to_owned(),
                None => format!(" ({} finds no GPU)", gpu_back_ends().join(" or ")),
            };
            return Err(format!("--device {name} is not here{why}; choose from cpu{known}"));
        }
        for Listed { name, memory_bytes, .. } in &listed {
            if let Some(own) = memory_bytes.filter(|&own| Some(own) < memory) {
                tracing::warn!("--gpu-memory is more than {name} has, so the node offers its {}", crate::size(own));
            }
        }
        let offer = |gpu: Listed| NodeGpu {
            offered_bytes: memory.map(|bytes| bytes.min(gpu.memory_bytes.unwrap_or(u64::MAX))).or(gpu.free_bytes),
            pool: memory
                .is_none()
                .then(|| format!("{} {}", pyrosome_probe::machine_id(), gpu.bus.as_ref().unwrap_or(&gpu.name))),
            is_chosen: names.is_empty() || names.iter().any(|name| gpu.answers_to(name)),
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

impl Report {
    /// Why this GPU of the node takes no rank.
    pub fn unused(&self, gpu: &NodeGpu) -> Option<String> {
        let failure = self.gpu_speeds.get(&gpu.listed.name).and_then(|speed| speed.as_ref().err());
        let known = gpu.obstacle().map(str::to_owned).or_else(|| self.basic_failure(&gpu.listed.name));
        known.or_else(|| Some(format!("it failed its test: {}", failure?)))
    }

    /// Whether the CPU takes no rank of a model that needs these cases. Apple's has neither memory nor bandwidth to add
    /// to its GPU's.
    pub fn is_gpus_only(&self, cases: &[String]) -> bool {
        let is_apple = |gpu @ NodeGpu { listed, .. }: &NodeGpu| {
            let is_usable = self.unused(gpu).is_none() && self.failure(&listed.name, cases).is_none();
            listed.back_end == "Metal" && listed.unified && is_usable
        };
        self.failure(CPU, cases).is_some()
            || self.profile.devices.cpu.map_or_else(|| self.profile.devices.gpus.iter().any(is_apple), |cpu| !cpu)
    }

    /// Why a node whose CPU and GPUs are all ruled out for such a model takes no rank, worded to follow its name.
    pub fn why_no_device(&self, cases: &[String]) -> String {
        let of_gpu = |gpu: &NodeGpu| Some(format!("{} {}", gpu.listed.name, self.failure(&gpu.listed.name, cases)?));
        let gpus = self.profile.devices.offered().find_map(of_gpu).map(|cause| format!(" ({cause})"));
        let cpu = self.failure(CPU, cases).filter(|_| self.profile.devices.cpu != Some(false));
        let cpu = cpu.map_or_else(|| "--device leaves out its CPU".to_owned(), |cause| format!("its CPU {cause}"));
        format!("can use no GPU{}, and {cpu}", gpus.unwrap_or_default())
    }

    /// What keeps GPUs from working that the user did not leave out.
    pub fn gpu_problems(&self) -> Vec<(String, String)> {
        let Devices { gpus, error, .. } = &self.profile.devices;
        let unlisted = error.iter().map(|error| ("its GPUs".to_owned(), format!("they cannot be listed: {error}")));
        let chosen = gpus.iter().filter(|gpu| gpu.is_chosen);
        unlisted.chain(chosen.filter_map(|gpu| Some((gpu.listed.name.clone(), self.unused(gpu)?)))).collect()
    }
}

impl State {
    fn offered_gpu_bytes(&self, gpu: &NodeGpu) -> u64 {
        let shares = |other: &&Report| other.profile.devices.offered().any(|other| other.pool == gpu.pool);
        let sharers = if gpu.pool.is_some() { self.members.staying().filter(shares).count() } else { 1 };
        gpu.offered_bytes.filter(|_| gpu.is_chosen).unwrap_or(0) / sharers.max(1) as u64
    }

    /// What a node's GPU has left, not counting the ranks of the instances with the keys in `apart`.
    pub(crate) fn free_gpu_bytes(&self, node: &Profile, name: &str, apart: &[String]) -> u64 {
        let hosted = self.members.get(&node.id).and_then(|report| report.hosted_on_gpus.get(name));
        let taken = hosted.into_iter().flatten().filter(|(key, _)| !apart.contains(key)).map(|(_, &bytes)| bytes);
        let gpu = node.devices.gpus.iter().find(|gpu| gpu.listed.name == name);
        gpu.map_or(0, |gpu| self.offered_gpu_bytes(gpu)).saturating_sub(taken.fold(0, u64::saturating_add))
    }

    /// Those that a plan may use for a model that needs these cases.
    pub(crate) fn usable_gpus(&self, report: &Report, apart: &[String], cases: &[String]) -> Vec<Gpu> {
        let usable = |NodeGpu { listed, .. }: &NodeGpu| {
            Some(Gpu {
                speed: *report.gpu_speeds.get(&listed.name)?.as_ref().ok()?,
                free_bytes: self.free_gpu_bytes(&report.profile, &listed.name, apart),
                name: listed.name.clone(),
                unified: listed.unified,
            })
        };
        let is_right = |gpu: &&NodeGpu| report.failure(&gpu.listed.name, cases).is_none();
        report.profile.devices.offered().filter(is_right).filter_map(usable).collect()
    }

    pub(crate) fn gpu_statuses(&self, report: &Report) -> Vec<GpuStatus> {
        let status = |gpu: &NodeGpu| {
            let Listed { name, description, back_end, memory_bytes, unified, .. } = gpu.listed.clone();
            let speed = report.gpu_speeds.get(&name).and_then(|speed| speed.as_ref().ok());
            GpuStatus {
                offered_bytes: self.offered_gpu_bytes(gpu),
                free_bytes: self.free_gpu_bytes(&report.profile, &name, &[]),
                bytes_per_s: speed.map(|speed| speed.bytes_per_s.round()),
                wait_us: speed.map(|speed| (speed.wait_s * 1e8).round() / 100.0),
                flops: speed.map(|speed| speed.flops.round()),
                unused: report.unused(gpu),
                name,
                description,
                back_end,
                memory_bytes,
                unified,
            }
        };
        report.profile.devices.gpus.iter().map(status).collect()
    }
}
