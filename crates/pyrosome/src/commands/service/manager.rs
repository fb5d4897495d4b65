//! What systemd and launchd have in common.

use anyhow::{Context, Result, anyhow, bail};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;
use tokio::time::timeout;

/// In a comment of each unit, by which it is known to be ours.
pub const NOTICE: &str = "Written by `pyrosome service install`, which replaces it. Settings go into config.toml.";
/// Longer than a node takes to hand its work over and stop.
pub const STOP_SECONDS: u64 = 30;
const COMMAND_DEADLINE: Duration = Duration::from_secs(2 * STOP_SECONDS);

/// It runs `program serve`.
pub struct Service {
    pub program: String,
    pub variables: Vec<(&'static str, String)>,
}

pub trait Manager {
    /// Of the unit's file.
    fn path(&self) -> &Path;

    fn unit(&self, service: &Service) -> Result<String>;

    /// What shows a user the node's log.
    fn log_command(&self) -> String;

    /// An error if the manager cannot be reached.
    async fn is_running(&self) -> Result<bool>;

    /// Starts the unit as it is written now, in place of any earlier one, and has it start with the machine.
    async fn start(&self) -> Result<()>;

    /// Returns once the node has ended.
    async fn stop(&self) -> Result<()>;

    /// Undoes the rest of `start`, once the file is gone.
    async fn forget(&self) -> Result<()> {
        Ok(())
    }
}

/// Neither format can hold every byte of a path.
pub fn text(value: impl AsRef<OsStr>) -> Result<String> {
    let value = value.as_ref();
    let text = value.to_str().filter(|text| !text.contains(char::is_control));
    Ok(text.with_context(|| format!("a unit cannot hold {value:?}; use UTF-8 without control characters"))?.to_owned())
}

pub fn home_folder() -> Result<PathBuf> {
    std::env::home_dir().context("there is no home folder; set HOME")
}

/// Gives what the command printed.
pub async fn run(words: &[&str]) -> Result<String> {
    let shown = words.join(" ");
    let output = Command::new(words[0]).args(&words[1..]).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = timeout(COMMAND_DEADLINE, output).await.map_err(|_| anyhow!("`{shown}` did not end"))?;
    let output = output.with_context(|| format!("`{}` cannot be run", words[0]))?;
    if !output.status.success() {
        let said = Vec::from_iter(String::from_utf8_lossy(&output.stderr).split_whitespace().map(str::to_owned));
        bail!("`{shown}` failed ({}): {}", output.status, said.join(" "));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub async fn user_id() -> Result<String> {
    run(&["id", "-u"]).await
}
