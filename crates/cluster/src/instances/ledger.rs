//! The instances that the cluster is meant to run. Every node has a copy, and copies merge by version.

use crate::error::Error;
use crate::files::{Identity, key_of};
use crate::keep_alive::KeepAlive;
use pyrosome_checkpoint::capacity::granules;
use pyrosome_planner::{Options, Plan, PlannedRank, Split, TransportChoice};
use pyrosome_store::ModelName;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(crate) const MAX_INSTANCES: usize = 256;
/// The oldest tombstones go beyond this.
const MAX_RECORDS: usize = 4096;

/// What was asked for. It is part of the format of `state.json`, as `Version` is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub model: ModelName,
    pub options: Options,
    pub aliases: Vec<String>,
    /// It never gives way, and outlasts restarts.
    pub pinned: bool,
    /// Whether the files may come from a hub. From other nodes they always may.
    pub download: bool,
    /// Its id, if the client chose one.
    pub id: Option<String>,
    /// Without one it stays until its memory is needed.
    #[serde(default)]
    pub keep_alive: Option<KeepAlive>,
    #[serde(default)]
    pub origin: Origin,
}

/// Where an instance's options come from, which decides whether a request may have it loaded with others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Origin {
    #[default]
    Chosen,
    /// A user's flags overruled these options of a named model, so requests for that take it as it is.
    Overruled(Box<Options>),
    /// A request asked for less context than the model would get, and others need not put up with that.
    Shortened,
}

impl Spec {
    /// Unpinned, and of files that the cluster has.
    pub fn new(model: ModelName, options: Options) -> Self {
        let (aliases, id, keep_alive, origin) = Default::default();
        Self { model, options, aliases, pinned: false, download: false, id, keep_alive, origin }
    }

    /// After so long without a request it is unloaded.
    pub fn idle_limit(&self) -> Option<Duration> {
        self.keep_alive.filter(|_| !self.pinned)?.duration()
    }
}

/// Compared field by field, so that what a user said outranks all that nodes did by themselves meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version {
    /// When a user last loaded or unloaded the model.
    pub stamp: u64,
    /// When the instance was created. It is also its id, unless its spec has one.
    pub generation: u64,
    pub deleted: bool,
    /// How often a coordinator has changed the placement.
    pub claims: u64,
    /// The earlier of two rival claims wins: it more likely serves requests already.
    pub written: Reverse<u64>,
    pub author: String,
}

/// Where an instance runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Assignment {
    /// The node of rank 0.
    pub owner: String,
    pub chosen: Option<Plan>,
    /// What runs while the chosen plan cannot, and over what.
    pub fallback: Option<(Plan, TransportChoice)>,
    /// Whether the instance has ever been ready. Until then an explicit choice is never swapped.
    pub served: bool,
    /// The files that it runs on. `None` until its coordinator has placed it.
    pub identity: Option<Identity>,
}

impl Assignment {
    pub fn plan(&self) -> Option<&Plan> {
        self.fallback.as_ref().map(|(plan, _)| plan).or(self.chosen.as_ref())
    }

    /// The same with another in the place of the plan that runs.
    pub fn with_plan(&self, plan: Plan) -> Self {
        match self.fallback {
            Some((_, transport)) => Self { fallback: Some((plan, transport)), ..self.clone() },
            None => Self { chosen: Some(plan), ..self.clone() },
        }
    }

    /// Whether both put the same files on the same devices.
    pub fn is_like(&self, other: &Self) -> bool {
        let devices = |assignment: &Self| -> BTreeSet<_> {
            let ranks = assignment.plan().into_iter().flat_map(|plan| &plan.ranks);
            ranks.map(|rank| (rank.id.clone(), rank.device().to_owned())).collect()
        };
        let identities = self.identity.as_ref().zip(other.identity.as_ref());
        self.owner == other.owner && devices(self) == devices(other) && identities.is_none_or(|(a, b)| a.is_same(b))
    }

    /// The user's, over the transport that it runs on.
    pub fn options(&self, chosen: &Options) -> Options {
        let mut options = chosen.clone();
        options.transport = self.transport(chosen);
        options
    }

    pub fn transport(&self, options: &Options) -> TransportChoice {
        self.fallback.as_ref().map_or(options.transport, |&(_, transport)| transport)
    }
}

/// An instance's recent failures. They travel with a handover, so that moving does not renew its tries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Retries {
    /// The set of nodes in which they happened. Another set starts the count afresh.
    pub members: u64,
    /// For each failure, the node at fault if that is known.
    pub blamed: Vec<Option<String>>,
    pub last: Option<Error>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub version: Version,
    pub spec: Spec,
    pub assignment: Assignment,
    pub retries: Retries,
}

