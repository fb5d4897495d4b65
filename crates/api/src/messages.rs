//! Messages in the shape of OpenAI's chat, from any dialect.

use crate::ApiError;
use crate::content::Content;
use crate::fields::Field;
use crate::question::{MAX_MESSAGES, message};
use serde_json::{Value, json};

#[derive(Default)]
pub(crate) struct Messages {
    list: Vec<Value>,
    /// The place of the latest message of the user's with a part that could not be read, and why.
    unread: Option<(usize, ApiError)>,
}

/// A request's messages or items. Too many are refused before anything is made of them.
pub(crate) fn entries<'v>(list: &Field<'v>) -> Result<Vec<Field<'v>>, ApiError> {
    match list.value.as_array().map_or(0, Vec::len) {
        0..=MAX_MESSAGES => list.list(),
        count => Err(list.invalid(format!("has {count} entries; send at most {MAX_MESSAGES}"))),
    }
}

impl Messages {
    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// What the assistant says, thinks and calls in a row is one message.
    pub fn say(&mut self, role: &str, text: &str) {
        match role {
            "assistant" => self.append("content", text),
            _ => self.list.push(message(role, text)),
        }
    }

    pub fn send(&mut self, role: &str, content: Content) {
        match role {
            "assistant" => self.say(role, &content.text()),
            _ => self.push(json!({"role": role}), content),
        }
    }

    /// `message` is an object with all other fields.
    pub fn push(&mut self, mut message: Value, content: Content) {
        message["content"] = content.text().into();
        if let Some(reason) = content.unread.filter(|_| message["role"] == "user") {
            self.unread = Some((self.list.len(), reason));
        }
        self.list.push(message);
    }

    pub fn think(&mut self, text: &str) {
        if !text.is_empty() {
            self.append("reasoning_content", text);
        }
    }

    /// `arguments` are JSON text or an object.
    pub fn call(&mut self, id: Option<&str>, name: &str, arguments: Value) {
        let mut call = json!({"type": "function", "function": {"name": name, "arguments": arguments}});
        if let Some(id) = id {
            call["id"] = id.into();
        }
        match &mut self.assistant()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    /// A result is matched to its call by either the call's id or the tool's name.
    pub fn result(&mut self, id: Option<&str>, name: Option<&str>, text: &str) {
        let mut result = message("tool", text);
        for (key, value) in [("tool_call_id", id), ("name", name)] {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                result[key] = value.into();
            }
        }
        self.list.push(result);
    }

    /// Whether they end in text of the assistant's, from which an answer can go on.
    pub fn end_in_prefill(&self) -> bool {
        let is_prefill =
            |last: &Value| last["role"] == "assistant" && last["content"] != "" && last["tool_calls"].is_null();
        self.list.last().is_some_and(is_prefill)
    }

    /// An empty last turn of the assistant's starts its answer with nothing.
    pub fn drop_empty_prefill(&mut self) {
        self.list.pop_if(|last| last["role"] == "assistant" && last["content"] == "" && last["tool_calls"].is_null());
    }

    /// Refuses what the user has just sent and the model cannot read, since only then can they send something else.
    /// A message right after a result is the agent's own, where its dialect has no place for an image in a result.
    pub fn finish(self) -> Result<Vec<Value>, ApiError> {
        let instructs = |message: &Value| message["role"] == "system" || message["role"] == "developer";
        let turns = self.list.iter().enumerate().rev().filter(|(_, message)| !instructs(message));
        let mut turns = turns.skip(self.end_in_prefill().into());
        let newest = turns.next().map(|(place, _)| place);
        let follows_result = turns.next().is_some_and(|(_, message)| message["role"] == "tool");
        match self.unread {
            Some((place, reason)) if Some(place) == newest && !follows_result => Err(reason),
            _ => Ok(self.list),
        }
    }

    fn assistant(&mut self) -> &mut Value {
        if self.list.last().is_none_or(|last| last["role"] != "assistant") {
            self.list.push(message("assistant", ""));
        }
        let last = self.list.len() - 1;
        &mut self.list[last]
    }

    fn append(&mut self, field: &str, text: &str) {
        match &mut self.assistant()[field] {
            Value::String(before) if !before.is_empty() => {
                before.extend(["\n", text].into_iter().filter(|_| !text.is_empty()));
            }
            empty => *empty = text.into(),
        }
    }
}
