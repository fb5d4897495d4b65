//! An examination as a folder: one file for each reading of the first host, and a folder for each other host.

use super::tool::MAX_READING_BYTES;
use super::{Examination, Inventory, file};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// All of an inventory but its readings. It also marks a folder as one that may be saved over.
const ABOUT: &str = "pyrosome.json";
const CLUSTER: &str = "cluster.json";
const OTHER_HOSTS: &str = "hosts";

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SavedError {
    #[error("{} cannot be used: {cause}", path.display())]
    Unusable { path: PathBuf, cause: String },
    #[error("{} holds no saved host; give one folder for each host, as `pyrosome doctor --save` writes it", .0.display())]
    NoHost(PathBuf),
    #[error("{} is in the way, and is not from an earlier --save; name another folder", .0.display())]
    InTheWay(PathBuf),
}

fn unusable<E: ToString>(path: &Path) -> impl Fn(E) -> SavedError {
    move |cause| SavedError::Unusable { path: path.to_owned(), cause: cause.to_string() }
}

fn read(path: &Path) -> Result<Option<String>, SavedError> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(path)(error)),
        // Opening a pipe would wait for ever.
        Ok(found) if !found.is_file() || found.len() > MAX_READING_BYTES => {
            Err(unusable(path)(format!("a reading is a plain file of at most {} MiB", MAX_READING_BYTES >> 20)))
        }
        Ok(_) => Ok(Some(decode(&fs::read(path).map_err(unusable(path))?))),
    }
}

/// PowerShell redirects what `ssh` prints into UTF-16.
fn decode(bytes: &[u8]) -> String {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => {
            String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect::<Vec<_>>())
        }
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').to_owned()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, SavedError> {
    read(path)?.map(|text| serde_json::from_str(&text).map_err(unusable(path))).transpose()
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<(), SavedError> {
    fs::write(path, serde_json::to_string_pretty(value).map_err(unusable(path))? + "\n").map_err(unusable(path))
}

fn other_hosts(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.join(OTHER_HOSTS)).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path.join(ABOUT).is_file()).collect();
    folders.sort();
    folders
}

fn load_host(folder: &Path) -> Result<Inventory, SavedError> {
    let mut inventory: Inventory = read_json(&folder.join(ABOUT))?.unwrap_or_default();
    for name in file::all() {
        inventory.files.extend(read(&folder.join(name))?.map(|text| (name.to_owned(), text)));
    }
    if inventory == Inventory::default() {
        return Err(SavedError::NoHost(folder.to_owned()));
    }
    if inventory.name.is_empty() {
        let named = folder.file_name().map_or_else(|| folder.canonicalize(), |_| Ok(folder.to_owned()));
        inventory.name =
            named.map_err(unusable(folder))?.file_name().unwrap_or_default().to_string_lossy().into_owned();
    }
    Ok(inventory)
}

fn own_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    file::all().chain([CLUSTER, ABOUT]).map(|name| folder.join(name)).filter(|path| path.symlink_metadata().is_ok())
}

/// Removes what an earlier save wrote, which would be taken for part of the next.
fn clear(folder: &Path) -> io::Result<()> {
    own_files(folder).try_for_each(fs::remove_file)
}

fn save_host(folder: &Path, inventory: &Inventory) -> Result<(), SavedError> {
    if let Some(path) = own_files(folder).next() {
        return Err(SavedError::InTheWay(path));
    }
    fs::create_dir_all(folder).map_err(unusable(folder))?;
    write_json(&folder.join(ABOUT), &Inventory { files: Default::default(), ..inventory.clone() })?;
    // The names come from this list, and never from another node.
    for (name, text) in file::all().filter_map(|name| Some((name, inventory.files.get(name)?))) {
        fs::write(folder.join(name), text).map_err(unusable(&folder.join(name)))?;
    }
    Ok(())
}

impl Examination {
    /// A folder without `pyrosome.json` gives its name to its host.
    pub fn load(folders: &[PathBuf]) -> Result<Self, SavedError> {
        let mut examination = Self::default();
        for folder in folders {
            for host in [folder.clone()].into_iter().chain(other_hosts(folder)) {
                let inventory = load_host(&host)?;
                // Each host of a cluster saves all the others too.
                let is_same = |known: &Inventory| {
                    *known == inventory
                        || known.machine.is_some()
                            && (&known.machine, &known.name) == (&inventory.machine, &inventory.name)
                };
                if !examination.inventories.iter().any(is_same) {
                    examination.inventories.push(inventory);
                }
            }
            examination.cluster = examination.cluster.or(read_json(&folder.join(CLUSTER))?);
        }
        Ok(examination)
    }

    /// Replaces an earlier save, and touches no other file.
    pub fn save(&self, folder: &Path) -> Result<(), SavedError> {
        if folder.join(ABOUT).is_file() {
            for host in other_hosts(folder) {
                clear(&host).map_err(unusable(&host))?;
                // It stays if the user has put something there.
                let _ = fs::remove_dir(host);
            }
            clear(folder).map_err(unusable(folder))?;
        }
        for (index, inventory) in self.inventories.iter().enumerate() {
            let name: String = inventory.name.chars().filter(|c| c.is_alphanumeric() || *c == '-').take(40).collect();
            let other = folder.join(OTHER_HOSTS).join(format!("{index:02}-{name}"));
            save_host(if index == 0 { folder } else { &other }, inventory)?;
        }
        self.cluster.iter().try_for_each(|cluster| write_json(&folder.join(CLUSTER), cluster))
    }
}
