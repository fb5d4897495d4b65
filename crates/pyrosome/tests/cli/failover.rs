//! Faults in the middle of a real model's answer. With `--nocapture` each prints the longest pause that it caused.

use crate::namespaces::hosts;
use crate::support::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

const MODEL: &str = "SmolLM2-135M-Instruct:F32";
const TOKENS: usize = 64;

/// Streams an answer, and runs `fault` at its 20th token. Gives every token.
fn answer(node: &Node, temperature: f64, what: &str, fault: impl FnOnce()) -> Vec<Value> {
    let changes =
        json!({"stream": true, "max_tokens": TOKENS, "logprobs": true, "temperature": temperature, "seed": 7});
    let lines = BufReader::new(node.begin_chat(MODEL, changes)).lines().map(Result::unwrap);
    let (mut tokens, mut fault, mut last, mut pause) = (Vec::new(), Some(fault), Instant::now(), Duration::ZERO);
    for event in lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok()) {
        assert!(event["error"].is_null(), "{what}: {event}");
        tokens.extend(event["choices"][0]["logprobs"]["content"].get(0).map(|entry| entry["token"].clone()));
        pause = pause.max(if fault.is_none() { last.elapsed() } else { Duration::ZERO });
        last = Instant::now();
        fault.take_if(|_| tokens.len() == 20).into_iter().for_each(|fault| fault());
    }
    println!("{what}: paused for {pause:.2?}");
    assert_eq!(tokens.len(), TOKENS);
    tokens
}

/// Loads the model afresh on these nodes, and gives the process of each rank.
fn load(node: &Node, on: &str) -> Vec<Value> {
    node.cli(&["unload", MODEL]);
    of_ranks(&node.load(MODEL, &["--split=pipeline", "--on", on, "--kv-type=f32", "--context=2k"]), "pid")
}

/// Checks that the answer ended on other runners than it began on, some or all, and gives their instance.
fn assert_moved(node: &Node, before: &[Value]) -> Value {
    let instance = node.status()["instances"][0].clone();
    assert!(instance["state"] == "ready" && of_ranks(&instance, "pid") != before, "{instance}");
    instance
}

#[test]
fn an_answer_goes_on_when_a_runner_or_node_is_killed_or_stopped() {
    let Some(models) = real_models() else { return };
    let home = Home::new();
    let mut nodes = home.cluster_with(3, &models);
    let pids = load(&nodes[2], "a,b,c");
    let [greedy, sampled] = [0.0, 0.9].map(|temperature| answer(&nodes[2], temperature, "no fault", || ()));
    assert_ne!(greedy, sampled);

    assert_eq!(answer(&nodes[2], 0.9, "SIGKILL to the middle runner", || signal("KILL", &pids[1])), sampled);
    let pids = of_ranks(&assert_moved(&nodes[2], &pids), "pid");
    assert_eq!(answer(&nodes[2], 0.0, "SIGSTOP to the first runner", || signal("STOP", &pids[0])), greedy);
    let instance = assert_moved(&nodes[2], &pids);
    assert_eq!((&instance["degraded"], items(&instance["ranks"]).len()), (&json!(false), 3));

    let (pids, first) = (of_ranks(&instance, "pid"), nodes[0].child.id());
    assert_eq!(answer(&nodes[2], 0.0, "SIGSTOP to the first node", || signal("STOP", first)), greedy);
    assert_eq!(assert_moved(&nodes[2], &pids)["degraded"], true);
    signal("CONT", first);
    nodes.iter().for_each(|node| node.await_members(3));

    let pids = load(&nodes[2], "a,b,c");
    assert_eq!(answer(&nodes[2], 0.0, "SIGKILL to the first node", || signal("KILL", first)), greedy);
    assert_has(assert_moved(&nodes[2], &pids)["error"].as_str().unwrap(), &["while running", "node a"]);

    let (pids, second) = (load(&nodes[2], "b,c"), nodes[1].child.id());
    assert_eq!(answer(&nodes[2], 0.0, "SIGTERM to the first node of two", || signal("TERM", second)), greedy);
    assert_eq!(of_ranks(&assert_moved(&nodes[2], &pids), "node"), ["c"]);
    assert!(nodes[1].await_exit().success());
}

#[test]
fn an_answer_goes_on_through_a_partition_and_one_instance_is_left_after_it() {
    let (Some([switch, a, b, c]), Some(models)) = (hosts(), real_models()) else { return };
    switch.switch(&[&a, &b, &c]);
    let home = Home::new();
    let nodes = home.serve_on(&[&a, &b, &c], &models);
    nodes.iter().for_each(|node| node.await_members(3));
    let mut pids = load(&nodes[2], "a,b,c");
    let greedy = answer(&nodes[2], 0.0, "no fault", || ());
    for (what, host) in [("the middle node cut off", &b), ("the first node cut off", &a)] {
        assert_eq!(answer(&nodes[2], 0.0, what, || host.cut_off()), greedy);
        assert_eq!(assert_moved(&nodes[2], &pids)["degraded"], true);
        // Both sides of the partition serve.
        nodes.iter().for_each(|node| assert_eq!(node.chat(MODEL, json!({"max_tokens": 1})).status, 200));
        host.let_all_pass();
        let is_restored = |instance: &Value| instance["state"] == "ready" && instance["degraded"] == false;
        let views: Vec<_> = nodes.iter().map(|node| node.await_instance("it is restored", is_restored)).collect();
        pids = of_ranks(&views[0], "pid");
        assert!(pids.len() == 3 && views.iter().all(|view| of_ranks(view, "pid") == pids));
        eventually("three nodes and three runners are left", || (home.processes().len() == 6).then_some(()));
    }
}

#[test]
fn a_slow_prefill_is_not_taken_for_a_dead_rank() {
    let Some(models) = real_models() else { return };
    let home = Home::new();
    let nodes = home.cluster_with(2, &models);
    let pids = load(&nodes[0], "a,b");
    let messages = json!([{"role": "user", "content": "word ".repeat(1200)}]);
    let pending = nodes[0].begin_chat(MODEL, json!({"messages": messages, "max_tokens": 1}));
    // The last rank gets a sliver of each second, for twice the time that silence may last.
    for _ in 0..12 {
        signal("STOP", &pids[1]);
        std::thread::sleep(Duration::from_secs(1));
        signal("CONT", &pids[1]);
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(Response::read(pending).json()["usage"]["completion_tokens"], 1);
    assert_eq!(of_ranks(&nodes[0].status()["instances"][0], "pid"), pids);
}
