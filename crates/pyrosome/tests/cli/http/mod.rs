//! The HTTP interface: its dialects, as their clients use them.

mod agents;
mod calls;
mod clients;
mod crowd;
mod histories;
mod honoured;
mod images;
mod infill;
mod privacy;
pub mod puppet;
mod real_agents;
mod refusals;
mod retrieval;
mod routes;
mod schemas;
mod scoring;

use crate::support::*;
use serde_json::{Value, json};

const MODEL: &str = "llama-9x3";
const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const OLLAMA: &str = "/api/chat";
const DIALECTS: [&str; 4] = [CHAT, RESPONSES, MESSAGES, OLLAMA];

fn post(node: &Node, path: &str, body: Value) -> Response {
    node.http(&format!("POST {path}"), &[], &body.to_string())
}

fn get(node: &Node, path: &str) -> Response {
    node.http(&format!("GET {path}"), &[], "")
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

/// A request that every dialect reads as `text` from a user, to be answered with `tokens` tokens.
fn ask(model: &str, text: &str, tokens: usize, changes: Value) -> Value {
    let mut body = json!({
        "model": model, "messages": [user(text)], "input": text, "stream": false, "ignore_eos": true,
        "max_tokens": tokens, "max_output_tokens": tokens, "options": {"num_predict": tokens, "ignore_eos": true},
    });
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    body
}

fn prompt(node: &Node, body: Value) -> String {
    post(node, "/apply-template", body).json()["prompt"].as_str().unwrap().to_owned()
}

fn tokens(node: &Node, body: Value) -> Vec<Value> {
    items(&post(node, "/tokenize", body).json()["tokens"]).to_vec()
}

/// The sum of the samples whose lines start with `pyrosome_` and this.
fn metric(node: &Node, start: &str) -> f64 {
    let text = get(node, "/metrics").body;
    let samples = text.lines().filter(|line| line.starts_with(&format!("pyrosome_{start}")));
    samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}
