//! An instance, and an answer in flight, stay with the files that they began on.

use crate::support::*;
use serde_json::{Value, json};
use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The same file with other weights: the last floats change their sign.
pub fn tuned(path: impl AsRef<Path>) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    bytes.iter_mut().rev().step_by(4).take(50_000).for_each(|byte| *byte ^= 0x80);
    bytes
}

fn folder(home: &Home, name: &str) -> PathBuf {
    let folder = home.0.path().join(name);
    fs::create_dir_all(&folder).unwrap();
    folder
}

fn copy_checkpoint(to: &Path) {
    stdout(Command::new("cp").args(["-R", &tiny("granite")]).arg(to).output().unwrap());
}

fn runner(node: &Node) -> Value {
    node.await_instance("it is ready", |instance| instance["state"] == "ready")["ranks"][0]["pid"].clone()
}

fn text(node: &Node) -> String {
    node.chat("m", json!({})).text()
}

/// An answer that has begun, and that the runner of rank 0 holds up.
fn stalled_answer(node: &Node) -> (TcpStream, Value) {
    let pid = runner(node);
    (node.stalled_stream("m", &pid), pid)
}

/// Its text, or its error.
fn outcome(stream: TcpStream) -> Result<String, String> {
    let events = Response::read(stream).events();
    match events.last().unwrap()["error"]["message"].as_str() {
        Some(error) => Err(error.to_owned()),
        None => Ok(events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect()),
    }
}

/// Waits until the node in this slot has stored what is in the instance's files.
fn await_content(home: &Home, slot: usize) {
    let state = || fs::read_to_string(home.0.path().join(format!("nodes/{slot}/state.json"))).unwrap();
    eventually("the files have been read", || state().contains("\"settings\"").then_some(()));
}

#[test]
fn an_answer_fails_over_to_an_equal_copy_and_never_to_another_file_of_that_name() {
    let (home, gguf) = (Home::new(), tiny("granite-f32.gguf"));
    let folders = ["a", "b", "c"].map(|name| folder(&home, name));
    let files = folders.each_ref().map(|folder| folder.join("m.gguf"));
    files[..2].iter().for_each(|file| _ = fs::copy(&gguf, file).unwrap());
    fs::write(&files[2], tuned(&gguf)).unwrap();
    let serve = |name, index: usize, more: &[&str]| {
        home.serve(name, &[&["--models-dir", folders[index].to_str().unwrap(), "--memory=8G"], more].concat())
    };
    let c = serve("c", 2, &[]);
    let [mut a, mut b] = [("a", 0), ("b", 1)].map(|(name, index)| serve(name, index, &["--peer", &c.listen]));
    [&a, &b, &c].iter().for_each(|node| node.await_members(3));
    c.load("m", &["--on=a", "--kv-type=f32"]);
    let expected = text(&c);
    await_content(&home, 0);

    let (answer, _) = stalled_answer(&c);
    a.kill();
    assert_eq!(outcome(answer), Ok(expected.clone()));

    let (answer, _) = stalled_answer(&c);
    b.kill();
    let both = [files[1].to_str().unwrap(), "on node b", files[2].to_str().unwrap(), "on node c"];
    assert_has(&outcome(answer).unwrap_err(), &both);
    assert_has(&c.chat("m", json!({})).error(503), &[&both[..], &["pyrosome load"]].concat());
    c.load("m", &[]);
    assert_ne!(text(&c), expected);
}

#[test]
fn a_file_that_is_replaced_ends_the_answer_that_loses_its_runner_and_serves_the_next() {
    let home = Home::new();
    let (models, gguf) = (folder(&home, "own"), tiny("granite-f32.gguf"));
    let (file, versions) = (models.join("m.gguf"), [fs::read(&gguf).unwrap(), tuned(&gguf)]);
    fs::write(&file, &versions[0]).unwrap();
    let node = home.serve("a", &["--models-dir", models.to_str().unwrap(), "--memory=8G"]);
    let rewrite = |version: usize| {
        let written = file.metadata().unwrap().modified().unwrap();
        let mut open = fs::File::options().write(true).open(&file).unwrap();
        open.write_all(&versions[version]).unwrap();
        open.set_modified(written).unwrap();
    };
    node.load("m", &[]);
    let first = text(&node);
    await_content(&home, 0);

    let (answer, pid) = stalled_answer(&node);
    rewrite(0);
    signal("KILL", &pid);
    assert_eq!(outcome(answer), Ok(first.clone()), "the same bytes are the same model");

    let (answer, pid) = stalled_answer(&node);
    rewrite(1);
    signal("KILL", &pid);
    assert_has(&outcome(answer).unwrap_err(), &["this answer began on", file.to_str().unwrap()]);
    assert_ne!(text(&node), first);

    // Other options put a new instance in place of an unpinned one, under the answer.
    stdout(node.cli(&["unload", "m"]));
    text(&node);
    let (answer, _) = stalled_answer(&node);
    rewrite(0);
    node.load("m", &["--engine=libllama"]);
    assert_has(&outcome(answer).unwrap_err(), &["this answer began on"]);

    let (before, (answer, pid)) = (text(&node), stalled_answer(&node));
    fs::write(models.join("new"), &versions[1]).unwrap();
    fs::rename(models.join("new"), &file).unwrap();
    signal("KILL", &pid);
    assert_has(&outcome(answer).unwrap_err(), &["this answer began on"]);
    assert_ne!(text(&node), before);
}

