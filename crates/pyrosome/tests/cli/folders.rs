//! Model folders as other programs keep them, and disks that come and go.

use crate::support::*;
use serde_json::{Value, json};
use std::fs;
use std::process::Command;

fn ids(node: &Node) -> Vec<Value> {
    items(&node.http("GET /v1/models", &[], "").json()["data"]).iter().map(|model| model["id"].clone()).collect()
}

#[test]
fn models_as_lm_studio_and_browsers_save_them_are_listed_and_run_and_keep_their_ids() {
    let home = Home::new();
    let script = r#"mkdir -p "$1/acme/Tiny-GGUF"; cd "$1"; cp -R "$0/granite" acme/Tiny-MLX
        for name in 'my model (1)' Plain mmproj-F16 acme/Tiny-GGUF/Tiny-F32; do cp "$0/granite-f32.gguf" "$name.gguf"; done"#;
    let models = home.0.path().join("own");
    stdout(Command::new("sh").args(["-ec", script, &tiny("")]).arg(&models).output().unwrap());
    let a = home.serve("a", &["--models-dir", models.to_str().unwrap(), "--no-worker"]);
    let b = home.serve("b", &["--peer", &a.listen, "--memory=8G"]);
    b.await_members(2);
    let names = ["Plain", "acme/Tiny-GGUF:F32", "acme/Tiny-MLX", "my model (1)"];
    for name in names {
        stdout(b.cli(&["run", &name.to_lowercase(), "Hi", "--max-tokens=1", "--context=256"]));
        assert!(ids(&b).contains(&name.into()), "{name} is not among {:?}", ids(&b));
        assert_eq!(b.status()["instances"][0]["model"], name);
        stdout(b.cli(&["unload", name]));
    }
    assert_eq!(ids(&b), names);
}

#[test]
fn a_missing_folder_is_named_and_its_pinned_model_returns_with_it() {
    let home = Home::new();
    let (disk, away) = (home.0.path().join("disk"), home.0.path().join("away"));
    fs::create_dir(&disk).unwrap();
    fs::copy(tiny("granite-f32.gguf"), disk.join("m.gguf")).unwrap();
    let flags = ["--models-dir", disk.to_str().unwrap(), "--memory=8G"];
    home.serve("a", &flags).load("m", &[]);
    fs::rename(&disk, &away).unwrap();

    let node = home.serve("a", &flags);
    node.await_problem(disk.to_str().unwrap());
    node.await_instance("it has failed", |instance| instance["state"] == "failed");
    fs::rename(&away, &disk).unwrap();
    node.await_instance("it is back", |instance| instance["state"] == "ready");
    eventually("the problem is gone", || (node.status()["problems"] == json!([])).then_some(()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_node_without_file_descriptors_says_so_and_serves_again_once_it_has_some() {
    let home = Home::new();
    let a = home.serve("a", &["--models-dir", &tiny(""), "--memory=8G"]);
    let b = home.serve("b", &["--peer", &a.listen, "--no-worker"]);
    b.await_members(2);
    let limit = |files: u32| {
        let arguments = [format!("--pid={}", a.child.id()), format!("--nofile={files}:")];
        stdout(Command::new("prlimit").args(arguments).output().unwrap())
    };
    let (pid, listed) = (b.load("granite", &[])["ranks"][0]["pid"].clone(), ids(&b));

    limit(0);
    assert_has(&b.chat("llama-8x2", json!({})).error(503), &["on node a", "Too many open files"]);
    assert_eq!(ids(&b), listed);
    signal("KILL", pid);
    let failed = b.await_instance("it has failed", |instance| instance["state"] == "failed");
    assert_has(failed["error"].as_str().unwrap(), &["Too many open files"]);

    limit(256);
    b.await_instance("it is back", |instance| instance["state"] == "ready");
    assert_eq!(b.chat("llama-8x2", json!({})).status, 200);
}
