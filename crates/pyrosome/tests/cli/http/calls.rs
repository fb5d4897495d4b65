//! Tool calls and reasoning on the wire, from models that follow a script.

use super::puppet::{Puppet, plain_template, real_template};
use super::*;

const SPECIALS: [&str; 17] = [
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|python_tag|>",
];

/// A real template, and a call as its model writes one.
const FAMILIES: [(&str, &str); 10] = [
    ("Qwen-Qwen2.5-7B-Instruct", "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"days\": 3}}\n</tool_call>"),
    ("Qwen3-Coder", "<tool_call>\n<function=weather>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"),
    ("meta-llama-Llama-3.1-8B-Instruct", r#"<|python_tag|>{"name": "weather", "parameters": {"days": 3}}"#),
    ("mistralai-Mistral-Nemo-Instruct-2407", r#"[TOOL_CALLS][{"name": "weather", "arguments": {"days": 3}}]"#),
    ("mistralai-Ministral-3-14B-Reasoning-2512", r#"[TOOL_CALLS]weather[ARGS]{"days": 3}"#),
    ("ibm-granite-granite-3.3-2B-Instruct", r#"<|tool_call|>[{"name": "weather", "arguments": {"days": 3}}]"#),
    (
        "deepseek-ai-DeepSeek-V3.1",
        r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"days": 3}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
    ),
    (
        "moonshotai-Kimi-K2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{\"days\": 3}\
         <|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("GLM-4.6", "<tool_call>weather\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"),
    ("openai-gpt-oss-120b", r#"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"days": 3}"#),
];

fn offer(model: &str, stream: bool) -> Value {
    let parameters = json!({"type": "object", "properties": {"days": {"type": "integer"}}});
    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": parameters}}]);
    let options = json!({"include_usage": true});
    json!({"model": model, "messages": [user("Hi")], "tools": tools, "stream": stream, "stream_options": options})
}

/// The text, calls and finish reason, with a stream's deltas joined by their indexes.
fn chat(node: &Node, body: Value) -> (String, Vec<Value>, Value) {
    let response = post(node, CHAT, body.clone());
    let chunks = if body["stream"] == true { response.events() } else { vec![response.json()] };
    let (mut text, mut calls, mut finish) = (String::new(), Vec::<Value>::new(), Value::Null);
    for choice in chunks.iter().filter_map(|chunk| chunk["choices"].get(0)) {
        let part = choice.get("delta").unwrap_or(&choice["message"]);
        text += part["content"].as_str().unwrap_or_default();
        for call in part["tool_calls"].as_array().into_iter().flatten() {
            match call["index"].as_u64().and_then(|index| calls.get_mut(index as usize)) {
                Some(begun) => {
                    let [before, more] = [&*begun, call].map(|call| call["function"]["arguments"].as_str().unwrap());
                    begun["function"]["arguments"] = format!("{before}{more}").into();
                }
                None => calls.push(call.clone()),
            }
        }
        finish = choice["finish_reason"].clone();
    }
    assert!(chunks.iter().any(|chunk| chunk["usage"]["completion_tokens"].as_u64() > Some(0)), "{}", response.body);
    (text, calls, finish)
}

fn arguments(call: &Value) -> Value {
    serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap()
}

#[test]
fn a_call_in_each_familys_markup_arrives_as_a_tool_call() {
    let Some(peers) = peers() else { return };
    let home = Home::new();
    let folder = home.0.path().join("puppets");
    for (name, script) in FAMILIES {
        let template = real_template(&peers, name);
        Puppet { template, script, cues: &[], specials: &SPECIALS }.write(&folder.join(name));
    }
    let node = home.serve("a", &["--models-dir", folder.to_str().unwrap()]);
    for (name, _) in FAMILIES {
        for stream in [false, true] {
            let (text, calls, finish) = chat(&node, offer(name, stream));
            assert!(text.is_empty() && calls.len() == 1 && finish == "tool_calls", "{name}: {text} {calls:?}");
            assert_eq!((&calls[0]["function"]["name"], arguments(&calls[0])), (&json!("weather"), json!({"days": 3})));
        }
    }
}

#[test]
fn two_calls_whose_markers_straddle_tokens_are_told_apart_and_one_that_is_cut_is_not_finished() {
    let home = Home::new();
    let folder = home.0.path().join("puppets");
    let script = "Sure.<tool_call>{\"name\":\"weather\",\"arguments\":{\"days\":1}}</tool_call>\
                  <tool_call>{\"name\":\"weather\",\"arguments\":{\"days\":2}}</tool_call>";
    Puppet { template: plain_template(), script, cues: &[], specials: &[] }.write(&folder.join("puppet"));
    let node = home.serve("a", &["--models-dir", folder.to_str().unwrap()]);
    for stream in [false, true] {
        let mut body = offer("puppet", stream);
        let (text, calls, finish) = chat(&node, body.clone());
        assert_eq!((text.as_str(), finish), ("Sure.", json!("tool_calls")));
        assert_eq!(calls.iter().map(arguments).collect::<Value>(), json!([{"days": 1}, {"days": 2}]));
        assert!(calls[0]["id"].is_string() && calls[0]["id"] != calls[1]["id"]);
        assert!(!stream || (calls[0]["index"] == 0 && calls[1]["index"] == 1), "{calls:?}");

        body["parallel_tool_calls"] = false.into();
        assert_eq!(chat(&node, body.clone()).1.len(), 1);
        body["max_tokens"] = 10.into();
        let (_, calls, finish) = chat(&node, body);
        assert!(finish == "length" && (stream || calls.is_empty()), "{calls:?}");
    }
}
