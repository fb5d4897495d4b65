use crate::fuzzing::Fuzzer;
use crate::{copy_of, tiny};
use pyrosome_checkpoint::{Checkpoint, Layout, Model, Problem};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use tempfile::TempDir;

fn copy(name: &str) -> TempDir {
    copy_of(&tiny(name))
}

fn refusal(path: &Path) -> String {
    let message = Checkpoint::open(path, None).err().expect("it was accepted").to_string();
    assert!(message.starts_with(path.to_str().unwrap()) && !message.contains('\n'), "{message}");
    message
}

fn gguf_refusal(bytes: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    refusal(file.path())
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let folder = copy("granite");
    let gguf = folder.path().join("model.gguf");
    for (source, target, opened) in [
        (tiny("granite-f32.gguf"), gguf.clone(), gguf.as_path()),
        (tiny("granite/model.safetensors"), folder.path().join("model.safetensors"), folder.path()),
    ] {
        let whole = fs::read(source).unwrap();
        for length in (0..40).chain((40..9000).step_by(97)).chain([whole.len() / 2, whole.len() - 1]) {
            fs::write(&target, &whole[..length]).unwrap();
            assert!(refusal(opened).contains("is truncated"), "{length} bytes: {}", refusal(opened));
        }
    }
}

#[test]
fn absurd_sizes_are_refused() {
    let gguf = |tensors: u64, keys: u64, rest: &[&[u8]]| {
        gguf_refusal(&[b"GGUF\x03\0\0\0", &tensors.to_le_bytes()[..], &keys.to_le_bytes(), &rest.concat()].concat())
    };
    let (huge, name) = (&(1u64 << 60).to_le_bytes()[..], &b"\x01\0\0\0\0\0\0\0a"[..]);
    assert!(gguf(u64::MAX, 0, &[]).contains("claims 18446744073709551615 tensors"));
    assert!(gguf(0, 1 << 40, &[]).contains("claims 1099511627776 keys"));
    assert!(gguf(0, 1, &[huge]).contains("bytes in a name"));
    assert!(gguf(0, 1, &[name, b"\x08\0\0\0", huge]).contains("claims more than"));
    assert!(gguf(0, 1, &[name, b"\x09\0\0\0\x0c\0\0\0", huge]).contains("elements in an array"));
    assert!(gguf(1, 0, &[name, b"\x03\0\0\0", huge, huge, huge, &[0; 12]]).contains("its header describes"));
    assert!(gguf(1, 0, &[name, b"\xff\xff\xff\xff"]).contains("dimensions"));

    let folder = copy("granite");
    let safetensors = |length: u64, header: &str| {
        fs::write(folder.path().join("model.safetensors"), [&length.to_le_bytes(), header.as_bytes()].concat())
            .unwrap();
        refusal(folder.path())
    };
    assert!(safetensors(u64::MAX, "").contains("claims 18446744073709551615 bytes"));
    assert!(safetensors(90_000_000, "{}").contains("is truncated"));
    let header = r#"{"a":{"dtype":"F32","shape":[4294967296,4294967296,9],"data_offsets":[0,18446744073709551615]}}"#;
    assert!(safetensors(header.len() as u64, header).contains("its header describes"));
}

#[test]
fn fuzzed_headers_are_refused_or_can_be_read() {
    for (model, file, header_bytes) in [
        ("models", "llama-8x2-f32.gguf", 9500),
        ("models/granite", "model.safetensors", 3500),
        ("models/granite", "config.json", 700),
        ("families", "gpt-oss-f32.gguf", 1500),
        ("families", "kimi-k2-f32.gguf", 2000),
        ("libllama", "qwen35.gguf", 2000),
        ("families/glm4-moe", "config.json", 1500),
        ("formats/mlx-gpt-oss-mxfp4-q8", "config.json", 4000),
        ("formats/mlx-deepseek-4bit", "model.safetensors", 9000),
        ("formats/fp8-deepseek", "config.json", 2000),
    ] {
        let (source, is_gguf) = (tiny("..").join(model), file.ends_with(".gguf"));
        let folder = if is_gguf { tempfile::tempdir().unwrap() } else { copy_of(&source) };
        let target = folder.path().join(file);
        let taken = Fuzzer::run(&fs::read(source.join(file)).unwrap(), header_bytes, 200, |bytes| {
            fs::write(&target, bytes).unwrap();
            let opened = if is_gguf { target.as_path() } else { folder.path() };
            // A config alone describes a model, with no tensors to contradict it.
            assert!(Model::describe(opened, None).ok().is_none_or(|model| model.is_valid()));
            let Ok(checkpoint) = Checkpoint::open(opened, None) else { return false };
            let model = checkpoint.model();
            if model.libllama.is_none() {
                for (weight, slice) in Layout::tensor(model, &[1, 1]).shard(model, 1).unwrap().slices(model) {
                    checkpoint.read(weight, &slice, |_| {}).unwrap();
                }
            }
            true
        });
        assert!(taken < 0.7, "{taken} of {model}/{file}");
    }
}

