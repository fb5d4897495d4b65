//! The folder of downloaded models.
//!
//! ```text
//! format                               the version of this layout
//! hub/ORG/REPO/snapshots/COMMIT/FILE   verified files
//! hub/ORG/REPO/manifests/VARIANT.json  the files of one model; written last, so it marks the model as whole
//! hub/ORG/REPO/partial/VARIANT/HASH    the start of a file on its way
//! hub/ORG/REPO/locks/VARIANT           locked by whoever is downloading
//! ```
//!
//! `VARIANT` is `safetensors` or the name of a GGUF file.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::hub::{self, RemoteFile, Repository};
use crate::transfer::Transfer;
use crate::variant::{self, Variant};
use crate::{Error, LocalModel, Progress, folders};

const FORMAT: u32 = 1;
const LOCK_POLL: Duration = Duration::from_millis(100);
/// More than the holder of a lock spends on all its retries.
const STALLS_BEFORE_STUCK: u32 = 20;

pub(crate) struct Downloads {
    root: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    revision: String,
    files: BTreeMap<String, StoredFile>,
}

#[derive(Serialize, Deserialize)]
struct StoredFile {
    size: u64,
    hash: String,
}

impl Downloads {
    /// Writes nothing, so that a read-only home works until something has to be downloaded.
    pub(crate) fn open(root: PathBuf) -> Result<Self, Error> {
        let path = root.join("format");
        match fs::read_to_string(&path) {
            // The file is empty for a moment while another process creates it.
            Ok(found) if found.is_empty() || found.trim() == FORMAT.to_string() => Ok(Self { root }),
            Ok(found) => Err(Error::UnknownFormat { path: root, found: found.trim().to_owned(), known: FORMAT }),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self { root }),
            Err(cause) => Err(Error::Disk { path, cause }),
        }
    }

    pub(crate) fn find(&self, repo: &str, tag: Option<&str>) -> Option<LocalModel> {
        let snapshots = self.whole_files(repo);
        let files: Vec<String> = snapshots.keys().cloned().collect();
        let variant = variant::select(repo, &files, tag).ok()?;
        let snapshot = match &variant {
            Variant::Gguf(file) => snapshots.get(file)?,
            Variant::Checkpoint => snapshots.get(variant::CONFIG)?,
        };
        Some(LocalModel::new(snapshot, &variant, tag))
    }

    pub(crate) fn list(&self) -> Vec<String> {
        let hub = self.root.join("hub");
        let mut names = Vec::new();
        for owner in folders::entries(&hub) {
            for name in folders::entries(&hub.join(&owner)) {
                let repo = format!("{owner}/{name}");
                let files: Vec<String> = self.whole_files(&repo).into_keys().collect();
                names.extend(folders::names_of_variants(&repo, &files));
            }
        }
        names
    }

    pub(crate) fn start(
        &self,
        repo: &str,
        revision: String,
        variant: &Variant,
        files: Vec<RemoteFile>,
    ) -> Result<Download, Error> {
        let folder = self.folder(repo);
        let variant = match variant {
            Variant::Gguf(file) => file.replace('/', "--"),
            Variant::Checkpoint => "safetensors".to_owned(),
        };
        let format = self.root.join("format");
        create_parent(&format)?;
        if size_of_file(&format).is_none_or(|size| size == 0) {
            fs::write(&format, format!("{FORMAT}\n")).map_err(Error::disk(&format))?;
        }
        Ok(Download {
            repo: repo.to_owned(),
            snapshot: folder.join("snapshots").join(&revision),
            manifest: folder.join("manifests").join(format!("{variant}.json")),
            partial: folder.join("partial").join(&variant),
            lock: folder.join("locks").join(&variant),
            revision,
            files,
        })
    }

    fn folder(&self, repo: &str) -> PathBuf {
        repo.split('/').fold(self.root.join("hub"), |folder, name| folders::join_any_case(&folder, name))
    }

    /// The files of every whole model of the repository, each with its snapshot folder.
    fn whole_files(&self, repo: &str) -> BTreeMap<String, PathBuf> {
        let folder = self.folder(repo);
        let manifests = folder.join("manifests");
        let read = |name: &String| serde_json::from_slice::<Manifest>(&fs::read(manifests.join(name)).ok()?).ok();
        let mut files = BTreeMap::new();
        for manifest in folders::files(&manifests).iter().filter_map(read) {
            let snapshot = folder.join("snapshots").join(&manifest.revision);
            if manifest.files.iter().all(|(file, stored)| size_of_file(&snapshot.join(file)) == Some(stored.size)) {
                files.extend(manifest.files.into_keys().map(|file| (file, snapshot.clone())));
            }
        }
        files
    }
}

