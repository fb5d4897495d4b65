//! The real Codex, Claude Code and OpenCode against scripted models, on a host with only loopback.

use super::puppet::{Puppet, real_template};
use super::*;
use crate::namespaces::hosts;
use std::fs;
use std::path::Path;
use std::process::Command;

/// Agents put reminders after a result, so a cue may stand anywhere since the model's last turn.
const SINCE_LAST_TURN: &str = "{% set since = namespace(text='') %}{% for message in messages %}\
    {% set since.text = '' if message.role == 'assistant' else since.text ~ message.content %}{% endfor %}\
    {% set messages = [{'content': since.text}] %}";

fn call(tool: &str, arguments: &[(&str, &str)]) -> String {
    let parameter = |(name, value): &(&str, &str)| format!("<parameter={name}>\n{value}\n</parameter>\n");
    format!(
        "<tool_call>\n<function={tool}>\n{}</function>\n</tool_call>",
        String::from_iter(arguments.iter().map(parameter))
    )
}

/// A token is a byte here, so the model needs a long context. A sliding window makes that cheap.
fn lengthen(folder: &Path) {
    let file = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let changes = json!({
        "model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 64,
        "max_position_embeddings": 262_144,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(file, config.to_string()).unwrap();
}

/// `shell` and `viewer` are the agent's tools, each with its parameter.
fn drive(agent: &str, shell: [&str; 2], viewer: [&str; 2]) {
    let (peers, [host]) = (peers().unwrap(), hosts().expect("the agents run only in a network namespace"));
    let home = Home::new();
    let folder = home.0.path().join("puppets");
    let run = call(shell[0], &[(shell[1], "expr 1234 + 4321000"), ("description", "Adds")]);
    let view = call(viewer[0], &[(viewer[1], "dot.png")]);
    let cues = &[
        ("Work out the sum", &*run),
        ("4322234", "The sum has come back."),
        ("Look at the dot", &*view),
        ("image omitted", "Pictures are beyond me."),
    ];
    let template = real_template(&peers, "Qwen3-Coder") + SINCE_LAST_TURN;
    let search = call("ToolSearch", &[("query", "select:WebFetch")]);
    let loaded = &[("now call the function WebFetch", "Loaded.")];
    for (name, script, cues) in [("puppet", "Duly noted.", &cues[..]), ("searcher", &search, loaded)] {
        Puppet { template: template.clone(), script, cues, specials: &[] }.write(&folder.join(name));
        lengthen(&folder.join(name));
    }
    let flags = ["--models-dir", folder.to_str().unwrap(), "--no-discovery", "--default-model=coder"];
    let node = home.serve_in(host.clone(), "a", &flags);
    node.load("puppet", &["--context=128k", "--alias=coder"]);
    node.load("searcher", &["--context=128k"]);

    let mut python = Command::new("python3");
    python.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/http/clients/agents.py"), agent, &node.api]);
    python.arg(peers.join("agents/node_modules")).arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("agents"));
    assert!(host.enter(|| python.status().unwrap()).success());
}

#[test]
#[ignore = "scripts/agents installs it"]
fn codex() {
    drive("codex", ["exec_command", "cmd"], ["view_image", "path"]);
}

#[test]
#[ignore = "scripts/agents installs it"]
fn claude_code() {
    drive("claude", ["Bash", "command"], ["Read", "file_path"]);
}

#[test]
#[ignore = "scripts/agents installs it"]
fn opencode() {
    drive("opencode", ["bash", "command"], ["read", "filePath"]);
}
