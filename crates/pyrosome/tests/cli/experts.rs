//! The expert split, and `bench comm`.

use crate::support::*;
use serde_json::{Value, json};

const PROMPTS: [&str; 4] = ["Why is the sky blue?", "Name three rivers.", "Count from one to ten.", "What is a prime?"];

/// The answers to all prompts, asked one after another or at once.
fn answers(node: &Node, model: &str, together: bool) -> Vec<String> {
    let ask =
        |prompt| node.begin_chat(model, json!({"messages": [{"role": "user", "content": prompt}], "max_tokens": 12}));
    let read = |stream| Response::read(stream).text();
    if together { PROMPTS.map(ask).map(read).into() } else { PROMPTS.map(|prompt| read(ask(prompt))).into() }
}

fn matches_one_node(models: &str, model: &str) {
    let home = Home::new();
    let nodes = home.cluster_with(3, models);
    let whole = nodes[0].load(model, &["--nodes=1", "--kv-type=f32", "--context=512"])["ranks"][0]["bytes"].clone();
    let alone = answers(&nodes[0], model, false);
    for (count, transport) in [(2, "shm"), (3, "tcp")] {
        stdout(nodes[0].cli(&["unload", model]));
        let flags = ["--split=expert", "--kv-type=f32", "--context=512", "--transport", transport];
        let instance = nodes[0].load(model, &[&flags[..], &["--nodes", &count.to_string()]].concat());
        assert_eq!([&instance["split"], &instance["shape"]], ["expert", &format!("expert over {count}")]);
        assert!(of_ranks(&instance, "bytes").iter().all(|bytes| bytes.as_u64() < whole.as_u64()));
        for together in [false, true] {
            assert_eq!(answers(&nodes[2], model, together), alone, "{count} nodes, together: {together}");
        }
    }
    let saving =
        |line: &str| line.split_once("by their load saves the slowest rank ")?.1.trim_end_matches('%').parse().ok();
    let savings: Vec<u32> =
        nodes.iter().flat_map(|node| node.log().lines().filter_map(saving).collect::<Vec<_>>()).collect();
    println!("{model}: placing by load saved {savings:?}%");
    assert!(savings.len() == 2 && savings.iter().all(|&saving| saving > 0), "{savings:?}");
}

#[test]
fn a_tiny_granite_matches_one_node() {
    matches_one_node(&tiny(""), "granite");
}

#[test]
fn granite_matches_one_node() {
    let Some(models) = real_models() else { return };
    matches_one_node(&models, "granite-3.1-1b-a400m-instruct:F32");
}

#[test]
fn the_planner_offers_it_for_experts_and_refuses_it_without() {
    let home = Home::new();
    let nodes = home.cluster(2);
    assert_eq!(nodes[0].plan("granite", &["--split=expert"])["plans"][0]["shape"], "expert over 2");
    assert_has(&failure(nodes[0].cli(&["load", "llama-9x3", "--split=expert"])), &["this model is dense"]);
}

#[test]
fn bench_comm_times_the_nodes_of_a_cluster_or_private_ones() {
    let home = Home::new();
    let nodes = home.cluster(3);
    let output = nodes[0].cli(&["bench", "comm", "--on=c,b", "--transport=tcp", "--tokens=3", "--json"]);
    let bench: Value = serde_json::from_str(&stdout(output)).unwrap();
    assert_eq!([&bench["nodes"], &bench["transports"]], [&json!(["c", "b"]), &json!(["tcp"])]);
    let dispatch = items(&bench["rows"]).iter().find(|row| row["operation"] == "dispatch+combine").unwrap();
    assert!(dispatch["tokens"] == 3 && dispatch["microseconds"].as_f64() > Some(0.0), "{dispatch}");
    for (flag, expected) in [("--nodes=4", "needs 4 nodes and has 3"), ("--tokens=1m", "pass fewer --tokens")] {
        assert_has(&failure(nodes[0].cli(&["bench", "comm", flag])), &[expected]);
    }
    let table = stdout(home.run(&["bench", "comm", "--local-nodes=2", "--tokens=1"]));
    assert_has(&table, &["local-0, local-1 over shm", "all-reduce", "low-latency", "Of memcpy"]);
}

#[test]
fn bench_comm_checks_the_memory_of_named_nodes_that_are_no_workers() {
    let home = Home::new();
    let a = home.serve("a", &["--no-worker", "--memory=16M"]);
    let b = home.serve("b", &["--no-worker", "--memory=16M", "--peer", &a.listen]);
    b.await_members(2);
    assert_has(&failure(b.cli(&["bench", "comm", "--on=a,b", "--tokens=4096"])), &["pass fewer --tokens"]);
}