/// One variant at one revision, on its way into the store.
pub(crate) struct Download {
    repo: String,
    revision: String,
    files: Vec<RemoteFile>,
    snapshot: PathBuf,
    manifest: PathBuf,
    partial: PathBuf,
    lock: PathBuf,
}

impl Download {
    /// Gets the files that are missing and returns the snapshot folder.
    pub(crate) async fn run(
        self,
        repository: &Repository,
        progress: &(impl Fn(Progress) + Send + Sync),
    ) -> Result<PathBuf, Error> {
        let total = self.files.iter().map(|file| file.size).fold(0, u64::saturating_add);
        let _lock = self.lock(|done| progress(Progress { done, total })).await?;
        for file in self.files.iter().filter(|file| !self.has(file)) {
            let others = self.files.iter().filter(|other| other.path != file.path);
            let others = others.map(|other| self.bytes_here(other)).fold(0, u64::saturating_add);
            let progress = |bytes: u64| progress(Progress { done: others.saturating_add(bytes), total });
            let partial = self.partial.join(file.hash.hex());
            create_parent(&partial)?;
            Transfer { repository, revision: &self.revision, file, progress: &progress }.complete(&partial).await?;
            move_file(&partial, &self.snapshot.join(&file.path))?;
        }
        self.write_manifest()?;
        fs::remove_dir_all(&self.partial).map_err(Error::disk(&self.partial))?;
        progress(Progress { done: total, total });
        Ok(self.snapshot)
    }

    /// Waits for any other downloader of this variant, and reports that one's progress meanwhile.
    async fn lock(&self, progress: impl Fn(u64)) -> Result<File, Error> {
        create_parent(&self.lock)?;
        let file = File::create(&self.lock).map_err(Error::disk(&self.lock))?;
        let patience = hub::stall_timeout() * STALLS_BEFORE_STUCK;
        let (mut last_done, mut last_change) = (0, Instant::now());
        loop {
            let done = self.files.iter().map(|file| self.bytes_here(file)).fold(0, u64::saturating_add);
            progress(done);
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(cause)) => return Err(Error::Disk { path: self.lock.clone(), cause }),
                Err(TryLockError::WouldBlock) => {}
            }
            if done != last_done {
                (last_done, last_change) = (done, Instant::now());
            } else if last_change.elapsed() > patience {
                return Err(Error::StuckDownload { repo: self.repo.clone() });
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    fn has(&self, file: &RemoteFile) -> bool {
        size_of_file(&self.snapshot.join(&file.path)) == Some(file.size)
    }

    fn bytes_here(&self, file: &RemoteFile) -> u64 {
        if self.has(file) {
            return file.size;
        }
        size_of_file(&self.partial.join(file.hash.hex())).unwrap_or(0).min(file.size)
    }

    fn write_manifest(&self) -> Result<(), Error> {
        let stored =
            |file: &RemoteFile| (file.path.clone(), StoredFile { size: file.size, hash: file.hash.hex().to_owned() });
        let manifest = Manifest { revision: self.revision.clone(), files: self.files.iter().map(stored).collect() };
        let draft = self.partial.join("manifest.json");
        create_parent(&draft)?;
        let write = || File::create(&draft)?.write_all(&serde_json::to_vec_pretty(&manifest)?);
        write().map_err(Error::disk(&draft))?;
        move_file(&draft, &self.manifest)
    }
}

fn size_of_file(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}

fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::disk(parent)))
}

fn move_file(from: &Path, to: &Path) -> Result<(), Error> {
    create_parent(to)?;
    fs::rename(from, to).map_err(Error::disk(to))
}
