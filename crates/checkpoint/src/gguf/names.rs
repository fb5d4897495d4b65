//! GGUF's tensor names.

use crate::error::quoted;
use crate::source::Entries;
use crate::view::{Format, Name, Pick};
use crate::{Config, Part, Problem, Weight};
use std::collections::BTreeSet;

/// Where a weight may be, the usual place first.
pub(super) fn of(config: &Config, weight: Weight) -> Vec<Name> {
    let name = |tensor: &str| Name::from(tensor.to_owned());
    let (layer, part) = match weight {
        Weight::Embedding => return vec![name("token_embd.weight")],
        Weight::Head => return vec![name("output.weight")],
        Weight::FinalNorm => return vec![name("output_norm.weight")],
        Weight::RopeFactors => return vec![name("rope_freqs.weight")],
        Weight::Layer(layer, part) | Weight::Bias(layer, part) => (layer, part),
    };
    let matrix = |stem: &str| name(&format!("{stem}.weight"));
    let names = match part {
        Part::Gate | Part::Up if matches!(weight, Weight::Layer(..)) && config.experts_at(layer).is_some() => {
            let (outputs, is_up) = (weight.shape(config)[1], part == Part::Up);
            let rows = Some(Pick { first: usize::from(is_up) * outputs, step: 1, of: 2 * outputs });
            vec![
                matrix(if is_up { "ffn_up_exps" } else { "ffn_gate_exps" }),
                Name { rows, ..matrix("ffn_gate_up_exps") },
            ]
        }
        Part::Gate | Part::Up | Part::Down => {
            let stacked = if config.experts_at(layer).is_some() { "_exps" } else { "" };
            vec![matrix(&format!("ffn_{}{stacked}", format!("{part:?}").to_lowercase()))]
        }
        Part::AttentionNorm => vec![matrix("attn_norm")],
        Part::FfnNorm => vec![matrix("ffn_norm"), matrix("post_attention_norm")],
        Part::Router => vec![matrix("ffn_gate_inp")],
        Part::SelectionBias => vec![name("exp_probs_b.bias")],
        Part::SharedGate => vec![matrix("ffn_gate_shexp")],
        Part::SharedUp => vec![matrix("ffn_up_shexp")],
        Part::SharedDown => vec![matrix("ffn_down_shexp")],
        Part::SharedScale => vec![matrix("ffn_gate_inp_shexp")],
        _ => config.layers[layer].mixer.names(part, Format::Gguf),
    };
    names.into_iter().map(|name| name.in_layer(&format!("blk.{layer}."), matches!(weight, Weight::Bias(..)))).collect()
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
    let skipped = config.layers.len()..config.layers.len() + config.skipped_layers;
    entries.retain(|name, _| !split(name).is_some_and(|(layer, _)| skipped.contains(&layer)));
    let has_bias = |part: &Part| {
        let biases = (0..config.layers.len()).map(|layer| Weight::Bias(layer, *part));
        let mut biases = biases.filter(|bias| bias.spec(config).is_some()).peekable();
        biases.peek().is_some() && biases.all(|bias| entries.contains_key(&of(config, bias)[0].tensor))
    };
    config.biased = [Query, Key, Value, QueryDown, KvDown, AttentionOut, Router, Gate, Up, Down]
        .into_iter()
        .filter(has_bias)
        .collect();

    let mut known = BTreeSet::new();
    let names = |weight| of(config, weight).into_iter().map(move |name| (weight, name.tensor));
    for (weight, name) in Weight::all(config).into_iter().flat_map(names) {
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
