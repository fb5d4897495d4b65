//! A chat completion request. Unknown fields are tolerated, and what cannot be honoured is refused by name.

use crate::ApiError;
use crate::answer::{ChatRequest, random};
use pyrosome_engine::Sampling;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::fmt::Display;
use std::ops::RangeInclusive;

const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Deserialize)]
pub(crate) struct ChatBody {
    model: String,
    messages: Vec<Map<String, Value>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    #[serde(alias = "repeat_penalty")]
    repetition_penalty: Option<f32>,
    seed: Option<i128>,
    #[serde(default)]
    stop: Value,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    ignore_eos: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
    n: Option<i64>,
    tools: Option<Vec<Value>>,
    #[serde(default)]
    tool_choice: Value,
    #[serde(default)]
    response_format: Value,
    logit_bias: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

fn within<T: PartialOrd + Display>(
    name: &str,
    value: Option<T>,
    default: T,
    range: RangeInclusive<T>,
) -> Result<T, ApiError> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(ApiError::invalid(format!("{name} is {value}, but must be from {} to {}", range.start(), range.end())))
        }
        value => Ok(value.unwrap_or(default)),
    }
}

impl ChatBody {
    pub fn stream(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn include_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn validate(self) -> Result<ChatRequest, ApiError> {
        let unsupported = [
            ("n other than 1", self.n.is_some_and(|n| n != 1)),
            ("tools", self.tools.as_ref().is_some_and(|tools| !tools.is_empty()) && self.tool_choice != "none"),
            (
                "a response_format other than text",
                !self.response_format.is_null() && self.response_format["type"] != "text",
            ),
            ("logit_bias", self.logit_bias.as_ref().is_some_and(|bias| !bias.is_empty())),
        ];
        if let Some((name, _)) = unsupported.into_iter().find(|&(_, asked)| asked) {
            return Err(ApiError::invalid(format!(
                "this version does not support {name}; leave it out of the request"
            )));
        }
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages is empty; give at least one"));
        }
        // Clients of llama.cpp send -1 for no limit.
        let max_tokens = self.max_completion_tokens.or(self.max_tokens).filter(|&count| count != -1);
        within("max_tokens", max_tokens, 1, 1..=i64::MAX)?;
        Ok(ChatRequest {
            sampling: self.sampling()?,
            model: self.model,
            messages: self.messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?,
            template_arguments: self.chat_template_kwargs.unwrap_or_default(),
            max_tokens: max_tokens.map(|count| count as usize),
            stop: stop_strings(self.stop)?,
            ignore_eos: self.ignore_eos == Some(true),
        })
    }

    fn sampling(&self) -> Result<Sampling, ApiError> {
        let mut sampling = Sampling::default();
        sampling.temperature = within("temperature", self.temperature, sampling.temperature, 0.0..=100.0)?;
        sampling.top_k = within("top_k", self.top_k, 0, -1..=i64::MAX)?.max(0) as usize;
        sampling.top_p = within("top_p", self.top_p, sampling.top_p, 0.0..=1.0)?;
        sampling.min_p = within("min_p", self.min_p, sampling.min_p, 0.0..=1.0)?;
        sampling.presence_penalty = within("presence_penalty", self.presence_penalty, 0.0, -2.0..=2.0)?;
        sampling.frequency_penalty = within("frequency_penalty", self.frequency_penalty, 0.0, -2.0..=2.0)?;
        sampling.repetition_penalty = within("repetition_penalty", self.repetition_penalty, 1.0, 0.01..=100.0)?;
        sampling.seed = self.seed.map_or_else(random, |seed| seed as u64);
        let alternatives = within("top_logprobs", self.top_logprobs, 0, 0..=20)? as usize;
        sampling.logprobs = (self.logprobs == Some(true) || alternatives > 0).then_some(alternatives);
        Ok(sampling)
    }
}

/// Gives templates what they expect: a known role, and the content as one text.
fn message((index, mut message): (usize, Map<String, Value>)) -> Result<Value, ApiError> {
    let invalid = |problem: &str| ApiError::invalid(format!("messages[{index}] {problem}"));
    let role = match message.get("role").and_then(Value::as_str).map(|role| role.trim().to_ascii_lowercase()) {
        Some(role) if role == "developer" => "system".to_owned(),
        Some(role) if ["system", "user", "assistant", "tool"].contains(&role.as_str()) => role,
        _ => return Err(invalid("needs a role of system, developer, user, assistant or tool")),
    };
    let text = |part: &Value| match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text.to_owned()),
        _ => Err(invalid(&format!("has a part of type {}, and only text is supported", part["type"]))),
    };
    let content = match message.remove("content").unwrap_or_default() {
        Value::String(text) => text,
        Value::Array(parts) => parts.iter().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"),
        Value::Null if role == "assistant" => String::new(),
        _ => return Err(invalid("needs content: a string, or a list of text parts")),
    };
    message.retain(|_, value| !value.is_null());
    message.extend([("role".to_owned(), role.into()), ("content".to_owned(), content.into())]);
    Ok(message.into())
}

fn stop_strings(stop: Value) -> Result<Vec<String>, ApiError> {
    let values = match stop {
        Value::Null => Vec::new(),
        Value::Array(values) => values,
        single => vec![single],
    };
    let text = |value: &Value| value.as_str().filter(|text| text.len() <= MAX_STOP_BYTES).map(str::to_owned);
    let strings =
        values.iter().map(text).collect::<Option<Vec<_>>>().filter(|strings| strings.len() <= MAX_STOP_STRINGS);
    let invalid =
        || ApiError::invalid(format!("stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes"));
    Ok(strings.ok_or_else(invalid)?.into_iter().filter(|text| !text.is_empty()).collect())
}
