use crate::support::*;
use serde_json::{Value, json};
use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

const MODEL: &str = "llama-9x3";

/// Splits the model over all nodes, and gives the process of each rank.
fn runners(node: &Node) -> Vec<Value> {
    let instance = node.load(MODEL, &["--split=tensor", "--transport=tcp"]);
    instance["ranks"].as_array().unwrap().iter().map(|rank| rank["pid"].clone()).collect()
}

/// Opens a stream that a stopped rank holds up, and gives it once its first bytes have come.
fn stalled_stream(node: &Node, stopped: &Value) -> impl Read + use<> {
    signal("STOP", stopped);
    let stream: TcpStream = node.begin_chat(MODEL, json!({"stream": true}));
    stream.peek(&mut [0]).unwrap();
    stream
}

fn stream_error(stream: impl Read) -> String {
    let events = Response::read(stream).events();
    assert!(events.iter().all(|event| event["choices"][0]["finish_reason"].is_null()), "{events:?}");
    events.last().unwrap()["error"]["message"].as_str().unwrap().to_owned()
}

#[test]
fn a_short_pause_of_a_rank_recovers_and_a_long_one_is_named() {
    let home = Home::new();
    let nodes = home.cluster(2);
    let pids = runners(&nodes[0]);
    let expected = nodes[0].chat(MODEL, json!({})).text();

    signal("STOP", &pids[1]);
    let pending = nodes[0].begin_chat(MODEL, json!({}));
    std::thread::sleep(Duration::from_secs(2));
    signal("CONT", &pids[1]);
    assert_eq!(Response::read(pending).text(), expected);
    assert_eq!(runners(&nodes[0]), pids);

    let message = stream_error(stalled_stream(&nodes[0], &pids[1]));
    assert!(message.contains("rank 1") && message.contains("node b") && message.contains("10 s"), "{message}");
    let instance = &nodes[1].status()["instances"][0];
    assert_eq!([&instance["state"], &instance["error"]], ["failed", &message]);
    assert!(home.processes().len() <= nodes.len(), "a runner outlived its instance");
}

#[test]
fn a_frozen_single_runner_is_named_too() {
    let home = Home::new();
    let nodes = home.cluster(1);
    let message = stream_error(stalled_stream(&nodes[0], &runners(&nodes[0])[0]));
    assert!(message.contains("rank 0 on node a: its runner froze"), "{message}");
}

#[test]
fn sigterm_ends_nodes_while_a_rank_is_stopped_in_an_all_reduce() {
    let home = Home::new();
    let mut nodes = home.cluster(3);
    let stream = stalled_stream(&nodes[2], &runners(&nodes[0])[1]);
    for node in &mut nodes[..2] {
        signal("TERM", node.child.id());
        assert!(node.await_exit().success());
    }
    let message = stream_error(stream);
    assert!(message.contains("node a"), "{message}");
    eventually("only c is left", || (home.processes().len() <= 1).then_some(()));
}

#[test]
fn a_killed_runner_fails_its_stream_by_name_and_the_next_request_loads_the_model_again() {
    let home = Home::new();
    let nodes = home.cluster(3);
    for victim in [1, 0] {
        let pids = runners(&nodes[0]);
        let expected = nodes[2].chat(MODEL, json!({})).text();
        let stream = stalled_stream(&nodes[2], &pids[victim]);
        signal("KILL", &pids[victim]);
        let message = stream_error(stream);
        assert!(
            message.contains(&format!("rank {victim} on node {}: its runner ended (signal: 9", ["a", "b"][victim])),
            "{message}"
        );
        assert_eq!(nodes[2].chat(MODEL, json!({})).text(), expected);
        let instances = nodes[0].status()["instances"].clone();
        assert!(instances[0]["state"] == "ready" && instances[0]["ranks"][2].is_object() && instances[1].is_null());
    }
}

#[test]
fn a_killed_node_takes_its_runner_along_and_shows_as_down() {
    let home = Home::new();
    let mut nodes = home.cluster(2);
    signal("STOP", &runners(&nodes[0])[0]);
    nodes[1].status();
    nodes[0].child.kill().unwrap();
    nodes[0].await_exit();
    eventually("only b is left", || (home.processes().len() <= 1).then_some(()));
    nodes[1].await_members(1);
    let status = nodes[1].status();
    assert_eq!([&status["nodes"][0]["state"], &status["instances"][0]["state"]], ["down", "failed"]);
    assert_eq!(nodes[1].chat(MODEL, json!({})).status, 200);
    assert_eq!(nodes[1].status()["instances"].as_array().unwrap().len(), 1);
}

#[test]
fn unloading_ends_open_streams() {
    let home = Home::new();
    let nodes = home.cluster(2);
    let stream = stalled_stream(&nodes[1], &runners(&nodes[0])[1]);
    stdout(nodes[0].cli(&["unload", MODEL]));
    assert!(stream_error(stream).contains("is not loaded"));
}
