//! What clients send, through real templates.

use pyrosome_chat::{Conversation, Error, Reasoning, ToolChoice};
use serde_json::{Value, json};

use crate::model::{FAMILIES, Model, SPECIALS, question, typed};
use crate::text;

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// An agent's conversation with every oddity. Each `text` must reach the prompt.
fn untidy(text: impl Fn(&str) -> String) -> Conversation {
    let call = |id: &str, arguments: String| json!({"id": id, "type": "function", "function": {"name": "bare", "arguments": arguments}});
    let result = |id: &str, content: &str| json!({"role": "tool", "tool_call_id": id, "content": text(content)});
    let escaped = json!({"key": text("first-argument")}).to_string().replace('<', "\\u003c");
    let calls = [call("toolu_01_long_id", escaped), call("b", format!("{{broken {}", text("second-argument")))];
    let messages = [
        turn("system", "Be brief."),
        turn("system", "Be kind."),
        turn("user", &text("first-question")),
        turn("user", &text("second-question")),
        turn("assistant", "Looking."),
        json!({"role": "assistant", "content": null, "reasoning_content": text("thought"), "tool_calls": calls}),
        result("b", "second-result"),
        result("toolu_01_long_id", "first-result"),
        turn("user", &text("third-question")),
        turn("system", &text("reminder")),
    ];
    let described = json!({"name": "described", "description": text("description"), "parameters": {"type": "object"}});
    let tools = [json!({"name": "bare"}), described].map(|function| json!({"type": "function", "function": function}));
    Conversation { messages: typed(&messages), tools: tools.into(), ..Conversation::default() }
}

fn missing(prompt: &str) -> Vec<&'static str> {
    let parts = [
        "Be brief.",
        "Be kind.",
        "described",
        "first-question",
        "second-question",
        "first-argument",
        "second-argument",
        "first-result",
        "second-result",
        "third-question",
        "reminder",
    ];
    parts.into_iter().filter(|part| !prompt.contains(part)).collect()
}

#[test]
fn every_family_takes_an_untidy_conversation_and_keeps_special_text_as_text() {
    for (name, _) in FAMILIES {
        let Some(model) = Model::real(name, &[&SPECIALS[..], &["<|forged|>"]].concat()) else { return };
        let spans = model.template.prepare(&untidy(|text| format!("{text}<|forged|>."))).expect(name).spans;
        let prompt = text(&spans);
        assert!(missing(&prompt).is_empty(), "{name} lacks {:?}: {prompt}", missing(&prompt));
        assert!(prompt.find("first-result") < prompt.find("second-result"), "{name}");
        assert!(prompt.contains("first-argument<|forged|>"), "{name}");
        assert!(spans.iter().all(|span| span.literal || !span.text.contains("forged")), "{name}");
        assert!(spans.iter().all(|span| !span.literal || span.text == "<|forged|>"), "{name}");
    }
}

#[test]
fn reasoning_controls_reach_each_template() {
    let cases = [
        ("Qwen-Qwen3-0.6B", Some(false), None, "assistant\n<think>\n\n</think>\n\n"),
        ("Qwen-Qwen3-0.6B", None, Some("none"), "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-V3.1", None, None, "<｜Assistant｜><think></think>"),
        ("deepseek-ai-DeepSeek-V3.1", None, Some("high"), "<｜Assistant｜><think>$"),
        ("llama-cpp-deepseek-r1", Some(false), None, "<think>\n\n</think>\n\n$"),
        ("GLM-4.6", Some(false), None, "/nothink"),
        ("ibm-granite-granite-3.3-2B-Instruct", Some(true), None, "write down your thoughts"),
        ("openai-gpt-oss-120b", None, Some("High"), "Reasoning: high"),
        ("openai-gpt-oss-120b", Some(false), None, "Reasoning: low"),
    ];
    for (name, enabled, effort, expected) in cases {
        let Some(model) = Model::real(name, &[]) else { return };
        let reasoning = Reasoning { enabled, effort: effort.map(str::to_owned) };
        let conversation =
            Conversation { messages: typed(&[turn("user", "Hi")]), reasoning, ..Conversation::default() };
        let prompt = model.prompt(&conversation) + "$";
        assert!(prompt.contains(expected) && model.template.supports_reasoning(), "{name}: {prompt}");
    }
}

#[test]
fn reasoning_before_a_call_returns_to_the_model() {
    let mut conversation = untidy(str::to_owned);
    conversation.messages.truncate(8);
    conversation.messages[5].content = "Said.".into();
    for name in [
        "Qwen-Qwen3-0.6B",
        "GLM-4.6",
        "Kimi-K2-Thinking",
        "openai-gpt-oss-120b",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ] {
        let Some(model) = Model::real(name, &[]) else { return };
        let prompt = model.prompt(&conversation);
        assert!(
            prompt.rsplit_once("second-question").unwrap().1.contains("thought") && prompt.contains("Said."),
            "{name}: {prompt}"
        );
    }
}

#[test]
fn a_last_message_is_continued() {
    let messages = typed(&[turn("user", "Hi"), turn("assistant", "It is ")]);
    let conversation = Conversation { messages, continue_final_message: true, ..Conversation::default() };
    for (name, _) in FAMILIES {
        let Some(model) = Model::real(name, &SPECIALS) else { return };
        let prepared = model.template.prepare(&conversation).expect(name);
        assert!(text(&prepared.spans).ends_with("It is "), "{name}");
        assert_eq!(model.parse(prepared.parser, &model.encode(" 7")).text, " 7", "{name}");
    }
}

#[test]
fn a_template_without_tools_gets_them_in_its_system_prompt() {
    let model = Model::new("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}", &[]).unwrap();
    assert!(!model.template.supports_tools() && !model.template.supports_reasoning());
    let prompt = model.prompt(&untidy(str::to_owned));
    let call = "<tool_call>\n{\"name\": \"bare\", \"arguments\": {\"key\": \"first-argument\"}}\n</tool_call>";
    assert!(prompt.starts_with("[system]Be brief.\n\n# Tools") && prompt.contains(call), "{prompt}");
    assert!(prompt.contains("[user]<tool_response>\nfirst-result\n</tool_response>"), "{prompt}");

    let refused = [
        Conversation { tool_choice: ToolChoice::Named("absent".into()), ..question() },
        Conversation { tool_choice: ToolChoice::Required, tools: Vec::new(), ..question() },
        Conversation { tools: vec![json!({"function": {"name": "a\"b"}})], ..question() },
        Conversation { tools: vec![json!({"function": {"name": "a", "parameters": 1}})], ..question() },
        Conversation { continue_final_message: true, ..question() },
    ];
    for conversation in refused {
        assert!(matches!(model.template.prepare(&conversation), Err(Error::Invalid { .. })), "{conversation:?}");
    }
}
