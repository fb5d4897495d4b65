//! The addresses that a rank can send from, and which of two ranks' addresses are worth a try.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

use super::abi::{self, PortAttr};
use super::device::Device;
use super::library::Library;
use super::obstacle::Obstacle;
use super::survey::{RdmaGid, RdmaLinkLayer, describe};

pub(super) const MAX_ADDRESSES: usize = 64;

/// A route that leads nowhere takes the kernel a second to give up on, so only the likeliest are tried.
const MAX_ROUTED_PATHS: usize = 2;

/// One GID of an active port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Address {
    pub device: String,
    pub port: u8,
    pub link_layer: RdmaLinkLayer,
    pub gid_index: u8,
    pub gid: IpAddr,
    pub prefix_bits: u8,
    pub lid: u16,
    pub mtu: u32,
    pub megabits_per_s: u32,
}

impl Address {
    pub fn gid_bytes(&self) -> [u8; 16] {
        match self.gid {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        }
    }

    fn shares_subnet(&self, other: &Self) -> bool {
        let differences = u128::from_be_bytes(self.gid_bytes()) ^ u128::from_be_bytes(other.gid_bytes());
        let mapping_bits = if self.gid.is_ipv4() { 96 } else { 0 };
        differences.leading_zeros() >= mapping_bits + u32::from(self.prefix_bits.min(other.prefix_bits))
    }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The addresses of the `allowed` devices as they are now: self-assigned ones change.
pub(super) fn scan(allowed: Option<&[String]>) -> Result<Vec<(Arc<Device>, Address)>, Obstacle> {
    let library = Library::get().map_err(|_| Obstacle::without_devices(false))?;
    let is_allowed = |name: &str| allowed.is_none_or(|names| names.iter().any(|one| one.eq_ignore_ascii_case(name)));
    let devices = Device::list(library, is_allowed).unwrap_or_default();
    if devices.is_empty() {
        return Err(match (Obstacle::without_devices(true), allowed) {
            (_, Some(names)) if Device::any(library) => {
                Obstacle::Other(format!("no RDMA device is among [{}]; see PYROSOME_RDMA_DEVICES", names.join(", ")))
            }
            (obstacle, _) => obstacle,
        });
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let prefix_bits = |gid: IpAddr| match interfaces.iter().find(|one| one.ip() == gid).map(|one| &one.addr) {
        Some(IfAddr::V4(address)) => address.prefixlen,
        Some(IfAddr::V6(address)) => address.prefixlen,
        None if gid.is_ipv4() => 24,
        None => 64,
    };
    let (mut found, mut unusable) = (Vec::new(), None);
    for (name, device) in devices {
        let Ok(device) = device.inspect_err(|error| unusable = Some(Obstacle::failed(&name, "be opened", error)))
        else {
            continue;
        };
        for (number, attributes) in device.ports().into_iter().filter(|(_, port)| port.state == abi::PORT_ACTIVE) {
            let mut port = describe(&device, number, &attributes);
            if port.gids.iter().any(|gid| !is_link_local(gid.address)) {
                port.gids.retain(|gid| !is_link_local(gid.address));
            }
            if port.gids.is_empty() {
                unusable = Some(Obstacle::Other(format!("{name} has no address; give its interface an IPv4 one")));
            }
            let address = |RdmaGid { index, address, .. }| Address {
                device: name.clone(),
                port: number,
                link_layer: port.link_layer,
                gid_index: index,
                gid: address,
                prefix_bits: prefix_bits(address),
                lid: attributes.lid,
                mtu: attributes.active_mtu,
                megabits_per_s: speed(&attributes),
            };
            found.extend(port.gids.into_iter().map(|gid| (device.clone(), address(gid))));
        }
    }
    found.truncate(MAX_ADDRESSES);
    if found.is_empty() {
        return Err(unusable.unwrap_or_else(|| Obstacle::Other("no RDMA port is active".into())));
    }
    Ok(found)
}

fn speed(port: &PortAttr) -> u32 {
    let decode = |code: u8, values: &[u32]| values.get(code.trailing_zeros() as usize).copied().unwrap_or(0);
    let per_lane = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    decode(port.active_width, &[1, 4, 8, 12, 2]) * decode(port.active_speed, &per_lane)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Subnet,
    /// Two ranks of one host, through one port.
    Loopback,
    /// Every port has such an address, whatever it is cabled to.
    LinkLocal,
    Routed,
}

fn reach(near: &Address, far: &Address) -> Option<Reach> {
    if near.link_layer != far.link_layer || near.gid.is_ipv4() != far.gid.is_ipv4() {
        return None;
    }
    let is_ethernet = near.link_layer == RdmaLinkLayer::Ethernet;
    match (near.gid == far.gid, near.shares_subnet(far)) {
        (true, _) => (near.link_layer != RdmaLinkLayer::Thunderbolt).then_some(Reach::Loopback),
        (_, true) if is_ethernet && is_link_local(near.gid) => Some(Reach::LinkLocal),
        (_, true) => Some(Reach::Subnet),
        _ => (is_ethernet && !is_link_local(near.gid) && !is_link_local(far.gid)).then_some(Reach::Routed),
    }
}

/// Pairs of indices, the likeliest and fastest first. TCP is known to pass between the addresses in `proven`.
pub(super) fn paths(near: &[&Address], far: &[Address], proven: &[IpAddr]) -> Vec<[usize; 2]> {
    let mut ranked = Vec::new();
    for (near_index, near) in near.iter().enumerate() {
        for (far_index, far) in far.iter().enumerate() {
            let Some(reach) = reach(near, far) else { continue };
            let speed = Reverse(near.megabits_per_s.min(far.megabits_per_s));
            let unproven = [near, far].iter().filter(|end| !proven.contains(&end.gid)).count();
            // Like devices of two hosts are mostly on one rail.
            ranked.push((
                reach,
                speed,
                unproven,
                near.gid.is_ipv6(),
                near.device != far.device,
                [near_index, far_index],
            ));
        }
    }
    ranked.sort();
    ranked.truncate(ranked.partition_point(|path| path.0 < Reach::Routed) + MAX_ROUTED_PATHS);
    ranked.into_iter().map(|path| path.5).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use RdmaLinkLayer::{Ethernet, InfiniBand, Thunderbolt};

    type Port = (RdmaLinkLayer, &'static str, u8, u32);

    fn order(near: &[Port], far: &[Port], proven: &[&str]) -> Vec<[usize; 2]> {
        let address = |(index, &(link_layer, gid, prefix_bits, megabits_per_s)): (usize, &Port)| {
            let (device, gid) = (format!("device{index}"), gid.parse().unwrap());
            Address { device, port: 1, link_layer, gid_index: 0, gid, prefix_bits, lid: 0, mtu: 5, megabits_per_s }
        };
        let [near, far] = [near, far].map(|ports| Vec::from_iter(ports.iter().enumerate().map(address)));
        paths(&Vec::from_iter(&near), &far, &Vec::from_iter(proven.iter().map(|ip| ip.parse().unwrap())))
    }

    #[test]
    fn a_subnet_per_cable_leaves_one_path_or_none() {
        let mac = |ips: [&'static str; 2]| ips.map(|ip| (Thunderbolt, ip, 30, 80_000));
        let (a, b, c) = (mac(["10.0.0.1", "10.0.0.14"]), mac(["10.0.0.5", "10.0.0.2"]), mac(["10.0.0.6", "10.0.0.9"]));
        assert_eq!(order(&a, &b, &[]), [[0, 1]]);
        assert!(order(&a, &c, &[]).is_empty() && order(&a, &a, &[]).is_empty());
    }

    #[test]
    fn among_self_assigned_addresses_the_cable_that_tcp_took_comes_first() {
        let a = ["169.254.1.1", "169.254.7.7", "169.254.9.9"].map(|ip| (Thunderbolt, ip, 16, 80_000));
        let b = ["169.254.2.2", "169.254.8.8"].map(|ip| (Thunderbolt, ip, 16, 80_000));
        let paths = order(&a, &b, &["169.254.9.9", "169.254.8.8"]);
        assert_eq!((paths[0], paths.len()), ([2, 1], 6));
    }

    #[test]
    fn the_faster_fabric_wins_and_few_routes_are_tried() {
        let a = [(Ethernet, "10.1.0.1", 24, 25_000), (InfiniBand, "fe80::1", 64, 400_000)];
        let b = [(Ethernet, "10.1.0.2", 24, 25_000), (InfiniBand, "fe80::2", 64, 400_000)];
        assert_eq!(order(&a, &b, &["10.1.0.1", "10.1.0.2"]), [[1, 1], [0, 0]]);

        let rails = |ips: [&'static str; 3]| ips.map(|ip| (Ethernet, ip, 31, 400_000));
        let (a, b) = (rails(["10.0.0.0", "10.1.0.0", "10.2.0.0"]), rails(["10.0.0.2", "10.1.0.2", "10.2.0.2"]));
        assert_eq!(order(&a, &b, &[]), [[0, 0], [1, 1]]);
    }
}
