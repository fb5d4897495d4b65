//! What the files beside `tokenizer.json` say about special tokens, chat and sampling.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use serde_json::Value;
use tokenizers::AddedToken;

use crate::{Error, SamplingFields};

const MAX_FILE_BYTES: u64 = 256 << 20;

pub(crate) struct Settings {
    pub chat_template: Option<String>,
    pub tool_template: Option<String>,
    pub sampling: SamplingFields,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    pub end_tokens: Vec<u32>,
    pub adds_bos: bool,
    /// transformers' name for the tokenizer's code.
    pub class: Option<String>,
    /// In the order of their ids. `tokenizer.json` may lack some.
    pub added_tokens: Vec<(u32, AddedToken)>,
}

impl Settings {
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        let tokenizer = read_json(&folder.join("tokenizer_config.json"))?;
        let special = read_json(&folder.join("special_tokens_map.json"))?;
        let generation = read_json(&folder.join("generation_config.json"))?;
        let model = read_json(&folder.join("config.json"))?;
        let token = |name: &str| token_text(&tokenizer[name]).or_else(|| token_text(&special[name]));
        let end_tokens = [&generation, &model, &model["text_config"]].map(|config| ids(&config["eos_token_id"]));
        let mut sampling = SamplingFields::read(|name| generation[name].as_f64());
        if generation["do_sample"] == false {
            sampling.temperature = Some(0.0);
        }
        let listed = |name| named_template(&tokenizer["chat_template"], name);
        let own_file = read_optional(&folder.join("chat_template.jinja"))?;
        // Older models that see images have theirs only here.
        let processor = read_json(&folder.join("chat_template.json"))?;
        let tool_file = read_optional(&folder.join("additional_chat_templates/tool_use.jinja"))?;
        Ok(Self {
            // As in transformers, a template in a file of its own overrules the whole list.
            tool_template: tool_file.or_else(|| listed("tool_use").filter(|_| own_file.is_none())),
            chat_template: own_file
                .or_else(|| listed("default"))
                .or_else(|| named_template(&processor["chat_template"], "default")),
            sampling,
            bos_token: token("bos_token"),
            eos_token: token("eos_token"),
            end_tokens: end_tokens.into_iter().find(|ids| !ids.is_empty()).unwrap_or_default(),
            adds_bos: tokenizer["add_bos_token"] == true,
            class: tokenizer["tokenizer_class"].as_str().map(str::to_owned),
            added_tokens: added_tokens(&tokenizer["added_tokens_decoder"]),
        })
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let read = || -> io::Result<String> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_FILE_BYTES {
            return Err(ErrorKind::FileTooLarge.into());
        }
        io::read_to_string(file.take(MAX_FILE_BYTES))
    };
    let text = read().map_err(|cause| Error::Unreadable { path: path.to_owned(), cause })?;
    // Some editors start a file with a byte order mark.
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

fn read_optional(path: &Path) -> Result<Option<String>, Error> {
    path.exists().then(|| read_text(path)).transpose()
}

/// Null if the file is missing.
fn read_json(path: &Path) -> Result<Value, Error> {
    let Some(text) = read_optional(path)? else { return Ok(Value::Null) };
    pyrosome_checkpoint::parse_python_json(text.as_bytes()).map_err(|error| Error::invalid(path, error))
}

/// A token is written as its text, or as an object with that text and flags.
fn token_text(token: &Value) -> Option<String> {
    token.as_str().or_else(|| token["content"].as_str()).map(str::to_owned)
}

/// One id or a list.
fn ids(value: &Value) -> Vec<u32> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// `templates` is the default one alone, a list of named ones, or an object of them by name.
fn named_template(templates: &Value, name: &str) -> Option<String> {
    let template = match templates {
        Value::Array(list) => &list.iter().find(|entry| entry["name"] == name)?["template"],
        Value::String(_) if name == "default" => templates,
        _ => &templates[name],
    };
    template.as_str().map(str::to_owned)
}

fn added_tokens(by_id: &Value) -> Vec<(u32, AddedToken)> {
    let parse = |(id, token): (&String, &Value)| Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?));
    let mut tokens: Vec<(u32, AddedToken)> = by_id.as_object().into_iter().flatten().filter_map(parse).collect();
    tokens.sort_by_key(|(id, _)| *id);
    tokens
}
