//! exo's routes, used as its own scripts use them.

use crate::support::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read};

const MODEL: &str = "granite";

fn get(node: &Node, path: &str) -> Response {
    node.http(&format!("GET {path}"), &[], "")
}

fn post(node: &Node, path: &str, body: Value) -> Response {
    node.http(&format!("POST {path}"), &[], &body.to_string())
}

fn delete(node: &Node, path: &str) -> Response {
    node.http(&format!("DELETE {path}"), &[], "")
}

/// The only key of a variant, and its content.
fn variant(value: &Value) -> (&str, &Value) {
    let [(tag, inner)] = value.as_object().unwrap().iter().collect::<Vec<_>>()[..] else { panic!("{value}") };
    (tag, inner)
}

fn keys(object: &Value) -> Vec<String> {
    object.as_object().unwrap().keys().cloned().collect()
}

/// The runners' states, once none of them is on its way any more.
fn settled_runners(node: &Node, id: &str) -> Vec<Value> {
    eventually("the runners have settled", || {
        let instance = get(node, &format!("/state/instances/{id}")).json();
        let runners = keys(&variant(&instance).1["shardAssignments"]["runnerToShard"]);
        let states: Vec<_> = runners.iter().map(|id| get(node, &format!("/state/runners/{id}")).json()).collect();
        states.iter().all(|state| matches!(variant(state).0, "RunnerReady" | "RunnerFailed")).then_some(states)
    })
}

/// The state of a model's download on a node.
fn download(node: &Node, on: &str, model: &str) -> Option<(String, Value)> {
    let all = get(node, &format!("/state/downloads/{on}")).json();
    let is_it = |(_, inner): &(&str, &Value)| variant(&inner["shardMetadata"]).1["modelCard"]["modelId"] == model;
    items(&all).iter().map(variant).find(is_it).map(|(tag, inner)| (tag.to_owned(), inner.clone()))
}

fn bench(node: &Node, changes: Value) -> Response {
    let mut body = request(MODEL, changes);
    body.as_object_mut().unwrap().remove("ignore_eos");
    post(node, "/bench/chat/completions", body)
}

