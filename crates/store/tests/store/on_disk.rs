use std::path::Path;

use pyrosome_store::{Error, ModelName, Store, StoreConfig};
use tempfile::tempdir;

use crate::{config, name, write};

fn open(root: &Path) -> Result<Store, Error> {
    Store::new(StoreConfig {
        model_dirs: ["missing", "first", "second"].map(|folder| root.join(folder)).into(),
        hub_cache: Some(root.join("cache")),
        offline: true,
        ..config(&root.join("home"), "")
    })
}

#[test]
fn finds_models_in_model_folders() {
    let root = tempdir().unwrap();
    let files = ["first/Alpha.gguf", "first/Twin.gguf", "first/notes/todo.txt", "second/twin.gguf"];
    let folders = ["second/beta/config.json", "second/beta/model.safetensors", "second/set/m-Q8_0.gguf"];
    files.iter().chain(&folders).for_each(|file| write(&root.path().join(file), ""));
    let store = open(root.path()).unwrap();
    let find = |text| store.find(&name(text));
    for (text, path) in [("alpha", files[0]), ("twin", files[3]), ("beta", "second/beta"), ("set:q8_0", folders[2])] {
        assert_eq!(find(text).unwrap().unwrap().path, root.path().join(path));
    }
    assert_eq!(find("beta:q8_0").unwrap().unwrap().quantize.as_deref(), Some("Q8_0"));
    assert!(find("gamma").unwrap().is_none());
    assert!(matches!(find("TWIN"), Err(Error::AmbiguousName { .. })));
    assert!(matches!(find("Alpha:Q4_0"), Err(Error::TagOnGguf { .. })));
    assert!(matches!(find("notes"), Err(Error::NotAModel { .. })));
    assert_eq!(store.list(), ["Alpha", "Twin", "beta", "set:Q8_0", "twin"]);
    assert!(!root.path().join("home").exists());
}

#[test]
fn a_cached_snapshot_counts_once_it_is_whole() {
    let root = tempdir().unwrap();
    let store = open(root.path()).unwrap();
    let repo = root.path().join("cache/models--acme--tiny");
    let snapshot = repo.join("snapshots/abc");
    write(&repo.join("refs/main"), "abc");
    let index = r#"{"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}}"#;
    let files = ["config.json", "tokenizer.json", "model-1-of-2.safetensors", "model.safetensors.index.json"];
    for file in files.into_iter().chain(["model-2-of-2.safetensors"]) {
        assert!(store.find(&name("acme/tiny")).unwrap().is_none() && store.list().is_empty(), "before {file}");
        write(&snapshot.join(file), index);
    }
    assert_eq!(store.find(&name("acme/tiny")).unwrap().unwrap().path, snapshot);
    assert_eq!(store.list(), ["acme/tiny"]);
}

#[test]
fn a_name_that_was_not_parsed_is_checked() {
    let root = tempdir().unwrap();
    let name = ModelName::Hub { repo: "acme/../../first".into(), tag: None };
    assert!(matches!(open(root.path()).unwrap().find(&name), Err(Error::InvalidName { .. })));
}

#[test]
fn a_newer_layout_is_refused() {
    let root = tempdir().unwrap();
    write(&root.path().join("home/models/format"), "2\n");
    assert!(matches!(open(root.path()), Err(Error::UnknownFormat { .. })));
}

#[test]
fn finds_models_as_other_programs_keep_them() {
    let root = tempdir().unwrap();
    let models = [
        ("Org/Big-GGUF:UD-Q2_K_XL", "first/Org/Big-GGUF/UD-Q2_K_XL/big-UD-Q2_K_XL-00001-of-00001.gguf"),
        ("Org/One-Q8_0-GGUF:Q8_0", "first/Org/One-Q8_0-GGUF/one-q8_0.gguf"),
        ("Org/Two-bf16", "first/Org/Two-bf16/model.safetensors"),
        ("cached/repo:Q4_0", "second/models--cached--repo/snapshots/abc/r-Q4_0.gguf"),
        ("cafe\u{301} [new]", "first/cafe\u{301} [new].gguf"),
        ("llama3_8b", "first/llama3:8b.gguf"),
        ("my set:MY MODEL (1)", "first/my set/my model (1).gguf"),
        ("repo:Q4_K_M", "first/repo/repo-Q4_K_M/repo-Q4_K_M.gguf"),
        ("second", "second/model.safetensors"),
    ];
    let others = ["first/Org/Two-bf16/config.json", "second/config.json", "first/._a.gguf", "first/mtp-a.gguf"];
    models.iter().map(|(_, file)| file).chain(&others).for_each(|file| write(&root.path().join(file), ""));
    write(&root.path().join("second/models--cached--repo/refs/main"), "abc");
    let store = open(root.path()).unwrap();
    assert_eq!(store.list(), models.map(|(listed, _)| listed));
    for (listed, file) in models {
        let path = root.path().join(file.trim_end_matches("/model.safetensors"));
        assert_eq!(store.find(&name(&listed.to_lowercase())).unwrap().unwrap().path, path);
    }
}
