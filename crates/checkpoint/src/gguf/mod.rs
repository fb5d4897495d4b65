//! GGUF's keys and tensor names.

mod header;

use crate::error::quoted;
use crate::source::{self, Name, Source};
use crate::{Config, Experts, Family, Part, Problem, Rope, Weight};
use header::{Header, Value};
use std::path::Path;

pub(crate) fn open(path: &Path) -> Result<Source, Problem> {
    let (file, file_bytes) = source::open_file(path)?;
    let header = header::read(&file, file_bytes)?;
    if matches!(header.values.get("split.count"), Some(Value::Integer(2..))) {
        return Err(Problem::Unsupported("it is one of several parts, which llama-gguf-split --merge can join".into()));
    }
    let config = config(&header)?;
    Ok(Source { config, files: vec![(path.to_owned(), file)], entries: header.entries, name })
}

/// The keys under one architecture's prefix.
struct Keys<'h> {
    header: &'h Header,
    architecture: &'h str,
}

impl Keys<'_> {
    fn get(&self, key: &str) -> Option<&Value> {
        self.header.values.get(&format!("{}.{key}", self.architecture))
    }

    fn size(&self, key: &str, default: Option<usize>) -> Result<usize, Problem> {
        let size = match self.get(key) {
            None => default,
            Some(&Value::Integer(size)) => usize::try_from(size).ok(),
            Some(Value::Skipped) => return Err(Problem::Unsupported(format!("its {key} differs by layer"))),
            Some(_) => None,
        };
        size.ok_or_else(|| Problem::Corrupt(format!("it gives no whole number for {key}")))
    }

    /// Zero stands for "not set", as it does for llama.cpp.
    fn number(&self, key: &str, default: f32) -> Result<f32, Problem> {
        let number = match self.get(key) {
            None => 0.0,
            Some(&Value::Float(number)) => number as f32,
            Some(&Value::Integer(number)) => number as f32,
            Some(_) => return Err(Problem::Corrupt(format!("its {key} is not a number"))),
        };
        Ok(if number == 0.0 { default } else { number })
    }
}

fn config(header: &Header) -> Result<Config, Problem> {
    let Some(Value::Text(architecture)) = header.values.get("general.architecture") else {
        return Err(Problem::Corrupt("it names no architecture".into()));
    };
    let family = Family::from_name(architecture)?;
    let keys = Keys { header, architecture };
    let hidden = keys.size("embedding_length", None)?;
    let heads = keys.size("attention.head_count", None)?;
    let head_size = keys.size("attention.key_length", Some(hidden / heads.max(1)))?;
    for (key, implemented) in
        [("attention.value_length", head_size), ("rope.dimension_count", head_size), ("attention.sliding_window", 0)]
    {
        let value = keys.size(key, Some(implemented))?;
        if value != implemented {
            return Err(Problem::Unsupported(format!("its {key} is {value}, and only {implemented} is implemented")));
        }
    }
    let stretch = match keys.get("rope.scaling.type") {
        Some(Value::Text(kind)) if kind == "none" => 1.0,
        Some(Value::Text(kind)) if kind != "linear" => {
            return Err(Problem::Unsupported(format!("its RoPE scaling is {}", quoted(kind))));
        }
        _ => keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0)?)?,
    };
    let experts = match keys.size("expert_count", Some(0))? {
        0 => None,
        count => Some(Experts { count, per_token: keys.size("expert_used_count", None)? }),
    };
    let embedding = header.entries.get("token_embd.weight");
    Ok(Config {
        family,
        layers: keys.size("block_count", None)?,
        hidden,
        heads,
        kv_heads: keys.size("attention.head_count_kv", Some(heads))?,
        head_size,
        ffn: keys.size("feed_forward_length", None)?,
        experts,
        vocabulary: embedding.ok_or_else(|| Problem::Corrupt("it has no tensor token_embd.weight".into()))?.shape[1],
        context: keys.size("context_length", None)?,
        norm_epsilon: keys.number("attention.layer_norm_rms_epsilon", 0.0)?,
        rope: Rope {
            base: keys.number("rope.freq_base", 10_000.0)?,
            position_scale: stretch.recip(),
            interleaved: true,
            factors: None,
        },
        attention_scale: keys.number("attention.scale", (head_size as f32).sqrt().recip())?,
        embedding_scale: keys.number("embedding_scale", 1.0)?,
        residual_scale: keys.number("residual_scale", 1.0)?,
        logit_divisor: keys.number("logit_scale", 1.0)?,
    })
}

fn name(config: &Config, weight: Weight) -> Name {
    let (layer, part, suffix) = match weight {
        Weight::Embedding => return "token_embd.weight".to_owned().into(),
        Weight::Head => return "output.weight".to_owned().into(),
        Weight::FinalNorm => return "output_norm.weight".to_owned().into(),
        Weight::RopeFactors => return "rope_freqs.weight".to_owned().into(),
        Weight::Layer(layer, part) => (layer, part, "weight"),
        Weight::Bias(layer, part) => (layer, part, "bias"),
    };
    let stacked = if config.experts.is_some() { "_exps" } else { "" };
    let (stem, stacked) = match part {
        Part::AttentionNorm => ("attn_norm", ""),
        Part::Query => ("attn_q", ""),
        Part::Key => ("attn_k", ""),
        Part::Value => ("attn_v", ""),
        Part::AttentionOut => ("attn_output", ""),
        Part::FfnNorm => ("ffn_norm", ""),
        Part::Router => ("ffn_gate_inp", ""),
        Part::Gate => ("ffn_gate", stacked),
        Part::Up => ("ffn_up", stacked),
        Part::Down => ("ffn_down", stacked),
    };
    format!("blk.{layer}.{stem}{stacked}.{suffix}").into()
}
