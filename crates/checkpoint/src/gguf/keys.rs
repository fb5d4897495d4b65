//! GGUF's keys. One under the architecture's prefix that nothing reads may change the maths, so it is refused.

use super::header::Value;
use super::names;
use crate::error::quoted;
use crate::rope::Yarn;
use crate::source::Entries;
use crate::{Attention, Config, Experts, Family, Mixer, Problem, families};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

/// Keys that change nothing by themselves, or that the tensors' shapes repeat.
const HARMLESS: [&str; 5] = [
    "vocab_size",
    "tensor_data_layout",
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
];
/// Files with keys under this prefix hold their weights in a rotated basis.
pub(super) const ROTATED_WEIGHTS: &str = "prism.hadamard.";

/// The keys under one architecture's prefix. Zero stands for "not set", as it does for llama.cpp.
pub(crate) struct GgufKeys<'h> {
    values: &'h BTreeMap<String, Value>,
    entries: &'h Entries,
    prefix: String,
    read: RefCell<BTreeSet<&'static str>>,
}

impl GgufKeys<'_> {
    fn get(&self, key: &'static str) -> Option<&Value> {
        self.read.borrow_mut().insert(key);
        self.values.get(&format!("{}{key}", self.prefix))
    }

    fn size(&self, key: &'static str) -> Result<Option<usize>, Problem> {
        match self.get(key) {
            None => Ok(None),
            Some(&Value::Integer(size @ 0..)) => Ok(Some(usize::try_from(size).unwrap_or(usize::MAX))),
            Some(Value::Skipped) => Err(Problem::Unsupported(format!("its {key} differs by layer"))),
            Some(_) => Err(Problem::Corrupt(format!("it gives no whole number for {key}"))),
        }
    }

    pub fn count(&self, key: &'static str) -> Result<Option<usize>, Problem> {
        Ok(self.size(key)?.filter(|&size| size > 0))
    }

    pub fn required(&self, key: &'static str) -> Result<usize, Problem> {
        self.size(key)?.ok_or_else(|| Problem::Corrupt(format!("it gives no whole number for {key}")))
    }

    pub fn number(&self, key: &'static str, default: f32) -> Result<f32, Problem> {
        let number = match self.get(key) {
            None => 0.0,
            Some(&Value::Float(number)) => number as f32,
            Some(&Value::Integer(number)) => number as f32,
            Some(_) => return Err(Problem::Corrupt(format!("its {key} is not a number"))),
        };
        Ok(if number == 0.0 { default } else { number })
    }

    /// Whether some layer has a tensor of this name.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.entries.keys().any(|tensor| names::split(tensor).is_some_and(|(_, rest)| rest == name))
    }

    pub fn layer_has_tensor(&self, layer: usize, name: &str) -> bool {
        self.entries.contains_key(&format!("blk.{layer}.{name}"))
    }

    /// For keys that change nothing in this family.
    pub fn pass_over(&self, keys: &[&'static str]) {
        self.read.borrow_mut().extend(keys);
    }

    /// The inner width of the experts, by their tensors.
    fn expert_width(&self) -> Option<usize> {
        self.entries.iter().find(|(name, _)| name.ends_with(".ffn_down_exps.weight")).map(|(_, entry)| entry.shape[0])
    }

    /// A model without dense layers need not give it.
    fn dense_width(&self) -> Result<usize, Problem> {
        Ok(self.count("feed_forward_length")?.or(self.expert_width()).unwrap_or(0))
    }

    /// Plain experts.
    pub fn experts(&self) -> Result<Experts, Problem> {
        let ffn = self.count("expert_feed_forward_length")?.or(self.expert_width()).unwrap_or(self.dense_width()?);
        Ok(Experts::plain(self.required("expert_count")?, self.required("expert_used_count")?, ffn))
    }

    fn refuse_unread(&self) -> Result<(), Problem> {
        let read = self.read.borrow();
        let unread = |(key, value): &(&String, &Value)| {
            let unset = matches!(value, Value::Integer(0) | Value::Float(0.0));
            let own = key.strip_prefix(&self.prefix).filter(|key| !read.contains(*key) && !HARMLESS.contains(key));
            own.is_some() && !unset || key.starts_with(ROTATED_WEIGHTS)
        };
        let found = self.values.iter().find(unread);
        found.map_or(Ok(()), |(key, _)| Err(Problem::Unsupported(format!("it sets {}", quoted(key)))))
    }
}

