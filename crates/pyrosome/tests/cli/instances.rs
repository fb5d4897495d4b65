//! Instances that give way, lack room, or keep failing.

use crate::support::*;
use serde_json::{Value, json};
use std::fs;

fn models(node: &Node) -> Vec<Value> {
    items(&node.status()["instances"]).iter().map(|instance| instance["model"].clone()).collect()
}

#[test]
fn the_longest_idle_unpinned_instance_gives_way_and_a_pinned_one_never() {
    let Some(folder) = real_models() else { return };
    let home = Home::new();
    let node = home.serve("a", &["--models-dir", &folder, "--memory=800M"]);
    let [first, second, third] = ["Q8_0", "Q5_0", "F16"].map(|tag| format!("SmolLM2-135M-Instruct:{tag}"));
    let ask = |model: &str| node.chat(model, json!({"max_tokens": 1}));
    for model in [&first, &second, &first] {
        stdout(node.cli(&["run", model, "Hi", "--max-tokens=1", "--context=256"]));
    }
    assert_eq!(models(&node), [&second, &first].map(|model| json!(model)));
    node.load(&third, &["--context=256"]);
    assert_eq!(models(&node), [&third, &first].map(|model| json!(model)));
    assert_has(&ask("SmolLM2-360M-Instruct-F16").error(422), &["cannot be placed"]);
    assert_eq!(models(&node), [&third, &first].map(|model| json!(model)));
    assert_eq!(ask("SmolLM2-360M-Instruct-Q8_0").status, 200);
    assert_eq!(models(&node), [&third, "SmolLM2-360M-Instruct-Q8_0"].map(|model| json!(model)));
}

#[test]
fn a_model_that_keeps_failing_is_tried_five_times_and_then_stays_failed_until_its_file_is_mended() {
    let home = Home::new();
    let (whole, path) = (fs::read(tiny("granite-f32.gguf")).unwrap(), home.0.path().join("m.gguf"));
    let corrupt = [&whole[..whole.len() / 2], &[0xFF; 100_000], &whole[whole.len() / 2 + 100_000..]].concat();
    let nodes = home.cluster_with(2, home.0.path().to_str().unwrap());
    for (bytes, cause) in [(&whole[..whole.len() / 2], "is truncated"), (&corrupt[..], "its weights are corrupt")] {
        // Writing the file would renew the tries of an instance that is there.
        nodes[0].cli(&["unload", "m"]);
        fs::write(&path, bytes).unwrap();
        let message = failure(nodes[0].cli(&["load", "m", "--on=a,b"]));
        assert_has(&message, &["on node a", cause, "tried 5 times"]);
        for node in &nodes {
            let instance = &node.status()["instances"][0];
            assert!(instance["state"] == "failed" && message.contains(instance["error"].as_str().unwrap()));
            assert_has(&node.chat("m", json!({})).error(503), &[cause]);
        }
    }
    assert_eq!(nodes[0].log().matches("loading m on").count(), 5, "{}", nodes[0].log());
    assert_has(&stdout(nodes[1].cli(&["logs", "--node=a"])), &["a rank of m ended", "its weights are corrupt"]);
    fs::write(&path, whole).unwrap();
    let instance = nodes[1].await_instance("it is tried again", |instance| instance["state"] == "ready");
    assert_eq!(of_ranks(&instance, "node"), ["a", "b"]);
}
