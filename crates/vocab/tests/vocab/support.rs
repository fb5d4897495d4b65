//! Reference files and the worker process of a GGUF tokenizer.

use std::path::PathBuf;
use std::process::Command;
use std::{env, process};

/// The folder of reference models and tools that `scripts/test` prepares.
pub fn peers() -> Option<PathBuf> {
    let folder = env::var_os("PYROSOME_PEERS");
    if folder.is_none() {
        eprintln!("skipped: PYROSOME_PEERS is not set; run scripts/test");
    }
    folder.map(PathBuf::from)
}

/// Runs `serve` in a copy of this program, whose harness takes the model's path for one more test name.
pub fn worker() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--ignored", "--nocapture", "support::serve"]).env("TOKENIZER_WORKER", "1");
    command
}

#[test]
#[ignore = "the body of a worker process"]
fn serve() {
    if env::var_os("TOKENIZER_WORKER").is_some() {
        let result = pyrosome_vocab::serve_worker(env::args_os().next_back().unwrap().as_ref());
        process::exit(result.inspect_err(|error| eprintln!("{error}")).is_err().into());
    }
}
