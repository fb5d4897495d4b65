//! Reshapes a client's messages into those that one template takes without failing or dropping any.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::habits::{Calls, Habits};
use crate::literal::{MARK, Marker};
use crate::syntax::{Form, HERMES, MAX_NAME_BYTES, Syntax};
use crate::{Error, json};

/// Stands between two turns of the user where a template demands an answer.
const ACKNOWLEDGEMENT: &str = "OK.";

/// With the messages around them, deeper arguments would be more than the renderer reads.
const MAX_ARGUMENT_DEPTH: usize = 100;

/// All its text is marked as the user's own, except for markup that is added here.
#[derive(Default)]
pub(crate) struct Message {
    role: String,
    text: String,
    reasoning: String,
    calls: Vec<Call>,
    /// The call that a tool's message answers, by its place among all calls.
    answers: Option<usize>,
    /// Whether it is a result that answers no call of the assistant's last turn.
    is_orphan: bool,
    others: Map<String, Value>,
}

struct Call {
    /// Its place among all calls.
    number: usize,
    id: String,
    name: String,
    arguments: Value,
}

impl Message {
    fn new(role: &str, text: String) -> Self {
        Self { role: role.into(), text, ..Self::default() }
    }

    fn absorb(&mut self, next: Self) {
        append(&mut self.text, &next.text);
        append(&mut self.reasoning, &next.reasoning);
        self.calls.extend(next.calls);
    }

    fn write_calls_as_text(&mut self, syntax: &Syntax) {
        if !self.calls.is_empty() {
            let calls: Vec<_> = self.calls.iter().map(|call| (&*call.name, json::dumps(&call.arguments))).collect();
            let written = syntax.write(&calls).or_else(|| HERMES.write(&calls)).unwrap_or_default();
            append(&mut self.text, &written);
            self.calls.clear();
        }
    }
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

/// `instructions` are added to the system prompt.
pub(crate) fn adapt(
    messages: &[Value],
    instructions: Option<String>,
    habits: &Habits,
    marker: &Marker,
) -> Result<Vec<Value>, Error> {
    let mut messages = results_after_calls(with_instructions(read(messages, habits, marker)?, instructions));
    // Llama's template, for one, takes the first message for the user's whatever it is.
    let first = messages.iter().position(|message| message.role != "system");
    if let Some(place) = first.filter(|&place| !messages[place].calls.is_empty()) {
        messages.insert(place, Message::new("user", String::new()));
    }
    if habits.calls.is_some_and(|calls| !calls.several) {
        messages = one_call_each(messages);
    }
    messages = in_known_roles(messages, habits);
    if habits.alternates {
        messages = alternating(neighbours_joined(messages));
    }
    Ok(messages.into_iter().map(|message| write(message, habits)).collect())
}

/// For a template that fails on adapted messages by a rule of its own: user and assistant in turn, with only text.
pub(crate) fn plain(
    messages: &[Value],
    instructions: Option<String>,
    habits: &Habits,
    marker: &Marker,
) -> Result<Vec<Value>, Error> {
    let messages = results_after_calls(with_instructions(read(messages, habits, marker)?, instructions));
    let turn = |(index, mut message): (usize, Message)| {
        message.write_calls_as_text(habits.syntax);
        match message.role.as_str() {
            "system" if index == 0 && habits.shows_system => Message::new("system", message.text),
            "assistant" if message.text.is_empty() => Message::new("assistant", ACKNOWLEDGEMENT.into()),
            "assistant" => Message::new("assistant", message.text),
            "tool" => Message::new("user", format!("The call's result:\n{}", message.text)),
            _ => Message::new("user", message.text),
        }
    };
    let turns = alternating(messages.into_iter().enumerate().map(turn).collect());
    Ok(turns.into_iter().map(|message| write(message, habits)).collect())
}

fn with_instructions(mut messages: Vec<Message>, instructions: Option<String>) -> Vec<Message> {
    if let Some(instructions) = instructions {
        match messages.first_mut().filter(|first| first.role == "system") {
            Some(system) => append(&mut system.text, &instructions),
            None => messages.insert(0, Message::new("system", instructions)),
        }
    }
    messages
}

fn read(messages: &[Value], habits: &Habits, marker: &Marker) -> Result<Vec<Message>, Error> {
    let mut read = Vec::with_capacity(messages.len());
    // Every call so far as its id and name, and the latest with each of the client's ids.
    let (mut made, mut by_id) = (Vec::<(String, String)>::new(), HashMap::new());
    let mut unanswered = 0..0;
    for (index, original) in messages.iter().enumerate() {
        let text = |value: &Value, what: &str| match value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(marker.mark_text(text)),
            _ => Err(Error::Invalid { reason: format!("the {what} of message {index} must be text") }),
        };
        let role = text(&original["role"], "role")?;
        let role = if role == "developer" { "system" } else { &role };
        let mut message = Message::new(role, text(&original["content"], "content")?);
        message.reasoning = text(&original["reasoning_content"], "reasoning")?;
        let known = ["role", "content", "reasoning_content", "tool_calls"];
        let others = original.as_object().into_iter().flatten();
        let others = others.filter(|(key, value)| !known.contains(&key.as_str()) && !value.is_null());
        message.others = others.map(|(key, value)| (marker.mark_text(key), marker.mark(value))).collect();

        for call in original["tool_calls"].as_array().into_iter().flatten() {
            let (number, mut name) = (made.len(), text(&call["function"]["name"], "tool's name")?);
            // Every result of the call gets a copy. A mark must not be left without its character.
            if name.len() > MAX_NAME_BYTES {
                name = name[..name.floor_char_boundary(MAX_NAME_BYTES)].trim_end_matches(MARK).to_owned();
            }
            let given = text(&call["id"], "call's id")?;
            let id = call_id(&given, &name, number, habits);
            by_id.insert(given, number);
            made.push((id.clone(), name.clone()));
            let arguments = marker.mark(&arguments(&call["function"]["arguments"]));
            message.calls.push(Call { number, id, name, arguments });
        }
        if let Some(first) = message.calls.first() {
            unanswered = first.number..made.len();
        }
        if message.role == "tool" {
            let given = text(&original["tool_call_id"], "tool_call_id")?;
            let next = unanswered.next();
            message.answers = by_id.get(&given).copied().filter(|_| !given.is_empty()).or(next);
            if let Some((id, name)) = message.answers.map(|number| &made[number]) {
                message.others.insert("tool_call_id".into(), id.as_str().into());
                message.others.entry("name").or_insert(name.as_str().into());
            }
        }
        read.push(message);
    }
    Ok(read)
}

