//! The shards that ranks on this machine have taken from other nodes, and how long they are kept.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use pyrosome_checkpoint::{Checkpoint, Layout, Model, Problem, ShardFile, Slice, Weight};
use serde::{Deserialize, Serialize};

use crate::entries::{InUse, Lock, StoreEntry};
use crate::hash::is_hex;
use crate::partial::{self, Partial};
use crate::peer::{Item, Receiver};
use crate::vocabulary::Condition;
use crate::{Content, Error, LocalModel, ModelName, Peer, Progress, Stamp, Store, disk};

/// Those of the chosen plan and of a fallback.
const KEPT_LAYOUTS: usize = 2;
const KEPT_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
/// Left free for records, logs and the node's state.
const SPARE_BYTES: u64 = 256 << 10;

/// What one rank needs of a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cut {
    model: Model,
    slices: Vec<(Weight, Slice)>,
    key: String,
    bytes: u64,
    layout: Layout,
    /// Only rank 0 does.
    reads_vocabulary: bool,
}

/// What a rank reads. No process removes it while this lives.
pub struct RankFiles {
    pub weights: LocalModel,
    /// Other programs can still change the files. What was read counts only if this is current afterwards.
    pub stamp: Stamp,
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
    has_vocabulary: bool,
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
        let (key, layout) = (key_of(&file), layout.clone());
        Some(Self { model: model.clone(), slices, key, bytes: file.bytes(), layout, reads_vocabulary: rank == 0 })
    }
}

impl Shards {
    pub fn has(&self, cut: &Cut) -> bool {
        self.keys.contains(&cut.key) && (self.has_vocabulary || !cut.reads_vocabulary)
    }
}

fn key_of(file: &ShardFile) -> String {
    format!("{:016x}", file.key())
}

fn record_of(shard: &Path) -> PathBuf {
    disk::with_suffix(shard, ".json")
}

fn finished(shard: &Path) -> Result<Option<Record>, Error> {
    Ok(disk::read_json(&record_of(shard))?.filter(|record: &Record| record.finished))
}

/// `None` if it is damaged.
fn open_shard(shard: &Path) -> Result<Option<Checkpoint>, Error> {
    match Checkpoint::open(shard, None) {
        Err(pyrosome_checkpoint::Error { problem: Problem::Unreadable(cause), .. }) => disk::present(shard, Err(cause)),
        opened => Ok(opened.ok()),
    }
}