#[test]
fn configs_that_cannot_be_honoured_are_refused_by_name() {
    let original: Value = serde_json::from_slice(&fs::read(tiny("llama-9x3/config.json")).unwrap()).unwrap();
    let folder = copy("llama-9x3");
    for (key, value, expected) in [
        ("model_type", json!("mam\nba"), r#"its architecture is "mam\nba""#),
        ("hidden_size", json!("wide"), "hidden_size: invalid type"),
        ("hidden_act", json!("gelu"), "its activation is \"gelu\""),
        ("rope_scaling", json!({"type": "longrope", "factor": 4}), "its RoPE scaling is \"longrope\""),
        ("rope_scaling", json!({"type": "linear", "factor": 0}), "RoPE scaling is inf"),
        ("quantization_config", json!({"bits": 4}), "quantization_config"),
        ("num_hidden_layers", json!(1u64 << 40), "layer count is 1099511627776"),
        ("num_hidden_layers", json!(6), "it has no tensor model.layers.5."),
        ("num_hidden_layers", json!(4), "that its family does not use"),
        ("num_attention_heads", json!(0), "head count is 0"),
        ("num_key_value_heads", json!(2), "cannot share 2 KV heads"),
        ("vocab_size", json!(1 << 23), "its config implies [36, 8388608, 1]"),
        ("tie_word_embeddings", json!(false), "no tensor lm_head.weight"),
    ] {
        let mut config = original.clone();
        config[key] = value;
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert!(refusal(folder.path()).contains(expected), "{}", refusal(folder.path()));
    }
}

#[test]
fn a_config_saved_by_another_editor_reads_the_same() {
    let folder = copy("granite");
    let text = fs::read_to_string(folder.path().join("config.json")).unwrap();
    let text = text.replace("silu", " SiLU").replace("granitemoe", "GraniteMoE").replace("default", "Default ");
    fs::write(folder.path().join("config.json"), format!("\u{FEFF}{}\r\n", text.replace('\n', " \r\n"))).unwrap();
    let open = |path: &Path| Checkpoint::open(path, None).unwrap().model().clone();
    assert_eq!(open(folder.path()), open(&tiny("granite")));
}

#[test]
fn other_mistakes_say_what_they_are() {
    assert!(gguf_refusal(b"<!DOCTYPE html>").contains("is not a model"));
    assert!(gguf_refusal(b"GGUF\0\0\0\x03").contains("not little-endian"));
    assert!(refusal(&tiny("absent.gguf")).contains("cannot be read"));
    assert!(refusal(&tiny("")).contains("it has no config.json"));
    let unsupported =
        |name, tag| matches!(Checkpoint::open(&tiny(name), Some(tag)).err().unwrap().problem, Problem::Unsupported(_));
    assert!(unsupported("granite", "IQ1_S") && unsupported("granite-f32.gguf", "Q8_0"));

    let folder = copy("llama-8x2");
    fs::remove_file(folder.path().join("model-00002-of-00003.safetensors")).unwrap();
    assert!(refusal(folder.path()).contains("model-00002-of-00003.safetensors cannot be read"));
    let part = |number: usize| folder.path().join(format!("model-0000{number}-of-00003.safetensors"));
    fs::copy(part(1), part(2)).unwrap();
    assert!(refusal(folder.path()).contains("an earlier file has the tensor"));
    fs::write(folder.path().join("model.safetensors.index.json"), r#"{"weight_map":{"a":"../b"}}"#).unwrap();
    assert!(refusal(folder.path()).contains("outside its folder"));
}
