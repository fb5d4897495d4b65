//! The names and layouts of tensors: as models are published, as transformers 5 may save them, and as mlx-lm does.

use crate::view::{Format, Name, Pick};
use crate::{Config, Family, Part, Weight};

pub(super) const HEAD: &str = "lm_head.weight";

/// Where a weight may be, the published place first.
pub(super) fn of(config: &Config, weight: Weight) -> Vec<Name> {
    let (layer, part, suffix) = match weight {
        Weight::Embedding => return vec![name("model.embed_tokens.weight")],
        Weight::Head => return vec![name(HEAD)],
        Weight::FinalNorm => return vec![name("model.norm.weight")],
        Weight::RopeFactors => return Vec::new(),
        Weight::Layer(layer, part) => (layer, part, "weight"),
        Weight::Bias(layer, part) => (layer, part, "bias"),
    };
    let module = |module: &str| name(format!("{module}.{suffix}"));
    let names = match part {
        Part::Gate | Part::Up | Part::Down if weight.expert_layer(config).is_some() => {
            experts(config, part, suffix, Weight::Layer(layer, part).shape(config)[1])
        }
        Part::Gate | Part::Up | Part::Down => vec![module(&format!("mlp.{}", projection(part)))],
        Part::SharedGate | Part::SharedUp | Part::SharedDown => {
            ["shared_experts", "shared_expert"].map(|block| module(&format!("mlp.{block}.{}", projection(part)))).into()
        }
        Part::SharedScale => vec![module("mlp.shared_expert_gate")],
        Part::Router => match config.family {
            Family::GraniteMoe => vec![module("block_sparse_moe.router.layer"), module("block_sparse_moe.router")],
            Family::Mixtral => vec![module("block_sparse_moe.gate"), module("mlp.gate")],
            Family::GptOss => vec![module("mlp.router")],
            _ => vec![module("mlp.gate")],
        },
        Part::SelectionBias => vec![name("mlp.gate.e_score_correction_bias")],
        Part::AttentionNorm => vec![module("input_layernorm")],
        Part::FfnNorm => vec![module("post_attention_layernorm")],
        _ => config.layers[layer].mixer.names(part, Format::Safetensors),
    };
    names.into_iter().map(|name| name.in_layer(&format!("model.layers.{layer}."), suffix == "bias")).collect()
}

/// Whether transformers adds one to this weight before it multiplies by it.
pub(super) fn is_norm_less_one(config: &Config, weight: Weight) -> bool {
    use Part::*;
    matches!(config.family, Family::Qwen35 | Family::Qwen35Moe | Family::Qwen3Next)
        && matches!(weight, Weight::FinalNorm | Weight::Layer(_, AttentionNorm | FfnNorm | QueryNorm | KeyNorm))
}

/// The name of a tensor or module of a model that sees images, as its language model alone would have it.
pub(super) fn unwrapped(name: &str) -> String {
    let of_transformers = name.strip_prefix("model.language_model.").map(|rest| format!("model.{rest}"));
    of_transformers.unwrap_or_else(|| name.strip_prefix("language_model.").unwrap_or(name).to_owned())
}

/// The layer that a tensor belongs to.
pub(super) fn layer(tensor: &str) -> Option<usize> {
    tensor.strip_prefix("model.layers.")?.split_once('.')?.0.parse().ok()
}

fn name(tensor: impl Into<String>) -> Name {
    tensor.into().into()
}

fn projection(part: Part) -> &'static str {
    match part {
        Part::Gate | Part::SharedGate => "gate_proj",
        Part::Up | Part::SharedUp => "up_proj",
        _ => "down_proj",
    }
}

/// `outputs` are those of one expert's matrix.
fn experts(config: &Config, part: Part, suffix: &str, outputs: usize) -> Vec<Name> {
    let (projection, down, index) = (projection(part), part == Part::Down, usize::from(part == Part::Up));
    let fused = if down { "down_proj" } else { "gate_up_proj" };
    if config.family == Family::GptOss {
        // Outputs of the gate and of the up projection alternate.
        let picked = (!down).then_some(Pick { first: index, step: 2, of: 2 * outputs });
        let fused = |ending: &str| name(format!("mlp.experts.{fused}{ending}"));
        let mlx = name(format!("mlp.experts.{projection}.{suffix}"));
        return match suffix {
            "bias" => vec![Name { columns: picked, ..fused("_bias") }, mlx],
            _ => vec![
                Name { rows: picked, ..fused("_blocks") },
                Name { columns: picked, transposed: true, ..fused("") },
                mlx,
            ],
        };
    }

    let rows = (!down).then_some(Pick { first: index * outputs, step: 1, of: 2 * outputs });
    let (published, blocks): (_, &[&str]) = match config.family {
        Family::GraniteMoe => {
            let linear = if down { "output_linear" } else { "input_linear" };
            (Name { rows, ..name(format!("block_sparse_moe.{linear}.{suffix}")) }, &["block_sparse_moe"])
        }
        Family::Mixtral => {
            let matrix = if down { "w2" } else { ["w1", "w3"][index] };
            (name(format!("block_sparse_moe.experts.*.{matrix}.{suffix}")), &["block_sparse_moe", "mlp"])
        }
        _ => (name(format!("mlp.experts.*.{projection}.{suffix}")), &["mlp"]),
    };
    let stacked = blocks.iter().flat_map(|block| {
        let mlx = name(format!("{block}.switch_mlp.{projection}.{suffix}"));
        [mlx].into_iter().chain((suffix == "weight").then(|| Name { rows, ..name(format!("{block}.experts.{fused}")) }))
    });
    // As Qwen3-VL's are published.
    let transposed = (config.family == Family::Qwen3Moe && suffix == "weight").then(|| Name {
        columns: rows,
        transposed: true,
        ..name(format!("mlp.experts.{fused}"))
    });
    [published].into_iter().chain(stacked).chain(transposed).collect()
}
