//! Nodes whose drivers list, hide or break their GPUs. A script stands in for the listing.

use crate::namespaces::Place;
use crate::support::*;
use serde_json::{Value, json};
use std::os::unix::fs::PermissionsExt;

const GIB: u64 = 1 << 30;

/// The assignment that makes a node run `script` to list its GPUs.
fn lister(home: &Home, name: &str, script: &str) -> String {
    let path = home.0.path().join(format!("list-{name}"));
    // Written by a child, so that no process that another test is starting holds it open.
    let write = ["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\"", path.to_str().unwrap(), script];
    assert!(std::process::Command::new("sh").args(write).status().unwrap().success());
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    format!("PYROSOME_LIST_GPUS={}", path.display())
}

fn printing(memories: &[Option<u64>]) -> String {
    let gpu = |(index, memory): (usize, &Option<u64>)| {
        let (name, free) = (format!("Mock{index}"), memory.map(|bytes| bytes - GIB));
        json!({"name": name, "description": "Card", "back_end": "Mock", "memory_bytes": memory, "free_bytes": free})
    };
    let gpus = Value::from_iter(memories.iter().enumerate().map(gpu));
    format!("echo a driver chatters; echo '{}'", json!({"gpus": gpus}))
}

#[test]
fn a_node_starts_and_lists_its_gpus_whatever_the_driver_does() {
    let (home, models) = (Home::new(), tiny(""));
    let three = printing(&[Some(24 * GIB), Some(24 * GIB), Some(8 * GIB)]);
    let hosts = [
        ("a-three", three.clone(), &[][..]),
        ("b-no-driver", printing(&[]), &[]),
        ("c-no-size", printing(&[None]), &[]),
        ("d-crash", "echo the driver crashed >&2; kill -s KILL $$".to_owned(), &[]),
        ("e-chosen", three.clone(), &["--device= mock1,CPU", "--gpu-memory=2 GiB"]),
    ];
    let mut nodes: Vec<Node> = Vec::new();
    for (name, script, own) in &hosts {
        let mut flags = [&["--no-discovery", "--listen=127.0.0.1:0", "--models-dir", &models], *own].concat();
        flags.extend(nodes.first().into_iter().flat_map(|node| ["--peer", &node.listen]));
        // Nodes on one host divide a GPU, unless one is given a size.
        let node = home.serve_under(&["/usr/bin/env", &lister(&home, name, script)], Place::default(), name, &flags);
        nodes.push(node);
    }
    let is_measured =
        |status: &Value| items(&status["nodes"]).iter().filter(|node| node["flops"].is_number()).count() == 5;
    let status = eventually("all are measured", || Some(nodes[0].status()).filter(is_measured));
    let field = |node: usize, field: &str| {
        Value::from_iter(items(&status["nodes"][node]["gpus"]).iter().map(|gpu| gpu[field].clone()))
    };

    assert_eq!(field(0, "name"), json!(["Mock0", "Mock1", "Mock2"]));
    assert_eq!(field(0, "memory_bytes"), json!([24 * GIB, 24 * GIB, 8 * GIB]));
    assert_eq!(field(0, "offered_bytes"), json!([23 * GIB, 23 * GIB, 7 * GIB]));
    assert_eq!([field(1, "name"), field(3, "name"), field(2, "memory_bytes")], [json!([]), json!([]), json!([null])]);
    assert_eq!(
        (field(4, "offered_bytes"), &field(4, "unused")[0]),
        (json!([0, 2 * GIB, 0]), &json!("--device leaves it out"))
    );
    // No back end knows these cards, so each fails its test, and the CPU serves.
    let problems = [
        "a-three cannot use Mock2: it failed its test",
        "c-no-size cannot use Mock0",
        "give --gpu-memory",
        "the driver crashed",
    ];
    assert_has(
        &stdout(nodes[0].cli(&["status"])),
        &[&problems[..], &["GPUs", "24.0 GiB", "memory not known"]].concat(),
    );
    assert_eq!(of_ranks(&nodes[0].load("granite", &["--on=a-three"]), "device"), ["CPU"]);

    let doctor = String::from_utf8(nodes[0].cli(&["doctor"]).stdout).unwrap();
    assert_has(&doctor, &["8.0 GiB", "warning [gpu-unused] c-no-size", "info [gpu-unused] e-chosen"]);
    assert!(!doctor.contains("error ["), "{doctor}");

    let (variable, script) =
        lister(&home, "again", &three).split_once('=').map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
    let mut serve = home.command(&["serve", "--no-discovery", "--listen=127.0.0.1:0", "--port=0", "--device=Mock7"]);
    assert_has(
        &failure(serve.env(variable, script).output().unwrap()),
        &["--device Mock7", "cpu, Mock0, Mock1, Mock2"],
    );
}

