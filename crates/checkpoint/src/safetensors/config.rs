//! What transformers' `config.json` says of a checkpoint.

use super::keys::{self, keyword};
use crate::error::quoted;
use crate::{Config, DataType, Problem};
use serde_json::Value;

/// The config, and whether the embedding doubles as the output head.
pub(super) fn parse(json: Value) -> Result<(Config, bool), Problem> {
    let config = keys::config(&json)?;
    if let Some(key) = ["quantization_config", "quantization"].into_iter().find(|key| !json[key].is_null()) {
        return Err(Problem::Unsupported(format!("its weights are quantized in a format of their own ({key})")));
    }
    Ok((config, json["tie_word_embeddings"] == true))
}

/// A config with the keys that foretell which tensors its checkpoint has, and in which type.
pub(crate) struct Outline {
    pub config: Config,
    pub stored: DataType,
    pub tied: bool,
}

pub(super) fn outline(json: Value) -> Result<Outline, Problem> {
    let stored = match json["dtype"].as_str().or(json["torch_dtype"].as_str()).map(keyword).as_deref() {
        // transformers' default, and the largest.
        None | Some("float32") => Ok(DataType::F32),
        Some("float16") => Ok(DataType::F16),
        Some("bfloat16") => Ok(DataType::BF16),
        Some(other) => Err(Problem::Unsupported(format!("its dtype is {}", quoted(other)))),
    };
    let (config, tied) = parse(json)?;
    config.validate()?;
    Ok(Outline { config, stored: stored?, tied })
}
