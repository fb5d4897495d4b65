//! The address at which a rank lets the others reach it.

use std::env;
use std::net::{IpAddr, Ipv4Addr};

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

use crate::Error;

const NCCL: &str = "NCCL_SOCKET_IFNAME";
const GLOO: &str = "GLOO_SOCKET_IFNAME";

/// Bridges to a host's own containers and virtual machines, which lead to no other host. macOS numbers them from
/// `bridge100`, and its `bridge0` is Thunderbolt's.
const PRIVATE_BRIDGES: [&str; 6] = ["docker", "br-", "virbr", "veth", "bridge10", "vmnet"];

#[derive(Clone, Serialize, Deserialize)]
struct Interface {
    name: String,
    ip: IpAddr,
    prefix_bits: u8,
}

impl Interface {
    /// Whether `other` is on the same subnet.
    fn reaches(&self, other: &Self) -> bool {
        let differing_from = match (self.ip, other.ip) {
            (IpAddr::V4(own), IpAddr::V4(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            _ => return false,
        };
        differing_from >= self.prefix_bits.into()
    }

    /// Lower is better.
    fn drawbacks(&self) -> [bool; 4] {
        let is_bridge = PRIVATE_BRIDGES.iter().any(|prefix| self.name.starts_with(prefix));
        [self.ip.is_loopback(), is_bridge, matches!(self.ip, IpAddr::V4(ip) if ip.is_link_local()), self.ip.is_ipv6()]
    }
}

/// The interfaces that a rank may use, the best first.
#[derive(Serialize, Deserialize)]
pub(super) struct Candidates {
    interfaces: Vec<Interface>,
    /// Whether the user has named them.
    named: bool,
}

impl Candidates {
    pub fn of_this_host() -> Result<Self, Error> {
        let all = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
        // A link-local IPv6 address means nothing without a scope, which differs from host to host.
        let is_usable = |found: &if_addrs::Interface| {
            (found.is_oper_up() || found.is_loopback()) && !(found.ip().is_ipv6() && found.is_link_local())
        };
        let describe = |found: if_addrs::Interface| {
            let prefix_bits = match &found.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            Interface { ip: found.ip(), name: found.name, prefix_bits }
        };
        let setting = [NCCL, GLOO]
            .into_iter()
            .find_map(|variable| Some((variable, env::var(variable).ok().filter(|value| !value.trim().is_empty())?)));
        Self::among(all.into_iter().filter(is_usable).map(describe).collect(), setting)
    }

    fn among(mut interfaces: Vec<Interface>, setting: Option<(&'static str, String)>) -> Result<Self, Error> {
        interfaces.sort_by_key(Interface::drawbacks);
        let Some((variable, value)) = setting else { return Ok(Self { interfaces, named: false }) };
        let place = |interface: &Interface| place_in(&value, variable == GLOO, &interface.name);
        let mut matching: Vec<_> = interfaces.iter().filter(|interface| place(interface).is_some()).cloned().collect();
        matching.sort_by_key(place);
        if matching.is_empty() {
            let mut names: Vec<_> = interfaces.into_iter().map(|interface| interface.name).collect();
            names.sort();
            names.dedup();
            return Err(Error::NoSuchInterface { variable, value, available: names.join(", ") });
        }
        Ok(Self { interfaces: matching, named: true })
    }

    /// Loopback if all ranks share it and nothing else was named; otherwise the best on a subnet that all are on.
    pub fn choose(&self, everyone: &[&Self], is_local: bool) -> Option<IpAddr> {
        if is_local && !self.named {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        let is_shared = |own: &&Interface| {
            let [is_loopback, is_bridge, ..] = own.drawbacks();
            !is_loopback
                && !is_bridge
                && everyone.iter().all(|other| other.interfaces.iter().any(|theirs| own.reaches(theirs)))
        };
        let best = self.interfaces.iter().find(is_shared).or(self.interfaces.first());
        best.map(|interface| interface.ip).filter(|ip| self.named || !ip.is_loopback())
    }
}

/// Where `name` stands in a list with NCCL's syntax: prefixes, or whole names after `=`, or all others after `^`.
fn place_in(list: &str, whole_names: bool, name: &str) -> Option<usize> {
    let list = list.trim();
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (whole_names, list) = list.strip_prefix('=').map_or((whole_names, list), |rest| (true, rest));
    let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let place = entries.position(|entry| if whole_names { name == entry } else { name.starts_with(entry) });
    if excludes { place.is_none().then_some(0) } else { place }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(interfaces: &[(&str, &str)], setting: Option<(&'static str, &str)>) -> Result<Candidates, Error> {
        let describe =
            |&(name, ip): &(&str, &str)| Interface { name: name.into(), ip: ip.parse().unwrap(), prefix_bits: 24 };
        Candidates::among(interfaces.iter().map(describe).collect(), setting.map(|(name, value)| (name, value.into())))
    }

    const INTERFACES: [(&str, &str); 5] = [
        ("lo", "127.0.0.1"),
        ("docker0", "172.17.0.1"),
        ("eth10", "192.0.2.1"),
        ("eth1", "198.51.100.1"),
        ("ib0", "203.0.113.1"),
    ];

    #[test]
    fn the_variables_are_read_as_their_owners_read_them() {
        for (variable, value, expected) in [
            (NCCL, "eth1", "192.0.2.1"),
            (NCCL, "=eth1", "198.51.100.1"),
            (NCCL, " ib , eth ", "203.0.113.1"),
            (NCCL, "^docker,lo,eth", "203.0.113.1"),
            (NCCL, "^=eth10", "198.51.100.1"),
            (NCCL, "lo", "127.0.0.1"),
            (GLOO, "eth1", "198.51.100.1"),
            (GLOO, "eth7,ib0", "203.0.113.1"),
        ] {
            let own = host(&INTERFACES, Some((variable, value))).unwrap();
            assert_eq!(own.choose(&[&own], true).unwrap().to_string(), expected, "{variable}={value}");
        }
        let error = host(&INTERFACES, Some((GLOO, "eth"))).err().unwrap().to_string();
        assert!(error.contains("GLOO_SOCKET_IFNAME=eth") && error.contains("docker0, eth1, eth10, ib0, lo"), "{error}");
    }

    #[test]
    fn without_a_variable_ranks_meet_on_loopback_or_a_common_subnet() {
        let own = host(&INTERFACES, None).unwrap();
        let near = host(&[("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("en0", "203.0.113.9")], None).unwrap();
        let routed = host(&[("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("en0", "10.0.0.9")], None).unwrap();
        assert_eq!(own.choose(&[&own, &own], true).unwrap().to_string(), "127.0.0.1");
        assert_eq!(own.choose(&[&own, &near], false).unwrap().to_string(), "203.0.113.1");
        assert_eq!(own.choose(&[&own, &routed], false).unwrap().to_string(), "192.0.2.1");
    }

    #[test]
    fn two_macs_with_virtual_machines_meet_on_their_cable() {
        let mac =
            |cable| host(&[("lo0", "127.0.0.1"), ("bridge100", "192.168.64.1"), ("bridge0", cable)], None).unwrap();
        let (own, other) = (mac("169.254.3.1"), mac("169.254.3.2"));
        assert_eq!(own.choose(&[&own, &other], false).unwrap().to_string(), "169.254.3.1");
    }
}
