//! One subnet for each cable.

use super::Severity::{Error, Warning};
use super::action::Action;
use super::cables::{End, Wiring};
use super::mac::{could_use_rdma, must_unbridge};
use super::{Code, Finding};
use crate::facts::Address;
use std::net::Ipv4Addr;

/// Room for the two ends of a cable.
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
/// A later range is used where a network of the host covers an earlier one.
const RANGES: [[u8; 4]; 3] = [[10, 213, 0, 0], [172, 29, 0, 0], [192, 168, 0, 0]];
const SUBNETS_IN_RANGE: u32 = 1 << 14;

pub(super) fn check(wiring: &Wiring) -> Vec<Finding> {
    let links = wiring.macs.iter().flat_map(|(_, mac)| &mac.links);
    let mut taken: Vec<_> = links.flat_map(|link| link.addresses.iter().copied()).collect();
    let mut findings = Vec::new();
    for &(near, far) in wiring.cables.iter().filter(|&&(near, far)| !near.is_loop_with(far)) {
        let faults = [fault(near, far), far.and_then(|far| fault(far, Some(near)))];
        if faults.iter().all(Option::is_none) {
            continue;
        }
        let kept = |end: Option<End>, fault: &Option<Finding>| end.filter(|_| fault.is_none())?.port.fixed_address();
        let addresses = match (kept(Some(near), &faults[0]), kept(far, &faults[1])) {
            (Some(kept), _) => beside(kept, &taken).map(|other| [kept, other]),
            (_, Some(kept)) => beside(kept, &taken).map(|other| [other, kept]),
            _ => None,
        };
        let Some([own, other]) = addresses.or_else(|| allot(near, &taken)) else {
            findings.extend(faults.into_iter().flatten().map(|fault| fault.fix("give the cable a subnet of its own")));
            continue;
        };
        taken.extend([own, other]);
        let [near_fault, far_fault] = faults;
        findings.extend(prescribe(near, near_fault, own, other));
        findings.extend(far.and_then(|far| prescribe(far, far_fault, other, own)));
    }
    findings
}

fn fault(End { host, mac, port }: End, far: Option<End>) -> Option<Finding> {
    let (addresses, interface, label) = (port.addresses.as_ref()?, port.interface.as_deref()?, port.label());
    let severity = if could_use_rdma(mac, port) { Error } else { Warning };
    let finding = |code, severity, message: String| Finding::new(code, severity, &host.name, message);
    if port.bridge.is_some() && !must_unbridge(mac, port) {
        return None;
    }
    let Some(first) = addresses.first() else {
        let cause = port.bridge.iter().map(|bridge| format!(", because {bridge} holds it")).collect::<String>();
        let finding = finding(Code::PortNoAddress, severity, format!("{label} is cabled but has no address{cause}"));
        return Some(finding.seen(format!("ifconfig: {interface} has no inet line")));
    };
    let Some(address) = port.fixed_address() else {
        let message = format!("{label} has only a self-assigned address, which changes and whose subnet is shared");
        let finding = finding(Code::PortSelfAssigned, Warning, message);
        return Some(finding.seen(format!("ifconfig: {interface} has {first}")));
    };
    let others = mac.links.iter().filter(|link| link.name != interface && link.has_carrier);
    let mut others = others.flat_map(|link| link.addresses.iter().map(move |address| (&link.name, address)));
    if let Some((name, other)) = others.find(|(_, other)| other.overlaps(&address)) {
        let message = format!("{label} shares its subnet with {name}, so packets may leave by the wrong one");
        let evidence = format!("ifconfig: {interface} has {address}, and {name} has {other}");
        return Some(finding(Code::SubnetShared, Warning, message).seen(evidence));
    }
    let (far, theirs) = (far?, far?.port.addresses.as_ref()?);
    let their_address = far.port.fixed_address()?;
    if addresses.iter().any(|own| theirs.iter().any(|other| own.reaches(other))) {
        return None;
    }
    let message = format!("{label} and {} are not two addresses of one subnet", far.label());
    Some(finding(Code::SubnetMismatch, severity, message).seen(format!("ifconfig: {address} and {their_address}")))
}

/// An end that was in order still gets a finding if the cable moves to another subnet.
fn prescribe(end: End, fault: Option<Finding>, address: Address, other: Address) -> Option<Finding> {
    let (interface, before) = (end.port.interface.clone()?, end.port.fixed_address());
    let moved = before.filter(|&before| before != address).map(|before| {
        let message = format!("{} has no room for the other end in its subnet", end.port.label());
        Finding::new(Code::SubnetMismatch, Warning, &end.host.name, message).seen(format!("ifconfig: {before}"))
    });
    let command = format!("sudo {}", address.command(&interface));
    let fix = format!("{command}, and give the other end {other}");
    Some(fault.or(moved)?.fix(fix).run(command).action(Action::Address { interface, address, before }))
}

/// A free address in the subnet of `kept`.
fn beside(kept: Address, taken: &[Address]) -> Option<Address> {
    let (first, last) = ((kept.ip & kept.netmask).to_bits(), (kept.ip | !kept.netmask).to_bits());
    let mut addresses = (first.saturating_add(1)..last).map(|ip| Address { ip: ip.into(), ..kept });
    addresses.find(|address| taken.iter().all(|other| other.ip != address.ip))
}

/// The addresses of this end and the other. They follow from the two ends' domains, which each end knows, so that
/// Macs that cannot talk yet still agree.
fn allot(near: End, taken: &[Address]) -> Option<[Address; 2]> {
    let domains = near.port.domain.as_ref().zip(near.port.peer_domain());
    let identity = domains.map_or_else(|| near.label(), |(a, b)| format!("{} {}", a.min(b), a.max(b)));
    // FNV-1a, since the standard hasher may differ between builds.
    let hash = identity.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let pair = |range: [u8; 4], offset: u32| {
        let subnet = u32::from_be_bytes(range) + 4 * ((hash ^ (hash >> 16)).wrapping_add(offset) % SUBNETS_IN_RANGE);
        [1, 2].map(|host| Address { ip: (subnet + host).into(), netmask: NETMASK })
    };
    let mut pairs = RANGES.into_iter().flat_map(|range| (0..SUBNETS_IN_RANGE).map(move |offset| pair(range, offset)));
    let [low, high] = pairs.find(|[low, _]| taken.iter().all(|other| !other.overlaps(low)))?;
    Some(if domains.is_some_and(|(own, other)| own > other) { [high, low] } else { [low, high] })
}
