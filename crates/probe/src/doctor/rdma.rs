//! Each RDMA device followed from the kernel to registered memory, as far as the first step that fails.

use super::Severity::{Error, Info, Warning};
use super::action::Action;
use super::finding::one_line;
use super::{Code, Finding, list};
use crate::facts::{Device, DevicePort, Host, State};
use crate::inventory::VerbsDevice;
use std::io;

/// The least that one link registers, and enough for 128 links of full size.
const LEAST_MEMLOCK_BYTES: u64 = 512 << 10;
const AMPLE_MEMLOCK_BYTES: u64 = 256 << 20;
const NO_LOCKED_MEMORY: &str = "the limit on locked memory is too low to register a link's buffers";
/// These are the same on Linux and macOS.
const EPERM: i32 = 1;
const ENOENT: i32 = 2;
const ENOMEM: i32 = 12;
const EACCES: i32 = 13;

pub(super) fn check(host: &Host) -> Vec<Finding> {
    if host.rdma.known.as_ref().is_some_and(Vec::is_empty) && host.mac.is_none() {
        let finding =
            Finding::new(Code::RdmaNone, Info, &host.name, "it has no RDMA device, so others reach it by TCP");
        return vec![finding.seen("the kernel lists none")];
    }
    let usable: Vec<_> = usable_devices(host).map(describe).collect();
    let mut findings = faults(host, !usable.is_empty());
    if usable.is_empty() {
        return findings;
    }
    let message = format!("{} usable RDMA device{}", usable.len(), if usable.len() == 1 { "" } else { "s" });
    let tried = if host.verbs.is_some() { "each opens and registers memory" } else { "none was opened" };
    let ready = Finding::new(Code::RdmaReady, Info, &host.name, format!("{message}: {}", list(usable)));
    findings.push(ready.seen(format!("each has an active port; {tried}")));
    let is_low = memlock_bytes(host).is_some_and(|bytes| bytes < AMPLE_MEMLOCK_BYTES);
    if is_low && findings.iter().all(|finding| finding.code != Code::MemlockLow) {
        let message = "the limit on locked memory may be too low for many links at once";
        findings.push(Finding { severity: Warning, ..memlock(host, message) });
    }
    findings
}

/// Devices with the same fault share a finding. An idle or hidden one is no error beside one that works.
fn faults(host: &Host, one_works: bool) -> Vec<Finding> {
    let mut faults: Vec<(Finding, Vec<&Device>)> = Vec::new();
    for device in host.rdma.all() {
        let Some(fault) = fault(host, device) else { continue };
        match faults.iter_mut().find(|(known, _)| *known == fault) {
            Some((_, devices)) => devices.push(device),
            None => faults.push((fault, vec![device])),
        }
    }
    let name_devices = |(fault, devices): (Finding, Vec<&Device>)| {
        let is_cabled = devices.iter().flat_map(|device| &device.ports).any(|port| port.state != Some(State::Down));
        let mildest = match (one_works && fault.code != Code::RdmaExhausted, is_cabled) {
            (false, true) => Error,
            (true, false) => Info,
            _ => Warning,
        };
        let message = one_line(format!("{}: {}", list(devices.iter().map(|device| &device.name)), fault.message));
        Finding { severity: fault.severity.max(mildest), message, ..fault }
    };
    faults.into_iter().map(name_devices).collect()
}

fn fault(host: &Host, device: &Device) -> Option<Finding> {
    kernel_fault(host, device).or_else(|| library_fault(host, device)).or_else(|| port_fault(host, device))
}

pub(super) fn usable_devices<'h>(host: &'h Host) -> impl Iterator<Item = &'h Device> {
    let is_ready_on_mac = |device: &&Device| {
        let Some(mac) = &host.mac else { return true };
        let port = mac.ports.iter().find(|port| port.device.as_ref() == Some(&device.name));
        port.is_none_or(|port| !mac.is_unusable(port) && !port.is_slow() && port.addresses != Some(Vec::new()))
    };
    host.rdma.all().iter().filter(|device| device.is_active() && fault(host, device).is_none()).filter(is_ready_on_mac)
}

