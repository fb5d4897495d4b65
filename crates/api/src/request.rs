//! The one validated request that every dialect becomes.

mod defaults;
mod output;
mod sampling;
mod truncation;
mod unsupported;

pub(crate) use defaults::{add_system_prompt, model_sampling};
pub(crate) use output::OutputRules;
pub(crate) use sampling::overlay;
pub(crate) use truncation::{TokenLimit, from_turn, turn_starts};
pub(crate) use unsupported::{refuse_for_embedding, refuse_for_generating};

use crate::fields::{Field, quoted};
use crate::infill::Gap;
use crate::{ApiError, App};
use defaults::Given;
use pyrosome_chat::{Conversation, Reasoning, Role, ToolChoice};
use pyrosome_cluster::Demand;
use pyrosome_engine::{Request, Sampling};
use pyrosome_vocab::SamplingFields;
use serde_json::{Map, Value, json};

pub(crate) const MAX_MESSAGES: usize = 32_768;
pub(crate) const CHAT_EXAMPLE: &str = r#"{"model": "owner/model", "messages": [{"role": "user", "content": "Hello"}]}"#;
pub(crate) const PROMPT_EXAMPLE: &str = r#"{"model": "owner/model", "prompt": "Hello"}"#;
pub(crate) const INPUT_EXAMPLE: &str = r#"{"model": "owner/model", "input": "Hello"}"#;
const BUDGETS: [&str; 3] = ["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"];
const MAX_TOOLS: usize = 2048;
const MAX_TOOL_NAME_BYTES: usize = 256;
const MAX_ALTERNATIVES: i64 = 20;
const MAX_CHOICES: i64 = 128;
const MAX_STOP_TOKENS: usize = 1024;

#[derive(Clone)]
pub(crate) enum Prompt {
    Chat(Box<Conversation>),
    /// Taken as it is, with its special tokens.
    Text(String),
    Tokens(Vec<u32>),
    Gap(Gap),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Tokens(Vec::new())
    }
}

#[derive(Clone)]
pub(crate) struct GenerateRequest {
    /// Empty for the default model.
    pub model: String,
    pub demand: Demand,
    pub prompt: Prompt,
    /// Whether a raw text gets the token with which the model expects a document to start.
    pub adds_bos: bool,
    pub token_limit: Option<TokenLimit>,
    /// Whether a conversation that outgrows the context loses its oldest turns, and is not refused.
    pub drops_old_turns: bool,
    /// The same, but only on an instance with this much context.
    pub drops_old_turns_from: Option<usize>,
    pub output: OutputRules,
    pub ignore_eos: bool,
    /// Whether the answer starts with the prompt, and with its tokens' log-probabilities if it has any.
    pub echoes: bool,
    /// How many answers each prompt gets.
    pub choices: usize,
    /// After so many tokens of reasoning, the model must answer.
    pub reasoning_budget: Option<usize>,
    /// What the scheduler gets, once the model has given it the prompt's tokens, a grammar and its own defaults.
    pub engine: Request,
    /// These overrule the model's defaults, which overrule the dialect's in `engine`.
    pub requested_sampling: SamplingFields,
    pub given: Given,
    pub streams: bool,
    /// Whether a tool call is passed on piece by piece, before it is known to be sound.
    pub streams_calls: bool,
}

pub(crate) fn checked(conversation: Conversation) -> Result<Box<Conversation>, ApiError> {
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
        _ => return Ok(Box::new(conversation)),
    };
    Err(ApiError::invalid(format!("tool_choice {problem}")).about("tool_choice"))
}

impl GenerateRequest {
    /// `controls` holds the sampling fields, whose names the dialects share.
    pub fn new(
        app: &App,
        body: &Field,
        mut prompt: Prompt,
        controls: &Field,
        defaults: Sampling,
    ) -> Result<Self, ApiError> {
        [body, controls].into_iter().try_for_each(refuse_for_generating)?;
        let max_tokens = token_count(&controls.get("n_predict"))?.unwrap_or(usize::MAX);
        let mut engine =
            Request::new(Vec::new(), max_tokens, stop_tokens(controls)?, sampling::base(controls, defaults)?);
        engine.grammar = crate::constraint::read(body, &mut prompt)?;
        let salt = controls.get("cache_salt").or(body.get("cache_salt"));
        engine.cache_scope = app.tenant.cache_scope(salt.text()?.unwrap_or_default());
        engine.cache_prompt = !controls.get("cache_prompt").or(body.get("cache_prompt")).is_false()?;
        engine.speculate = !controls.get("speculate").is_false()?;
        let reasoning_budget = reasoning_budget(body, controls, &prompt)?;
        let choices = controls.get("n").or(controls.get("n_cmpl")).or(body.get("n")).or(body.get("n_cmpl"));
        let streams = body.get("stream").is_true()?;
        let truncation = body.get("truncation").choice(&[("auto", true), ("disabled", false)])?;
        let drawn_seed = sampling::seed(controls)?.is_none().then_some(engine.sampling.seed);
        Ok(Self {
            model: model_name(body)?,
            demand: Demand::default(),
            drops_old_turns_from: None,
            given: Given { drawn_seed, max_tokens: controls.get("n_predict").is_set() },
            prompt,
            adds_bos: !body.get("add_special_tokens").is_false()?,
            token_limit: TokenLimit::read(body)?,
            // As OpenAI's responses or Ollama ask for it.
            drops_old_turns: truncation.unwrap_or(*body.get("truncate").value == true),
            output: OutputRules::read(controls)?,
            ignore_eos: controls.get("ignore_eos").is_true()?,
            echoes: false,
            choices: choices.integer(1..=MAX_CHOICES)?.unwrap_or(1) as usize,
            reasoning_budget,
            engine,
            requested_sampling: sampling::requested(controls)?,
            streams,
            streams_calls: streams,
        })
    }

