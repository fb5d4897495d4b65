//! One file per command. Results go to standard output, and progress and logs to standard error.

pub mod bench;
mod bench_comm;
pub mod doctor;
pub mod files;
pub mod instances;
pub mod key;
pub mod logs;
pub mod plan;
pub mod run;
pub mod serve;
pub mod status;

use std::io::Write;

/// Unlike `println!`, this does not panic when the reader has left.
pub fn print(text: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
