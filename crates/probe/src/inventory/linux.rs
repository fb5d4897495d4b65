//! What Linux shows in `/proc`, `/sys` and `/dev`, none of which needs a tool. `root` is `/` outside tests.

use serde::{Deserialize, Serialize};
use std::fs;
use std::path::Path;

const CAP_IPC_LOCK: u32 = 14;
/// Tables have gaps, and a driver may list a thousand empty entries.
const MAX_GIDS: usize = 256;
const GPU_VENDORS: [(&str, &str); 2] = [("0x10de", "NVIDIA"), ("0x1002", "AMD")];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Linux {
    pub distribution: Option<String>,
    pub kernel: Option<String>,
    pub in_container: bool,
    /// `None` if nothing limits this process.
    pub memlock_bytes: Option<u64>,
    /// The library's full file name, whose third number is rdma-core's release.
    pub libibverbs: Option<String>,
    pub providers: Option<Vec<String>>,
    /// Those loaded of the modules that GPU-driven RDMA uses.
    pub modules: Vec<String>,
    pub gpus: Vec<PciGpu>,
    pub nvidia_params: Option<String>,
    /// What could suspend the host, unless suspending is masked.
    pub sleep_cause: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PciGpu {
    pub address: String,
    pub vendor: String,
    pub driver: Option<String>,
}

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

fn link_name(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_string_lossy().into_owned())
}

/// The rest of the line that starts with `key`.
fn field(path: impl AsRef<Path>, key: &str) -> Option<String> {
    text(path)?.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().trim_matches('"').to_owned()))
}

fn memlock_bytes(process: &Path) -> Option<u64> {
    let capabilities = field(process.join("status"), "CapEff:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    // A capability within a user namespace lifts no limit.
    let is_outermost = text(process.join("uid_map")).is_none_or(|map| map.ends_with(&u32::MAX.to_string()));
    if is_outermost && capabilities.is_some_and(|mask| mask & (1 << CAP_IPC_LOCK) != 0) {
        return None;
    }
    field(process.join("limits"), "Max locked memory")?.split_whitespace().next()?.parse().ok()
}

fn gpus(bus: &Path) -> Vec<PciGpu> {
    let gpu = |address: String| {
        let device = bus.join(&address);
        text(device.join("class")).filter(|class| class.starts_with("0x03") || class.starts_with("0x12"))?;
        let id = text(device.join("vendor"))?;
        let vendor = GPU_VENDORS.iter().find(|vendor| vendor.0 == id)?.1.to_owned();
        Some(PciGpu { address, vendor, driver: link_name(device.join("driver")) })
    };
    names(bus).into_iter().filter_map(gpu).collect()
}

fn sleep_cause(root: &Path) -> Option<String> {
    let (units, supplies) = (root.join("etc/systemd/system"), root.join("sys/class/power_supply"));
    text(root.join("sys/power/state")).filter(|states| states.contains("mem"))?;
    if ["sleep.target", "suspend.target"].iter().any(|unit| link_name(units.join(unit)).as_deref() == Some("null")) {
        return None;
    }
    // A mouse's battery has the scope `Device`.
    let is_battery = |name: &String| {
        let attribute = |attribute| text(supplies.join(name).join(attribute)).unwrap_or_default();
        attribute("type") == "Battery" && attribute("scope") != "Device"
    };
    let desktop = link_name(units.join("display-manager.service")).map(|unit| format!("it runs a desktop ({unit})"));
    desktop.or_else(|| names(&supplies).iter().any(is_battery).then(|| "it has a battery".to_owned()))
}

pub(super) fn system(root: &Path) -> Linux {
    let in_container = [".dockerenv", "run/.containerenv", "run/systemd/container", "run/secrets/kubernetes.io"]
        .iter()
        .any(|mark| root.join(mark).exists());
    let libraries = [format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH), "usr/lib64".into(), "usr/lib".into()];
    let modules = ["gdrdrv", "nvidia_peermem", "nv_peer_mem"].map(str::to_owned);
    Linux {
        distribution: field(root.join("etc/os-release"), "PRETTY_NAME="),
        kernel: text(root.join("proc/sys/kernel/osrelease")),
        in_container,
        memlock_bytes: memlock_bytes(&root.join("proc/self")),
        libibverbs: libraries.iter().find_map(|folder| link_name(root.join(folder).join("libibverbs.so.1"))),
        providers: Some(names(root.join("etc/libibverbs.d")).iter().map(|name| name.replace(".driver", "")).collect()),
        modules: modules.into_iter().filter(|module| root.join("sys/module").join(module).exists()).collect(),
        gpus: gpus(&root.join("sys/bus/pci/devices")),
        nvidia_params: text(root.join("proc/driver/nvidia/params")),
        sleep_cause: sleep_cause(root).filter(|_| !in_container),
    }
}

/// Three folders as `ls` lists them, and then attributes as `grep -r` prints them in `/sys/class/infiniband`.
pub(super) fn rdma(root: &Path) -> String {
    let class = root.join("sys/class/infiniband");
    let mut lines = Vec::new();
    for folder in ["dev/infiniband", "sys/class/infiniband", "sys/class/infiniband_verbs"] {
        lines.push(format!("/{folder}:"));
        lines.extend(names(root.join(folder)));
        lines.push(String::new());
    }
    let attribute = |path: String| Some(format!("{path}:{}", text(class.join(&path))?));
    for device in names(&class) {
        lines.extend(
            ["node_type", "hca_type", "parent"].iter().filter_map(|name| attribute(format!("{device}/{name}"))),
        );
        let driver = link_name(class.join(&device).join("device/driver"));
        lines.extend(driver.map(|driver| format!("{device}/device/driver:{driver}")));
        for port in names(class.join(&device).join("ports")).iter().map(|port| format!("{device}/ports/{port}")) {
            let plain = ["state", "phys_state", "rate", "link_layer"];
            lines.extend(plain.iter().filter_map(|name| attribute(format!("{port}/{name}"))));
            for index in 0..MAX_GIDS {
                let Some(gid) = attribute(format!("{port}/gids/{index}")) else { continue };
                // The first is kept even if it is empty, to show that the table was read.
                if index == 0 || !gid.ends_with("0000:0000:0000:0000") {
                    lines.push(gid);
                    let about = ["types", "ndevs"];
                    lines.extend(about.iter().filter_map(|name| attribute(format!("{port}/gid_attrs/{name}/{index}"))));
                }
            }
        }
    }
    let nodes = names(root.join("sys/class/infiniband_verbs"));
    lines.extend(nodes.iter().filter_map(|node| attribute(format!("../infiniband_verbs/{node}/ibdev"))));
    lines.join("\n") + "\n"
}
