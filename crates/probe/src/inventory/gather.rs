//! Taking all readings at once, under one deadline.

use super::tool::Tools;
use super::{Build, Cause, Failure, Inventory, file, linux};
use serde::Serialize;
use std::path::Path;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

/// For a tool that was stopped at the deadline to be reported.
const GRACE: Duration = Duration::from_secs(1);

const MACOS_TOOLS: [(&str, &str); 10] = [
    (file::SW_VERS, "sw_vers"),
    (file::IFCONFIG, "ifconfig -a"),
    (file::HARDWARE_PORTS, "networksetup -listallhardwareports"),
    (file::THUNDERBOLT, "system_profiler SPThunderboltDataType -json"),
    (file::RDMA_CTL, "rdma_ctl status"),
    (file::IBV_DEVICES, "ibv_devices"),
    (file::IBV_DEVINFO, "ibv_devinfo"),
    (file::PMSET, "pmset -g custom"),
    (file::SYSCTL, "sysctl -i hw.memsize iogpu.wired_limit_mb machdep.cpu.brand_string"),
    (file::FIREWALL, "socketfilterfw --getglobalstate"),
];

const NVIDIA_TOOLS: [(&str, &str); 2] = [
    (file::NVIDIA_GPUS, "nvidia-smi --query-gpu=name,memory.total --format=csv,noheader,nounits"),
    (file::NVLINK, "nvidia-smi nvlink --status"),
];

struct Source {
    file: &'static str,
    command: &'static str,
    read: Box<dyn FnOnce() -> Result<String, Cause> + Send>,
}

impl Source {
    fn new(
        file: &'static str,
        command: &'static str,
        read: impl FnOnce() -> Result<String, Cause> + Send + 'static,
    ) -> Self {
        Self { file, command, read: Box::new(read) }
    }
}

fn json(value: impl Serialize) -> Result<String, Cause> {
    serde_json::to_string_pretty(&value).map_err(|error| Cause::Failed(error.to_string()))
}

fn tool_sources(tools: &Tools, commands: &[(&'static str, &'static str)]) -> Vec<Source> {
    let source = |&(file, command)| {
        let tools = tools.clone();
        Source::new(file, command, move || tools.run(command))
    };
    commands.iter().map(source).collect()
}

fn linux_sources(tools: &Tools, root: &Path) -> Vec<Source> {
    let has_nvidia = root.join("proc/driver/nvidia").exists() || tools.find("nvidia-smi").is_some();
    let mut sources = tool_sources(tools, if has_nvidia { &NVIDIA_TOOLS } else { &[] });
    let (for_system, for_devices) = (root.to_owned(), root.to_owned());
    sources.push(Source::new(file::LINUX, "reading /proc and /sys", move || json(linux::system(&for_system))));
    sources.push(Source::new(file::SYSFS, "reading /sys/class/infiniband", move || Ok(linux::rdma(&for_devices))));
    sources
}

impl Inventory {
    /// Reads this host, changes nothing on it, and returns within 16 s even if a tool, a driver or `survey` hangs.
    ///
    /// `survey` is `comm`'s `rdma_survey`, whose result is kept as JSON.
    pub fn take<S: Serialize>(name: String, build: Build, survey: impl FnOnce() -> S + Send + 'static) -> Self {
        let tools = Tools::of_system();
        let mut sources = match cfg!(target_os = "macos") {
            true => tool_sources(&tools, &MACOS_TOOLS),
            false => linux_sources(&tools, Path::new("/")),
        };
        sources.push(Source::new(file::VERBS, "opening the RDMA devices", || json(survey())));
        let (host_name, machine) = (Some(crate::host_name()), Some(crate::machine_id()));
        Self { name, host_name, machine, build: Some(build), ..Self::read(sources, &tools) }
    }

    fn read(sources: Vec<Source>, tools: &Tools) -> Self {
        let deadline = Instant::now() + tools.patience + GRACE;
        let start = |Source { file, command, read }| {
            let (sender, receiver) = channel();
            std::thread::spawn(move || sender.send(read()));
            (file, command, receiver)
        };
        let mut inventory = Self::default();
        for (file, command, receiver) in sources.into_iter().map(start).collect::<Vec<_>>() {
            let reading = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            match reading.unwrap_or_else(|_| Err(tools.timed_out())) {
                Ok(text) => _ = inventory.files.insert(file.to_owned(), text),
                Err(cause) => {
                    _ = inventory.failures.insert(file.to_owned(), Failure { command: command.into(), cause })
                }
            }
        }
        inventory
    }
}

#[cfg(test)]
mod tests;