#[test]
fn an_answer_does_not_go_on_under_another_tokenizer() {
    let home = Home::new();
    let models = folder(&home, "own");
    copy_checkpoint(&models.join("m"));
    let node = home.serve("a", &["--models-dir", models.to_str().unwrap(), "--memory=8G"]);
    text(&node);
    let (answer, pid) = stalled_answer(&node);
    fs::write(models.join("m/generation_config.json"), r#"{"eos_token_id": 77}"#).unwrap();
    signal("KILL", &pid);
    assert_has(&outcome(answer).unwrap_err(), &["this answer began on"]);
    text(&node);
}

#[test]
fn an_instance_does_not_fail_over_to_equal_weights_with_another_template() {
    let home = Home::new();
    let folders = ["a", "b"].map(|name| folder(&home, name));
    folders.iter().for_each(|folder| copy_checkpoint(&folder.join("m")));
    fs::write(folders[1].join("m/chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let [first, second] = folders.each_ref().map(|folder| folder.to_str().unwrap());
    let a = home.serve("a", &["--models-dir", first, "--memory=8G"]);
    let mut b = home.serve("b", &["--models-dir", second, "--memory=8G", "--peer", &a.listen]);
    a.await_members(2);
    b.await_members(2);
    // Equal weights may run together, with the template of rank 0.
    assert_eq!(of_ranks(&a.load("m", &["--on=b,a", "--split=pipeline"]), "node"), ["b", "a"]);
    let (answer, _) = stalled_answer(&a);
    b.kill();
    assert_has(&outcome(answer).unwrap_err(), &[first, second]);
}

#[test]
fn a_running_instance_takes_up_a_replaced_file_and_fails_no_request() {
    let home = Home::new();
    let (models, gguf) = (folder(&home, "own"), tiny("granite-f32.gguf"));
    let file = models.join("m.gguf");
    fs::copy(&gguf, &file).unwrap();
    let a = home.serve("a", &["--models-dir", models.to_str().unwrap(), "--no-worker"]);
    let b = home.serve("b", &["--peer", &a.listen, "--memory=8G"]);
    b.await_members(2);
    b.load("m", &[]);
    let first = text(&b);

    fs::write(&file, tuned(&gguf)).unwrap();
    b.load("m", &[]);
    assert_ne!(text(&b), first);

    fs::copy(&gguf, &file).unwrap();
    eventually("requests get the first weights again", || (text(&b) == first).then_some(()));
}

#[test]
fn files_that_change_while_they_load_are_loaded_again() {
    let home = Home::new();
    let models = folder(&home, "own");
    let (model, weights) = (models.join("m"), tuned(tiny("granite/model.safetensors")));
    copy_checkpoint(&model);
    // Loading cannot end while its tokenizer waits for the other end of this pipe.
    let tokenizer = model.join("tokenizer.json");
    fs::rename(&tokenizer, models.join("kept")).unwrap();
    stdout(Command::new("mkfifo").arg(&tokenizer).output().unwrap());
    let node = home.serve("a", &["--models-dir", models.to_str().unwrap(), "--memory=8G"]);
    let pending = node.begin_chat("m", json!({}));
    let mut pipe = fs::File::options().write(true).open(&tokenizer).unwrap();
    node.await_instance("its rank has loaded", |instance| instance["ranks"][0]["read_bytes"].as_u64() > Some(0));
    fs::write(model.join("model.safetensors"), weights).unwrap();
    fs::rename(models.join("kept"), &tokenizer).unwrap();
    pipe.write_all(&fs::read(&tokenizer).unwrap()).unwrap();
    drop(pipe);
    let answer = Response::read(pending).text();
    stdout(node.cli(&["unload", "m"]));
    assert_eq!(answer, text(&node));
}

#[test]
fn the_vocabulary_beside_a_shard_is_checked_and_fetched_again() {
    let home = Home::new();
    let a = home.serve("a", &["--models-dir", &tiny(""), "--no-worker"]);
    let b = home.serve("b", &["--peer", &a.listen, "--memory=8G"]);
    b.await_members(2);
    for (model, file) in [
        ("granite-f32", "granite-f32.gguf/vocabulary/vocabulary.gguf"),
        ("granite", "safetensors/vocabulary/chat_template.jinja"),
    ] {
        let expected = b.chat(model, json!({})).text();
        let path = home.0.path().join(format!("models/named/{model}/shards/{file}"));
        let whole = fs::read(&path).unwrap();
        let (mut changed, place) = (whole.clone(), whole.windows(9).position(|word| word == b"assistant").unwrap());
        changed[place] = b'A';
        for damaged in [&changed[..], &whole[..whole.len() / 2]] {
            stdout(b.cli(&["unload", model]));
            fs::write(&path, damaged).unwrap();
            assert_eq!(b.chat(model, json!({})).text(), expected);
            assert!(fs::read(&path).unwrap() == whole);
        }
    }
}