/// An id in the form that the model knows. It is the same in every later request, which keeps the prompt cached.
fn call_id(given: &str, name: &str, number: usize, habits: &Habits) -> String {
    let is_mistral = habits.syntax.openers.contains(&"[TOOL_CALLS]");
    let fits_mistral = given.len() == 9 && given.bytes().all(|byte| byte.is_ascii_alphanumeric());
    match habits.syntax.form {
        Form::Kimi => format!("functions.{name}:{number}"),
        _ if given.is_empty() || (is_mistral && !fits_mistral) => format!("call{number:05}"),
        _ => given.to_owned(),
    }
}

/// Clients send back what the model wrote, even if it was no object.
fn arguments(given: &Value) -> Value {
    let parsed = match given {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => {
            let parsed = serde_json::from_str(text).ok();
            parsed.filter(|parsed| depth(parsed) <= MAX_ARGUMENT_DEPTH).unwrap_or_else(|| given.clone())
        }
        other => other.clone(),
    };
    match parsed {
        Value::Null => json!({}),
        Value::Object(_) => parsed,
        other => json!({"arguments": other}),
    }
}

fn depth(value: &Value) -> usize {
    let items = value.as_array().into_iter().flatten();
    let fields = value.as_object().into_iter().flat_map(Map::values);
    items.chain(fields).map(|inner| 1 + depth(inner)).max().unwrap_or(0)
}

/// Puts results right after their calls and in their order, which is all that most templates show of the match.
fn results_after_calls(messages: Vec<Message>) -> Vec<Message> {
    // What the assistant adds between a call and a result belongs to the call's message.
    let (mut joined, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let stands_between = |next: &Message| next.role == "assistant" && !message.calls.is_empty();
        let mut between: Vec<_> = std::iter::from_fn(|| messages.next_if(stands_between)).collect();
        if messages.peek().is_some_and(|next| next.role == "tool") {
            between.drain(..).for_each(|next| message.absorb(next));
        }
        joined.extend([message].into_iter().chain(between));
    }
    for turn in joined.chunk_by_mut(|_, next| next.role != "assistant") {
        let first_call = turn[0].calls.first().map_or(usize::MAX, |call| call.number);
        for result in turn.iter_mut().filter(|message| message.role == "tool") {
            result.answers = result.answers.filter(|&number| number >= first_call);
            result.is_orphan = result.answers.is_none();
        }
        turn[1..].sort_by_key(|message| message.answers.unwrap_or(usize::MAX));
    }
    joined
}

