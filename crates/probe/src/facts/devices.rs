//! RDMA devices, put together from sysfs, `rdma link`, `ibv_devinfo` and `ibv_devices`, whichever were read.

use super::{Reader, is_interface_name, numbers};
use crate::inventory::file;
use serde::Serialize;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Down,
    /// It has a link, which no subnet manager has configured.
    Unmanaged,
    Active,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Gid {
    pub value: Option<Ipv6Addr>,
    pub kind: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct DevicePort {
    pub number: u64,
    pub state: Option<State>,
    pub physical_state: Option<String>,
    pub link_layer: Option<String>,
    pub rate: Option<String>,
    pub interface: Option<String>,
    /// By index. Empty if they were not read.
    pub gids: BTreeMap<u64, Gid>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Device {
    pub name: String,
    pub driver: Option<String>,
    pub model: Option<String>,
    pub node_type: Option<String>,
    /// Its name in `/dev/infiniband`.
    pub node: Option<String>,
    pub ports: Vec<DevicePort>,
}

#[derive(Debug, Default)]
pub(crate) struct Devices {
    pub known: Option<Vec<Device>>,
    /// The names that the verbs library lists.
    pub listed: Option<Vec<String>>,
    /// The `uverbs` entries of `/dev/infiniband`, and those that the kernel has made.
    pub nodes: Option<Vec<String>>,
    pub kernel_nodes: Option<Vec<String>>,
}

impl DevicePort {
    /// The address that RoCE v2 would use.
    pub fn roce_address(&self) -> Option<Ipv4Addr> {
        let is_v2 = |gid: &&Gid| gid.kind.as_ref().is_none_or(|kind| kind.ends_with("v2"));
        self.gids.values().filter(is_v2).find_map(|gid| gid.value?.to_ipv4_mapped())
    }

    /// Takes in an attribute under the name that any of the sources has for it.
    fn set(&mut self, key: &str, value: &str) {
        let owned = Some(value.to_owned());
        match key {
            "state" if value.contains("ACTIVE") => self.state = Some(State::Active),
            "state" if value.contains("INIT") || value.contains("ARMED") => self.state = Some(State::Unmanaged),
            "state" if value.contains("DOWN") => self.state = Some(State::Down),
            "phys_state" | "physical_state" => self.physical_state = owned,
            "link_layer" => self.link_layer = owned,
            "rate" => self.rate = owned,
            "netdev" => self.interface = owned,
            _ => {}
        }
    }

    fn gid(&mut self, index: &str) -> &mut Gid {
        self.gids.entry(numbers(index).first().copied().unwrap_or_default()).or_default()
    }
}

impl Device {
    pub fn is_active(&self) -> bool {
        self.ports.iter().any(|port| port.state == Some(State::Active))
    }

    /// On a Mac, `rdma_en2` mirrors `en2`.
    pub fn thunderbolt_interface(&self) -> Option<&str> {
        self.name.strip_prefix("rdma_").filter(|name| name.starts_with("en") && is_interface_name(name))
    }

    fn port(&mut self, number: &str) -> &mut DevicePort {
        let number = number.parse().unwrap_or(1);
        find_or_add(&mut self.ports, |port| port.number == number, || DevicePort { number, ..DevicePort::default() })
    }
}

fn find_or_add<T>(list: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool, new: impl FnOnce() -> T) -> &mut T {
    let index = list.iter().position(is_wanted).unwrap_or_else(|| {
        list.push(new());
        list.len() - 1
    });
    &mut list[index]
}

impl Devices {
    pub(super) fn read(reader: &mut Reader) -> Self {
        let mut devices = Self::default();
        reader.parse(file::IBV_DEVICES, |text| devices.take_list(text));
        reader.parse(file::IBV_DEVINFO, |text| devices.take_devinfo(text));
        reader.parse(file::IBV_DEVINFO_LONG, |text| devices.take_devinfo(text));
        reader.parse(file::RDMA_LINK, |text| devices.take_links(text));
        reader.parse(file::SYSFS, |text| devices.take_sysfs(text));
        devices
    }

    pub fn all(&self) -> &[Device] {
        self.known.as_deref().unwrap_or_default()
    }

    fn device(&mut self, name: &str) -> &mut Device {
        let new = || Device { name: name.to_owned(), ..Device::default() };
        find_or_add(self.known.get_or_insert_default(), |device| device.name == name, new)
    }

    fn note_listed<'t>(&mut self, names: impl Iterator<Item = &'t str>) {
        self.known.get_or_insert_default();
        self.listed.get_or_insert_default();
        for name in names {
            self.device(name);
            self.listed.get_or_insert_default().push(name.to_owned());
        }
    }

    fn take_list(&mut self, text: &str) -> Option<()> {
        let rows = text.split_once("node GUID")?.1.lines().filter_map(|line| line.split_whitespace().next());
        self.note_listed(rows.filter(|name| !name.starts_with('-')));
        Some(())
    }

    fn take_devinfo(&mut self, text: &str) -> Option<()> {
        (text.contains("hca_id:") || text.contains("No IB devices")).then_some(())?;
        self.note_listed([].into_iter());
        for block in text.split("hca_id:").skip(1) {
            let name = block.split_whitespace().next()?;
            self.note_listed([name].into_iter());
            let (device, mut port) = (self.device(name), None);
            for (key, value) in block.lines().filter_map(|line| line.split_once(':')) {
                match (key.trim(), value.trim(), port) {
                    ("port", number, _) => port = Some(number),
                    (key, value, Some(port)) if key.starts_with("GID[") => {
                        let (value, kind) = value.split_once(',').map_or((value, None), |(a, b)| (a, Some(b.trim())));
                        *device.port(port).gid(key) = Gid { value: value.parse().ok(), kind: kind.map(str::to_owned) };
                    }
                    (key, value, Some(port)) => device.port(port).set(key, value),
                    _ => {}
                }
            }
        }
        Some(())
    }

    fn take_links(&mut self, text: &str) -> Option<()> {
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let ["link", port, rest @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            let (device, port) = port.split_once('/')?;
            let port = self.device(device).port(port);
            rest.as_chunks().0.iter().for_each(|[key, value]| port.set(key, value));
        }
        self.known.get_or_insert_default();
        Some(())
    }

    fn take_sysfs(&mut self, text: &str) -> Option<()> {
        let nodes = |folder| {
            Some(listing(text, folder)?.filter(|name| name.starts_with("uverbs")).map(str::to_owned).collect())
        };
        listing(text, "/sys/class/infiniband:")?.for_each(|name| _ = self.device(name));
        self.known.get_or_insert_default();
        (self.nodes, self.kernel_nodes) = (nodes("/dev/infiniband:"), nodes("/sys/class/infiniband_verbs:"));
        for (path, value) in
            text.lines().filter_map(|line| line.trim().split_once(':')).filter(|pair| !pair.1.is_empty())
        {
            let owned = Some(value.to_owned());
            match path.split('/').collect::<Vec<_>>()[..] {
                ["..", "infiniband_verbs", node, "ibdev"] => self.device(value).node = Some(node.to_owned()),
                [device, "node_type"] => self.device(device).node_type = owned,
                [device, "hca_type"] => self.device(device).model = owned,
                [device, "parent"] => self.device(device).port("1").interface = owned,
                [device, "device", "driver"] => self.device(device).driver = owned,
                [device, "ports", port, ref rest @ ..] => {
                    let port = self.device(device).port(port);
                    match *rest {
                        [key] => port.set(key, value),
                        ["gids", index] => port.gid(index).value = value.parse().ok(),
                        ["gid_attrs", "types", index] => port.gid(index).kind = owned,
                        ["gid_attrs", "ndevs", _] => port.interface = port.interface.take().or(owned),
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        Some(())
    }
}

/// The names under a heading of `ls`, with or without `-l`.
fn listing<'t>(text: &'t str, heading: &str) -> Option<impl Iterator<Item = &'t str> + use<'t>> {
    let mut lines = text.lines().map(str::trim);
    lines.find(|&line| line == heading)?;
    let entries = lines.take_while(|line| !line.is_empty() && !line.ends_with(':'));
    Some(
        entries
            .filter(|line| !line.starts_with("total "))
            .filter_map(|line| line.split(" -> ").next()?.rsplit(' ').next()),
    )
}
