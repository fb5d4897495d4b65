//! The store's own folder, whose layout `docs/downloads.md` gives. An entry is all that it keeps of one variant.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::hash::fingerprint;
use crate::manifest::Manifest;
use crate::variant::{self, Variant};
use crate::{Error, ModelName, Progress, disk, hub, partial};

const FORMAT: u32 = 1;
const CHECKPOINT: &str = "safetensors";
/// More than the holder of a lock spends on all its retries.
const STALLS_BEFORE_STUCK: u32 = 40;

pub(crate) struct StoreEntries {
    pub root: PathBuf,
}

#[derive(Clone)]
pub(crate) struct StoreEntry {
    /// Of the repository or model folder, and so shared with its other variants.
    folder: PathBuf,
    /// `safetensors`, or a GGUF file's name.
    key: String,
}

/// While it lives, no process removes the files.
#[derive(Default)]
pub(crate) struct InUse {
    locks: Vec<File>,
}

impl InUse {
    pub(crate) fn add(&mut self, lock: File) {
        self.locks.push(lock);
    }
}

impl StoreEntries {
    /// Writes nothing, so that a read-only home works until something has to be downloaded.
    pub(crate) fn open(root: PathBuf) -> Result<Self, Error> {
        let path = root.join("format");
        match fs::read_to_string(&path) {
            Ok(found) if found.is_empty() || found.trim() == FORMAT.to_string() => Ok(Self { root }),
            Ok(found) => Err(Error::UnknownFormat { path: root, found: found.trim().to_owned(), known: FORMAT }),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self { root }),
            Err(cause) => Err(Error::Disk { path, cause }),
        }
    }

    /// Comes before any other write.
    pub(crate) fn mark_format(&self) -> Result<(), Error> {
        let path = self.root.join("format");
        match disk::size_of_file(&path)? {
            Some(1..) => Ok(()),
            _ => disk::replace(&path, format!("{FORMAT}\n").as_bytes()),
        }
    }

    /// The name has been checked.
    fn folder(&self, name: &ModelName) -> Result<PathBuf, Error> {
        let (kind, name) = match name {
            ModelName::Hub { repo, .. } => ("hub", repo.clone()),
            ModelName::Named { name, .. } => ("named", name.clone()),
            ModelName::Path { path, .. } => ("paths", fingerprint(path.as_os_str().as_encoded_bytes())),
        };
        name.split('/').try_fold(self.root.join(kind), |folder, part| disk::join_any_case(&folder, part))
    }

    pub(crate) fn entry(&self, name: &ModelName, variant: &Variant) -> Result<StoreEntry, Error> {
        let key = match variant {
            Variant::Gguf(file) => file.replace('/', "--"),
            Variant::Checkpoint => CHECKPOINT.to_owned(),
        };
        Ok(StoreEntry { folder: self.folder(name)?, key })
    }

    /// The entry that a name means, of those that pass `counts`.
    pub(crate) fn pick(
        &self,
        name: &ModelName,
        counts: impl Fn(&StoreEntry) -> Result<bool, Error>,
    ) -> Result<Option<StoreEntry>, Error> {
        let mut entries = Vec::new();
        for (entry, variant) in entries_in(&self.folder(name)?)? {
            match variant::is_ollama_file_of(&entry.key, name.tag()) {
                Some(true) if counts(&entry)? => return Ok(Some(entry)),
                Some(_) => {}
                None => entries.extend(counts(&entry)?.then_some((entry, variant))),
            }
        }
        match variant::select(&name.untagged(), &files_of(&entries), name.tag()) {
            Ok(wanted) => Ok(entries.into_iter().find(|(_, variant)| *variant == wanted).map(|(entry, _)| entry)),
            Err(error @ Error::TagNeeded { .. }) => Err(error),
            // A file whose name looks like a draft's beside the others keeps the tag that it was fetched by.
            Err(_) => {
                let alone =
                    |one: &(StoreEntry, Variant)| variant::select("", &files_of(std::slice::from_ref(one)), name.tag());
                Ok(entries.into_iter().find(|one| name.tag().is_some() && alone(one).is_ok()).map(|(entry, _)| entry))
            }
        }
    }

    /// Every entry, with the name that it is listed as.
    pub(crate) fn all(&self) -> Result<Vec<(String, StoreEntry)>, Error> {
        let (mut all, hub) = (Vec::new(), self.root.join("hub"));
        for owner in disk::list(&hub)?.folders {
            for name in disk::list(&hub.join(&owner))?.folders {
                let entries = entries_in(&hub.join(&owner).join(&name))?;
                let (repo, files) = (format!("{owner}/{name}"), files_of(&entries));
                all.extend(
                    entries.into_iter().map(|(entry, variant)| (variant::listed(&repo, &files, &variant), entry)),
                );
            }
        }
        for kind in ["named", "paths"].map(|kind| self.root.join(kind)) {
            for name in disk::list(&kind)?.folders {
                for (entry, _) in entries_in(&kind.join(name))? {
                    all.extend(entry.any_manifest()?.and_then(|manifest| manifest.name).map(|name| (name, entry)));
                }
            }
        }
        Ok(all)
    }
}

