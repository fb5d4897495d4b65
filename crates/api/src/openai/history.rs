//! The messages of a chat completion request.

use crate::ApiError;
use crate::content::Content;
use crate::fields::Field;
use crate::messages::{Messages, entries};
use crate::question;
use serde_json::{Value, json};

pub(super) fn messages(body: &Field) -> Result<Vec<Value>, ApiError> {
    let mut messages = Messages::default();
    entries(&body.get("messages"))?.iter().try_for_each(|message| add(message, &mut messages))?;
    messages.finish()
}

/// Keeps fields that only the template may know.
fn add(field: &Field, messages: &mut Messages) -> Result<(), ApiError> {
    let mut message = field.required_object()?.clone();
    // Before there were tools, a result had this role, and its call stood in `function_call`.
    let role = if field.value["role"] == "function" { "tool".to_owned() } else { question::role(field)? };
    let mut content = Content::read(&field.get("content").or(field.get("refusal")));
    if !field.get("content").is_set() {
        let missing = field.invalid("needs content: a string, or a list of text parts");
        match role.as_str() {
            "system" | "developer" => return Err(missing),
            _ => content.unread = Some(missing),
        }
    }
    if field.get("audio").is_used() {
        content.omit("audio", || field.get("audio").invalid("is not supported; leave it out of the request"));
    }
    let mut calls = field.get("tool_calls").list()?.iter().map(call).collect::<Result<Vec<_>, _>>()?;
    if field.get("function_call").is_used() {
        calls.push(json!({"function": field.get("function_call").required_object()?}));
    }
    if let Some(reasoning) = field.get("reasoning_content").or(field.get("reasoning")).value.as_str() {
        message.shift_remove("reasoning");
        message.insert("reasoning_content".to_owned(), reasoning.into());
    }
    message.retain(|key, value| !value.is_null() && !["tool_calls", "function_call", "audio"].contains(&key.as_str()));
    message.insert("role".to_owned(), role.into());
    message.extend((!calls.is_empty()).then(|| ("tool_calls".to_owned(), calls.into())));
    messages.push(message.into(), content);
    Ok(())
}

fn call(call: &Field) -> Result<Value, ApiError> {
    let (custom, function) = (call.get("custom"), call.get("function"));
    let (name, arguments) = match custom.is_set() {
        true => (custom.get("name"), json!({"input": custom.get("input").value})),
        false => (function.get("name"), function.get("arguments").value.clone()),
    };
    Ok(json!({"id": call.get("id").value, "function": {"name": name.required_text()?, "arguments": arguments}}))
}
