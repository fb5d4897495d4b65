//! Listing what this machine holds, and removing what the store itself has put there.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::entries::{Lock, StoreEntry};
use crate::found::{Found, Origin};
use crate::{Error, LocalModel, ModelName, Stamp, Store, StoreConfig, apps, disk, folders, hub_cache};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    Whole,
    /// The slices of one rank or several.
    Shard,
    /// An unfinished download.
    Partial,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    /// The only one from which Pyrosome removes files.
    Store,
    HubCache,
    Folder,
    Ollama,
    LmStudio,
    LlamaCpp,
    Exo,
}

/// Something of a model on this machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub name: String,
    pub extent: Extent,
    pub location: Location,
    pub bytes: u64,
    /// Of the whole model.
    pub model_bytes: u64,
}

/// What could be read of this machine's disks, and why the rest could not.
pub struct Holdings<T> {
    /// Sorted by name.
    pub found: Vec<T>,
    pub unreadable: Vec<Error>,
}

/// A whole model.
pub struct StoredModel {
    /// In the letter case of its files.
    pub name: ModelName,
    pub local: LocalModel,
    pub stamp: Stamp,
}

impl StoredModel {
    fn new(name: ModelName, found: Found) -> Result<Self, Error> {
        Ok(Self { name, stamp: found.stamp()?, local: found.local })
    }
}

impl Store {
    /// The sorted names that `find` resolves.
    pub fn list(&self) -> Vec<String> {
        self.whole_models().found.into_iter().map(|found| found.listed).collect()
    }

    /// The same with their files.
    pub fn models(&self) -> Holdings<StoredModel> {
        let Holdings { found, unreadable } = self.whole_models();
        let mut models = Holdings { found: Vec::new(), unreadable };
        for found in found {
            match ModelName::as_spelled(&found.listed).and_then(|name| StoredModel::new(name, found)) {
                Ok(model) => models.found.push(model),
                Err(error) => models.unreadable.push(error),
            }
        }
        models
    }

    /// The one that `find` gives.
    pub fn model(&self, name: &ModelName) -> Result<Option<StoredModel>, Error> {
        let Some(found) = self.locate(name)? else { return Ok(None) };
        let name = match (name.clone(), ModelName::as_spelled(&found.listed)) {
            (name, Ok(listed)) if listed.to_string().eq_ignore_ascii_case(&name.to_string()) => listed,
            (ModelName::Hub { tag, .. }, Ok(ModelName::Hub { repo, .. })) => ModelName::Hub { repo, tag },
            (ModelName::Named { tag, .. }, Ok(ModelName::Named { name, .. })) => ModelName::Named { name, tag },
            (name, _) => name,
        };
        StoredModel::new(name, found).map(Some)
    }

    /// One for each name, in one pass over the folders. Of several with one name it is the one that `locate` takes.
    fn whole_models(&self) -> Holdings<Found> {
        let StoreConfig { model_dirs, hub_cache, app_dirs, .. } = &self.0.config;
        let is_root = |path: &PathBuf| {
            model_dirs.contains(path)
                || app_dirs.iter().any(|(_, root)| [root.clone(), root.join("manifests")].contains(path))
        };
        let whole = |(listed, entry): (String, StoreEntry)| {
            Found::in_store("", entry, None).transpose().map(|found| found.map(|found| Found { listed, ..found }))
        };
        let mut all = match self.0.entries.all() {
            Ok(entries) => entries.into_iter().filter_map(whole).collect(),
            Err(error) => vec![Err(error)],
        };
        all.extend(model_dirs.iter().flat_map(|folder| folders::list(folder)));
        all.extend(model_dirs.iter().chain(hub_cache).flat_map(|cache| hub_cache::list(cache)));
        all.extend(self.list_in_apps());
        let (mut found, mut unreadable) = (Vec::<Found>::new(), Vec::<Error>::new());
        for one in all {
            match one {
                Ok(one) => found.push(one),
                // Such as the `lost+found` of a disk that is a model folder.
                Err(ref error @ Error::Disk { ref path, .. }) if error.is_forbidden() && !is_root(path) => {}
                // A folder is read once for each layout.
                Err(error) if unreadable.iter().any(|known| known.to_string() == error.to_string()) => {}
                Err(error) => unreadable.push(error),
            }
        }
        // A program's own name for a model beats that of its file.
        let is_named_by_app = |found: &&Found| matches!(found.origin, Origin::App(_)) && found.listed.contains('/');
        let named: HashSet<_> = found.iter().filter(is_named_by_app).flat_map(apps::paths_of).collect();
        found.retain(|found| found.listed.contains('/') || !named.contains(&found.local.path) || is_ollamas(found));
        found.sort_by_key(|found| !found.is_original());
        let mut seen = HashSet::new();
        found.retain(|found| match ModelName::parse(&found.listed) {
            Ok(ModelName::Hub { .. }) => seen.insert(found.listed.to_lowercase()),
            name => name.is_ok() && seen.insert(found.listed.clone()),
        });
        found.sort_by(|one, other| one.listed.cmp(&other.listed));
        Holdings { found, unreadable }
    }

