//! Faults that hit a request before its first token, with a tiny model.

use crate::support::*;
use serde_json::{Value, json};
use std::io::Read;
use std::time::Duration;

const MODEL: &str = "llama-9x3";

/// Splits the model over all nodes, and gives the process of each rank.
fn runners(node: &Node) -> Vec<Value> {
    let instance = node.load(MODEL, &["--split=tensor", "--transport=tcp", "--kv-type=f32"]);
    of_ranks(&instance, "pid")
}

fn stream_error(stream: impl Read) -> String {
    let events = Response::read(stream).events();
    assert!(events.iter().all(|event| event["choices"][0]["finish_reason"].is_null()), "{events:?}");
    events.last().unwrap()["error"]["message"].as_str().unwrap().to_owned()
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

    assert_eq!(Response::read(nodes[0].stalled_stream(MODEL, &pids[1])).streamed_text(), expected);
    let cause = "failed while running: rank 1 on node b: its runner froze (no answer for 6 s) and was killed";
    assert_has(&stdout(nodes[1].cli(&["logs", "--node", " A "])), &[cause]);
    assert_eq!(home.processes().len(), if cfg!(target_os = "linux") { 4 } else { 0 });
}

#[test]
fn a_node_that_was_paused_for_longer_than_silence_may_last_resumes_without_a_failure() {
    let home = Home::new();
    let node = home.cluster(1).remove(0);
    let (pids, expected) = (of_ranks(&node.load(MODEL, &[]), "pid"), node.chat(MODEL, json!({})).text());
    let stream = node.stalled_stream(MODEL, &pids[0]);
    signal("STOP", node.child.id());
    std::thread::sleep(Duration::from_secs(7));
    signal("CONT", node.child.id());
    signal("CONT", &pids[0]);
    assert_eq!(Response::read(stream).streamed_text(), expected);
    assert_eq!(of_ranks(&node.status()["instances"][0], "pid"), pids);
    assert!(!node.log().contains("failed"));
}

#[test]
fn sighup_ends_streams_as_sigterm_does_except_under_nohup() {
    let (home, models) = (Home::new(), tiny(""));
    let flags = ["--no-discovery", "--listen=127.0.0.1:0", "--models-dir", &models];
    let wrappers: [&[&str]; 2] = [&["/usr/bin/nohup"], &[]];
    for wrapper in wrappers {
        let mut node = home.serve_under(wrapper, Default::default(), "a", &flags);
        let pid = &node.load(MODEL, &[])["ranks"][0]["pid"];
        let stream = node.stalled_stream(MODEL, pid);
        signal("HUP", node.child.id());
        if wrapper.is_empty() {
            assert_has(&stream_error(stream), &["node a is stopping"]);
            assert!(node.await_exit().success());
        } else {
            signal("CONT", pid);
            assert_eq!(Response::read(stream).streamed_text(), node.chat(MODEL, json!({})).text());
        }
    }
}

#[test]
fn sigterm_ends_nodes_while_a_rank_is_stopped_in_an_all_reduce_and_the_stream_goes_on() {
    let home = Home::new();
    let mut nodes = home.cluster(3);
    let pids = runners(&nodes[0]);
    let expected = nodes[2].chat(MODEL, json!({})).text();
    let stream = nodes[2].stalled_stream(MODEL, &pids[1]);
    nodes[..2].iter_mut().for_each(Node::terminate);
    assert_eq!(Response::read(stream).streamed_text(), expected);
}

#[test]
fn a_stopping_node_finishes_its_own_clients_answers_on_the_others_and_the_last_one_says_why_it_cannot() {
    let home = Home::new();
    let mut nodes = home.cluster(2);
    let pids = runners(&nodes[0]);
    let expected = nodes[0].chat(MODEL, json!({})).text();
    let stream = nodes[0].stalled_stream(MODEL, &pids[0]);
    nodes[0].terminate();
    assert_eq!(Response::read(stream).streamed_text(), expected);

    let stream = nodes[1].stalled_stream(MODEL, &nodes[1].status()["instances"][0]["ranks"][0]["pid"]);
    nodes[1].terminate();
    assert_has(&stream_error(stream), &["node b is stopping"]);
}

#[test]
fn a_runner_that_is_killed_while_idle_is_named_and_replaced() {
    let home = Home::new();
    let nodes = home.cluster(3);
    let pids = runners(&nodes[0]);
    let expected = nodes[2].chat(MODEL, json!({})).text();
    signal("KILL", &pids[1]);
    let is_new = |instance: &Value| instance["state"] == "ready" && instance["ranks"][1]["pid"] != pids[1];
    assert_eq!(items(&nodes[1].await_instance("it runs again", is_new)["ranks"]).len(), 3);
    assert_has(&nodes[0].log(), &["rank 1 on node b: its runner ended (signal: 9"]);
    assert_eq!(nodes[2].chat(MODEL, json!({})).text(), expected);
}

#[test]
fn either_node_of_two_survives_the_other_and_the_chosen_plan_returns_with_it() {
    let home = Home::new();
    let mut nodes = home.cluster(2);
    let mut pids = runners(&nodes[0]);
    let expected = nodes[0].chat(MODEL, json!({})).text();
    for (victim, survivor, name) in [(0, 1, "a"), (1, 0, "b")] {
        let stream = nodes[survivor].stalled_stream(MODEL, &pids[victim]);
        nodes[victim].kill();
        assert_eq!(Response::read(stream).streamed_text(), expected);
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
    let stream = nodes[1].stalled_stream(MODEL, &runners(&nodes[0])[1]);
    stdout(nodes[0].cli(&["unload", MODEL]));
    assert!(stream_error(stream).contains("is not loaded"));
}
