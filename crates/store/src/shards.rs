//! The shards that ranks on this machine have taken from other nodes, and how long they are kept.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use pyrosome_checkpoint::{Checkpoint, Layout, Model, ShardFile, Slice, Weight};
use serde::{Deserialize, Serialize};

use crate::hash::is_hex;
use crate::manifest::Index;
use crate::partial::{self, Partial};
use crate::peer::{Item, Receiver};
use crate::shelves::{InUse, Lock, Shelf};
use crate::variant::{self, Variant};
use crate::{Content, Error, LocalModel, ModelName, Peer, Progress, Store, disk, folders};

/// Those of the chosen plan and of a fallback.
const KEPT_LAYOUTS: usize = 2;
const KEPT_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
/// Left free for records, logs and the node's state.
const SPARE_BYTES: u64 = 256 << 10;
const GGUF_VOCABULARY: &str = "vocabulary.gguf";

/// What one rank needs of a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cut {
    model: Model,
    slices: Vec<(Weight, Slice)>,
    key: String,
    bytes: u64,
    layout: Layout,
}

/// What a rank reads. No process removes it while this lives.
pub struct RankFiles {
    pub weights: LocalModel,
    pub(crate) _in_use: InUse,
}

/// The finished shards of one model on this machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shards {
    pub model: Model,
    pub content: Content,
    /// Those for which they were cut, the last used first.
    pub layouts: Vec<Layout>,
    keys: Vec<String>,
}

/// Lies beside a shard.
#[derive(Serialize, Deserialize)]
struct Record {
    /// The tag with which the model was described.
    quantize: Option<String>,
    layout: Layout,
    finished: bool,
    /// Of the shard once it was safe on disk. Without a match it is checked against its journal.
    stamp: Option<String>,
}

impl Cut {
    /// `None` if the layout has no such rank or does not suit the model.
    pub fn new(model: &Model, layout: &Layout, rank: usize) -> Option<Self> {
        let slices = layout.slices(model, rank)?;
        let file = ShardFile::new(model, &slices).ok()?;
        let (key, layout) = (format!("{:016x}", file.key()), layout.clone());
        Some(Self { model: model.clone(), slices, key, bytes: file.bytes(), layout })
    }
}

impl Shards {
    pub fn has(&self, cut: &Cut) -> bool {
        self.keys.contains(&cut.key)
    }
}

fn record_of(shard: &Path) -> PathBuf {
    disk::with_suffix(shard, ".json")
}

fn finished(shard: &Path) -> Option<Record> {
    disk::read_json(&record_of(shard)).filter(|record: &Record| record.finished)
}

/// The journal's modification time is that of the shard's last use.
fn touch(shard: &Path) {
    let _ = File::open(partial::journal_of(shard)).and_then(|journal| journal.set_modified(SystemTime::now()));
}

