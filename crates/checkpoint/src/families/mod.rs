//! One file per model family. Each says which layers it has, by the keys of each format.

mod deepseek;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt_oss;
mod granite_moe;
mod llama;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_vl;

use crate::error::quoted;
use crate::gguf::{GgufKeys, libllama_runs};
use crate::safetensors::JsonKeys;
use crate::{Config, Part, Problem};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Family {
    /// In GGUF, Mistral and Mixtral too.
    Llama,
    GraniteMoe,
    Mistral,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    GptOss,
    /// DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash.
    DeepSeek,
    Glm4Moe,
    Qwen35,
    Qwen35Moe,
    Qwen3Next,
}

/// Turns a config that was read as a plain Llama's into the family's own.
type FromJson = fn(&JsonKeys, &mut Config) -> Result<(), Problem>;
type FromGguf = fn(&GgufKeys, &mut Config) -> Result<(), Problem>;

pub(crate) struct Definition {
    pub family: Family,
    /// `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    /// What transformers assumes for absent keys, as JSON, where that differs from Llama's.
    pub defaults: &'static str,
    pub from_json: FromJson,
    /// `general.architecture` in GGUF, if the family has one of its own.
    pub gguf: Option<(&'static str, FromGguf)>,
}

const DEFINITIONS: [Definition; 17] = [
    llama::LLAMA,
    mistral::MISTRAL,
    mixtral::MIXTRAL,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3_moe::QWEN3_MOE,
    qwen3_vl::DENSE,
    qwen3_vl::MOE,
    qwen3_5::DENSE,
    qwen3_5::MOE,
    qwen3_5::NEXT,
    granite_moe::GRANITE_MOE,
    gpt_oss::GPT_OSS,
    deepseek::V2,
    deepseek::V3,
    glm4_moe::GLM4_MOE,
    glm4_moe_lite::GLM4_MOE_LITE,
];

const QUERY_KEY_VALUE: [Part; 3] = [Part::Query, Part::Key, Part::Value];
const ATTENTION: [Part; 4] = [Part::Query, Part::Key, Part::Value, Part::AttentionOut];
const FEED_FORWARD: [Part; 3] = [Part::Gate, Part::Up, Part::Down];

pub(crate) fn by_model_type(name: &str) -> Result<Definition, Problem> {
    let found = DEFINITIONS.into_iter().find(|definition| definition.model_types.contains(&name));
    found.ok_or_else(|| {
        let as_gguf = match libllama_runs(name) {
            true => "runs only from a GGUF file, through libllama, so look for one of this model",
            false => "neither the native engine nor libllama has under that name, so a GGUF file is unlikely to run",
        };
        Problem::Unsupported(format!("its architecture is {}, which {as_gguf}", quoted(name)))
    })
}

pub(crate) fn by_architecture(name: &str) -> Result<(Family, FromGguf), Problem> {
    let all = || DEFINITIONS.into_iter().filter_map(|definition| Some((definition.family, definition.gguf?)));
    let found = all().find(|(_, (architecture, _))| *architecture == name).map(|(family, (_, read))| (family, read));
    found.ok_or_else(|| {
        let known = all().map(|(_, (architecture, _))| architecture).collect::<Vec<_>>().join(", ");
        Problem::Unsupported(format!("its architecture is {}, and the native ones are {known}", quoted(name)))
    })
}
