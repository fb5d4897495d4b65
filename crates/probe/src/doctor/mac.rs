//! One Mac's settings. What depends on the other end of a cable is in `cables` and `subnets`.

use super::Severity::{Error, Info, Warning};
use super::action::Action;
use super::{Code, Finding, list};
use crate::facts::{Host, Mac, Port};
use std::collections::BTreeSet;

/// The system keeps this much, or a twentieth of the memory if that is more.
const LEAST_UNWIRED_MIB: u64 = 8 << 10;

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let Some(mac) = &host.mac else { return Vec::new() };
    let mut findings: Vec<_> = rdma_switch(host, mac).into_iter().chain(bridges(host, mac)).collect();
    findings.extend(look_alikes(host, mac).chain(firewall(host, mac)).chain(wired_limit(host, mac)));
    findings
}

/// Whether RDMA works or can be made to, with this hardware.
pub(super) fn could_use_rdma(mac: &Mac, port: &Port) -> bool {
    !mac.lacks_thunderbolt_5() && !port.is_slow()
}

/// Why a Mac has no RDMA, if it is known to have none.
pub(super) fn rdma_switch(host: &Host, mac: &Mac) -> Option<Finding> {
    // A Mac that stands alone has no use for RDMA.
    let severity = if mac.cabled_ports().any(|port| could_use_rdma(mac, port)) { Error } else { Info };
    let finding = |code, message: &str| Finding::new(code, severity, &host.name, message);
    let has_no_device = host.rdma.known.as_ref().is_some_and(Vec::is_empty);
    let disabled = finding(Code::RdmaDisabled, "RDMA is off")
        .fix(
            "start in Recovery (shut down, then hold the power button), open Utilities > Terminal, run \
         `rdma_ctl enable`, and restart",
        )
        .run("rdma_ctl enable");
    Some(if mac.lacks_thunderbolt_5() {
        let fastest = mac.ports.iter().filter_map(|port| port.gigabits).max().unwrap_or_default();
        finding(Code::NoThunderbolt5, "it has no Thunderbolt 5, which RDMA needs, so its cables carry TCP")
            .seen(format!("its ports run at up to {fastest} Gb/s"))
    } else if mac.is_too_old() {
        finding(Code::MacosTooOld, "macOS is older than 26.2, which RDMA needs")
            .seen(format!("sw_vers: {}", mac.version.as_deref().unwrap_or_default()))
            .fix("update macOS, to the same version on every Mac")
    } else {
        match mac.rdma_enabled {
            Some(false) => disabled.seen("rdma_ctl status: disabled"),
            None if has_no_device => disabled.seen("ibv_devices lists no device"),
            Some(true) if has_no_device => finding(Code::RdmaNoDevices, "RDMA is enabled but has no devices")
                .seen("rdma_ctl status: enabled; ibv_devices lists no device")
                .fix("restart; if that does not help, run `rdma_ctl enable` in Recovery again"),
            _ => return None,
        }
    })
}

/// Whether the bridge that holds this port has to go. Between two Macs without RDMA it does no harm.
pub(super) fn must_unbridge(mac: &Mac, port: &Port) -> bool {
    let cabled: Vec<_> = mac.cabled_ports().filter(|other| other.bridge == port.bridge).collect();
    port.bridge.is_some() && (cabled.len() > 1 || cabled.iter().any(|port| could_use_rdma(mac, port)))
}

fn bridges(host: &Host, mac: &Mac) -> Vec<Finding> {
    let finding = |bridge: &String| {
        let held: Vec<_> = mac.ports.iter().filter(|port| port.bridge.as_ref() == Some(bridge)).collect();
        let members: Vec<_> = held.iter().filter_map(|port| port.interface.clone()).collect();
        let cabled: Vec<_> = held.iter().filter(|port| port.is_cabled()).collect();
        let finding = |severity, message: String| {
            let message = format!("Thunderbolt Bridge ({bridge}) {message}");
            Finding::new(Code::ThunderboltBridge, severity, &host.name, message)
                .seen(format!("ifconfig: {bridge} is up, with the members {}", list(&members)))
        };
        if !must_unbridge(mac, held[0]) {
            return finding(Info, "is on; it must be off for RDMA, or for a second cable".into());
        }
        let severity = if cabled.iter().any(|port| could_use_rdma(mac, port)) { Error } else { Warning };
        let cabled = list(cabled.iter().map(|port| port.label()));
        finding(severity, format!("holds {cabled}: it takes the addresses that RDMA needs, and loops frames in a mesh"))
            .fix("in System Settings > Network, make Thunderbolt Bridge inactive, and give each cable a subnet")
            .action(Action::Unbridge { bridge: bridge.clone(), members })
    };
    mac.ports.iter().filter_map(|port| port.bridge.as_ref()).collect::<BTreeSet<_>>().into_iter().map(finding).collect()
}

/// Interfaces that pass for a cable, since they too give themselves an address.
fn look_alikes<'h>(host: &'h Host, mac: &'h Mac) -> impl Iterator<Item = Finding> + 'h {
    let knows_ports = mac.ports.iter().any(|port| port.interface.is_some());
    let is_port = |name: &String| mac.ports.iter().any(|port| port.interface.as_ref() == Some(name));
    let others = mac.links.iter().filter(move |link| knows_ports && link.members.is_empty() && !is_port(&link.name));
    others.filter_map(|link| {
        let (name, address) = (&link.name, link.addresses.iter().find(|address| address.ip.is_link_local())?);
        let message = format!("{name} has a self-assigned address but is no Thunderbolt port; leave it as it is");
        let finding = Finding::new(Code::NotThunderbolt, Info, &host.name, message);
        Some(finding.seen(format!("ifconfig: {name} has {}, as a phone or USB link does", address.ip)))
    })
}

fn firewall(host: &Host, mac: &Mac) -> Option<Finding> {
    let (severity, message) = match mac.firewall? {
        0 => return None,
        1 => (Info, "the firewall is on, and may ask about Pyrosome again after each build"),
        _ => (Warning, "the firewall blocks all incoming connections, so no node can dial this one"),
    };
    let fix = "in System Settings > Network > Firewall > Options, allow pyrosome, and turn off blocking all";
    let finding = Finding::new(Code::Firewall, severity, &host.name, message);
    Some(finding.seen(format!("socketfilterfw: State = {}", mac.firewall?)).fix(fix))
}

fn wired_limit(host: &Host, mac: &Mac) -> Option<Finding> {
    let (memory, before) = (mac.memory_bytes? >> 20, mac.wired_limit_mib?);
    let mib = memory.saturating_sub(LEAST_UNWIRED_MIB.max(memory / 20));
    // The default is about three quarters. A limit that somebody chose is left alone.
    if before != 0 || mib <= memory / 4 * 3 {
        return None;
    }
    let message = format!("Metal may use only about three quarters of the {} GiB of memory", memory >> 10);
    let finding = Finding::new(Code::WiredLimit, Info, &host.name, message).seen("sysctl: iogpu.wired_limit_mb is 0");
    Some(finding.fix_by(format!("sudo sysctl iogpu.wired_limit_mb={mib}")).action(Action::RaiseWiredLimit { mib }))
}
