//! A whole model on this machine, and what is in its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::hash::{fingerprint, is_hex, of_chunks};
use crate::hashes::Record;
use crate::manifest::{Index, Manifest, StoredFile};
use crate::shelves::{InUse, Shelf};
use crate::variant::{self, Variant};
use crate::{Activity, Error, Progress, Store, disk};

#[derive(Clone, Debug, Default)]
pub struct LocalModel {
    /// A GGUF file, a checkpoint folder or a shard file.
    pub path: PathBuf,
    /// The type that a checkpoint is to be quantized to while it loads.
    pub quantize: Option<String>,
}

pub(crate) enum Origin {
    Folder,
    /// With the snapshot's commit.
    HubCache(String),
    Store(Shelf, Manifest),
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
    pub(crate) fn new(path: PathBuf, variant: &Variant, tag: Option<&str>) -> Self {
        Self { path, quantize: tag.filter(|_| *variant == Variant::Checkpoint).map(str::to_ascii_uppercase) }
    }
}

impl Found {
    /// `all` are the names of the folder's files.
    pub(crate) fn in_folder(
        model: &str,
        folder: &Path,
        all: &[String],
        variant: &Variant,
        tag: Option<&str>,
        origin: Origin,
    ) -> Self {
        let path = match variant {
            Variant::Gguf(file) => folder.join(file),
            Variant::Checkpoint => folder.to_owned(),
        };
        let files = variant.files(all).into_iter().map(|file| (file.clone(), folder.join(file))).collect();
        Self { local: LocalModel::new(path, variant, tag), listed: variant::listed(model, all, variant), files, origin }
    }

    /// A file that the user named, whatever it is called. Any part stands for the first.
    pub(crate) fn lone_file(model: &str, path: &Path) -> Self {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let parts = variant::parts(name);
        let is_usual = disk::is_plain(name) && matches!(variant::select(model, &parts, None), Ok(Variant::Gguf(_)));
        let path = &if is_usual { path.with_file_name(&parts[0]) } else { path.to_owned() };
        let files = match is_usual {
            true => parts.into_iter().map(|part| (part.clone(), path.with_file_name(part))).collect(),
            false => [("model.gguf".to_owned(), path.to_owned())].into(),
        };
        let local = LocalModel { path: path.to_owned(), quantize: None };
        Self { local, listed: model.to_owned(), files, origin: Origin::Folder }
    }

    pub(crate) fn on_shelf(model: &str, shelf: Shelf, tag: Option<&str>) -> Option<Self> {
        let manifest = shelf.whole()?;
        let (snapshot, variant, name) = (shelf.snapshot(&manifest), manifest.variant(), manifest.name.clone());
        let files: Vec<String> = manifest.files.keys().cloned().collect();
        let found = Self::in_folder(model, &snapshot, &files, &variant, tag, Origin::Store(shelf, manifest));
        Some(Self { listed: name.unwrap_or(found.listed), ..found })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.files.values().filter_map(|path| disk::size_of_file(path)).fold(0, u64::saturating_add)
    }

    /// Equal on one host for the same unchanged files, and so cheaper than comparing their contents.
    pub(crate) fn stamp(&self) -> String {
        fingerprint(self.files.values().map(|path| disk::stamp(path).unwrap_or_default() + "\n").collect::<String>())
    }

    pub(crate) fn hold(&self) -> InUse {
        if let Origin::Store(shelf, _) = &self.origin { shelf.hold() } else { InUse::default() }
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
            let _ = self.0.shelves.mark_format();
            progress.turn_to(Activity::Checking);
            progress.set(0, unread.iter().filter_map(|(_, path)| disk::size_of_file(path)).sum());
        }
        for (name, path) in unread {
            let expected = found.expected(name);
            match (hashes.learn(path, expected, |bytes| progress.advance(bytes))?, &found.origin, expected) {
                (Some(record), ..) => _ = records.insert(name.clone(), record),
                (None, Origin::Store(shelf, _), Some(file)) => self.set_aside(shelf, path, file)?,
                (None, ..) => {}
            }
        }
        Ok((records.len() == found.files.len()).then(|| found.index_from(records)))
    }
}
