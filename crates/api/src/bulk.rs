//! Very large conversations. A template takes many times their size in memory, so one that cannot fit is refused before
//! it is rendered.

use crate::ApiError;
use pyrosome_chat::{Conversation, Role, ToolCall};
use pyrosome_cluster::Session;
use pyrosome_vocab::{Encoded, MAX_PROMPT_BYTES, Text};
use serde_json::Value;

const ORDINARY_BYTES: usize = 1 << 20;
const ORDINARY_STRINGS: usize = 16_384;
/// Roughly what templates put around a message, or a string in a schema.
const MARKUP_TOKENS: usize = 5;
/// Shorter strings of calls and schemas count as one token.
const SHORT_BYTES: usize = 32;

pub(crate) fn is_bulky(conversation: &Conversation) -> bool {
    let (mut bytes, mut strings) = (0, 0);
    let mut count = |text: &str| (bytes, strings) = (bytes + text.len(), strings + 1);
    for message in &conversation.messages {
        let texts =
            [&message.content, &message.reasoning].into_iter().chain(&message.tool_call_id).chain(&message.name);
        texts.for_each(|text| count(text));
        message.tool_calls.iter().for_each(|call| each_string_of_call(call, &mut count));
        message.extra.values().for_each(|value| each_string(value, &mut count));
    }
    conversation.tools.iter().for_each(|tool| each_string(tool, &mut count));
    bytes > ORDINARY_BYTES || strings > ORDINARY_STRINGS
}

/// Any other conversation is measured once it is rendered, exactly.
pub(crate) async fn refuse_past_context(session: &Session, conversation: &Conversation) -> Result<(), ApiError> {
    if !is_bulky(conversation) {
        return Ok(());
    }
    let context = session.status().context;
    // Templates rewrite calls and schemas, and may make them several times shorter.
    for (with_details, limit) in [(false, context + context / 8), (true, 4 * context)] {
        let (text, short_strings) = contents(conversation, with_details);
        let count = match session.encode_up_to(&text, limit).await? {
            Encoded::Whole(tokens) => tokens.len(),
            Encoded::Cut { estimate, .. } => estimate,
            Encoded::LongWord => continue,
        };
        if count + short_strings > limit {
            let markup = MARKUP_TOKENS * (conversation.messages.len() + short_strings);
            return Err(session.far_past_context(count + short_strings + markup).into());
        }
    }
    Ok(())
}

/// For a prompt that no context bounds.
pub(crate) fn refuse_past_limit(conversation: &Conversation) -> Result<(), ApiError> {
    if contents(conversation, true).0.bytes() > MAX_PROMPT_BYTES {
        return Err(pyrosome_chat::Error::TooLong { limit: MAX_PROMPT_BYTES }.into());
    }
    Ok(())
}

/// What every template shows, and with details the calls and schemas too. Reasoning is left out, as templates may do.
/// Short strings among the details are only counted.
fn contents<'c>(conversation: &'c Conversation, with_details: bool) -> (Text<'c>, usize) {
    let (mut texts, mut short_strings) = (Vec::new(), 0);
    for message in &conversation.messages {
        let content = message.content.as_str();
        match message.role {
            // Some take the words beside a call for reasoning.
            Role::Assistant if !message.tool_calls.is_empty() => {}
            Role::Assistant => {
                texts.extend([content.rsplit_once("think>").map_or(content, |parts| parts.1).trim(), "\n"])
            }
            _ => texts.extend([content.trim(), "\n"]),
        }
    }
    texts.extend(conversation.tools.iter().filter_map(|tool| tool["function"]["description"].as_str()));
    if with_details {
        let mut add = |text: &'c str| match text.len() > SHORT_BYTES {
            // Escaped characters have several times the tokens that the prompt will have.
            true if !text.contains("\\u") => texts.push(text),
            _ => short_strings += 1,
        };
        let calls = conversation.messages.iter().flat_map(|message| &message.tool_calls);
        calls.for_each(|call| each_string_of_call(call, &mut add));
        conversation.tools.iter().for_each(|tool| each_string(&tool["function"]["parameters"], &mut add));
    }
    (texts.into_iter().map(|text| (text, true)).collect(), short_strings)
}

fn each_string_of_call<'c>(call: &'c ToolCall, visit: &mut impl FnMut(&'c str)) {
    visit(&call.id);
    visit(&call.name);
    each_string(&call.arguments, visit);
}

fn each_string<'v>(value: &'v Value, visit: &mut impl FnMut(&'v str)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter().for_each(|item| each_string(item, visit)),
        Value::Object(fields) => fields.values().for_each(|field| each_string(field, visit)),
        _ => {}
    }
}
