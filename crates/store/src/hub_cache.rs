//! Models in a cache of Hugging Face's layout, which its own tools, mlx-lm and llama.cpp keep. Nothing here writes.

use std::path::{Path, PathBuf};

use crate::found::{Found, Origin};
use crate::{Error, disk, variant};

/// Of a repository's folder.
pub(crate) const PREFIX: &str = "models--";

pub(crate) fn find(cache: &Path, repo: &str, tag: Option<&str>) -> Result<Option<Found>, Error> {
    let Some((repo, snapshot, origin)) = main_snapshot(&folder_of(cache, repo)?)? else { return Ok(None) };
    Ok(Found::whole_in(&repo, &snapshot, tag, origin)?.filter(has_tokenizer))
}

/// Where the cache would keep the file with this hash.
pub(crate) fn blob(cache: &Path, repo: &str, hash: &str) -> Result<PathBuf, Error> {
    Ok(folder_of(cache, repo)?.join("blobs").join(hash))
}

fn folder_of(cache: &Path, repo: &str) -> Result<PathBuf, Error> {
    disk::join_any_case(cache, &format!("{PREFIX}{}", repo.replace('/', "--")))
}

pub(crate) fn list(cache: &Path) -> Vec<Result<Found, Error>> {
    let models = |entry: &String| match main_snapshot(&cache.join(entry)) {
        Ok(Some((repo, snapshot, origin))) => Found::all_whole_in(&repo, &snapshot, &origin),
        Ok(None) => Vec::new(),
        Err(error) => vec![Err(error)],
    };
    match disk::list(cache) {
        Ok(listing) => {
            let all = listing.folders.iter().flat_map(models);
            all.filter(|found| found.as_ref().map_or(true, has_tokenizer)).collect()
        }
        Err(error) => vec![Err(error)],
    }
}

/// With the repository's name. Other snapshots may be of other branches, with other weights.
fn main_snapshot(folder: &Path) -> Result<Option<(String, PathBuf, Origin)>, Error> {
    let name = folder.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX)?.split_once("--"));
    let Some((owner, name)) = name else { return Ok(None) };
    Ok(disk::read(&folder.join("refs/main"))?.map(|revision| {
        let revision = String::from_utf8_lossy(&revision).trim().to_owned();
        (format!("{owner}/{name}"), folder.join("snapshots").join(&revision), Origin::HubCache(revision))
    }))
}

/// A snapshot holds only the files that some program asked for.
pub(crate) fn has_tokenizer(found: &Found) -> bool {
    found.files.keys().any(|file| variant::is_gguf(file) || variant::TOKENIZERS.contains(&file.as_str()))
}
