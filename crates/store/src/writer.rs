//! Bringing the whole files of one variant into the store, from whatever source.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use crate::entries::{Lock, StoreEntry};
use crate::manifest::{Manifest, StoredFile};
use crate::partial::{self, Partial};
use crate::{Activity, Error, ModelName, Progress, Store, disk, hub_cache};

/// Holds the entry's download lock.
pub(crate) struct EntryWriter<'a> {
    store: &'a Store,
    name: &'a ModelName,
    pub entry: StoreEntry,
    progress: &'a Progress,
    _lock: File,
}

impl<'a> EntryWriter<'a> {
    /// Waits for any other process that fills this entry, and reports that one's progress meanwhile.
    pub(crate) fn begin(
        store: &'a Store,
        name: &'a ModelName,
        manifest: &Manifest,
        progress: &'a Progress,
    ) -> Result<Self, Error> {
        let entry = store.0.entries.entry(name, &manifest.variant())?;
        store.0.entries.mark_format()?;
        let look = || {
            let done = entry.bytes_here(entry.begun().unwrap_or_default().first().unwrap_or(manifest)).iter().sum();
            progress.set(done, manifest.bytes());
            done
        };
        let _lock = entry.lock(Lock::Download, progress, look)?;
        Ok(Self { store, name, entry, progress, _lock })
    }

    /// Gets the missing files and marks the model as whole. `fill` completes and checks one file, given its name and a
    /// function that brings the progress up to date.
    pub(crate) fn run(
        self,
        manifest: &Manifest,
        mut fill: impl FnMut(&str, &mut Partial, &dyn Fn(&Partial)) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { store, entry, progress, .. } = &self;
        let snapshot = entry.snapshot(manifest);
        self.turn_to(manifest)?;
        let mut files: Vec<_> = manifest.files.iter().enumerate().collect();
        // A refusal then shows before the long wait.
        files.sort_by_key(|(_, (_, file))| file.size);
        let mut missing = Vec::new();
        progress.set(entry.bytes_here(manifest).iter().sum(), manifest.bytes());
        for (index, (name, file)) in files {
            let path = snapshot.join(name);
            if !self.holds(&path, file)? && !self.borrow(&path, file)? {
                missing.push((index, name, file));
            }
        }
        let here = entry.bytes_here(manifest);
        let mut done: u64 = here.iter().sum();
        store.make_room(self.name, manifest.bytes() - done)?;
        for (index, name, file) in missing {
            let mut partial = Partial::open(&entry.partial().join(&file.hash), file.size, progress)?;
            let others = done - here[index];
            let recount = |partial: &Partial| progress.set(others + partial.filled(), manifest.bytes());
            recount(&partial);
            fill(name, &mut partial, &recount)?;
            partial.sync()?;
            let path = snapshot.join(name);
            disk::move_file(partial.path(), &path)?;
            disk::remove(&partial::journal_of(partial.path()))?;
            store.0.hashes.note(&path, file.clone(), partial.chunk_hashes())?;
            done = others + file.size;
        }
        disk::move_file(&entry.pin_path(), &entry.manifest_path())?;
        progress.set(done, manifest.bytes());
        disk::remove(&entry.partial())?;
        store.drop_idle_shards(entry)
    }

    /// Pins the revision. Of another one, it keeps the files that have not changed and removes the rest.
    fn turn_to(&self, manifest: &Manifest) -> Result<(), Error> {
        let (entry, hashes) = (&self.entry, &self.store.0.hashes);
        for earlier in entry.begun()?.iter().filter(|earlier| earlier.revision != manifest.revision) {
            for (name, file) in &earlier.files {
                let path = entry.snapshot(earlier).join(name);
                if manifest.files.get(name) == Some(file) && disk::metadata(&path)?.is_some() {
                    disk::move_file(&path, &entry.snapshot(manifest).join(name))?;
                }
                hashes.forget(&path)?;
            }
            entry.clear_snapshot(earlier)?;
        }
        let is_wanted = |name: &String| manifest.files.values().any(|file| name.starts_with(&file.hash));
        for name in disk::list(&entry.partial())?.files.iter().filter(|name| !is_wanted(name)) {
            let path = entry.partial().join(name);
            if path != entry.pin_path() {
                disk::remove(&path)?;
            }
        }
        disk::write_json(&entry.pin_path(), manifest)?;
        disk::remove(&entry.manifest_path())
    }

    /// Whether the right file lies at `path`. A wrong one is set aside.
    fn holds(&self, path: &Path, file: &StoredFile) -> Result<bool, Error> {
        let advance = |_| {
            self.progress.turn_to(Activity::Checking);
            self.progress.go_on()
        };
        let is_right = self.store.0.hashes.learn(path, Some(file), advance)?.is_some();
        if !is_right {
            self.store.set_aside(&self.entry, path, file)?;
        }
        Ok(is_right)
    }

    /// Links to the same file in the Hugging Face cache, even if it belongs to another revision or half a snapshot.
    fn borrow(&self, path: &Path, file: &StoredFile) -> Result<bool, Error> {
        let (ModelName::Hub { repo, .. }, Some(cache)) = (self.name, &self.store.0.config.hub_cache) else {
            return Ok(false);
        };
        // It only saves a download.
        let blob = hub_cache::blob(cache, repo, &file.hash).ok().and_then(|blob| blob.canonicalize().ok());
        let Some(blob) = blob else { return Ok(false) };
        disk::create_parent(path)?;
        // A hard link outlasts a cleaning of the cache.
        let is_linked = fs::hard_link(&blob, path).or_else(|_| symlink(&blob, path)).is_ok();
        let is_right = is_linked && File::open(path).is_ok() && self.holds(path, file)?;
        if !is_right {
            disk::remove(path)?;
        }
        Ok(is_right)
    }
}

impl Store {
    /// Turns a damaged file back into one on its way, so that only its bad chunks are fetched again.
    pub(crate) fn set_aside(&self, entry: &StoreEntry, path: &Path, file: &StoredFile) -> Result<(), Error> {
        // A linked file is the Hugging Face cache's too, which is never written.
        let is_ours = fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.nlink() == 1);
        match self.0.hashes.last(path).filter(|record| is_ours && record.file == *file) {
            Some(record) => {
                let aside = entry.partial().join(&file.hash);
                partial::expect(&aside, file.size, &record.chunks)?;
                disk::move_file(path, &aside)
            }
            None => disk::remove(path),
        }
    }
}
