//! transformers' `config.json`. An option that changes the maths is implemented or refused, never ignored.

use crate::error::quoted;
use crate::{Config, DataType, Experts, Family, Problem, Rope};
use serde::Deserialize;
use serde_json::Value;
use std::f64::consts::TAU;

#[derive(Deserialize)]
struct Json {
    num_hidden_layers: usize,
    hidden_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<u16>,
    intermediate_size: usize,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeJson>,
    rope_parameters: Option<RopeJson>,
    attention_multiplier: Option<f32>,
    embedding_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

#[derive(Default, Deserialize)]
struct RopeJson {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    legacy_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

fn keyword(text: &str) -> String {
    text.trim().to_ascii_lowercase()
}

/// The config, and whether the embedding doubles as the output head.
pub(super) fn parse(json: Value) -> Result<(Config, bool), Problem> {
    let model_type = json["model_type"].as_str().ok_or_else(|| Problem::Corrupt("it has no model_type".into()))?;
    let family = Family::from_name(&keyword(model_type))?;
    if let Some(key) = ["quantization_config", "quantization"].into_iter().find(|key| !json[key].is_null()) {
        return Err(Problem::Unsupported(format!("its weights are quantized in a format of their own ({key})")));
    }
    let json: Json = serde_path_to_error::deserialize(json).map_err(|error| Problem::Corrupt(error.to_string()))?;
    if let Some(activation) = json.hidden_act.as_deref().map(keyword).filter(|name| name != "silu" && name != "swish") {
        return Err(Problem::Unsupported(format!("its activation is {}", quoted(&activation))));
    }
    let head_size = json.head_dim.map_or(json.hidden_size / json.num_attention_heads.max(1), usize::from);
    let granite = family == Family::GraniteMoe;
    let multiplier = |value: Option<f32>| value.filter(|_| granite).unwrap_or(1.0);
    let config = Config {
        family,
        layers: json.num_hidden_layers,
        hidden: json.hidden_size,
        heads: json.num_attention_heads,
        kv_heads: json.num_key_value_heads.unwrap_or(json.num_attention_heads),
        head_size,
        ffn: json.intermediate_size,
        experts: granite.then(|| Experts {
            count: json.num_local_experts.unwrap_or(8),
            per_token: json.num_experts_per_tok.unwrap_or(2),
        }),
        vocabulary: json.vocab_size,
        context: json.max_position_embeddings.unwrap_or(2048),
        norm_epsilon: json.rms_norm_eps.unwrap_or(1e-6),
        rope: rope(json.rope_scaling.or(json.rope_parameters).unwrap_or_default(), json.rope_theta, head_size)?,
        attention_scale: if granite {
            multiplier(json.attention_multiplier)
        } else {
            (head_size as f32).sqrt().recip()
        },
        embedding_scale: multiplier(json.embedding_multiplier),
        residual_scale: multiplier(json.residual_multiplier),
        logit_divisor: multiplier(json.logits_scaling),
    };
    Ok((config, json.tie_word_embeddings.unwrap_or(false)))
}

/// A config with the keys that foretell which tensors its checkpoint has, and in which type.
pub(crate) struct Outline {
    pub config: Config,
    pub stored: DataType,
    pub tied: bool,
    pub attention_bias: bool,
    pub ffn_bias: bool,
}

pub(super) fn outline(json: Value) -> Result<Outline, Problem> {
    let stored = match json["dtype"].as_str().or(json["torch_dtype"].as_str()).map(keyword).as_deref() {
        // transformers' default, and the largest.
        None | Some("float32") => Ok(DataType::F32),
        Some("float16") => Ok(DataType::F16),
        Some("bfloat16") => Ok(DataType::BF16),
        Some(other) => Err(Problem::Unsupported(format!("its dtype is {}", quoted(other)))),
    };
    let [attention_bias, ffn_bias] = ["attention_bias", "mlp_bias"].map(|key| json[key] == true);
    let (config, tied) = parse(json)?;
    config.validate()?;
    Ok(Outline { config, stored: stored?, tied, attention_bias, ffn_bias })
}

fn rope(json: RopeJson, outer_base: Option<f64>, head_size: usize) -> Result<Rope, Problem> {
    let base = json.rope_theta.or(outer_base).unwrap_or(10_000.0);
    let mut rope = Rope { base: base as f32, position_scale: 1.0, interleaved: false, factors: None };
    let required = |value: Option<f64>| value.ok_or_else(|| Problem::Corrupt("its RoPE scaling is incomplete".into()));
    match json.rope_type.or(json.legacy_type).as_deref().map(keyword).as_deref() {
        None | Some("default") => {}
        Some("linear") => rope.position_scale = required(json.factor)?.recip() as f32,
        Some("llama3") => {
            let (factor, trained) = (required(json.factor)?, required(json.original_max_position_embeddings)?);
            let (low, high) = (required(json.low_freq_factor)?, required(json.high_freq_factor)?);
            // Frequencies that turn few times within the trained context are slowed, and fast ones are kept.
            let divisor = |pair: usize| {
                let turns = trained * base.powf(-2.0 * pair as f64 / head_size as f64) / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                ((1.0 - kept) / factor + kept).recip() as f32
            };
            rope.factors = Some((0..head_size.min(u16::MAX.into()) / 2).map(divisor).collect());
        }
        Some(other) => return Err(Problem::Unsupported(format!("its RoPE scaling is {}", quoted(other)))),
    }
    Ok(rope)
}