    /// Whole models, shards and unfinished downloads.
    pub fn holdings(&self) -> Holdings<Held> {
        let Holdings { found, mut unreadable } = self.whole_models();
        let elsewhere = |found: Found| {
            let location = match found.origin {
                Origin::Folder => Location::Folder,
                Origin::App(app) => app,
                Origin::HubCache(_) => Location::HubCache,
                Origin::Store(..) => return None,
            };
            let bytes = found.bytes();
            Some(Held { name: found.listed, extent: Extent::Whole, location, bytes, model_bytes: bytes })
        };
        let mut found: Vec<Held> = found.into_iter().filter_map(elsewhere).collect();
        // If they cannot be listed, that is among the errors already.
        for (name, entry) in self.0.entries.all().unwrap_or_default() {
            match held_in(&name, &entry) {
                Ok(held) => found.extend(held),
                Err(error) => unreadable.push(error),
            }
        }
        found.sort_by(|one, other| one.name.cmp(&other.name));
        Holdings { found, unreadable }
    }

    /// The bytes of an unfinished download, as far as they can be told.
    pub fn bytes_begun(&self, name: &ModelName) -> u64 {
        let entry = self.stored(name).ok().flatten();
        let held = entry.iter().flat_map(|entry| held_in("", entry).unwrap_or_default());
        held.filter(|held| held.extent == Extent::Partial).map(|held| held.bytes).sum()
    }

    fn stored(&self, name: &ModelName) -> Result<Option<StoreEntry>, Error> {
        name.check()?;
        self.0.entries.pick(name, |_| Ok(true))
    }

    /// Whether removing `name` would take files that `other` means too, as with two tags of one checkpoint.
    pub fn shares_files(&self, name: &ModelName, other: &ModelName) -> bool {
        let place = |name| Some(self.stored(name).ok()??.manifest_path());
        place(name).is_some_and(|path| Some(path) == place(other))
    }

    /// Removes the store's files of a model, whole, partial or in shards, and gives their bytes. `None` if it has none.
    /// With `rehearse` it only finds out whether it could.
    pub fn remove(&self, name: &ModelName, rehearse: bool) -> Result<Option<u64>, Error> {
        let Some(entry) = self.stored(name)? else { return Ok(None) };
        let lock = |purpose| entry.try_lock(purpose)?.ok_or_else(|| Error::InUse { model: name.to_string() });
        let _locks = [lock(Lock::Download)?, lock(Lock::Shards)?, lock(Lock::Use)?];
        let own = entry
            .whole()?
            .or(entry.begun()?.into_iter().next())
            .map(|manifest| entry.own_files(&manifest))
            .transpose()?;
        let bytes = own.iter().flat_map(|own| entry.bytes_here(own)).sum::<u64>() + entry.shard_bytes();
        if !rehearse {
            // The records go last, so that an interrupted removal can be repeated.
            for manifest in entry.begun()? {
                let snapshot = entry.snapshot(&manifest);
                entry
                    .own_files(&manifest)?
                    .files
                    .keys()
                    .try_for_each(|file| self.0.hashes.forget(&snapshot.join(file)))?;
                entry.clear_snapshot(&manifest)?;
            }
            [entry.shards(), entry.partial(), entry.manifest_path()].iter().try_for_each(|path| disk::remove(path))?;
        }
        Ok(Some(bytes))
    }
}

/// Several of its names may share one file.
fn is_ollamas(found: &Found) -> bool {
    matches!(found.origin, Origin::App(Location::Ollama))
}

fn held_in(name: &str, entry: &StoreEntry) -> Result<Vec<Held>, Error> {
    let model_bytes = entry.any_manifest()?.map_or(0, |manifest| manifest.bytes());
    let held = |extent, bytes| Held { name: name.to_owned(), extent, location: Location::Store, bytes, model_bytes };
    let files = match (entry.whole()?, entry.begun()?.first()) {
        (Some(whole), _) => Some(held(Extent::Whole, whole.bytes())),
        (None, Some(begun)) => Some(held(Extent::Partial, entry.bytes_here(begun).iter().sum())),
        (None, None) => None,
    };
    let shards = Some(entry.shard_bytes()).filter(|&bytes| bytes > 0).map(|bytes| held(Extent::Shard, bytes));
    Ok(files.into_iter().chain(shards).collect())
}