/// Keeps a shard from being removed. `None` if it is gone already.
fn lock_shard(shard: &Path) -> Result<Option<File>, Error> {
    let Some(lock) = disk::present(shard, File::open(shard))? else { return Ok(None) };
    disk::lock_as_reader(&lock, shard)?;
    Ok(disk::metadata(shard)?.map(|_| lock))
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

impl StoreEntry {
    /// Finished or not, the last used first.
    fn shard_files(&self) -> Result<Vec<PathBuf>, Error> {
        let names = disk::list(&self.shards())?.files.into_iter().filter(|name| name.ends_with(".shard"));
        let mut paths: Vec<PathBuf> = names.map(|name| self.shards().join(name)).collect();
        paths.sort_by_cached_key(|path| std::cmp::Reverse(last_use(path)));
        Ok(paths)
    }

    /// As far as they can be told.
    pub(crate) fn shard_bytes(&self) -> u64 {
        self.shard_files().iter().flatten().map(|path| partial::bytes_at(path)).sum()
    }

    fn quantize(&self, name: &ModelName) -> Option<String> {
        name.tag().filter(|_| self.is_checkpoint()).map(str::to_ascii_uppercase)
    }

    /// The caller holds the lock of the shards.
    fn prune(&self, is_kept: impl Fn(&Path) -> bool) -> Result<(), Error> {
        self.shard_files()?.iter().filter(|shard| !is_kept(shard)).try_for_each(|shard| remove_if_idle(shard))?;
        if self.shard_files()?.is_empty() { disk::remove(&self.shards()) } else { Ok(()) }
    }

    /// Makes way for the shard at `new`: only those of its layout and of the one used before it stay.
    fn prune_layouts(&self, new: &Path, layout: &Layout) -> Result<(), Error> {
        let mut layouts = vec![layout.clone()];
        for shard in self.shard_files()?.iter().filter(|shard| *shard != new) {
            let layout = disk::read_json(&record_of(shard))?.map(|record: Record| record.layout);
            layouts.extend(layout.clone().filter(|layout| !layouts.contains(layout)));
            if !layout.is_some_and(|layout| layouts.iter().take(KEPT_LAYOUTS).any(|kept| *kept == layout)) {
                remove_if_idle(shard)?;
            }
        }
        Ok(())
    }

    fn rank_files(&self, shard: PathBuf, lock: File) -> Result<RankFiles, Error> {
        let (mut in_use, stamp) = (self.hold()?, Stamp::of(vec![shard.clone()])?);
        touch(&shard);
        in_use.add(lock);
        Ok(RankFiles { weights: LocalModel { path: shard, quantize: None }, stamp, _in_use: in_use })
    }

    /// A shard that covers the cut and has not changed since it was checked.
    fn ready_shard(&self, cut: &Cut) -> Result<Option<RankFiles>, Error> {
        for shard in self.shard_files()? {
            let Some(checked) = finished(&shard)?.and_then(|record| record.stamp) else { continue };
            if open_shard(&shard)?.is_some_and(|shard| shard.covers(&cut.model, &cut.slices))
                && let Some(lock) = lock_shard(&shard)?
                && disk::present(&shard, disk::stamp(&shard))? == Some(checked)
            {
                return self.rank_files(shard, lock).map(Some);
            }
        }
        Ok(None)
    }

    /// A shard that covers the cut under another name than `own`, if it still matches its journal. It cannot be
    /// mended, since peers send only the bytes of `own`.
    fn recheck_shards(&self, cut: &Cut, own: &Path, progress: &Progress) -> Result<Option<RankFiles>, Error> {
        for shard in self.shard_files()?.into_iter().filter(|shard| shard != own) {
            let Some(record) = finished(&shard)? else { continue };
            let covers = open_shard(&shard)?.is_some_and(|shard| shard.covers(&cut.model, &cut.slices));
            let has_journal = disk::metadata(&partial::journal_of(&shard))?.is_some();
            let Some(bytes) = disk::known_size(&shard).filter(|_| covers && has_journal) else { continue };
            let stamp = disk::present(&shard, disk::stamp(&shard))?;
            if Partial::open(&shard, bytes, progress)?.filled() == bytes {
                disk::write_json(&record_of(&shard), &Record { stamp, ..record })?;
            } else {
                remove_if_idle(&shard)?;
            }
        }
        self.ready_shard(cut)
    }
}

impl Store {
    pub(crate) fn entry_with_shards(&self, name: &ModelName) -> Result<Option<StoreEntry>, Error> {
        name.check()?;
        match self.0.entries.pick(name, |entry| Ok(entry.shard_content()?.is_some())) {
            Err(Error::TagNeeded { .. }) => Ok(None),
            entry => entry,
        }
    }

    pub fn shards(&self, name: &ModelName) -> Result<Option<Shards>, Error> {
        let Some(entry) = self.entry_with_shards(name)? else { return Ok(None) };
        let (mut model, mut keys, mut layouts) = (None, Vec::new(), Vec::new());
        for path in entry.shard_files()? {
            let Some(record) = finished(&path)?.filter(|record| record.quantize == entry.quantize(name)) else {
                continue;
            };
            // Not by its name, which is that of its header as the version that wrote it spelled it.
            let Some(shard) = open_shard(&path)? else { continue };
            keys.extend(ShardFile::new(shard.model(), &shard.slices()).ok().map(|file| key_of(&file)));
            model.get_or_insert_with(|| shard.model().clone());
            layouts.push(record.layout);
        }
        let (described, has_vocabulary) =
            (model.zip(entry.shard_content()?), entry.vocabulary_condition()? != Condition::Damaged);
        Ok(described.map(|(model, content)| Shards { model, content, layouts, keys, has_vocabulary }))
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
        let can_fetch = receiver.has_peers();
        let is_current = |entry: &StoreEntry| -> Result<bool, Error> {
            let is_trusted =
                |condition| condition == Condition::Sound || condition == Condition::Unchecked && !can_fetch;
            Ok(entry.shard_content()?.is_some_and(|own| own.is_same(content))
                && (!cut.reads_vocabulary || is_trusted(entry.vocabulary_condition()?)))
        };
        let entry = match self.entry_with_shards(name)? {
            Some(entry) if is_current(&entry)? => match entry.ready_shard(cut)? {
                Some(files) => return Ok(files),
                None => entry,
            },
            _ => self.0.entries.entry(name, &receiver.index()?.manifest.variant())?,
        };
        self.0.entries.mark_format()?;
        let _lock = entry.lock(Lock::Shards, progress, || entry.shard_bytes())?;
        if !is_current(&entry)? {
            entry.take_vocabulary(name, content, receiver)?;
        }
        if let Some(files) = entry.ready_shard(cut)? {
            return Ok(files);
        }
        // A copy of a folder that has changed since must never stand in for it.
        if let Some(outdated) = entry.whole()?.filter(|copy| !copy.is_from_hub() && copy.revision != content.weights) {
            entry.clear_snapshot(&outdated)?;
            disk::remove(&entry.manifest_path())?;
        }
        let path = entry.shards().join(format!("{}.shard", cut.key));
        if let Some(files) = entry.recheck_shards(cut, &path, progress)? {
            return Ok(files);
        }
        entry.prune_layouts(&path, &cut.layout)?;
        // No hash covers a whole shard, so nothing but its journal can vouch for it.
        if disk::metadata(&partial::journal_of(&path))?.is_none() {
            disk::remove(&path)?;
        }
        // From here on, making room for this shard or another cannot take it.
        drop(disk::open(&path)?);
        let lock = lock_shard(&path)?.ok_or_else(|| Error::Vanished { model: name.to_string() })?;
        self.make_room(name, cut.bytes.saturating_sub(partial::bytes_at(&path)))?;

        let mut record =
            Record { quantize: entry.quantize(name), layout: cut.layout.clone(), finished: false, stamp: None };
        disk::write_json(&record_of(&path), &record)?;
        let mut partial = Partial::open(&path, cut.bytes, progress)?;
        progress.set(partial.filled(), cut.bytes);
        let item = Item::Shard { slices: cut.slices.clone(), key: cut.key.clone() };
        receiver.fill(&item, &mut partial, None)?;
        // Taken now: the thread below may start late, and must not vouch for a change made until then.
        let stamp = disk::stamp(&path).map_err(Error::disk(&path))?;
        record.finished = true;
        disk::write_json(&record_of(&path), &record)?;
        let files = entry.rank_files(path, lock)?;
        // The rank loads from memory meanwhile. If the power fails first, the journal shows what is missing.
        let _ = std::thread::Builder::new().spawn(move || {
            if partial.sync().is_ok() && disk::stamp(partial.path()).is_ok_and(|now| now == stamp) {
                let _ = disk::write_json(&record_of(partial.path()), &Record { stamp: Some(stamp), ..record });
            }
        });
        Ok(files)
    }

    /// A whole copy makes them needless.
    pub(crate) fn drop_idle_shards(&self, entry: &StoreEntry) -> Result<(), Error> {
        entry.try_lock(Lock::Shards)?.map_or(Ok(()), |_lock| entry.prune(|_| false))
    }

    /// Removes the shards that no rank has used for 30 days.
    pub fn drop_old_shards(&self) -> Result<(), Error> {
        for (_, entry) in self.0.entries.all()?.iter().filter(|(_, entry)| entry.shards().exists()) {
            if let Some(_lock) = entry.try_lock(Lock::Shards)? {
                entry.prune(|shard| last_use(shard).elapsed().unwrap_or_default() < KEPT_UNUSED)?;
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
        let is_idle = |shard: &PathBuf| {
            matches!(finished(shard), Ok(Some(_))) && File::open(shard).is_ok_and(|file| file.try_lock().is_ok())
        };
        let mut idle = Vec::new();
        for (_, entry) in self.0.entries.all()? {
            idle.extend(entry.shard_files()?.into_iter().filter(is_idle));
        }
        idle.sort_by_cached_key(|shard| last_use(shard));
        if fits(idle.iter().map(|shard| partial::bytes_at(shard)).sum()) {
            idle.iter().take_while(|_| !fits(0)).try_for_each(|shard| remove_if_idle(shard))?;
        }
        let (model, path) = (name.to_string(), self.0.entries.root.clone());
        if fits(0) { Ok(()) } else { Err(Error::NoRoom { model, path, needed: with_spare, free: free() }) }
    }
}
