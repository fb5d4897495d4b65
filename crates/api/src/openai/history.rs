//! The messages of a chat completion request.

use crate::ApiError;
use crate::content::Content;
use crate::fields::Field;
use crate::messages::{Messages, entries};
use crate::request;
use pyrosome_chat::{Message, Role, ToolCall};
use serde_json::{Value, json};

const KNOWN_FIELDS: [&str; 8] =
    ["role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "function_call", "audio"];

pub(super) fn messages(body: &Field) -> Result<Vec<Message>, ApiError> {
    let mut messages = Messages::default();
    entries(&body.get("messages"))?.iter().try_for_each(|message| add(message, &mut messages))?;
    messages.finish()
}

/// Keeps fields that only the template may know.
fn add(field: &Field, messages: &mut Messages) -> Result<(), ApiError> {
    let given = field.required_object()?;
    // Before there were tools, a result had this role, and its call stood in `function_call`.
    let role = if field.value["role"] == "function" { Role::Tool } else { request::role(field)? };
    let mut content = Content::read(&field.get("content").or(field.get("refusal")));
    if !field.get("content").is_set() {
        let missing = field.invalid("needs content: a string, or a list of text parts");
        match role {
            Role::System => return Err(missing),
            _ => content.unread = Some(missing),
        }
    }
    if field.get("audio").is_used() {
        content.omit("audio", || field.get("audio").invalid("is not supported; leave it out of the request"));
    }
    let message = messages.push(role, content);
    message.tool_calls = field.get("tool_calls").list()?.iter().map(call).collect::<Result<_, _>>()?;
    let function = field.get("function_call");
    if function.is_used() {
        function.required_object()?;
        let name = function.get("name").text()?.unwrap_or_default();
        message.tool_calls.push(ToolCall::new(None, name, function.value["arguments"].clone()));
    }
    let reasoning = field.get("reasoning_content").text()?.or(field.value["reasoning"].as_str());
    message.reasoning = reasoning.unwrap_or_default().to_owned();
    message.tool_call_id = field.get("tool_call_id").text()?.map(str::to_owned);
    message.name = field.get("name").text()?.map(str::to_owned);
    let is_extra = |(key, value): &(&String, &Value)| {
        !(value.is_null() || KNOWN_FIELDS.contains(&key.as_str()) || (*key == "reasoning" && value.is_string()))
    };
    message.extra = given.iter().filter(is_extra).map(|(key, value)| (key.clone(), value.clone())).collect();
    Ok(())
}

fn call(call: &Field) -> Result<ToolCall, ApiError> {
    let (custom, function) = (call.get("custom"), call.get("function"));
    let (name, arguments) = match custom.is_set() {
        true => (custom.get("name"), json!({"input": custom.get("input").value})),
        false => (function.get("name"), function.get("arguments").value.clone()),
    };
    Ok(ToolCall::new(call.get("id").text()?, name.required_text()?, arguments))
}
