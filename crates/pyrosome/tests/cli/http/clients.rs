//! The official clients, which `scripts/setup-peers` installs, and the terminal chat.

use super::puppet::{Puppet, plain_template, real_template};
use super::*;
use std::os::unix::fs::symlink;
use std::process::Command;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/http/clients");

#[test]
fn the_official_clients_work_against_two_nodes() {
    let Some(peers) = peers() else { return };
    let home = Home::new();
    let folder = home.0.path().join("puppets");
    let script = r#"<think>I must look.</think>One moment.
<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>
<tool_call>{"name": "weather", "arguments": {"city": "北京"}}</tool_call>"#;
    let cues = &[("21 degrees", "It is mild in both. Enjoy the day!")];
    let template = real_template(&peers, "Qwen-Qwen3-0.6B");
    Puppet { template, script, cues, specials: &[] }.write(&folder.join("puppet"));
    let smol = peers.join("models/SmolLM2-135M-Instruct");
    let kind = if is_trained(&smol) {
        symlink(smol, folder.join("SmolLM2")).unwrap();
        "trained"
    } else {
        let script = "Paris 5, 6, 7, 8, 9.";
        Puppet { template: plain_template(), script, cues: &[], specials: &[] }.write(&folder.join("SmolLM2"));
        "puppet"
    };
    symlink(fixture("libllama/bert.gguf"), folder.join("bert.gguf")).unwrap();

    let nodes = home.cluster_with(2, folder.to_str().unwrap());
    nodes[0].load("SmolLM2:Q8_0", &["--split=tensor", "--on=a,b", "--context=1024", "--alias=smol"]);
    nodes[0].load("puppet", &["--split=pipeline", "--on=a,b"]);
    for client in ["openai", "anthropic", "ollama"] {
        let mut python = Command::new(peers.join("env/bin/python"));
        python.env_clear().args(["-B", &format!("{SCRIPTS}/with_{client}.py"), &nodes[1].api, kind]);
        stdout(python.output().unwrap());
    }
}

#[test]
fn the_terminal_chat_edits_lines_remembers_them_and_obeys_its_commands() {
    let home = Home::new();
    let folder = home.0.path().join("puppets");
    let script = "<think>Let me see.</think>Pardon me?";
    let cues = &[("hello", "Good morning to you."), ("one\n\ntwo", "Three lines!"), ("pirate", "Arr, matey.")];
    // A cue counts anywhere in the conversation.
    let template =
        plain_template() + "{%- set messages = [{'content': messages | map(attribute='content') | join}] -%}";
    Puppet { template, script, cues, specials: &[] }.write(&folder.join("puppet"));
    let node = home.serve("a", &["--models-dir", folder.to_str().unwrap()]);
    let chat = home.command(&["run", "puppet", "--url", &node.api]);
    let mut python = Command::new("python3");
    python.arg(format!("{SCRIPTS}/terminal.py")).arg(chat.get_program()).args(chat.get_args());
    stdout(python.envs(chat.get_envs().filter_map(|(name, value)| Some((name, value?)))).output().unwrap());
}
