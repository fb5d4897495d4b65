//! Describing a model on the hub from its headers, which are read by range.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyrosome_checkpoint::{Checkpoint, Files, Model};

use crate::hub::Repository;
use crate::progress::Runtime;
use crate::recent::Recent;
use crate::variant::{self, Variant};
use crate::{Error, ModelName, Progress, Store, lock};

/// Each takes a request. A checkpoint in more files is described by its `config.json`.
const MAX_HEADERS: usize = 32;

/// A repository's revision, and the size of each of its files.
type FileList = (String, BTreeMap<String, u64>);

/// A model is described to choose it, and again for each plan. A download always asks anew.
pub(crate) struct Remembered {
    /// By repository.
    lists: Recent<FileList>,
    /// By name and revision, so they never go stale. A header takes megabytes.
    descriptions: Recent<Model>,
}

impl Default for Remembered {
    fn default() -> Self {
        Self { lists: Recent::new(Duration::from_secs(300)), descriptions: Recent::new(Duration::from_secs(3600)) }
    }
}

/// Paths start with the repository's name, so that messages about them say which it is.
struct Remote {
    store: Store,
    repo: String,
    repository: Repository,
    revision: String,
    sizes: BTreeMap<String, u64>,
    runtime: Runtime,
    /// Why a read failed, which `io::Error` would garble.
    failure: Mutex<Option<Error>>,
}

impl Remote {
    fn file(&self, path: &Path) -> io::Result<(&str, u64)> {
        let name = path.strip_prefix(&self.repo).ok().and_then(Path::to_str);
        let (name, size) = name.and_then(|name| self.sizes.get_key_value(name)).ok_or(io::ErrorKind::NotFound)?;
        Ok((name, *size))
    }
}

impl Files for Remote {
    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        let folder = folder.strip_prefix(&self.repo).map_err(io::Error::other)?;
        let inside = self.sizes.keys().filter_map(|file| Path::new(file).strip_prefix(folder).ok()?.to_str());
        Ok(inside.map(str::to_owned).collect())
    }

    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(self.file(path)?.1)
    }

    fn read_at(&self, path: &Path, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let count = |bytes| _ = self.store.0.from_hub.fetch_add(bytes, Ordering::Relaxed);
        let read = self.repository.read_exact(&self.revision, self.file(path)?, offset, bytes, count);
        self.runtime.block_on(read).map_err(|error| {
            *lock(&self.failure) = Some(error);
            io::ErrorKind::Other.into()
        })
    }
}

impl Store {
    /// The description of a hub model. It stores nothing.
    pub async fn describe_remote(&self, name: &ModelName) -> Result<Model, Error> {
        self.describe_kept(name, false).await
    }

    /// The same as `Model::for_libllama` gives it.
    pub async fn describe_remote_for_libllama(&self, name: &ModelName) -> Result<Model, Error> {
        self.describe_kept(name, true).await
    }

    /// As it was up to a few minutes ago.
    pub(crate) async fn file_list(&self, repo: &str) -> Result<FileList, Error> {
        let (key, lists) = (repo.to_lowercase(), &self.0.remembered.lists);
        match lists.get(&key) {
            Some(list) => Ok(list),
            None => Ok(lists.insert(key, Repository::new(&self.0.config, repo)?.sizes().await?)),
        }
    }

    async fn describe_kept(&self, name: &ModelName, for_libllama: bool) -> Result<Model, Error> {
        let list = self.file_list(self.repository_of(name)?).await?;
        let (key, kept) = (format!("{name} {} {for_libllama}", list.0), &self.0.remembered.descriptions);
        if let Some(model) = kept.get(&key) {
            return Ok(model);
        }
        let (store, name) = (self.clone(), name.clone());
        let describe = move |progress: &Progress| {
            store.open_remote(&name, Some(list), progress)?.describe(name.tag(), for_libllama)
        };
        Ok(kept.insert(key, Progress::default().apart(describe).await?))
    }

    pub(crate) fn read_headers(&self, name: &ModelName, progress: &Progress) -> Result<Model, Error> {
        self.open_remote(name, None, progress)?.describe(name.tag(), false)
    }

    fn open_remote(&self, name: &ModelName, list: Option<FileList>, progress: &Progress) -> Result<Remote, Error> {
        let repo = self.repository_of(name)?.to_owned();
        let (repository, runtime) = (Repository::new(&self.0.config, &repo)?, progress.runtime()?);
        let (revision, sizes) = list.map_or_else(|| runtime.block_on(repository.sizes()), Ok)?;
        Ok(Remote { store: self.clone(), repo, repository, revision, sizes, runtime, failure: Mutex::default() })
    }
}

impl Remote {
    fn describe(self, tag: Option<&str>, for_libllama: bool) -> Result<Model, Error> {
        let files: Vec<String> = self.sizes.keys().cloned().collect();
        let variant = variant::select(&self.repo, &files, tag);
        let variant = variant.map_err(|error| error.with_sizes(|file| self.sizes.get(file).copied()))?;
        let remote = Arc::new(self);
        let folder = Path::new(&remote.repo);
        let described = match variant {
            Variant::Gguf(file) => {
                let path = folder.join(file);
                let model = Model::describe_files(&*remote, &path, None);
                if for_libllama { model.and_then(|model| model.for_libllama(&*remote, &path)) } else { model }
            }
            Variant::Checkpoint if (1..=MAX_HEADERS).contains(&variant::count_weight_files(&files)) => {
                let checkpoint = Checkpoint::open_files(remote.clone(), &folder.join(variant::CONFIG), tag);
                checkpoint.map(|checkpoint| checkpoint.model().clone())
            }
            Variant::Checkpoint => Model::describe_files(&*remote, &folder.join(variant::CONFIG), tag),
        };
        described.map_err(|error| lock(&remote.failure).take().unwrap_or(error.into()))
    }
}
