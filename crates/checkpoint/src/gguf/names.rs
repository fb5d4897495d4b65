//! GGUF's tensor names.

use crate::error::quoted;
use crate::source::Entries;
use crate::{Config, Family, Part, Problem, Weight};
use std::collections::BTreeSet;

pub(super) fn tensor(config: &Config, weight: Weight) -> String {
    let (layer, part, suffix) = match weight {
        Weight::Embedding => return "token_embd.weight".into(),
        Weight::Head => return "output.weight".into(),
        Weight::FinalNorm => return "output_norm.weight".into(),
        Weight::RopeFactors => return "rope_freqs.weight".into(),
        Weight::Layer(layer, part @ Part::SelectionBias) | Weight::Bias(layer, part) => (layer, part, "bias"),
        Weight::Layer(layer, part) => (layer, part, "weight"),
    };
    let stem = match part {
        Part::AttentionNorm => "attn_norm",
        Part::Query if config.latent.is_some_and(|latent| latent.query_rank.is_some()) => "attn_q_b",
        Part::Query => "attn_q",
        Part::Key => "attn_k",
        Part::Value => "attn_v",
        Part::AttentionOut => "attn_output",
        Part::FfnNorm if matches!(config.family, Family::GptOss | Family::Glm4Moe) => "post_attention_norm",
        Part::FfnNorm => "ffn_norm",
        Part::Router => "ffn_gate_inp",
        Part::Gate => "ffn_gate",
        Part::Up => "ffn_up",
        Part::Down => "ffn_down",
        Part::QueryNorm => "attn_q_norm",
        Part::KeyNorm => "attn_k_norm",
        Part::Sinks => "attn_sinks",
        Part::QueryDown => "attn_q_a",
        Part::QueryDownNorm => "attn_q_a_norm",
        Part::KvDown => "attn_kv_a_mqa",
        Part::KvDownNorm => "attn_kv_a_norm",
        Part::KeyUp => "attn_k_b",
        Part::ValueUp => "attn_v_b",
        Part::SelectionBias => "exp_probs_b",
        Part::SharedGate => "ffn_gate_shexp",
        Part::SharedUp => "ffn_up_shexp",
        Part::SharedDown => "ffn_down_shexp",
    };
    let stacked = if weight.expert_layer(config).is_some() { "_exps" } else { "" };
    format!("blk.{layer}.{stem}{stacked}.{suffix}")
}

/// A tensor's layer, and the rest of its name.
pub(super) fn split(tensor: &str) -> Option<(usize, &str)> {
    let (layer, rest) = tensor.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// Notes which matrices have biases, drops the layers that are not loaded, and refuses tensors that are left over.
///
/// That refusal comes before any weight is found missing, since a file that holds it in another form is not corrupt.
pub(super) fn settle(config: &mut Config, entries: &mut Entries) -> Result<(), Problem> {
    use Part::*;
    let skipped = config.layers..config.layers + config.skipped_layers;
    entries.retain(|name, _| !split(name).is_some_and(|(layer, _)| skipped.contains(&layer)));
    let has_bias = |part: &Part| {
        let mut layers = (0..config.layers).filter(|&layer| Part::all(config, layer).contains(part)).peekable();
        layers.peek().is_some() && layers.all(|layer| entries.contains_key(&tensor(config, Weight::Bias(layer, *part))))
    };
    config.biased = [Query, Key, Value, QueryDown, KvDown, AttentionOut, Router, Gate, Up, Down]
        .into_iter()
        .filter(has_bias)
        .collect();

    let mut known = BTreeSet::new();
    for weight in Weight::all(config) {
        let name = tensor(config, weight);
        // The experts' biases are stored as the rows of one matrix.
        if let (Weight::Bias(..), Some(entry)) = (weight, entries.get_mut(&name))
            && let [values, experts, 1] = entry.shape
        {
            entry.shape = [values, 1, experts];
        }
        known.insert(name);
    }
    match entries.keys().find(|name| !known.contains(*name)) {
        Some(name) => {
            Err(Problem::Unsupported(format!("it has a tensor {} that its family does not use", quoted(name))))
        }
        None => Ok(()),
    }
}
