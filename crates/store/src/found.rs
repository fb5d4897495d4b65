//! A whole model on this machine, and what is in its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pyrosome_checkpoint::{Disk, Files, Problem, projector_of};

use crate::entries::{InUse, StoreEntry};
use crate::hash::{is_hex, of_chunks};
use crate::hashes::Record;
use crate::manifest::{Index, Manifest, StoredFile};
use crate::variant::{self, Variant};
use crate::{Activity, Error, Location, Progress, Stamp, Store, disk};

#[derive(Clone, Debug, Default)]
pub struct LocalModel {
    /// A GGUF file, a checkpoint folder or a shard file.
    pub path: PathBuf,
    /// The type that a checkpoint is to be quantized to while it loads.
    pub quantize: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Origin {
    Folder,
    /// Another program's.
    App(Location),
    /// With the snapshot's commit.
    HubCache(String),
    Store(StoreEntry, Manifest),
}

pub(crate) struct Found {
    pub local: LocalModel,
    /// The name that it is listed as.
    pub listed: String,
    /// By the names that a copy gives them.
    pub files: BTreeMap<String, PathBuf>,
    pub origin: Origin,
}

impl LocalModel {
    fn new(folder: &Path, variant: &Variant, tag: Option<&str>) -> Self {
        match variant {
            Variant::Gguf(file) => Self { path: folder.join(file), quantize: None },
            Variant::Checkpoint => Self { path: folder.to_owned(), quantize: tag.map(str::to_ascii_uppercase) },
        }
    }
}

fn read_index(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    if disk::size_of_file(path)? > Some(variant::MAX_INDEX_BYTES) {
        let problem = Problem::Corrupt(format!("it is larger than {} MiB", variant::MAX_INDEX_BYTES >> 20));
        return Err(pyrosome_checkpoint::Error { path: path.to_owned(), problem }.into());
    }
    disk::read(path)
}

impl Found {
    /// `all` are the names of the folder's files.
    pub(crate) fn in_folder(
        listed: String,
        folder: &Path,
        all: &[String],
        variant: &Variant,
        tag: Option<&str>,
        origin: Origin,
    ) -> Result<Self, Error> {
        let index = if variant.needs_index(all) { read_index(&folder.join(variant::WEIGHT_INDEX))? } else { None };
        let files = variant.files(folder, all, index.as_deref())?;
        let files = files.into_iter().map(|file| (file.clone(), folder.join(file))).collect();
        Ok(Self { local: LocalModel::new(folder, variant, tag), listed, files, origin })
    }

    /// Every model that the folder has the weights of.
    pub(crate) fn all_among(model: &str, folder: &Path, all: &[String], origin: &Origin) -> Vec<Result<Self, Error>> {
        let found = |(listed, variant)| Self::in_folder(listed, folder, all, &variant, None, origin.clone());
        variant::models(model, all).into_iter().map(found).collect()
    }

    /// The variant that `tag` means in another program's copy of a repository, which may have only some of its files.
    pub(crate) fn whole_in(
        repo: &str,
        folder: &Path,
        tag: Option<&str>,
        origin: Origin,
    ) -> Result<Option<Self>, Error> {
        let all = disk::files_and_subfolders(folder)?;
        let Ok(variant) = variant::select(repo, &all, tag) else { return Ok(None) };
        Self::if_whole(Self::in_folder(variant::listed(repo, &all, &variant), folder, &all, &variant, tag, origin))
    }

    /// All its whole variants.
    pub(crate) fn all_whole_in(repo: &str, folder: &Path, origin: &Origin) -> Vec<Result<Self, Error>> {
        let all = disk::files_and_subfolders(folder);
        let found = all.map_or_else(|error| vec![Err(error)], |all| Self::all_among(repo, folder, &all, origin));
        found.into_iter().filter_map(|found| Self::if_whole(found).transpose()).collect()
    }

    fn if_whole(found: Result<Self, Error>) -> Result<Option<Self>, Error> {
        let found = match found {
            // Its index is damaged.
            Err(Error::Checkpoint(_)) => return Ok(None),
            found => found?,
        };
        let sizes = found.files.values().map(|path| disk::size_of_file(path)).collect::<Result<Option<Vec<_>>, _>>()?;
        Ok((sizes.is_some() && found.files.keys().any(|file| variant::is_weights(file))).then_some(found))
    }

