use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pyrosome_vocab::{Error, Tokenizer};

use crate::support::{peers, worker};
use crate::{decode, literal, markup, special_tokens};

fn sentencepiece() -> Option<PathBuf> {
    Some(peers()?.join("src/models/ggml-vocab-llama-spm.gguf"))
}

/// A shell script in which `"$@"` is the worker.
fn worker_inside(script: &str) -> Command {
    let (mut shell, worker) = (Command::new("sh"), worker());
    shell.args(["-c", script, "sh"]).arg(worker.get_program()).args(worker.get_args());
    shell.envs(worker.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

#[test]
fn sentencepiece_spaces_and_bytes_decode() {
    let Some(model) = sentencepiece() else { return };
    let tokenizer = Tokenizer::open(&model, worker).unwrap();
    let tokens = tokenizer.encode(&[markup("<s>"), literal("Hello  🦑\n\0</s>"), markup("</s>")]).unwrap();
    assert_eq!(decode(&tokenizer, &tokens), "<s> Hello  🦑\n\0</s></s>");
    assert_eq!(special_tokens(&tokenizer, &tokens), ["<s>", "</s>"]);
    let vocabulary = tokenizer.vocabulary();
    assert_eq!((vocabulary.size(), vocabulary.bos_token.as_deref()), (32_000, Some("<s>")));
    assert!(vocabulary.adds_bos && vocabulary.text_start == [1] && vocabulary.text_end.is_empty());
    assert!(tokenizer.encode(&[]).unwrap().is_empty());
}

#[test]
fn a_long_word_does_not_overflow_the_stack_of_a_regular_expression() {
    let Some(model) = peers().map(|peers| peers.join("src/models/ggml-vocab-deepseek-coder.gguf")) else { return };
    let (tokenizer, word) = (Tokenizer::open(&model, worker).unwrap(), "AGCT".repeat(9000));
    assert!(decode(&tokenizer, &tokenizer.encode(&[markup(&word)]).unwrap()) == word);
}

#[test]
fn a_dead_worker_is_reported_and_replaced() {
    let Some(model) = sentencepiece() else { return };
    let first = AtomicBool::new(true);
    let dies_at_a_request = r#""$@" </dev/null; head -c 1 >/dev/null; echo out of luck >&2; exit 3"#;
    let worker = move || if first.swap(false, Ordering::Relaxed) { worker_inside(dies_at_a_request) } else { worker() };
    let tokenizer = Tokenizer::open(&model, worker).unwrap();
    let error = tokenizer.encode(&[markup("Hello")]).unwrap_err().to_string();
    assert!(error.contains("exit status: 3") && error.contains("out of luck"), "{error}");
    assert_eq!(decode(&tokenizer, &tokenizer.encode(&[markup("Hello")]).unwrap()), " Hello");
}

#[test]
fn a_worker_that_is_killed_or_stopped_while_it_loads_is_replaced() {
    let Some(model) = sentencepiece() else { return };
    let mishaps = Mutex::new(vec!["kill -s KILL $$", "kill -s STOP $$"]);
    let worker = move || mishaps.lock().unwrap().pop().map_or_else(worker, worker_inside);
    let tokenizer = Tokenizer::open(&model, worker).unwrap();
    assert_eq!(decode(&tokenizer, &tokenizer.encode(&[markup("Hello")]).unwrap()), " Hello");
    assert!(matches!(Tokenizer::open(&model, || worker_inside("kill -s KILL $$")), Err(Error::Lost { .. })));
}

#[test]
fn a_replacement_that_finds_another_file_gives_no_tokens() {
    let Some(model) = sentencepiece() else { return };
    let folder = tempfile::tempdir().unwrap();
    let (path, first) = (folder.path().join("model.gguf"), AtomicBool::new(true));
    fs::copy(&model, &path).unwrap();
    let killed_at_a_request = r#""$@" </dev/null; head -c 1 >/dev/null; kill -s KILL $$"#;
    let worker =
        move || if first.swap(false, Ordering::Relaxed) { worker_inside(killed_at_a_request) } else { worker() };
    let tokenizer = Tokenizer::open(&path, worker).unwrap();
    fs::copy(model.with_file_name("ggml-vocab-gpt-2.gguf"), &path).unwrap();
    let error = tokenizer.encode(&[markup("Hello")]).unwrap_err().to_string();
    assert!(error.contains("files have changed"), "{error}");
}

#[test]
fn the_worker_leads_a_process_group_and_ends_with_its_tokenizer() {
    let Some(model) = sentencepiece() else { return };
    let pid_file = tempfile::NamedTempFile::new().unwrap();
    let script = format!(r#"echo $$ >'{}'; exec "$@""#, pid_file.path().display());
    let tokenizer = Tokenizer::open(&model, move || worker_inside(&script)).unwrap();
    let probe = format!("kill -0 -{}", fs::read_to_string(&pid_file).unwrap());
    let group_exists = || Command::new("sh").args(["-c", &probe]).output().unwrap().status.success();
    assert!(group_exists());
    drop(tokenizer);
    assert!(!group_exists());
}

#[test]
fn a_bad_file_gives_one_line_with_the_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "this is no model").unwrap();
    let error = Tokenizer::open(file.path(), worker).err().unwrap().to_string();
    assert!(error.contains("magic") && !error.contains('\n'), "{error}");
    let missing_program = || Command::new("./no-such-worker");
    assert!(matches!(Tokenizer::open(file.path(), missing_program), Err(Error::Spawn(_))));
}