fn entries_in(folder: &Path) -> Result<Vec<(StoreEntry, Variant)>, Error> {
    let manifests = disk::list(&folder.join("manifests"))?.files;
    let mut keys: Vec<String> = manifests.iter().filter_map(|file| Some(file.strip_suffix(".json")?.into())).collect();
    for kind in ["partial", "shards"] {
        keys.extend(disk::list(&folder.join(kind))?.folders);
    }
    keys.retain(|key| key == CHECKPOINT || variant::is_gguf(key));
    keys.sort();
    keys.dedup();
    let entries = keys.into_iter().map(|key| StoreEntry { folder: folder.to_owned(), key });
    entries.map(|entry| entry.variant().map(|variant| (entry, variant))).collect()
}

/// Enough file names to tell the entries apart by tag.
fn files_of(entries: &[(StoreEntry, Variant)]) -> Vec<String> {
    let files = |(_, variant): &(StoreEntry, Variant)| match variant {
        Variant::Gguf(file) => vec![file.clone()],
        Variant::Checkpoint => vec![variant::CONFIG.to_owned(), variant::SINGLE_WEIGHTS.to_owned()],
    };
    entries.iter().flat_map(files).collect()
}

fn read_manifest(path: &Path) -> Result<Option<Manifest>, Error> {
    Ok(disk::read_json(path)?.filter(|manifest: &Manifest| manifest.flaw().is_none()))
}

impl StoreEntry {
    /// `ORG/REPO` in the letter case that the store has it in, if it is a hub's.
    pub(crate) fn repository(&self) -> Option<String> {
        let mut parts = self.folder.iter().rev().map(|part| part.to_string_lossy());
        let (name, owner, kind) = (parts.next()?, parts.next()?, parts.next()?);
        (kind == "hub").then(|| format!("{owner}/{name}"))
    }

    pub(crate) fn manifest_path(&self) -> PathBuf {
        self.folder.join("manifests").join(format!("{}.json", self.key))
    }

    pub(crate) fn snapshot(&self, manifest: &Manifest) -> PathBuf {
        self.folder.join("snapshots").join(&manifest.revision)
    }

    pub(crate) fn partial(&self) -> PathBuf {
        self.folder.join("partial").join(&self.key)
    }

    pub(crate) fn pin_path(&self) -> PathBuf {
        self.partial().join("pinned.json")
    }

    pub(crate) fn shards(&self) -> PathBuf {
        self.folder.join("shards").join(&self.key)
    }

    pub(crate) fn shards_manifest_path(&self) -> PathBuf {
        self.shards().join("manifest.json")
    }

    /// The manifest, if all its files are there.
    pub(crate) fn whole(&self) -> Result<Option<Manifest>, Error> {
        let Some(manifest) = read_manifest(&self.manifest_path())? else { return Ok(None) };
        for (name, file) in &manifest.files {
            if disk::size_of_file(&self.snapshot(&manifest).join(name))? != Some(file.size) {
                return Ok(None);
            }
        }
        Ok(Some(manifest))
    }

    /// The manifests that have files in a snapshot: first that of an unfinished download, then that of a finished one.
    pub(crate) fn begun(&self) -> Result<Vec<Manifest>, Error> {
        [self.pin_path(), self.manifest_path()].iter().filter_map(|path| read_manifest(path).transpose()).collect()
    }

