//! The keys of transformers' `config.json`. An option that changes the maths is implemented or refused, never ignored.

use crate::error::quoted;
use crate::rope::Yarn;
use crate::{Attention, Config, Experts, Mixer, Part, Problem, families};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Options of related models, which no family here implements, and the keys that name a model's own code or files.
const UNSUPPORTED_KEYS: [&str; 9] = [
    "model_file",
    "transformers_weights",
    "use_bidirectional_attention",
    "dual_chunk_attention_config",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "no_rope_layers",
    "per_layer_config",
];
/// The last two say which channels follow which axis of an image. Text has the same position on all.
const ROPE_KEYS: [&str; 9] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
    "finetuned",
    "mrope_section",
    "mrope_interleaved",
];
/// transformers and mlx-lm do not read the last, which DeepSeek's distilled Qwen3 sets.
const YARN_KEYS: [&str; 7] =
    ["beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim", "attn_factor"];
/// What transformers assumes for a Llama's absent keys.
const DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32
}"#;

pub(super) fn keyword(text: &str) -> String {
    text.trim().to_ascii_lowercase()
}

/// An object of a config. An absent key has its default, and one that is `null` has no value.
pub(crate) struct JsonKeys<'j> {
    json: &'j Value,
    defaults: &'j Value,
}

