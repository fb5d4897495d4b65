//! The one validated request that every dialect becomes.

use crate::ApiError;
use crate::fields::{Field, quoted};
use pyrosome_chat::{Conversation, Reasoning, ToolChoice};
use pyrosome_engine::Sampling;
use serde_json::{Map, Value, json};

const MAX_MESSAGES: usize = 32_768;
const MAX_TOOLS: usize = 2048;
const MAX_TOOL_NAME_BYTES: usize = 256;
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASED_TOKENS: usize = 4096;
const MAX_ALTERNATIVES: i64 = 20;

pub(crate) enum Prompt {
    Chat(Box<Conversation>),
    /// Taken as it is, with its special tokens.
    Text(String),
    Tokens(Vec<u32>),
}

pub(crate) struct Question {
    /// Empty for the default model.
    pub model: String,
    pub prompt: Prompt,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub sampling: Sampling,
    /// Whether a tool call is passed on piece by piece, before it is known to be sound.
    pub streams_calls: bool,
    /// Whether it may start from the prefix cache, and leave its tokens there.
    pub cache_prompt: bool,
    /// It shares that cache only with requests that have the same.
    pub cache_salt: String,
    pub speculate: bool,
}

impl Prompt {
    pub fn chat(conversation: Conversation) -> Result<Self, ApiError> {
        let Conversation { messages, tools, tool_choice, .. } = &conversation;
        if messages.is_empty() {
            return Err(ApiError::invalid("messages is empty; give at least one"));
        }
        for (name, count, most) in [("messages", messages.len(), MAX_MESSAGES), ("tools", tools.len(), MAX_TOOLS)] {
            if count > most {
                return Err(ApiError::invalid(format!("the request has {count} {name}; send at most {most}")));
            }
        }
        let problem = match tool_choice {
            ToolChoice::Named(name) if tools.iter().all(|tool| tool["function"]["name"] != **name) => {
                format!("names {}, which is not a function in tools", quoted(name))
            }
            ToolChoice::Required if tools.is_empty() => "asks for a call, but tools has no function".to_owned(),
            _ => return Ok(Self::Chat(Box::new(conversation))),
        };
        Err(ApiError::invalid(format!("tool_choice {problem}")).about("tool_choice"))
    }
}

impl Question {
    /// `controls` holds the sampling fields, whose names the dialects share.
    pub fn new(body: &Field, prompt: Prompt, controls: &Field, defaults: Sampling) -> Result<Self, ApiError> {
        Ok(Self {
            model: model_name(body)?,
            prompt,
            max_tokens: None,
            stop: stop_strings(&controls.get("stop_sequences").or(controls.get("stop")))?,
            ignore_eos: controls.get("ignore_eos").is_true()?,
            sampling: sampling(controls, defaults)?,
            streams_calls: body.get("stream").is_true()?,
            cache_prompt: controls.get("cache_prompt").or(body.get("cache_prompt")).flag()?.unwrap_or(true),
            cache_salt: controls.get("cache_salt").or(body.get("cache_salt")).text()?.unwrap_or_default().to_owned(),
            speculate: controls.get("speculate").flag()?.unwrap_or(true),
        })
    }

    /// Clients of llama.cpp and Ollama send -1 or -2 for no limit.
    pub fn limit(&mut self, max_tokens: &Field) -> Result<(), ApiError> {
        if *max_tokens.value != -1 && *max_tokens.value != -2 {
            self.max_tokens = max_tokens.integer(1..=i64::MAX)?.map(|count| count as usize);
        }
        Ok(())
    }

    pub fn report_logprobs(&mut self, wanted: bool, alternatives: &Field) -> Result<(), ApiError> {
        let alternatives = alternatives.integer(0..=MAX_ALTERNATIVES)?.unwrap_or(0) as usize;
        self.sampling.logprobs = (wanted || alternatives > 0).then_some(alternatives);
        Ok(())
    }
}

pub(crate) fn model_name(body: &Field) -> Result<String, ApiError> {
    Ok(body.get("model").text()?.unwrap_or_default().to_owned())
}

pub(crate) fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
}

