//! A real checkpoint that says what a test wants. Its layers add nothing, so each token depends on the one before it
//! alone, and its vocabulary has a token for each few bytes of its scripts.

use crate::support::*;
use serde_json::{Map, Value, json};
use std::fs;
use std::path::Path;

/// What the template appends for each cue. Being white space, they leave an open think block open.
const SIGNALS: [u8; 4] = *b"\t\x0b\x0c ";
const PIECE_BYTES: usize = 5;
const END_TOKEN: usize = 2;

pub struct Puppet<'p> {
    pub template: String,
    /// What it says by default.
    pub script: &'p str,
    /// What it says instead if the last message has the cue in it.
    pub cues: &'p [(&'p str, &'p str)],
    /// Special tokens, which may stand once in the scripts.
    pub specials: &'p [&'p str],
}

pub fn real_template(peers: &Path, name: &str) -> String {
    fs::read_to_string(peers.join(format!("src/models/templates/{name}.jinja"))).unwrap()
}

pub fn plain_template() -> String {
    fs::read_to_string(tiny("llama-9x3/chat_template.jinja")).unwrap()
}

/// As a byte-level tokenizer's file writes them.
fn spell(bytes: &[u8]) -> String {
    let is_printed = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    let shifted = |byte: u8| 256 + (0..byte).filter(|other| !is_printed(other)).count() as u32;
    let letter = |&byte| char::from_u32(if is_printed(&byte) { byte.into() } else { shifted(byte) }).unwrap();
    bytes.iter().map(letter).collect()
}

impl Puppet<'_> {
    /// Adds the script's tokens. No merge leads to them, so no prompt has them unless they are special.
    fn add_tokens(&self, script: &str, tokenizer: &mut Value) -> Vec<usize> {
        let (mut rest, mut tokens) = (script.as_bytes(), Vec::new());
        let special_at = |text: &[u8]| self.specials.iter().find(|special| text.starts_with(special.as_bytes()));
        while !rest.is_empty() {
            let known = tokenizer["model"]["vocab"].as_object().unwrap();
            let id = known.len();
            let (name, length) = if let Some(special) = special_at(rest) {
                let mut added = tokenizer["added_tokens"][0].clone();
                (added["id"], added["content"]) = (id.into(), (*special).into());
                tokenizer["added_tokens"].as_array_mut().unwrap().push(added);
                (special.to_string(), special.len())
            } else {
                let end = (0..rest.len()).find(|&at| special_at(&rest[at..]).is_some()).unwrap_or(rest.len());
                let is_new = |bytes| !known.contains_key(&spell(bytes));
                let fits = |&cut: &usize| is_new(&rest[..cut]) && is_new(&rest[cut..end]);
                let length = (PIECE_BYTES..end.saturating_sub(PIECE_BYTES)).find(fits).unwrap_or(end);
                (spell(&rest[..length]), length)
            };
            assert!(tokenizer["model"]["vocab"][&name].is_null(), "{name} stands twice in the scripts");
            tokenizer["model"]["vocab"][&name] = id.into();
            tokens.push(id);
            rest = &rest[length..];
        }
        tokens
    }

    pub fn write(&self, folder: &Path) {
        self.write_sized(folder, 8, 8192);
    }

    pub fn write_sized(&self, folder: &Path, head_size: usize, context: usize) {
        let read =
            |name| serde_json::from_slice::<Value>(&fs::read(tiny(&format!("llama-9x3/{name}"))).unwrap()).unwrap();
        let (mut tokenizer, mut config) = (read("tokenizer.json"), read("config.json"));
        let mut template = self.template.trim_end().to_owned();
        // Each token with the next. `None` stands for all that are not listed.
        let mut steps: Vec<(Option<usize>, usize)> = Vec::new();
        let cued = self.cues.iter().zip(SIGNALS).map(|(&(cue, script), signal)| (Some((cue, signal)), script));
        for (cue, script) in [(None, self.script)].into_iter().chain(cued) {
            let start = cue.map(|(cue, signal)| {
                let is_cued = format!("add_generation_prompt and '{cue}' in messages[-1].content | string");
                template += &format!("{{% if {is_cued} %}}{{{{ '{}' }}}}{{% endif %}}", signal as char);
                tokenizer["model"]["vocab"][spell(&[signal])].as_u64().unwrap() as usize
            });
            let tokens = self.add_tokens(script, &mut tokenizer);
            let before = [start].into_iter().chain(tokens.iter().copied().map(Some));
            steps.extend(before.zip(tokens.iter().copied().chain([END_TOKEN])));
        }
        let (size, width) = (tokenizer["model"]["vocab"].as_object().unwrap().len(), steps.len().next_multiple_of(32));
        let sizes = json!({
            "vocab_size": size, "hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 2,
            "head_dim": head_size, "num_attention_heads": 2, "num_key_value_heads": 2,
            "tie_word_embeddings": false, "max_position_embeddings": context,
        });
        config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
        fs::create_dir_all(folder).unwrap();
        for (name, bytes) in [
            ("config.json", config.to_string().into_bytes()),
            ("tokenizer.json", tokenizer.to_string().into_bytes()),
            ("tokenizer_config.json", read("tokenizer_config.json").to_string().into_bytes()),
            ("chat_template.jinja", template.into_bytes()),
            ("model.safetensors", weights(&steps, size, width, 2 * head_size)),
        ] {
            fs::write(folder.join(name), bytes).unwrap();
        }
    }
}

/// Each step has a channel of its own, which its token's embedding sets and its successor's logit reads.
fn weights(steps: &[(Option<usize>, usize)], size: usize, width: usize, heads_width: usize) -> Vec<u8> {
    let (mut embedding, mut head) = (vec![0.0; size * width], vec![0.0; size * width]);
    for token in 0..size {
        embedding[token * width + steps.iter().position(|step| step.0 == Some(token)).unwrap_or(0)] = 1.0;
    }
    steps.iter().enumerate().for_each(|(channel, (_, next))| head[next * width + channel] = 10.0);
    let (mut header, mut data) = (Map::new(), Vec::new());
    let mut add = |name: &str, shape: &[usize], values: &[f32]| {
        let start = data.len();
        data.extend(values.iter().cycle().take(shape.iter().product()).flat_map(|value| value.to_le_bytes()));
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(format!("{name}.weight"), entry);
    };
    add("model.embed_tokens", &[size, width], &embedding);
    add("lm_head", &[size, width], &head);
    add("model.norm", &[width], &[1.0]);
    for layer in 0..2 {
        for (names, shape) in [
            (&["input_layernorm", "post_attention_layernorm"][..], &[width][..]),
            (&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], &[heads_width, width]),
            (&["self_attn.o_proj"], &[width, heads_width]),
            (&["mlp.gate_proj", "mlp.up_proj"], &[64, width]),
            (&["mlp.down_proj"], &[width, 64]),
        ] {
            names.iter().for_each(|name| add(&format!("model.layers.{layer}.{name}"), shape, &[0.0]));
        }
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
