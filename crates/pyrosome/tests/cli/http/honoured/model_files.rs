//! The templates and sampling defaults that a model's files give.

use super::*;
use crate::http::puppet::real_template;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// The tiny Llama, with these files added or replaced.
fn checkpoint(folder: &Path, files: &[(&str, &str)]) {
    fs::create_dir_all(folder).unwrap();
    for entry in fs::read_dir(tiny(MODEL)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    for (name, text) in files {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), text).unwrap();
    }
}

/// A tiny GGUF model, with this template for tools and a `top_k` of 1.
fn gguf(path: &Path, tool_template: &str) {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let entry = |key, kind: u32, value: &[u8]| [&string(key)[..], &kind.to_le_bytes(), value].concat();
    let mut added = entry("tokenizer.chat_template.tool_use", 8, &string(tool_template));
    added.extend(entry("general.sampling.top_k", 5, &1_i32.to_le_bytes()));
    added.extend(entry("general.sampling.temp", 6, &1.5_f32.to_le_bytes()));
    // The tensors stay aligned.
    let padding = 32 - (added.len() + entry("padding", 8, &string("")).len()) % 32;
    added.extend(entry("padding", 8, &string(&" ".repeat(padding))));
    let file = fs::read(tiny("llama-8x2-f32.gguf")).unwrap();
    let keys = u64::from_le_bytes(file[16..24].try_into().unwrap()) + 4;
    fs::write(path, [&file[..16], &keys.to_le_bytes(), &added, &file[24..]].concat()).unwrap();
}

fn with_tool() -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}});
    let function = json!({"name": "weather", "description": "Of a city", "parameters": parameters});
    json!({"tools": [{"type": "function", "function": function}]})
}

/// The different answers that three seeds give.
fn answers(node: &Node, route: &str, model: &str, mut fields: Value) -> BTreeSet<String> {
    (fields["ignore_eos"], fields["speculate"]) = (true.into(), false.into());
    let answer = |seed: u32| {
        fields["seed"] = seed.into();
        said(node, route, everywhere(model, fields.clone()))
    };
    (1..=3).map(answer).collect()
}

#[test]
fn a_request_with_tools_gets_the_template_that_transformers_picks() {
    let Some(peers) = peers() else { return };
    let home = Home::new();
    let folder = home.0.path().join("named");
    let template = real_template(&peers, "NousResearch-Hermes-3-Llama-3.1-8B-tool_use");
    let mut settings: Value =
        serde_json::from_slice(&fs::read(tiny("llama-9x3/tokenizer_config.json")).unwrap()).unwrap();
    settings["chat_template"] =
        json!([{"name": "tool_use", "template": template}, {"name": "default", "template": plain_template()}]);
    checkpoint(&folder.join("files"), &[(TOOL_TEMPLATE, &template)]);
    for name in ["listed", "overruled"] {
        checkpoint(&folder.join(name), &[("tokenizer_config.json", &settings.to_string())]);
    }
    fs::remove_file(folder.join("listed/chat_template.jinja")).unwrap();
    gguf(&folder.join("single.gguf"), &template);

    let mut python = Command::new(peers.join("env/bin/python"));
    python.arg("-B").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/http/honoured/prompts.py"));
    let output = python.arg(&folder).arg(with_tool()["tools"].to_string()).env("HF_HUB_OFFLINE", "1").output();
    let expected: Value = serde_json::from_str(&stdout(output.unwrap())).unwrap();
    let node = home.serve("a", &["--models-dir", folder.to_str().unwrap()]);
    let prompts = |model| json!([json!({}), with_tool()].map(|fields| prompt(&node, everywhere(model, fields))));
    for (model, like) in [("files", "files"), ("listed", "listed"), ("single", "files")] {
        assert_eq!(prompts(model), expected[like], "{model}");
    }
    // A template in a file of its own overrules the whole list.
    let is_hermes = |prompts: &Value| prompts[1].as_str().unwrap().contains("You are a function calling AI model");
    assert!(is_hermes(&expected["files"]) && !is_hermes(&expected["overruled"]) && !is_hermes(&prompts("overruled")));
    // This one would never let its model answer in text, so the model is asked for our form.
    gguf(&folder.join("unread.gguf"), &real_template(&peers, "CohereForAI-c4ai-command-r-plus-tool_use"));
    assert_eq!(prompts("unread"), prompts("overruled"));
}

