//! Models that Hugging Face's own tools have downloaded. Nothing here writes.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::folders::{self, files_and_subfolders};
use crate::found::{Found, Origin};
use crate::variant::{self, Variant};

#[derive(Deserialize)]
struct WeightIndex {
    weight_map: HashMap<String, String>,
}

pub(crate) fn find(cache: &Path, repo: &str, tag: Option<&str>) -> Option<Found> {
    let snapshot = main_snapshot(cache, repo)?;
    let files = files_and_subfolders(&snapshot);
    let variant = variant::select(repo, &files, tag).ok()?;
    let is_whole = match &variant {
        Variant::Gguf(file) => variant::parts(file).iter().all(|part| files.contains(part)),
        Variant::Checkpoint => is_whole_checkpoint(&snapshot, &files),
    };
    let origin = Origin::HubCache(snapshot.file_name()?.to_str()?.to_owned());
    is_whole.then(|| Found::in_folder(repo, &snapshot, &files, &variant, tag, origin))
}

/// Where the cache would keep the file with this hash.
pub(crate) fn blob(cache: &Path, repo: &str, hash: &str) -> PathBuf {
    folder_of(cache, repo).join("blobs").join(hash)
}

fn folder_of(cache: &Path, repo: &str) -> PathBuf {
    folders::join_any_case(cache, &format!("models--{}", repo.replace('/', "--")))
}

/// Names that may be in the cache; `find` decides.
pub(crate) fn list(cache: &Path) -> Vec<String> {
    let names = |entry: &String| {
        let repo = entry.strip_prefix("models--")?.replacen("--", "/", 1);
        Some(variant::names(&repo, &files_and_subfolders(&main_snapshot(cache, &repo)?)))
    };
    folders::entries(cache).iter().filter_map(names).flatten().collect()
}

/// Other snapshots may be of other branches, with other weights.
fn main_snapshot(cache: &Path, repo: &str) -> Option<PathBuf> {
    let folder = folder_of(cache, repo);
    let revision = fs::read_to_string(folder.join("refs/main")).ok()?;
    Some(folder.join("snapshots").join(revision.trim()))
}

/// A snapshot holds only the files that some program asked for.
fn is_whole_checkpoint(snapshot: &Path, files: &[String]) -> bool {
    let has_weights = match fs::read(snapshot.join(variant::WEIGHT_INDEX)) {
        Ok(index) => serde_json::from_slice::<WeightIndex>(&index)
            .is_ok_and(|index| index.weight_map.values().all(|file| files.contains(file))),
        Err(_) => {
            matches!(variant::weight_files(files)[..], [file] if variant::part(file).is_none_or(|part| part.count == 1))
        }
    };
    has_weights && files.iter().any(|file| variant::TOKENIZERS.contains(&file.as_str()))
}