    /// A file that the user named, whatever it is called. Any part stands for the first.
    pub(crate) fn lone_file(model: &str, path: &Path) -> Self {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let parts = variant::parts(name);
        let is_usual = disk::is_plain(name) && matches!(variant::select(model, &parts, None), Ok(Variant::Gguf(_)));
        let path = &if is_usual { path.with_file_name(&parts[0]) } else { path.to_owned() };
        let beside = Disk.names(path.parent().unwrap_or(path)).unwrap_or_default();
        let own = parts.into_iter().chain(projector_of(name, &beside).cloned());
        let files = match is_usual {
            true => own.map(|file| (file.clone(), path.with_file_name(file))).collect(),
            false => [("model.gguf".to_owned(), path.to_owned())].into(),
        };
        let local = LocalModel { path: path.to_owned(), quantize: None };
        Self { local, listed: model.to_owned(), files, origin: Origin::Folder }
    }

    /// `None` unless the entry has all its files.
    pub(crate) fn in_store(repo: &str, entry: StoreEntry, tag: Option<&str>) -> Result<Option<Self>, Error> {
        let Some(manifest) = entry.whole()? else { return Ok(None) };
        let (snapshot, variant) = (entry.snapshot(&manifest), manifest.variant());
        let names: Vec<String> = manifest.files.keys().cloned().collect();
        let listed = manifest.name.clone().unwrap_or_else(|| variant::listed(repo, &names, &variant));
        let files = names.into_iter().map(|file| (file.clone(), snapshot.join(file))).collect();
        let local = LocalModel::new(&snapshot, &variant, tag);
        Ok(Some(Self { local, listed, files, origin: Origin::Store(entry, manifest) }))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.files.values().filter_map(|path| disk::known_size(path)).fold(0, u64::saturating_add)
    }

    /// False for the store's copy of another node's folder, which that folder may have outdated.
    pub(crate) fn is_original(&self) -> bool {
        !matches!(&self.origin, Origin::Store(_, manifest) if !manifest.is_from_hub())
    }

    pub(crate) fn stamp(&self) -> Result<Stamp, Error> {
        Stamp::of(self.files.values().cloned().collect())
    }

    pub(crate) fn hold(&self) -> Result<InUse, Error> {
        if let Origin::Store(entry, _) = &self.origin { entry.hold() } else { Ok(InUse::default()) }
    }

    fn expected(&self, name: &str) -> Option<&StoredFile> {
        if let Origin::Store(_, manifest) = &self.origin { manifest.files.get(name) } else { None }
    }

    fn index_from(&self, records: BTreeMap<String, Record>) -> Index {
        let described = |Record { file, chunks, .. }: &Record| match self.origin {
            Origin::Store(..) => file.clone(),
            _ => StoredFile { size: file.size, hash: of_chunks(file.size, chunks) },
        };
        let files = records.iter().map(|(name, record)| (name.clone(), described(record))).collect();
        let chunks = records.into_iter().map(|(name, record)| (name, record.chunks)).collect();
        let manifest = Manifest { revision: String::new(), files, name: Some(self.listed.clone()) };
        let mut index = Index { manifest, chunks };
        index.manifest.revision = match &self.origin {
            Origin::Store(_, manifest) => manifest.revision.clone(),
            Origin::HubCache(commit) if is_hex(commit, &[40]) => commit.clone(),
            _ => index.content().weights,
        };
        index
    }
}

impl Store {
    /// The index, if it takes no reading of the model's files.
    pub(crate) fn known_index(&self, found: &Found) -> Option<Index> {
        let record =
            |(name, path): (&String, &PathBuf)| Some((name.clone(), self.0.hashes.known(path, found.expected(name))?));
        Some(found.index_from(found.files.iter().map(record).collect::<Option<_>>()?))
    }

    /// The index, from reading those files that are new or have changed. `None` if the store's own copy proves damaged,
    /// which then counts as an unfinished download.
    pub(crate) fn index(&self, found: &Found, progress: &Progress) -> Result<Option<Index>, Error> {
        let hashes = &self.0.hashes;
        let (mut records, mut unread) = (BTreeMap::new(), Vec::new());
        for (name, path) in &found.files {
            match hashes.known(path, found.expected(name)) {
                Some(record) => _ = records.insert(name.clone(), record),
                None => unread.push((name, path)),
            }
        }
        if !unread.is_empty() {
            // Where the home is read-only, the hashes stay in memory.
            let _ = self.0.entries.mark_format();
            progress.turn_to(Activity::Checking);
            progress.set(0, unread.iter().filter_map(|(_, path)| disk::known_size(path)).sum());
        }
        for (name, path) in unread {
            let expected = found.expected(name);
            match (hashes.learn(path, expected, |bytes| progress.advance(bytes))?, &found.origin, expected) {
                (Some(record), ..) => _ = records.insert(name.clone(), record),
                (None, Origin::Store(entry, _), Some(file)) => self.set_aside(entry, path, file)?,
                (None, ..) => {}
            }
        }
        Ok((records.len() == found.files.len()).then(|| found.index_from(records)))
    }
}
