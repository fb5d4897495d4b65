//! The cluster's model files: what each node has.

use super::Files;
use super::identity::key_of;
use super::names::short_names_of;
use crate::error::call;
use pyrosome_checkpoint::Model;
use pyrosome_store::{Binding, Extent, Held, Holdings, Location, ModelName, Store, StoredModel};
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
    /// Those that have come to mean it.
    #[serde(default)]
    pub short_names: Vec<String>,
    /// Of the whole model.
    pub bytes: u64,
    /// What its weights take in memory, for a checkpoint that is whole somewhere. GGUF is held as it is stored.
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

// Gives the callee's part.
call!(struct ListFiles => Catalog);

/// The instance that needs these files, whatever the tag under which it was loaded.
pub(super) fn user_of<'m>(store: &Store, model: &ModelName, loaded: &'m [ModelName]) -> Option<&'m ModelName> {
    let path = |name: &ModelName| Some(store.find(name).ok()??.path);
    let is_user = |other: &&'m ModelName| {
        key_of(other) == key_of(model)
            || other.untagged().eq_ignore_ascii_case(&model.untagged())
                && (store.shares_files(model, other) || path(model).is_some_and(|own| Some(own) == path(other)))
    };
    loaded.iter().find(is_user)
}

impl Catalog {
    /// What one store holds, where no node runs.
    pub fn of_store(node: String, store: &Store) -> Self {
        Self::join(vec![Self::list(node, store, &[], |model| Model::describe(&model.local.path, None).ok())])
            .with_short_names(&store.bindings().unwrap_or_default())
    }

    /// With each copy as a model of its own, for `join`.
    fn list(node: String, store: &Store, in_use: &[ModelName], read: impl Fn(StoredModel) -> Option<Model>) -> Self {
        let checkpoints = store.models().found.into_iter().filter(|model| model.local.path.is_dir());
        let weigh = |model: StoredModel| Some((model.name.to_string(), read(model)?.held_bytes()));
        let in_memory = BTreeMap::from_iter(checkpoints.filter_map(weigh));
        let model = |Held { name, extent, location, bytes, model_bytes }| {
            let loaded = ModelName::as_listed(&name).is_ok_and(|name| user_of(store, &name, in_use).is_some());
            let (held_bytes, copy) =
                (in_memory.get(&name).copied(), ModelCopy { node: node.clone(), extent, location, bytes });
            let (short_names, copies) = (Vec::new(), vec![copy]);
            CatalogModel { name, short_names, bytes: model_bytes, held_bytes, loaded, removable: false, copies }
        };
        let (Holdings { found, unreadable }, space, received) = (store.holdings(), store.space(), store.received());
        let disk = DiskStatus {
            node: node.clone(),
            free_bytes: space.map(|space| space.free_bytes),
            total_bytes: space.map(|space| space.total_bytes),
            from_hub_bytes: received.from_hub,
            from_peers_bytes: received.from_peers,
        };
        let unreadable = unreadable.iter().map(|error| format!("on node {node}, {error}")).collect();
        Self { models: found.into_iter().map(model).collect(), disks: vec![disk], absent: Vec::new(), unreadable }
    }

    fn with_short_names(mut self, bindings: &[Binding]) -> Self {
        let keys = Vec::from_iter(self.models.iter().map(|model| model.name.to_lowercase()));
        for (name, key) in short_names_of(bindings, |key| keys.iter().any(|own| own == key)) {
            let index = keys.iter().position(|own| *own == key);
            index.into_iter().for_each(|index| self.models[index].short_names.push(name.clone()));
        }
        self
    }

    fn join(mut parts: Vec<Self>) -> Self {
        parts.sort_by_key(|part| part.disks.first().map(|disk| disk.node.clone()));
        let (mut all, mut models) = (Self::default(), BTreeMap::new());
        for part in parts {
            all.disks.extend(part.disks);
            all.unreadable.extend(part.unreadable);
            for one in part.models {
                let key = ModelName::as_listed(&one.name).map_or_else(|_| one.name.clone(), |name| key_of(&name));
                let model = models.entry(key).or_insert(CatalogModel { copies: Vec::new(), ..one.clone() });
                (model.bytes, model.held_bytes) = (model.bytes.max(one.bytes), model.held_bytes.max(one.held_bytes));
                model.copies.extend(one.copies);
                model.loaded |= one.loaded;
                model.removable = !model.loaded && model.copies.iter().any(|copy| copy.location == Location::Store);
            }
        }
        Self { models: models.into_values().collect(), ..all }
    }
}

impl Files {
    pub(super) fn serve_catalog(self: &Arc<Self>) {
        self.mesh.serve(self, async |files, ListFiles| {
            let (in_use, headers, node) = (files.in_use(), files.headers.clone(), files.mesh.profile.name.clone());
            let list = files.disk.look(move |disk| {
                Ok(Catalog::list(node, &disk.store, &in_use, |model| Some(headers.read(disk, model).ok()?.model)))
            });
            list.await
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
        Catalog { absent, ..Catalog::join(listings) }.with_short_names(&self.bindings().await)
    }
}
