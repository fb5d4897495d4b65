//! What RDMA this host has, as plain data.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::abi::{self, GidEntry, PortAttr};
use super::device::{Device, Listed, Region};
use super::library::{Library, text};
use super::rules::{self, LEAST_REGION_BYTES};

/// What the verbs library says about this host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaSurvey {
    /// Why the library could not be loaded.
    pub library_error: Option<String>,
    /// Why it could not list devices. A kernel without RDMA gives `ENOSYS`.
    pub list_errno: Option<i32>,
    pub devices: Vec<RdmaDevice>,
}

/// One device. Of its three steps, the first that fails has its error number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaDevice {
    pub name: String,
    pub open_errno: Option<i32>,
    /// Of allocating a protection domain. A Mac that has run out of them must be restarted.
    pub domain_errno: Option<i32>,
    /// Of registering the 512 KiB that a link needs at least. `ENOMEM` or `EPERM` point to the memlock limit.
    pub register_errno: Option<i32>,
    pub ports: Vec<RdmaPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaPort {
    pub number: u8,
    /// `active`, `down`, `init`, `armed` or `unknown`.
    pub state: String,
    pub link_layer: RdmaLinkLayer,
    /// Those that a link can use: not RoCE v1, and on Thunderbolt only IPv4.
    pub gids: Vec<RdmaGid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RdmaLinkLayer {
    InfiniBand,
    Ethernet,
    Thunderbolt,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaGid {
    pub index: u8,
    /// An IPv4-mapped GID is given as IPv4.
    pub address: IpAddr,
    /// The network interface that it belongs to.
    pub netdev: Option<String>,
}

/// Asks the verbs library about every device. Nothing is sent, and no queue pair is made.
pub fn rdma_survey() -> RdmaSurvey {
    match Library::get().map(|library| Device::list(library, |_| true)) {
        Err(error) => RdmaSurvey { library_error: Some(error.into()), ..RdmaSurvey::default() },
        Ok(Err(error)) => RdmaSurvey { list_errno: errno(error), ..RdmaSurvey::default() },
        Ok(Ok(devices)) => RdmaSurvey { devices: devices.into_iter().map(examine).collect(), ..RdmaSurvey::default() },
    }
}

fn errno(error: io::Error) -> Option<i32> {
    Some(error.raw_os_error().filter(|&code| code != 0).unwrap_or(libc::EIO))
}

fn examine((name, device): Listed) -> RdmaDevice {
    let mut facts = RdmaDevice { name, ..RdmaDevice::default() };
    match device {
        Err(error) => facts.open_errno = errno(error),
        Ok(device) => {
            facts.ports = device.ports().iter().map(|(number, port)| describe(&device, *number, port)).collect();
            match device.domain() {
                Err(error) => facts.domain_errno = errno(error),
                Ok(_) => facts.register_errno = Region::new(&device, LEAST_REGION_BYTES).err().and_then(errno),
            }
        }
    }
    facts
}

pub(super) fn describe(device: &Device, number: u8, attributes: &PortAttr) -> RdmaPort {
    let link_layer = match attributes.link_layer {
        abi::LINK_LAYER_ETHERNET => RdmaLinkLayer::Ethernet,
        abi::LINK_LAYER_THUNDERBOLT => RdmaLinkLayer::Thunderbolt,
        _ => RdmaLinkLayer::InfiniBand,
    };
    let typed = if rules::are_apples() { None } else { device.typed_gids(number) };
    let entries = typed.unwrap_or_else(|| device.scanned_gids(number, attributes));
    let state = match attributes.state {
        1 => "down",
        2 => "init",
        3 => "armed",
        abi::PORT_ACTIVE => "active",
        _ => "unknown",
    };
    RdmaPort { number, state: state.into(), link_layer, gids: usable(&device.name, link_layer, &entries) }
}

fn usable(device: &str, link_layer: RdmaLinkLayer, entries: &[GidEntry]) -> Vec<RdmaGid> {
    let mut gids: Vec<RdmaGid> = Vec::new();
    for entry in entries {
        let address = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(entry.gid)).to_canonical();
        let is_thunderbolt = link_layer == RdmaLinkLayer::Thunderbolt;
        let Ok(index) = entry.gid_index.try_into() else { continue };
        if entry.gid[1] == 0 || entry.gid_type == abi::GID_TYPE_ROCE_V1 || (is_thunderbolt && !address.is_ipv4()) {
            continue;
        }
        let mirrored = device.strip_prefix("rdma_").filter(|_| is_thunderbolt).map(String::from);
        // Where types are unknown, an address comes as RoCE v1 and then as v2.
        gids.retain(|earlier| earlier.address != address);
        gids.push(RdmaGid { index, address, netdev: mirrored.or_else(|| interface_name(entry.ndev_ifindex)) });
    }
    gids
}

fn interface_name(index: u32) -> Option<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call needs, and it gives null or a C string in that buffer.
    Some(unsafe { text(libc::if_indextoname(index, name.as_mut_ptr())) }).filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn indices(link_layer: RdmaLinkLayer, table: &[(&str, u32)]) -> Vec<(u8, Option<String>)> {
        let entry = |(&(address, gid_type), gid_index): (&(&str, u32), u32)| {
            let gid = bytemuck::cast(address.parse::<Ipv6Addr>().unwrap().octets());
            GidEntry { gid, gid_index, gid_type, ..GidEntry::default() }
        };
        let entries: Vec<_> = table.iter().zip(0..).map(entry).collect();
        usable("rdma_en4", link_layer, &entries).into_iter().map(|gid| (gid.index, gid.netdev)).collect()
    }

    #[test]
    fn only_roce_v2_is_usable_whether_or_not_types_are_known() {
        for [v1, v2] in [[1, 2], [0, 0]] {
            let table = [("fe80::1", v1), ("fe80::1", v2), ("::", 0), ("::ffff:10.0.0.1", v1), ("::ffff:10.0.0.1", v2)];
            assert_eq!(indices(RdmaLinkLayer::Ethernet, &table), [(1, None), (4, None)]);
        }
        assert_eq!(indices(RdmaLinkLayer::Ethernet, &[("::ffff:10.0.0.1", 1)]), []);
    }

    #[test]
    fn thunderbolt_needs_an_ipv4_address_wherever_it_stands() {
        let table = [("fe80::1", 0), ("fe80::2", 0), ("::ffff:169.254.3.4", 0)];
        assert_eq!(indices(RdmaLinkLayer::Thunderbolt, &table), [(2, Some("en4".into()))]);
        assert_eq!(indices(RdmaLinkLayer::Thunderbolt, &table[..2]), []);
    }
}
