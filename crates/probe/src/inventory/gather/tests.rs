//! Gathering from stand-in tools and from a made-up `/proc`, `/sys` and `/dev`.

use super::*;
use crate::{Examination, Finding, diagnose};
use std::fs;
use std::os::unix::fs::symlink;
use tempfile::TempDir;

struct Root(TempDir);

impl Root {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn place(&self, path: &str) -> std::path::PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        path
    }

    fn write(&self, path: &str, text: &str) -> &Self {
        fs::write(self.place(path), format!("{text}\n")).unwrap();
        self
    }

    fn link(&self, path: &str, target: &str) -> &Self {
        symlink(target, self.place(path)).unwrap();
        self
    }

    fn remove(&self, path: &str) -> &Self {
        let _ = fs::remove_dir_all(self.place(path));
        self
    }

    fn tool(&self, name: &str, script: &str) -> &Self {
        self.link(&format!("bin/{name}"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand-in"));
        self.write(&format!("bin/{name}.sh"), script)
    }

    fn tools(&self, patience: Duration) -> Tools {
        Tools { folders: vec![self.0.path().join("bin")], patience }
    }

    fn nic(&self, index: usize, state: &str, layer: &str) -> &Self {
        let device = format!("sys/class/infiniband/nic{index}");
        self.write(&format!("{device}/node_type"), "1: CA").link(&format!("{device}/device/driver"), "../mlx5_core");
        self.write(&format!("sys/class/infiniband_verbs/uverbs{index}/ibdev"), &format!("nic{index}"));
        let port = |path: &str, text| self.write(&format!("{device}/ports/1/{path}"), text);
        port("state", state);
        port("link_layer", layer);
        port("gids/0", "fe80:0000:0000:0000:0200:00ff:fe00:0001");
        port("gids/1", "0000:0000:0000:0000:0000:0000:0000:0000");
        port("gids/2", "0000:0000:0000:0000:0000:ffff:0a00:0001");
        port("gid_attrs/types/2", "IB/RoCE v1");
        port("gids/40", "0000:0000:0000:0000:0000:ffff:0a00:0002");
        port("gid_attrs/types/40", "RoCE v2");
        port("gid_attrs/ndevs/40", "eth7");
        self.write(&format!("dev/infiniband/uverbs{index}"), "")
    }

    fn memlock(&self, bytes: &str) -> &Self {
        self.write(
            "proc/self/limits",
            &format!("Max open files 1 1 files\nMax locked memory   {bytes} unlimited bytes"),
        )
    }

    fn findings(&self) -> Vec<Finding> {
        let tools = self.tools(PATIENCE);
        judge(Inventory::read(linux_sources(&tools, self.0.path()), &tools))
    }

    /// Each as "severity code".
    fn codes(&self) -> Vec<String> {
        codes(&self.findings())
    }
}

const PATIENCE: Duration = Duration::from_secs(120);
const ACTIVE: &str = "4: ACTIVE";

fn judge(inventory: Inventory) -> Vec<Finding> {
    diagnose(&Examination { inventories: vec![inventory], cluster: None }).findings
}

fn codes(findings: &[Finding]) -> Vec<String> {
    findings.iter().map(|finding| format!("{} {}", finding.severity, finding.code.name())).collect()
}

#[test]
fn a_macs_missing_failing_and_garbled_tools_are_findings_and_the_rest_is_judged() {
    let root = Root::new();
    root.tool("sw_vers", "echo 'ProductVersion: 26.3'").tool("rdma_ctl", "[ \"$*\" = status ] && echo disabled");
    root.tool("ifconfig", "echo 'no permission' >&2; exit 3").tool("system_profiler", "echo '{\"SPThunder'");
    root.tool("networksetup", "exec head -c 5000000 /dev/zero").tool("pmset", "kill -s TERM $$");
    root.tool("ibv_devices", "echo 'device node GUID'").tool("ibv_devinfo", "exit 255").tool("sysctl", "");
    let tools = root.tools(PATIENCE);
    let findings = judge(Inventory::read(tool_sources(&tools, &MACOS_TOOLS), &tools));
    let expected = [
        ("tool-missing", "socketfilterfw is neither"),
        ("tool-failed", "more than 4 MiB"),
        ("tool-failed", "no permission (exit status: 3)"),
        ("tool-failed", "SIGTERM"),
        ("output-unreadable", "SPThunder"),
        ("rdma-disabled", "rdma_ctl status"),
    ];
    assert_eq!(findings.len(), expected.len(), "{findings:#?}");
    for (finding, (code, evidence)) in findings.iter().zip(expected) {
        assert!(finding.code.name() == code && finding.evidence.contains(evidence), "{finding:?}");
    }
    root.tool("sw_vers", "echo 'ProductVersion: 15.6'").remove("bin/rdma_ctl").remove("bin/ibv_devices");
    let old = codes(&judge(Inventory::read(tool_sources(&tools, &MACOS_TOOLS), &tools)));
    assert!(
        old.contains(&"info macos-too-old".into()) && old.iter().filter(|code| code.ends_with("missing")).count() == 1
    );
}

#[test]
fn whatever_hangs_is_given_up_at_the_deadline() {
    let root = Root::new();
    root.tool("sw_vers", "exec sleep 600").tool("ifconfig", "exec sleep 600 >&- 2>&-");
    let (tools, (_held, never)) = (root.tools(Duration::from_millis(100)), channel::<String>());
    let mut sources = tool_sources(&tools, &MACOS_TOOLS[..2]);
    sources.push(Source::new(file::VERBS, "a driver", move || Ok(never.recv().unwrap_or_default())));
    assert_eq!(codes(&judge(Inventory::read(sources, &tools))), ["warning tool-timeout"; 3]);
}

#[test]
fn a_device_is_followed_to_the_first_step_that_fails() {
    let root = Root::new();
    assert_eq!(root.codes(), ["info rdma-none"]);
    let ready = root.nic(0, ACTIVE, "Ethernet").memlock("unlimited").findings();
    assert_eq!((ready.len(), ready[0].message.as_str()), (1, "1 usable RDMA device: nic0 (eth7, 10.0.0.2)"));
    assert_eq!(root.remove("sys/class/infiniband/nic0/ports/1/gids/40").codes(), ["error port-no-address"]);
    assert_eq!(root.nic(0, "2: INIT", "InfiniBand").codes(), ["error rdma-no-subnet-manager"]);
    assert_eq!(root.nic(0, "1: DOWN", "InfiniBand").codes(), ["warning rdma-port-down"]);
    assert_eq!(root.nic(1, ACTIVE, "InfiniBand").codes(), ["info rdma-port-down", "info rdma-ready"]);
    root.nic(0, ACTIVE, "InfiniBand").remove("dev/infiniband/uverbs1");
    assert_eq!(root.codes(), ["warning rdma-device-nodes-missing", "info rdma-ready"]);
    assert_eq!(root.remove("dev/infiniband").codes(), ["error rdma-device-nodes-missing"]);
    assert!(root.findings()[0].message.starts_with("nic0 and nic1: "));
    assert_eq!(root.remove("sys/class/infiniband_verbs").codes(), ["error rdma-uverbs-missing"]);
    root.remove("sys/class/infiniband/nic1").write("sys/class/infiniband/nic0/node_type", "4: RNIC");
    assert_eq!(root.codes(), ["info rdma-unsupported"]);
}

#[test]
fn the_memlock_limit_binds_unless_a_real_capability_lifts_it() {
    let root = Root::new();
    root.nic(0, ACTIVE, "InfiniBand");
    assert_eq!(root.memlock("8388608").codes(), ["warning memlock-low", "info rdma-ready"]);
    assert_eq!(root.memlock("65536").codes(), ["error memlock-low"]);
    root.write("proc/self/status", "CapEff:\t0000000000004000").write("proc/self/uid_map", "0 0 4294967295");
    assert_eq!(root.codes(), ["info rdma-ready"]);
    let contained = root.write("proc/self/uid_map", "0 100000 65536").write(".dockerenv", "").findings();
    assert!(contained[0].fix.contains("--ulimit memlock=-1") && contained[0].evidence.contains("64 KiB"));
}

#[test]
fn only_a_desktop_or_a_laptop_may_sleep() {
    let root = Root::new();
    let may_sleep = |root: &Root| root.codes().contains(&"warning may-sleep".into());
    root.write("sys/class/power_supply/one/type", "Battery").write("sys/class/power_supply/one/scope", "Device");
    assert!(!may_sleep(root.write("sys/power/state", "freeze mem disk")));
    assert!(may_sleep(root.link("etc/systemd/system/display-manager.service", "/lib/gdm3.service")));
    assert!(may_sleep(root.remove("etc").remove("sys/class/power_supply/one/scope")));
    assert!(!may_sleep(root.link("etc/systemd/system/suspend.target", "/dev/null")));
}

#[test]
fn gpus_are_listed_with_or_without_their_driver() {
    let root = Root::new();
    root.write("sys/bus/pci/devices/01/class", "0x030200").write("sys/bus/pci/devices/01/vendor", "0x10de");
    root.write("sys/bus/pci/devices/02/class", "0x030000").write("sys/bus/pci/devices/02/vendor", "0x1a03");
    assert_eq!(root.codes(), ["warning gpu-driver-missing", "info rdma-none"]);
    root.link("sys/bus/pci/devices/01/driver", "../nvidia").write("proc/driver/nvidia/params", "");
    assert_eq!(codes(&root.findings())[0], "warning tool-missing");

    let links = "GPU 0: A (UUID: GPU-1)\n\t Link 0: 26.562 GB/s\nGPU 1: A (UUID: GPU-2)\n\t Link 0: <inactive>";
    root.tool("nvidia-smi", &format!("[ $1 = nvlink ] && echo '{links}' || echo 'A, 81559\nA, 81559\nB, [N/A]'"));
    let tools = root.tools(PATIENCE);
    let mut inventory = Inventory::read(linux_sources(&tools, root.0.path()), &tools);
    inventory.build =
        Some(Build { kernels: "CPU AVX2".into(), unused_cpu_features: vec!["AVX512".into()], ..Build::default() });
    let findings = judge(inventory.clone());
    assert_eq!(codes(&findings)[..3], ["warning cpu-features-unused", "warning gpu-unused", "warning nvlink-down"]);
    assert!(findings[1].message.ends_with("A and B") && findings[2].evidence.ends_with(": GPU 1 has 1 inactive"));
    let mut unused = |count: usize, gpus_off: bool| {
        let gpus = vec![crate::BuildGpu::default(); count];
        inventory.build = Some(Build { gpu_back_ends: vec!["CUDA".into()], gpus, gpus_off, ..Build::default() });
        let finding = judge(inventory.clone()).into_iter().find(|finding| finding.code.name() == "gpu-unused");
        finding.map(|finding| format!("{}: {}", finding.severity, finding.evidence))
    };
    assert_eq!((unused(3, false), unused(0, false).unwrap()), (None, "warning: CUDA finds 0 of 2".into()));
    assert_eq!(unused(1, false).unwrap(), "warning: CUDA finds 1 of 2");
    assert!(unused(0, true).unwrap().starts_with("info: it runs with --device cpu"));

    let build = inventory.build.as_mut().unwrap();
    (build.gpus_off, build.module_failures) = (false, vec!["libggml-cuda.so cannot be loaded".into()]);
    assert_eq!(judge(inventory)[0].evidence, "CUDA finds 0 of 2; libggml-cuda.so cannot be loaded");
}

#[test]
fn gpu_driven_rdma_needs_each_of_its_prerequisites() {
    let root = Root::new();
    let unmet = |root: &Root| {
        root.codes()
            .into_iter()
            .filter_map(|code| Some(code.strip_suffix("-unavailable")?.to_owned()))
            .collect::<Vec<_>>()
    };
    let parameters = |stream, dwords| {
        root.write("proc/driver/nvidia/params", &format!("EnableStreamMemOPs: {stream}\nRegistryDwords: \"{dwords}\""))
    };
    root.nic(0, ACTIVE, "InfiniBand").write("proc/sys/kernel/osrelease", "6.1.0-9-amd64");
    root.link("usr/lib64/libibverbs.so.1", "libibverbs.so.1.14.44.0");
    assert!(unmet(parameters(1, "Other=2;PeerMappingOverride=1;")).is_empty());
    assert!(root.codes().contains(&"info gpu-rdma-ready".into()));
    assert_eq!(unmet(parameters(0, "PeerMappingOverride=1;")), ["warning ibgda"]);
    assert_eq!(unmet(parameters(1, "")), ["warning ibgda"]);
    assert!(unmet(root.write("sys/module/gdrdrv/refcnt", "0")).is_empty());
    assert_eq!(unmet(root.write("proc/sys/kernel/osrelease", "5.15.0")), ["warning ibgda", "warning gin"]);
    assert!(unmet(root.write("sys/module/nvidia_peermem/refcnt", "0")).is_empty());
    assert_eq!(unmet(root.link("usr/lib64/libibverbs.so.1", "libibverbs.so.1.14.39.0")), ["warning gin"]);
    assert_eq!(unmet(root.link("sys/class/infiniband/nic0/device/driver", "../mlx4_core")), ["info ibgda", "info gin"]);
}
