//! Messages in the shape of OpenAI's chat, from the dialects that send a turn in several parts.

use crate::question::message;
use serde_json::{Value, json};

#[derive(Default)]
pub(crate) struct Messages(pub Vec<Value>);

impl Messages {
    /// What the assistant says, thinks and calls in a row is one message.
    pub fn say(&mut self, role: &str, text: &str) {
        match role {
            "assistant" => self.append("content", text),
            _ => self.0.push(message(role, text)),
        }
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
        self.0.push(result);
    }

    /// Whether they end in text of the assistant's, from which an answer can go on.
    pub fn end_in_prefill(&self) -> bool {
        let is_prefill =
            |last: &Value| last["role"] == "assistant" && last["content"] != "" && last["tool_calls"].is_null();
        self.0.last().is_some_and(is_prefill)
    }

    fn assistant(&mut self) -> &mut Value {
        if self.0.last().is_none_or(|last| last["role"] != "assistant") {
            self.0.push(message("assistant", ""));
        }
        let last = self.0.len() - 1;
        &mut self.0[last]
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
