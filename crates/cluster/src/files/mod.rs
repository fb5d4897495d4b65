//! Model files: what this node has, and how nodes get them from the hub and from each other.

mod catalog;
mod disk;
mod holding;
mod jobs;
mod peers;
mod pull;
mod rank;
mod watch;

pub use catalog::{Catalog, CatalogModel, DiskStatus, ModelCopy, Removal, SoleCopy};
pub(crate) use holding::{Holding, Look, WholeCopy};
pub use jobs::{DownloadState, DownloadStatus};
pub(crate) use rank::Need;

use crate::calls::reply;
use crate::error::is_transient;
use crate::identity::Signature;
use crate::ledger::{Placement, Record, Spec, Troubles, Version, key_of};
use crate::state::{State, clock};
use crate::wire::Channel;
use crate::{Error, Node};
use pyrosome_store::{self as store, ModelName};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Files {
    pub jobs: jobs::Jobs,
    /// By record key: this node's whole copies of the instances' models.
    pub whole: BTreeMap<String, Signature>,
    /// The instances that users have asked this node for, and that cannot be planned until a download ends.
    pub awaited: Vec<Record>,
    turns: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FilesCall {
    /// Gives `Listing`.
    List,
    /// Gives the bytes, if the store has any of the model.
    Remove { model: ModelName, rehearse: bool },
    /// Gives the name in the letter case of the callee's whole copy, if it has one.
    Spelling(ModelName),
    /// Gives `Stock`.
    Stock(ModelName),
    /// Gives `Pulled`.
    Pull(ModelName, pull::Aim),
    /// Gives whether there was a download.
    Cancel(ModelName),
    /// Gives `()` once it is the caller's turn, which lasts until it hangs up.
    Turn,
    /// Gives `()` once the callee has a rank's files.
    Stage(ModelName, Need),
    /// Turns the stream over to the store.
    Supply,
}

/// Shows an instance as `downloading` until it is dropped.
struct Awaited<'n>(&'n Node, u64);

impl<'n> Awaited<'n> {
    fn list(node: &'n Node, spec: &Spec) -> Self {
        let generation = node.update(|state| {
            let awaited = &mut state.files.awaited;
            let generation = clock().max(awaited.last().map_or(0, |last| last.version.generation + 1));
            let (written, author) = (Reverse(generation), node.id().to_owned());
            let version = Version { stamp: 0, generation, deleted: false, claims: 0, written, author };
            let (placement, troubles) = (Placement::default(), Troubles::default());
            awaited.push(Record { version, spec: spec.clone(), placement, troubles });
            generation
        });
        Self(node, generation)
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.files.awaited.retain(|record| record.version.generation != self.1));
    }
}

impl State {
    /// Those of all nodes, one for each model that has no instance.
    pub(crate) fn awaited(&self) -> Vec<&Record> {
        let mut records: Vec<_> = self.members.up().flat_map(|report| &report.awaited).collect();
        records.retain(|record| self.ledger.get(&record.key()).is_none());
        records.sort_by_key(|record| (record.key(), record.version.generation));
        records.dedup_by_key(|record| record.key());
        records
    }
}

/// Runs work that reads the disk or computes for long, so that it does not hold up tokens and heartbeats.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops this task next.
        Err(_) => std::future::pending().await,
    }
}

impl Node {
    pub(crate) fn files_error(&self, cause: impl ToString) -> Error {
        let (node, cause) = (self.0.config.name.clone(), cause.to_string());
        if is_transient(&cause) { Error::DiskUnavailable { node, cause } } else { Error::Files { node, cause } }
    }

    /// The name as the model's instance or files have it, so that it keeps one id however users write it.
    pub(crate) async fn spelling(&self, model: &ModelName) -> ModelName {
        if let Some(loaded) =
            self.peek(|state| state.ledger.get(&key_of(model)).map(|record| record.spec.model.clone()))
        {
            return loaded;
        }
        let nodes = self.peek(|state| state.members.up_ids());
        let answers = self.ask_each::<Option<ModelName>>(nodes, || FilesCall::Spelling(model.clone())).await;
        let names = answers.into_iter().filter_map(|(_, name)| name.ok()?).filter(|name| key_of(name) == key_of(model));
        names.max_by_key(|name| name == model).unwrap_or_else(|| model.clone())
    }

    /// The hub's most downloaded models that match `query`.
    pub async fn search_hub(&self, query: &str, limit: usize) -> Result<Vec<store::Listing>, Error> {
        self.0.store.search(query, limit).await.map_err(|error| self.store_error(error))
    }

    /// A list of variants then says which of them the cluster can hold.
    pub(crate) fn store_error(&self, error: store::Error) -> Error {
        let memory = self.peek(|state| {
            let workers = state.members.staying().filter(|report| report.profile.worker);
            workers.map(|report| state.members.memory_bytes(&report.profile)).fold(0, u64::saturating_add)
        });
        match error {
            store::Error::InUse { model } => Error::FilesInUse(model),
            error => self.files_error(error.with_memory(memory)),
        }
    }

    pub(crate) async fn answer_files(&self, channel: &mut Channel, call: FilesCall) -> io::Result<()> {
        match call {
            FilesCall::List => reply(channel, self.listing()).await,
            FilesCall::Remove { model, rehearse } => reply(channel, self.remove_here(model, rehearse)).await,
            FilesCall::Spelling(model) => {
                let spell = move |node: &Self| Ok(node.0.store.model(&model).ok().flatten().map(|found| found.name));
                reply(channel, self.on_disk(spell)).await
            }
            FilesCall::Stock(model) => reply(channel, self.stock(&model)).await,
            FilesCall::Pull(model, aim) => reply(channel, self.answer_pull(model, aim)).await,
            FilesCall::Cancel(model) => {
                let had_one = self.update(|state| state.files.jobs.cancel(&key_of(&model)));
                reply(channel, async { Ok(had_one) }).await
            }
            FilesCall::Turn => self.give_turn(channel).await,
            FilesCall::Stage(model, need) => {
                reply(channel, async { self.rank_files(&model, &need, false).await.map(drop) }).await
            }
            FilesCall::Supply => self.supply_through(channel).await,
        }
    }
}
