//! gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation.

use super::{ATTENTION, Definition, FEED_FORWARD, Family};
use crate::gguf::GgufKeys;
use crate::safetensors::JsonKeys;
use crate::{Clamp, Config, Part, Problem};

pub(super) const GPT_OSS: Definition = Definition {
    family: Family::GptOss,
    model_types: &["gpt_oss"],
    defaults: r#"{
        "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "sliding_window": 128, "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4,
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "rope_theta": 150000,
        "rope_parameters":
            {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false}
    }"#,
    from_json,
    gguf: Some(("gpt-oss", from_gguf)),
};

const CLAMP: Clamp = Clamp { alpha: 1.702, limit: 7.0 };

fn slides(layer: usize) -> bool {
    layer.is_multiple_of(2)
}

fn from_json(keys: &JsonKeys, config: &mut Config) -> Result<(), Problem> {
    config.change_attention(|_, attention| attention.sinks = true);
    config.set_experts(keys.experts("intermediate_size")?, 0);
    config.clamp = Some(Clamp {
        alpha: keys.get("swiglu_alpha")?.unwrap_or(CLAMP.alpha),
        limit: keys.get("swiglu_limit")?.unwrap_or(CLAMP.limit),
    });
    config.biased = [&keys.biased("attention_bias", &ATTENTION)?[..], &[Part::Router], &FEED_FORWARD].concat();
    keys.slide(config, slides)
}

fn from_gguf(keys: &GgufKeys, config: &mut Config) -> Result<(), Problem> {
    config.change_attention(|_, attention| attention.sinks = true);
    config.set_experts(keys.experts()?, 0);
    config.clamp = Some(CLAMP);
    config.slide(Some(keys.required("attention.sliding_window")?), slides);
    Ok(())
}
