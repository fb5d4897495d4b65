//! llama.cpp's cache from before it shared Hugging Face's: `manifest=ORG=REPO=TAG.json` beside `ORG_REPO_FILE`.

use std::path::Path;

use serde::Deserialize;

use super::{Described, read_json};
use crate::{Error, Location, disk, variant};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    gguf_file: File,
    mmproj_file: Option<File>,
}

#[derive(Deserialize)]
struct File {
    /// Its path in the repository.
    rfilename: String,
}

pub(super) fn list(folder: &Path) -> Result<Vec<Described>, Error> {
    let (names, mut all) = (disk::list(folder)?.files, Vec::<Described>::new());
    for name in &names {
        let words = name.strip_prefix("manifest=").and_then(|rest| rest.strip_suffix(".json")?.rsplit_once('='));
        // The first versions joined owner and repository with `_`.
        let Some((owner, repo)) = words.and_then(|(repo, _)| repo.split_once('=').or(repo.split_once('_'))) else {
            continue;
        };
        let Some(Manifest { gguf_file, mmproj_file }) = read_json(&folder.join(name))? else { continue };
        let cached = |file: String| {
            let cached = format!("{owner}_{repo}_{}", file.replace('/', "_"));
            (disk::is_plain(&file) && variant::is_gguf(&file) && names.contains(&cached))
                .then(|| (file, folder.join(cached)))
        };
        let parts = variant::parts(&gguf_file.rfilename).into_iter().map(cached);
        let Some(mut files) = parts.collect::<Option<Vec<_>>>() else { continue };
        files.extend(mmproj_file.and_then(|file| cached(file.rfilename)));
        // Several tags may mean one file.
        if !all.iter().any(|other| other.files[0] == files[0]) {
            all.push(Described { model: format!("{owner}/{repo}"), files, flaw: None, location: Location::LlamaCpp });
        }
    }
    Ok(all)
}