#[test]
fn check_takes_the_names_of_serve_and_fails_a_gpu_that_does_not_open() {
    let home = Home::new();
    let assignment = lister(&home, "two", &printing(&[Some(8 * GIB), None]));
    let (variable, script) = assignment.split_once('=').unwrap();
    let check = |device| home.command(&["check", "--device", device]).env(variable, script).output().unwrap();
    assert_has(&failure(check("Mock7")), &["--device Mock7", "cpu, Mock0, Mock1"]);

    let output = check(" mock1 ");
    let [report, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(1));
    assert_has(&errors, &["error: Mock1 did not pass"]);
    assert_has(&report, &["Mock1 (Card", "): 0 of ", "not run", "cannot be opened"]);
    assert!(!report.contains("Mock0") && !report.contains("CPU ("), "{report}");
}

#[test]
#[cfg(target_os = "linux")]
fn the_launcher_builds_for_the_toolkit_that_it_finds() {
    let home = Home::new();
    let script = r#"
        cd "$1" && mkdir -p tools target/release
        add() { for file; do mkdir -p "${file%/*}" && printf '#!/bin/sh\n' >"$file" && chmod +x "$file"; done; }
        for tool in bash cksum cp cut dirname getconf grep mkdir mv realpath rm tr uname; do
            ln -s "$(command -v $tool)" tools
        done
        add tools/{c++,make,cmake,cargo,rustc} target/release/pyrosome
        echo '[ $1 != metadata ] || echo \"manifest_path\":\"/llama-cpp-sys-2/Cargo.toml\"' >>tools/cargo
        echo '[ $1 != --build ] || { mkdir -p "$2/bin" && : >"$2/bin/lib$4.so"; }' >>tools/cmake
        echo 'cd "${0%/*}" && echo *' >>target/release/pyrosome
        launch() {
            env -i PATH="$PWD/tools" HOME="$PWD" LIBCLANG_PATH=. CARGO_TARGET_DIR="$PWD/target" PYROSOME_GPU="$2" \
                CUDA_PATH="$PWD/cuda" ROCM_PATH="$PWD/rocm" VULKAN_SDK="$PWD/sdk" "$1" 2>&1
        }
        launch "$0"; launch "$0" rocm; launch "$0" glide
        add sdk/{bin/glslc,include/vulkan/vulkan.hpp,include/spirv/unified1/spirv.hpp}; launch "$0"
        add rocm/{llvm/bin/clang,lib/libhipblas.so} cuda/{bin/nvcc,include/cublas_v2.h}; launch "$0"
        add tools/nvidia-smi; launch "$0"; launch "$0" ' Vulkan, cuda'; launch "$0" none
    "#;
    let launcher = fixture("../../scripts/pyrosome");
    let output = std::process::Command::new("bash").args(["-c", script]).arg(launcher).arg(home.0.path()).output();
    let printed = stdout(output.unwrap());
    let starts = ["pyrosome", "error: ROCm is not here", "error: PYROSOME_GPU", "libggml-vulkan.so pyrosome"];
    let others = ["libggml-hip.so pyrosome", "libggml-cuda.so pyrosome", "libggml-cuda.so libggml-vulkan.so pyrosome"];
    let starts = [&starts[..], &others, &["pyrosome"]].concat();
    assert_eq!(printed.lines().count(), starts.len(), "{printed}");
    assert!(printed.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{printed}");
}

/// The public config of Qwen3-235B-A22B.
fn qwen3_235b() -> Value {
    json!({
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "attention_bias": false,
        "decoder_sparse_step": 1, "head_dim": 128, "hidden_act": "silu", "hidden_size": 4096,
        "intermediate_size": 12288, "max_position_embeddings": 40960, "mlp_only_layers": [],
        "moe_intermediate_size": 1536, "norm_topk_prob": true, "num_attention_heads": 64, "num_experts": 128,
        "num_experts_per_tok": 8, "num_hidden_layers": 94, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
        "rope_scaling": null, "rope_theta": 1_000_000.0, "sliding_window": null, "tie_word_embeddings": false,
        "torch_dtype": "bfloat16", "use_sliding_window": false, "vocab_size": 151_936,
    })
}

#[test]
fn qwen3_235b_is_placed_on_two_small_gpus_with_its_experts_in_ram() {
    let home = Home::new();
    let (folder, file) = (home.0.path().join("qwen"), home.0.path().join("cluster.json"));
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("config.json"), qwen3_235b().to_string()).unwrap();
    let gpus = json!([{"memory": "24GiB", "bandwidth": "936GB/s", "compute": "71TFLOP/s"}]);
    let node =
        |name| json!({"name": name, "memory": "128GiB", "bandwidth": "80GB/s", "compute": "2TFLOP/s", "gpus": gpus});
    let link = json!({"between": ["a", "b"], "kind": "tcp", "latency": "100us", "bandwidth": "2.5Gbit/s"});
    std::fs::write(&file, json!({"nodes": (["a", "b"].map(node)), "links": [link]}).to_string()).unwrap();
    let model = format!("{}:Q4_0", folder.display());
    let plan =
        |flags: &[&str]| stdout(home.run(&[&["plan", &model, "--cluster", file.to_str().unwrap()], flags].concat()));

    let preview: Value = serde_json::from_str(&plan(&["--json"])).unwrap();
    let (best, number) = (&preview["plans"][0], |value: &Value| value.as_u64().unwrap());
    let ranks = items(&best["nodes"]);
    assert_eq!(
        Value::from_iter(ranks.iter().map(|rank| json!([rank["name"], rank["device"]]))),
        json!([["a", "GPU0"], ["b", "GPU0"]])
    );
    for rank in ranks {
        assert!((22 * GIB..=24 * GIB).contains(&number(&rank["gpu_bytes"])), "{rank}");
        assert!((32 * GIB..=128 * GIB).contains(&number(&rank["ram_bytes"])), "{rank}");
        assert!(number(&rank["ram_expert_layers"]) > 0, "{rank}");
    }
    // 235.1 billion weights at 4.5 bits.
    let weights: u64 = ranks.iter().map(|rank| number(&rank["weight_bytes"])).sum();
    assert!((weights as f64 / (235.1e9 * 4.5 / 8.0) - 1.0).abs() < 0.05, "{weights}");
    // All 8 GB of a token's experts would take 0.1 s from one host's RAM.
    assert!((10.0..40.0).contains(&best["decode_tokens_per_s"].as_f64().unwrap()), "{best}");
    assert_has(&plan(&[]), &["on GPU0 + ", "of RAM (experts of "]);
}

#[test]
fn memory_that_a_gpu_lacks_is_not_offered() {
    let home = Home::new();
    let cards = lister(&home, "a", &printing(&[Some(24 * GIB), Some(8 * GIB)]));
    let flags = ["--no-discovery", "--listen=127.0.0.1:0", "--gpu-memory=16G"];
    let node = home.serve_under(&["/usr/bin/env", &cards], Place::default(), "a", &flags);
    assert_has(&node.log(), &["--gpu-memory is more than Mock1 has, so the node offers its 8.0 GiB"]);
    assert!(!node.log().contains("more than Mock0"));
}
