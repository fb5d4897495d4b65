//! What a node keeps across restarts: JSON files that carry a format version and are replaced in one step.
//!
//! Several nodes may share a state folder, so each locks a slot in it: `nodes/0`, `nodes/1` and so on.

use crate::error::Error;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const FORMAT: u64 = 1;
const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_SLOTS: usize = 1024;
const STATE_FILE: &str = "state.json";

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u64,
    #[serde(flatten)]
    content: &'a T,
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let cause = format!("cannot be written: {error}; free some space, or set PYROSOME_HOME to a writable folder");
        Error::State { path: path.to_owned(), cause }
    }
}

/// `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> io::Result<Option<String>> {
    match File::open(path).and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => text.map(Some),
    }
}

type Publish = fn(&Path, &Path) -> io::Result<()>;

/// Writes a file that only its owner can read under the extension `draft`, and has `publish` put it in its place.
pub(crate) fn write_text(path: &Path, draft: &str, text: &str, publish: Publish) -> io::Result<()> {
    let (draft, folder) = (path.with_extension(draft), path.parent().unwrap_or(path));
    fs::create_dir_all(folder)?;
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let result = writeln!(file, "{text}").and_then(|()| file.sync_all()).and_then(|()| publish(&draft, path));
    let _ = fs::remove_file(&draft);
    result.and_then(|()| File::open(folder)?.sync_all())
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let refuse = |cause| Error::State { path: path.to_owned(), cause };
    let damaged = |cause: &dyn std::fmt::Display| {
        refuse(format!("cannot be read: {cause}; restore the file, or delete it to start afresh"))
    };
    let text = read_text(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => damaged(&error),
        _ => refuse(format!("cannot be read: {error}; check its permissions and its disk")),
    });
    let Some(text) = text? else { return Ok(None) };
    let content: Value = serde_json::from_str(text.trim_start_matches('\u{FEFF}')).map_err(|error| damaged(&error))?;
    match content["format"].as_u64() {
        Some(FORMAT) => serde_json::from_value(content).map(Some).map_err(|error| damaged(&error)),
        Some(newer) if newer > FORMAT => Err(refuse(format!(
            "has format {newer}, and this version reads up to {FORMAT}; upgrade Pyrosome, or set another PYROSOME_HOME"
        ))),
        _ => Err(damaged(&"it names no format")),
    }
}

/// The caller holds a lock that keeps other writers out.
pub(crate) fn write(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    let text = serde_json::to_string_pretty(&Versioned { format: FORMAT, content }).map_err(io::Error::from);
    text.and_then(|text| write_text(path, "draft", &text, |from, to| fs::rename(from, to))).map_err(unwritable(path))
}

/// A place in the state folder that is this node's for as long as it runs.
pub(crate) struct Slot {
    pub path: PathBuf,
    _lock: File,
}

impl Slot {
    /// Takes the free slot that a node of this name last had. A renamed node keeps its id if there is only one slot.
    pub fn take<T: DeserializeOwned>(home: &Path, name: &str) -> Result<(Self, Option<T>), Error> {
        let folder = |index: usize| home.join("nodes").join(index.to_string());
        let mut states = Vec::new();
        while states.len() < MAX_SLOTS && folder(states.len()).try_exists().map_err(unwritable(home))? {
            states.push(read::<Value>(&folder(states.len()).join(STATE_FILE))?);
        }
        let was_named = |index: &usize| states[*index].as_ref().is_some_and(|state| state["name"] == name);
        let is_spare = |index: &usize| states.len() == 1 || states.get(*index).is_none_or(Option::is_none);
        for folder in (0..states.len()).filter(was_named).chain((0..MAX_SLOTS).filter(is_spare)).map(folder) {
            let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock")));
            let lock = lock.map_err(unwritable(&folder))?;
            match lock.try_lock() {
                Ok(()) => {
                    let path = folder.join(STATE_FILE);
                    // Another node may have used the slot since the first look.
                    return read(&path).map(|state| (Self { path, _lock: lock }, state));
                }
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(unwritable(&folder)(error)),
            }
        }
        let cause = format!("has no free slot among {MAX_SLOTS}; set another PYROSOME_HOME");
        Err(Error::State { path: home.join("nodes"), cause })
    }
}
