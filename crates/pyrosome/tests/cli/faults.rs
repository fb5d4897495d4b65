//! Faults that hit a request before its first token, with a tiny model.

use crate::support::*;
use serde_json::{Value, json};
use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

const MODEL: &str = "llama-9x3";

/// Splits the model over all nodes, and gives the process of each rank.
fn runners(node: &Node) -> Vec<Value> {
    let instance = node.load(MODEL, &["--split=tensor", "--transport=tcp", "--kv-type=f32"]);
    of_ranks(&instance, "pid")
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

fn stream_text(stream: impl Read) -> String {
    let events = Response::read(stream).events();
    assert_eq!(events.last().unwrap(), "[DONE]", "{events:?}");
    events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect()
}

#[test]
fn a_short_pause_of_a_rank_changes_nothing_and_a_long_one_is_named_and_outlived() {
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

    assert_eq!(stream_text(stalled_stream(&nodes[0], &pids[1])), expected);
    let cause = "failed while running: rank 1 on node b: its runner froze (no answer for 6 s) and was killed";
    assert_has(&stdout(nodes[1].cli(&["logs", "--node", " A "])), &[cause]);
    assert_eq!(home.processes().len(), if cfg!(target_os = "linux") { 4 } else { 0 });
}

#[test]
fn sigterm_ends_nodes_while_a_rank_is_stopped_in_an_all_reduce_and_the_stream_goes_on() {
    let home = Home::new();
    let mut nodes = home.cluster(3);
    let pids = runners(&nodes[0]);
    let expected = nodes[2].chat(MODEL, json!({})).text();
    let stream = stalled_stream(&nodes[2], &pids[1]);
    nodes[..2].iter_mut().for_each(Node::terminate);
    assert_eq!(stream_text(stream), expected);
}

#[test]
fn a_stopping_node_finishes_its_own_clients_answers_on_the_others_and_the_last_one_says_why_it_cannot() {
    let home = Home::new();
    let mut nodes = home.cluster(2);
    let pids = runners(&nodes[0]);
    let expected = nodes[0].chat(MODEL, json!({})).text();
    let stream = stalled_stream(&nodes[0], &pids[0]);
    nodes[0].terminate();
    assert_eq!(stream_text(stream), expected);

    let stream = stalled_stream(&nodes[1], &nodes[1].status()["instances"][0]["ranks"][0]["pid"]);
    nodes[1].terminate();
    assert_has(&stream_error(stream), &["node b is stopping"]);
}

#[test]
fn a_killed_runner_is_replaced_whether_it_was_busy_or_idle() {
    let home = Home::new();
    let nodes = home.cluster(3);
    let pids = runners(&nodes[0]);
    let expected = nodes[2].chat(MODEL, json!({})).text();
    let stream = stalled_stream(&nodes[2], &pids[1]);
    signal("KILL", &pids[1]);
    assert_eq!(stream_text(stream), expected);
    assert_has(&nodes[0].log(), &["rank 1 on node b: its runner ended (signal: 9"]);

    let pids = runners(&nodes[0]);
    signal("KILL", &pids[0]);
    let is_new = |instance: &Value| instance["state"] == "ready" && instance["ranks"][0]["pid"] != pids[0];
    assert_eq!(items(&nodes[1].await_instance("it runs again", is_new)["ranks"]).len(), 3);
    assert_eq!(nodes[2].chat(MODEL, json!({})).text(), expected);
}

#[test]
fn either_node_of_two_survives_the_other_and_the_chosen_plan_returns_with_it() {
    let home = Home::new();
    let mut nodes = home.cluster(2);
    let mut pids = runners(&nodes[0]);
    let expected = nodes[0].chat(MODEL, json!({})).text();
    for (victim, survivor, name) in [(0, 1, "a"), (1, 0, "b")] {
        let stream = stalled_stream(&nodes[survivor], &pids[victim]);
        nodes[victim].kill();
        assert_eq!(stream_text(stream), expected);
        let status = nodes[survivor].status();
        assert_eq!(
            [&status["nodes"][victim]["state"], &status["instances"][0]["degraded"]],
            [&json!("down"), &json!(true)]
        );
        eventually("the killed node's runner is gone", || (home.processes().len() <= 2).then_some(()));

        nodes[victim] = home.serve(name, &["--models-dir", &tiny(""), "--peer", &nodes[survivor].listen]);
        let is_restored = |instance: &Value| instance["state"] == "ready" && instance["degraded"] == false;
        let instance = nodes[survivor].await_instance("it is restored", is_restored);
        assert_eq!((json!(of_ranks(&instance, "node")), &instance["error"]), (json!(["a", "b"]), &Value::Null));
        pids = of_ranks(&instance, "pid");
    }
}

#[test]
fn a_worker_that_freezes_while_loading_is_named_with_the_phase() {
    let home = Home::new();
    let folder = home.0.path().join("copies");
    std::fs::create_dir_all(folder.join(MODEL)).unwrap();
    for file in std::fs::read_dir(tiny(MODEL)).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.join(MODEL).join(file.file_name())).unwrap();
    }
    // Loading cannot end while its tokenizer waits for the other end of this pipe.
    let tokenizer = folder.join(MODEL).join("tokenizer.json");
    std::fs::remove_file(&tokenizer).unwrap();
    stdout(std::process::Command::new("mkfifo").arg(&tokenizer).output().unwrap());
    let nodes = home.cluster_with(2, folder.to_str().unwrap());
    let load =
        nodes[0].begin("POST /v1/cluster/load", &[], json!({"model": MODEL, "on": ["a", "b"]}).to_string().as_bytes());
    nodes[0].await_instance("it loads", |instance| instance["ranks"][1]["pid"].is_number());
    signal("STOP", nodes[1].child.id());
    let message = Response::read(load).error(503);
    assert_has(&message, &["failed while loading: rank 1 on node b", "cannot hold it"]);
    let instance = &nodes[0].status()["instances"][0];
    assert_eq!([&instance["state"], &instance["error"]], ["failed", &message]);
}

#[test]
fn unloading_ends_open_streams() {
    let home = Home::new();
    let nodes = home.cluster(2);
    let stream = stalled_stream(&nodes[1], &runners(&nodes[0])[1]);
    stdout(nodes[0].cli(&["unload", MODEL]));
    assert!(stream_error(stream).contains("is not loaded"));
}
