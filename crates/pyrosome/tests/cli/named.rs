//! Named models, keep-alive, what Ollama's clients ask of instances and files, and the log of requests.

use crate::downloads::{granite_hub, serve};
use crate::hub::REPO;
use crate::support::*;
use serde_json::{Value, json};
use std::fs;
use std::net::TcpListener;
use std::process::Command;

const MODEL: &str = "llama-9x3";
const NAMES: &str = r#"
[models.Coder]
model = "llama-9x3"
context = 96
temperature = 1.5
top-k = 50
seed = 7
max-tokens = 5
system = "Be brief."
keep-alive = "30m"

[models.wide]
model = "llama-9x3"
context = 128
"#;

fn configure(home: &Home, name: &str, text: &str) -> String {
    let path = home.0.path().join(name);
    fs::write(&path, text).unwrap();
    format!("--config={}", path.display())
}

fn post(node: &Node, route: &str, body: Value) -> Response {
    node.http(&format!("POST {route}"), &[], &body.to_string())
}

fn instance(node: &Node) -> Value {
    node.status()["instances"][0].clone()
}

fn listed_context(node: &Node, name: &str) -> Value {
    let list = node.http("GET /v1/models", &[], "").json();
    items(&list["data"]).iter().find(|entry| entry["id"] == name).unwrap()["context_length"].clone()
}

/// An Ollama chat of one token.
fn ollama(node: &Node, model: &str, changes: Value) -> Response {
    let mut body = json!({"model": model, "messages": [{"role": "user", "content": "Hi"}], "stream": false});
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    body["options"]["num_predict"] = 1.into();
    post(node, "/api/chat", body)
}

#[test]
fn a_name_on_one_node_is_served_by_all_with_its_own_settings() {
    let home = Home::new();
    let a = home.serve("a", &["--models-dir", &tiny(""), &configure(&home, "a.toml", NAMES)]);
    let rival = configure(&home, "b.toml", "default-model = 'coder'\n[models.wide]\nmodel = 'granite'");
    let b = home.serve("b", &["--no-worker", "--peer", &a.listen, &rival]);
    b.await_members(2);
    assert_eq!([listed_context(&b, "Coder"), listed_context(&b, "wide")], [96, 128]);
    assert_has(b.await_problem("node a has another")["address"].as_str().unwrap(), &["[models.wide]"]);

    let open = json!({"temperature": null, "max_tokens": null, "logprobs": true});
    let answer = |model: &str, changes: &Value| b.chat(model, changes.clone()).json();
    let named = answer("coder:latest", &open);
    let loaded = instance(&b);
    assert_eq!((&loaded["context"], &loaded["keep_alive_s"]), (&json!(96), &json!(1800.0)));
    let messages = json!([{"role": "system", "content": "Be brief."}, request("", json!({}))["messages"][0]]);
    let spelt_out = json!({"messages": messages, "temperature": 1.5, "top_k": 50, "seed": 7, "max_tokens": 5});
    let outcome = |answer: &Value| (answer["choices"][0]["message"].clone(), answer["usage"]["total_tokens"].clone());
    assert_eq!(outcome(&named), outcome(&answer(MODEL, &spelt_out)));
    assert_eq!(outcome(&named), outcome(&answer("no-such-model", &open)));
    // The request's own fields win, and the model's own name has none of the settings.
    let own = json!({"messages": [{"role": "system", "content": "No."}, {"role": "user", "content": "Hi"}]});
    assert_eq!(outcome(&answer("coder", &own)), outcome(&answer(MODEL, &own)));
    let prompt = |model| post(&b, "/apply-template", request(model, json!({}))).body.contains("Be brief.");
    assert_eq!(["coder", MODEL].map(prompt), [true, false]);
    let shown = post(&b, "/api/show", json!({"model": "", "name": "coder"})).json();
    assert_has(
        &format!("{} {}", shown["system"], shown["parameters"]),
        &["Be brief.", "temperature 1.5", "num_ctx 96"],
    );
    assert_eq!(instance(&b)["id"], loaded["id"]);

    // Only more context is worth a load.
    answer("wide", &json!({}));
    let wide = instance(&b);
    answer("coder", &open);
    assert_eq!(
        (&wide["context"], &instance(&b)["id"], listed_context(&b, "Coder")),
        (&json!(128), &wide["id"], json!(128))
    );
    assert_has(&stdout(b.cli(&["ps"])), &["NAME", "llama-9x3 (Coder, wide)  ready", "128", "a CPU", "in 30 min"]);
    assert_eq!(stdout(b.cli(&["stop", "coder"])), "coder is unloaded\n");
    assert_eq!(stdout(b.cli(&["ps"])).lines().count(), 1);

    // A user's flags overrule the table, and stay.
    let run = b.cli(&["run", "coder", "Why is the sky blue?", "--context=80", "--no-speculation"]);
    assert!(!String::from_utf8_lossy(&run.stderr).contains("end of the context"), "{run:?}");
    let said = stdout(run);
    assert_eq!((said.is_empty(), &instance(&b)["context"]), (false, &json!(80)));
    assert_eq!(b.load("wide", &[])["context"], 128);
    assert_has(&failure(b.cli(&["load", "granite", "--alias=coder"])), &["already names a model in config.toml"]);
}

