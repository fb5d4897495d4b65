//! What outlasts a restart.

use crate::support::*;
use serde_json::{Value, json};
use std::fs;

fn summary(node: &Node) -> Value {
    let status = node.status();
    let row = |one: &Value| json!([one["model"], one["aliases"], one["state"], one["degraded"], of_ranks(one, "node")]);
    items(&status["instances"]).iter().map(row).collect()
}

#[test]
fn pinned_instances_come_back_and_unloaded_ones_do_not_though_a_node_missed_the_unload() {
    let home = Home::new();
    let mut nodes = home.cluster(2);
    let pinned = nodes[0].load("granite", &["--on=b,a", "--split=tensor", "--alias=small", "--context=1k"]);
    nodes[0].load("llama-9x3", &["--on=b"]);
    nodes[0].chat("llama-8x2", json!({})).text();
    nodes[1].terminate();
    stdout(nodes[0].cli(&["unload", "llama-9x3"]));
    drop(nodes);

    let nodes = home.cluster(2);
    let expected = json!([["granite", ["small"], "ready", false, ["b", "a"]]]);
    nodes.iter().for_each(|node| eventually("it is back", || (summary(node) == expected).then_some(())));
    let instance = &nodes[1].status()["instances"][0];
    assert!(["id", "context", "shape"].iter().all(|field| instance[field] == pinned[field]), "{instance}");
    assert_eq!(nodes[0].chat("small", json!({})).status, 200);
}

#[test]
fn state_of_format_one_opens_whole() {
    let home = Home::new();
    fs::create_dir_all(home.0.path().join("nodes/0")).unwrap();
    fs::copy(fixture("state/1.json"), home.0.path().join("nodes/0/state.json")).unwrap();
    let nodes = home.cluster(1);
    let instance = nodes[0].await_instance("it is back", |instance| instance["state"] == "ready");
    assert_eq!(summary(&nodes[0]), json!([["granite", ["small"], "ready", false, ["a"]]]));
    assert_eq!([&instance["context"], &instance["kv_type"]], [&json!(1024), &json!("f32")]);
    assert_eq!([&instance["kv_pool_tokens"], &instance["sequences"]], [32_768, 32]);
    assert_eq!(nodes[0].chat("small", json!({})).status, 200);
    let stored: Value = serde_json::from_slice(&fs::read(fixture("state/1.json")).unwrap()).unwrap();
    assert_eq!(nodes[0].status()["nodes"][0]["id"], stored["id"]);
}

#[test]
fn newer_or_damaged_state_is_refused_and_left_as_it_is() {
    let home = Home::new();
    home.serve("a", &[]).terminate();
    let path = home.0.path().join("nodes/0/state.json");
    let text = fs::read_to_string(&path).unwrap();
    for (content, expected) in [
        (text.replace("\"format\": 1", "\"format\": 2"), "has format 2, and this version reads up to 1; upgrade"),
        (text[..text.len() / 2].to_owned(), "restore the file, or delete it"),
    ] {
        fs::write(&path, &content).unwrap();
        let message = failure(home.run(&["serve", "--no-discovery", "--listen=127.0.0.1:0", "--port=0", "--name=a"]));
        assert_has(&message, &[path.to_str().unwrap(), expected]);
        assert_eq!(fs::read_to_string(&path).unwrap(), content);
    }
}

#[test]
fn a_write_replaces_the_file_in_one_step_and_a_failed_one_is_reported() {
    let home = Home::new();
    let nodes = home.cluster(1);
    let (path, earlier) = (home.0.path().join("nodes/0/state.json"), home.0.path().join("earlier"));
    let before = fs::read(&path).unwrap();
    fs::hard_link(&path, &earlier).unwrap();
    nodes[0].load("granite", &[]);
    assert!(fs::read(&earlier).unwrap() == before && fs::read_to_string(&path).unwrap().contains("granite"));

    eventually("no write is under way", || fs::create_dir(path.with_extension("draft")).ok());
    assert_has(&failure(nodes[0].cli(&["load", "llama-9x3"])), &["state.json cannot be written"]);
    nodes[0].await_problem("cannot be written");
    assert!(fs::read_to_string(&path).unwrap().contains("granite"));
}
