//! What `system_profiler SPThunderboltDataType -json` prints.

use super::numbers;
use serde::Serialize;
use serde_json::Value;

/// A Mac with RDMA enabled offers this service to the Mac at the other end.
const RDMA_PROTOCOL: u64 = 64087;
const MAX_BUSES: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Plugged {
    Nothing,
    /// A disk, a dock or a display.
    Accessory(String),
    Mac {
        model: String,
        domain: String,
        offers_rdma: bool,
        through: Option<String>,
    },
}

pub(super) struct Receptacle {
    pub number: Option<u64>,
    pub model: Option<String>,
    pub domain: Option<String>,
    /// What the cable runs at, or without one what the port could.
    pub gigabits: Option<u64>,
    pub plugged: Plugged,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn domain(item: &Value) -> Option<String> {
    item["domain_uuid_key"].as_str().map(|uuid| uuid.trim().to_uppercase())
}

fn name(item: &Value) -> String {
    item["_name"].as_str().unwrap_or("a device").to_owned()
}

/// Only a computer has a domain of its own.
fn mac_under(parent: &Value, through: Option<&Value>) -> Option<Plugged> {
    list(&parent["_items"]).iter().find_map(|item| match domain(item) {
        Some(domain) => Some(Plugged::Mac {
            model: name(item),
            domain,
            offers_rdma: list(&item["services_title"])
                .iter()
                .any(|service| service["protocol_id_key"] == RDMA_PROTOCOL),
            through: through.map(name),
        }),
        None => mac_under(item, through.or(Some(item))),
    })
}

fn receptacle(bus: &Value) -> Receptacle {
    let tag = &bus["receptacle_1_tag"];
    let id = &tag["receptacle_id_key"];
    // "Up to 40 Gb/s x1" ends in a count of lanes.
    let speed = numbers(tag["current_speed_key"].as_str().unwrap_or_default());
    let accessory = list(&bus["_items"]).first().map(name);
    let accessory = accessory.or((tag["receptacle_status_key"] == "receptacle_connected").then(|| name(&Value::Null)));
    Receptacle {
        number: id.as_u64().or_else(|| id.as_str()?.trim().parse().ok()),
        model: bus["device_name_key"].as_str().map(str::to_owned),
        domain: domain(bus),
        gigabits: speed.into_iter().reduce(u64::saturating_mul),
        plugged: mac_under(bus, None).or(accessory.map(Plugged::Accessory)).unwrap_or(Plugged::Nothing),
    }
}

pub(super) fn parse(text: &str) -> Option<Vec<Receptacle>> {
    let profile: Value = serde_json::from_str(text).ok()?;
    let buses = profile["SPThunderboltDataType"].as_array().filter(|buses| buses.len() <= MAX_BUSES)?;
    Some(buses.iter().filter(|bus| bus.is_object()).map(receptacle).collect())
}
