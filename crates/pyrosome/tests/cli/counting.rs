//! Nodes with the counting GPU, which they load as any other back end.

use crate::namespaces::Place;
use crate::support::*;
use pyrosome_counting::{Counts, MODULE};
use serde_json::json;

pub fn serve<'h>(home: &'h Home, variables: &[&str], flags: &[&str]) -> Node<'h> {
    let module = format!("GGML_BACKEND_PATH={MODULE}");
    let flags = [&["--no-discovery", "--listen=127.0.0.1:0", "--memory=4G", "--gpu-memory=1G"], flags].concat();
    home.serve_under(&[&["/usr/bin/env", &module], variables].concat(), Place::default(), "a", &flags)
}

/// The node must have the real models, and offer just these devices.
pub fn assert_smollm2_answers_in_both_splits(node: &Node, devices: [&str; 2]) {
    let (model, messages) =
        ("SmolLM2-135M-Instruct-Q8_0", json!([{"role": "user", "content": "What is the capital of France?"}]));
    eventually("both GPUs are measured", || {
        items(&node.status()["nodes"][0]["gpus"]).iter().all(|gpu| gpu["wait_us"].is_number()).then_some(())
    });
    for split in ["tensor", "pipeline"] {
        let instance = node.load(model, &["--split", split, "--context=512", "--pool=1024"]);
        assert_eq!(
            (&instance["split"], of_ranks(&instance, "device")),
            (&json!(split), devices.map(|name| json!(name)).into())
        );
        let answer = node.chat(model, json!({"messages": messages, "max_tokens": 7})).text();
        println!("{split} on {devices:?}: {answer}");
        assert_eq!(answer, "The capital of France is Paris.", "{split}");
        stdout(node.cli(&["unload", model]));
    }
}

#[test]
fn smollm2_answers_on_two_gpus_in_both_splits() {
    let Some(models) = real_models().filter(|models| is_trained(format!("{models}/SmolLM2-135M-Instruct").as_ref()))
    else {
        return;
    };
    let home = Home::new();
    let node = serve(&home, &["COUNTING_DEVICES=2"], &["--device=gpu", "--models-dir", &models]);
    assert_smollm2_answers_in_both_splits(&node, ["Counting0", "Counting1"]);
}

#[test]
fn both_engines_give_the_cpus_answer_on_it_and_ours_waits_once_a_token() {
    let (home, model) = (Home::new(), "llama-8x2-f32");
    let (path, expected) = (home.0.path().join("counts"), home.cluster(1)[0].chat(model, json!({})).text());
    let node = serve(&home, &[&format!("COUNTS={}", path.display())], &["--device=gpu", "--models-dir", &tiny("")]);
    let [native, libllama] = ["native", "libllama"].map(|engine| {
        assert_eq!(of_ranks(&node.load(model, &["--engine", engine]), "device"), ["Counting0"]);
        let before = Counts::read(&path).unwrap();
        assert_eq!(node.chat(model, json!({})).text(), expected, "{engine}");
        let counts = Counts::read(&path).unwrap() - before;
        stdout(node.cli(&["unload", model]));
        counts
    });
    assert_eq!((native.waits, native.allocations), (24, 0));
    assert!(libllama.waits > native.waits && libllama.bytes_down > native.bytes_down, "{libllama:?}");
}

#[test]
fn products_sum_in_f32_wherever_libllama_asks_for_that() {
    let Some(peers) = peers() else { return };
    let home = Home::new();
    let (path, folder) = (home.0.path().join("counts"), tempfile::tempdir().unwrap());
    // The file has only a part of its layer for next-token prediction, and libllama takes all or none.
    let mut python = std::process::Command::new(peers.join("env/bin/python"));
    python.args(["-c", include_str!("without_layer.py")]).arg(fixture("families/glm4-moe-f32.gguf"));
    stdout(python.arg(folder.path().join("glm.gguf")).arg("2").output().unwrap());
    let flags = ["--device=gpu", "--models-dir", folder.path().to_str().unwrap(), "--models-dir", &tiny("")];
    let node = serve(&home, &[&format!("COUNTS={}", path.display())], &flags);
    for (model, has_any) in [("glm", true), ("granite-f32", false)] {
        let [native, libllama] = ["native", "libllama"].map(|engine| {
            node.load(model, &["--engine", engine]);
            let before = Counts::read(&path).unwrap();
            let request = json!({"model": model, "prompt": [1, 2, 3], "max_tokens": 1});
            node.http("POST /v1/completions", &[], &request.to_string()).json();
            let counts = Counts::read(&path).unwrap() - before;
            stdout(node.cli(&["unload", model]));
            counts.f32_products
        });
        assert_eq!((native, libllama > 0), (libllama, has_any), "{model}");
    }
}

/// A Mac has a back end of that name already.
#[cfg(target_os = "linux")]
#[test]
fn a_step_that_fails_as_on_metal_gives_no_token() {
    let (home, model) = (Home::new(), "llama-8x2-f32");
    let trigger = home.0.path().join("fail");
    let variables = ["COUNTING_LIKE_METAL=1", &format!("COUNTING_FAILS={}", trigger.display())];
    for engine in ["native", "libllama"] {
        let node = serve(&home, &variables, &["--device=gpu", "--models-dir", &tiny("")]);
        node.load(model, &["--engine", engine]);
        let ask = || node.chat(model, json!({"cache_prompt": false})).text();
        let expected = ask();
        std::fs::write(&trigger, "").unwrap();
        assert_eq!((ask(), trigger.exists()), (expected, false), "{engine}");
        eventually("it is logged", || node.log().contains("Metal failed in a step: Insufficient Memory").then_some(()));
        stdout(node.cli(&["unload", model]));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_runner_whose_node_is_gone_ends_without_the_destructors_of_its_back_end() {
    let home = Home::new();
    let path = home.0.path().join("counts");
    let mut node = serve(&home, &[&format!("COUNTS={}", path.display())], &["--device=gpu", "--models-dir", &tiny("")]);
    node.load("granite", &[]);
    node.kill();
    eventually("its runner has ended", || home.processes().is_empty().then_some(()));
    let counts = Counts::read(&path).unwrap();
    assert!(counts.allocations > 0 && counts.buffers_at_exit == 0, "{counts:?}");
}

#[test]
fn a_gpu_that_gives_a_wrong_answer_takes_no_rank_and_status_says_why() {
    let home = Home::new();
    let node = serve(&home, &["COUNTING_WRONG=RMS_NORM"], &["--models-dir", &tiny("")]);
    let cause = "gave a wrong answer for head-128 logits";
    node.await_problem(cause);
    assert_has(&stdout(node.cli(&["status"])), &["Counting0", cause]);
    assert_eq!(of_ranks(&node.load("granite", &[]), "device"), ["CPU"]);
}

#[test]
fn check_proves_it() {
    let output = Home::new().command(&["check", "--device=gpu"]).env("GGML_BACKEND_PATH", MODULE).output().unwrap();
    assert_has(&stdout(output), &["Counting0", "gpt-oss logits", "libllama"]);
}