fn last_use(shard: &Path) -> SystemTime {
    fs::metadata(partial::journal_of(shard)).and_then(|journal| journal.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Leaves one that a rank holds.
fn remove_if_idle(shard: &Path) -> Result<(), Error> {
    let Some(_lock) = File::open(shard).ok().filter(|file| file.try_lock().is_ok()) else { return Ok(()) };
    [record_of(shard), shard.to_owned(), partial::journal_of(shard)].iter().try_for_each(|path| disk::remove(path))
}

impl Shelf {
    /// Finished or not, the last used first.
    fn shard_files(&self) -> Vec<PathBuf> {
        let names = folders::files(&self.shards()).into_iter().filter(|name| name.ends_with(".shard"));
        let mut paths: Vec<PathBuf> = names.map(|name| self.shards().join(name)).collect();
        paths.sort_by_cached_key(|path| std::cmp::Reverse(last_use(path)));
        paths
    }

    pub(crate) fn shard_bytes(&self) -> u64 {
        self.shard_files().iter().map(|path| partial::bytes_at(path)).sum()
    }

    fn shard_content(&self) -> Option<Content> {
        disk::read_json(&self.shards().join("content.json"))
    }

    fn vocabulary(&self) -> PathBuf {
        let folder = self.shards().join("vocabulary");
        if self.is_checkpoint() { folder } else { folder.join(GGUF_VOCABULARY) }
    }

    fn quantize(&self, name: &ModelName) -> Option<String> {
        name.tag().filter(|_| self.is_checkpoint()).map(str::to_ascii_uppercase)
    }

    /// The caller holds the lock of the shards.
    fn prune(&self, is_kept: impl Fn(&Path) -> bool) -> Result<(), Error> {
        self.shard_files().iter().filter(|shard| !is_kept(shard)).try_for_each(|shard| remove_if_idle(shard))?;
        if self.shard_files().is_empty() { disk::remove(&self.shards()) } else { Ok(()) }
    }

    /// Makes way for the shard at `new`: only those of its layout and of the one used before it stay.
    fn prune_layouts(&self, new: &Path, layout: &Layout) -> Result<(), Error> {
        let mut layouts = vec![layout.clone()];
        for shard in self.shard_files().iter().filter(|shard| *shard != new) {
            let layout = disk::read_json(&record_of(shard)).map(|record: Record| record.layout);
            layouts.extend(layout.clone().filter(|layout| !layouts.contains(layout)));
            if !layout.is_some_and(|layout| layouts.iter().take(KEPT_LAYOUTS).any(|kept| *kept == layout)) {
                remove_if_idle(shard)?;
            }
        }
        Ok(())
    }

    fn rank_files(&self, shard: PathBuf) -> Option<RankFiles> {
        let mut in_use = self.hold();
        let lock = File::open(&shard).ok().filter(|file| disk::lock_as_reader(file) && shard.exists())?;
        touch(&shard);
        in_use.add(lock);
        Some(RankFiles { weights: LocalModel { path: shard, quantize: None }, _in_use: in_use })
    }

    /// A shard that covers the cut and has not changed since it was checked.
    fn ready_shard(&self, cut: &Cut) -> Option<RankFiles> {
        let is_ready = |shard: &PathBuf| {
            let stamp = finished(shard).and_then(|record| record.stamp);
            stamp.is_some_and(|stamp| disk::stamp(shard).ok() == Some(stamp))
                && Checkpoint::open(shard, None).is_ok_and(|shard| shard.covers(&cut.model, &cut.slices))
        };
        self.rank_files(self.shard_files().into_iter().find(is_ready)?)
    }
}

impl Store {
    fn shelf_with_shards(&self, name: &ModelName) -> Option<Shelf> {
        name.check().ok()?;
        self.0.shelves.pick(name, |shelf| shelf.shard_content().is_some()).ok()?
    }

    /// What the tokenizer of a rank with a shard opens.
    pub fn shard_vocabulary(&self, name: &ModelName) -> Option<PathBuf> {
        Some(self.shelf_with_shards(name)?.vocabulary())
    }

    pub fn shards(&self, name: &ModelName) -> Option<Shards> {
        let shelf = self.shelf_with_shards(name)?;
        let mut paths = shelf.shard_files();
        paths.retain(|path| finished(path).is_some_and(|record| record.quantize == shelf.quantize(name)));
        let model = paths.iter().find_map(|path| Checkpoint::open(path, None).ok())?.model().clone();
        let keys = paths.iter().filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned())).collect();
        let layouts = paths.iter().filter_map(|path| Some(finished(path)?.layout)).collect();
        Some(Shards { model, content: shelf.shard_content()?, layouts, keys })
    }

    /// A rank's shard of the model with this content: the one that is here, or else cut by one of the `peers`.
    pub async fn shard(
        &self,
        name: &ModelName,
        content: &Content,
        cut: &Cut,
        peers: Vec<Peer>,
        progress: &Progress,
    ) -> Result<RankFiles, Error> {
        name.check()?;
        if !is_hex(&cut.key, &[16]) {
            return Err(Error::InvalidName { text: cut.key.clone(), reason: "it names no shard" });
        }
        let (store, name, content, cut) = (self.clone(), name.clone(), content.clone(), cut.clone());
        let work = move |progress: &Progress| {
            let mut receiver = Receiver::new(&store, &name, Some(content.weights.clone()), peers, progress);
            store.obtain_shard(&name, &content, &cut, &mut receiver, progress)
        };
        progress.apart(work).await
    }

    fn obtain_shard(
        &self,
        name: &ModelName,
        content: &Content,
        cut: &Cut,
        receiver: &mut Receiver,
        progress: &Progress,
    ) -> Result<RankFiles, Error> {
        let is_current = |shelf: &Shelf| {
            let has_content = |own: Content| own.weights == content.weights && own.settings == content.settings;
            shelf.shard_content().is_some_and(has_content) && shelf.vocabulary().exists()
        };
        let current = self.shelf_with_shards(name).filter(is_current);
        if let Some(files) = current.as_ref().and_then(|shelf| shelf.ready_shard(cut)) {
            return Ok(files);
        }
        let shelf = match current {
            Some(shelf) => shelf,
            None => self.0.shelves.shelf(name, &receiver.index()?.manifest.variant()),
        };
        self.0.shelves.mark_format()?;
        let _lock = shelf.lock(Lock::Shards, progress, || shelf.shard_bytes())?;
        if !is_current(&shelf) {
            take_vocabulary(&shelf, name, content, receiver)?;
        }
        // A copy of a folder that has changed since must never stand in for it.
        if let Some(outdated) = shelf.whole().filter(|copy| copy.name.is_some() && copy.revision != content.weights) {
            shelf.clear_snapshot(&outdated)?;
            disk::remove(&shelf.manifest_path())?;
        }
        let path = shelf.shards().join(format!("{}.shard", cut.key));
        shelf.prune_layouts(&path, &cut.layout)?;
        self.make_room(name, cut.bytes.saturating_sub(partial::bytes_at(&path)))?;

        let mut record =
            Record { quantize: shelf.quantize(name), layout: cut.layout.clone(), finished: false, stamp: None };
        disk::write_json(&record_of(&path), &record)?;
        let mut partial = Partial::open(&path, cut.bytes, progress)?;
        progress.set(partial.filled(), cut.bytes);
        let item = Item::Shard { slices: cut.slices.clone(), key: cut.key.clone() };
        receiver.fill(&item, &mut partial, None)?;
        // Taken now: the thread below may start late, and must not vouch for a change made until then.
        let stamp = disk::stamp(&path).map_err(Error::disk(&path))?;
        record.finished = true;
        disk::write_json(&record_of(&path), &record)?;
        let files = shelf.rank_files(path).ok_or_else(|| Error::Vanished { model: name.to_string() })?;
        // The rank loads from memory meanwhile. If the power fails first, the journal shows what is missing.
        let _ = std::thread::Builder::new().spawn(move || {
            if partial.sync().is_ok() && disk::stamp(partial.path()).is_ok_and(|now| now == stamp) {
                let _ = disk::write_json(&record_of(partial.path()), &Record { stamp: Some(stamp), ..record });
            }
        });
        Ok(files)
    }

    /// A whole copy makes them needless.
    pub(crate) fn drop_idle_shards(&self, shelf: &Shelf) -> Result<(), Error> {
        shelf.try_lock(Lock::Shards)?.map_or(Ok(()), |_lock| shelf.prune(|_| false))
    }

    /// Removes the shards that no rank has used for 30 days.
    pub fn drop_old_shards(&self) -> Result<(), Error> {
        for (_, shelf) in self.0.shelves.all().iter().filter(|(_, shelf)| shelf.shards().exists()) {
            if let Some(_lock) = shelf.try_lock(Lock::Shards)? {
                shelf.prune(|shard| last_use(shard).elapsed().unwrap_or_default() < KEPT_UNUSED)?;
            }
        }
        Ok(())
    }

    /// Checks that the disk has room for `needed` more bytes. If removing idle shards makes it, the oldest go.
    pub(crate) fn make_room(&self, name: &ModelName, needed: u64) -> Result<(), Error> {
        let free = || self.space().map_or(u64::MAX, |space| space.free_bytes);
        let with_spare = needed.saturating_add(SPARE_BYTES);
        let fits = |freed: u64| needed == 0 || with_spare <= free().saturating_add(freed);
        if fits(0) {
            return Ok(());
        }
        let is_idle =
            |shard: &PathBuf| finished(shard).is_some() && File::open(shard).is_ok_and(|file| file.try_lock().is_ok());
        let shelves = self.0.shelves.all();
        let mut idle: Vec<PathBuf> =
            shelves.iter().flat_map(|(_, shelf)| shelf.shard_files()).filter(is_idle).collect();
        idle.sort_by_cached_key(|shard| last_use(shard));
        if fits(idle.iter().map(|shard| partial::bytes_at(shard)).sum()) {
            idle.iter().take_while(|_| !fits(0)).try_for_each(|shard| remove_if_idle(shard))?;
        }
        let (model, path) = (name.to_string(), self.0.shelves.root.clone());
        if fits(0) { Ok(()) } else { Err(Error::NoRoom { model, path, needed: with_spare, free: free() }) }
    }
}

