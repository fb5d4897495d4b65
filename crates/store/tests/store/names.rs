use pyrosome_store::{Error, ModelName, Shorthand, short_names, short_names_with, suggestion};
use tempfile::tempdir;

use crate::{name, write};

#[test]
fn names_have_one_spelling() {
    assert_eq!(name(" Org/Repo-1.5:q4_k_m\n").to_string(), "Org/Repo-1.5:Q4_K_M");
    assert_eq!(name("org/repo"), ModelName::Hub { repo: "org/repo".into(), tag: None });
    assert_eq!(name("tiny:f16"), ModelName::Named { name: "tiny".into(), tag: Some("F16".into()) });
}

#[test]
fn requests_cannot_name_paths() {
    let long = "a".repeat(300);
    for text in [
        "", "..", "../a", "a/..", "/a", "~/a", "a/b/c", "a/", "a\\b", "a:", "a:b:c", "a:../b", "a\0", "a /b", "a\"b",
        "a?b", &long,
    ] {
        assert!(matches!(ModelName::parse(text), Err(Error::InvalidName { .. })), "{text:?}");
    }
}

#[test]
fn the_command_line_takes_paths_too() {
    let folder = tempdir().unwrap();
    let read = |rest: &str| ModelName::from_command_line(&format!("{}{rest}", folder.path().display()));
    let file = folder.path().join("my model:v2");
    write(&file, "");
    assert_eq!(read("/my model:v2").unwrap(), ModelName::Path { path: file, tag: None });
    assert_eq!(read("/:q8_0").unwrap().to_string(), format!("{}:Q8_0", folder.path().display()));
    assert!(matches!(ModelName::from_command_line("."), Ok(ModelName::Path { path, .. }) if path.is_absolute()));
    assert!(matches!(read("/missing"), Err(Error::MissingPath { .. })));
    assert!(matches!(ModelName::from_command_line("missing.gguf"), Err(Error::MissingPath { .. })));
    assert_eq!(ModelName::from_command_line("org/repo:q8_0").unwrap(), name("org/repo:Q8_0"));
}

#[test]
fn addresses_are_names() {
    let repo = "https://huggingface.co/Org/Big-GGUF";
    for (text, meant) in [
        ("hf.co/Org/Big-GGUF".to_owned(), "AUTO"),
        ("HF.CO/Org/Big-GGUF:latest".to_owned(), "AUTO"),
        (" hf.co/Org/Big-GGUF:q4_k_m\r\n".to_owned(), "Q4_K_M"),
        ("www.huggingface.co/Org/Big-GGUF/".to_owned(), "AUTO"),
        ("hf://Org/Big-GGUF/Big-Q8_0.gguf".to_owned(), "Q8_0"),
        (format!("{repo}#usage"), "AUTO"),
        (format!("{repo}/tree/main"), "AUTO"),
        (format!("{repo}/tree/main/UD-Q2_K_XL"), "UD-Q2_K_XL"),
        (format!("{repo}/blob/main/Big.Q4_0.gguf"), "Q4_0"),
        (format!("{repo}/blob/main/README.md"), "AUTO"),
        (format!("{repo}/blob/main/mmproj-F16.gguf"), "AUTO"),
        (format!("{repo}?show_file_info=Big-Q6_K.gguf"), "Q6_K"),
        (format!("{repo}/resolve/main/Q8_0/Big-Q8_0-00002-of-00003.gguf?download=true"), "Q8_0"),
        (format!("{repo}/resolve/main/other%20name-Q8_0.gguf"), "OTHER NAME-Q8_0"),
    ] {
        assert_eq!(ModelName::from_command_line(&text).unwrap().to_string(), format!("Org/Big-GGUF:{meant}"), "{text}");
    }
    assert_eq!(name("https://ollama.com/library/qwen3:8B"), name("qwen3:8b"));
    for (text, cause) in [
        (format!("{repo}/tree/dev"), "main branch"),
        ("https://huggingface.co/datasets/org/set".to_owned(), "not that of a model"),
        ("hf.co/org".to_owned(), "no repository"),
        ("https://example.invalid/org/repo".to_owned(), "only addresses on"),
        ("hf.co/org/%2E%2E".to_owned(), "dot"),
        ("hf.co/a%2Fb/c".to_owned(), "slash"),
    ] {
        let error = ModelName::from_command_line(&text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn short_names_take_ollamas_tags() {
    let meant =
        |text| Shorthand::of(&name(text)).map(|short| format!("{} {}", short.repo, short.tag.unwrap_or_default()));
    for (text, expected) in [
        ("Qwen3:latest", "unsloth/Qwen3-8B-GGUF "),
        ("qwen3:0.6B", "unsloth/Qwen3-0.6B-GGUF "),
        ("qwen3:q8_0", "unsloth/Qwen3-8B-GGUF Q8_0"),
        ("qwen3:30b-a3b-q4_K_M", "unsloth/Qwen3-30B-A3B-GGUF Q4_K_M"),
        ("qwen3:32b-UD-Q4_K_XL", "unsloth/Qwen3-32B-GGUF UD-Q4_K_XL"),
        ("llama3.2:1b-instruct-fp16", "bartowski/Llama-3.2-1B-Instruct-GGUF F16"),
        ("gemma4:e2b", "unsloth/gemma-4-E2B-it-GGUF "),
    ] {
        assert_eq!(meant(text).unwrap(), expected);
    }
    for text in ["qwen3:9b", "llama3.2:1b-text-q8_0", "qwen", "unsloth/Qwen3-8B-GGUF"] {
        assert_eq!(meant(text), None, "{text}");
    }
    for (short, repo) in short_names() {
        assert_eq!(meant(short).unwrap(), format!("{} ", name(repo)), "{short} is there twice, or is misspelt");
    }
    assert_eq!(short_names_with("Coder QWEN3")[0], "qwen3-coder:30b");
}

#[test]
fn a_mistyped_name_gets_the_nearest() {
    let known = ["org/My-Model:Q8_0".to_owned()];
    for (typed, nearest) in [
        ("lama3.2", "mean llama3.2?"),
        ("gptoss:120b", "mean gpt-oss:120b"),
        ("qwne3:8b", "mean qwen3:8b"),
        ("llama3.2:8b", "mean llama3.2:3b or llama3.2:1b?"),
        ("my-model", "mean org/My-Model:Q8_0?"),
        ("org/my-model:Q4_0", "mean org/My-Model:Q8_0?"),
        ("unsloth/Qwen3-8B-GUFF", "mean unsloth/Qwen3-8B-GGUF"),
    ] {
        assert!(suggestion(typed, &known).contains(nearest), "{typed}{}", suggestion(typed, &known));
    }
    for typed in ["claude-sonnet", "unsloth/qwen3-14b-gguf:Q8_0", "x", "", &"é".repeat(100_000)] {
        assert_eq!(suggestion(typed, &known), "");
    }
}
