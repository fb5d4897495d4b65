use pyrosome_store::{Error, ModelName};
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