impl JsonKeys<'_> {
    fn value(&self, key: &str) -> &Value {
        self.json.get(key).unwrap_or(&self.defaults[key])
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Problem> {
        // Python writes `32768.0` for a count that was computed.
        let whole = self.value(key).as_f64().filter(|number| number.fract() == 0.0 && (0.0..1e15).contains(number));
        let whole = whole.map(|number| Value::from(number as u64));
        Option::deserialize(whole.as_ref().unwrap_or(self.value(key))).map_err(|error| {
            Problem::Corrupt(format!("{key}: {}", error.to_string().chars().take(200).collect::<String>()))
        })
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, Problem> {
        self.get(key)?.ok_or_else(|| Problem::Corrupt(format!("it has no {key}")))
    }

    pub fn flag(&self, key: &str) -> Result<bool, Problem> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn word(&self, key: &str) -> Result<Option<String>, Problem> {
        Ok(self.get::<String>(key)?.as_deref().map(keyword))
    }

    /// Refuses any value but `implemented`.
    pub fn only(&self, key: &str, implemented: impl Into<Value>) -> Result<(), Problem> {
        let (value, implemented) = (self.value(key), implemented.into());
        let value = value.as_str().map_or_else(|| value.clone(), |text| keyword(text).into());
        if value.is_null() || value == implemented || value.as_f64().is_some_and(|number| implemented == number) {
            return Ok(());
        }
        let shown: String = value.to_string().chars().take(100).collect();
        Err(Problem::Unsupported(format!("its {key} is {shown}, and only {implemented} is implemented")))
    }

    /// `parts`, if the flag `key` gives them biases.
    pub fn biased(&self, key: &str, parts: &[Part]) -> Result<Vec<Part>, Problem> {
        Ok(if self.flag(key)? { parts.into() } else { Vec::new() })
    }

    /// Plain experts, whose inner width is under the key `width`.
    pub fn experts(&self, width: &str) -> Result<Experts, Problem> {
        let aliases = ["n_routed_experts", "num_experts"];
        let count = aliases.into_iter().find(|key| !self.json[key].is_null()).unwrap_or("num_local_experts");
        Ok(Experts::plain(self.required(count)?, self.required("num_experts_per_tok")?, self.required(width)?))
    }

    /// Sets the window of the layers that `layer_types` names, or else of those for which `usually` holds.
    pub fn slide(&self, config: &mut Config, usually: impl Fn(usize) -> bool) -> Result<(), Problem> {
        let slides = self.layers_of_type(config, "sliding_attention", usually)?;
        config.slide(self.get("sliding_window")?, |layer| slides[layer]);
        Ok(())
    }

    /// By layer: whether `layer_types` gives it this name or, without that list, whether `usually` holds.
    pub fn layers_of_type(
        &self,
        config: &Config,
        name: &str,
        usually: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>, Problem> {
        let types = self.layer_types(config)?;
        let has_it = |layer: usize| types.as_ref().map_or_else(|| usually(layer), |types| types[layer] == name);
        Ok((0..config.layers.len()).map(has_it).collect())
    }

    fn layer_types(&self, config: &Config) -> Result<Option<Vec<String>>, Problem> {
        let (Some(types), layers) = (self.get::<Vec<String>>("layer_types")?, config.layers.len()) else {
            return Ok(None);
        };
        if types.len() < layers {
            return Err(Problem::Corrupt(format!("its layer_types cover {} of {layers} layers", types.len())));
        }
        Ok(Some(types.iter().map(|name| keyword(name)).collect()))
    }

    /// Refuses a type of layer that its family has not given that layer.
    fn check_layer_types(&self, config: &Config) -> Result<(), Problem> {
        for (name, mixer) in self.layer_types(config)?.iter().flatten().zip(config.mixers()) {
            let lack = match (name.as_str(), mixer) {
                ("full_attention" | "attention", _) | ("linear_attention", Mixer::DeltaRule(_)) => continue,
                ("sliding_attention", _) if mixer.window().is_some() => continue,
                ("sliding_attention", _) => "its layer_types ask for a sliding window, and it uses none".to_owned(),
                (other, _) => format!("it has a layer of type {}", quoted(other)),
            };
            return Err(Problem::Unsupported(lack));
        }
        Ok(())
    }

    fn rope(&self) -> JsonKeys<'_> {
        let is_set = |value: &&Value| !value.is_null() && value.as_object().is_none_or(|keys| !keys.is_empty());
        let newer = Some(&self.json["rope_parameters"]).filter(|value| !value.is_null());
        let json = Some(&self.json["rope_scaling"]).filter(is_set).or(newer);
        JsonKeys { json: json.unwrap_or(&self.defaults["rope_parameters"]), defaults: &Value::Null }
    }

    /// mlx-lm's key for queries and keys whose rows are in Meta's order.
    pub fn read_rope_order(&self, config: &mut Config) -> Result<(), Problem> {
        config.rope.interleaved = self.flag("rope_traditional")?;
        Ok(())
    }

    /// How much of each head rotates.
    pub fn rotating_fraction(&self) -> Result<f64, Problem> {
        Ok(self.rope().get("partial_rotary_factor")?.or(self.get("partial_rotary_factor")?).unwrap_or(1.0))
    }
}

pub(super) fn config(json: &Value) -> Result<Config, Problem> {
    let model_type = json["model_type"].as_str().ok_or_else(|| Problem::Corrupt("it has no model_type".into()))?;
    let definition = families::by_model_type(&keyword(model_type))?;
    let json = json.get("text_config").filter(|inner| inner.is_object()).unwrap_or(json);
    // One wrapper may hold language models of several families.
    let definition =
        json["model_type"].as_str().map_or(Ok(definition), |own| families::by_model_type(&keyword(own)))?;
    let entries = |text| serde_json::from_str::<Map<_, _>>(text).expect("a family's defaults are JSON");
    let defaults = Value::Object([DEFAULTS, definition.defaults].into_iter().flat_map(entries).collect());
    let keys = JsonKeys { json, defaults: &defaults };
    if let Some(activation) = keys.word("hidden_act")?.filter(|name| name != "silu" && name != "swish") {
        return Err(Problem::Unsupported(format!("its activation is {}", quoted(&activation))));
    }
    keys.only("is_causal", true)?;
    if let Some(key) = UNSUPPORTED_KEYS.into_iter().find(|key| !matches!(json[key], Value::Null | Value::Bool(false))) {
        return Err(Problem::Unsupported(format!("it sets {key}")));
    }
    let (hidden, heads): (usize, usize) = (keys.required("hidden_size")?, keys.required("num_attention_heads")?);
    let head_size = keys.get("head_dim")?.unwrap_or(hidden / heads.max(1));
    let attention = Attention::plain(heads, keys.get("num_key_value_heads")?.unwrap_or(heads), head_size);
    let (layers, ffn) = (keys.required("num_hidden_layers")?, keys.required("intermediate_size")?);
    let mut config = Config {
        vocabulary: keys.required("vocab_size")?,
        context: keys.get("max_position_embeddings")?.unwrap_or(2048),
        norm_epsilon: keys.get("rms_norm_eps")?.unwrap_or(1e-6),
        ..Config::plain(definition.family, hidden, layers, attention, ffn)?
    };
    (definition.from_json)(&keys, &mut config)?;
    keys.check_layer_types(&config)?;
    read_rope(&keys, &mut config)?;
    Ok(config)
}

fn read_rope(outer: &JsonKeys, config: &mut Config) -> Result<(), Problem> {
    let (keys, fraction) = (outer.rope(), outer.rotating_fraction()?);
    if !keys.json.is_object() && !keys.json.is_null() {
        return Err(Problem::Corrupt("its RoPE parameters are not an object".into()));
    }
    let is_unused = |mixer: &Mixer| !matches!(mixer, Mixer::Attention(own) if own.head_size != config.rope.size);
    if fraction != 1.0 && config.attending().is_some_and(is_unused) {
        return Err(Problem::Unsupported(format!("its partial_rotary_factor is {fraction}")));
    }
    // A `rope_scaling` that was added by hand leaves the base where it was.
    let newer = JsonKeys { json: outer.value("rope_parameters"), ..keys };
    let base = keys.get("rope_theta")?.or(newer.get("rope_theta")?).or(outer.get("rope_theta")?);
    config.rope.base = base.unwrap_or(config.rope.base);
    let number = |key| keys.get(key)?.ok_or_else(|| Problem::Corrupt(format!("its RoPE scaling has no {key}")));
    let original = "original_max_position_embeddings";
    let trained = outer.get::<f64>(original)?.or(keys.get(original)?).filter(|&tokens| tokens != 0.0);
    let trained = trained.unwrap_or(config.context as f64);
    let own_keys: &[&str] = match keys.word("rope_type")?.or(keys.word("type")?).as_deref() {
        // Dynamic scaling sets in past `max_position_embeddings`, where the context ends.
        None | Some("default" | "dynamic") => &[],
        Some("linear") => {
            config.rope.position_scale = f64::recip(number("factor")?) as f32;
            &[]
        }
        Some("llama3") => {
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            config.rope.stretch_as_llama3(number("factor")?, trained, low, high);
            &["low_freq_factor", "high_freq_factor"]
        }
        Some("yarn" | "deepseek_yarn") => read_yarn(&keys, trained, config).map(|()| &YARN_KEYS)?,
        Some(other) => return Err(Problem::Unsupported(format!("its RoPE scaling is {}", quoted(other)))),
    };
    let mut given = keys.json.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    match given.find(|(key, _)| !ROPE_KEYS.contains(&key.as_str()) && !own_keys.contains(&key.as_str())) {
        Some((key, _)) => Err(Problem::Unsupported(format!("its RoPE parameters set {}", quoted(key)))),
        None => Ok(()),
    }
}

fn read_yarn(keys: &JsonKeys, trained: f64, config: &mut Config) -> Result<(), Problem> {
    let nonzero = |key| keys.get::<f64>(key).map(|value| value.filter(|&value| value != 0.0));
    let yarn = Yarn {
        factor: keys.get("factor")?.unwrap_or(config.context as f64 / trained),
        trained,
        fast: nonzero("beta_fast")?.unwrap_or(32.0),
        slow: nonzero("beta_slow")?.unwrap_or(1.0),
        truncated: keys.get("truncate")?.unwrap_or(true),
    };
    let of_all_channels = nonzero("mscale_all_dim")?.map(|weight| yarn.sharpening(weight));
    let magnitude = match nonzero("mscale")?.zip(of_all_channels) {
        Some((weight, of_all_channels)) => yarn.sharpening(weight) / of_all_channels,
        None => yarn.sharpening(1.0),
    };
    let magnitude = keys.get("attention_factor")?.unwrap_or(magnitude);
    config.stretch(&yarn, magnitude, of_all_channels.filter(|_| config.is_latent()).unwrap_or(1.0));
    Ok(())
}
