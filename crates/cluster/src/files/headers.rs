//! The models on this node, described from their headers.

use super::disk::Disk;
use crate::error::{Error, call};
use crate::in_flight::PerKey;
use pyrosome_checkpoint::{Checkpoint, Model, Problem};
use pyrosome_mesh::lock;
use pyrosome_store::{Holdings, LocalModel, ModelName, StoredModel};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

const CACHED_HEADERS: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub name: String,
    pub model: Model,
    pub bytes: u64,
    pub modified: u64,
    pub is_gguf: bool,
}

call!(pub(crate) struct ReadHeader(pub ModelName) => Header);

call!(pub(crate) struct ListHeaders => Vec<Header>);

type Cached = (String, Result<Header, Error>);

/// Clients ask for the list often, and a header can take a tenth of a second to read.
#[derive(Default)]
pub(super) struct Headers {
    /// By name, with the stamp of the files.
    cache: Mutex<BTreeMap<String, Cached>>,
    /// Requests for one header share the work, and those for others do not wait.
    turns: PerKey<Mutex<()>>,
}

impl Headers {
    /// Blocks while it reads.
    pub fn read(&self, disk: &Disk, StoredModel { name, local, stamp }: StoredModel) -> Result<Header, Error> {
        let (name, LocalModel { path, quantize }) = (name.to_string(), local);
        let turn = self.turns.get(&name);
        let _turn = lock(&turn);
        if let Some((_, header)) = lock(&self.cache).get(&name).filter(|(known, _)| known == stamp.value()) {
            return header.clone();
        }
        let files = stamp.paths().iter().filter_map(|path| path.metadata().ok());
        let (bytes, modified) =
            files.fold((0, 0), |all, file| (all.0 + file.len(), all.1.max(file.mtime().max(0) as u64)));
        let header = match Checkpoint::open(&path, quantize.as_deref()).map(|checkpoint| checkpoint.model().clone()) {
            Ok(model) => Ok(Header { name: name.clone(), model, bytes, modified, is_gguf: !path.is_dir() }),
            // That says nothing of what is in the files, so it is not kept.
            Err(error) if matches!(error.problem, Problem::Unreadable(_)) => return Err(disk.error(error)),
            Err(error) => Err(disk.error(error)),
        };
        let mut cache = lock(&self.cache);
        if cache.len() >= CACHED_HEADERS {
            cache.clear();
        }
        cache.insert(name, (stamp.value().to_owned(), header.clone()));
        header
    }

    pub async fn find(self: Arc<Self>, disk: &Arc<Disk>, name: ModelName) -> Result<Header, Error> {
        let found = disk.find(name).await?;
        disk.look(move |disk| self.read(disk, found)).await
    }

    /// Of the files here that can be used, and of this node's copies of the models `in_use`. While a disk cannot be
    /// read, those that were seen before stay listed.
    pub async fn list(self: &Arc<Self>, disk: &Arc<Disk>, in_use: Vec<ModelName>) -> Vec<Header> {
        let list = move |disk: &Disk| {
            let Holdings { found, unreadable } = disk.store.models();
            let in_use = in_use.iter().filter_map(|name| disk.store.model(name).ok()?);
            let is_complete = !unreadable.iter().any(|error| disk.error(error).is_transient());
            Ok((Vec::from_iter(in_use.chain(found)), is_complete))
        };
        let ((models, mut is_complete), mut list) = (disk.look(list).await.unwrap_or_default(), Vec::new());
        for model in models {
            let headers = self.clone();
            let header = disk.look(move |disk| headers.read(disk, model)).await;
            if matches!(header, Err(Error::DiskUnavailable { .. })) {
                is_complete = false;
                break;
            }
            list.extend(header);
        }
        // Of two with one name, the later counts.
        let cache = lock(&self.cache);
        cache.values().filter(|_| !is_complete).filter_map(|(_, header)| header.clone().ok()).chain(list).collect()
    }
}
