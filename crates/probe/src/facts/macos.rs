//! A Mac: its settings, and each Thunderbolt port followed from receptacle to interface to RDMA device.

use super::ifconfig::{self, Address, Link};
use super::thunderbolt::{self, Plugged};
use super::{Devices, Reader, State, is_interface_name, numbers, value};
use crate::inventory::file;
use serde::Serialize;

const FIRST_VERSION_WITH_RDMA: [u64; 2] = [26, 2];
const THUNDERBOLT_5_GIGABITS: u64 = 80;
/// macOS makes this one for Thunderbolt. Those of virtual machines count from 100.
const DEFAULT_BRIDGE: &str = "bridge0";

#[derive(Clone, Debug, Default)]
pub(crate) struct Mac {
    pub version: Option<String>,
    pub build: Option<String>,
    pub model: Option<String>,
    pub chip: Option<String>,
    pub rdma_enabled: Option<bool>,
    pub ports: Vec<Port>,
    pub links: Vec<Link>,
    /// On mains power. 0 is never.
    pub sleep_minutes: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// 0 is the system's default.
    pub wired_limit_mib: Option<u64>,
    /// 0 is off, 1 asks about each program, and 2 blocks all.
    pub firewall: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Port {
    pub number: Option<u64>,
    pub interface: Option<String>,
    #[serde(skip)]
    pub domain: Option<String>,
    pub gigabits: Option<u64>,
    pub plugged: Option<Plugged>,
    #[serde(skip)]
    has_carrier: bool,
    /// The bridge that holds it, if that is up.
    pub bridge: Option<String>,
    pub addresses: Option<Vec<Address>>,
    pub device: Option<String>,
    pub state: Option<State>,
}

impl Port {
    /// Whether another computer is at the other end. A disk gives the interface no carrier.
    pub fn is_cabled(&self) -> bool {
        let is_mac = |plugged: &Plugged| matches!(plugged, Plugged::Mac { .. });
        self.plugged.as_ref().map_or(self.has_carrier || self.state == Some(State::Active), is_mac)
    }

    pub fn is_slow(&self) -> bool {
        self.gigabits.is_some_and(|gigabits| gigabits < THUNDERBOLT_5_GIGABITS)
    }

    pub fn peer_domain(&self) -> Option<&String> {
        match &self.plugged {
            Some(Plugged::Mac { domain, .. }) => Some(domain),
            _ => None,
        }
    }

    /// An address that stays the same.
    pub fn fixed_address(&self) -> Option<Address> {
        self.addresses.iter().flatten().copied().find(|address| !address.ip.is_link_local())
    }

    pub fn label(&self) -> String {
        match (self.number, &self.interface) {
            (Some(number), Some(interface)) => format!("port {number} ({interface})"),
            (Some(number), None) => format!("port {number}"),
            (None, interface) => interface.clone().unwrap_or_else(|| "a port".to_owned()),
        }
    }
}

/// The interface of each "Thunderbolt N".
fn hardware_ports(text: &str) -> Option<Vec<(u64, String)>> {
    let port = |block: &str| {
        let number = block.lines().next()?.trim().strip_prefix("Thunderbolt")?.trim().parse().ok()?;
        Some((number, value(block, "Device").filter(|name| is_interface_name(name))?.to_owned()))
    };
    let (_, blocks) = text.split_once("Hardware Port:")?;
    Some(blocks.split("Hardware Port:").filter_map(port).collect())
}

fn rdma_status(text: &str) -> Option<bool> {
    text.split(|c: char| !c.is_alphabetic()).find_map(|word| match word.to_lowercase().as_str() {
        "enabled" => Some(true),
        "disabled" => Some(false),
        _ => None,
    })
}

fn sleep_minutes(text: &str) -> Option<u64> {
    let on_mains = text.split_once("AC Power").map_or(text, |parts| parts.1);
    on_mains.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["sleep", minutes, ..] => minutes.parse().ok(),
        _ => None,
    })
}

