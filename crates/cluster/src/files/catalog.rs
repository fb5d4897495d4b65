//! The cluster's model files: listing and removing them.

use super::Files;
use super::identity::key_of;
use crate::error::{Error, call};
use pyrosome_checkpoint::Model;
use pyrosome_mesh::blocking;
use pyrosome_store::{Extent, Held, Holdings, Location, ModelName, Store, StoredModel};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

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

call!(struct ListFiles => Listing);

/// Gives the bytes, if the store has any of the model.
#[derive(Serialize, Deserialize)]
struct Remove {
    model: ModelName,
    rehearse: bool,
}
call!(Remove => Option<u64>);

/// One node's part of the catalog.
#[derive(Serialize, Deserialize)]
struct Listing {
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

impl Files {
    pub(super) fn serve_catalog(self: &Arc<Self>) {
        self.mesh.serve(self, async |files, ListFiles| {
            let (in_use, headers, node) = (files.in_use(), files.headers.clone(), files.mesh.profile.name.clone());
            let list = files.disk.look(move |disk| {
                Ok(Listing::take(node, &disk.store, &in_use, |model| Some(headers.read(disk, model).ok()?.model)))
            });
            list.await
        });
        self.mesh.serve(self, async |files, Remove { model, rehearse }| {
            let (disk, key, in_use) = (files.disk.clone(), key_of(&model), files.in_use());
            let remove = move || match user_of(&disk.store, &model, &in_use) {
                Some(user) => Err(Error::FilesInUse(user.to_string())),
                None => disk.store.remove(&model, rehearse).map_err(|error| disk.store_error(error)),
            };
            blocking(remove).await.inspect(|_| files.jobs.forget_failures(&key))
        });
    }

    fn nodes_down(&self) -> Vec<String> {
        let members = self.mesh.members();
        members.others().filter(|node| !members.is_up(&node.profile.id)).map(|node| node.profile.name.clone()).collect()
    }

    /// The model files on every node that is up.
    pub async fn catalog(&self) -> Catalog {
        let (mut listings, mut absent) = (Vec::new(), self.nodes_down());
        for (node, listing) in self.mesh.ask_all(&ListFiles).await {
            match listing {
                Ok(listing) => listings.push(listing),
                Err(_) => absent.push(self.mesh.members().name(&node)),
            }
        }
        Catalog::join(listings, absent)
    }

    /// Removes what Pyrosome has downloaded of a model from the named nodes, or from all. If one of them refuses,
    /// none removes anything.
    pub async fn remove_model(&self, model: &ModelName, nodes: &[String]) -> Result<Removal, Error> {
        let absent = if nodes.is_empty() { self.nodes_down() } else { Vec::new() };
        let (nodes, mut removal) = (self.nodes_named(nodes)?, Removal { absent, ..Removal::default() });
        for rehearse in [true, false] {
            for (node, bytes) in self.mesh.ask_each(nodes.clone(), &Remove { model: model.clone(), rehearse }).await {
                removal.freed_bytes.extend(bytes?.map(|bytes| (self.mesh.members().name(&node), bytes)));
            }
        }
        if removal.freed_bytes.is_empty() { Err(Error::NotDownloaded(model.to_string())) } else { Ok(removal) }
    }
}
