//! The cases that a device has passed, kept in `devices.json` so that starts and loads need not repeat them.
//!
//! Failures are not kept, so a restart tries again.

use super::CPU;
use crate::files::blocking;
use crate::measure::StoredDevices;
use crate::state::clock;
use crate::{Node, stored};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::Duration;

/// A driver can change without any sign in the key.
const SHELF_LIFE: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
struct Entry {
    passed: BTreeSet<String>,
    /// Of the first pass, in microseconds since 1970.
    time: u64,
}

impl Entry {
    /// `None` if it is stale or of another shape.
    fn read(value: &Value) -> Option<Self> {
        Self::deserialize(value).ok().filter(|entry| u128::from(clock().abs_diff(entry.time)) < SHELF_LIFE.as_micros())
    }
}

pub(super) struct Passes {
    path: PathBuf,
    /// All that a pass depends on.
    key: String,
}

impl Node {
    pub(super) fn passes(&self, device: &str) -> Passes {
        let (config, profile) = (&self.0.config, &self.0.profile);
        let gpu = profile.devices.gpus.iter().map(|gpu| &gpu.listed).find(|gpu| device != CPU && gpu.name == device);
        let description = gpu.map_or_else(|| pyrosome_probe::cores().brand, |gpu| gpu.description.clone());
        let mut build = DefaultHasher::new();
        std::fs::metadata(&config.executable).ok().map(|file| (file.len(), file.modified().ok())).hash(&mut build);
        // These choose back ends and their kernels.
        let settings = std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"GGML_"));
        settings.collect::<BTreeSet<_>>().hash(&mut build);
        let key = format!("{description}, {device}, {}, build {:016x}", profile.kernels, build.finish());
        Passes { path: config.home.join("devices.json"), key }
    }
}

impl Passes {
    pub fn missing(&self, cases: &[String]) -> Vec<String> {
        let stored = || Entry::read(stored::read::<StoredDevices>(&self.path).ok()??.checks.get(&self.key)?);
        let passed = stored().map(|entry| entry.passed).unwrap_or_default();
        cases.iter().filter(|case| !passed.contains(*case)).cloned().collect()
    }

    /// The caller has the turn to measure. A file that this version cannot read is left as it is.
    pub async fn add(self, cases: Vec<String>) {
        let add = move || {
            let mut devices = stored::read::<StoredDevices>(&self.path).ok()?.unwrap_or_default();
            devices.checks.retain(|_, entry| Entry::read(entry).is_some());
            let earlier = devices.checks.get(&self.key).and_then(Entry::read);
            let mut entry = earlier.unwrap_or_else(|| Entry { passed: BTreeSet::new(), time: clock() });
            entry.passed.extend(Some(cases).filter(|cases| !cases.is_empty())?);
            devices.checks.insert(self.key, serde_json::to_value(entry).ok()?);
            stored::write(&self.path, &devices).ok()
        };
        blocking(add).await;
    }
}
