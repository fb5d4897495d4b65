//! The one validated request that every dialect becomes.

mod output;
mod sampling;
mod truncation;
mod unsupported;

pub(crate) use output::OutputRules;
pub(crate) use sampling::overlay;
pub(crate) use truncation::{TokenLimit, from_turn, turn_starts};
pub(crate) use unsupported::{refuse_for_embedding, refuse_for_generating};

use crate::ApiError;
use crate::fields::{Field, quoted};
use pyrosome_chat::{Conversation, Reasoning, ResponseFormat, ToolChoice};
use pyrosome_engine::Sampling;
use pyrosome_vocab::SamplingFields;
use serde_json::{Map, Value, json};

pub(crate) const MAX_MESSAGES: usize = 32_768;
const MAX_TOOLS: usize = 2048;
const MAX_TOOL_NAME_BYTES: usize = 256;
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
    /// For a prompt that is no conversation, which has its own.
    pub format: ResponseFormat,
    /// Whether a raw text gets the token with which the model expects a document to start.
    pub adds_bos: bool,
    pub token_limit: Option<TokenLimit>,
    /// Whether a conversation that outgrows the context loses its oldest turns, and is not refused.
    pub drops_old_turns: bool,
    pub max_tokens: Option<usize>,
    pub output: OutputRules,
    pub ignore_eos: bool,
    /// The model's own fields go on top of this, and then `requested_sampling`.
    pub sampling: Sampling,
    pub requested_sampling: SamplingFields,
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
        [body, controls].into_iter().try_for_each(refuse_for_generating)?;
        let (prompt, format) = crate::constraint::read(body, prompt)?;
        Ok(Self {
            model: model_name(body)?,
            prompt,
            format,
            adds_bos: !body.get("add_special_tokens").is_false()?,
            token_limit: TokenLimit::read(body)?,
            drops_old_turns: drops_old_turns(body)?,
            max_tokens: token_count(&controls.get("n_predict"))?,
            output: OutputRules::read(controls)?,
            ignore_eos: controls.get("ignore_eos").is_true()?,
            sampling: sampling::base(controls, defaults)?,
            requested_sampling: sampling::requested(controls)?,
            streams_calls: body.get("stream").is_true()?,
            cache_prompt: controls.get("cache_prompt").or(body.get("cache_prompt")).flag()?.unwrap_or(true),
            cache_salt: controls.get("cache_salt").or(body.get("cache_salt")).text()?.unwrap_or_default().to_owned(),
            speculate: controls.get("speculate").flag()?.unwrap_or(true),
        })
    }

    /// The dialect's own field overrules llama.cpp's `n_predict`.
    pub fn limit(&mut self, max_tokens: &Field) -> Result<(), ApiError> {
        if max_tokens.is_set() {
            self.max_tokens = token_count(max_tokens)?;
        }
        Ok(())
    }

    pub fn report_logprobs(&mut self, wanted: bool, alternatives: &Field) -> Result<(), ApiError> {
        let alternatives = alternatives.integer(0..=MAX_ALTERNATIVES)?.unwrap_or(0) as usize;
        self.sampling.logprobs = (wanted || alternatives > 0).then_some(alternatives);
        Ok(())
    }
}

/// Clients of llama.cpp and Ollama send -1 or -2 for no limit.
fn token_count(limit: &Field) -> Result<Option<usize>, ApiError> {
    match *limit.value == -1 || *limit.value == -2 {
        true => Ok(None),
        false => Ok(limit.integer(1..=i64::MAX)?.map(|count| count as usize)),
    }
}

/// As OpenAI's responses or Ollama ask for it.
fn drops_old_turns(body: &Field) -> Result<bool, ApiError> {
    let truncation = body.get("truncation");
    match truncation.word()?.as_deref() {
        None | Some("disabled") => Ok(*body.get("truncate").value == true),
        Some("auto") => Ok(true),
        Some(_) => Err(truncation.invalid("must be auto or disabled")),
    }
}

pub(crate) fn model_name(body: &Field) -> Result<String, ApiError> {
    Ok(body.get("model").text()?.unwrap_or_default().to_owned())
}

pub(crate) fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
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

/// `chat_template_kwargs`, over the variables that other servers take as fields of their own.
pub(crate) fn template_arguments(body: &Field) -> Result<Map<String, Value>, ApiError> {
    let mut arguments = Map::new();
    if body.get("add_generation_prompt").is_false()? {
        arguments.insert("add_generation_prompt".to_owned(), false.into());
    }
    if body.get("documents").is_used() {
        arguments.insert("documents".to_owned(), body.get("documents").value.clone());
    }
    let budgets = ["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"];
    let has_no_budget = budgets.iter().any(|name| body.get(name).value.as_f64() == Some(0.0));
    if let Some(thinks) = has_no_budget.then_some(false).or(body.get("enable_thinking").flag()?) {
        arguments.extend(["enable_thinking", "thinking"].map(|name| (name.to_owned(), thinks.into())));
    }
    arguments.extend(body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default());
    Ok(arguments)
}
