//! The network interfaces that can carry traffic now.

use crate::host::boot_id;
use if_addrs::{IfAddr, IfOperStatus};
use std::net::Ipv4Addr;
use std::num::NonZeroU32;

/// One IPv4 address of an interface.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interface {
    pub name: String,
    pub index: NonZeroU32,
    pub address: Ipv4Addr,
    pub netmask: Ipv4Addr,
}

impl Interface {
    pub fn has_in_subnet(&self, address: Ipv4Addr) -> bool {
        self.address & self.netmask == address & self.netmask
    }
}

/// Sorted, and without loopback or those that have no carrier.
pub fn interfaces() -> Vec<Interface> {
    let usable = |interface: if_addrs::Interface| match interface.addr {
        IfAddr::V4(address) if !address.ip.is_loopback() && interface.oper_status == IfOperStatus::Up => {
            Some(Interface {
                index: NonZeroU32::new(interface.index?)?,
                name: interface.name,
                address: address.ip,
                netmask: address.netmask,
            })
        }
        _ => None,
    };
    let mut interfaces: Vec<_> = if_addrs::get_if_addrs().into_iter().flatten().filter_map(usable).collect();
    interfaces.sort();
    interfaces
}

/// Equal for processes that share a loopback interface.
pub fn network_id() -> String {
    format!("{} {}", boot_id(), std::fs::read_link("/proc/self/ns/net").unwrap_or_default().display())
}