fn describe(device: &Device) -> String {
    let active = device.ports.iter().filter(|port| port.state == Some(State::Active));
    let details = active.flat_map(|port| [port.interface.clone(), port.roce_address().map(|ip| ip.to_string())]);
    let details = details.flatten().collect::<Vec<_>>().join(", ");
    if details.is_empty() { device.name.clone() } else { format!("{} ({details})", device.name) }
}

fn memlock_bytes(host: &Host) -> Option<u64> {
    host.linux.as_ref()?.memlock_bytes
}

fn memlock(host: &Host, message: &str) -> Finding {
    let limit = memlock_bytes(host).map(|bytes| format!("ulimit -l is {} KiB", bytes >> 10));
    let finding = Finding::new(Code::MemlockLow, Error, &host.name, message);
    let finding = finding.seen(limit.as_deref().unwrap_or("ibv_reg_mr was refused"));
    if host.in_container() {
        return finding.fix("start the container with `--ulimit memlock=-1` or `--cap-add IPC_LOCK`");
    }
    let fix = "start the node after `ulimit -l unlimited`, which may take `* - memlock unlimited` in \
               /etc/security/limits.conf and a new login; a systemd unit takes LimitMEMLOCK=infinity";
    finding.fix(fix).run("ulimit -l unlimited").action(Action::RaiseMemlock)
}

fn kernel_fault(host: &Host, device: &Device) -> Option<Finding> {
    let finding = |code, severity, message: &str| Finding::new(code, severity, &host.name, message);
    let kind = device.node_type.as_deref();
    if device.driver.as_deref() == Some("efa") || kind.is_some_and(|kind| !kind.ends_with("CA")) {
        let finding = finding(Code::RdmaUnsupported, Info, "neither InfiniBand nor RoCE, so Pyrosome uses TCP there");
        return Some(finding.seen(format!("node_type: {}", kind.unwrap_or("unspecified"))));
    }
    if host.rdma.kernel_nodes.as_ref()?.is_empty() {
        let finding = finding(Code::RdmaUverbsMissing, Error, "the kernel offers programs no access")
            .seen("/sys/class/infiniband_verbs has no entry")
            .fix("sudo modprobe ib_uverbs (outside any container)")
            .run("sudo modprobe ib_uverbs");
        return Some(finding.action((!host.in_container()).then_some(Action::LoadUverbs)));
    }
    let nodes = host.rdma.nodes.as_ref()?;
    device.node.as_ref().map_or(nodes.is_empty(), |node| !nodes.contains(node)).then(|| {
        let fix = "start the container with `--device /dev/infiniband`; outside one, turn off the unit's \
                   PrivateDevices, or run `sudo udevadm trigger`";
        finding(Code::RdmaDeviceNodesMissing, Error, "the device node is missing from /dev/infiniband")
            .seen("/sys/class/infiniband_verbs has entries that /dev/infiniband lacks")
            .fix(fix)
            .run("sudo udevadm trigger")
    })
}

fn library_fault(host: &Host, device: &Device) -> Option<Finding> {
    let error = |code, message: &str| Finding::new(code, Error, &host.name, message);
    if let Some(cause) = host.verbs.as_ref().and_then(|verbs| verbs.library_error.as_ref()) {
        let fix = match host.mac {
            Some(_) => "update macOS, which has /usr/lib/librdma.dylib from 26.2 on",
            None => "install ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora), and restart the node",
        };
        return Some(error(Code::RdmaLibraryMissing, "the verbs library does not load").seen(cause).fix(fix));
    }
    let tried = host.verbs.as_ref().map(|verbs| verbs.devices.iter().find(|tried| tried.name == device.name));
    let is_listed = host.rdma.listed.as_ref().map(|names| names.contains(&device.name));
    if host.mac.is_none() && tried.map(|tried| tried.is_some()).or(is_listed) == Some(false) {
        let providers = host.linux.iter().flat_map(|linux| &linux.providers).map(|names| {
            format!("; /etc/libibverbs.d names {}", if names.is_empty() { "none".to_owned() } else { list(names) })
        });
        let finding = error(Code::RdmaProviderMissing, "the verbs library has no provider")
            .seen(format!("the kernel lists the device and the library does not{}", list(providers)));
        return Some(finding.fix("install ibverbs-providers, or the vendor's provider, and restart the node"));
    }
    let is_too_low = memlock_bytes(host).is_some_and(|bytes| bytes < LEAST_MEMLOCK_BYTES);
    let trial = tried.flatten().and_then(|tried| trial_fault(host, tried));
    trial.or_else(|| is_too_low.then(|| memlock(host, NO_LOCKED_MEMORY)))
}