#[test]
fn keep_alive_unloads_an_idle_model_unless_it_is_pinned() {
    let home = Home::new();
    let node = home.serve("a", &["--models-dir", &tiny(""), "--keep-alive=2h"]);
    let kept_for = |changes| {
        ollama(&node, MODEL, changes).json();
        instance(&node)["keep_alive_s"].clone()
    };
    assert_eq!(kept_for(json!({})), 7200.0);
    assert_eq!(kept_for(json!({"keep_alive": "1h30m"})), 5400.0);
    assert_eq!(kept_for(json!({})), 5400.0);
    assert_eq!(kept_for(json!({"keep_alive": -1})), Value::Null);
    assert_has(&ollama(&node, MODEL, json!({"keep_alive": "soon"})).body, &["keep_alive is no time"]);

    node.load("granite", &[]);
    for model in ["granite", MODEL] {
        assert_eq!(ollama(&node, model, json!({"keep_alive": 0})).json()["eval_count"], 1);
    }
    eventually("one is left", || (items(&node.status()["instances"]).len() == 1).then_some(()));
    assert_eq!((&instance(&node)["model"], node.log().matches("loading llama-9x3").count()), (&json!("granite"), 1));
}

#[test]
fn num_ctx_sets_the_context_and_shortens_nobody_elses() {
    let home = Home::new();
    let node = home.cluster(1).remove(0);
    let limit = listed_context(&node, MODEL);
    let context_for = |tokens: u64| {
        ollama(&node, MODEL, json!({"options": {"num_ctx": tokens}})).json();
        instance(&node)["context"].clone()
    };
    assert_eq!([64, 96, 64].map(context_for), [64, 96, 96]);
    let turn = |role| json!({"role": role, "content": "Hello"});
    let history = Vec::from_iter(["user", "assistant"].into_iter().cycle().take(41).map(turn));
    let long = |truncates: Value| {
        ollama(&node, MODEL, json!({"messages": history, "options": {"num_ctx": 96}, "truncate": truncates})).status
    };
    assert_eq!([Value::Null, json!(false)].map(long), [200, 400]);

    assert_eq!(listed_context(&node, MODEL), limit);
    node.chat(MODEL, json!({})).json();
    let whole = instance(&node);
    assert_eq!([&whole["context"], &context_for(1 << 40), &context_for(64)], [&limit; 3]);
    assert_eq!(instance(&node)["id"], whole["id"]);
}

