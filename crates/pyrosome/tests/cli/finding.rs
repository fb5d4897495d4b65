//! Short names and hub addresses, and `list`, `search` and `show`.

use crate::downloads::serve;
use crate::hub::{Hub, REPO, files_in};
use crate::support::*;
use serde_json::{Value, json};
use std::process::Output;

const QWEN: &str = "unsloth/Qwen3-8B-GGUF";
const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// A tiny model in the place of `qwen3:8b`, whose Q8_0 is too large for a node with 8 GB.
fn hub() -> Hub {
    let file = std::fs::read(tiny("granite-f32.gguf")).unwrap();
    let hub = Hub::with(["Q8_0", "Q6_K", "Q4_K_M"].map(|tag| (format!("Qwen3-8B-{tag}.gguf"), file.clone())).into());
    hub.claim_size("Qwen3-8B-Q8_0.gguf", 9 << 30);
    hub.answer_for(QWEN);
    hub
}

fn stderr(output: Output) -> String {
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

fn post(node: &Node, route: &str, body: Value) -> Response {
    node.http(&format!("POST {route}"), &[], &body.to_string())
}

fn json_of(output: Output) -> Value {
    serde_json::from_str(&stdout(output)).unwrap()
}

#[test]
fn a_short_name_gets_the_best_that_fits_and_keeps_its_files_on_any_node_and_offline() {
    let (home, other, hub, meant) = (Home::new(), Home::new(), hub(), format!("{QWEN}:Q6_K"));
    let mut a = serve(&home, &hub, "a", &[]);
    assert_has(&a.chat("qwen3:8b", json!({})).error(404), &["qwen3:8b", "pyrosome pull"]);
    assert!(hub.requests().is_empty());
    let said = stderr(a.cli(&["run", "Qwen3:8B", "Hi", "--max-tokens=1"]));
    assert_has(&said, &[&format!("qwen3:8b is {meant} ("), "the best quantization that fits"]);
    assert_has(&stdout(a.cli(&["ls"])), &[&format!("qwen3:8b ({meant})"), "yes"]);
    assert_has(&stdout(a.cli(&["ps"])), &[&format!("{meant} (qwen3:8b)")]);
    stdout(a.cli(&["unload", "qwen3:8b"]));
    // The variant that a first choice would prefer among those on the disk.
    hub.commit(vec![("Qwen3-8B-Q8_0.gguf".into(), std::fs::read(tiny("llama-q4k.gguf")).unwrap())]);
    stdout(a.cli(&["pull", &format!("{QWEN}:Q8_0")]));
    a.terminate();

    let (a, asked) = (serve(&home, &hub, "a", &["--offline"]), hub.requests().len());
    stdout(other.run(&["key", "--set", stdout(home.run(&["key"])).trim()]));
    let b = serve(&other, &hub, "b", &["--peer", &a.listen, "--offline", "--no-worker"]);
    b.await_members(2);
    assert_eq!(post(&b, "/api/show", json!({"model": "qwen3:8b"})).json()["details"]["family"], "granitemoe");
    assert!(items(&b.http("GET /api/tags", &[], "").json()["models"]).iter().any(|one| one["name"] == "qwen3:8b"));
    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (route, mut body) in [
        ("/v1/chat/completions", json!({"messages": messages, "max_tokens": 1})),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 1})),
        ("/v1/responses", json!({"input": "Hi", "max_output_tokens": 16})),
        ("/api/chat", json!({"messages": messages, "stream": false, "options": {"num_predict": 1}})),
        ("/v1/embeddings", json!({"input": "Hi"})),
        ("/tokenize", json!({"content": "Hi"})),
    ] {
        for name in ["qwen3:8b", &format!("hf.co/{meant}")] {
            body["model"] = name.into();
            assert_eq!(post(&b, route, body.clone()).status, 200, "{route} for {name}");
        }
    }
    assert_eq!(Vec::from_iter(items(&b.status()["instances"]).iter().map(|one| &one["model"])), [&json!(meant)]);
    stdout(b.cli(&["unload", "qwen3:8b"]));
    assert_has(&failure(b.cli(&["rm", "qwn3:8b"])), &["did you mean qwen3:8b?"]);
    assert_has(&stdout(b.cli(&["rm", "qwen3:8b"])), &[&meant]);
    let left = json_of(b.cli(&["list", "--json"]));
    assert_eq!(Vec::from_iter(items(&left["models"]).iter().map(|one| &one["name"])), [&json!(format!("{QWEN}:Q8_0"))]);
    assert_eq!(hub.requests().len(), asked);
}

