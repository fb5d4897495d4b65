//! The cluster's model files: listing them, removing them, and noticing which exist only once.

use super::{FilesCall, blocking};
use crate::ledger::key_of;
use crate::state::State;
use crate::{Error, InstanceState, Node};
use pyrosome_checkpoint::Model;
use pyrosome_store::{Extent, Held, Holdings, Location, ModelName, Store, StoredModel};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Catalog {
    pub models: Vec<CatalogModel>,
    /// One for each node that answered.
    pub disks: Vec<DiskStatus>,
    /// The names of the nodes that are down or did not answer, and whose files are therefore not listed.
    pub absent: Vec<String>,
    /// Why some folder of a node that answered is not listed.
    #[serde(default)]
    pub unreadable: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CatalogModel {
    pub name: String,
    /// Of the whole model.
    pub bytes: u64,
    /// What its weights take in memory, for a checkpoint that is whole somewhere. GGUF is held as it is stored.
    #[serde(default)]
    pub held_bytes: Option<u64>,
    /// It has an instance.
    pub loaded: bool,
    /// Pyrosome has downloaded some of its copies, and it is not loaded.
    pub removable: bool,
    pub copies: Vec<ModelCopy>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelCopy {
    pub node: String,
    pub extent: Extent,
    pub location: Location,
    pub bytes: u64,
}

/// The disk of a node's store.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DiskStatus {
    pub node: String,
    pub free_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Received since the node started.
    pub from_hub_bytes: u64,
    pub from_peers_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removal {
    /// By the name of each node that had some of the files.
    pub freed_bytes: BTreeMap<String, u64>,
    /// The nodes that are down, and keep whatever they have.
    pub absent: Vec<String>,
}

/// A loaded model that the loss of a node would take from the cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SoleCopy {
    pub model: String,
    /// `None` if only shards are left.
    pub node: Option<String>,
}

impl fmt::Display for SoleCopy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, node } = self;
        let is_plain = model.chars().all(|character| character.is_alphanumeric() || "-_.+/:".contains(character));
        let word = if is_plain { model.clone() } else { format!("'{}'", model.replace('\'', r"'\''")) };
        match node {
            Some(node) => write!(
                formatter,
                "losing node {node} would lose the only copy of {model}; make another with `pyrosome pull {word} --on NODE`"
            ),
            None => {
                write!(formatter, "no node that is up has all of {model}, so it can run only on the shards that it has")
            }
        }
    }
}

/// One node's part of the catalog.
#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    /// Each with whether an instance uses it.
    held: Vec<(Held, bool)>,
    /// What the checkpoints among them take in memory, by name.
    in_memory: BTreeMap<String, u64>,
    disk: DiskStatus,
    unreadable: Vec<String>,
}

/// The instance that needs these files, whatever the tag under which it was loaded.
fn user_of<'m>(store: &Store, model: &ModelName, loaded: &'m [ModelName]) -> Option<&'m ModelName> {
    let path = |name: &ModelName| Some(store.find(name).ok()??.path);
    let is_user = |other: &&'m ModelName| {
        key_of(other) == key_of(model)
            || other.untagged().eq_ignore_ascii_case(&model.untagged())
                && (store.shares_files(model, other) || path(model).is_some_and(|own| Some(own) == path(other)))
    };
    loaded.iter().find(is_user)
}

impl Listing {
    fn take(
        node: String,
        store: &Store,
        loaded: &[ModelName],
        describe: impl Fn(StoredModel) -> Option<Model>,
    ) -> Self {
        let is_used =
            |held: &Held| ModelName::as_listed(&held.name).is_ok_and(|name| user_of(store, &name, loaded).is_some());
        let Holdings { found, unreadable } = store.holdings();
        let unreadable = unreadable.iter().map(|error| format!("on node {node}, {error}")).collect();
        let held = found.into_iter().map(|held| (is_used(&held), held)).map(|(used, held)| (held, used));
        let (space, received) = (store.space(), store.received());
        let disk = DiskStatus {
            node,
            free_bytes: space.map(|space| space.free_bytes),
            total_bytes: space.map(|space| space.total_bytes),
            from_hub_bytes: received.from_hub,
            from_peers_bytes: received.from_peers,
        };
        let checkpoints = store.models().found.into_iter().filter(|model| model.local.path.is_dir());
        let weigh = |model: StoredModel| Some((model.name.to_string(), describe(model)?.held_bytes()));
        Self { in_memory: checkpoints.filter_map(weigh).collect(), held: held.collect(), disk, unreadable }
    }
}

impl Catalog {
    /// What one store holds, where no node runs.
    pub fn of_store(node: String, store: &Store) -> Self {
        let describe = |model: StoredModel| Model::describe(&model.local.path, None).ok();
        Self::join(vec![Listing::take(node, store, &[], describe)], Vec::new())
    }

