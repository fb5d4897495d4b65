use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::downloads::Downloads;
use crate::hub::Repository;
use crate::variant::{self, Variant};
use crate::{Error, ModelName, StoreConfig, folders, hub_cache};

#[derive(Clone, Debug)]
pub struct LocalModel {
    /// A GGUF file or a checkpoint folder.
    pub path: PathBuf,
    /// The type that a checkpoint is to be quantized to while it loads.
    pub quantize: Option<String>,
}

impl LocalModel {
    pub(crate) fn new(folder: &Path, variant: &Variant, tag: Option<&str>) -> Self {
        match variant {
            Variant::Gguf(file) => Self { path: folder.join(file), quantize: None },
            Variant::Checkpoint => Self { path: folder.to_owned(), quantize: tag.map(str::to_ascii_uppercase) },
        }
    }
}

/// Bytes of a download, over all its files.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

#[derive(Clone)]
pub struct Store {
    config: Arc<StoreConfig>,
    downloads: Arc<Downloads>,
}

impl Store {
    pub fn new(mut config: StoreConfig) -> Result<Self, Error> {
        // The paths of models are handed to other processes.
        for folder in [&mut config.home].into_iter().chain(&mut config.model_dirs).chain(&mut config.hub_cache) {
            *folder = path::absolute(&folder).map_err(Error::disk(folder))?;
        }
        let downloads = Downloads::open(config.home.join("models"))?;
        Ok(Self { config: Arc::new(config), downloads: Arc::new(downloads) })
    }

    /// Looks on this machine's disks only.
    pub fn find(&self, name: &ModelName) -> Result<Option<LocalModel>, Error> {
        name.check()?;
        let tag = name.tag();
        match name {
            ModelName::Hub { repo, .. } => {
                let cached = || hub_cache::find(self.config.hub_cache.as_ref()?, repo, tag);
                Ok(self.downloads.find(repo, tag).or_else(cached))
            }
            ModelName::Named { name, .. } => folders::find(&self.config.model_dirs, name, tag),
            ModelName::Path { path, .. } => path.exists().then(|| folders::open(path, tag)).transpose(),
        }
    }

    /// The sorted names that `find` resolves.
    pub fn list(&self) -> Vec<String> {
        let mut names = self.downloads.list();
        names.extend(self.config.hub_cache.iter().flat_map(|cache| hub_cache::list(cache)));
        names.extend(self.config.model_dirs.iter().flat_map(|folder| folders::list(folder)));
        names.sort();
        names.dedup();
        names.retain(|name| matches!(ModelName::parse(name).and_then(|name| self.find(&name)), Ok(Some(_))));
        names
    }

    /// Finds the model, or else downloads it. Dropping the future stops the download and keeps what has arrived.
    pub async fn fetch(
        &self,
        name: &ModelName,
        progress: impl Fn(Progress) + Send + Sync,
    ) -> Result<LocalModel, Error> {
        if let Some(model) = self.find(name)? {
            return Ok(model);
        }
        self.download(self.repository_of(name)?, name.tag(), progress).await
    }

    /// The `config.json` of a hub model, and nothing else of it.
    pub async fn fetch_config(&self, name: &ModelName) -> Result<serde_json::Value, Error> {
        name.check()?;
        Repository::new(&self.config, self.repository_of(name)?)?.config().await
    }

    /// Where to get a model that is not on this machine.
    fn repository_of<'n>(&self, name: &'n ModelName) -> Result<&'n str, Error> {
        match name {
            ModelName::Path { path, .. } => Err(Error::MissingPath { path: path.clone() }),
            ModelName::Named { name, .. } => Err(Error::NotInFolders { name: name.clone() }),
            ModelName::Hub { .. } if self.config.offline => Err(Error::Offline { name: name.to_string() }),
            ModelName::Hub { repo, .. } => Ok(repo),
        }
    }

    async fn download(
        &self,
        repo: &str,
        tag: Option<&str>,
        progress: impl Fn(Progress) + Send + Sync,
    ) -> Result<LocalModel, Error> {
        let repository = Repository::new(&self.config, repo)?;
        let revision = repository.revision().await?;
        let entries = repository.files(&revision).await?;
        let paths: Vec<String> = entries.iter().map(|entry| entry.path.clone()).collect();
        let variant = variant::select(repo, &paths, tag)?;
        let needed = needed_files(repo, &paths, &variant)?;
        let files = entries.iter().filter(|entry| needed.contains(&entry.path.as_str()));
        let mut files = files.map(|entry| repository.check(entry)).collect::<Result<Vec<_>, _>>()?;
        // A refusal then shows before the long wait.
        files.sort_by_key(|file| file.size);
        let snapshot = self.downloads.start(repo, revision, &variant, files)?.run(&repository, &progress).await?;
        Ok(LocalModel::new(&snapshot, &variant, tag))
    }
}

fn needed_files<'a>(repo: &str, files: &'a [String], variant: &'a Variant) -> Result<Vec<&'a str>, Error> {
    let refuse = |reason| Err(Error::NotAModel { model: repo.to_owned(), reason });
    match variant {
        Variant::Gguf(file) => Ok(vec![file]),
        Variant::Checkpoint if variant::weight_files(files).is_empty() => refuse("it has no safetensors weights"),
        Variant::Checkpoint if !files.iter().any(|file| file == variant::TOKENIZER) => {
            refuse("it has no tokenizer.json")
        }
        Variant::Checkpoint => Ok(variant::checkpoint_files(files)),
    }
}
