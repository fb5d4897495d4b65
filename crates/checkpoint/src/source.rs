//! What every format's header boils down to, and the checks that all of them share.

use crate::error::quoted;
use crate::{Config, DataType, Problem, Weight};
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

/// A tensor as a file's header lists it.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub file: usize,
    pub offset: u64,
    pub data_type: DataType,
    /// Columns, rows and matrices.
    pub shape: [usize; 3],
}

impl Entry {
    pub fn bytes(&self) -> u64 {
        let [columns, rows, matrices] = self.shape;
        self.data_type.bytes(columns).saturating_mul(rows).saturating_mul(matrices) as u64
    }
}

pub(crate) type Entries = BTreeMap<String, Entry>;

/// Where a format keeps a weight.
pub(crate) struct Name {
    pub tensor: String,
    /// Which of how many equal runs of rows, in each of the tensor's matrices.
    pub run: (usize, usize),
}

impl From<String> for Name {
    fn from(tensor: String) -> Self {
        Self { tensor, run: (0, 1) }
    }
}

pub(crate) struct Source {
    pub config: Config,
    pub files: Vec<(PathBuf, File)>,
    pub entries: Entries,
    pub name: fn(&Config, Weight) -> Name,
}

/// Opens a regular file. Opening a pipe could wait for ever.
pub(crate) fn open_file(path: &Path) -> Result<(File, u64), Problem> {
    let metadata = std::fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(Problem::NotAModel("it is not a regular file".into()));
    }
    Ok((File::open(path)?, metadata.len()))
}

/// A shape given innermost dimension first, padded to three dimensions.
pub(crate) fn shape(name: &str, dimensions: impl Iterator<Item = u64>) -> Result<[usize; 3], Problem> {
    let mut shape = [1; 3];
    for (axis, size) in dimensions.enumerate() {
        match shape.get_mut(axis) {
            Some(slot) => *slot = usize::try_from(size).unwrap_or(usize::MAX),
            None if size == 1 => {}
            None => return Err(Problem::Unsupported(format!("tensor {} has over three dimensions", quoted(name)))),
        }
    }
    Ok(shape)
}

/// Refuses tensors that overlap or pass the end of their file, so that no claim outgrows the file itself.
pub(crate) fn check_extents(entries: &Entries, file_bytes: u64) -> Result<(), Problem> {
    let mut ordered: Vec<_> = entries.iter().collect();
    ordered.sort_by_key(|(_, entry)| (entry.offset, entry.bytes()));
    let mut end = 0;
    for (name, entry) in ordered {
        if !entry.shape[0].is_multiple_of(entry.data_type.block_values()) {
            return Err(Problem::Corrupt(format!("the rows of tensor {} are not whole blocks", quoted(name))));
        }
        if entry.offset < end {
            return Err(Problem::Corrupt(format!("tensor {} overlaps the one before it", quoted(name))));
        }
        end = entry.offset.saturating_add(entry.bytes());
    }
    if end > file_bytes {
        return Err(Problem::Truncated(format!("its header describes {end} bytes, but it has {file_bytes}")));
    }
    Ok(())
}
