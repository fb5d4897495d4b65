//! Finds the commit that `--version` shows, and lets the program load ggml's modules.

use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn main() {
    let arguments = std::env::var("DEP_PYROSOME_ENGINE_LINK_ARGS").unwrap_or_default();
    arguments.split_terminator('\t').for_each(|argument| println!("cargo::rustc-link-arg-bins={argument}"));

    println!("cargo::rerun-if-env-changed=PYROSOME_COMMIT");
    // Unpacked source may lie inside some other repository.
    let is_tracked = git(&["ls-files", "--error-unmatch", "build.rs"]).is_some();
    let moves = git(&["rev-parse", "--path-format=absolute", "--git-path", "logs/HEAD"]);
    if let Some(moves) = moves.filter(|path| is_tracked && std::path::Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={moves}");
    }
    let found = || git(&["rev-parse", "--short=12", "HEAD"]).filter(|_| is_tracked);
    let commit = std::env::var("PYROSOME_COMMIT").ok().or_else(found);
    println!("cargo::rustc-env=COMMIT={}", commit.as_deref().unwrap_or("unknown commit"));
}