#[test]
fn a_model_is_searched_shown_and_planned_before_its_download() {
    let (home, hub) = (Home::new(), hub());
    let listing = |id: &str, task: &str| json!({"id": id, "tags": ["gguf", task]});
    hub.let_searches_find(json!([listing(REPO, "conversational"), listing("acme/paint", "text-to-image")]));
    let huge = Hub::start(&["m-Q4_K_M.gguf"]);
    huge.claim_size("m-Q4_K_M.gguf", 352 << 30);
    hub.offer_conversion("unsloth/Qwen3-235B-A22B-GGUF", &huge);
    let node = serve(&home, &hub, "a", &[]);

    let found = json_of(node.cli(&["search", "qwen3", "--json"]));
    let result = |name: &str| items(&found["results"]).iter().find(|one| one["name"] == name).unwrap();
    assert_eq!(result("qwen3:8b")["model"], format!("{QWEN}:Q6_K"));
    assert!(result("qwen3:8b")["fit"]["tokens_per_s"].as_f64().unwrap() > 0.0);
    assert_eq!(result("qwen3:235b")["fit"]["verdict"], "does_not_fit");
    assert_has(result("qwen3:4b")["fit"]["reason"].as_str().unwrap(), &["no repository"]);
    assert_eq!(result("acme/tiny:Q6_K")["fit"]["verdict"], "runs");
    assert!(!found.to_string().contains("paint"));
    assert_has(&stdout(node.cli(&["show", "qwen3"])), &["granite", "the hub", "tokens/s", &format!("{QWEN}:Q8_0")]);

    let plan = |model: &str| post(&node, "/v1/cluster/plan", json!({"model": model}));
    let preview = plan(&format!("https://huggingface.co/{QWEN}/blob/main/Qwen3-8B-Q4_K_M.gguf")).json();
    assert_eq!(preview["model"], format!("{QWEN}:Q4_K_M"));
    assert!(preview["plans"][0].is_object() && preview["download_bytes"].as_u64() > Some(0));
    assert_has(&plan("unsloth/Qwen3-8B-GUFF").error(422), &["no repository", &format!("did you mean {QWEN}")]);
    assert_has(&plan(QWEN).error(422), &["several variants", "too large"]);
    assert_has(&failure(node.cli(&["run", "qwen3:235b", "Hi"])), &["not even", "352", "pyrosome search"]);
    assert_has(&failure(node.cli(&["run", "qwne3:8b", "Hi"])), &["did you mean qwen3:8b"]);
    assert_has(&node.chat("lama3.2", json!({})).error(404), &["did you mean llama3.2"]);
    assert!(!home.0.path().join("models").exists());
}

#[test]
fn short_names_work_in_named_models_in_ollamas_pull_and_without_a_node() {
    let (home, hub) = (Home::new(), hub());
    hub.offer_conversion(SMOL, &Hub::with(files_in(tiny("granite"), "")));
    let settings = "memory = \"8G\"\n[models.coder]\nmodel = \"qwen3:8b-q4_K_M\"\n";
    std::fs::write(home.0.path().join("config.toml"), settings).unwrap();
    let node = serve(&home, &hub, "a", &[]);
    assert_eq!(node.chat("coder", json!({})).status, 200);
    assert_eq!(node.status()["instances"][0]["model"], format!("{QWEN}:Q4_K_M"));
    let pulled = post(&node, "/api/pull", json!({"model": format!("hf.co/{REPO}"), "stream": false}));
    assert_eq!(pulled.json()["status"], "success");
    assert_eq!(node.chat(&format!("hf.co/{REPO}"), json!({})).status, 200);
    let pulled = post(&node, "/api/pull", json!({"model": "", "name": "smollm2:135m"})).body;
    assert_eq!(pulled.lines().last(), Some(r#"{"status":"success"}"#));
    let listed = json_of(node.cli(&["list", "--json"]));
    let small = items(&listed["models"]).iter().find(|one| one["name"] == SMOL).unwrap();
    assert_eq!((&small["short_names"], &small["copies"][0]["extent"]), (&json!(["smollm2:135m"]), &json!("whole")));
    assert_eq!(node.http("DELETE /api/delete", &[], r#"{"model": "smollm2:135m"}"#).status, 200);
    assert_eq!(node.chat("smollm2:135m", json!({})).status, 404);
    drop(node);

    let (home, empty) = (Home::new(), tiny("granite"));
    std::fs::write(home.0.path().join("config.toml"), settings).unwrap();
    // With a model folder, a command asks no node.
    let run = |words: &[&str]| {
        home.command(&[words, &["--models-dir", &empty]].concat()).env("HF_ENDPOINT", &hub.endpoint).output().unwrap()
    };
    let plan = ["plan", "qwen3", "--cluster", "M3 Ultra"];
    assert_has(&failure(run(&[&plan[..], &["--offline"]].concat())), &[QWEN, "offline"]);
    assert_has(&stdout(run(&plan)), &[&format!("qwen3 is {QWEN}:Q8_0 on this cluster")]);
    assert_has(&stdout(run(&["pull", "qwen3"])), &[&format!("{QWEN}:Q6_K is in")]);
    assert_has(&stdout(run(&["show", "qwen3", "--offline"])), &["Q6_K", "parameters", "completion"]);
    let copies = |command| json_of(run(&[command, "--json"]))["models"][1]["copies"].clone();
    assert!(copies("list").is_array() && copies("list") == copies("models"));
    assert_has(&failure(run(&["rm", "qwn3"])), &["did you mean qwen3?"]);
    assert_has(&stdout(run(&["rm", "qwen3"])), &[&format!("of {QWEN}:Q6_K from")]);
    assert_has(&stdout(run(&["search"])), &["gpt-oss", "20b 120b"]);
}