    fn join(mut listings: Vec<Listing>, absent: Vec<String>) -> Self {
        listings.sort_by(|one, other| one.disk.node.cmp(&other.disk.node));
        let mut models: BTreeMap<String, CatalogModel> = BTreeMap::new();
        for Listing { held, in_memory, disk, .. } in &listings {
            for (Held { name, extent, location, bytes, model_bytes }, is_used) in held.iter().cloned() {
                let key = ModelName::as_listed(&name).map_or_else(|_| name.clone(), |name| key_of(&name));
                let held_bytes = in_memory.get(&name).copied();
                let new =
                    CatalogModel { name, bytes: 0, held_bytes, loaded: false, removable: false, copies: Vec::new() };
                let model = models.entry(key).or_insert(new);
                model.held_bytes = model.held_bytes.max(held_bytes);
                model.copies.push(ModelCopy { node: disk.node.clone(), extent, location, bytes });
                (model.bytes, model.loaded) = (model.bytes.max(model_bytes), model.loaded || is_used);
                model.removable = !model.loaded && model.copies.iter().any(|copy| copy.location == Location::Store);
            }
        }
        Self {
            models: models.into_values().collect(),
            unreadable: listings.iter().flat_map(|listing| listing.unreadable.clone()).collect(),
            disks: listings.into_iter().map(|listing| listing.disk).collect(),
            absent,
        }
    }
}

impl State {
    pub(crate) fn loaded_models(&self) -> Vec<ModelName> {
        self.ledger.live().map(|(_, record)| record.spec.model.clone()).collect()
    }

    fn nodes_down(&self) -> Vec<String> {
        let down = self.members.others().filter(|report| !self.members.is_up(&report.profile.id));
        down.map(|report| report.profile.name.clone()).collect()
    }

    /// On a single machine there is nothing to say.
    pub(crate) fn sole_copies(&self) -> Vec<SoleCopy> {
        let in_company = self.ledger.live().filter(|_| self.members.others().next().is_some());
        let ready = in_company
            .filter(|(_, record)| self.duty_of(record).is_some_and(|(_, duty)| duty.state == InstanceState::Ready));
        let sole = ready.filter_map(|(key, record)| {
            let mut holders = self.members.up().filter(|report| report.whole.contains_key(key));
            let node = holders.next().map(|report| report.profile.name.clone());
            holders.next().is_none().then(|| SoleCopy { model: record.spec.model.to_string(), node })
        });
        sole.collect()
    }
}

impl Node {
    /// The model files on every node that is up.
    pub async fn catalog(&self) -> Catalog {
        let (mut listings, mut absent) = (Vec::new(), self.peek(|state| state.nodes_down()));
        for (node, listing) in self.ask_each(self.nodes_named(&[]).unwrap_or_default(), || FilesCall::List).await {
            match listing {
                Ok(listing) => listings.push(listing),
                Err(_) => absent.push(self.peek(|state| state.members.name(&node))),
            }
        }
        Catalog::join(listings, absent)
    }

    pub(super) async fn listing(&self) -> Result<Listing, Error> {
        let loaded = self.peek(|state| state.loaded_models());
        self.on_disk(move |node| {
            let describe = |model| Some(node.card_of(model).ok()?.model);
            Ok(Listing::take(node.0.profile.name.clone(), &node.0.store, &loaded, describe))
        })
        .await
    }

    /// Removes what Pyrosome has downloaded of a model from the named nodes, or from all. If one of them refuses,
    /// none removes anything.
    pub async fn remove_model(&self, model: &ModelName, nodes: &[String]) -> Result<Removal, Error> {
        self.refresh(None).await;
        let absent = self.peek(|state| state.nodes_down()).into_iter().filter(|_| nodes.is_empty()).collect();
        let (nodes, mut removal) = (self.nodes_named(nodes)?, Removal { absent, ..Removal::default() });
        for rehearse in [true, false] {
            for (node, bytes) in
                self.ask_each(nodes.clone(), || FilesCall::Remove { model: model.clone(), rehearse }).await
            {
                let bytes: Option<u64> = bytes?;
                removal.freed_bytes.extend(bytes.map(|bytes| (self.peek(|state| state.members.name(&node)), bytes)));
            }
        }
        if removal.freed_bytes.is_empty() { Err(Error::NotDownloaded(model.to_string())) } else { Ok(removal) }
    }

    pub(super) async fn remove_here(&self, model: ModelName, rehearse: bool) -> Result<Option<u64>, Error> {
        let (node, key, loaded) = (self.clone(), key_of(&model), self.peek(|state| state.loaded_models()));
        let remove = move || match user_of(&node.0.store, &model, &loaded) {
            Some(user) => Err(Error::FilesInUse(user.to_string())),
            None => node.0.store.remove(&model, rehearse).map_err(|error| node.store_error(error)),
        };
        let freed = blocking(remove).await?;
        self.update(|state| state.files.jobs.forget_failures(&key));
        Ok(freed)
    }
}
