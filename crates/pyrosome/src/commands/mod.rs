//! One file per command. Results go to standard output, and progress and logs to standard error.

pub mod bench;
mod bench_comm;
pub mod check;
pub mod doctor;
pub mod files;
pub mod instances;
pub mod key;
pub mod list;
pub mod logs;
pub mod plan;
pub mod ps;
pub mod run;
pub mod search;
pub mod serve;
pub mod service;
pub mod show;
pub mod status;

use std::io::Write;

/// Unlike `println!`, this does not panic when the reader has left.
pub fn print(text: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// A line on standard error. Unlike `eprintln!`, this does not panic when the reader has left.
pub fn note(text: impl std::fmt::Display) {
    let _ = crate::stderr::Stderr.write_all(format!("{text}\n").as_bytes());
}

pub fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let all = <crate::args::Cli as clap::CommandFactory>::command();
    // The generator would offer hidden commands too.
    let visible = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let (mut command, mut script) = (clap::Command::new("pyrosome").subcommands(visible), Vec::new());
    clap_complete::generate(shell, &mut command, "pyrosome", &mut script);
    print(String::from_utf8(script)?)
}
