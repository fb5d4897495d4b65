//! Granite MoE: Llama with experts, and multipliers on the embedding, the attention, the branches and the logits.

use super::{ATTENTION, Definition, Family, llama};
use crate::gguf::GgufKeys;
use crate::safetensors::JsonKeys;
use crate::{Config, Problem};

pub(super) const GRANITE_MOE: Definition = Definition {
    family: Family::GraniteMoe,
    model_types: &["granitemoe"],
    defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2}"#,
    from_json,
    gguf: Some(("granitemoe", from_gguf)),
};

fn from_json(keys: &JsonKeys, config: &mut Config) -> Result<(), Problem> {
    let multiplier = |key| keys.get(key).map(|value| value.unwrap_or(1.0));
    config.attention_scale = multiplier("attention_multiplier")?;
    config.embedding_scale = multiplier("embedding_multiplier")?;
    config.residual_scale = multiplier("residual_multiplier")?;
    config.logit_divisor = multiplier("logits_scaling")?;
    config.experts = Some(keys.experts("intermediate_size")?);
    config.biased = keys.biased("attention_bias", &ATTENTION)?;
    Ok(())
}

fn from_gguf(keys: &GgufKeys, config: &mut Config) -> Result<(), Problem> {
    llama::from_gguf(keys, config)?;
    config.experts = Some(keys.experts(config)?);
    Ok(())
}
