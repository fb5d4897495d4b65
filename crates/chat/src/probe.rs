//! Small conversations of words that no template has, and what a template makes of them.

use serde_json::{Map, Value, json};

use crate::Error;

pub(crate) const QUESTION: &str = "probe-question";
pub(crate) const FOLLOW_UP: &str = "probe-follow-up";
pub(crate) const TEXT: &str = "probe-text";
pub(crate) const THOUGHT: &str = "probe-thought";
pub(crate) const RESULT: &str = "probe-result";
/// It is no single word, which would make one lexeme with the tags around it.
pub(crate) const TOOL: &str = "probe-tool";
/// Keys and values. They are not in alphabetical order, so that sorting shows.
pub(crate) const PAIRS: [[&str; 2]; 2] = [["probe_z", "probe-first"], ["probe_a", "probe-second"]];
/// Nine characters each, as Mistral demands.
pub(crate) const IDS: [&str; 2] = ["probe0000", "probe0001"];

/// Takes the template's variables.
pub(crate) struct Probe<'r> {
    pub render: &'r dyn Fn(Value) -> Result<String, Error>,
    /// Whether every message of the assistant gets a field for reasoning.
    pub needs_reasoning: bool,
}

/// How a template takes an assistant's calls.
#[derive(Clone, Copy, Default)]
pub(crate) struct Calls {
    pub string_arguments: bool,
    pub null_content: bool,
    /// Whether a message may have text as well.
    pub with_text: bool,
    /// Whether a message may have more than one.
    pub several: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum ReasoningField {
    Named(&'static str),
    /// A `thinking` part of the content.
    Part,
}

/// A question, a call of the tool for each id, and their results.
#[derive(Clone)]
pub(crate) struct Exchange {
    pub shape: Calls,
    pub ids: Vec<String>,
    pub arguments: Value,
    pub text: &'static str,
    pub reasoning: Option<ReasoningField>,
    /// If not, the prompt ends with the calls.
    pub has_results: bool,
}

impl ReasoningField {
    pub(crate) const USUAL: Self = Self::Named("reasoning_content");

    pub(crate) fn set(self, message: &mut Value, reasoning: &str) {
        match self {
            Self::Named(name) => message[name] = reasoning.into(),
            Self::Part => {
                let text = message["content"].as_str().unwrap_or_default();
                message["content"] =
                    json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]);
            }
        }
    }
}

impl Exchange {
    pub(crate) fn new(shape: Calls) -> Self {
        Self { shape, ids: vec![IDS[0].into()], arguments: arguments(), text: "", reasoning: None, has_results: true }
    }
}

impl Probe<'_> {
    /// Empty if the template does not take these messages.
    pub(crate) fn prompt(&self, mut messages: Vec<Value>, mut variables: Value) -> Result<String, Error> {
        for message in messages.iter_mut().filter(|message| self.needs_reasoning && message["role"] == "assistant") {
            if message.get("reasoning_content").is_none() {
                ReasoningField::USUAL.set(message, "");
            }
        }
        variables["messages"] = messages.into();
        match (self.render)(variables) {
            Err(Error::Refused { .. } | Error::Failed { .. }) => Ok(String::new()),
            result => result,
        }
    }

    /// Whether the prompt has the text of each turn.
    pub(crate) fn shows(&self, turns: &[(&str, &str)]) -> Result<bool, Error> {
        let prompt = self.prompt(messages(turns), json!({}))?;
        Ok(turns.iter().all(|(_, text)| prompt.contains(text)))
    }

    pub(crate) fn lists(&self, function: Value) -> Result<bool, Error> {
        Ok(self.prompt(messages(&[("user", QUESTION)]), offering(function))?.contains(TOOL))
    }

    /// What follows the question, which these turns come after.
    pub(crate) fn after_question(&self, turns: &[(&str, &str)]) -> Result<String, Error> {
        let prompt = self.prompt(messages(&[&[("user", QUESTION)], turns].concat()), offering(function()))?;
        Ok(after_question(&prompt))
    }

    /// What follows the question.
    pub(crate) fn exchange(&self, exchange: &Exchange) -> Result<String, Error> {
        let Exchange { shape, ids, arguments, text, reasoning, has_results } = exchange;
        let arguments = if shape.string_arguments { crate::json::dumps(arguments).into() } else { arguments.clone() };
        let call = |id| json!({"id": id, "type": "function", "function": {"name": TOOL, "arguments": arguments}});
        let result = |id| json!({"role": "tool", "tool_call_id": id, "name": TOOL, "content": RESULT});
        let content = if text.is_empty() && shape.null_content { Value::Null } else { (*text).into() };
        let mut turn =
            json!({"role": "assistant", "content": content, "tool_calls": Value::from_iter(ids.iter().map(call))});
        let mut variables = offering(function());
        variables["add_generation_prompt"] = (*has_results).into();
        if let Some(field) = reasoning {
            field.set(&mut turn, THOUGHT);
            (variables["enable_thinking"], variables["thinking"]) = (true.into(), true.into());
        }
        let mut messages = messages(&[("user", QUESTION)]);
        messages.extend([turn].into_iter().chain(ids.iter().filter(|_| *has_results).map(result)));
        Ok(after_question(&self.prompt(messages, variables)?))
    }
}

fn messages(turns: &[(&str, &str)]) -> Vec<Value> {
    turns.iter().map(|(role, text)| json!({"role": role, "content": text})).collect()
}

fn offering(function: Value) -> Value {
    json!({"tools": [{"type": "function", "function": function}]})
}

/// Only its start, since a template may write megabytes.
fn after_question(prompt: &str) -> String {
    const MAX_BYTES: usize = 16 << 10;
    let rest = prompt.rsplit_once(QUESTION).map_or("", |(_, rest)| rest);
    rest[..rest.floor_char_boundary(MAX_BYTES)].to_owned()
}

pub(crate) fn arguments() -> Value {
    PAIRS.into_iter().map(|[key, value]| (key, value)).collect()
}

pub(crate) fn function() -> Value {
    let property = |[key, _]: [&str; 2]| (key.to_owned(), json!({"type": "string", "description": "A key."}));
    json!({"name": TOOL, "description": "A tool.", "parameters":
           {"type": "object", "properties": Map::from_iter(PAIRS.map(property)), "required": [PAIRS[0][0]]}})
}