#[test]
fn a_named_model_is_listed_before_it_is_downloaded_and_its_first_request_fetches_it() {
    let (home, (hub, _)) = (Home::new(), granite_hub());
    configure(&home, "config.toml", &format!("[models.far]\nmodel = '{REPO}'\ncontext = 64"));
    let node = serve(&home, &hub, "a", &[]);
    assert_eq!((listed_context(&node, "far"), hub.sent()), (json!(64), 0));
    assert_eq!(node.http("GET /api/tags", &[], "").json()["models"][0]["name"], "far");
    assert_has(&stdout(node.cli(&["list"])), &[&format!("far  {REPO}")]);
    node.chat(REPO, json!({})).error(404);
    node.chat("far", json!({})).json();
    assert_eq!(instance(&node)["context"], 64);
    let refusal = node.http("DELETE /api/delete", &[], r#"{"model": "", "name": "far"}"#);
    assert!(refusal.status == 409 && refusal.body.contains("config.toml"), "{}", refusal.body);
    // As on a machine whose own file lacks the name.
    configure(&home, "config.toml", "");
    assert_has(&stdout(node.cli(&["pull", "Far"])), &[&format!("{REPO} is on")]);
    assert_has(&failure(node.cli(&["rm", "far"])), &["a name in config.toml", REPO]);
}

#[test]
fn ollamas_client_pulls_keeps_and_deletes_a_model() {
    let Some(peers) = peers() else { return };
    let (home, (hub, bytes)) = (Home::new(), granite_hub());
    let node = serve(&home, &hub, "a", &["--models-dir", &tiny("")]);
    // Until the client has seen progress.
    hub.stall_at(Some(bytes));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/http/clients/ollama_models.py");
    let mut python = Command::new(peers.join("env/bin/python"));
    python.env_clear().args(["-B", script, &node.api, REPO, &bytes.to_string()]);
    let mut child = python.stdout(std::process::Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    hub.stall_at(None);
    assert!(child.wait().unwrap().success());
}

#[test]
fn commands_find_the_node_and_the_models_by_the_file() {
    let home = Home::new();
    // Nothing answers there, and nothing else can take the port.
    let unused = TcpListener::bind("127.0.0.2:0").unwrap();
    let settings = |port: &str| format!("port = {port}\napi-key = 'secret'\nmodels-dir = {:?}\n{NAMES}", tiny(""));
    configure(&home, "config.toml", &settings(&unused.local_addr().unwrap().port().to_string()));
    assert_has(&stdout(home.run(&["models"])), &[MODEL]);
    let alone = stdout(home.run(&["run", "coder", "Hi", "--threads=1", "--no-speculation"]));
    let plan: Value =
        serde_json::from_str(&stdout(home.run(&["plan", "coder", "--cluster=M3 Ultra", "--json"]))).unwrap();
    assert_eq!(plan["plans"][0]["context"], 96);

    let node = home.serve("a", &[]);
    configure(&home, "config.toml", &settings(node.api.rsplit_once(':').unwrap().1));
    assert_eq!(stdout(home.run(&["run", "coder", "Hi", "--no-speculation"])), alone);
    assert_has(&stdout(home.run(&["ps"])), &["llama-9x3 (Coder, wide)"]);
    configure(&home, "config.toml", "\nport = 'high'");
    assert_has(&failure(home.run(&["ps"])), &["config.toml", "line 2"]);
}

#[test]
fn the_log_has_one_line_a_request_and_none_of_its_text() {
    let home = Home::new();
    let node = home.cluster(1).remove(0);
    let secret = json!([{"role": "user", "content": "swordfish"}]);
    let usage = node.chat(MODEL, json!({"messages": secret})).json()["usage"].clone();
    node.chat(MODEL, json!({"messages": secret, "stream": true, "n": 2, "max_tokens": 3}));
    node.chat("swordfish", json!({})).error(404);
    node.chat(MODEL, json!({"logit_bias": {"swordfish": 1}})).error(400);
    node.http("GET /swordfish?swordfish", &[], "").error(404);
    node.status();
    let requests = |log: &str| {
        Vec::from_iter(log.lines().filter(|line| line.contains(" POST ") || line.contains(" GET ")).map(str::to_owned))
    };
    let log = eventually("all are logged", || Some(node.log()).filter(|log| requests(log).len() >= 5));
    let lines = requests(&log);
    assert!(lines.len() == 5 && !log.contains("swordfish"), "{log}");
    let counts = format!("model={MODEL} prompt={} cached=0 answer=24 first_token=", usage["prompt_tokens"]);
    for parts in [
        ["POST /v1/chat/completions 200 ", &counts],
        ["POST /v1/chat/completions 200 ", " answer=6 "],
        ["POST /v1/chat/completions 404 ", "error=model_not_found"],
        ["POST /v1/chat/completions 400 ", "error=invalid_request"],
        ["GET - 404 ", "error=unknown_route"],
    ] {
        assert!(lines.iter().any(|line| parts.iter().all(|part| line.contains(part))), "{parts:?} are not in {log}");
    }
    assert!(!log.contains("client_left") && requests(&stdout(node.cli(&["logs"]))) == lines, "{log}");
}