impl Record {
    pub fn key(&self) -> String {
        key_of(&self.spec.model)
    }

    pub fn id(&self) -> String {
        self.spec.id.clone().unwrap_or_else(|| format!("{:016x}", self.version.generation))
    }

    /// Which of the nodes that are up and staying is in charge of it: its owner, or else the lowest id.
    pub fn coordinator<'n>(&self, nodes: impl IntoIterator<Item = &'n String>) -> Option<&'n String> {
        nodes.into_iter().min_by_key(|&node| (*node != self.assignment.owner, node))
    }

    /// Whether the instance meets every explicit choice in `options`, or will when it can.
    pub fn obeys(&self, options: &Options) -> bool {
        let Some(plan) = self.assignment.chosen.as_ref().filter(|_| *options != self.spec.options) else {
            return *options == self.spec.options || *options == Options::default();
        };
        let is_on = |names: &[String], plan: &Plan| {
            let is_named = |rank: &PlannedRank| {
                names.iter().any(|name| name.trim() == rank.id || name.trim().eq_ignore_ascii_case(&rank.name))
            };
            plan.ranks.iter().all(is_named)
        };
        let count = options.nodes.or(Some(options.on.len()).filter(|&count| count > 0));
        options.engine.allows(plan.engine)
            && (options.split == Split::Auto || options.split == plan.split)
            && (options.transport == TransportChoice::Auto || options.transport == self.spec.options.transport)
            && count.is_none_or(|count| count == plan.nodes().count())
            && (options.on.is_empty() || is_on(&options.on, plan))
            && (options.prefill_on.is_empty()
                || plan.prefill.as_ref().is_some_and(|prefill| is_on(&options.prefill_on, &prefill.plan)))
            && (options.draft.is_none() || options.draft == self.spec.options.draft)
            && options.kv_type.is_none_or(|kv_type| kv_type == plan.kv_type)
            && options.context.is_none_or(|context| context == plan.context)
            && options.pool.is_none_or(|pool| granules(pool) == plan.pool_tokens)
    }

    /// Whether a request may run on it as it is, which asks for `context` and whose model's name has `options`. More
    /// context than was asked for does no harm, and spares a load.
    pub fn suits(&self, options: &Options, context: Option<usize>) -> bool {
        let Spec { options: own, origin, pinned, .. } = &self.spec;
        let is_overruled = matches!(origin, Origin::Overruled(named) if **named == *options);
        let has_context = match context.or(options.context.filter(|_| !is_overruled)) {
            Some(least) => own.context.or(self.assignment.chosen.as_ref().map(|plan| plan.context)) >= Some(least),
            None => *origin != Origin::Shortened,
        };
        let (mut own, mut others) = (own.clone(), options.clone());
        (own.context, others.context) = (None, None);
        *pinned || has_context && (is_overruled || own == others || self.obeys(&others))
    }

    /// What stays of it when a node restarts. An unpinned one leaves a tombstone for all that came before it.
    pub fn lasting(&self) -> Self {
        let mut record = Self { retries: Retries::default(), ..self.clone() };
        if record.assignment.fallback.take().is_some() {
            // It is no longer the record that other nodes have under this version, so theirs must win.
            record.version.written = Reverse(u64::MAX);
        }
        if !record.spec.pinned && !record.version.deleted {
            record.version.generation = record.version.generation.saturating_sub(1);
            (record.version.deleted, record.version.claims, record.version.written) = (true, 0, Reverse(0));
            record.version.author.clear();
            record.assignment = Assignment::default();
        }
        record
    }
}

#[derive(Clone)]
pub(crate) struct Ledger {
    author: String,
    records: BTreeMap<String, Record>,
    /// The latest time in any version, so that a node with a slow clock still writes later ones.
    clock: u64,
    /// Grows with every change.
    pub revision: u64,
    /// By key, that at which the record last changed.
    revisions: BTreeMap<String, u64>,
}

impl Ledger {
    pub fn new(author: String) -> Self {
        Self { author, records: BTreeMap::new(), clock: 0, revision: 0, revisions: BTreeMap::new() }
    }

    /// Tombstones too.
    pub fn all(&self) -> &BTreeMap<String, Record> {
        &self.records
    }

    pub fn live(&self) -> impl Iterator<Item = (&String, &Record)> {
        self.records.iter().filter(|(_, record)| !record.version.deleted)
    }

