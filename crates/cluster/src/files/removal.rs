//! Deleting a model's files from the cluster, also from nodes that are down.
//!
//! Each node that is up notes what one that is down still has to delete, and asks it when it returns. So any one of
//! them is enough, and asking twice does no harm.

use super::Files;
use super::catalog::user_of;
use super::disk::{DISK_DEADLINE, Disk, LONG_DEADLINE};
use super::identity::key_of;
use crate::error::{Error, call};
use pyrosome_mesh::{Call, Members, clock, section};
use pyrosome_store::ModelName;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

/// The oldest go beyond this.
const MAX_PENDING: usize = 256;
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removal {
    /// With what a short name means.
    #[serde(default)]
    pub model: String,
    /// By the name of each node that had some of the files.
    pub freed_bytes: BTreeMap<String, u64>,
    /// The same for its saved prompts.
    #[serde(default)]
    pub prompt_bytes: BTreeMap<String, u64>,
    /// The nodes that are down, and delete what they have when they return.
    pub absent: Vec<String>,
}

impl Removal {
    pub fn unless_empty(self, model: &ModelName) -> Result<Self, Error> {
        let is_empty = self.freed_bytes.is_empty() && self.prompt_bytes.is_empty() && self.absent.is_empty();
        if is_empty {
            Err(Error::NotDownloaded(model.to_string()))
        } else {
            Ok(Self { model: model.to_string(), ..self })
        }
    }
}

/// It is part of the format of `state.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PendingRemoval {
    model: ModelName,
    node_id: String,
    node_name: String,
    /// When the user asked for it, in microseconds since 1970.
    time: u64,
}

/// A model that a node has yet to delete.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RemovalStatus {
    pub model: String,
    pub node: String,
}

impl RemovalStatus {
    pub(crate) fn all(members: &Members) -> Vec<Self> {
        let pending = members.up().flat_map(|node| &node.section::<PendingRemovals>().0);
        let status = |one: &PendingRemoval| Self { model: one.model.to_string(), node: one.node_name.clone() };
        Vec::from_iter(pending.map(status).collect::<BTreeSet<_>>())
    }
}

// The oldest first.
section!(pub(crate) struct PendingRemovals(Vec<PendingRemoval>));

// Gives the bytes, if the store has any of the model. With `true` it only rehearses.
call!(struct Remove(ModelName, bool) => Option<u64>);

call!(struct NoteRemovals(Vec<PendingRemoval>) => ());

// Gives whether the callee has downloaded the model since this time, as it may have while it was on its own.
call!(struct HasNewer(ModelName, u64) => bool);

impl Files {
    pub(super) fn serve_removals(self: &Arc<Self>) {
        self.mesh.serve(self, async |files, Remove(model, rehearse)| {
            let (key, in_use) = (key_of(&model), files.in_use());
            let remove = move |disk: &Disk| match user_of(&disk.store, &model, &in_use) {
                Some(user) => Err(Error::FilesInUse(user.to_string())),
                None => disk.store.remove(&model, rehearse).map_err(|error| disk.store_error(error)),
            };
            let deadline = if rehearse { DISK_DEADLINE } else { LONG_DEADLINE };
            files.disk.within(deadline, remove).await.inspect(|_| files.jobs.forget_failures(&key))
        });
        self.mesh.serve(self, async |files, NoteRemovals(new)| {
            let subject = |one: &PendingRemoval| (key_of(&one.model), one.node_id.clone());
            files.mesh.edit(|PendingRemovals(pending)| {
                pending.retain(|old| new.iter().all(|new| subject(new) != subject(old)));
                pending.extend(new.iter().cloned());
                pending.drain(..pending.len().saturating_sub(MAX_PENDING));
            });
            Ok(())
        });
        self.mesh.serve(self, async |files, HasNewer(model, time)| {
            let look = files.disk.read(move |store| {
                let Some(found) = store.model(&model).ok().flatten() else { return Ok(false) };
                let mut written = found.stamp.paths().iter().filter_map(|path| path.metadata().ok()?.modified().ok());
                Ok(written.any(|written| written > UNIX_EPOCH + Duration::from_micros(time)))
            });
            look.await
        });
    }

