//! Reading a model's files so that every byte is checked against the published hash of its chunk.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use pyrosome_checkpoint::Files;

use crate::found::Found;
use crate::hash::{CHUNK, of_chunk};
use crate::manifest::Index;
use crate::{Store, lock};

/// A slice is read together with at most its scales and zero points.
const CACHED_CHUNKS: usize = 4;

pub(super) struct Verified {
    store: Store,
    /// The size and chunk hashes of each.
    files: BTreeMap<PathBuf, (u64, Vec<u64>)>,
    /// The last used first.
    cache: Mutex<VecDeque<(PathBuf, u64, Vec<u8>)>>,
}

impl Verified {
    pub(super) fn new(store: &Store, found: &Found, index: &Index) -> Self {
        let file = |(name, path): (&String, &PathBuf)| {
            (path.clone(), (index.manifest.files[name].size, index.chunks[name].clone()))
        };
        Self { store: store.clone(), files: found.files.iter().map(file).collect(), cache: Mutex::default() }
    }

    /// Makes `bytes` the chunk with this number, and gives its hash.
    pub(super) fn read_chunk(&self, path: &Path, number: u64, bytes: &mut Vec<u8>) -> io::Result<u64> {
        let (size, hashes) = self.files.get(path).ok_or(io::ErrorKind::NotFound)?;
        let &hash = hashes.get(number as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        bytes.resize(CHUNK.min(size - number * CHUNK) as usize, 0);
        File::open(path)?.read_exact_at(bytes, number * CHUNK)?;
        if of_chunk(bytes) != hash {
            self.store.0.hashes.doubt(path);
            return Err(io::Error::other(format!("MiB {number} of {} has changed on its disk", path.display())));
        }
        Ok(hash)
    }
}

impl Files for Verified {
    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        Ok(self.files.keys().filter_map(|path| Some(path.strip_prefix(folder).ok()?.to_str()?.to_owned())).collect())
    }

    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(self.files.get(path).ok_or(io::ErrorKind::NotFound)?.0)
    }

    fn read_at(&self, path: &Path, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
        let mut cache = lock(&self.cache);
        while !bytes.is_empty() {
            let number = offset / CHUNK;
            let is_it = |(file, chunk, _): &(PathBuf, u64, _)| *chunk == number && file.as_os_str() == path.as_os_str();
            match cache.iter().position(is_it) {
                Some(place) => cache.make_contiguous()[..=place].rotate_right(1),
                None => {
                    let oldest = if cache.len() == CACHED_CHUNKS { cache.pop_back() } else { None };
                    let mut chunk = oldest.unwrap_or_default().2;
                    self.read_chunk(path, number, &mut chunk)?;
                    cache.push_front((path.to_owned(), number, chunk));
                }
            }
            let rest = cache[0].2.get((offset % CHUNK) as usize..).filter(|rest| !rest.is_empty());
            let rest = rest.ok_or(io::ErrorKind::UnexpectedEof)?;
            let taken = rest.len().min(bytes.len());
            bytes[..taken].copy_from_slice(&rest[..taken]);
            (bytes, offset) = (&mut bytes[taken..], offset + taken as u64);
        }
        Ok(())
    }
}