/// The config of a whole model's keys and tensors. `entries` is left with the tensors to load, in their weights' shapes.
pub(super) fn config(values: &BTreeMap<String, Value>, entries: &mut Entries) -> Result<Config, Problem> {
    let Some(Value::Text(architecture)) = values.get("general.architecture") else {
        return Err(Problem::Corrupt("it names no architecture".into()));
    };
    let (family, from_gguf) = families::by_architecture(architecture)?;
    let keys = GgufKeys { values, entries, prefix: format!("{architecture}."), read: RefCell::default() };
    let (hidden, heads) = (keys.required("embedding_length")?, keys.required("attention.head_count")?);
    let head_size = keys.size("attention.key_length")?.unwrap_or(hidden / heads.max(1));
    let skipped_layers = keys.count("nextn_predict_layers")?.unwrap_or(0);
    let embedding = entries.get("token_embd.weight");
    let attention = Attention::plain(heads, keys.size("attention.head_count_kv")?.unwrap_or(heads), head_size);
    let layers = keys.required("block_count")?.saturating_sub(skipped_layers);
    let mut config = Config {
        skipped_layers,
        vocabulary: embedding.ok_or_else(|| Problem::Corrupt("it has no tensor token_embd.weight".into()))?.shape[1],
        context: keys.required("context_length")?,
        norm_epsilon: keys.number("attention.layer_norm_rms_epsilon", 0.0)?,
        ..Config::plain(family, hidden, layers, attention, keys.dense_width()?)?
    };
    from_gguf(&keys, &mut config)?;
    read_rope(&keys, &mut config)?;
    config.validate()?;
    let [key_size, value_size] = config.attending().and_then(Mixer::attended_sizes).unwrap_or([head_size; 2]);
    for (key, implemented) in [
        ("attention.key_length", key_size),
        ("attention.value_length", value_size),
        ("rope.dimension_count", config.rope.size),
        ("attention.causal", 1),
    ] {
        if let Some(value) = keys.size(key)?.filter(|&value| value != implemented) {
            return Err(Problem::Unsupported(format!("its {key} is {value}, and only {implemented} is implemented")));
        }
    }
    keys.refuse_unread()?;
    names::settle(&mut config, entries)?;
    Ok(config)
}

fn read_rope(keys: &GgufKeys, config: &mut Config) -> Result<(), Problem> {
    config.rope.base = keys.number("rope.freq_base", config.rope.base)?;
    config.rope.magnitude = keys.number("rope.scaling.attn_factor", 1.0)?;
    let factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0)?)?;
    match keys.get("rope.scaling.type") {
        Some(Value::Text(kind)) if kind == "none" => {}
        Some(Value::Text(kind)) if kind == "yarn" => read_yarn(keys, factor.into(), config)?,
        Some(Value::Text(kind)) if kind != "linear" => {
            return Err(Problem::Unsupported(format!("its RoPE scaling is {}", quoted(kind))));
        }
        _ => config.rope.position_scale = factor.recip(),
    }
    Ok(())
}

fn read_yarn(keys: &GgufKeys, factor: f64, config: &mut Config) -> Result<(), Problem> {
    let yarn = Yarn {
        factor,
        trained: keys.count("rope.scaling.original_context_length")?.unwrap_or(config.context) as f64,
        fast: keys.number("rope.scaling.yarn_beta_fast", 32.0)?.into(),
        slow: keys.number("rope.scaling.yarn_beta_slow", 1.0)?.into(),
        // The published gpt-oss files are older than this key.
        truncated: keys.size("rope.scaling.yarn_truncate")?.map_or(config.family != Family::GptOss, |flag| flag != 0),
    };
    // A tenth of `mscale_all_dim`. GGUF has no key for `mscale`, which equals it in DeepSeek's and Kimi's models.
    let tenth = if config.is_latent() { keys.number("rope.scaling.yarn_log_multiplier", 0.0)? } else { 0.0 };
    let magnitude = if tenth == 0.0 { yarn.sharpening(1.0) } else { 1.0 };
    config.stretch(&yarn, magnitude, yarn.sharpening(10.0 * f64::from(tenth)));
    Ok(())
}
