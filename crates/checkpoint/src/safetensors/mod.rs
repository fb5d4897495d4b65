//! A Hugging Face checkpoint folder: its files and its tensor names.

mod config;
mod header;
mod keys;

pub(crate) use config::Outline;
pub(crate) use keys::JsonKeys;

use crate::error::quoted;
use crate::source::{self, Entries, Name, Source};
use crate::{Config, Error, Part, Problem, Weight};
use serde_json::Value;
use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_JSON_BYTES: u64 = 64 << 20;
const HEAD: &str = "lm_head.weight";

pub(crate) fn open(folder: &Path) -> Result<Source, Error> {
    let config_path = folder.join("config.json");
    if !config_path.exists() {
        return Err(Problem::NotAModel("it has no config.json".into()).at(folder));
    }
    let (config, tied) = read_json(&config_path).and_then(config::parse).map_err(|problem| problem.at(&config_path))?;

    let (mut files, mut entries) = (Vec::new(), Entries::new());
    for path in weight_files(folder)? {
        let (file, file_bytes) = source::open_file(&path).map_err(|problem| problem.at(&path))?;
        entries.extend(header::read(&file, file_bytes, files.len()).map_err(|problem| problem.at(&path))?);
        files.push((path, file));
    }
    // Older checkpoints carry the rotary table, which follows from the config.
    entries.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
    if tied {
        entries.remove(HEAD);
    } else if !entries.contains_key(HEAD) {
        return Err(Problem::Corrupt(format!("it has no tensor {HEAD}")).at(folder));
    }
    Ok(Source { config, files, entries, name })
}

/// What a `config.json` alone says of a checkpoint.
pub(crate) fn outline(config_path: &Path) -> Result<Outline, Problem> {
    config::outline(read_json(config_path)?)
}

/// Whether a folder lacks its weight files, or some of them.
pub(crate) fn lacks_weights(folder: &Path) -> bool {
    match weight_files(folder) {
        Ok(files) => !files.iter().all(|file| file.exists()),
        Err(error) => matches!(error.problem, Problem::NotAModel(_)),
    }
}

fn read_json(path: &Path) -> Result<Value, Problem> {
    let (mut file, bytes) = source::open_file(path)?;
    if bytes > MAX_JSON_BYTES {
        return Err(Problem::Corrupt(format!("it is larger than {} MiB", MAX_JSON_BYTES >> 20)));
    }
    let mut text = Vec::new();
    file.read_to_end(&mut text)?;
    serde_json::from_slice(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text))
        .map_err(|error| Problem::Corrupt(format!("it is not JSON in UTF-8 ({error})")))
}

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
    if single.exists() {
        return Ok(vec![single]);
    }
    if !index.exists() {
        return Err(Problem::NotAModel("it has neither model.safetensors nor an index of parts".into()).at(folder));
    }
    let json = read_json(&index).map_err(|problem| problem.at(&index))?;
    let listed = json["weight_map"].as_object().into_iter().flatten().filter_map(|(_, file)| file.as_str());
    let inside = |name: &str| match Path::new(name).file_name() {
        Some(file_name) if file_name == name => Ok(folder.join(name)),
        _ => Err(Problem::Corrupt(format!("it names {}, outside its folder", quoted(name))).at(&index)),
    };
    listed.collect::<BTreeSet<_>>().into_iter().map(inside).collect()
}

fn name(config: &Config, weight: Weight) -> Name {
    let (layer, part, suffix) = match weight {
        Weight::Embedding => return "model.embed_tokens.weight".to_owned().into(),
        Weight::Head => return HEAD.to_owned().into(),
        Weight::FinalNorm => return "model.norm.weight".to_owned().into(),
        Weight::RopeFactors => return "model.rope_freqs.weight".to_owned().into(),
        Weight::Layer(layer, part) => (layer, part, "weight"),
        Weight::Bias(layer, part) => (layer, part, "bias"),
    };
    let whole = (0, 1);
    let (stem, run) = match (part, config.experts.is_some()) {
        (Part::AttentionNorm, _) => ("input_layernorm", whole),
        (Part::Query, _) => ("self_attn.q_proj", whole),
        (Part::Key, _) => ("self_attn.k_proj", whole),
        (Part::Value, _) => ("self_attn.v_proj", whole),
        (Part::AttentionOut, _) => ("self_attn.o_proj", whole),
        (Part::FfnNorm, _) => ("post_attention_layernorm", whole),
        (Part::Router, _) => ("block_sparse_moe.router.layer", whole),
        (Part::Gate, false) => ("mlp.gate_proj", whole),
        (Part::Up, false) => ("mlp.up_proj", whole),
        (Part::Down, false) => ("mlp.down_proj", whole),
        (Part::Gate, true) => ("block_sparse_moe.input_linear", (0, 2)),
        (Part::Up, true) => ("block_sparse_moe.input_linear", (1, 2)),
        (Part::Down, true) => ("block_sparse_moe.output_linear", whole),
        _ => return format!("for {part:?} of layer {layer}").into(),
    };
    Name { tensor: format!("model.layers.{layer}.{stem}.{suffix}"), run }
}
