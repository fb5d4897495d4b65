//! `plan`, on running nodes and on imagined ones.

use crate::support::*;
use serde_json::{Value, json};
use std::fs;

fn write_config(home: &Home) -> String {
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128_256,
        "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "torch_dtype": "bfloat16",
    });
    let folder = home.0.path().join("big");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    folder.to_str().unwrap().to_owned()
}

#[test]
fn imagined_machines_are_planned_for_from_a_config_alone() {
    let home = Home::new();
    let (model, file) = (write_config(&home), home.0.path().join("cluster.json"));
    let node = |name| json!({"name": name, "memory": "96GiB", "bandwidth": "800GB/s", "compute": "26TFLOP/s"});
    let link = |between| json!({"between": between, "kind": "rdma", "latency": "5us", "bandwidth": "8GB/s"});
    let cluster = json!({"nodes": (["a", "b", "c"].map(node)), "links": ([["a", "b"], ["b", "c"]].map(link))});
    fs::write(&file, cluster.to_string()).unwrap();
    let plan = |flags: &[&str]| home.run(&[&["plan", &model, "--cluster", file.to_str().unwrap()], flags].concat());

    let preview: Value = serde_json::from_str(&stdout(plan(&["--json"]))).unwrap();
    let best = &preview["plans"][0];
    assert_eq!((&best["split"], items(&best["nodes"]).len()), (&json!("tensor"), 2));
    // Each of two machines reads half of 139 GB for a token.
    assert!((9.0..11.6).contains(&best["decode_tokens_per_s"].as_f64().unwrap()), "{best}");
    assert!(items(&best["nodes"]).iter().all(|node| (65 << 30..96 << 30).contains(&node["bytes"].as_u64().unwrap())));
    assert!(items(&preview["rejected"]).iter().all(|one| one["split"].is_string() && one["nodes"].is_array()));
    assert_has(&stdout(plan(&[])), &["tensor over 2", "Beside weights", "Rejected", "on a, which has 96.0 GiB free"]);
    assert_has(&stdout(plan(&["--split=tensor", "--transport=rdma"])), &["none", "no RDMA link between a and c"]);

    fs::write(&file, cluster.to_string().replace("96GiB", "lots")).unwrap();
    assert_has(&failure(plan(&[])), &["cluster.json", "nodes[0].memory"]);
}

#[test]
fn running_nodes_are_planned_for_without_loading_anything() {
    let home = Home::new();
    let nodes = home.cluster(2);
    let preview = nodes[0].plan(&write_config(&home), &[]);
    assert_eq!(preview["plans"], json!([]));
    assert_has(&preview["rejected"].to_string(), &["on a, which has 8.0 GiB free", "on b, which has 8.0 GiB free"]);

    let best = nodes[0].plan("granite", &["--split=pipeline"])["plans"][0].clone();
    assert_eq!(nodes[0].status()["instances"], json!([]));
    let reserved: Vec<_> = items(&best["nodes"]).iter().map(|node| node["bytes"].clone()).collect();
    assert_eq!(of_ranks(&nodes[0].load("granite", &["--split=pipeline"]), "reserved_bytes"), reserved);
    assert_has(&failure(nodes[0].cli(&["load", "granite", "--pool=1k"])), &["unload"]);
    let small = nodes[0].plan("granite", &["--pool=1k"])["plans"][0].clone();
    assert_eq!([&small["context"], &small["pool_tokens"], &small["sequences"]], [1024, 1024, 4]);
    assert_has(&failure(nodes[0].cli(&["plan", "absent"])), &["no node has the model absent", "--models-dir"]);
}