    pub fn get(&self, key: &str) -> Option<&Record> {
        self.records.get(key).filter(|record| !record.version.deleted)
    }

    /// The instance with this model name, alias or id.
    pub fn named(&self, name: &str) -> Option<&Record> {
        let name = name.trim();
        let answers = |record: &&Record| {
            record.id() == name || record.spec.aliases.iter().any(|alias| alias.eq_ignore_ascii_case(name))
        };
        let key = ModelName::parse(name).map_or_else(|_| name.to_owned(), |model| key_of(&model));
        self.get(&key).or_else(|| self.live().map(|(_, record)| record).find(answers))
    }

    pub fn versions(&self) -> BTreeMap<String, Version> {
        self.records.iter().map(|(key, record)| (key.clone(), record.version.clone())).collect()
    }

    pub fn newer_than(&self, known: &BTreeMap<String, Version>) -> Vec<Record> {
        let is_newer = |(key, record): &(&String, &Record)| known.get(*key) < Some(&record.version);
        self.records.iter().filter(is_newer).map(|(_, record)| record.clone()).collect()
    }

    pub fn changed_since(&self, revision: u64) -> Vec<&Record> {
        self.records.iter().filter(|(key, _)| self.revisions[*key] > revision).map(|(_, record)| record).collect()
    }

    pub fn merge(&mut self, record: Record) {
        let key = record.key();
        if self.records.get(&key).is_some_and(|known| known.version >= record.version) {
            return;
        }
        self.clock = self.clock.max(record.version.stamp).max(record.version.generation);
        self.revision += 1;
        self.revisions.insert(key.clone(), self.revision);
        self.records.insert(key, record);
        if self.records.len() > MAX_RECORDS {
            let age = |(key, Record { version, .. }): (&String, &Record)| {
                (!version.deleted, version.stamp.max(version.generation), key.clone())
            };
            if let Some((.., oldest)) = self.records.iter().map(age).min() {
                self.records.remove(&oldest);
                self.revisions.remove(&oldest);
            }
        }
    }

    /// A time later than any that this node has seen. `now` is in microseconds since 1970.
    fn later(&self, now: u64) -> u64 {
        // One number stays free below each generation, for the tombstone that `lasting` makes.
        now.max(self.clock.saturating_add(2))
    }

    /// Makes a new instance, in place of any that the model has.
    pub fn create(&mut self, spec: Spec, assignment: Assignment, now: u64) {
        let generation = self.later(now);
        let earlier = self.records.get(&key_of(&spec.model)).map_or(0, |record| record.version.stamp);
        let stamp = if spec.pinned { generation } else { earlier };
        let author = self.author.clone();
        let version = Version { stamp, generation, deleted: false, claims: 0, written: Reverse(now), author };
        self.merge(Record { version, spec, assignment, retries: Retries::default() });
    }

    fn rewrite(&mut self, key: &str, now: u64, change: impl FnOnce(&mut Record)) {
        if let Some(mut record) = self.get(key).cloned() {
            change(&mut record);
            record.version.claims = record.version.claims.saturating_add(1);
            (record.version.written, record.version.author) = (Reverse(now), self.author.clone());
            self.merge(record);
        }
    }

    /// Changes what a user wants of an instance, which goes on running.
    pub fn amend(&mut self, spec: Spec, now: u64) {
        let stamp = self.later(now);
        self.rewrite(&key_of(&spec.model), now, |record| (record.version.stamp, record.spec) = (stamp, spec));
    }

    pub fn set_keep_alive(&mut self, key: &str, keep_alive: KeepAlive, now: u64) {
        if self.get(key).is_some_and(|Record { spec, .. }| !spec.pinned && spec.keep_alive != Some(keep_alive)) {
            self.rewrite(key, now, |record| record.spec.keep_alive = Some(keep_alive));
        }
    }

    pub fn claim(&mut self, key: &str, assignment: Assignment, retries: Retries, now: u64) {
        self.rewrite(key, now, |record| (record.assignment, record.retries) = (assignment, retries));
    }

    /// Removes an instance, on a user's word or else to make room. Then a request may bring the model back.
    pub fn remove(&mut self, key: &str, is_by_user: bool, now: u64) {
        let stamp = is_by_user.then(|| self.later(now));
        self.rewrite(key, now, |Record { version, assignment, retries, .. }| {
            (version.stamp, version.deleted) = (stamp.unwrap_or(version.stamp), true);
            (*assignment, *retries) = Default::default();
        });
    }
}
