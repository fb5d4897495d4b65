//! GPUs, NVLink, and what a GPU needs to drive a NIC by itself.

use super::Severity::{Info, Warning};
use super::{Code, Finding, list};
use crate::facts::{Device, Host, numbers, value};
use crate::inventory::{Build, BuildGpu, Linux};

const RDMA_CORE_FOR_GIN: u64 = 44;
const KERNEL_WITH_DMA_BUF: [u64; 2] = [6, 1];

struct Prerequisite {
    is_met: bool,
    lack: &'static str,
    fix: &'static str,
}

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let mut findings: Vec<_> = unused(host).into_iter().chain(nvlink(host)).collect();
    let Some(linux) = &host.linux else { return findings };
    for gpu in linux.gpus.iter().filter(|gpu| gpu.driver.as_ref().is_none_or(|driver| driver == "nouveau")) {
        let message = format!("the {} GPU at {} has no driver that can compute", gpu.vendor, gpu.address);
        let finding = Finding::new(Code::GpuDriverMissing, Warning, &host.name, message);
        let finding = finding.seen(format!("its driver: {}", gpu.driver.as_deref().unwrap_or("none")));
        findings.push(finding.fix(format!("install {}'s driver", gpu.vendor)));
    }
    if let Some(parameters) = linux.nvidia_params.as_ref().filter(|_| !host.rdma.all().is_empty()) {
        findings.extend(gpu_driven_rdma(host, &prerequisites(host, linux, parameters)));
    }
    findings
}

fn unused(host: &Host) -> Vec<Finding> {
    let Some(build) = &host.inventory.build else { return Vec::new() };
    let idle = |gpu: &BuildGpu| {
        let (severity, fix) = match gpu.left_out {
            true => (Info, "name it in --device"),
            false => (Warning, "give --gpu-memory if its size is not known, and otherwise update its driver"),
        };
        let message = format!("the node does not use {} ({})", gpu.name, gpu.description);
        Some(Finding::new(Code::GpuUnused, severity, &host.name, message).seen(gpu.unused.as_ref()?).fix(fix))
    };
    build.gpus.iter().filter_map(idle).chain(unseen(host, build)).collect()
}

/// The host's GPUs that no back end lists. Beside one that it does list, only cards with memory of their own count,
/// since the others are usually part of the processor.
fn unseen(host: &Host, build: &Build) -> Option<Finding> {
    let cards = host.gpus.iter().filter(|gpu| gpu.memory_mib.is_some()).count();
    if host.gpus.is_empty() || build.gpus.len() >= cards.max(1) {
        return None;
    }
    let mut names: Vec<_> = host.gpus.iter().map(|gpu| &gpu.name).collect();
    names.dedup();
    let (names, back_ends) = (list(names), list(&build.gpu_back_ends));
    let finding = |severity, message: String| Finding::new(Code::GpuUnused, severity, &host.name, message);
    Some(if build.gpus_off {
        finding(Info, format!("the node does not use the {names}"))
            .seen("it runs with --device cpu or --no-worker")
            .fix("start it without that flag")
    } else if back_ends.is_empty() && build.gpu_error.is_none() {
        let feature = if host.gpus.iter().any(|gpu| gpu.is_nvidia) { "cuda" } else { "vulkan" };
        finding(Warning, format!("this build does not use the {names}"))
            .seen("it has no GPU back end, built in or as a module")
            .fix(format!(
                "keep the archive's modules beside the program, or install the toolkit and build with \
                 scripts/pyrosome or `--features {feature}`"
            ))
    } else {
        let found = format!("{back_ends} finds {} of {}", build.gpus.len(), cards.max(1));
        let found = [&[found], &*build.module_failures].concat().join("; ");
        finding(Warning, format!("the driver does not offer every GPU of this host ({names})"))
            .seen(build.gpu_error.as_ref().map_or(found, |error| format!("listing them failed: {error}")))
            .fix("install the driver for this build's back end, and unset variables such as CUDA_VISIBLE_DEVICES")
    })
}