#[test]
fn the_sequence_of_exo_bench_runs_each_placement() {
    let (home, other) = (Home::new(), Home::new());
    let a = home.serve("a", &["--models-dir", &tiny(""), "--memory=8G"]);
    stdout(other.run(&["key", "--set", stdout(home.run(&["key"])).trim()]));
    let b = other.serve("b", &["--peer", &a.listen, "--memory=8G"]);
    eventually("the cluster is ready", || {
        let state = get(&b, "/state").json();
        (keys(&state["nodeIdentities"]).len() == 2 && keys(&state["nodeMemory"]).len() == 2).then_some(())
    });
    let ids = [&a, &b].map(|node| get(node, "/node_id").json().as_str().unwrap().to_owned());

    let models = get(&b, "/models").json();
    let entry = items(&models["data"]).iter().find(|entry| entry["name"] == MODEL).unwrap();
    assert!(entry["hugging_face_id"] == MODEL && entry["storage_size_megabytes"].as_u64() > Some(0), "{entry}");

    let previews = get(&b, &format!("/instance/previews?model_id={MODEL}")).json();
    let (possible, refused): (Vec<_>, Vec<_>) =
        items(&previews["previews"]).iter().partition(|one| one["error"].is_null());
    assert_eq!((possible.len(), refused.len()), (6, 2), "{previews}");
    for preview in refused {
        assert!(preview["instance_meta"] == "MlxJaccl" && preview["instance"].is_null());
        assert_has(preview["error"].as_str().unwrap(), &["no RDMA link between a and b"]);
    }
    let spread: Vec<_> = possible.into_iter().filter(|one| keys(&one["memory_delta_by_node"]).len() == 2).collect();

    assert_eq!(
        (download(&a, &ids[0], MODEL).unwrap().1["readOnly"].clone(), download(&a, &ids[1], MODEL)),
        (true.into(), None)
    );
    let assignments = &variant(&spread[0]["instance"]).1["shardAssignments"];
    for id in [&ids[0], &ids[1], &ids[1]] {
        assert!(get(&a, &format!("/state/nodeDisk/{id}/available/inBytes")).json().as_u64() > Some(0));
        let shard = &assignments["runnerToShard"][assignments["nodeToRunner"][id].as_str().unwrap()];
        assert!(
            post(&a, "/download/start", json!({"targetNodeId": id, "shardMetadata": shard})).json()["commandId"]
                .is_string()
        );
    }
    for id in &ids {
        eventually("the model is whole", || download(&a, id, MODEL).filter(|(tag, _)| tag == "DownloadCompleted"));
    }

    let expected = a.chat(MODEL, json!({"max_tokens": 6})).text();
    for (preview, split) in spread.into_iter().zip(["pipeline", "tensor"]) {
        for stale in keys(&get(&b, "/state").json()["instances"]) {
            assert_eq!(delete(&b, &format!("/instance/{stale}")).json()["instance_id"], stale);
        }
        let (tag, instance) = variant(&preview["instance"]);
        let id = instance["instanceId"].as_str().unwrap();
        assert_eq!(
            post(&b, "/instance", json!({"instance": preview["instance"]})).json()["model_card"]["modelId"],
            MODEL
        );
        let runners = settled_runners(&a, id);
        assert!(runners.len() == 2 && runners.iter().all(|runner| variant(runner).0 == "RunnerReady"), "{runners:?}");
        let (listed, ours) = (get(&a, &format!("/instance/{id}")).json(), a.status()["instances"][0].clone());
        assert_eq!(listed[tag]["shardAssignments"]["nodeToRunner"], instance["shardAssignments"]["nodeToRunner"]);
        assert_eq!(
            (&ours["id"], &ours["split"], &ours["ranks"][0]["transports"]),
            (&json!(id), &json!(split), &json!(["tcp"]))
        );

        assert_eq!(bench(&b, json!({"max_tokens": 6})).text(), expected);
        let long = json!([{"role": "user", "content": "a ".repeat(60)}]);
        for (use_prefix_cache, hit) in [(false, "none"), (true, "none"), (false, "none"), (true, "exact")] {
            let reply = bench(&b, json!({"messages": long, "use_prefix_cache": use_prefix_cache})).json();
            let stats = &reply["generation_stats"];
            assert!(stats["prefix_cache_hit"] == hit && stats["generation_tokens"] == 24, "{stats}");
            assert_eq!(stats["prompt_tokens"], reply["usage"]["prompt_tokens"]);
            assert!(["prompt_tps", "generation_tps"].iter().all(|rate| stats[rate].as_f64() > Some(0.0)), "{stats}");
            assert!(stats["peak_memory_usage"]["inBytes"].as_u64() > Some(0) && reply["power_usage"].is_null());
        }
        let streamed = bench(&b, json!({"stream": true})).body;
        let (stats, rest) = streamed.split_once("\n: generation_stats ").unwrap().1.split_once('\n').unwrap();
        assert!(serde_json::from_str::<Value>(stats).unwrap()["peak_memory_usage"]["in_bytes"].is_u64());
        assert!(rest.trim_end().ends_with("data: [DONE]"));

        assert_eq!(get(&b, &format!("/state/nodeSystem/{}", ids[0])).json(), json!({}));
        assert_eq!(get(&b, &format!("/state/nodeIdentities/{}/friendlyName", ids[1])).json(), "b");
        let edge = get(&b, &format!("/state/topology/connections/{}/{}/0/sinkMultiaddr", ids[1], ids[0])).json();
        assert_eq!(edge["address"], format!("/ip4/{}", a.listen.replace(':', "/tcp/")));
        assert_has(&delete(&a, &format!("/download/{}/{MODEL}", ids[1])).error(409), &["unload"]);

        delete(&b, &format!("/instance/{id}")).json();
        assert!([&a, &b].iter().all(|node| get(node, &format!("/instance/{id}")).status == 404));
    }
    delete(&a, &format!("/download/{}/{MODEL}", ids[1])).json();
    assert_eq!(download(&a, &ids[1], MODEL), None);
}

