//! The routes around an answer: lists, descriptions and metrics.

use super::*;
use std::fs;
use std::os::unix::fs::symlink;

#[test]
fn every_listed_model_answers_and_nothing_else_is_listed() {
    let home = Home::new();
    let folder = home.0.path().join("mixed");
    fs::create_dir_all(folder.join("empty")).unwrap();
    fs::write(folder.join("cut.gguf"), &fs::read(tiny("granite-f32.gguf")).unwrap()[..20_000]).unwrap();
    for name in [MODEL, "granite-f32.gguf"] {
        symlink(tiny(name), folder.join(name)).unwrap();
    }
    let holder = home.serve("a", &["--models-dir", folder.to_str().unwrap()]);
    let node = home.serve("b", &["--peer", &holder.listen, "--no-worker"]);
    node.await_members(2);

    let body = ask(MODEL, "Hi", 1, json!({}));
    assert_eq!(prompt(&node, body.clone()), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    let counted = tokens(&node, json!({"model": MODEL, "content": prompt(&node, body.clone())})).len();
    assert_eq!(post(&node, "/v1/messages/count_tokens", body.clone()).json()["input_tokens"], counted);
    assert_eq!(node.status()["instances"], json!([]));
    assert_eq!(post(&node, CHAT, body).json()["usage"]["prompt_tokens"], counted);

    let listed = get(&node, "/v1/models").json();
    assert_eq!(items(&listed["data"]).iter().map(|model| &model["id"]).collect::<Vec<_>>(), ["granite-f32", MODEL]);
    for model in items(&listed["data"]) {
        assert_eq!(model["context_length"], 4096);
        assert_eq!(node.chat(model["id"].as_str().unwrap(), json!({})).status, 200);
    }
    assert_has(&post(&node, CHAT, json!({"messages": [user("Hi")]})).error(400), &["--default-model"]);
}

#[test]
fn clients_find_the_routes_under_their_own_base_urls() {
    let home = Home::new();
    let node = &home.cluster(1)[0];
    for base in ["", "/v1", "/ollama/v1"] {
        assert!(items(&get(node, &format!("{base}/models")).json()["data"]).iter().any(|model| model["id"] == MODEL));
        let stream = post(node, &format!("{base}/chat/completions"), ask(MODEL, "Hi", 2, json!({"stream": true})));
        assert!(stream.head.contains("content-type: text/event-stream") && stream.body.ends_with("data: [DONE]\n\n"));
    }
    for base in ["/api", "/ollama/api"] {
        let version = get(node, &format!("{base}/version")).json()["version"].as_str().unwrap().to_owned();
        assert_eq!(version.split('.').map(|part| part.parse::<u32>().unwrap()).collect::<Vec<_>>().len(), 3);
        let shown = post(node, &format!("{base}/show"), json!({"model": MODEL})).json();
        assert_eq!(shown["capabilities"], json!(["completion", "tools"]));
        assert_eq!(shown["model_info"]["general.architecture"], "llama");
        assert_eq!(shown["model_info"]["llama.context_length"], 4096);
        let lines = post(node, &format!("{base}/chat"), ask(MODEL, "Hi", 2, json!({"stream": null})));
        assert!(lines.head.contains("content-type: application/x-ndjson"));
    }

    let embed = |input: Value| post(node, "/v1/embeddings", json!({"model": MODEL, "input": input})).json();
    let (both, second) = (embed(json!(["a", "b"])), embed(json!("b")));
    let likeness = |index: usize| -> f64 {
        let pairs = items(&both["data"][index]["embedding"]).iter().zip(items(&second["data"][0]["embedding"]));
        pairs.map(|(a, b)| a.as_f64().unwrap() * b.as_f64().unwrap()).sum()
    };
    assert!(likeness(0) < 0.99 && (likeness(1) - 1.0).abs() < 1e-4);
    assert_eq!([&both["data"][1]["index"], &both["usage"]["prompt_tokens"]], [1, 2]);
}

#[test]
fn the_description_names_only_schemas_that_it_has() {
    let home = Home::new();
    let node = home.serve("a", &[]);
    let response = get(&node, "/openapi.json");
    let description = response.json();
    for path in DIALECTS.into_iter().chain(["/tokenize", "/apply-template", "/v1/embeddings", "/v1/cluster/load"]) {
        assert!(description["paths"][path]["post"]["requestBody"].is_object(), "{path}");
    }
    for reference in response.body.split("\"$ref\":\"#").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(description.pointer(reference).is_some(), "{reference}");
    }
}

