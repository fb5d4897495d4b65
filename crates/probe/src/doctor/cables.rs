//! Which port is cabled to which Mac, what is wrong with each cable, and which are missing.

use super::Severity::{Error, Info, Warning};
use super::mac::{could_use_rdma, rdma_switch};
use super::{Code, Finding, list};
use crate::facts::{Host, Mac, Plugged, Port, State};
use std::ptr;

#[derive(Clone, Copy)]
pub(super) struct End<'h> {
    pub host: &'h Host<'h>,
    pub mac: &'h Mac,
    pub port: &'h Port,
}

pub(super) struct Wiring<'h> {
    pub macs: Vec<(&'h Host<'h>, &'h Mac)>,
    /// Each cable once. Its far end is `None` if that host was not examined.
    pub cables: Vec<(End<'h>, Option<End<'h>>)>,
}

impl<'h> Wiring<'h> {
    pub fn trace(hosts: &[&'h Host<'h>]) -> Self {
        let macs: Vec<_> = hosts.iter().filter_map(|&host| Some((host, host.mac.as_ref()?))).collect();
        let ports = macs.iter().flat_map(|&(host, mac)| mac.ports.iter().map(move |port| End { host, mac, port }));
        let mut cables: Vec<(End, Option<End>)> = Vec::new();
        for near in ports.clone().filter(|end| end.port.is_cabled()) {
            let is_new = |end: &End| {
                let mut ends = cables.iter().flat_map(|&(near, far)| far.into_iter().chain([near]));
                ends.all(|known| !ptr::eq(known.port, end.port))
            };
            let is_far = |far: &End| far.port.domain.is_some() && far.port.domain.as_ref() == near.port.peer_domain();
            if is_new(&near) {
                let far = ports.clone().filter(is_far).find(is_new);
                cables.push((near, far));
            }
        }
        Self { macs, cables }
    }

    /// Each cable from each of its known ends.
    pub fn ends(&self) -> impl Iterator<Item = (End<'h>, Option<End<'h>>)> {
        self.cables.iter().flat_map(|&(near, far)| [(near, far)].into_iter().chain(far.map(|far| (far, Some(near)))))
    }

    pub fn joins(&self, a: &Host, b: &Host) -> bool {
        self.ends().any(|(near, far)| near.host.name == a.name && far.is_some_and(|far| far.host.name == b.name))
    }
}

impl End<'_> {
    pub fn label(&self) -> String {
        format!("{} of {}", self.port.label(), self.host.name)
    }

    pub fn is_loop_with(&self, far: Option<End>) -> bool {
        far.is_some_and(|far| far.host.name == self.host.name)
    }
}

pub(super) fn check(wiring: &Wiring) -> Vec<Finding> {
    let mut findings: Vec<_> = wiring.cables.iter().flat_map(|&(near, far)| cable(near, far)).collect();
    for (near, far) in wiring.ends().filter(|&(near, far)| !near.is_loop_with(far)) {
        findings.extend(unusable(near).into_iter().chain(port_down(near, far)));
    }
    findings.extend(missing(wiring));
    findings
}

fn cable(near: End, far: Option<End>) -> Vec<Finding> {
    let (name, port) = (&near.host.name, near.port.label());
    let (other, through, evidence) = match &near.port.plugged {
        Some(Plugged::Mac { model, domain, through, .. }) => {
            (format!("a {model}"), through.as_ref(), format!("system_profiler: {port} leads to the domain {domain}"))
        }
        _ => ("another computer".to_owned(), None, format!("{port} has a carrier")),
    };
    let other = far.map_or(other, |far| far.label());
    let finding = |code, severity, message: String| Finding::new(code, severity, name, message).seen(&evidence);
    if near.is_loop_with(far) {
        let message = format!("{port} is cabled to {other}, which is the same Mac");
        return vec![finding(Code::CableLoop, Warning, message).fix("move one end to another Mac")];
    }
    let speed = near.port.gigabits.map(|gigabits| format!(" at {gigabits} Gb/s")).unwrap_or_default();
    let mut findings = vec![finding(Code::Cable, Info, format!("{port} is cabled to {other}{speed}"))];
    if let Some(through) = through {
        let message = format!("{port} reaches {other} through {through}, and RDMA needs a direct cable");
        findings.push(finding(Code::CableIndirect, Warning, message).fix("join the two Macs directly"));
    } else if near.port.is_slow() && [Some(near), far].iter().flatten().all(|end| !end.mac.lacks_thunderbolt_5()) {
        let message = format!("the cable from {port} to {other} runs{speed}, and RDMA needs 80 Gb/s");
        let finding = finding(Code::CableSlow, Warning, message).seen(format!("system_profiler: {port}{speed}"));
        findings.push(finding.fix("use a Thunderbolt 5 cable, between ports that both have Thunderbolt 5"));
    }
    findings
}