#[test]
fn sampling_comes_from_the_request_then_the_model_then_the_dialect() {
    let home = Home::new();
    let folder = home.0.path().join("defaults");
    for (name, settings) in [
        ("narrow", json!({"do_sample": true, "top_k": 1, "temperature": 1.5})),
        ("greedy", json!({"do_sample": false, "temperature": 1.5})),
        ("absurd", json!({"temperature": -3, "top_p": "most", "repetition_penalty": 0, "min_p": 1e300})),
        ("silent", json!({})),
    ] {
        checkpoint(&folder.join(name), &[("generation_config.json", &settings.to_string())]);
    }
    gguf(&folder.join("single.gguf"), "");
    let node = home.serve("a", &["--models-dir", folder.to_str().unwrap()]);
    for model in ["narrow", "single"] {
        for route in [CHAT, COMPLETIONS, RESPONSES, MESSAGES, OLLAMA] {
            let greedy = answers(&node, route, model, json!({"temperature": 0}));
            assert_eq!(answers(&node, route, model, json!({})), greedy, "{model} {route}");
        }
        let wide = answers(&node, CHAT, model, json!({"top_k": 0}));
        assert!(wide.len() == 3 && wide == answers(&node, CHAT, model, json!({"top_k": 0, "temperature": 1.5})));
        assert_eq!(send(&node, RESPONSES, everywhere(model, json!({}))).json()["temperature"], 1.5);
        assert_eq!(send(&node, "/api/show", json!({"model": model})).json()["parameters"], "temperature 1.5\ntop_k 1");
    }
    assert_eq!(answers(&node, CHAT, "absurd", json!({})), answers(&node, CHAT, "silent", json!({"temperature": 1})));
    let ollamas = json!({"temperature": 0.8, "top_k": 40, "top_p": 0.9});
    assert_eq!(answers(&node, OLLAMA, "silent", json!({})), answers(&node, CHAT, "silent", ollamas));

    let run = |model: &str, flags: &[&str]| {
        stdout(node.cli(&[&["run", model, "Hi", "--seed=1", "--max-tokens=12", "--no-speculation"], flags].concat()))
    };
    let (greedy, warm) = (run("silent", &["--temperature=0"]), run("silent", &["--temperature=0.7"]));
    assert_ne!(greedy, warm);
    assert_eq!([run("greedy", &[]), run("silent", &[])], [greedy, warm.clone()]);
    assert_eq!(run("greedy", &["--temperature=0.7"]), warm);
}

#[test]
fn a_shard_brings_its_models_templates_and_defaults() {
    let homes = [(); 3].map(|()| Home::new());
    homes.iter().for_each(|home| drop(stdout(home.run(&["key", "--set", &"7".repeat(64)]))));
    let folder = homes[0].0.path().join("held");
    let template = "Use {{ tools | tojson }}.".to_owned() + &plain_template();
    checkpoint(&folder.join("files"), &[(TOOL_TEMPLATE, &template), ("generation_config.json", r#"{"top_k": 1}"#)]);
    gguf(&folder.join("single.gguf"), &template);
    let holder = homes[0].serve("a", &["--no-worker", "--models-dir", folder.to_str().unwrap()]);
    let workers = [(1, "b"), (2, "c")].map(|(index, name)| homes[index].serve(name, &["--peer", &holder.listen]));
    workers.iter().for_each(|node| node.await_members(3));
    for model in ["files", "single"] {
        workers[0].load(model, &["--split=pipeline", "--on=b,c"]);
        assert_eq!(answers(&workers[0], CHAT, model, json!({})).len(), 1, "{model}");
        assert_has(&prompt(&workers[0], everywhere(model, with_tool())), &[r#"Use [{"type": "function""#]);
    }
}
