//! The cluster key on disk: `cluster.key` in the state folder, 64 hex digits that only their owner can read.

use crate::error::Error;
use pyrosome_comm::ClusterKey;
use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const MAX_FILE_BYTES: u64 = 4096;

fn path(home: &Path) -> PathBuf {
    home.join("cluster.key")
}

fn problem(home: &Path, cause: impl ToString) -> Error {
    Error::Key { path: path(home), cause: cause.to_string() }
}

/// The stored key, if there is one.
pub fn stored_key(home: &Path) -> Result<Option<ClusterKey>, Error> {
    let mut text = String::new();
    match fs::File::open(path(home)).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text)) {
        Ok(_) => text.parse().map(Some).map_err(|error| problem(home, error)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(problem(home, error)),
    }
}

/// The stored key, which is made on first use.
pub fn load_key(home: &Path) -> Result<ClusterKey, Error> {
    if let Some(key) = stored_key(home)? {
        return Ok(key);
    }
    let key = ClusterKey::generate().map_err(|error| problem(home, error))?;
    // A link cannot replace a file, so nodes that start together all end up with the first key.
    match write(home, &key, |from, to| fs::hard_link(from, to)) {
        Ok(()) => Ok(key),
        Err(_) => stored_key(home)?.map_or_else(|| store_key(home, &key).map(|()| key), Ok),
    }
}

pub fn store_key(home: &Path, key: &ClusterKey) -> Result<(), Error> {
    write(home, key, |from, to| fs::rename(from, to)).map_err(|error| problem(home, error))
}

fn write(home: &Path, key: &ClusterKey, publish: fn(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    fs::create_dir_all(home)?;
    let draft = home.join(format!("cluster.key.{}", std::process::id()));
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let result =
        writeln!(file, "{}", key.to_hex()).and_then(|()| file.sync_all()).and_then(|()| publish(&draft, &path(home)));
    let _ = fs::remove_file(&draft);
    result
}

/// What the command line shows a node to prove that it can read the cluster key. It does not reveal the key.
pub fn owner_proof(key: &ClusterKey) -> String {
    key.derive(b"pyrosome command line").iter().map(|byte| format!("{byte:02x}")).collect()
}
