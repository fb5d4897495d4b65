//! Models that Hugging Face's own tools have downloaded. Nothing here writes.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::variant::{self, Variant};
use crate::{LocalModel, folders};

#[derive(Deserialize)]
struct WeightIndex {
    weight_map: HashMap<String, String>,
}

pub(crate) fn find(cache: &Path, repo: &str, tag: Option<&str>) -> Option<LocalModel> {
    let snapshot = main_snapshot(cache, repo)?;
    let files = snapshot_files(&snapshot);
    let variant = variant::select(repo, &files, tag).ok()?;
    let is_whole = matches!(variant, Variant::Gguf(_)) || is_whole_checkpoint(&snapshot, &files);
    is_whole.then(|| LocalModel::new(&snapshot, &variant, tag))
}

/// Names that may be in the cache; `find` decides.
pub(crate) fn list(cache: &Path) -> Vec<String> {
    let names = |entry: &String| {
        let repo = entry.strip_prefix("models--")?.replacen("--", "/", 1);
        Some(folders::names_of_variants(&repo, &snapshot_files(&main_snapshot(cache, &repo)?)))
    };
    folders::entries(cache).iter().filter_map(names).flatten().collect()
}

/// Other snapshots may be of other branches, with other weights.
fn main_snapshot(cache: &Path, repo: &str) -> Option<PathBuf> {
    let folder = folders::join_any_case(cache, &format!("models--{}", repo.replace('/', "--")));
    let revision = fs::read_to_string(folder.join("refs/main")).ok()?;
    Some(folder.join("snapshots").join(revision.trim()))
}

/// GGUF repositories may keep each variant in a subfolder.
fn snapshot_files(snapshot: &Path) -> Vec<String> {
    let mut files = folders::files(snapshot);
    for folder in folders::entries(snapshot) {
        files.extend(folders::files(&snapshot.join(&folder)).iter().map(|file| format!("{folder}/{file}")));
    }
    files
}

/// A snapshot holds only the files that some program asked for.
fn is_whole_checkpoint(snapshot: &Path, files: &[String]) -> bool {
    let has_weights = match fs::read(snapshot.join(variant::WEIGHT_INDEX)) {
        Ok(index) => serde_json::from_slice::<WeightIndex>(&index)
            .is_ok_and(|index| index.weight_map.values().all(|file| files.contains(file))),
        Err(_) => matches!(variant::weight_files(files)[..], [file] if variant::part_number(file).is_none()),
    };
    has_weights && files.iter().any(|file| file == variant::TOKENIZER)
}
