//! Which of another node's addresses to dial, and through which interface.

use crate::path::Target;
use crate::report::{Profile, Report};
use pyrosome_probe::Interface;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// This host's.
#[derive(Default, PartialEq)]
pub(crate) struct Interfaces(pub Vec<Interface>);

fn is_on_link(interface: &Interface, address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if interface.has_in_subnet(address))
}

impl Interfaces {
    /// The interfaces that share their subnet with another, or soon may. Their sockets must be bound to them.
    pub fn ambiguous(&self) -> impl Iterator<Item = &Interface> {
        self.0.iter().filter(|one| {
            let overlaps = |other: &Interface| other.index != one.index && other.has_in_subnet(one.address);
            one.address.is_link_local() || self.0.iter().any(overlaps)
        })
    }

    /// Where a node that listens on `listen` can be called.
    pub fn own_addresses(&self, listen: SocketAddr) -> Vec<IpAddr> {
        match listen.ip() {
            any if any.is_unspecified() => self.0.iter().map(|interface| interface.address.into()).collect(),
            given => vec![given],
        }
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.0.iter().any(|interface| address == interface.address)
    }

    fn ways_to(&self, address: SocketAddr) -> Vec<Target> {
        let on_link = |interface: &&Interface| is_on_link(interface, address.ip()) && !self.is_own(address.ip());
        let through = |interface: &Interface| Target { address, interface: Some(interface.index) };
        let bound: Vec<_> = self.ambiguous().filter(on_link).map(through).collect();
        if bound.is_empty() { vec![Target { address, interface: None }] } else { bound }
    }

    pub fn seed_targets(&self, addresses: &[SocketAddr]) -> Vec<Target> {
        addresses.iter().flat_map(|&address| self.ways_to(address)).collect()
    }

    /// The ways to addresses that the user did not give. A given `--listen` address confines them to its network.
    fn learned_targets(&self, mut addresses: Vec<SocketAddr>, own: &Profile) -> Vec<Target> {
        let listen = own.listen.ip();
        addresses.retain(|address| !listen.is_loopback() || address.ip().is_loopback());
        let mut targets = self.seed_targets(&addresses);
        if let Some(given) = self.0.iter().find(|interface| listen == interface.address) {
            let is_within = |target: &Target| {
                is_on_link(given, target.address.ip()) && target.interface.is_none_or(|index| index == given.index)
            };
            if targets.iter().any(is_within) {
                targets.retain(is_within);
            }
        }
        targets
    }

    pub fn member_targets(&self, member: &Report, own: &Profile) -> Vec<Target> {
        let listen = member.profile.listen;
        let addresses = match listen.ip() {
            // Another host may have the same address as this one on some virtual bridge.
            _ if member.profile.network != own.network => {
                member.addresses.iter().copied().filter(|&address| !self.is_own(address)).collect()
            }
            any if any.is_unspecified() => vec![Ipv4Addr::LOCALHOST.into()],
            given => vec![given],
        };
        self.learned_targets(addresses.into_iter().map(|ip| SocketAddr::new(ip, listen.port())).collect(), own)
    }

    /// Anyone can announce anything, so only addresses on this host's own networks are dialed.
    pub fn announced_targets(&self, addresses: &[SocketAddr], own: &Profile) -> Vec<Target> {
        let is_near = |address: &SocketAddr| {
            address.ip().is_loopback() || self.0.iter().any(|interface| is_on_link(interface, address.ip()))
        };
        self.learned_targets(addresses.iter().copied().filter(is_near).collect(), own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::members::tests::report;

    fn ways(listen: &str, theirs: &[&str]) -> Vec<String> {
        let addresses = [("192.168.1.2", 24), ("169.254.1.1", 16), ("169.254.2.1", 16), ("172.17.0.1", 16)];
        let interface = |(index, (address, bits)): (u32, (&str, u32))| Interface {
            name: String::new(),
            index: index.try_into().unwrap(),
            address: address.parse().unwrap(),
            netmask: (u32::MAX << (32 - bits)).into(),
        };
        let interfaces = Interfaces((1..).zip(addresses).map(interface).collect());
        let own = Profile { listen: listen.parse().unwrap(), ..report("a", 1, &[]).profile };
        let member = Report { addresses: theirs.iter().map(|ip| ip.parse().unwrap()).collect(), ..report("b", 1, &[]) };
        let describe = |target: Target| format!("{} {}", target.address.ip(), target.interface.map_or(0, u32::from));
        interfaces.member_targets(&member, &own).into_iter().map(describe).collect()
    }

    #[test]
    fn link_local_addresses_are_tried_on_every_cable_and_a_given_address_confines() {
        let theirs = ["192.168.1.3", "169.254.9.9", "172.17.0.1", "127.0.0.1"];
        assert_eq!(ways("0.0.0.0:1", &theirs), ["192.168.1.3 0", "169.254.9.9 2", "169.254.9.9 3"]);
        assert_eq!(ways("169.254.2.1:1", &theirs), ["169.254.9.9 3"]);
        assert_eq!(ways("192.168.1.2:1", &["10.0.0.1"]), ["10.0.0.1 0"]);
        assert_eq!(ways("127.0.0.1:1", &theirs), [""; 0]);
    }
}
