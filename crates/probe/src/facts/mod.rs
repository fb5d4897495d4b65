//! An inventory's text turned into facts. `None` always means "not known".

mod devices;
mod gpus;
mod ifconfig;
mod macos;
mod thunderbolt;

pub(crate) use devices::{Device, DevicePort, Devices, State};
pub(crate) use gpus::Gpu;
pub(crate) use ifconfig::Address;
pub(crate) use macos::{Mac, Port};
pub(crate) use thunderbolt::Plugged;

use crate::inventory::{Inventory, Linux, Verbs, file};

/// Far more than any host prints, and few enough to be judged at once.
const MAX_LINES: usize = 20_000;

pub(crate) struct Host<'i> {
    pub inventory: &'i Inventory,
    pub name: String,
    pub mac: Option<Mac>,
    pub linux: Option<Linux>,
    pub rdma: Devices,
    pub verbs: Option<Verbs>,
    pub gpus: Vec<Gpu>,
    /// The files that are not what their names say, each with the reason.
    pub unreadable: Vec<(&'static str, String)>,
}

/// Parses readings, and notes those that make no sense.
pub(crate) struct Reader<'i> {
    inventory: &'i Inventory,
    unreadable: Vec<(&'static str, String)>,
}

impl Reader<'_> {
    fn parse<T>(&mut self, file: &'static str, parser: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let text = self.inventory.files.get(file)?;
        if text.lines().count() > MAX_LINES {
            self.unreadable.push((file, format!("it has more than {MAX_LINES} lines")));
            return None;
        }
        let parsed = parser(text);
        if parsed.is_none() {
            let start: String = text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(80).collect();
            self.unreadable
                .push((file, if start.is_empty() { "it is empty".into() } else { format!("it starts: {start}") }));
        }
        parsed
    }

    fn has_any(&self, files: &[&str]) -> bool {
        files.iter().any(|&file| self.inventory.files.contains_key(file) || self.inventory.failures.contains_key(file))
    }
}

impl<'i> Host<'i> {
    pub fn new(inventory: &'i Inventory) -> Self {
        let mut reader = Reader { inventory, unreadable: Vec::new() };
        let rdma = Devices::read(&mut reader);
        let has_apple_device = rdma.all().iter().any(|device| device.thunderbolt_interface().is_some());
        let is_mac = !reader.has_any(&file::OF_LINUX) && (has_apple_device || reader.has_any(&file::OF_MACOS));
        let mac = is_mac.then(|| Mac::read(&mut reader, &rdma));
        let linux: Option<Linux> = reader.parse(file::LINUX, |text| serde_json::from_str(text).ok());
        let verbs = reader.parse(file::VERBS, |text| serde_json::from_str(text).ok());
        let gpus = gpus::read(&mut reader, linux.as_ref(), mac.as_ref());
        Self { inventory, name: inventory.name.clone(), mac, linux, rdma, verbs, gpus, unreadable: reader.unreadable }
    }

    /// The operating system and its version.
    pub fn system(&self) -> Option<String> {
        let linux = self.linux.as_ref().map(|linux| {
            let kernel = linux.kernel.as_ref().map_or_else(|| "Linux".to_owned(), |kernel| format!("Linux {kernel}"));
            linux.distribution.iter().fold(kernel, |kernel, distribution| format!("{distribution}, {kernel}"))
        });
        linux.or_else(|| Some(format!("macOS {}", self.mac.as_ref()?.version.as_ref()?)))
    }

    pub fn in_container(&self) -> bool {
        self.linux.as_ref().is_some_and(|linux| linux.in_container)
    }
}

/// The value of the first `key: value` line.
pub(crate) fn value<'t>(text: &'t str, key: &str) -> Option<&'t str> {
    let pairs = text.lines().filter_map(|line| line.split_once([':', '=']));
    pairs
        .map(|(name, value)| (name.trim(), value.trim()))
        .find(|pair| pair.0.eq_ignore_ascii_case(key))
        .map(|pair| pair.1)
}

/// Each run of digits, so that versions compare as lists.
pub(crate) fn numbers(text: &str) -> Vec<u64> {
    text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// Whether a name can be an interface's, and so may stand in a command.
fn is_interface_name(name: &str) -> bool {
    name.len() < 16
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric())
}