/// Makes a turn of each call, followed by its result.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let later = message.calls.split_off(message.calls.len().min(1));
        split.push(message);
        for call in later {
            let is_earlier = |next: &Message| next.answers.is_some_and(|number| number < call.number);
            split.extend(std::iter::from_fn(|| messages.next_if(is_earlier)));
            split.push(Message { calls: vec![call], ..Message::new("assistant", String::new()) });
        }
    }
    split
}

/// Writes as text, or gives to the user, what the template has no place for.
fn in_known_roles(messages: Vec<Message>, habits: &Habits) -> Vec<Message> {
    let mut known: Vec<Message> = Vec::new();
    let mut last_was_moved = false;
    for mut message in messages {
        if habits.calls.is_none() {
            message.write_calls_as_text(habits.syntax);
        }
        let is_leading = known.last().is_none_or(|last| last.role == "system" && known.len() == 1);
        let moved = match message.role.as_str() {
            "tool" if !habits.shows_results || (message.is_orphan && !habits.shows_orphans) => {
                Some(format!("<tool_response>\n{}\n</tool_response>", message.text))
            }
            "system" if !(habits.shows_system && (is_leading || habits.shows_later_system)) => {
                Some(message.text.clone())
            }
            _ => None,
        };
        let is_moved = moved.is_some();
        let message = moved.map_or(message, |text| Message::new("user", text));
        let joins = match message.role.as_str() {
            "user" => is_moved || last_was_moved,
            "system" => !habits.shows_later_system,
            _ => false,
        };
        match known.last_mut().filter(|last| joins && last.role == message.role) {
            Some(last) => last.absorb(message),
            None => known.push(message),
        }
        last_was_moved = is_moved;
    }
    known
}

/// An empty answer goes, since Mistral's templates refuse one. The last may be there to be continued.
fn neighbours_joined(messages: Vec<Message>) -> Vec<Message> {
    let (mut joined, count) = (Vec::<Message>::new(), messages.len());
    for (index, message) in messages.into_iter().enumerate() {
        if message.role == "assistant" && message.text.is_empty() && message.calls.is_empty() && index + 1 < count {
            continue;
        }
        let joins = |last: &&mut Message| last.role == message.role && last.role != "tool" && last.calls.is_empty();
        match joined.last_mut().filter(joins) {
            Some(last) => last.absorb(message),
            None => joined.push(message),
        }
    }
    joined
}

/// Such templates count the user's turns and the assistant's that make no call.
fn alternating(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, mut awaits_answer) = (Vec::new(), false);
    for message in messages {
        match message.role.as_str() {
            "user" if awaits_answer => turns.push(Message::new("assistant", ACKNOWLEDGEMENT.into())),
            "assistant" if !awaits_answer => turns.push(Message::new("user", String::new())),
            _ => {}
        }
        awaits_answer = match message.role.as_str() {
            "user" => true,
            "assistant" => !message.calls.is_empty(),
            _ => awaits_answer,
        };
        turns.push(message);
    }
    if turns.iter().all(|turn| turn.role == "system") {
        turns.push(Message::new("user", String::new()));
    }
    turns
}

fn write(message: Message, habits: &Habits) -> Value {
    let Message { role, mut text, mut reasoning, calls, others, .. } = message;
    let mut written = json!({"role": role, "content": null});
    if !calls.is_empty() {
        let Calls { string_arguments, null_content, with_text, .. } = habits.calls.unwrap_or_default();
        // Harmony's template has one place for the two.
        if habits.syntax.form == Form::Harmony && !reasoning.is_empty() {
            append(&mut reasoning, &text);
            text.clear();
        }
        let call = |Call { id, name, arguments, .. }| {
            let arguments = if string_arguments { json::dumps(&arguments).into() } else { arguments };
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        written["tool_calls"] = calls.into_iter().map(call).collect();
        let text = if with_text { text } else { String::new() };
        written["content"] = if text.is_empty() && null_content { Value::Null } else { text.into() };
    } else {
        written["content"] = text.into();
    }
    if !reasoning.is_empty() {
        habits.reasoning.set(&mut written, &reasoning);
    }
    others.into_iter().for_each(|(key, value)| written[key] = value);
    written
}
