//! Which files of a folder or repository hold a checkpoint's weights. The store fetches these, and the loader opens them.

use crate::Problem;
use crate::error::quoted;
use crate::json::without_byte_order_mark;
use serde::Deserialize;
use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

pub const WEIGHT_INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_WEIGHTS: &str = "model.safetensors";
const EXTENSION: &str = ".safetensors";
/// More than any tool writes. It bounds the list that one file name can ask for.
const MAX_PARTS: usize = 9999;
/// How the names start of files that lie beside a model's weights and are not among them: layers that only predict
/// drafts, the same weights in their maker's own layout, adapters, and the shadows that macOS writes.
const STRAYS: [&str; 4] = ["mtp", "consolidated", "adapter", "."];

#[derive(Deserialize)]
struct Index<'i> {
    #[serde(borrow, default)]
    weight_map: BTreeMap<Text<'i>, Text<'i>>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Text<'i>(#[serde(borrow)] Cow<'i, str>);

/// The weight files of a checkpoint, sorted. `present` are the paths within its folder, and `index` is the content of
/// [`WEIGHT_INDEX`] if that is among them. Parts are named even if they are missing.
///
/// As for transformers, they are `model.safetensors`, or else those that the index names. As for mlx-lm, they are
/// `model*.safetensors` if there is no index, or if it was left behind by other weights.
///
/// Applied to a copy of just these files and the index, it gives the same files.
pub fn weight_files(present: &[String], index: Option<&[u8]>) -> Result<Vec<String>, Problem> {
    let is_weights = |file: &&str| file.ends_with(EXTENSION) && !file.contains('/') && !is_stray(file);
    let mut found: BTreeSet<&str> = present.iter().map(String::as_str).filter(is_weights).collect();
    if found.contains(SINGLE_WEIGHTS) {
        return Ok(vec![SINGLE_WEIGHTS.to_owned()]);
    }
    let named = index.map(named_by).transpose()?.unwrap_or_default();
    let is_stale = !found.is_empty() && named.iter().all(|file| !found.contains(file.as_str()));
    if !is_stale {
        return Ok(named.into_iter().collect());
    }
    if found.iter().any(|file| file.starts_with("model")) {
        found.retain(|file| file.starts_with("model"));
    }
    let mut files: BTreeSet<String> = found.iter().map(|&file| file.to_owned()).collect();
    files.extend(found.iter().find_map(|file| siblings(file)).into_iter().flatten());
    Ok(files.into_iter().collect())
}

fn is_stray(file: &str) -> bool {
    STRAYS.iter().any(|start| file.starts_with(start)) && !file.contains('/')
}

fn named_by(index: &[u8]) -> Result<BTreeSet<String>, Problem> {
    let Index { weight_map } = serde_json::from_slice(without_byte_order_mark(index))
        .map_err(|error| Problem::Corrupt(format!("it is no index of tensors ({})", quoted(&error.to_string()))))?;
    let files: BTreeSet<&str> = weight_map.values().map(|file| &*file.0).collect();
    if let Some(file) = files.iter().find(|file| file.contains('/') || !file.ends_with(EXTENSION)) {
        let flaw = if file.contains('/') { "outside its folder" } else { "which is no safetensors file" };
        return Err(Problem::Corrupt(format!("it names {}, {flaw}", quoted(file))));
    }
    Ok(files.into_iter().filter(|file| !is_stray(file)).map(str::to_owned).collect())
}

/// All parts, if `file` is named like `model-00002-of-00003.safetensors`.
fn siblings(file: &str) -> Option<Vec<String>> {
    let (start, count) = file.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    let parts = count.parse().ok().filter(|parts| (1..=MAX_PARTS).contains(parts))?;
    // Some count from zero, and those differ in the number of their last part.
    let first = number.parse::<usize>().ok().filter(|_| number.len() <= 10)?.min(1);
    let width = number.len();
    Some((first..first + parts).map(|part| format!("{stem}-{part:0width$}-of-{count}{EXTENSION}")).collect())
}
