//! A file on its way, filled in any order.
//!
//! Its journal has 16 bytes for each chunk: how many of the chunk's bytes are there, and their hash, both little-endian.
//! An entry is written after its bytes and checked against them on opening. So a killed process loses nothing, and a
//! power cut or a damaged disk costs only the chunks that it hit.

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hasher;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use crate::hash::{CHUNK, of_chunk};
use crate::{Activity, Error, Progress, disk};

const ENTRY_BYTES: usize = 16;

#[derive(Clone, Copy, Default)]
struct Entry {
    filled: u64,
    hash: u64,
}

impl Entry {
    fn to_bytes(self) -> [u8; ENTRY_BYTES] {
        (u128::from(self.hash) << 64 | u128::from(self.filled)).to_le_bytes()
    }

    fn from_bytes(bytes: &[u8; ENTRY_BYTES]) -> Self {
        let both = u128::from_le_bytes(*bytes);
        Self { filled: both as u64, hash: (both >> 64) as u64 }
    }
}

pub(crate) struct Partial {
    path: PathBuf,
    file: File,
    journal: File,
    size: u64,
    entries: Vec<Entry>,
    /// By chunk, for those that are being filled.
    hashers: HashMap<usize, XxHash3_64>,
}

pub(crate) fn journal_of(path: &Path) -> PathBuf {
    disk::with_suffix(path, ".journal")
}

fn read_journal(path: &Path) -> Result<Option<Vec<Entry>>, Error> {
    Ok(disk::read(&journal_of(path))?.map(|bytes| bytes.as_chunks().0.iter().map(Entry::from_bytes).collect()))
}

/// How much of a file has arrived, without checking it.
pub(crate) fn bytes_at(path: &Path) -> u64 {
    let Some(length) = disk::known_size(path) else { return 0 };
    let journal = read_journal(path).ok().flatten();
    journal.map_or(length, |entries| entries.iter().map(|entry| entry.filled.min(CHUNK)).sum())
}

/// Notes what the chunks of a damaged file should be, so that opening it keeps the good ones.
pub(crate) fn expect(path: &Path, size: u64, chunks: &[u64]) -> Result<(), Error> {
    let entry = |(index, &hash): (usize, &u64)| Entry { filled: length_of(size, index), hash }.to_bytes();
    disk::replace(&journal_of(path), &chunks.iter().enumerate().flat_map(entry).collect::<Vec<u8>>())
}

fn length_of(size: u64, chunk: usize) -> u64 {
    size.saturating_sub(chunk as u64 * CHUNK).min(CHUNK)
}

impl Partial {
    pub(crate) fn open(path: &Path, size: u64, progress: &Progress) -> Result<Self, Error> {
        let (claims, file) = (read_journal(path)?, disk::open(path)?);
        let length = file.metadata().map_err(Error::disk(path))?.len();
        if length > size {
            file.set_len(size).map_err(Error::disk(path))?;
        }
        let (mut entries, mut bytes) = (vec![Entry::default(); size.div_ceil(CHUNK) as usize], Vec::new());
        for (index, entry) in entries.iter_mut().enumerate() {
            let claim = claims.as_ref().map(|claims| claims.get(index).copied().unwrap_or_default());
            // Without a journal it is the start of the file, which the hash of the whole will judge.
            let filled = claim.map_or(length_of(length, index), |claim| claim.filled).min(length_of(size, index));
            if filled > 0 {
                progress.turn_to(Activity::Checking);
                progress.go_on()?;
                bytes.resize(filled as usize, 0);
                let hash = file.read_exact_at(&mut bytes, index as u64 * CHUNK).ok().map(|()| of_chunk(&bytes));
                let hash = hash.filter(|hash| claim.is_none_or(|claim| claim.hash == *hash));
                *entry = hash.map_or_else(Entry::default, |hash| Entry { filled, hash });
            }
        }
        let journal = disk::open(&journal_of(path))?;
        let partial = Self { path: path.to_owned(), file, journal, size, entries, hashers: HashMap::new() };
        partial.write_journal()?;
        Ok(partial)
    }

