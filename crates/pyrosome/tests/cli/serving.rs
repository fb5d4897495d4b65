//! Many requests, the prefix cache and clients that leave, on two nodes in every split.

use crate::support::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::net::TcpStream;

const MODEL: &str = "granite";

/// Runs `check` on the second of two nodes, with the model loaded afresh in each split.
fn in_every_split(context: &str, check: impl Fn(&Node, &Value)) {
    let home = Home::new();
    let nodes = home.cluster(2);
    for split in ["tensor", "pipeline", "expert"] {
        println!("{split}");
        let flags = ["--split", split, "--on=a,b", "--kv-type=f32", "--context", context, "--pool=8k"];
        check(&nodes[1], &nodes[1].load(MODEL, &flags));
        stdout(nodes[1].cli(&["unload", MODEL]));
    }
}

fn ask(node: &Node, prompt: &str, max_tokens: usize, stream: bool) -> TcpStream {
    let messages = json!([{"role": "user", "content": prompt}]);
    node.begin_chat(MODEL, json!({"messages": messages, "max_tokens": max_tokens, "stream": stream}))
}

/// The text, and how many tokens of the prompt were computed for it.
fn answer(stream: TcpStream) -> (String, u64) {
    let response = Response::read(stream);
    let usage = &response.json()["usage"];
    (response.text(), number(&usage["prompt_tokens"]) - number(&usage["prompt_tokens_details"]["cached_tokens"]))
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn await_idle(node: &Node) -> Value {
    let counts = ["running_requests", "queued_requests", "kv_used_tokens"];
    node.await_instance("every slot is free", |instance| counts.iter().all(|&count| instance[count] == 0))
}

#[test]
fn an_answer_is_the_same_cached_among_others_evicted_and_after_a_failover() {
    let prompt = "0123456789".repeat(15);
    in_every_split("256", |node, instance| {
        let again = || answer(ask(node, &prompt, 16, false));
        let (text, computed) = again();
        assert!(computed > 150);
        assert_eq!(again(), (text.clone(), 1));

        let other = |index: u64| ask(node, &format!("{index}, then a few more words"), 4, false);
        let crowd: Vec<_> = (100..115).map(other).collect();
        assert_eq!(again().0, text);
        crowd.into_iter().for_each(|stream| drop(answer(stream)));

        // Each of these takes a granule, so they fill the pool twice.
        let granules = number(&await_idle(node)["kv_pool_tokens"]) / 256;
        Vec::from_iter((200..200 + 2 * granules).map(other)).into_iter().for_each(|stream| drop(answer(stream)));
        assert!(matches!(again(), (same, 150..) if same == text));

        let pid = &instance["ranks"][1]["pid"];
        signal("STOP", pid);
        let pending = ask(node, &prompt, 16, false);
        node.await_instance("it is taken", |now| now["running_requests"] == 1 || now["queued_requests"] == 1);
        signal("KILL", pid);
        // Under the expert split too, no step ends without every rank.
        let (resumed, recomputed) = answer(pending);
        // There the survivor keeps its own cache, which may have the prompt.
        assert!(recomputed == computed || (instance["split"] == "expert" && recomputed < computed), "{recomputed}");
        assert_eq!(resumed, text);
        assert_eq!(again(), (text, 1));
    });
}

#[test]
fn figures_are_final_once_a_load_or_an_answer_has_returned() {
    in_every_split("256", |node, _| {
        let now = || node.status()["instances"][0].clone();
        let loaded = now();
        assert_eq!(of_ranks(&loaded, "loaded_bytes"), of_ranks(&loaded, "bytes"));
        for field in ["tokens", "compute_s", "network_s", "wait_s"] {
            assert!(of_ranks(&loaded, field).iter().all(|value| value.as_f64() == Some(0.0)), "{loaded}");
        }
        let (_, computed) = answer(ask(node, "Hello", 1, false));
        let answered = now();
        assert_eq!([&answered["ranks"][0]["tokens"], &answered["running_requests"]], [computed, 0]);
        assert_eq!(answered["kv_pool_tokens"], loaded["kv_pool_tokens"]);
    });
}

#[test]
fn a_client_that_leaves_in_its_prompt_or_its_answer_stops_every_rank_and_frees_its_room() {
    const LENGTH: usize = 3900;
    in_every_split("4096", |node, instance| {
        // One more request shows that the ranks have nothing else to do.
        let tokens_when_idle = || {
            await_idle(node);
            answer(ask(node, "Hello", 1, false));
            let is_reported = |now: &Value| now["kv_cached_tokens"] != 0 && now["kv_used_tokens"] == 0;
            of_ranks(&node.await_instance("it has reported", is_reported), "tokens").iter().map(number).max().unwrap()
        };

        // The stopped rank holds the prompt at its first chunks.
        let pid = &instance["ranks"][1]["pid"];
        signal("STOP", pid);
        let stream = ask(node, &"0123456789".repeat(LENGTH / 10), 1, true);
        node.await_instance("it is taken", |now| now["running_requests"] == 1 || now["queued_requests"] == 1);
        drop(stream);
        node.await_instance("it is gone", |now| now["queued_requests"] == 0);
        signal("CONT", pid);
        assert!(tokens_when_idle() < LENGTH as u64);

        let before = tokens_when_idle();
        let mut lines = BufReader::new(ask(node, "Go on", LENGTH, true)).lines().map(Result::unwrap);
        assert!(lines.by_ref().filter(|line| line.starts_with("data: ")).nth(3).is_some());
        drop(lines);
        assert!(tokens_when_idle() < before + LENGTH as u64);

        let has_worked = |rank: &Value| rank["compute_s"].as_f64() > Some(0.0);
        let idle = node.await_instance("all have reported", |now| items(&now["ranks"]).iter().all(has_worked));
        assert!(idle["ranks"][0]["network_s"].as_f64() > Some(0.0), "{idle}");
    });
}