    /// For a dialect that has no place for several answers.
    pub fn refuse_choices(&self) -> Result<(), ApiError> {
        let message = "n other than 1 is not supported here; use /v1/chat/completions, or send several requests";
        if self.choices == 1 { Ok(()) } else { Err(ApiError::invalid(message).about("n")) }
    }

    /// The dialect's own field overrules llama.cpp's `n_predict`.
    pub fn limit(&mut self, max_tokens: &Field) -> Result<(), ApiError> {
        self.given.max_tokens |= max_tokens.is_set();
        self.engine.max_tokens = token_count(max_tokens)?.unwrap_or(self.engine.max_tokens);
        Ok(())
    }

    pub fn report_logprobs(&mut self, wanted: bool, alternatives: &Field) -> Result<(), ApiError> {
        let alternatives = alternatives.integer(0..=MAX_ALTERNATIVES)?.unwrap_or(0) as usize;
        self.engine.sampling.logprobs = (wanted || alternatives > 0).then_some(alternatives);
        Ok(())
    }
}

/// Clients of llama.cpp and Ollama send -1 or -2 for no limit.
pub(crate) fn token_count(limit: &Field) -> Result<Option<usize>, ApiError> {
    match limit.integer(-2..=i64::MAX)? {
        Some(0) => Err(limit.invalid("is 0, but must be 1 or more, or -1 for no limit")),
        count => Ok(count.map(|count| usize::try_from(count).unwrap_or(usize::MAX))),
    }
}

/// In the words of Anthropic, vLLM or llama.cpp. A negative one is none.
fn reasoning_budget(body: &Field, controls: &Field, prompt: &Prompt) -> Result<Option<usize>, ApiError> {
    let others = BUDGETS.iter().flat_map(|name| [body.get(name), controls.get(name)]);
    for field in [body.get("thinking").get("budget_tokens")].into_iter().chain(others) {
        match (field.integer(i64::MIN..=i64::MAX)?, prompt) {
            (Some(tokens @ 0..), Prompt::Chat(_)) => return Ok(Some(tokens as usize)),
            (Some(1..), _) => return Err(field.invalid("needs a chat template; leave it out, or send messages")),
            _ => {}
        }
    }
    Ok(None)
}

fn stop_tokens(controls: &Field) -> Result<Vec<u32>, ApiError> {
    let ids = controls.get("stop_token_ids");
    match ids.tokens()? {
        tokens if tokens.len() <= MAX_STOP_TOKENS => Ok(tokens),
        tokens => Err(ids.invalid(format!("has {} tokens; send at most {MAX_STOP_TOKENS}", tokens.len()))),
    }
}

pub(crate) fn model_name(body: &Field) -> Result<String, ApiError> {
    Ok(body.get("model").text()?.unwrap_or_default().to_owned())
}

pub(crate) fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
}

pub(crate) fn role(message: &Field) -> Result<Role, ApiError> {
    match message.get("role").word()?.as_deref() {
        Some("system" | "developer") => Ok(Role::System),
        Some("user") => Ok(Role::User),
        Some("assistant") => Ok(Role::Assistant),
        Some("tool") => Ok(Role::Tool),
        _ => Err(message.invalid("needs a role of system, developer, user, assistant or tool")),
    }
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
    let has_no_budget = BUDGETS.iter().any(|name| body.get(name).value.as_f64() == Some(0.0));
    if let Some(thinks) = has_no_budget.then_some(false).or(body.get("enable_thinking").flag()?) {
        arguments.extend(["enable_thinking", "thinking"].map(|name| (name.to_owned(), thinks.into())));
    }
    arguments.extend(body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default());
    Ok(arguments)
}
