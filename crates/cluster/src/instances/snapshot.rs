//! The cluster's instances at one moment: what the ledger holds, and what their coordinators say of them.

use super::ledger::{Ledger, Record};
use super::status::{InstanceState, InstanceStatus, PrefillStatus, RankStatus};
use crate::devices::Reserved;
use crate::error::Error;
use crate::files::{Copies, Identity, Meanings, key_of};
use crate::named::{named_model, named_models};
use pyrosome_engine::Figures;
use pyrosome_mesh::{Members, section};
use pyrosome_store::ModelName;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

// By key: the instances of which a node is the coordinator.
section!(pub(super) struct Coordinated(BTreeMap<String, InstanceReport>));

// The instances that users have asked a node for, and that cannot be planned until a download ends.
section!(pub(super) struct Awaited(Vec<Record>));

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct InstanceReport {
    pub generation: u64,
    pub state: InstanceState,
    /// The last failure.
    pub error: Option<Error>,
    pub run: Option<RunReport>,
    /// Of that run's files.
    pub identity: Option<Identity>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunReport {
    pub epoch: u64,
    pub ranks: Vec<RankStatus>,
    /// In microseconds since 1970. `None` while it loads or has open requests.
    pub idle_since: Option<u64>,
    pub decode_tokens_per_s: Option<f64>,
    pub open_requests: usize,
    /// Those of rank 0.
    pub figures: Figures,
    pub prefill: Option<PrefillStatus>,
}

pub(crate) struct Snapshot {
    pub members: Arc<Members>,
    pub ledger: Arc<Ledger>,
    pub meanings: Meanings,
}

impl Snapshot {
    /// The coordinator of an instance and what it says of it, if it has taken it up yet.
    pub fn report_of(&self, key: &str) -> Option<(&String, &InstanceReport)> {
        let record = self.ledger.get(key)?;
        let coordinator = record.coordinator(self.members.staying().map(|node| &node.profile.id))?;
        let report = self.members.get(coordinator)?.section::<Coordinated>().0.get(key)?;
        (report.generation == record.version.generation).then_some((coordinator, report))
    }

    pub fn state_of(&self, key: &str) -> Option<InstanceState> {
        Some(self.report_of(key)?.1.state)
    }

    pub fn epoch_of(&self, key: &str) -> Option<u64> {
        Some(self.report_of(key)?.1.run.as_ref()?.epoch)
    }

    /// Its coordinator, if that no longer tries it by itself.
    pub fn given_up_by(&self, key: &str) -> Option<&String> {
        let (coordinator, report) = self.report_of(key)?;
        matches!(report.error, Some(Error::GaveUp { .. } | Error::Permanent(_))).then_some(coordinator)
    }

    /// An instance other than this one that has a plan, and has yet to take its memory on a node that is up.
    pub fn unreserved(&self, key: &str) -> Option<&String> {
        let lacks = |key: &String, id: &String| {
            let mut nodes = self.members.staying().filter(|node| node.profile.id == *id);
            nodes.any(|node| node.section::<Reserved>().0.get(key).is_none_or(BTreeMap::is_empty))
        };
        let mut others = self
            .ledger
            .live()
            .filter(|(other, _)| *other != key && self.state_of(other) != Some(InstanceState::Failed));
        let is_due = |(key, record): &(&String, &Record)| {
            record.assignment.plan().is_some_and(|plan| plan.ranks.iter().any(|rank| lacks(key, &rank.id)))
        };
        others.find(is_due).map(|(key, _)| key)
    }

    /// Whether no node holds a rank of this instance, or is about to.
    pub fn is_released(&self, key: &str) -> bool {
        self.members.up().all(|node| {
            !node.section::<Reserved>().0.contains_key(key) && !node.section::<Coordinated>().0.contains_key(key)
        })
    }

    /// The instance that a request means by this name, alias or instance id.
    pub fn record_named(&self, name: &str) -> Option<&Record> {
        let meant = |model: &ModelName| self.ledger.get(&key_of(&self.meanings.of(model)));
        match named_model(&self.members, name) {
            Some(named) => meant(&named.model),
            None => self.ledger.named(name).or_else(|| meant(&ModelName::parse(name).ok()?)),
        }
    }

    /// The same for a model, whether or not it has an instance. A short name without one stays as it is.
    pub fn model_named(&self, name: &str) -> Result<ModelName, Error> {
        let named = || named_model(&self.members, name).map(|named| named.model.clone());
        let known = self.record_named(name).map(|record| record.spec.model.clone()).or_else(named);
        known.or_else(|| ModelName::parse(name).ok()).ok_or_else(|| Error::UnknownModel(format!("{name:?}")))
    }

    /// Those of all nodes, one for each model that has no instance.
    pub(super) fn awaited(&self) -> Vec<&Record> {
        let mut records: Vec<_> = self.members.up().flat_map(|node| &node.section::<Awaited>().0).collect();
        records.retain(|record| self.ledger.get(&record.key()).is_none());
        records.sort_by_key(|record| (record.key(), record.version.generation));
        records.dedup_by_key(|record| record.key());
        records
    }

    /// Whether an instance cannot be planned until its coordinator has had it downloaded.
    fn lacks_files(&self, record @ Record { spec, assignment, .. }: &Record) -> bool {
        let is_whole = || self.members.up().any(|node| node.section::<Copies>().0.contains_key(&record.key()));
        assignment.plan().is_none() && spec.download && matches!(spec.model, ModelName::Hub { .. }) && !is_whole()
    }

    /// Those of the ledger, and then those that wait for a download.
    pub fn instances(&self) -> impl Iterator<Item = (&Record, InstanceStatus)> {
        let downloading = |record| InstanceStatus { state: InstanceState::Downloading, ..self.status(record) };
        let awaited = self.awaited().into_iter().map(move |record| (record, downloading(record)));
        self.ledger.live().map(|(_, record)| (record, self.status(record))).chain(awaited)
    }

    pub fn status(&self, record @ Record { spec, assignment, .. }: &Record) -> InstanceStatus {
        let (plan, report) = (assignment.plan(), self.report_of(&record.key()).map(|(_, report)| report));
        let run = report.and_then(|report| report.run.as_ref());
        let waiting = if assignment.served { InstanceState::Recovering } else { InstanceState::Loading };
        let (state, degraded) = (report.map_or(waiting, |report| report.state), assignment.fallback.is_some());
        let state = if state == InstanceState::Loading && self.lacks_files(record) {
            InstanceState::Downloading
        } else {
            state
        };
        let error =
            report.and_then(|report| report.error.as_ref()).filter(|_| degraded || state != InstanceState::Ready);
        let planned = || plan.iter().flat_map(|plan| &plan.ranks).map(RankStatus::planned).collect();
        let Figures { running, pool, speculation, tiles, .. } = run.map(|run| run.figures).unwrap_or_default();
        let (key, keep_alive) = (record.key(), spec.idle_limit());
        let names =
            named_models(&self.members).into_iter().filter(|named| key_of(&self.meanings.of(&named.model)) == key);
        let idle_since = run.and_then(|run| run.idle_since).map(Duration::from_micros);
        InstanceStatus {
            id: record.id(),
            model: spec.model.to_string(),
            aliases: spec.aliases.clone(),
            names: names.map(|named| named.name.clone()).collect(),
            engine: plan.map(|plan| plan.engine),
            notes: plan.map(|plan| plan.all_notes()).unwrap_or_default(),
            only_embeds: plan.is_some_and(|plan| plan.only_embeds),
            sees_images: plan.is_some_and(|plan| plan.sees_images),
            encoded_tiles: tiles,
            split: plan.map_or(spec.options.split, |plan| plan.split),
            shape: plan.map_or_else(|| "no plan".to_owned(), |plan| plan.shape()),
            pinned: spec.pinned,
            keep_alive_s: keep_alive.map(|time| time.as_secs_f64()),
            expires_at: idle_since.zip(keep_alive).map(|(since, time)| (since + time).as_secs_f64()),
            degraded,
            error: error.map(ToString::to_string),
            state,
            context: plan.map_or(0, |plan| plan.context),
            sequences: plan.map_or(0, |plan| plan.total_sequences()),
            kv_type: plan.map_or(spec.options.kv_type.unwrap_or_default(), |plan| plan.kv_type),
            predicted_decode_tokens_per_s: plan.map(|plan| plan.decode_tokens_per_s),
            predicted_depth: plan.map(|plan| plan.depth),
            measured_decode_tokens_per_s: run.and_then(|run| run.decode_tokens_per_s),
            running_requests: running,
            queued_requests: run.map_or(0, |run| run.open_requests.saturating_sub(running)),
            kv_used_tokens: pool.used,
            kv_cached_tokens: pool.cached,
            kv_pool_tokens: if pool.size > 0 { pool.size } else { plan.map_or(0, |plan| plan.pool_tokens) },
            draft: spec.options.draft.clone(),
            guessed_tokens: speculation.drafted,
            accepted_tokens: speculation.accepted,
            stages: plan.map(|plan| plan.layout.stages.clone()).unwrap_or_default(),
            ranks: run.map_or_else(planned, |run| run.ranks.clone()),
            prefill: run.map_or_else(|| plan.and_then(PrefillStatus::planned), |run| run.prefill.clone()),
        }
    }
}
