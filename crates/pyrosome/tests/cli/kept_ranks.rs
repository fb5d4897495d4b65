//! Ranks that lose only their peers, and keep their weights for the next run.

use crate::identity::tuned;
use crate::support::*;
use serde_json::{Value, json};
use std::fs;

const MODEL: &str = "granite";

/// Waits until the instance is ready without this runner.
fn await_recovery(node: &Node, lost: &Value) -> Value {
    node.await_instance("it has recovered", |one| one["state"] == "ready" && !of_ranks(one, "pid").contains(lost))
}

/// For each rank, whether it is the same process, which must go with having read no weights.
fn kept(before: &Value, after: &Value) -> Vec<bool> {
    let is_kept = |(old, new): (&Value, &Value)| {
        assert_eq!(old["pid"] == new["pid"], new["read_bytes"] == 0, "{before} became {after}");
        old["pid"] == new["pid"]
    };
    items(&before["ranks"]).iter().zip(items(&after["ranks"])).map(is_kept).collect()
}

#[test]
fn after_one_of_three_runners_is_killed_the_other_two_have_the_same_pids_and_read_no_weights() {
    let home = Home::new();
    let nodes = home.cluster(3);
    for split in ["pipeline", "tensor", "expert"] {
        let mut before = nodes[0].load(MODEL, &["--split", split, "--on=a,b,c", "--kv-type=f32"]);
        let expected = nodes[2].chat(MODEL, json!({})).text();
        for victim in [1, 0, 2] {
            let pid = &before["ranks"][victim]["pid"];
            let stream = nodes[2].stalled_stream(MODEL, pid);
            signal("KILL", pid);
            assert_eq!(Response::read(stream).streamed_text(), expected, "{split}");
            let after = await_recovery(&nodes[2], pid);
            assert_eq!(kept(&before, &after), [0, 1, 2].map(|rank| rank != victim), "{split}");
            before = after;
        }
        stdout(nodes[0].cli(&["unload", MODEL]));
        assert!(home.processes().len() <= 3);
    }
}

#[test]
fn a_spare_node_takes_a_lost_nodes_shard_and_without_one_the_ranks_give_way_to_another_plan() {
    let home = Home::new();
    let mut nodes = home.cluster(4);
    let before = nodes[1].load(MODEL, &["--split=expert", "--on=a,b,c", "--kv-type=f32"]);
    let expected = nodes[1].chat(MODEL, json!({})).text();
    nodes[0].kill();
    let after = await_recovery(&nodes[1], &before["ranks"][0]["pid"]);
    assert_eq!(
        (json!(of_ranks(&after, "node")), kept(&before, &after)),
        (json!(["d", "b", "c"]), vec![false, true, true])
    );
    assert_eq!(nodes[1].chat(MODEL, json!({})).text(), expected);

    nodes[3].kill();
    let ranks = of_ranks(&await_recovery(&nodes[1], &after["ranks"][0]["pid"]), "pid").len();
    eventually("only the new plan's runners are left", || (home.processes().len() <= 2 + ranks).then_some(()));
    assert_eq!(nodes[1].chat(MODEL, json!({})).text(), expected);
}

#[test]
fn a_rank_waits_for_a_node_that_it_cannot_do_without_until_the_model_is_unloaded() {
    let (home, models) = (Home::new(), tiny(""));
    let b = home.serve("b", &["--memory=8G"]);
    let start = || home.serve("a", &["--models-dir", &models, "--memory=8G", "--peer", &b.listen]);
    let mut a = start();
    b.await_members(2);
    let before = b.load(MODEL, &["--split=pipeline", "--on=a,b", "--kv-type=f32"]);
    let expected = b.chat(MODEL, json!({})).text();
    a.kill();
    b.await_instance("it lacks the files", |instance| instance["state"] == "failed");
    a = start();
    assert_eq!(kept(&before, &await_recovery(&b, &before["ranks"][0]["pid"])), [false, true]);
    assert_eq!(b.chat(MODEL, json!({})).text(), expected);

    a.kill();
    b.await_instance("it lacks the files", |instance| instance["state"] == "failed");
    stdout(b.cli(&["unload", MODEL]));
    assert!(!home.processes().contains(&before["ranks"][1]["pid"].to_string()));
}

#[test]
fn a_rank_is_not_kept_for_files_that_were_replaced() {
    let (home, gguf) = (Home::new(), tiny("granite-f32.gguf"));
    let file = home.0.path().join("m.gguf");
    fs::copy(&gguf, &file).unwrap();
    let nodes = home.cluster_with(2, home.0.path().to_str().unwrap());
    let before = nodes[0].load("m", &["--split=tensor", "--on=a,b"]);
    let pid = &before["ranks"][1]["pid"];
    signal("STOP", pid);
    fs::write(&file, tuned(&gguf)).unwrap();
    signal("KILL", pid);
    assert_eq!(kept(&before, &await_recovery(&nodes[0], pid)), [false, false]);
}