/// Cards without a bridge have all their links down, which is no fault.
fn nvlink(host: &Host) -> Option<Finding> {
    let has_links = host.gpus.iter().any(|gpu| gpu.nvlinks_up > 0);
    let faulty = host.gpus.iter().enumerate().filter(|(_, gpu)| has_links && gpu.nvlinks_down > 0);
    let counts = list(faulty.map(|(index, gpu)| format!("GPU {index} has {} inactive", gpu.nvlinks_down)));
    let finding = Finding::new(Code::NvlinkDown, Warning, &host.name, "some NVLinks are down");
    let finding = finding.fix("see that nvidia-fabricmanager runs, and that each NVLink bridge is seated");
    (!counts.is_empty()).then(|| finding.seen(format!("nvidia-smi nvlink --status: {counts}")))
}

fn prerequisites(host: &Host, linux: &Linux, parameters: &str) -> [Prerequisite; 4] {
    let has_module = |name: &str| linux.modules.iter().any(|module| module == name);
    // ConnectX-4 and later share their driver with the older Connect-IB.
    let is_recent = |device: &Device| {
        device.driver.as_ref().is_some_and(|name| name.starts_with("mlx5")) && device.model.as_deref() != Some("MT4113")
    };
    let has_dma_buf = linux.kernel.as_ref().is_some_and(|kernel| numbers(kernel)[..] >= KERNEL_WITH_DMA_BUF[..]);
    let mut overrides = value(parameters, "RegistryDwords").unwrap_or_default().split([';', '"', ' ']);
    let maps_peers = overrides.any(|setting| setting == "PeerMappingOverride=1");
    let release = linux.libibverbs.as_ref().and_then(|name| numbers(name).get(2).copied());
    [
        Prerequisite {
            is_met: host.rdma.all().iter().any(is_recent),
            lack: "no NIC is a ConnectX-4 or later",
            fix: "fit such a NIC",
        },
        Prerequisite {
            is_met: has_dma_buf || has_module("nvidia_peermem") || has_module("nv_peer_mem"),
            lack: "the kernel is older than 6.1 and nvidia_peermem is not loaded",
            fix: "sudo modprobe nvidia_peermem",
        },
        Prerequisite {
            is_met: has_module("gdrdrv") || maps_peers && value(parameters, "EnableStreamMemOPs") == Some("1"),
            lack: "/proc/driver/nvidia/params lacks PeerMappingOverride=1 or EnableStreamMemOPs: 1, and gdrdrv is \
                   not loaded",
            fix: "put `options nvidia NVreg_EnableStreamMemOPs=1 NVreg_RegistryDwords=\"PeerMappingOverride=1;\"` in \
                  /etc/modprobe.d/nvidia.conf, rebuild the initramfs and restart (or install gdrcopy)",
        },
        Prerequisite {
            is_met: release.is_some_and(|release| release >= RDMA_CORE_FOR_GIN),
            lack: "no libibverbs of rdma-core 44 or later was found",
            fix: "install rdma-core 44 or later",
        },
    ]
}

fn gpu_driven_rdma(host: &Host, [nic, memory, doorbell, library]: &[Prerequisite; 4]) -> Vec<Finding> {
    let severity = if nic.is_met { Warning } else { Info };
    let (mut findings, mut ready) = (Vec::new(), Vec::new());
    for (code, name, own) in [(Code::IbgdaUnavailable, "IBGDA", doorbell), (Code::GinUnavailable, "NCCL GIN", library)]
    {
        let unmet = [nic, memory, own].into_iter().filter(|need| !need.is_met);
        let (lacks, fixes): (Vec<_>, Vec<_>) = unmet.map(|need| (need.lack, need.fix)).unzip();
        if lacks.is_empty() {
            ready.push(name);
        } else {
            let message =
                format!("GPU kernels cannot drive the NIC by {name}; Pyrosome's own transport does not need it");
            let finding =
                Finding::new(code, severity, &host.name, message).seen(lacks.join("; ")).fix(fixes.join("; "));
            findings.push(if memory.is_met { finding } else { finding.run(memory.fix) });
        }
    }
    let met =
        Finding::new(Code::GpuRdmaReady, Info, &host.name, format!("the prerequisites of {} are met", list(&ready)));
    findings
        .extend((!ready.is_empty()).then(|| met.seen("the NIC, the kernel and the driver's settings; none was tried")));
    findings
}
