//! What macOS's `ifconfig` prints.

use super::is_interface_name;
use serde::{Serialize, Serializer};
use std::fmt;
use std::net::Ipv4Addr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub ip: Ipv4Addr,
    pub netmask: Ipv4Addr,
}

impl Address {
    /// The command that gives it to an interface.
    pub fn command(&self, interface: &str) -> String {
        format!("ifconfig {interface} inet {} netmask {}", self.ip, self.netmask)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let wider = self.netmask & other.netmask;
        self.ip & wider == other.ip & wider
    }

    /// Whether the two are different hosts of one subnet.
    pub fn reaches(&self, other: &Self) -> bool {
        let narrower = self.netmask | other.netmask;
        self.ip != other.ip && self.ip & narrower == other.ip & narrower
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.ip, self.netmask.to_bits().count_ones())
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub name: String,
    pub is_up: bool,
    pub has_carrier: bool,
    pub addresses: Vec<Address>,
    /// The interfaces that it bridges.
    pub members: Vec<String>,
}

fn address(words: &[&str]) -> Option<Address> {
    let mask = words.iter().skip_while(|&&word| word != "netmask").nth(1)?;
    let netmask =
        mask.parse().ok().or_else(|| u32::from_str_radix(mask.strip_prefix("0x")?, 16).ok().map(Into::into))?;
    Some(Address { ip: words.first()?.parse().ok()?, netmask })
}

/// Indentation is ignored, since pasting loses it.
pub(super) fn parse(text: &str) -> Option<Vec<Link>> {
    let mut links: Vec<Link> = Vec::new();
    for line in text.lines() {
        match (&line.split_whitespace().collect::<Vec<_>>()[..], links.last_mut()) {
            ([name, flags, ..], _) if name.ends_with(':') && flags.starts_with("flags=") => {
                let is_up = flags.split(['<', ',', '>']).any(|flag| flag == "UP");
                links.push(Link { name: name.trim_end_matches(':').to_owned(), is_up, ..Link::default() });
            }
            (["inet", rest @ ..], Some(link)) => link.addresses.extend(address(rest)),
            (["member:", member, ..], Some(link)) if is_interface_name(member) => {
                link.members.push((*member).to_owned())
            }
            (["status:", status], Some(link)) => link.has_carrier = *status == "active",
            _ => {}
        }
    }
    links.retain(|link| is_interface_name(&link.name));
    Some(links).filter(|links| !links.is_empty())
}