/// The ports that could take a cable to another Mac.
fn free_ports(mac: &Mac) -> impl Iterator<Item = &Port> {
    mac.ports.iter().filter(|port| port.plugged == Some(Plugged::Nothing) && !mac.is_unusable(port))
}

fn unusable(End { host, mac, port }: End) -> Option<Finding> {
    if !mac.is_unusable(port) {
        return None;
    }
    let message = format!("{} is the one beside a Mac Studio's Ethernet socket, which carries no RDMA", port.label());
    let free = free_ports(mac).next().map_or_else(|| "another port".to_owned(), Port::label);
    let finding = Finding::new(Code::PortUnusable, Error, &host.name, message);
    Some(finding.seen("system_profiler: a Mac is on receptacle 1").fix(format!("move the cable to {free}")))
}

fn port_down(near: End, far: Option<End>) -> Option<Finding> {
    let (port, device) = (near.port, near.port.device.as_ref()?);
    port.state.filter(|&state| state != State::Active && could_use_rdma(near.mac, port))?;
    let is_offered = !matches!(port.plugged, Some(Plugged::Mac { offers_rdma: false, .. }));
    let (cause, fix) = match (far, far.and_then(|far| rdma_switch(far.host, far.mac))) {
        (_, Some(Finding { host, message, fix, .. })) => {
            (format!(", because on {host} {message}"), format!("on {host}, {fix}"))
        }
        (Some(far), None) if far.mac.is_unusable(far.port) => {
            (format!(", because {} carries no RDMA", far.label()), "move that end of the cable".to_owned())
        }
        _ if near.mac.is_unusable(port) => return None,
        _ if !is_offered => (
            ", and the Mac at the other end offers no RDMA".to_owned(),
            "enable RDMA on that Mac: `rdma_ctl enable` in Recovery".to_owned(),
        ),
        _ => (String::new(), "see that RDMA is enabled at both ends, and plug the cable in again".to_owned()),
    };
    let message = format!("{device} on {} is cabled but down{cause}", port.label());
    let finding = Finding::new(Code::RdmaPortDown, Error, &near.host.name, message);
    Some(finding.seen(format!("ibv_devinfo: {device} is not PORT_ACTIVE")).fix(fix))
}

/// Each pair of Macs without a cable. No free port is offered twice.
fn missing(wiring: &Wiring) -> Vec<Finding> {
    let known = wiring.macs.iter().filter(|(_, mac)| mac.knows_cables());
    // A cable on an unusable port moves to the first free one.
    let moving = |mac: &Mac| mac.cabled_ports().filter(|port| mac.is_unusable(port)).count();
    let mut macs: Vec<_> = known.map(|&(host, mac)| (host, mac, free_ports(mac).skip(moving(mac)))).collect();
    let (count, mut findings) = (macs.len(), Vec::new());
    for (a, b) in (0..count).flat_map(|a| (a + 1..count).map(move |b| (a, b))) {
        let (from, to) = (macs[a].0, macs[b].0);
        if wiring.joins(from, to) {
            continue;
        }
        let advice = [a, b].map(|index| {
            let (host, mac, free) = &mut macs[index];
            let accessory = mac.ports.iter().find_map(|port| match &port.plugged {
                Some(Plugged::Accessory(name)) => Some(format!(" (unplug {name} from {})", port.label())),
                _ => None,
            });
            let full = || format!("{} has none free{}", host.name, accessory.unwrap_or_default());
            free.next().map_or_else(full, |port| format!("{} on {}", port.label(), host.name))
        });
        let (from, to) = (&from.name, &to.name);
        let message = format!("no cable joins {from} and {to}, so they have no RDMA with each other");
        findings.push(
            Finding::new(Code::CableMissing, Warning, from, message)
                .seen(format!("system_profiler: no port of {from} leads to a domain of {to}"))
                .fix(format!("connect a free port of {from} to {to}: {}", list(advice))),
        );
    }
    findings
}