    /// It takes all its room now, so that it can still be kept when the disk fills.
    fn write_journal(&self) -> Result<(), Error> {
        let bytes: Vec<u8> = self.entries.iter().flat_map(|entry| entry.to_bytes()).collect();
        let written = self.journal.write_all_at(&bytes, 0).and_then(|()| self.journal.set_len(bytes.len() as u64));
        written.map_err(Error::disk(&self.path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn filled(&self) -> u64 {
        self.entries.iter().map(|entry| entry.filled).sum()
    }

    /// The missing bytes among the chunks that `range` touches.
    pub(crate) fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let mut gaps: Vec<Range<u64>> = Vec::new();
        for index in (range.start / CHUNK) as usize..range.end.min(self.size).div_ceil(CHUNK) as usize {
            let start = index as u64 * CHUNK;
            let gap = start + self.entries[index].filled..start + length_of(self.size, index);
            match gaps.last_mut() {
                _ if gap.is_empty() => {}
                Some(last) if last.end == gap.start => last.end = gap.end,
                _ => gaps.push(gap),
            }
        }
        gaps
    }

    /// Takes the bytes at `offset`, up to which their chunk is filled already. Gives how many of them were new.
    pub(crate) fn write(&mut self, mut offset: u64, mut bytes: &[u8]) -> Result<u64, Error> {
        let mut added = 0;
        while !bytes.is_empty() && offset < self.size {
            let (index, within) = ((offset / CHUNK) as usize, offset % CHUNK);
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min((length_of(self.size, index) - within) as usize));
            let known = self.entries[index].filled.checked_sub(within);
            if let Some(new) = known.and_then(|known| piece.get(known as usize..)).filter(|new| !new.is_empty()) {
                self.append(index, new)?;
                added += new.len() as u64;
            }
            offset += piece.len() as u64;
        }
        Ok(added)
    }

    fn append(&mut self, index: usize, bytes: &[u8]) -> Result<(), Error> {
        let (start, filled) = (index as u64 * CHUNK, self.entries[index].filled);
        let mut hasher = match self.hashers.remove(&index) {
            Some(hasher) => hasher,
            None => {
                let (mut hasher, mut earlier) = (XxHash3_64::new(), vec![0; filled as usize]);
                self.file.read_exact_at(&mut earlier, start).map_err(Error::disk(&self.path))?;
                hasher.write(&earlier);
                hasher
            }
        };
        self.file.write_all_at(bytes, start + filled).map_err(Error::disk(&self.path))?;
        hasher.write(bytes);
        self.note(index, Entry { filled: filled + bytes.len() as u64, hash: hasher.finish() })?;
        if self.entries[index].filled < length_of(self.size, index) {
            self.hashers.insert(index, hasher);
        }
        Ok(())
    }

    /// Takes a whole chunk whose hash has been checked. Gives how many of its bytes were new.
    pub(crate) fn put(&mut self, index: usize, bytes: &[u8], hash: u64) -> Result<u64, Error> {
        let (before, filled) = (self.entries[index].filled, bytes.len() as u64);
        self.file.write_all_at(bytes, index as u64 * CHUNK).map_err(Error::disk(&self.path))?;
        self.hashers.remove(&index);
        self.note(index, Entry { filled, hash }).map(|()| filled.saturating_sub(before))
    }

    fn note(&mut self, index: usize, entry: Entry) -> Result<(), Error> {
        self.journal.write_all_at(&entry.to_bytes(), (index * ENTRY_BYTES) as u64).map_err(Error::disk(&self.path))?;
        self.entries[index] = entry;
        Ok(())
    }

    /// Forgets the chunks for which `is_right`, given their number and hash, says no.
    pub(crate) fn retain(&mut self, is_right: impl Fn(usize, u64) -> bool) -> Result<(), Error> {
        for (index, entry) in self.entries.iter_mut().enumerate().filter(|(index, entry)| !is_right(*index, entry.hash))
        {
            *entry = Entry::default();
            self.hashers.remove(&index);
        }
        self.write_journal()
    }

    pub(crate) fn chunk_hashes(&self) -> Vec<u64> {
        self.entries.iter().map(|entry| entry.hash).collect()
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.file.sync_all().map_err(Error::disk(&self.path))
    }
}