fn trial_fault(host: &Host, tried: &VerbsDevice) -> Option<Finding> {
    let error = |code, message: &str, call: &str, errno| {
        Finding::new(code, Error, &host.name, message).seen(format!("{call}: {}", io::Error::from_raw_os_error(errno)))
    };
    let restart = format!("restart {}", host.name);
    let failed = |call, errno| {
        let fix = format!("read the kernel's log, and {restart}");
        error(Code::RdmaDeviceFailed, "the driver refuses", call, errno).fix(fix)
    };
    Some(match (tried.open_errno, tried.domain_errno, tried.register_errno) {
        // Refused the node, libibverbs tries /dev/char, and reports that it is not there.
        (Some(errno @ (EPERM | EACCES | ENOENT)), ..) if host.mac.is_none() => {
            error(Code::RdmaDeviceDenied, "this user may not open the device", "ibv_open_device", errno).fix(
                "install rdma-core, whose udev rules open /dev/infiniband to all; give a container \
                 `--device /dev/infiniband`, since a mounted folder is not enough",
            )
        }
        (Some(errno), ..) => failed("ibv_open_device", errno),
        (_, Some(errno), _) => {
            error(Code::RdmaExhausted, "no protection domain is left", "ibv_alloc_pd", errno).fix(&restart)
        }
        (.., Some(EPERM | ENOMEM)) if host.mac.is_none() => memlock(host, NO_LOCKED_MEMORY),
        (.., errno) => failed("ibv_reg_mr", errno?),
    })
}

/// What keeps every port of a device from carrying traffic. A Mac's ports are judged with their cables.
fn port_fault(host: &Host, device: &Device) -> Option<Finding> {
    let fault = |port: &DevicePort| {
        let finding = |code, message: &str| Finding::new(code, Error, &host.name, message);
        let interface = port.interface.as_deref().unwrap_or("INTERFACE");
        let is_roce = port.link_layer.as_deref() == Some("Ethernet");
        let raise = format!("sudo ip link set {interface} up");
        Some(match port.state? {
            State::Down => {
                let state = port.physical_state.as_deref().unwrap_or("not known");
                let down = finding(Code::RdmaPortDown, "the port is down").seen(format!("physical state: {state}"));
                let also = if is_roce { format!(", and run `{raise}`") } else { String::new() };
                let down = down.fix(format!("check the cable and the other end{also}"));
                if is_roce && port.interface.is_some() { down.run(raise) } else { down }
            }
            State::Unmanaged => finding(Code::RdmaNoSubnetManager, "no subnet manager has set up the port")
                .seen("the port has a link, and its state is not yet ACTIVE")
                .fix("start one on the switch, or run opensm on one host"),
            State::Active if is_roce && !port.gids.is_empty() && port.roce_address().is_none() => {
                let fix =
                    format!("sudo ip address add ADDRESS/PREFIX dev {interface}; give a container `--network host`");
                let finding = finding(Code::PortNoAddress, "the port has no IPv4 address for RoCE v2");
                finding.seen("no GID of the type RoCE v2 is IPv4-mapped").fix(fix)
            }
            State::Active => return None,
        })
    };
    let faults: Option<Vec<_>> = device.ports.iter().map(fault).collect();
    faults.filter(|_| host.mac.is_none())?.into_iter().min_by_key(|fault| fault.code == Code::RdmaPortDown)
}
