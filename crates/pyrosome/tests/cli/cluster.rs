use crate::support::*;
use serde_json::{Value, json};

#[test]
fn every_node_gives_the_single_node_answer_in_every_split() {
    let home = Home::new();
    let nodes = home.cluster(3);
    for model in ["llama-9x3", "granite-f32"] {
        nodes[0].load(model, &["--nodes=1", "--kv-type=f32"]);
        let alone = nodes[0].chat(model, json!({})).text();
        assert!(alone.len() >= 12, "{alone}");
        for (split, transport) in [("tensor", "tcp"), ("tensor", "shm"), ("pipeline", "tcp"), ("pipeline", "shm")] {
            stdout(nodes[2].cli(&["unload", model]));
            let instance = nodes[1].load(model, &["--split", split, "--transport", transport, "--kv-type=F32"]);
            assert_eq!((&instance["state"], &instance["split"]), (&json!("ready"), &json!(split)));
            let ranks = instance["ranks"].as_array().unwrap();
            assert_eq!(ranks.len(), 3);
            assert!(ranks.iter().all(|rank| rank["transports"] == json!([transport]) && rank["pid"].is_u64()));
            for node in &nodes {
                assert_eq!(node.chat(model, json!({})).text(), alone, "{model}, {split} over {transport}");
            }
        }
        stdout(nodes[0].cli(&["unload", model]));
        assert!(home.processes().len() <= nodes.len(), "unloading left a process");
    }
}

#[test]
fn a_q4_k_file_gives_the_same_greedy_tokens_on_one_and_two_nodes() {
    let home = Home::new();
    let nodes = home.cluster(2);
    let answer = |flags: &[&str]| {
        nodes[0].load("llama-q4k", flags);
        let text = nodes[1].chat("llama-q4k", json!({})).text();
        stdout(nodes[0].cli(&["unload", "llama-q4k"]));
        text
    };
    let alone = answer(&["--nodes=1"]);
    assert_eq!((answer(&["--split=tensor"]), answer(&["--split=pipeline"])), (alone.clone(), alone));
}

#[test]
#[cfg(target_os = "linux")]
fn ranks_on_one_host_get_cores_of_their_own() {
    let home = Home::new();
    let nodes = home.cluster(2);
    let cpus = |pid: &Value| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap().to_owned()
    };
    let pids = of_ranks(&nodes[0].load("granite", &["--split=tensor"]), "pid");
    assert_eq!(cpus(&pids[0]) != cpus(&pids[1]), pyrosome_probe::cores().count >= 2);
}

#[test]
fn status_shows_nodes_links_and_instances() {
    let home = Home::new();
    let nodes = home.cluster(2);
    nodes[0].load("granite", &["--on=b,a", "--split=tensor", "--alias=small", "--context=1k"]);
    let status: Value = serde_json::from_str(&stdout(nodes[0].cli(&["status", "--json"]))).unwrap();
    assert_eq!([&status["nodes"][0]["name"], &status["nodes"][1]["name"]], ["a", "b"]);
    let links: Vec<_> = items(&status["links"]).iter().map(|link| json!([link["from"], link["kind"]])).collect();
    assert_eq!(json!(links), json!([["a", "shm"], ["a", "tcp"], ["b", "shm"], ["b", "tcp"]]));
    let is_measured = |one: &Value, fields: &[&str]| fields.iter().all(|field| one[field].as_f64() > Some(0.0));
    assert!(items(&status["links"]).iter().all(|link| is_measured(link, &["latency_us", "bytes_per_s"])));
    assert!(items(&status["nodes"]).iter().all(|node| is_measured(node, &["bytes_per_s", "flops", "segment_us"])));
    let instance = &status["instances"][0];
    assert_eq!([&instance["ranks"][0]["node"], &instance["ranks"][1]["node"]], ["b", "a"]);
    assert_eq!(
        [&instance["degraded"], &instance["error"], &instance["context"]],
        [&json!(false), &Value::Null, &json!(1024)]
    );
    assert_eq!(nodes[1].status()["instances"], status["instances"]);
    assert!(
        stdout(nodes[1].cli(&["status"])).contains("granite, also small: ready, pinned, tensor over 2, context 1024")
    );

    assert_eq!(nodes[0].chat("Small", json!({})).json()["model"], "Small");
    assert_has(&stdout(nodes[0].cli(&["status"])), &["tokens/s predicted, ", " measured"]);
    assert!(
        failure(nodes[0].cli(&["load", "granite", "--split=pipeline"])).contains("already loaded with other options")
    );
    assert!(failure(nodes[0].cli(&["load", "llama-9x3", "--alias=small"])).contains("already names granite"));
    assert!(
        failure(nodes[0].cli(&["load", "llama-9x3", "--nodes=3"])).contains("needs 3 of the nodes, and 2 can take it")
    );
    assert!(failure(nodes[0].cli(&["unload", "llama-9x3"])).contains("llama-9x3 is not loaded"));
    stdout(nodes[1].cli(&["unload", "small"]));
    let status = nodes[0].status();
    assert!(status["instances"] == json!([]) && status["nodes"][1]["free_bytes"] == 8u64 << 30);
}

