use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, path};

use crate::entries::StoreEntries;
use crate::found::{Found, Origin};
use crate::hashes::Hashes;
use crate::remote::Remembered;
use crate::{
    Content, Error, LocalModel, ModelName, Progress, RankFiles, Space, Stamp, StoreConfig, disk, folders, hub_cache,
};

/// Given as a model folder, each stands for the `models` in it.
const APP_HOMES: [&str; 3] = [".ollama", ".lmstudio", ".exo"];

/// Methods that are not `async` read the disk on the caller's thread. The others work on a thread of their own, and
/// dropping their future stops them and keeps what has arrived.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub config: StoreConfig,
    pub entries: StoreEntries,
    pub hashes: Hashes,
    pub remembered: Remembered,
    pub from_hub: AtomicU64,
    pub from_peers: AtomicU64,
}

/// The bytes that have come since the store was opened.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub from_hub: u64,
    pub from_peers: u64,
}

/// A model of which this machine has every file.
pub struct Whole {
    pub local: LocalModel,
    /// False for the store's copy of a model in another node's folder, which that folder may have outdated.
    pub is_original: bool,
    pub stamp: Stamp,
    /// `None` if it has yet to be read for that.
    pub content: Option<Content>,
}

impl Store {
    pub fn new(mut config: StoreConfig) -> Result<Self, Error> {
        for folder in &mut config.model_dirs {
            if APP_HOMES.iter().any(|home| folder.ends_with(home)) {
                folder.push("models");
            }
        }
        // The paths of models are handed to other processes.
        let others = config.app_dirs.iter_mut().map(|(_, folder)| folder).chain(&mut config.hub_cache);
        for folder in [&mut config.home].into_iter().chain(&mut config.model_dirs).chain(others) {
            *folder = path::absolute(&folder).map_err(Error::disk(folder))?;
        }
        let entries = StoreEntries::open(config.home.join("models"))?;
        let hashes = Hashes::new(entries.root.join("hashes"));
        let (remembered, from_hub, from_peers) = Default::default();
        Ok(Self(Arc::new(Inner { config, entries, hashes, remembered, from_hub, from_peers })))
    }

    pub fn is_offline(&self) -> bool {
        self.0.config.offline
    }

    pub fn space(&self) -> Option<Space> {
        disk::space(&self.0.entries.root)
    }

    pub fn received(&self) -> Received {
        let Inner { from_hub, from_peers, .. } = &*self.0;
        Received { from_hub: from_hub.load(Ordering::Relaxed), from_peers: from_peers.load(Ordering::Relaxed) }
    }

    /// A whole model on this machine's disks.
    pub fn find(&self, name: &ModelName) -> Result<Option<LocalModel>, Error> {
        Ok(self.locate(name)?.map(|found| found.local))
    }

    /// The files of a whole model. They cannot be removed while they are held.
    pub fn hold(&self, name: &ModelName) -> Result<Option<RankFiles>, Error> {
        let Some(found) = self.locate(name)? else { return Ok(None) };
        let (in_use, stamp) = (found.hold()?, found.stamp()?);
        // A removal may have come between finding and holding.
        let is_left = match &found.origin {
            Origin::Store(entry, manifest) => entry.whole()?.as_ref() == Some(manifest),
            _ => true,
        };
        Ok(is_left.then_some(RankFiles { weights: found.local, stamp, _in_use: in_use }))
    }