    pub(crate) fn any_manifest(&self) -> Result<Option<Manifest>, Error> {
        let begun = self.begun()?.into_iter().next();
        begun.map_or_else(|| read_manifest(&self.shards_manifest_path()), |one| Ok(Some(one)))
    }

    pub(crate) fn is_checkpoint(&self) -> bool {
        self.key == CHECKPOINT
    }

    fn variant(&self) -> Result<Variant, Error> {
        Ok(match self.key.as_str() {
            CHECKPOINT => Variant::Checkpoint,
            key => self.any_manifest()?.map_or_else(|| Variant::Gguf(key.to_owned()), |manifest| manifest.variant()),
        })
    }

    /// For each of the manifest's files, how much is here.
    pub(crate) fn bytes_here(&self, manifest: &Manifest) -> Vec<u64> {
        let snapshot = self.snapshot(manifest);
        let sizes = manifest.files.iter().map(|(name, file)| match disk::known_size(&snapshot.join(name)) {
            Some(size) if size == file.size => size,
            _ => partial::bytes_at(&self.partial().join(&file.hash)).min(file.size),
        });
        sizes.collect()
    }

    fn lock_path(&self, purpose: Lock) -> PathBuf {
        let suffix = match purpose {
            Lock::Download => "",
            Lock::Shards => ".shards",
            Lock::Use => ".use",
        };
        self.folder.join("locks").join(format!("{}{suffix}", self.key))
    }

    /// `None` if another holds it.
    pub(crate) fn try_lock(&self, purpose: Lock) -> Result<Option<File>, Error> {
        let path = self.lock_path(purpose);
        let file = disk::open(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(Error::Disk { path, cause }),
        }
    }

    /// Waits for any other writer, for as long as the count that `look` gives keeps changing.
    pub(crate) fn lock(&self, purpose: Lock, progress: &Progress, look: impl Fn() -> u64) -> Result<File, Error> {
        let patience = hub::stall_timeout()? * STALLS_BEFORE_STUCK;
        let (mut last_count, mut last_change) = (0, Instant::now());
        loop {
            if let Some(file) = self.try_lock(purpose)? {
                return Ok(file);
            }
            let count = look();
            if count != last_count {
                (last_count, last_change) = (count, Instant::now());
            } else if last_change.elapsed() > patience {
                return Err(Error::StuckDownload { path: self.lock_path(purpose) });
            }
            std::thread::sleep(disk::LOCK_POLL);
            progress.go_on()?;
        }
    }

    pub(crate) fn hold(&self) -> Result<InUse, Error> {
        let path = self.lock_path(Lock::Use);
        match disk::open(&path) {
            Ok(lock) => disk::lock_as_reader(&lock, &path).map(|()| InUse { locks: vec![lock] }),
            // Where the lock cannot be made, nothing can be removed either.
            Err(Error::DiskFull { .. }) => Ok(InUse::default()),
            Err(Error::Disk { cause, .. })
                if matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) =>
            {
                Ok(InUse::default())
            }
            Err(error) => Err(error),
        }
    }

    /// The files of a manifest that no other variant has too, as all quantizations of a model have its projector.
    pub(crate) fn own_files(&self, manifest: &Manifest) -> Result<Manifest, Error> {
        let mut own = manifest.clone();
        for (other, _) in entries_in(&self.folder)?.iter().filter(|(other, _)| other.key != self.key) {
            for theirs in other.begun()?.iter().filter(|theirs| theirs.revision == manifest.revision) {
                own.files.retain(|name, _| !theirs.files.contains_key(name));
            }
        }
        Ok(own)
    }

    /// Removes a manifest's own files from their snapshot, with the folders that this leaves empty.
    pub(crate) fn clear_snapshot(&self, manifest: &Manifest) -> Result<(), Error> {
        let snapshot = self.snapshot(manifest);
        for path in self.own_files(manifest)?.files.keys().map(|name| snapshot.join(name)) {
            disk::remove(&path)?;
            let parents = path.ancestors().skip(1).take_while(|folder| *folder != self.folder);
            parents.map(fs::remove_dir).take_while(Result::is_ok).for_each(drop);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Lock {
    /// Held by whoever writes the whole files.
    Download,
    /// Held by whoever writes or removes shards.
    Shards,
    /// Shared by all who read the model.
    Use,
}
