//! Reads boxes of bytes from a model's files.

use crate::{Error, Files, Problem};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A disk reads whole pages, so skipping less than one only adds a system call.
const SMALLEST_GAP: usize = 4096;
const MAX_THREADS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    pub file: usize,
    pub offset: u64,
}

/// A model's files. They are open only while they are read, since macOS lets a process have 256.
pub(crate) struct Storage {
    paths: Vec<PathBuf>,
    /// What reads them, if not the disk.
    files: Option<Arc<dyn Files + Send + Sync>>,
    pub threads: usize,
    bytes_read: AtomicU64,
}

impl Storage {
    pub fn new(paths: Vec<PathBuf>, files: Option<Arc<dyn Files + Send + Sync>>) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        Self { paths, files, threads, bytes_read: AtomicU64::new(0) }
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }
}

/// Evenly spaced rows, counted through all matrices of a tensor. There is at least one.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

impl Rows {
    pub fn get(self, index: usize) -> usize {
        self.first + index * self.step
    }
}

pub(crate) struct Reader<'s> {
    storage: &'s Storage,
    open: BTreeMap<usize, File>,
    /// Codes on their way to a conversion.
    pub scratch: Vec<u8>,
}

impl<'s> Reader<'s> {
    pub fn new(storage: &'s Storage) -> Self {
        Self { storage, open: BTreeMap::new(), scratch: Vec::new() }
    }

    pub fn fill(&mut self, file: usize, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let path = &self.storage.paths[file];
        let result = match (&self.storage.files, self.open.entry(file)) {
            (Some(files), _) => files.read_at(path, offset, bytes),
            (None, Entry::Occupied(open)) => open.get().read_exact_at(bytes, offset),
            (None, Entry::Vacant(slot)) => {
                File::open(path).and_then(|open| slot.insert(open).read_exact_at(bytes, offset))
            }
        };
        result.map_err(|error| Problem::from(error).at(path))
    }

    /// Replaces `bytes` with `part` of each of `rows`, in a table at `position` whose rows have `row_bytes`.
    pub(super) fn read(
        &mut self,
        position: Position,
        row_bytes: usize,
        part: Range<usize>,
        rows: Rows,
        bytes: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let (width, pitch) = (part.len(), rows.step * row_bytes);
        let start = position.offset + (rows.first * row_bytes + part.start) as u64;
        if pitch - width < SMALLEST_GAP {
            bytes.resize((rows.count - 1) * pitch + width, 0);
            self.fill(position.file, start, bytes)?;
            if pitch != width {
                (1..rows.count).for_each(|row| bytes.copy_within(row * pitch..row * pitch + width, row * width));
                bytes.truncate(rows.count * width);
            }
        } else {
            bytes.resize(rows.count * width, 0);
            for (row, bytes) in bytes.chunks_mut(width).enumerate() {
                self.fill(position.file, start + (row * pitch) as u64, bytes)?;
            }
        }
        self.storage.bytes_read.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Ok(())
    }
}
