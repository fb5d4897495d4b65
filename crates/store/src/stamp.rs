//! Telling that files have not changed, without reading them.

use std::path::PathBuf;

use crate::hash::fingerprint;
use crate::{Error, disk};

/// The sizes, inodes and times of some files at one moment.
#[derive(Clone, Debug)]
pub struct Stamp {
    paths: Vec<PathBuf>,
    value: String,
}

impl Stamp {
    pub(crate) fn of(paths: Vec<PathBuf>) -> Result<Self, Error> {
        let line = |path: &PathBuf| Ok(disk::present(path, disk::stamp(path))?.unwrap_or_default() + "\n");
        let value = fingerprint(paths.iter().map(line).collect::<Result<String, Error>>()?);
        Ok(Self { paths, value })
    }

    /// Equal on one host for the same unchanged files.
    pub fn value(&self) -> &str {
        &self.value
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Whether none of the files has been written, replaced or removed since.
    pub fn is_current(&self) -> Result<bool, Error> {
        Ok(Self::of(self.paths.clone())?.value == self.value)
    }
}