/// Gets what rank 0 needs beside its weights, and notes whose shards the shelf holds. Those of other weights go.
fn take_vocabulary(shelf: &Shelf, name: &ModelName, content: &Content, receiver: &mut Receiver) -> Result<(), Error> {
    if shelf.shard_content().is_none_or(|own| own.weights != content.weights) {
        disk::remove(&shelf.shards())?;
    }
    let (index, folder): (Index, _) = (receiver.index()?, shelf.shards().join("vocabulary"));
    disk::write_json(&shelf.shards_manifest_path(), &index.manifest.clone().for_copy_of(name))?;
    let draft = disk::with_suffix(&folder, ".draft");
    disk::remove(&draft)?;
    match index.manifest.variant() {
        Variant::Gguf(_) => disk::write_safely(&draft.join(GGUF_VOCABULARY), &receiver.bytes(&Item::Vocabulary)?)?,
        Variant::Checkpoint => {
            let is_needed = |file: &&String| !variant::is_weights(file) && *file != variant::WEIGHT_INDEX;
            for file in index.manifest.files.keys().filter(is_needed) {
                disk::write_safely(&draft.join(file), &receiver.bytes(&Item::File(file.clone()))?)?;
            }
        }
    }
    disk::remove(&folder)?;
    disk::move_file(&draft, &folder)?;
    disk::write_json(&shelf.shards().join("content.json"), content)
}
