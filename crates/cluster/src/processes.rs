//! The child processes of a node. Drivers and kernels crash and hang, so only children ever call them.

use futures_util::future::BoxFuture;
use pyrosome_engine::runner::{FromRunner, ToRunner};
use pyrosome_mesh::{Channel, HEARTBEAT, within};
use pyrosome_vocab::Tokenizer;
use serde::de::DeserializeOwned;
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

/// The arguments with which a node starts its own executable: as a runner, as a tokenizer for GGUF files, to
/// measure a device, to list the GPUs, to check a device against known answers, and to time an engine on it.
pub const RUNNER_COMMAND: &str = "internal-runner";
pub const TOKENIZER_COMMAND: &str = "internal-tokenizer";
pub const MEASURE_COMMAND: &str = "internal-measure";
pub const LIST_GPUS_COMMAND: &str = "internal-list-gpus";
pub const CHECK_COMMAND: &str = "internal-check";
pub const TIME_COMMAND: &str = "internal-time";

const MAX_LINE_BYTES: u64 = 1 << 16;

/// The processes that serve a model.
pub(crate) trait Processes: Send + Sync {
    fn spawn_runner(&self, model: &str) -> io::Result<Runner>;
    /// Blocks while it reads.
    fn open_tokenizer(&self, model: &Path) -> Result<Arc<Tokenizer>, pyrosome_vocab::Error>;
}

/// Dropping it kills the process.
pub(crate) struct Runner {
    pub channel: Channel<FromRunner, ToRunner>,
    pub pid: Option<u32>,
    /// Kills and reaps it. Gives how it ended, and the last line of its error output.
    pub kill: BoxFuture<'static, (Option<ExitStatus>, Option<String>)>,
}

/// This program.
pub(crate) struct Executable;

impl Processes for Executable {
    fn spawn_runner(&self, model: &str) -> io::Result<Runner> {
        let (mut child, model) = (start(&mut own_command(RUNNER_COMMAND), Stdio::piped())?, model.to_owned());
        let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all are piped")
        };
        let errors = tokio::spawn(last_line(errors, move |line| tracing::warn!("the runner of {model} says: {line}")));
        let pid = child.id();
        let kill = async move {
            let _ = child.start_kill();
            let status = within(10 * HEARTBEAT, child.wait()).await.ok();
            (status, timeout(HEARTBEAT, errors).await.ok().and_then(Result::ok).flatten())
        };
        Ok(Runner { channel: Channel::new(output, input), pid, kill: Box::pin(kill) })
    }

    fn open_tokenizer(&self, model: &Path) -> Result<Arc<Tokenizer>, pyrosome_vocab::Error> {
        Tokenizer::open(model, || own_command(TOKENIZER_COMMAND).into_std()).map(Arc::new)
    }
}

pub(crate) fn own_command(name: &str) -> Command {
    let mut command = Command::from(pyrosome_probe::own_command());
    command.arg(name);
    command
}

pub(crate) fn start(command: &mut Command, input: Stdio) -> io::Result<Child> {
    // ggml would attach a debugger to print a backtrace when it aborts.
    command.env("GGML_NO_BACKTRACE", "1").stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Its own group keeps Ctrl-C for the node, and makes the kernel end a stopped child whose node died.
    command.process_group(0).kill_on_drop(true).spawn()
}

/// Runs a child to its end, and reads the JSON on its last line. Drivers print lines of their own.
pub(crate) async fn ask_child<T: DeserializeOwned>(command: &mut Command, deadline: Duration) -> Result<T, String> {
    let output = within(deadline, async { start(command, Stdio::null())?.wait_with_output().await });
    let output = output.await.map_err(|error| error.to_string())?;
    let (printed, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let cause = errors.lines().last().unwrap_or("the test ended").trim_start_matches("error: ");
    let answer = printed.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    answer.ok_or_else(|| format!("{cause} ({})", output.status))
}

/// `None` at the end.
pub(crate) async fn next_line(reader: &mut BufReader<impl AsyncRead + Unpin>) -> Option<String> {
    let mut line = Vec::new();
    reader.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok().filter(|&bytes| bytes > 0)?;
    Some(String::from_utf8_lossy(&line).trim().to_owned())
}

/// Shows `each` the lines that are not empty, and gives the last.
pub(crate) async fn last_line(output: impl AsyncRead + Unpin, each: impl Fn(&String)) -> Option<String> {
    let (mut output, mut last) = (BufReader::new(output), None);
    while let Some(line) = next_line(&mut output).await {
        last = Some(line).filter(|line| !line.is_empty()).inspect(&each).or(last);
    }
    last
}
