//! Prompts and tokens against transformers.

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use pyrosome_chat::Template;
use pyrosome_vocab::Tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{support, text};

const MODELS: [&str; 2] = ["SmolLM2-135M-Instruct", "granite-3.1-1b-a400m-instruct"];

#[derive(Deserialize)]
struct Expected {
    prompt: String,
    tokens: Vec<u32>,
}

/// None has several blanks before a digit, where the references disagree among themselves: transformers 5 drops
/// the digit splitting in SmolLM2's `tokenizer.json`, and libllama adds one to Granite's.
fn cases() -> Vec<Value> {
    let chat = |turns: &[(&str, &str)]| {
        let messages: Vec<_> = turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
        json!({"messages": messages, "arguments": {}})
    };
    let mut with_tools = chat(&[("system", "Use tools."), ("user", "Weather in Zürich?")]);
    with_tools["arguments"]["tools"] = json!([{"type": "function", "function": {
        "name": "weather", "description": "The <weather> & 气温 \"now\"",
        "parameters": {"type": "object", "properties": {"days": {"minimum": 0.5, "default": null}}, "required": []},
    }}]);
    vec![
        chat(&[("user", "What is the capital of France?")]),
        chat(&[("system", "Be brief."), ("user", "请用中文解释：什么是张量并行？")]),
        chat(&[("user", "👩‍👩‍👧 🇨🇭 naïve cafe\u{301} 🦑!")]),
        chat(&[("user", "fn main() {\n\tlet x = 12345 * 6.5;\r\n    println!(\"{x}\");\n}\n\n\nIT'S don't <")]),
        chat(&[("system", ""), ("user", "  Hi "), ("assistant", "\nHello!"), ("user", "Count: 1, 22, 333")]),
        with_tools,
    ]
}

fn transformers(peers: &Path, folders: &[PathBuf]) -> Vec<Vec<Expected>> {
    let mut input = tempfile::tempfile().unwrap();
    write!(input, "{}", json!(cases())).and_then(|()| input.rewind()).unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/chat/reference.py");
    let output = Command::new(peers.join("env/bin/python")).arg(script).args(folders).stdin(input).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn prompts_and_tokens_equal_those_of_transformers() {
    let Some(peers) = support::peers() else { return };
    let folders = MODELS.map(|model| peers.join("models").join(model));
    // Granite's default prompt holds the date, so a comparison counts only if no midnight fell inside it.
    let differences = loop {
        let day = chrono::Local::now().date_naive();
        let expected = transformers(&peers, &folders);
        let mut differences = Vec::new();
        for (index, model) in MODELS.iter().enumerate() {
            differences.extend(compare(&folders[index], &expected[index]));
            differences.extend(compare(&peers.join(format!("models/{model}-F16.gguf")), &expected[index]));
        }
        if day == chrono::Local::now().date_naive() {
            break differences;
        }
    };
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn compare(model: &Path, expected: &[Expected]) -> Vec<String> {
    let tokenizer = Tokenizer::open(model, support::worker).unwrap();
    let template = Template::new(tokenizer.vocabulary()).unwrap();
    let mut differences = Vec::new();
    for (index, case) in cases().iter().enumerate() {
        let Expected { prompt, tokens } = &expected[index];
        let spans =
            template.render(case["messages"].as_array().unwrap(), case["arguments"].as_object().unwrap()).unwrap();
        let (ours, our_tokens) = (text(&spans), tokenizer.encode(&spans).unwrap());
        let decoded: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.vocabulary().bytes(token)).copied().collect();
        if ours != *prompt || our_tokens != *tokens || decoded != prompt.as_bytes() {
            differences.push(format!("{}:\n{ours:?}\n{prompt:?}\n{our_tokens:?}\n{tokens:?}", model.display()));
        }
    }
    differences
}
