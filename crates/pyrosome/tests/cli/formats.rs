//! A tiny model in the format that gpt-oss is published in for Macs.

use crate::support::*;
use serde_json::{Value, json};

const GPT_OSS: &str = "mlx-gpt-oss-mxfp4-q8";

/// The likeliest tokens after each of a few prompts, some past the sliding window.
fn likeliest(node: &Node) -> Vec<Value> {
    let ask = |length| {
        let messages = json!([{"role": "user", "content": "Why is the sky blue, and the sea too?"[..length]}]);
        let changes = json!({"messages": messages, "max_tokens": 8, "logprobs": true, "top_logprobs": 2});
        items(&node.chat(GPT_OSS, changes).json()["choices"][0]["logprobs"]["content"]).to_vec()
    };
    [3, 20, 37].into_iter().flat_map(ask).collect()
}

#[test]
fn gpt_oss_in_mxfp4_with_8_bit_attention_loads_on_two_of_four_nodes_and_matches_one() {
    let home = Home::new();
    let nodes = home.cluster_with(4, fixture("formats").to_str().unwrap());
    let note = "MLX 8-bit weights are rounded to Q8_0";
    assert_has(&stdout(nodes[0].cli(&["plan", GPT_OSS])), &[note]);
    let alone = nodes[0].load(GPT_OSS, &["--nodes=1", "--kv-type=f32"]);
    let expected = likeliest(&nodes[0]);
    stdout(nodes[0].cli(&["unload", GPT_OSS]));

    let split = nodes[3].load(GPT_OSS, &["--split=tensor", "--nodes=2", "--kv-type=f32"]);
    assert_eq!((&split["split"], items(&split["ranks"]).len()), (&json!("tensor"), 2));
    assert_has(&stdout(nodes[1].cli(&["status"])), &[note]);
    let whole = of_ranks(&alone, "bytes")[0].as_f64().unwrap();
    assert!(of_ranks(&split, "bytes").iter().all(|bytes| bytes.as_f64().unwrap() < 0.8 * whole), "{split}");

    let found = likeliest(&nodes[3]);
    assert_eq!((found.len(), expected.len()), (24, 24));
    for (found, expected) in found.iter().zip(&expected) {
        let difference = found["logprob"].as_f64().unwrap() - expected["logprob"].as_f64().unwrap();
        assert!(found["bytes"] == expected["bytes"] && difference.abs() < 2e-3, "{found} for {expected}");
    }
}
