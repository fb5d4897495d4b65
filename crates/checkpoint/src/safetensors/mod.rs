//! A checkpoint folder, as transformers or mlx-lm writes it.

mod config;
mod header;
mod keys;
mod names;
mod quantization;
mod table;
mod weight_files;

pub(crate) use keys::JsonKeys;
pub use weight_files::{WEIGHT_INDEX, weight_files};

use crate::bind::{bind, lacks};
use crate::error::quoted;
use crate::files::{Disk, Window, is_absent};
use crate::quantize::Recipe;
use crate::source::Source;
use crate::{Error, Files, Model, Problem};
use config::Outline;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use table::Tensors;

const MAX_JSON_BYTES: u64 = 64 << 20;

pub(crate) fn open(files: &dyn Files, folder: &Path) -> Result<Source, Error> {
    let config_path = folder.join("config.json");
    if is_absent(files, &config_path) {
        return Err(Problem::NotAModel("it has no config.json".into()).at(folder));
    }
    let outline = read_json(files, &config_path).and_then(|json| config::parse(&json));
    let Outline { config, quantization, tied } = outline.map_err(|problem| problem.at(&config_path))?;

    let (paths, mut listed) = (weight_paths(files, folder)?, BTreeMap::new());
    for (index, path) in paths.iter().enumerate() {
        for (name, tensor) in header::read(files, path, index).map_err(|problem| problem.at(path))? {
            if listed.insert(name.clone(), tensor).is_some() {
                return Err(Problem::Corrupt(format!("an earlier file has the tensor {name:?} too")).at(path));
            }
        }
    }
    if !tied && !listed.contains_key(names::HEAD) {
        return Err(lacks(names::HEAD).at(folder));
    }
    let predicting = config.layers..config.layers.saturating_add(config.skipped_layers);
    listed.retain(|name, _| {
        // Older checkpoints carry the rotary table, which follows from the config.
        let implied = name.ends_with("rotary_emb.inv_freq") || tied && name.starts_with("lm_head.");
        !implied && !names::layer(name).is_some_and(|layer| predicting.contains(&layer))
    });
    let places = bind(&config, &Tensors { listed, quantization }, |weight| names::of(&config, weight));
    Ok(Source { places: places.map_err(|problem| problem.at(folder))?, config, paths, foreign: None })
}

/// The model that a `config.json` alone implies.
pub(crate) fn foretell(files: &dyn Files, config_path: &Path, recipe: Option<&Recipe>) -> Result<Model, Problem> {
    config::foretell(&read_json(files, config_path)?, recipe)
}

/// Whether a folder lacks its weight files, or some of them.
pub(crate) fn lacks_weights(folder: &Path) -> bool {
    match weight_paths(&Disk, folder) {
        Ok(files) => !files.iter().all(|file| file.exists()),
        Err(error) => matches!(error.problem, Problem::NotAModel(_)),
    }
}

fn read_json(files: &dyn Files, path: &Path) -> Result<Value, Problem> {
    let mut window = Window::new(files, path)?;
    if window.file_bytes > MAX_JSON_BYTES {
        return Err(Problem::Corrupt(format!("it is larger than {} MiB", MAX_JSON_BYTES >> 20)));
    }
    let text = window.get(0, window.file_bytes as usize)?;
    serde_json::from_slice(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text))
        .map_err(|error| Problem::Corrupt(format!("it is not JSON in UTF-8 ({error})")))
}

fn weight_paths(files: &dyn Files, folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
    if !is_absent(files, &single) {
        return Ok(vec![single]);
    }
    if is_absent(files, &index) {
        return Err(Problem::NotAModel("it has neither model.safetensors nor an index of parts".into()).at(folder));
    }
    let json = read_json(files, &index).map_err(|problem| problem.at(&index))?;
    let listed = json["weight_map"].as_object().into_iter().flatten().filter_map(|(_, file)| file.as_str());
    let inside = |name: &str| match Path::new(name).file_name() {
        Some(file_name) if file_name == name => Ok(folder.join(name)),
        _ => Err(Problem::Corrupt(format!("it names {}, outside its folder", quoted(name))).at(&index)),
    };
    listed.collect::<BTreeSet<_>>().into_iter().map(inside).collect()
}