    /// Removes what Pyrosome has downloaded of a model from the named nodes, or from all. If one of them refuses,
    /// none removes anything. Also gives the ids of those that are up.
    pub async fn remove_model(&self, model: &ModelName, nodes: &[String]) -> Result<(Removal, Vec<String>), Error> {
        let (members, mut all) = (self.mesh.members(), BTreeSet::from_iter(self.nodes_named(nodes)?));
        all.extend(members.others().filter(|_| nodes.is_empty()).map(|node| node.profile.id.clone()));
        let (up, down): (Vec<_>, Vec<_>) = all.into_iter().partition(|node| members.is_up(node));
        if up.is_empty() && self.in_use().iter().any(|other| key_of(other) == key_of(model)) {
            return Err(Error::FilesInUse(model.to_string()));
        }
        let mut removal =
            Removal { absent: down.iter().map(|node| members.name(node)).collect(), ..Removal::default() };
        for rehearse in [true, false] {
            for (node, bytes) in self.mesh.ask_each(up.clone(), &Remove(model.clone(), rehearse)).await {
                removal.freed_bytes.extend(bytes?.map(|bytes| (members.name(&node), bytes)));
            }
        }
        if !down.is_empty() {
            let pending = |node_id: String| PendingRemoval {
                model: model.clone(),
                node_name: members.name(&node_id),
                node_id,
                time: clock(),
            };
            self.mesh.ask_all(&NoteRemovals(down.into_iter().map(pending).collect())).await;
        }
        Ok((removal, up))
    }

    /// Has returning nodes delete what they missed, and sends them `also` for the same model. Loading the model again
    /// withdraws that.
    pub async fn keep_finishing_removals<C: Call<Error = Error>>(self: Arc<Self>, also: fn(ModelName) -> C) {
        let is_wanted = |one: &PendingRemoval| self.in_use().iter().any(|model| key_of(model) == key_of(&one.model));
        let due = || {
            let members = self.mesh.members();
            let pending = members.own.section::<PendingRemovals>().0.iter();
            let due = Vec::from_iter(pending.filter(|one| members.is_up(&one.node_id) || is_wanted(one)).cloned());
            (!due.is_empty()).then_some(due)
        };
        loop {
            let mut failure = None;
            for one in self.mesh.wait_for(due).await {
                let finished = if is_wanted(&one) { Ok(()) } else { self.finish_removal(&one, also).await };
                match finished {
                    Ok(()) => self.mesh.edit(|PendingRemovals(pending)| pending.retain(|other| *other != one)),
                    // It has yet to hear of the unloading, another node is asking the same, or it has left again.
                    Err(Error::FilesInUse(_) | Error::Unreachable(_) | Error::Stopping(_)) => {}
                    Err(error) => failure = Some(format!("{} cannot be deleted: {error}", one.model)),
                }
            }
            self.mesh.set_problem("its pending removals", failure);
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn finish_removal<C: Call<Error = Error>>(
        &self,
        PendingRemoval { model, node_id, node_name, time }: &PendingRemoval,
        also: fn(ModelName) -> C,
    ) -> Result<(), Error> {
        if self.mesh.ask(node_id, &HasNewer(model.clone(), *time)).await? {
            tracing::info!("node {node_name} keeps {model}, which it has downloaded since that was deleted");
            return Ok(());
        }
        if self.mesh.ask(node_id, &Remove(model.clone(), false)).await?.is_some() {
            tracing::info!("node {node_name} is back, and has deleted {model}");
        }
        self.mesh.ask(node_id, &also(model.clone())).await.map(drop)
    }
}
