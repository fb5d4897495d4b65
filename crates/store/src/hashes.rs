//! The chunk hashes of files on this machine. Each file is read once, and again only when it has changed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, TryLockError};

use serde::{Deserialize, Serialize};

use crate::hash::{self, CHUNK, fingerprint, of_chunk, of_chunks};
use crate::manifest::StoredFile;
use crate::{Error, disk, lock};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Of the file when it was read. Empty once the record is in doubt.
    stamp: String,
    pub file: StoredFile,
    pub chunks: Vec<u64>,
}

pub(crate) struct Hashes {
    folder: PathBuf,
    /// The records that a full or read-only disk did not take.
    unsaved: Mutex<HashMap<PathBuf, Record>>,
    /// By file, so that requests that come together share the work.
    readers: Mutex<HashMap<PathBuf, Arc<Reader>>>,
}

#[derive(Default)]
struct Reader {
    turn: Mutex<()>,
    /// Those who wait show it as their own progress.
    bytes_read: AtomicU64,
}

impl Hashes {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, unsaved: Mutex::default(), readers: Mutex::default() }
    }

    fn place(&self, path: &Path) -> PathBuf {
        self.folder.join(format!("{}.json", fingerprint(path.as_os_str().as_encoded_bytes())))
    }

    /// What the file held when it was last read. Without a record it is only read again.
    pub(crate) fn last(&self, path: &Path) -> Option<Record> {
        let record = lock(&self.unsaved).get(path).cloned().or_else(|| disk::read_json(&self.place(path)).ok()?)?;
        (record.chunks.len() as u64 == record.file.size.div_ceil(CHUNK)).then_some(record)
    }

    /// The record, if the file has not changed since and was then found to be `expected`.
    pub(crate) fn known(&self, path: &Path, expected: Option<&StoredFile>) -> Option<Record> {
        let (record, stamp) = (self.last(path)?, disk::stamp(path).ok()?);
        (record.stamp == stamp && expected.is_none_or(|expected| *expected == record.file)).then_some(record)
    }

    /// The record, from reading the file if need be. `None` if the file is not the `expected` one.
    /// `advance` is told of the bytes as they are read, and its error also ends the wait for another reader.
    pub(crate) fn learn(
        &self,
        path: &Path,
        expected: Option<&StoredFile>,
        advance: impl Fn(u64) -> Result<(), Error>,
    ) -> Result<Option<Record>, Error> {
        let reader = lock(&self.readers).entry(path.to_owned()).or_default().clone();
        let mut seen = reader.bytes_read.load(Ordering::Relaxed);
        let _turn = loop {
            match reader.turn.try_lock() {
                Ok(turn) => break turn,
                Err(TryLockError::Poisoned(turn)) => break turn.into_inner(),
                Err(TryLockError::WouldBlock) => {
                    let now = reader.bytes_read.load(Ordering::Relaxed);
                    advance(now - std::mem::replace(&mut seen, now))?;
                    std::thread::sleep(disk::LOCK_POLL);
                }
            }
        };
        if let Some(record) = self.known(path, expected) {
            return Ok(Some(record));
        }
        if let Some(expected) = expected
            && disk::size_of_file(path)? != Some(expected.size)
        {
            return Ok(None);
        }
        let record = read(path, expected, |bytes| {
            reader.bytes_read.fetch_add(bytes, Ordering::Relaxed);
            advance(bytes)
        })?;
        if expected.is_some_and(|expected| *expected != record.file) {
            return Ok(None);
        }
        self.save(path, &record);
        Ok(Some(record))
    }

    /// Notes the hashes of a file that has just been written and checked.
    pub(crate) fn note(&self, path: &Path, file: StoredFile, chunks: Vec<u64>) -> Result<(), Error> {
        self.save(path, &Record { stamp: disk::stamp(path).map_err(Error::disk(path))?, file, chunks });
        Ok(())
    }

    /// Has the file read again before it is next trusted.
    pub(crate) fn doubt(&self, path: &Path) {
        if let Some(record) = self.last(path) {
            self.save(path, &Record { stamp: String::new(), ..record });
        }
    }

    pub(crate) fn forget(&self, path: &Path) -> Result<(), Error> {
        lock(&self.unsaved).remove(path);
        disk::remove(&self.place(path))
    }

    fn save(&self, path: &Path, record: &Record) {
        match disk::write_json(&self.place(path), record) {
            Ok(()) => lock(&self.unsaved).remove(path),
            Err(_) => lock(&self.unsaved).insert(path.to_owned(), record.clone()),
        };
    }
}

/// Its `file` has a hash of the same kind as the `expected` one.
fn read(
    path: &Path,
    expected: Option<&StoredFile>,
    advance: impl Fn(u64) -> Result<(), Error>,
) -> Result<Record, Error> {
    let stamp = disk::stamp(path).map_err(Error::disk(path))?;
    let mut file = File::open(path).map_err(Error::disk(path))?;
    let size = file.metadata().map_err(Error::disk(path))?.len();
    let mut whole = expected.and_then(|expected| hash::start_as_hub(&expected.hash, size));
    let (mut chunks, mut bytes) = (Vec::new(), vec![0; CHUNK.min(size) as usize]);
    for start in (0..size).step_by(CHUNK as usize) {
        let chunk = &mut bytes[..CHUNK.min(size - start) as usize];
        file.read_exact(chunk).map_err(Error::disk(path))?;
        whole.iter_mut().for_each(|whole| whole.update(chunk));
        chunks.push(of_chunk(chunk));
        advance(chunk.len() as u64)?;
    }
    if disk::stamp(path).map_err(Error::disk(path))? != stamp {
        return Err(Error::disk(path)(io::Error::other("it changed while it was read")));
    }
    let hash = whole.map_or_else(|| of_chunks(size, &chunks), hash::finish);
    Ok(Record { stamp, file: StoredFile { size, hash }, chunks })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_for_another_reader_can_be_cancelled() {
        let folder = tempfile::tempdir().unwrap();
        let (hashes, path) = (Hashes::new(folder.path().into()), folder.path().join("weights"));
        std::fs::write(&path, "weights").unwrap();
        let meanwhile = |_| {
            assert!(matches!(hashes.learn(&path, None, |_| Err(Error::Cancelled)), Err(Error::Cancelled)));
            Ok(())
        };
        assert_eq!(hashes.learn(&path, None, meanwhile).unwrap().unwrap().file.size, 7);
    }
}
