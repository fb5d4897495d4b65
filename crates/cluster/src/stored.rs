//! What a node keeps across restarts: JSON files that carry a format version and are replaced in one step.
//!
//! Several nodes may share a state folder, so each locks a slot in it: `nodes/0`, `nodes/1` and so on.

use crate::Error;
use crate::identity::Identity;
use crate::ledger::{Placement, Record, Spec, Troubles, Version};
use crate::report::Rate;
use pyrosome_planner::Options;
use pyrosome_store::ModelName;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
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
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let refuse = |cause| Error::State { path: path.to_owned(), cause };
    let damaged = |cause: &dyn std::fmt::Display| {
        refuse(format!("cannot be read: {cause}; restore the file, or delete it to start afresh"))
    };
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(damaged(&error)),
        result => {
            result.map_err(|error| refuse(format!("cannot be read: {error}; check its permissions and its disk")))?
        }
    };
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
    let replace = || {
        let (draft, folder) = (path.with_extension("draft"), path.parent().unwrap_or(path));
        fs::create_dir_all(folder)?;
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(&Versioned { format: FORMAT, content })?)?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(folder)?.sync_all()
    };
    replace().map_err(unwritable(path))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeState {
    pub id: String,
    pub name: String,
    pub incarnation: u64,
    pub instances: Vec<StoredInstance>,
    /// By path.
    pub links: BTreeMap<String, Vec<Rate>>,
}

/// A record on disk. It is a type of its own so that messages between nodes can change without touching the format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredInstance {
    model: ModelName,
    options: Options,
    aliases: Vec<String>,
    pinned: bool,
    download: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    stamp: u64,
    generation: u64,
    deleted: bool,
    claims: u64,
    written: u64,
    author: String,
    owner: String,
    served: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    identity: Option<Identity>,
    /// Only a hint: a version that cannot read it plans again.
    plan: Value,
}

impl From<&Record> for StoredInstance {
    fn from(record: &Record) -> Self {
        let Record { version, spec, placement, .. } = record.lasting();
        let Spec { model, options, aliases, pinned, download, id } = spec;
        let Version { stamp, generation, deleted, claims, written: Reverse(written), author } = version;
        let Placement { owner, chosen, served, identity, .. } = placement;
        let plan = serde_json::to_value(chosen).unwrap_or_default();
        Self {
            model,
            options,
            aliases,
            pinned,
            download,
            id,
            stamp,
            generation,
            deleted,
            claims,
            written,
            author,
            owner,
            served,
            identity,
            plan,
        }
    }
}

impl From<StoredInstance> for Record {
    fn from(stored: StoredInstance) -> Self {
        let StoredInstance { model, options, aliases, pinned, download, id, owner, served, plan, .. } = stored;
        let StoredInstance { stamp, generation, deleted, claims, written, author, identity, .. } = stored;
        Self {
            version: Version { stamp, generation, deleted, claims, written: Reverse(written), author },
            spec: Spec { model, options, aliases, pinned, download, id },
            placement: Placement { owner, chosen: serde_json::from_value(plan).ok(), fallback: None, served, identity },
            troubles: Troubles::default(),
        }
    }
}

/// A place in the state folder that is this node's for as long as it runs.
pub(crate) struct Slot {
    pub path: PathBuf,
    _lock: File,
}

impl Slot {
    /// Takes the free slot that a node of this name last had. A renamed node keeps its id if there is only one slot.
    pub fn take(home: &Path, name: &str) -> Result<(Self, Option<NodeState>), Error> {
        let folder = |index: usize| home.join("nodes").join(index.to_string());
        let mut states = Vec::new();
        while states.len() < MAX_SLOTS && folder(states.len()).try_exists().map_err(unwritable(home))? {
            states.push(read::<NodeState>(&folder(states.len()).join(STATE_FILE))?);
        }
        let was_named = |index: &usize| states[*index].as_ref().is_some_and(|state| state.name == name);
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