#[test]
fn a_route_refuses_by_name_what_its_schema_forbids() {
    let home = Home::new();
    let node = home.serve("a", &[]);
    let description = get(&node, "/openapi.json").json();
    let schema_of = |path: &str| {
        let body = &description["paths"][path]["post"]["requestBody"]["content"]["application/json"];
        description.pointer(&body["schema"]["$ref"].as_str().unwrap()[1..]).unwrap()
    };
    let chat = &schema_of(CHAT)["properties"];
    assert_eq!(chat["repeat_penalty"], json!({"type": "number", "minimum": 0.01, "maximum": 100}));
    assert_eq!(chat["messages"]["items"]["properties"]["tool_calls"]["type"], "array");
    assert_has(chat["mirostat"]["description"].as_str().unwrap(), &["above 0 is not supported"]);
    assert_eq!(schema_of(CHAT)["required"], json!(["messages"]));
    assert_eq!(schema_of("/v1/cluster/load")["properties"]["split"]["enum"][2], "tensor");

    let values = json!({"boolean": true, "integer": 7, "string": "word", "array": ["word"], "object": {"a": 1}});
    for path in DIALECTS.into_iter().chain(["/v1/completions", "/api/generate", "/v1/embeddings", "/tokenize"]) {
        let schema = schema_of(path);
        // It is read, and only its model is missing.
        assert_eq!(post(&node, path, schema["examples"][0].clone()).status, 404, "{path}");
        for (name, field) in schema["properties"].as_object().unwrap().iter().filter(|(_, one)| !one["type"].is_null())
        {
            let types = field["type"].to_string().replace("number", "integer");
            let wrong = values.as_object().unwrap().iter().filter(|(kind, _)| !types.contains(*kind));
            let past = |limit: &str, by: f64| field[limit].as_f64().map(|limit| json!(limit + by));
            for value in wrong.map(|(_, value)| value.clone()).chain(past("minimum", -1.0)).chain(past("maximum", 1.0))
            {
                let mut body = schema["examples"][0].clone();
                body[name] = value;
                let response = post(&node, path, body.clone());
                assert!(response.status == 400 && response.body.contains(name), "{path} {body}: {}", response.body);
            }
        }
    }
}

#[test]
fn metrics_count_what_the_answers_report() {
    let home = Home::new();
    let nodes = home.cluster(2);
    nodes[0].load(MODEL, &["--split=tensor", "--on=a,b"]);
    let usages = [0, 1].map(|_| nodes[1].chat(MODEL, json!({})).json()["usage"].clone());
    let sum = |pointer| usages.iter().map(|usage| usage.pointer(pointer).unwrap().as_f64().unwrap()).sum::<f64>();
    nodes[1].chat("absent", json!({})).error(404);
    assert!(sum("/prompt_tokens_details/cached_tokens") > 0.0);
    for (name, expected) in [
        ("prompt_tokens_total", sum("/prompt_tokens")),
        ("cached_tokens_total", sum("/prompt_tokens_details/cached_tokens")),
        ("generated_tokens_total", 48.0),
        ("time_to_first_token_seconds_count", 2.0),
        ("decode_tokens_per_second_count", 2.0),
        (r#"answers_total{model="llama-9x3",outcome="finished"}"#, 2.0),
        (r#"http_responses_total{status="404"}"#, 1.0),
        ("node_up", 2.0),
    ] {
        assert_eq!(metric(&nodes[1], name), expected, "{name}");
    }
    for name in [
        "kv_pool_tokens",
        "kv_cached_tokens",
        r#"rank_collective_seconds_total{model="llama-9x3",rank="0",node="a"}"#,
        r#"rank_collective_seconds_total{model="llama-9x3",rank="1",node="b"}"#,
    ] {
        eventually(name, || (metric(&nodes[1], name) > 0.0).then_some(()));
    }
}