impl Mac {
    pub(super) fn read(reader: &mut Reader, rdma: &Devices) -> Self {
        let owned = |text: &str, key| value(text, key).map(str::to_owned);
        let versions = reader.parse(file::SW_VERS, |text| {
            let version = owned(text, "ProductVersion").filter(|version| !numbers(version).is_empty())?;
            Some((version, owned(text, "BuildVersion")))
        });
        let (version, build) = versions.unzip();
        let settings = reader.parse(file::SYSCTL, |text| Some(text.to_owned())).unwrap_or_default();
        let setting = |key| value(&settings, key)?.parse().ok();
        let mut mac = Self {
            version,
            build: build.flatten(),
            chip: owned(&settings, "machdep.cpu.brand_string"),
            rdma_enabled: reader.parse(file::RDMA_CTL, rdma_status),
            links: reader.parse(file::IFCONFIG, ifconfig::parse).unwrap_or_default(),
            sleep_minutes: reader.parse(file::PMSET, sleep_minutes),
            memory_bytes: setting("hw.memsize"),
            wired_limit_mib: setting("iogpu.wired_limit_mb"),
            firewall: reader.parse(file::FIREWALL, |text| numbers(text.split_once("State")?.1).first().copied()),
            ..Self::default()
        };
        mac.find_ports(reader, rdma);
        mac.describe_ports(rdma);
        mac
    }

    fn find_ports(&mut self, reader: &mut Reader, rdma: &Devices) {
        for receptacle in reader.parse(file::THUNDERBOLT, thunderbolt::parse).unwrap_or_default() {
            let thunderbolt::Receptacle { number, model, domain, gigabits, plugged } = receptacle;
            self.model = model.or(self.model.take());
            self.ports.push(Port { number, domain, gigabits, plugged: Some(plugged), ..Port::default() });
        }
        let named = reader.parse(file::HARDWARE_PORTS, hardware_ports);
        for (number, interface) in named.iter().flatten().cloned() {
            match self.ports.iter_mut().find(|port| port.number == Some(number)) {
                Some(port) => port.interface = Some(interface),
                None => self.ports.push(Port { number: Some(number), interface: Some(interface), ..Port::default() }),
            }
        }
        self.ports.sort_by_key(|port| port.number);
        // Without the list of hardware ports, the bridge and the devices still tell which interfaces are Thunderbolt's.
        let bridged = self.links.iter().filter(|link| named.is_none() && link.name == DEFAULT_BRIDGE);
        let mirrored = rdma.all().iter().filter_map(|device| device.thunderbolt_interface());
        for interface in bridged.flat_map(|bridge| bridge.members.iter().map(String::as_str)).chain(mirrored) {
            if self.ports.iter().all(|port| port.interface.as_deref() != Some(interface)) {
                self.ports.push(Port { interface: Some(interface.to_owned()), ..Port::default() });
            }
        }
    }

    fn describe_ports(&mut self, rdma: &Devices) {
        for port in &mut self.ports {
            let Some(interface) = &port.interface else { continue };
            let link = self.links.iter().find(|link| link.name == *interface);
            let bridge = self.links.iter().find(|link| link.is_up && link.members.contains(interface));
            let device = rdma.all().iter().find(|device| device.thunderbolt_interface() == Some(interface));
            port.has_carrier = link.is_some_and(|link| link.has_carrier);
            port.addresses = link.map(|link| link.addresses.clone());
            port.bridge = bridge.map(|bridge| bridge.name.clone());
            port.device = device.map(|device| device.name.clone());
            port.state =
                device.and_then(|device| device.is_active().then_some(State::Active).or(device.ports.first()?.state));
        }
    }

    pub fn is_too_old(&self) -> bool {
        self.version.as_ref().is_some_and(|version| numbers(version)[..] < FIRST_VERSION_WITH_RDMA[..])
    }

    /// A free port shows the most that it can do.
    pub fn lacks_thunderbolt_5(&self) -> bool {
        let mut speeds = self.ports.iter().filter(|port| port.gigabits.is_some());
        speeds.clone().any(|port| port.plugged == Some(Plugged::Nothing)) && speeds.all(Port::is_slow)
    }

    /// The port beside a Mac Studio's Ethernet socket carries no RDMA.
    pub fn is_unusable(&self, port: &Port) -> bool {
        self.model.as_deref() == Some("Mac Studio") && port.number == Some(1) && !self.lacks_thunderbolt_5()
    }

    pub fn knows_cables(&self) -> bool {
        self.ports.iter().any(|port| port.plugged.is_some())
    }

    pub fn cabled_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.is_cabled())
    }
}