#[test]
fn a_node_without_files_serves_every_listed_model_and_first_requests_share_one_load() {
    let home = Home::new();
    let workers = home.cluster(2);
    let front = home.serve("front", &["--no-worker", "--peer", &workers[0].listen]);
    front.await_members(3);
    let listed = front.http("GET /v1/models", &[], "").json();
    let models: Vec<_> = listed["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap()).collect();
    assert_eq!(models, ["granite", "granite-f32", "llama-8x2", "llama-8x2-f32", "llama-9x3", "llama-q4k"]);
    for model in &models {
        let pending: Vec<_> = (0..4).map(|_| front.begin_chat(model, json!({}))).collect();
        pending
            .into_iter()
            .for_each(|stream| assert_eq!(Response::read(stream).json()["usage"]["completion_tokens"], 24));
    }
    assert_eq!(front.status()["instances"].as_array().unwrap().len(), models.len());
    assert!(front.chat("org/absent", json!({})).error(404).contains("no node has the model org/absent"));
}

#[test]
fn first_requests_on_different_nodes_share_one_instance() {
    let home = Home::new();
    let nodes = home.cluster(3);
    for _ in 0..5 {
        let pending: Vec<_> = nodes.iter().cycle().take(9).map(|node| node.begin_chat("granite", json!({}))).collect();
        pending.into_iter().for_each(|stream| assert_eq!(Response::read(stream).status, 200));
        assert_eq!(nodes[0].status()["instances"].as_array().unwrap().len(), 1);
        stdout(nodes[0].cli(&["unload", "granite"]));
    }
}

#[test]
fn the_key_is_made_once_kept_private_and_read_in_any_spelling() {
    use std::os::unix::fs::PermissionsExt;
    let (home, other) = (Home::new(), Home::new());
    let key = stdout(home.run(&["key"]));
    assert_eq!((key.trim().len(), &key), (64, &stdout(home.run(&["key"]))));
    assert_eq!(home.0.path().join("cluster.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    stdout(other.run(&["key", "--set", &format!(" {}\r\n", key.to_uppercase())]));
    assert!(failure(other.run(&["key", "--set", "abc"])).contains("64"));
    assert_eq!(stdout(other.run(&["key"])), key);

    std::fs::write(home.0.path().join("cluster.key"), "oops").unwrap();
    assert!(failure(home.run(&["key"])).contains("cluster.key"));
    assert_eq!(std::fs::read(home.0.path().join("cluster.key")).unwrap(), b"oops");
    assert_eq!(stdout(home.command(&["key"]).env("PYROSOME_CLUSTER_KEY", &key).output().unwrap()), key);
}
