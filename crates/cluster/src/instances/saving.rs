//! What of a node outlasts a restart: `state.json`.

use super::ledger::{Assignment, Record, Retries, Spec, Version};
use super::registry::Registry;
use crate::devices::{LinkMonitor, RatesByPath};
use crate::error::Error;
use crate::files::{Identity, PendingRemoval, PendingRemovals};
use pyrosome_mesh::{Profile, blocking};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

const SAVE_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeState {
    pub id: String,
    name: String,
    incarnation: u64,
    instances: Vec<StoredInstance>,
    pub links: RatesByPath,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removals: Vec<PendingRemoval>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredInstance {
    #[serde(flatten)]
    spec: Spec,
    #[serde(flatten)]
    version: Version,
    owner: String,
    served: bool,
    identity: Option<Identity>,
    /// Only a hint: a version that cannot read it plans again.
    plan: Value,
}

impl StoredInstance {
    fn of(record: &Record) -> Self {
        let Record { version, spec, assignment: Assignment { owner, chosen, served, identity, .. }, .. } =
            record.lasting();
        Self { spec, version, owner, served, identity, plan: serde_json::to_value(chosen).unwrap_or_default() }
    }
}

impl NodeState {
    pub fn next_incarnation(&self, clock: u64) -> u64 {
        clock.max(self.incarnation.saturating_add(1))
    }

    pub fn records(&self) -> Vec<Record> {
        let record = |StoredInstance { spec, version, owner, served, identity, plan }| {
            let assignment =
                Assignment { owner, chosen: serde_json::from_value(plan).ok(), fallback: None, served, identity };
            Record { version, spec, assignment, retries: Retries::default() }
        };
        self.instances.iter().cloned().map(record).collect()
    }
}

/// Replaces the stored state in one step. It blocks.
pub(crate) type WriteState = Arc<dyn Fn(&NodeState) -> Result<(), Error> + Send + Sync>;

pub(crate) struct Saver {
    pub registry: Arc<Registry>,
    pub links: Arc<LinkMonitor>,
    pub write: WriteState,
    /// What the disk holds.
    pub saved: Arc<tokio::sync::Mutex<NodeState>>,
}

impl Saver {
    fn removals(&self) -> Vec<PendingRemoval> {
        self.registry.mesh.members().own.section::<PendingRemovals>().0.clone()
    }

    /// Writes the node's state, if it has changed.
    pub async fn save(&self) -> Result<(), Error> {
        let (mut saved, write) = (self.saved.clone().lock_owned().await, self.write.clone());
        let Profile { id, name, incarnation, .. } = self.registry.mesh.profile.clone();
        let instances = self.registry.snapshot().ledger.all().values().map(StoredInstance::of).collect();
        let current =
            NodeState { id, name, incarnation, instances, links: self.links.rates(), removals: self.removals() };
        // The lock goes along, so that a caller who leaves does not let a second write overtake this one.
        if current == *saved { Ok(()) } else { blocking(move || write(&current).map(|()| *saved = current)).await }
    }

    pub async fn keep_saving(self: Arc<Self>) {
        let mut seen = None;
        loop {
            let mark = |revision| {
                Some((revision, self.links.rates(), self.removals())).filter(|mark| seen.as_ref() != Some(mark))
            };
            seen = self.registry.until(SAVE_RETRY, |cluster| mark(cluster.ledger.revision)).await.or(seen);
            self.registry.mesh.set_problem("its disk", self.save().await.err().map(|error| error.to_string()));
        }
    }
}
