//! A template with a vocabulary of single bytes and special tokens, and what tests say to it.

use std::path::Path;
use std::process::Command;
use std::{env, fs, process};

use pyrosome_chat::{Conversation, Delta, Error, Message, Parser, Template, ToolCall};
use serde_json::{Value, json};

use crate::{support, text};

/// Real templates, and a name for the syntax of each.
pub const FAMILIES: [(&str, &str); 21] = [
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Hermes"),
    ("Qwen-Qwen2.5-7B-Instruct", "Hermes"),
    ("Qwen-Qwen3-0.6B", "Hermes"),
    ("Qwen3-Coder", "Qwen XML"),
    ("Qwen3.5-4B", "Qwen XML"),
    ("NVIDIA-Nemotron-Nano-v2", "Nemotron list"),
    ("meta-llama-Llama-3.1-8B-Instruct", "Llama 3"),
    ("meta-llama-Llama-3.2-3B-Instruct", "Llama 3"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "Mistral list"),
    ("Mistral-Small-3.2-24B-Instruct-2506", "Mistral"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "Mistral"),
    ("ibm-granite-granite-3.3-2B-Instruct", "Granite"),
    ("ibm-granite-granite-4.0", "Hermes"),
    ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "DeepSeek V3"),
    ("deepseek-ai-DeepSeek-V3.1", "DeepSeek V3.1"),
    ("moonshotai-Kimi-K2", "Kimi"),
    ("Kimi-K2-Thinking", "Kimi"),
    ("GLM-4.6", "GLM"),
    ("GLM-4.7-Flash", "GLM"),
    ("openai-gpt-oss-120b", "Harmony"),
    ("google-gemma-2-2b-it", "Hermes"),
];

/// Markup that is a special token in the real vocabularies.
pub const SPECIALS: [&str; 24] = [
    "<|im_end|>",
    "<|tool_call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "[THINK]",
    "[/THINK]",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_call_argument_begin|>",
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|constrain|>",
    "<|eot_id|>",
];

pub fn worker() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--ignored", "--nocapture", "model::serve"]).env("TEMPLATE_WORKER", "1");
    command
}

#[test]
#[ignore = "the body of a worker process"]
fn serve() {
    if env::var_os("TEMPLATE_WORKER").is_some() {
        process::exit(pyrosome_chat::serve_worker().is_err().into());
    }
}

/// The name and source of each of llama.cpp's templates.
pub fn templates(peers: &Path) -> Vec<(String, String)> {
    let files = fs::read_dir(peers.join("src/models/templates")).unwrap().map(|entry| entry.unwrap().path());
    let read = |file: &Path| {
        Some((file.file_name()?.to_str()?.strip_suffix(".jinja")?.into(), fs::read_to_string(file).ok()?))
    };
    let mut templates: Vec<_> = files.filter_map(|file| read(&file)).collect();
    templates.sort();
    templates
}

pub struct Model {
    pub template: Template,
    /// Its syntax, if it is one of the `FAMILIES`.
    pub format: &'static str,
    /// The 256 bytes, then the special tokens, of which the last ends generation.
    pub tokens: Vec<Vec<u8>>,
}

impl Model {
    pub fn new(source: &str, specials: &[&str]) -> Result<Self, Error> {
        Self::with_ends(source, specials, &[])
    }

    /// The vocabulary knows those special tokens that are among `ends` to end a turn.
    pub fn with_ends(source: &str, specials: &[&str], ends: &[&str]) -> Result<Self, Error> {
        let ends: Vec<_> =
            (256..).zip(specials).filter(|(_, text)| ends.contains(text)).map(|(token, _)| token).collect();
        let specials = specials.iter().chain(&["<|stop|>"]).map(|text| text.as_bytes().to_vec());
        let tokens: Vec<Vec<u8>> = (0..=255).map(|byte| vec![byte]).chain(specials).collect();
        let vocabulary = json!({
            "chat_template": source, "bos_token": "<s>", "eos_token": "</s>", "adds_bos": false, "text_start": [],
            "text_end": [], "end_tokens": ends, "tokens": tokens, "special": Vec::from_iter(256..tokens.len()),
        });
        Ok(Self {
            template: Template::with_worker(&serde_json::from_value(vocabulary).unwrap(), worker)?,
            format: "",
            tokens,
        })
    }

    /// None without the reference files.
    pub fn real(name: &str, specials: &[&str]) -> Option<Self> {
        let source = fs::read_to_string(support::peers()?.join(format!("src/models/templates/{name}.jinja"))).unwrap();
        let format = FAMILIES.iter().find(|(family, _)| *family == name).map_or("", |(_, format)| format);
        Some(Self { format, ..Self::new(&source, specials).unwrap() })
    }

    pub fn prompt(&self, conversation: &Conversation) -> String {
        text(&self.template.prepare(conversation).unwrap().spans)
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
        while !rest.is_empty() {
            let special = (256..self.tokens.len()).find(|&token| rest.starts_with(&self.tokens[token]));
            let token = special.unwrap_or(rest[0].into());
            rest = &rest[self.tokens[token].len()..];
            tokens.push(token as u32);
        }
        tokens
    }

    pub fn parse(&self, mut parser: Parser, tokens: &[u32]) -> Answer {
        let mut answer = Answer::default();
        tokens.iter().for_each(|&token| answer.add(parser.push(&self.tokens[token as usize], token > 255)));
        answer.add(parser.finish());
        answer
    }

