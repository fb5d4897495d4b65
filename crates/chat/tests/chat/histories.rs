//! Whatever order an agent's messages come in, a template takes them and loses none.

use pyrosome_chat::{Conversation, ToolCall};
use serde_json::json;

use crate::model::{FAMILIES, Model, SPECIALS, question, templates, typed};
use crate::{support, text};

/// A letter for each message: system, user, assistant, one call or two, a result of the latest open call, an orphan
/// result, and in capitals an empty one.
const ORDERS: [&str; 23] = [
    "s", "a", "r", "o", "sau", "cr", "scru", "uo", "uaou", "ucu", "uca", "ucur", "ucsr", "udru", "udrr", "ucrr",
    "ucraor", "ucAru", "uAu", "Uau", "ucR", "uccrr", "uaauussu",
];

/// The messages, and the words that must reach the prompt.
fn history(order: &str) -> (Conversation, Vec<String>) {
    let (mut messages, mut words, mut open) = (Vec::new(), Vec::new(), Vec::new());
    for letter in order.chars() {
        let mut word = || {
            words.push(format!("word{}.", words.len()));
            words[words.len() - 1].clone()
        };
        let mut call = |text: String| {
            open.push(format!("id-{text}"));
            json!({"id": open.last(), "function": {"name": "write", "arguments": {"text": text}}})
        };
        let content = if letter.is_uppercase() || "cd".contains(letter) { String::new() } else { word() };
        let mut message = match letter.to_ascii_lowercase() {
            's' => json!({"role": "system"}),
            'u' => json!({"role": "user"}),
            'a' => json!({"role": "assistant"}),
            'c' => json!({"role": "assistant", "tool_calls": [call(word())]}),
            'd' => json!({"role": "assistant", "tool_calls": [call(word()), call(word())]}),
            'r' => json!({"role": "tool", "tool_call_id": open.pop()}),
            _ => json!({"role": "tool", "tool_call_id": "lost"}),
        };
        message["content"] = content.into();
        messages.push(message);
    }
    (Conversation { messages: typed(&messages), ..question() }, words)
}

/// What goes wrong with each order.
fn faults(model: &Model) -> Vec<String> {
    let fault = |order: &&str| {
        let (conversation, words) = history(order);
        let prompt = match model.template.prepare(&conversation) {
            Ok(prepared) => text(&prepared.spans),
            Err(error) => return Some(format!("{order}: {error:.90}")),
        };
        words.iter().find(|word| !prompt.contains(*word)).map(|word| format!("{order} loses {word}"))
    };
    ORDERS.iter().filter_map(fault).collect()
}

#[test]
fn every_real_template_takes_messages_in_any_order() {
    let Some(peers) = support::peers() else { return };
    let mut found = Vec::new();
    for (name, source) in templates(&peers) {
        let plain = Conversation { messages: history("uau").0.messages, ..question() };
        let Some(model) = Model::new(&source, &SPECIALS).ok().filter(|model| model.template.prepare(&plain).is_ok())
        else {
            assert!(FAMILIES.iter().all(|(family, _)| *family != name));
            continue;
        };
        found.extend(faults(&model).iter().map(|fault| format!("{name}: {fault}")));
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn a_template_with_rules_that_no_probe_finds_gets_plain_turns() {
    let source = "{% for m in messages %}{% if loop.index > 5 and m.role == loop.previtem.role %}\
                  {{ raise_exception('twice') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let model = Model::new(source, &[]).unwrap();
    assert_eq!(faults(&model), [""; 0]);
}

#[test]
fn a_call_with_an_overlong_name_or_deep_arguments_is_shown() {
    let deep = format!("{{\"a\": {}\"kernel\"{}}}", "[".repeat(124), "]".repeat(124));
    let mut conversation = history("ucr").0;
    conversation.messages[1].tool_calls = vec![ToolCall::new(None, &"f".repeat(100_000), deep.into())];
    let Some(model) = Model::real("Qwen-Qwen3-0.6B", &[]) else { return };
    let prompt = model.prompt(&conversation);
    assert!(prompt.contains("kernel") && prompt.contains("ffff") && prompt.len() < 5000, "{prompt}");
}