fn sampling(controls: &Field, mut sampling: Sampling) -> Result<Sampling, ApiError> {
    let repetition = controls.get("repetition_penalty").or(controls.get("repeat_penalty"));
    for (field, range, setting) in [
        (controls.get("temperature"), 0.0..=100.0, &mut sampling.temperature),
        (controls.get("top_p"), 0.0..=1.0, &mut sampling.top_p),
        (controls.get("min_p"), 0.0..=1.0, &mut sampling.min_p),
        (controls.get("presence_penalty"), -2.0..=2.0, &mut sampling.presence_penalty),
        (controls.get("frequency_penalty"), -2.0..=2.0, &mut sampling.frequency_penalty),
        (repetition, 0.01..=100.0, &mut sampling.repetition_penalty),
    ] {
        *setting = field.number(range)?.unwrap_or(*setting);
    }
    sampling.top_k = controls.get("top_k").integer(-1..=i64::MAX)?.map_or(sampling.top_k, |k| k.max(0) as usize);
    let seed = controls.get("seed");
    // Clients of llama.cpp and Ollama send -1 for a random seed.
    let signed = seed.integer(i64::MIN..=i64::MAX)?.filter(|&seed| seed != -1).map(|seed| seed as u64);
    sampling.seed = seed.value.as_u64().or(signed).unwrap_or_else(random);
    sampling.logit_bias = logit_bias(&controls.get("logit_bias"))?;
    Ok(sampling)
}

fn logit_bias(field: &Field) -> Result<Vec<(u32, f32)>, ApiError> {
    if !field.is_used() {
        return Ok(Vec::new());
    }
    let entries = field.required_object()?;
    if entries.len() > MAX_BIASED_TOKENS {
        return Err(field.invalid(format!("has {} tokens; send at most {MAX_BIASED_TOKENS}", entries.len())));
    }
    let entry = |key: &String| {
        let token = key.trim().parse().map_err(|_| field.invalid(format!("has {}, not a token id", quoted(key))))?;
        Ok((token, field.get(key).number(-100.0..=100.0)?.unwrap_or(0.0)))
    };
    entries.keys().map(entry).collect()
}

fn stop_strings(field: &Field) -> Result<Vec<String>, ApiError> {
    let text = |item: &Field| item.value.as_str().filter(|text| text.len() <= MAX_STOP_BYTES).map(str::to_owned);
    let strings = field.one_or_more().iter().map(text).collect::<Option<Vec<_>>>();
    let invalid = || field.invalid(format!("takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes"));
    let strings = strings.filter(|strings| strings.len() <= MAX_STOP_STRINGS).ok_or_else(invalid)?;
    Ok(strings.into_iter().filter(|text| !text.is_empty()).collect())
}

pub(crate) fn role(message: &Field) -> Result<String, ApiError> {
    let known = |role: &String| ["system", "developer", "user", "assistant", "tool"].contains(&role.as_str());
    let role = message.get("role").word()?.filter(known);
    role.ok_or_else(|| message.invalid("needs a role of system, developer, user, assistant or tool"))
}

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// A tool as templates take it, with its fields in the client's order. `source` is where it came from.
pub(crate) fn tool(source: &Field, mut function: Map<String, Value>) -> Result<Value, ApiError> {
    function.retain(|key, value| key != "type" && !value.is_null());
    let name = function.get("name").and_then(Value::as_str).unwrap_or_default();
    if !(1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
        return Err(source.invalid(format!("needs a name of one line and up to {MAX_TOOL_NAME_BYTES} bytes")));
    }
    if function.get("parameters").is_some_and(|schema| !schema.is_object()) {
        return Err(source.invalid("needs a JSON schema object for its parameters"));
    }
    Ok(json!({"type": "function", "function": function}))
}

/// Tools in the nested form of OpenAI's chat and of Ollama.
pub(crate) fn nested_tools(field: &Field) -> Result<Vec<Value>, ApiError> {
    let read = |entry: &Field| match entry.kind() {
        "function" | "" => tool(entry, entry.get("function").required_object()?.clone()),
        _ => Err(entry.unsupported_kind("function")),
    };
    field.list()?.iter().map(read).collect()
}

/// Agents offer a vendor's built-in tools next to their own, and do without them. A request with no other tool
/// depends on them.
pub(crate) fn check_built_in_tools(tools: &[Value], built_in: Option<&Field>) -> Result<(), ApiError> {
    built_in
        .filter(|_| tools.is_empty())
        .map_or(Ok(()), |tool| Err(tool.unsupported_kind("tools that the client runs")))
}

/// Reasoning as OpenAI's effort sets it.
pub(crate) fn reasoning(effort: &Field) -> Result<Reasoning, ApiError> {
    let word = effort.word()?.filter(|word| !word.is_empty());
    if word.as_ref().is_some_and(|word| word.len() > 32 || !word.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
        return Err(effort.invalid("must be a word such as none, low, medium or high"));
    }
    Ok(Reasoning { enabled: word.as_ref().map(|word| word != "none"), effort: word })
}

pub(crate) fn template_arguments(body: &Field) -> Result<Map<String, Value>, ApiError> {
    Ok(body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default())
}