#[test]
fn an_instance_is_placed_awaited_cancelled_and_keeps_its_id_over_a_restart() {
    let home = Home::new();
    let flags = ["--models-dir", &tiny(""), "--memory=8G"];
    let mut node = home.serve("a", &flags);
    let timeout = get(&node, &format!("/instance/await?model_id={MODEL}&timeout_seconds=0.01"));
    assert!(timeout.head.contains("text/event-stream") && timeout.body.starts_with(": keep-alive\n"));
    assert_eq!(timeout.events()[0]["type"], "timeout");

    let waiting = node.begin("GET /instance/await?model_id=GRANITE", &[], b"");
    post(&node, "/place_instance", json!({"model_id": MODEL, "sharding": "pipeline"})).json();
    let ready = Response::read(waiting).events().remove(0);
    let instance = &ready["instance"]["MlxRingInstance"];
    let id = instance["instance_id"].as_str().unwrap().to_owned();
    let shard = variant(&instance["shard_assignments"]["runner_to_shard"]).1;
    assert!(shard["PipelineShardMetadata"]["model_card"]["storage_size"]["in_bytes"].is_u64(), "{ready}");
    // exo takes that spelling back too, and the same id again changes nothing.
    post(&node, "/instance", json!({"instance": ready["instance"]})).json();
    assert_has(&post(&node, "/place_instance", json!({"model_id": MODEL})).error(409), &["already loaded"]);

    node.terminate();
    let node = home.serve("a", &flags);
    assert_eq!(variant(&settled_runners(&node, &id)[0]).0, "RunnerReady");
    // A stopped runner gives no token, so the answer cannot end before it is cancelled.
    let pid = node.status()["instances"][0]["ranks"][0]["pid"].clone();
    let mut stream = BufReader::new(node.begin_chat(MODEL, json!({"stream": true, "max_tokens": null})));
    let first =
        stream.by_ref().lines().find_map(|line| Some(line.unwrap().strip_prefix("data: ")?.to_owned())).unwrap();
    signal("STOP", &pid);
    let path = format!("/v1/cancel/{}", serde_json::from_str::<Value>(&first).unwrap()["id"].as_str().unwrap());
    let cancelled = node.http(&format!("POST {path}"), &[], "");
    signal("CONT", &pid);
    assert_eq!(cancelled.json()["message"], "Command cancelled.");
    let mut rest = String::new();
    stream.read_to_string(&mut rest).unwrap();
    assert!(rest.contains("\"code\":\"cancelled\"") && !rest.contains("[DONE]"), "{rest}");
    node.await_instance("it has stopped", |instance| instance["running_requests"] == 0);
    assert_eq!(node.http(&format!("POST {path}"), &[], "").status, 404);
}

#[test]
fn mistakes_get_exos_errors_and_a_key_guards_every_route() {
    let home = Home::new();
    let node = home.serve("a", &["--models-dir", &tiny(""), "--memory=8G", "--offline"]);
    let placement = get(&node, &format!("/instance/placement?model_id={MODEL}&sharding=Tensor")).json();
    let changed = |from: &str, to: &str| {
        node.http("POST /instance", &[], &json!({"instance": placement}).to_string().replace(from, to))
    };
    let (id, own) = (placement["MlxRingInstance"]["instanceId"].as_str().unwrap(), get(&node, "/node_id").json());
    for (response, status, part) in [
        (get(&node, "/instance/previews"), 400, "model_id is missing"),
        (get(&node, "/instance/previews?model_id=absent"), 400, "absent"),
        (get(&node, "/instance/previews?model_id=/etc"), 400, "command line only"),
        (get(&node, "/instance/previews?model_id=granite&node_ids=x"), 400, "\"x\", which is not a node"),
        (get(&node, "/instance/placement?model_id=granite&min_nodes=2"), 400, "needs 2 of the nodes"),
        (get(&node, "/instance/placement?model_id=granite&sharding=Cfg"), 400, "must be Pipeline or Tensor"),
        (get(&node, "/instance/await?model_id=granite&timeout_seconds=301"), 400, "from 0 to 300"),
        (get(&node, "/instance/none"), 404, "no instance \"none\""),
        (get(&node, "/state/topology/nodes/1"), 404, "no \"topology/nodes/1\""),
        (changed("MlxRing", "Other"), 400, "MlxRingInstance or MlxJacclInstance"),
        (changed(id, "a/b"), 400, "instanceId must be"),
        (changed(own.as_str().unwrap(), "gone"), 400, "no node that is up is named \"gone\""),
        (post(&node, "/download/start", json!({})), 400, "shardMetadata is missing"),
        (post(&node, "/models/add", json!({"model_id": "acme/tiny"})), 400, "acme/tiny"),
        (delete(&node, "/models/custom/acme/tiny"), 404, "was not added"),
    ] {
        assert_has(&response.error(status), &[part]);
        assert_eq!(serde_json::from_str::<Value>(&response.body).unwrap()["error"]["code"], status);
    }
    assert_eq!(get(&node, "/state/instances").json(), json!({}));
    for path in ["/v1/images/generations", "/bench/images/edits"] {
        assert_has(&post(&node, path, json!({})).error(501), &["only text models"]);
    }

    let node = home.serve("guarded", &["--models-dir", &tiny(""), "--memory=8G", "--api-key=secret"]);
    let key = ["Authorization: Bearer secret"];
    node.http("POST /place_instance", &key, &json!({"model_id": MODEL}).to_string()).json();
    let instances = || keys(&node.http("GET /state/instances", &key, "").json());
    let before = instances();
    assert_has(&get(&node, "/state").error(401), &["API key"]);
    assert_has(&delete(&node, &format!("/instance/{}", before[0])).error(401), &["API key"]);
    assert_eq!(instances(), before);
}