    /// What the template writes for a turn of the assistant with the first `count` calls, up to its end token.
    pub fn written_calls(&self, count: usize) -> String {
        let conversation = Conversation { messages: typed(&exchange(count)), ..question() };
        let prompt = self.prompt(&conversation);
        let turn = prompt.rsplit_once(QUESTION).unwrap().1;
        let starts = [
            "<tool_call>",
            "<TOOLCALL>",
            "<|tool_call|>",
            "[TOOL_CALLS]",
            "<｜tool▁calls▁begin｜>",
            "<|tool_calls_section_begin|>",
            " to=",
            "{\"name\"",
        ];
        let ends = [
            "<|im_end|>",
            "\n<SPECIAL_12>",
            "<|eot_id|>",
            "</s>",
            "<|end_of_text|>",
            "<｜end▁of",
            "<|observation|>",
            "<|call|>",
            "<end_of_turn>",
        ];
        let turn = &turn[starts.iter().filter_map(|start| turn.find(start)).min().expect(&prompt)..];
        turn[..ends.iter().filter_map(|end| turn.find(end)).min().expect(&prompt)].trim_end().to_owned()
    }

    pub fn most_calls(&self) -> usize {
        if ["Llama 3", "Harmony"].contains(&self.format) { 1 } else { 2 }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<(String, String)>,
}

impl Answer {
    pub fn add(&mut self, deltas: Vec<Delta>) {
        for delta in deltas {
            match delta {
                Delta::Text(text) => self.text += &text,
                Delta::Reasoning(text) => self.reasoning += &text,
                Delta::Call { index, name } => {
                    assert_eq!(index, self.calls.len());
                    self.calls.push((name, String::new()));
                }
                Delta::Arguments { index, text } => self.calls[index].1 += &text,
            }
        }
    }

    /// Each as its name and its arguments.
    pub fn parsed_calls(&self) -> Vec<Value> {
        self.calls.iter().map(|(name, text)| json!([name, serde_json::from_str::<Value>(text).expect(text)])).collect()
    }
}

pub const QUESTION: &str = "Write it down.";

pub fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "description": "Does <it> & \"more\".", "parameters": parameters}})
}

pub fn tools() -> Vec<Value> {
    let property = |kind: &str| json!({"type": kind, "description": "It's 气温."});
    let properties = json!({
        "text": property("string"), "digits": property("string"), "count": property("integer"), "force": property("boolean"),
        "tags": {"type": "array", "description": "Tags.", "items": {"type": "string"}},
        "place": {"type": "object", "description": "Where.", "properties": {"x": property("number")}},
        "unit": {"type": "string", "description": "Unit.", "enum": ["C", "F"]},
        "note": {"type": ["string", "null"], "description": "A note."},
    });
    vec![
        tool("write", json!({"type": "object", "properties": properties, "required": ["text"]})),
        tool("write_all", json!({"type": "object", "properties": {}})),
    ]
}

pub fn calls() -> [Value; 2] {
    let arguments = json!({
        "text": "  if a < b {\n\t\"你好\" \\ 🦑 </param }\n", "digits": "42", "count": -7, "force": true, "tags": ["a", "]"],
        "place": {"x": 1.5}, "unit": "F", "note": null,
    });
    [json!(["write", arguments]), json!(["write_all", {}])]
}

/// A question, an assistant's first `count` calls, and their results.
pub fn exchange(count: usize) -> Vec<Value> {
    let made = || calls().into_iter().take(count).zip(["abcdefgh1", "abcdefgh2"]);
    let call = |(call, id): (Value, &str)| json!({"id": id, "type": "function", "function": {"name": call[0], "arguments": call[1]}});
    let result = |(call, id): (Value, &str)| json!({"role": "tool", "content": format!("result {id}"), "tool_call_id": id, "name": call[0]});
    let mut messages = vec![
        json!({"role": "system", "content": "Use tools."}),
        json!({"role": "user", "content": QUESTION}),
        json!({"role": "assistant", "content": "", "tool_calls": made().map(call).collect::<Vec<_>>()}),
    ];
    messages.extend(made().map(result));
    messages
}

/// From the shape that transformers takes.
pub fn typed(messages: &[Value]) -> Vec<Message> {
    let one = |given: &Value| {
        let text = |key: &str| given[key].as_str().map(str::to_owned);
        let call = |call: &Value| {
            let function = &call["function"];
            ToolCall::new(call["id"].as_str(), function["name"].as_str().unwrap(), function["arguments"].clone())
        };
        let role = serde_json::from_value(given["role"].clone()).unwrap();
        let mut message = Message::new(role, text("content").unwrap_or_default());
        (message.tool_call_id, message.name) = (text("tool_call_id"), text("name"));
        message.reasoning = text("reasoning_content").unwrap_or_default();
        message.tool_calls = given["tool_calls"].as_array().into_iter().flatten().map(call).collect();
        message
    };
    messages.iter().map(one).collect()
}

/// With tools, and with reasoning off.
pub fn question() -> Conversation {
    let mut conversation =
        Conversation { messages: typed(&exchange(0)[..2]), tools: tools(), ..Conversation::default() };
    conversation.reasoning.enabled = Some(false);
    conversation
}
