//! Model files: what this node has, and how nodes get them from the hub and from each other.

mod catalog;
mod disk;
mod headers;
mod holding;
mod identity;
mod jobs;
mod names;
mod pull;
mod rank;
mod removal;
mod tokenizers;
mod watch;

pub use catalog::{Catalog, CatalogModel, DiskStatus, ModelCopy};
pub(crate) use headers::{Header, ListHeaders, ReadHeader};
pub(crate) use holding::{Depth, Holding, WholeCopy};
pub(crate) use identity::{Copies, Identity, key_of};
pub(crate) use jobs::Downloads;
pub use jobs::{DownloadState, DownloadStatus};
pub(crate) use names::{Meanings, Recalled, short_names_of};
pub(crate) use rank::RankSource;
pub(crate) use removal::{PendingRemoval, PendingRemovals};
pub use removal::{Removal, RemovalStatus};
pub(crate) use tokenizers::{Encode, ReadVocabulary, SharedTokenizer};

use crate::error::Error;
use crate::processes::Processes;
use disk::Disk;
use headers::Headers;
use jobs::Jobs;
use pyrosome_checkpoint::Model;
use pyrosome_mesh::{Call, Mesh};
use pyrosome_planner::EngineChoice;
use pyrosome_store::{Listing, ModelName, Store};
use std::sync::Arc;
use tokenizers::Tokenizers;

/// With the id of the node that gave it.
pub(crate) type Answer<T> = Result<(String, T), Error>;

pub(crate) struct Files {
    mesh: Arc<Mesh>,
    pub disk: Arc<Disk>,
    jobs: Arc<Jobs>,
    headers: Arc<Headers>,
    tokenizers: Arc<Tokenizers>,
    meanings: std::sync::Mutex<Meanings>,
    /// The models that the cluster uses. Their copies are watched, and cannot be removed.
    in_use: tokio::sync::watch::Sender<Vec<ModelName>>,
    /// Held for the node that decides whether to download.
    turn: tokio::sync::Mutex<()>,
}

impl Files {
    /// It does nothing until `start`.
    pub fn new(mesh: Arc<Mesh>, store: Store, processes: Arc<dyn Processes>) -> Arc<Self> {
        let (disk, jobs) = (Disk::new(store, mesh.clone()), Jobs::new(mesh.clone()));
        let (tokenizers, (headers, meanings, in_use, turn)) =
            (Tokenizers::start(disk.clone(), processes), Default::default());
        Arc::new(Self { mesh, disk, jobs, headers, tokenizers, meanings, in_use, turn })
    }

    pub fn set_in_use(&self, models: Vec<ModelName>) {
        self.in_use.send_replace(models);
    }

    fn in_use(&self) -> Vec<ModelName> {
        self.in_use.borrow().clone()
    }

    /// The ids of the nodes with these names or ids, or of all that are up if none is named.
    pub fn nodes_named(&self, names: &[String]) -> Result<Vec<String>, Error> {
        let members = self.mesh.members();
        let named = names.iter().map(|name| members.named(name)).collect::<Result<std::collections::BTreeSet<_>, _>>();
        Ok(if names.is_empty() { members.up_ids() } else { Vec::from_iter(named.map_err(Error::UnknownNode)?) })
    }

    /// The first node that has the model answers, this one if it can.
    pub async fn ask_holder<C: Call<Error = Error>>(&self, model: &ModelName, call: &C) -> Answer<C::Reply> {
        let mut nodes = self.mesh.members().up_ids();
        nodes.sort_by_key(|node| node != self.mesh.id());
        let mut failure = Error::UnknownModel(model.to_string());
        for node in nodes {
            match self.mesh.ask(&node, call).await {
                Ok(answer) => return Ok((node, answer)),
                Err(damage @ (Error::Files { .. } | Error::DiskUnavailable { .. })) => failure = damage,
                // That node may well have the model.
                Err(silence @ Error::Unreachable { .. }) if matches!(failure, Error::UnknownModel(_)) => {
                    failure = silence
                }
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// From its headers on the hub, as this engine would run it, with the bytes of its weights.
    pub async fn describe_on_hub(&self, model: &ModelName, engine: EngineChoice) -> Result<(Model, u64), Error> {
        let store = &self.disk.store;
        let describe = async {
            let description = match engine {
                EngineChoice::Libllama => store.describe_remote_for_libllama(model).await?,
                _ => store.describe_remote(model).await?,
            };
            let (all, meant) = store.hub_variants(model).await?;
            let untagged = all.iter().min_by_key(|variant| variant.is_gguf);
            Ok((description, meant.as_ref().or(untagged).map_or(0, |variant| variant.bytes)))
        };
        describe.await.map_err(|error| self.disk.store_error(error))
    }

    /// The hub's most downloaded models that match `query`.
    pub async fn search_hub(&self, query: &str, limit: usize) -> Result<Vec<Listing>, Error> {
        self.disk.store.search(query, limit).await.map_err(|error| self.disk.store_error(error))
    }
}
