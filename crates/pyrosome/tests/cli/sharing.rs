//! Nodes with disks of their own, which take models and shards from each other.

use crate::downloads::{granite_headers, granite_hub, serve};
use crate::hub::{Hub, REPO};
use crate::support::*;
use serde_json::{Value, json};
use std::fs;

fn homes<const N: usize>() -> [Home; N] {
    let homes = [(); N].map(|()| Home::new());
    homes.iter().for_each(|home| drop(stdout(home.run(&["key", "--set", &"7".repeat(64)]))));
    homes
}

/// Nodes a, b and so on, each with its own flags.
fn cluster<'h>(homes: &'h [Home], hub: &Hub, flags: &[&[&str]]) -> Vec<Node<'h>> {
    let mut nodes: Vec<Node> = Vec::new();
    for ((name, home), flags) in ('a'..).zip(homes).zip(flags) {
        let peer: Vec<_> = nodes.first().into_iter().flat_map(|node| ["--peer", &node.listen]).collect();
        nodes.push(serve(home, hub, &name.to_string(), &[flags, &peer[..]].concat()));
    }
    nodes.iter().for_each(|node| node.await_members(flags.len()));
    nodes
}

fn files(node: &Node) -> Value {
    node.http("GET /v1/cluster/files", &[], "").json()
}

/// By node.
fn from_peers(node: &Node) -> Vec<u64> {
    items(&files(node)["disks"]).iter().map(|disk| disk["from_peers_bytes"].as_u64().unwrap()).collect()
}

fn extents(node: &Node) -> Vec<Value> {
    items(&files(node)["models"][0]["copies"]).iter().map(|copy| copy["extent"].clone()).collect()
}

#[test]
fn three_empty_nodes_take_a_model_from_the_hub_once_and_again_only_when_it_is_lost() {
    let (homes, (hub, size)) = (homes::<3>(), granite_hub());
    let (size, mut nodes) = (granite_headers() + size, cluster(&homes, &hub, &[&[], &[], &[]]));
    let flags = ["--split=tensor", "--kv-type=f32"];
    assert_eq!(of_ranks(&nodes[1].load(REPO, &flags), "node").len(), 3);
    let (answer, received) = (nodes[0].chat(REPO, json!({})).text(), from_peers(&nodes[0]));
    assert_eq!((hub.sent(), extents(&nodes[0])), (size, ["shard", "whole", "shard"].map(Value::from).into()));
    eventually("the warning shows", || {
        (nodes[2].status()["sole_copies"] == json!([{"model": REPO, "node": "b"}])).then_some(())
    });
    assert_has(&stdout(nodes[2].cli(&["status"])), &["losing node b would lose the only copy of acme/tiny"]);

    stdout(nodes[0].cli(&["unload", REPO]));
    nodes[2].load(REPO, &flags);
    assert_eq!((hub.sent(), from_peers(&nodes[0])), (size, received));

    nodes[1].kill();
    nodes[0].await_instance("it runs on two", |one| one["state"] == "ready" && of_ranks(one, "node").len() == 2);
    assert_eq!((nodes[0].chat(REPO, json!({})).text(), hub.sent()), (answer, 2 * size));

    stdout(nodes[0].cli(&["pull", REPO, "--on=a,c"]));
    assert_eq!((&nodes[0].status()["sole_copies"], hub.sent()), (&json!([]), 2 * size));
    stdout(nodes[0].cli(&["unload", REPO]));
    assert_has(&stdout(nodes[0].cli(&["rm", REPO])), &["from a", "from c", "b is down"]);

    let pulls = [0, 2].map(|node| nodes[node].begin("POST /v1/cluster/pull", &[], br#"{"model": "acme/tiny"}"#));
    pulls.into_iter().for_each(|pull| drop(Response::read(pull).json()));
    assert_eq!((hub.sent(), extents(&nodes[0])), (3 * size, ["whole"; 2].map(Value::from).into()));
}

#[test]
fn a_model_in_one_nodes_folder_runs_on_both_in_every_split_and_shards_outlast_a_restart() {
    let (homes, hub, folder) = (homes::<2>(), Hub::start(&[]), tiny(""));
    let flags: [&[&str]; 2] = [&["--models-dir", &folder], &[]];
    let nodes = cluster(&homes, &hub, &flags);
    let answer = |nodes: &[Node], model: &str, flags: &[&str]| {
        nodes[0].load(model, &[flags, &["--kv-type=f32"]].concat());
        let text = nodes[1].chat(model, json!({})).text();
        stdout(nodes[0].cli(&["unload", model]));
        text
    };
    let (gguf, pipeline) = (tiny("granite-f32.gguf"), ["--split=pipeline", "--on=b,a"]);
    let alone = answer(&nodes, "granite-f32", &["--on=a"]);
    assert_eq!(answer(&nodes, "granite-f32", &pipeline), alone);
    let share = from_peers(&nodes[0])[1] as f64 / fs::metadata(gguf).unwrap().len() as f64;
    assert!((0.3..0.75).contains(&share), "{share}");
    for split in ["--split=tensor", "--split=expert"] {
        assert_eq!(answer(&nodes, "granite", &[split, "--on=b,a"]), alone, "{split}");
    }

    drop(nodes);
    let nodes = cluster(&homes, &hub, &flags);
    assert_eq!(answer(&nodes, "granite-f32", &pipeline), alone);
    assert_eq!(answer(&nodes, "granite", &["--split=expert", "--on=b,a"]), alone);
    assert!(from_peers(&nodes[0]) == [0, 0] && hub.requests().is_empty());
}

#[test]
fn ranks_with_other_weights_under_one_name_never_run_together() {
    let (homes, hub, weights) = (homes::<2>(), Hub::start(&[]), fs::read(tiny("granite-f32.gguf")).unwrap());
    let folders = homes.each_ref().map(|home| home.0.path().to_str().unwrap());
    let mut tuned = weights.clone();
    tuned[weights.len() / 2 / 4 * 4] ^= 1;
    let [first, second] = homes.each_ref().map(|home| home.0.path().join("m.gguf"));
    fs::write(&first, &weights).unwrap();
    fs::write(&second, &tuned).unwrap();
    let nodes = cluster(&homes, &hub, &[&["--models-dir", folders[0]], &["--models-dir", folders[1]]]);
    assert_has(&failure(nodes[0].cli(&["load", "m", "--on=a,b"])), &["b has different files under that name"]);

    fs::write(&second, &weights).unwrap();
    nodes[0].load("m", &["--on=a,b"]);
    assert_eq!(from_peers(&nodes[0]), [0, 0]);

    // A shard is of one revision too.
    fs::remove_file(&second).unwrap();
    let mut received = 0;
    for bytes in [&weights, &tuned] {
        stdout(nodes[0].cli(&["unload", "m"]));
        fs::write(&first, bytes).unwrap();
        nodes[0].load("m", &["--on=a,b"]);
        assert!(std::mem::replace(&mut received, from_peers(&nodes[0])[1]) + 100_000 < received);
    }
}
