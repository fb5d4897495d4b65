//! Listing what this machine holds, and removing what the store itself has put there.

use serde::{Deserialize, Serialize};

use crate::found::Origin;
use crate::shelves::{Lock, Shelf};
use crate::{Error, ModelName, Store, disk, folders, hub_cache};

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

impl Store {
    /// The sorted names that `find` resolves.
    pub fn list(&self) -> Vec<String> {
        let whole = self.holdings().into_iter().filter(|held| held.extent == Extent::Whole);
        let mut names: Vec<String> = whole.map(|held| held.name).filter(|name| !name.starts_with('/')).collect();
        names.dedup();
        names
    }

    /// Everything, sorted by name.
    pub fn holdings(&self) -> Vec<Held> {
        let config = &self.0.config;
        let mut names: Vec<String> = config.hub_cache.iter().flat_map(|cache| hub_cache::list(cache)).collect();
        names.extend(config.model_dirs.iter().flat_map(|folder| folders::list(folder)));
        names.sort();
        names.dedup();
        let elsewhere = |name: String| {
            let found = self.locate(&ModelName::parse(&name).ok()?).ok()??;
            let location = match found.origin {
                Origin::Folder => Location::Folder,
                Origin::HubCache(_) => Location::HubCache,
                Origin::Store(..) => return None,
            };
            let bytes = found.bytes();
            Some(Held { name, extent: Extent::Whole, location, bytes, model_bytes: bytes })
        };
        let mut all: Vec<Held> = names.into_iter().filter_map(elsewhere).collect();
        all.extend(self.0.shelves.all().iter().flat_map(|(name, shelf)| on_shelf(name, shelf)));
        all.sort_by(|one, other| one.name.cmp(&other.name));
        all
    }

    /// The bytes of an unfinished download.
    pub fn bytes_begun(&self, name: &ModelName) -> u64 {
        let shelf = self.stored(name).ok().flatten();
        let held = shelf.iter().flat_map(|shelf| on_shelf("", shelf));
        held.filter(|held| held.extent == Extent::Partial).map(|held| held.bytes).sum()
    }

    fn stored(&self, name: &ModelName) -> Result<Option<Shelf>, Error> {
        name.check()?;
        self.0.shelves.pick(name, |_| true)
    }

    /// Whether removing `name` would take files that `other` means too, as with two tags of one checkpoint.
    pub fn shares_files(&self, name: &ModelName, other: &ModelName) -> bool {
        let place = |name| Some(self.stored(name).ok()??.manifest_path());
        place(name).is_some_and(|path| Some(path) == place(other))
    }

    /// Removes the store's files of a model, whole, partial or in shards, and gives their bytes. `None` if it has none.
    /// With `rehearse` it only finds out whether it could.
    pub fn remove(&self, name: &ModelName, rehearse: bool) -> Result<Option<u64>, Error> {
        let Some(shelf) = self.stored(name)? else { return Ok(None) };
        let lock = |purpose| shelf.try_lock(purpose)?.ok_or_else(|| Error::InUse { model: name.to_string() });
        let _locks = [lock(Lock::Download)?, lock(Lock::Shards)?, lock(Lock::Use)?];
        let bytes = on_shelf("", &shelf).iter().map(|held| held.bytes).sum();
        if !rehearse {
            // The records go last, so that an interrupted removal can be repeated.
            for manifest in shelf.begun() {
                manifest
                    .files
                    .keys()
                    .try_for_each(|file| self.0.hashes.forget(&shelf.snapshot(&manifest).join(file)))?;
                shelf.clear_snapshot(&manifest)?;
            }
            [shelf.shards(), shelf.partial(), shelf.manifest_path()].iter().try_for_each(|path| disk::remove(path))?;
        }
        Ok(Some(bytes))
    }
}

fn on_shelf(name: &str, shelf: &Shelf) -> Vec<Held> {
    let model_bytes = shelf.any_manifest().map_or(0, |manifest| manifest.bytes());
    let held = |extent, bytes| Held { name: name.to_owned(), extent, location: Location::Store, bytes, model_bytes };
    let files = match (shelf.whole(), shelf.begun().first()) {
        (Some(whole), _) => Some(held(Extent::Whole, whole.bytes())),
        (None, Some(begun)) => Some(held(Extent::Partial, shelf.bytes_here(begun).iter().sum())),
        (None, None) => None,
    };
    let shards = Some(shelf.shard_bytes()).filter(|&bytes| bytes > 0).map(|bytes| held(Extent::Shard, bytes));
    files.into_iter().chain(shards).collect()
}