    pub(crate) fn locate(&self, name: &ModelName) -> Result<Option<Found>, Error> {
        name.check()?;
        let (Inner { config, entries, .. }, model, tag) = (&*self.0, name.untagged(), name.tag());
        let stored = || match entries.pick(name, |entry| Ok(entry.whole()?.is_some())) {
            Ok(None) | Err(Error::TagNeeded { .. }) => Ok(None),
            Ok(Some(entry)) => Found::in_store(&entry.repository().unwrap_or_else(|| model.clone()), entry, tag),
            Err(error) => Err(error),
        };
        match name {
            ModelName::Hub { .. } => match stored()? {
                Some(download) if download.is_original() => Ok(Some(download)),
                copy => match self.locate_repository(&model, tag)? {
                    // What another program cannot lend may still come from the hub.
                    None => Ok(self.find_in_apps(name).ok().flatten().or(copy)),
                    found => Ok(found),
                },
            },
            ModelName::Named { .. } => match folders::find(&config.model_dirs, &model, tag) {
                // A checkpoint would take Ollama's `8b` for a type to quantize to.
                Ok(Some(found)) if found.local.quantize.is_some() => Ok(self.find_in_apps(name)?.or(Some(found))),
                Ok(None) => self.find_in_apps(name)?.map_or_else(stored, |found| Ok(Some(found))),
                found @ (Ok(_) | Err(Error::Disk { .. })) => found,
                // Another node's folder of that name may have a variant that this one lacks.
                Err(error) => self.find_in_apps(name)?.or(stored()?).ok_or(error).map(Some),
            },
            ModelName::Path { path, .. } => match disk::metadata(path) {
                Ok(Some(_)) => folders::open(&model, path, tag).map(Some),
                // The path may be another machine's, and lead through a home that is closed to this node.
                Err(error) if error.is_forbidden() => stored()?.ok_or(error).map(Some),
                absent => absent.and_then(|_| stored()),
            },
        }
    }

    /// A hub's model where another program has put it. A model folder may be a cache too.
    fn locate_repository(&self, repo: &str, tag: Option<&str>) -> Result<Option<Found>, Error> {
        let StoreConfig { model_dirs, hub_cache, .. } = &self.0.config;
        let in_folders = model_dirs.iter().map(|folder| folders::find_repository(folder, repo, tag));
        let in_caches = model_dirs.iter().chain(hub_cache).map(|cache| hub_cache::find(cache, repo, tag));
        let mut unreadable = None;
        for found in in_folders.chain(in_caches) {
            match found {
                Ok(None) => {}
                // What belongs to another user is no reason not to download.
                Err(error) if error.is_forbidden() => {}
                Err(error) => unreadable = Some(error),
                found => return found,
            }
        }
        unreadable.map_or(Ok(None), Err)
    }

    /// Finds a whole model, and checks the store's own copy again if it has changed on disk: a damaged one is not found.
    /// With `identify`, a model from elsewhere is read too if that is needed to give its content.
    /// It blocks until it is done, or `progress` is cancelled.
    pub fn examine(&self, name: &ModelName, identify: bool, progress: &Progress) -> Result<Option<Whole>, Error> {
        // The Hugging Face cache may stand in for a damaged download.
        for _ in 0..2 {
            let Some(found) = self.locate(name)? else { break };
            let (stamp, is_stored) = (found.stamp()?, matches!(found.origin, Origin::Store(..)));
            let index = if is_stored || identify { self.index(&found, progress)? } else { self.known_index(&found) };
            if index.is_some() || !is_stored {
                // The stamp vouches for the content, so both must be of the same files.
                if index.is_some() && !stamp.is_current()? {
                    return Err(Error::disk(&found.local.path)(io::Error::other("it changed while it was read")));
                }
                let (is_original, content) = (found.is_original(), index.map(|index| index.content()));
                return Ok(Some(Whole { local: found.local, is_original, stamp, content }));
            }
        }
        Ok(None)
    }

    /// Where to get a model that is not on this machine.
    pub(crate) fn repository_of<'n>(&self, name: &'n ModelName) -> Result<&'n str, Error> {
        name.check()?;
        match name {
            ModelName::Path { path, .. } => Err(Error::MissingPath { path: path.clone() }),
            ModelName::Named { name, .. } => Err(Error::NotInFolders { name: name.clone() }),
            ModelName::Hub { .. } if self.is_offline() => Err(Error::Offline { name: name.to_string() }),
            ModelName::Hub { repo, .. } => Ok(repo),
        }
    }
}
