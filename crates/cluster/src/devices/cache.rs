//! `devices.json`: each device's figures and the checks that it has passed, so that plans stay put and starts are quick.
//!
//! A file that this version cannot read is left as it is, since it only saves time.

use crate::stored;
use pyrosome_mesh::{blocking, clock};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// A driver can change without any sign in an entry's key.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

/// By all that they depend on. Each has a `time`, in microseconds since 1970.
type Entries = BTreeMap<String, Value>;
pub(super) type Table = fn(&mut Content) -> &mut Entries;
pub(super) const SPEEDS: Table = |content| &mut content.devices;
pub(super) const CHECKS: Table = |content| &mut content.checks;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Content {
    devices: Entries,
    #[serde(default)]
    checks: Entries,
}

pub(super) struct Cache(pub PathBuf);

fn is_fresh(entry: &Value) -> bool {
    entry["time"].as_u64().is_some_and(|time| u128::from(clock().abs_diff(time)) < MAX_AGE.as_micros())
}

impl Cache {
    pub fn get(&self, table: Table, key: &str) -> Option<Value> {
        table(&mut stored::read(&self.0).ok()??).remove(key).filter(is_fresh)
    }

    /// The caller has the turn to measure.
    pub async fn put(&self, table: Table, key: String, entry: Value) {
        let path = self.0.clone();
        let put = move || {
            let mut content = stored::read(&path).ok()?.unwrap_or_default();
            table(&mut content).retain(|_, entry| is_fresh(entry));
            table(&mut content).insert(key, entry);
            stored::write(&path, &content).ok()
        };
        blocking(put).await;
    }
}
