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

#[test]
fn a_model_saved_without_its_head_gives_transformers_vectors_and_no_text() {
    const MODEL: &str = "qwen3-headless";
    let reference: Value =
        serde_json::from_slice(&std::fs::read(fixture("references/qwen3-headless.json")).unwrap()).unwrap();
    let (home, models) = (Home::new(), tempfile::tempdir().unwrap());
    let folder = models.path().join(MODEL);
    std::fs::create_dir(&folder).unwrap();
    for entry in std::fs::read_dir(fixture("layouts").join(MODEL)).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    // The tokenizer's process reads the config too.
    let config = std::fs::read_to_string(folder.join("config.json")).unwrap();
    std::fs::write(folder.join("config.json"), config.replacen('{', r#"{"best_loss": NaN,"#, 1)).unwrap();

    let nodes = home.cluster_with(2, models.path().to_str().unwrap());
    let model = format!("{MODEL}:F32");
    nodes[0].load(&model, &["--split=tensor", "--nodes=2", "--kv-type=f32"]);
    let body = json!({"model": model, "input": reference["texts"]}).to_string();
    let answer = nodes[1].http("POST /v1/embeddings", &[], &body).json();
    for (index, expected) in items(&reference["embeddings"]).iter().enumerate() {
        let [found, expected] = [&answer["data"][index]["embedding"], expected].map(items);
        let is_near = |(one, other): (&Value, &Value)| (one.as_f64().unwrap() - other.as_f64().unwrap()).abs() < 1e-3;
        assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_near), "{found:?} for {expected:?}");
    }
    let completion = json!({"model": model, "prompt": "Why"}).to_string();
    for refusal in [nodes[1].chat(&model, json!({})), nodes[1].http("POST /v1/completions", &[], &completion)] {
        assert_has(&refusal.error(400), &["makes embeddings", "/v1/embeddings"]);
    }
}

#[test]
fn a_models_size_is_listed_as_it_is_planned_and_held() {
    const MODEL: &str = "mlx-qwen3-moe-mixed";
    let home = Home::new();
    let node = &home.cluster_with(1, fixture("formats").to_str().unwrap())[0];
    let planned = &node.plan(MODEL, &[])["plans"][0]["nodes"][0]["weight_bytes"];
    let listed = |route: &str| {
        let list = node.http(route, &[], "").json();
        items(&list["models"]).iter().find(|one| one["name"].as_str().unwrap().starts_with(MODEL)).unwrap().clone()
    };
    let stored = listed("GET /v1/cluster/files");
    assert!(planned.is_u64() && stored["bytes"] != *planned, "{stored}");
    assert_eq!([&stored["held_bytes"], &listed("GET /api/tags")["size"]], [planned; 2]);
    assert_has(&stdout(node.cli(&["models"])), &[" on disk)"]);
}

#[test]
fn a_gguf_in_parts_is_listed_at_its_whole_size_once_a_later_part_is_repaired() {
    let (home, models) = (Home::new(), tempfile::tempdir().unwrap());
    let name = |part| format!("llama-8x2-0000{part}-of-00003.gguf");
    let copy = |part| std::fs::copy(fixture("formats/split").join(name(part)), models.path().join(name(part))).unwrap();
    std::fs::write(models.path().join(name(3)), "damaged").unwrap();
    let (bytes, nodes) = (copy(1) + copy(2), home.cluster_with(1, models.path().to_str().unwrap()));
    let size = || nodes[0].http("GET /api/tags", &[], "").json()["models"][0]["size"].as_u64();
    assert_eq!(size(), None);
    assert_eq!(Some(bytes + copy(3)), size());
}
