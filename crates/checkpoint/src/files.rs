//! Where headers come from: this machine's disk, or anything else that reads by range.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Files with sizes and ranged reads. The parts of one model differ only in the last component of their paths.
pub trait Files {
    /// Fails with `ErrorKind::NotFound` if there is no such file.
    fn size(&self, path: &Path) -> io::Result<u64>;

    /// Fills `bytes`, which is not empty and ends within the file.
    fn read_at(&self, path: &Path, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// The names of what lies in a checkpoint's folder.
    fn names(&self, folder: &Path) -> io::Result<Vec<String>>;
}

/// Only a clear "no" counts, so that another failure is reported by the read that follows.
pub(crate) fn is_absent(files: &dyn Files, path: &Path) -> bool {
    files.size(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

pub(crate) fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// This machine's files.
pub struct Disk;

impl Files for Disk {
    fn size(&self, path: &Path) -> io::Result<u64> {
        let metadata = std::fs::metadata(path)?;
        // Opening a pipe could wait for ever.
        if metadata.is_file() { Ok(metadata.len()) } else { Err(io::Error::other("it is not a regular file")) }
    }

    fn read_at(&self, path: &Path, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        File::open(path)?.read_exact_at(bytes, offset)
    }

    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        let entries = std::fs::read_dir(Path::new(".").join(folder))?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}

/// Reads a header of unknown length forwards, in reads that grow, so that a remote one takes few requests.
pub(crate) struct Window<'f> {
    files: &'f dyn Files,
    path: &'f Path,
    pub file_bytes: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl<'f> Window<'f> {
    const FIRST_BYTES: usize = 256 << 10;
    const MOST_BYTES: usize = 8 << 20;

    pub fn new(files: &'f dyn Files, path: &'f Path) -> io::Result<Self> {
        Ok(Self { files, path, file_bytes: files.size(path)?, start: 0, bytes: Vec::new() })
    }

    /// The caller bounds `length`.
    pub fn get(&mut self, offset: u64, length: usize) -> io::Result<&[u8]> {
        let end = offset.saturating_add(length as u64);
        if end > self.file_bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if length == 0 {
            return Ok(&[]);
        }
        if offset < self.start || end > self.start + self.bytes.len() as u64 {
            let wanted = (self.bytes.len() * 4).clamp(Self::FIRST_BYTES, Self::MOST_BYTES).max(length);
            let mut bytes = vec![0; (wanted as u64).min(self.file_bytes - offset) as usize];
            self.files.read_at(self.path, offset, &mut bytes)?;
            (self.start, self.bytes) = (offset, bytes);
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..length])
    }
}
