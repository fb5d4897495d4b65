//! One request's prompt and state reach no other.

use super::*;

const ENGINES: [&str; 2] = ["native", "libllama"];
const GGUF: &str = "llama-8x2-f32";

fn complete(node: &Node, headers: &[&str], prompt: &[u32], changes: Value) -> Response {
    let mut body = json!({"model": GGUF, "prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": true});
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    node.http("POST /v1/completions", headers, &body.to_string())
}

fn cached(node: &Node, headers: &[&str], prompt: &[u32], changes: Value) -> u64 {
    complete(node, headers, prompt, changes).json()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

fn prompt_of(length: u32) -> Vec<u32> {
    (0..length).map(|index| 10 + index * 7 % 200).collect()
}

#[test]
fn a_guess_at_another_prompt_is_confirmed_only_by_the_block_or_whole() {
    let (home, secret) = (Home::new(), prompt_of(150));
    let node = home.cluster(1).remove(0);
    for engine in ENGINES {
        node.load(GGUF, &["--engine", engine]);
        let probe = |known: usize| cached(&node, &[], &[&secret[..known], &[5, 5]].concat(), json!({}));
        assert_eq!(cached(&node, &[], &secret, json!({})), 0);
        assert_eq!([150, 140, 129, 127, 70, 63, 20].map(probe), [150, 128, 128, 64, 64, 0, 0], "{engine}");
        stdout(node.cli(&["unload", GGUF]));
    }
}

#[test]
fn salts_and_api_keys_share_no_cache_and_no_stored_response() {
    let (home, secret) = (Home::new(), prompt_of(150));
    let node = home.serve("a", &["--models-dir", &tiny(""), "--api-key=first", "--api-key=second"]);
    let [first, second] = [["Authorization: Bearer first"], ["x-api-key: second"]];
    let clients = [(first, Value::Null), (second, Value::Null), (first, "pepper".into()), (first, "salt".into())];
    for expected in [0, 149] {
        for (key, salt) in &clients {
            assert_eq!(cached(&node, key, &secret, json!({"cache_salt": salt})), expected, "{key:?}, {salt}");
        }
    }
    complete(&node, &["x-api-key: third"], &secret, json!({})).error(401);

    let stored = node.http("POST /v1/responses", &first, &ask(GGUF, "Hello", 1, json!({})).to_string()).json();
    let route = format!("GET /v1/responses/{}", stored["id"].as_str().unwrap());
    assert_eq!([first, second].map(|key| node.http(&route, &key, "").status), [200, 404]);
}

#[test]
fn a_prompt_that_is_not_to_be_cached_leaves_nothing_in_any_dialect() {
    let home = Home::new();
    let node = home.cluster(1).remove(0);
    for engine in ENGINES {
        node.load(GGUF, &["--engine", engine]);
        assert_eq!(cached(&node, &[], &prompt_of(150), json!({"cache_prompt": false})), 0);
        for path in DIALECTS {
            post(&node, path, ask(GGUF, "A secret", 2, json!({"cache_prompt": false}))).json();
        }
        post(&node, "/v1/embeddings", json!({"model": GGUF, "input": prompt_of(150)})).json();
        assert_eq!(node.status()["instances"][0]["kv_cached_tokens"], 0, "{engine}");
        assert_eq!(cached(&node, &[], &prompt_of(150), json!({})), 0, "{engine}");
        stdout(node.cli(&["unload", GGUF]));
    }
}

/// A copy of the model in which one token's embedding has a NaN. Its row is found by the safetensors of the same model.
fn write_damaged_model(token: usize, folder: &std::path::Path) {
    let tensors = std::fs::read(tiny("llama-8x2/model-00001-of-00003.safetensors")).unwrap();
    let (header, data) = tensors[8..].split_at(u64::from_le_bytes(*tensors.first_chunk().unwrap()) as usize);
    let table = &serde_json::from_slice::<Value>(header).unwrap()["model.embed_tokens.weight"];
    let [start, width] = [&table["data_offsets"][0], &table["shape"][1]].map(|size| size.as_u64().unwrap() as usize);
    let (row, mut file) =
        (&data[start + 4 * width * token..][..32], std::fs::read(tiny("llama-8x2-f32.gguf")).unwrap());
    let offset = file.windows(row.len()).position(|bytes| bytes == row).unwrap();
    file[offset..offset + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    std::fs::write(folder.join(format!("{GGUF}.gguf")), file).unwrap();
}

#[test]
fn a_token_with_a_nan_fails_its_own_request_and_no_other() {
    let (home, folder, damaged) = (Home::new(), tempfile::tempdir().unwrap(), 7);
    write_damaged_model(damaged as usize, folder.path());
    let nodes = home.cluster_with(2, folder.path().to_str().unwrap());
    // Both prompts end in one tile of ggml's attention, which multiplies all of it.
    let (node, clean) = (&nodes[0], prompt_of(200));
    let text = |cache_prompt: bool| {
        let changes = json!({"logit_bias": {damaged.to_string(): -100}, "cache_prompt": cache_prompt});
        complete(node, &[], &clean, changes).json()["choices"][0]["text"].clone()
    };
    for flag in ["--split=tensor", "--split=pipeline", "--engine=libllama"] {
        node.load(GGUF, &[flag, "--on=a,b", "--kv-type=f16"]);
        let expected = text(false);
        for cache_prompt in [false, true] {
            let prompt = [&clean[..], &[damaged, 9, 9]].concat();
            assert_has(
                &complete(node, &[], &prompt, json!({"cache_prompt": cache_prompt})).error(422),
                &["not numbers"],
            );
            assert_eq!(text(cache_prompt), expected, "{flag}");
        }
        stdout(node.cli(&["unload", GGUF]));
    }
}
