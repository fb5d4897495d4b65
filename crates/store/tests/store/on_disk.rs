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
