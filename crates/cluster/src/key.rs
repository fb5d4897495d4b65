//! The cluster key on disk: `cluster.key` in the state folder, 64 hex digits that only their owner can read.

use crate::error::Error;
use crate::stored::{read_text, write_text};
use pyrosome_comm::ClusterKey;
use std::path::{Path, PathBuf};
use std::{fs, process};

fn path(home: &Path) -> PathBuf {
    home.join("cluster.key")
}

fn problem(home: &Path, cause: impl ToString) -> Error {
    Error::Key { path: path(home), cause: cause.to_string() }
}

/// The stored key, if there is one.
pub fn stored_key(home: &Path) -> Result<Option<ClusterKey>, Error> {
    let text = read_text(&path(home)).map_err(|error| problem(home, error))?;
    text.map(|text| text.parse().map_err(|error| problem(home, error))).transpose()
}

/// The stored key, which is made on first use.
pub fn load_key(home: &Path) -> Result<ClusterKey, Error> {
    if let Some(key) = stored_key(home)? {
        return Ok(key);
    }
    let key = ClusterKey::generate().map_err(|error| problem(home, error))?;
    // A link cannot replace a file, so nodes that start together all end up with the first key.
    match write_text(&path(home), &process::id().to_string(), &key.to_hex(), |from, to| fs::hard_link(from, to)) {
        Ok(()) => Ok(key),
        Err(_) => stored_key(home)?.map_or_else(|| store_key(home, &key).map(|()| key), Ok),
    }
}

pub fn store_key(home: &Path, key: &ClusterKey) -> Result<(), Error> {
    let written = write_text(&path(home), &process::id().to_string(), &key.to_hex(), |from, to| fs::rename(from, to));
    written.map_err(|error| problem(home, error))
}

/// What the command line shows a node to prove that it can read the cluster key. It does not reveal the key.
pub fn owner_proof(key: &ClusterKey) -> String {
    key.derive(b"pyrosome command line").iter().map(|byte| format!("{byte:02x}")).collect()
}
