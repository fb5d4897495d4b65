//! The child processes of a node. Drivers and kernels crash and hang, so only children ever call them.

use futures_util::FutureExt;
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
use tokio::process::{ChildStdout, Command};
use tokio::task::JoinHandle;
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
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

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
        let (mut command, model) = (own_command(RUNNER_COMMAND), model.to_owned());
        let log = move |line: &String| tracing::warn!("the runner of {model} says: {line}");
        let (mut child, output) = Child::start(&mut command, Stdio::piped(), log)?;
        let (input, pid) = (child.process.stdin.take().expect("it is piped"), child.process.id());
        let kill = async move {
            let _ = child.process.start_kill();
            child.wait().await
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

/// Dropping it kills the process.
pub(crate) struct Child {
    process: tokio::process::Child,
    last_error: JoinHandle<Option<String>>,
}

type Output = BufReader<ChildStdout>;

impl Child {
    /// `log` sees the lines of its error output that are not empty.
    pub fn start(
        command: &mut Command,
        input: Stdio,
        log: impl Fn(&String) + Send + 'static,
    ) -> io::Result<(Self, Output)> {
        // ggml would attach a debugger to print a backtrace when it aborts.
        command.env("GGML_NO_BACKTRACE", "1").stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Its own group keeps Ctrl-C for the node, and makes the kernel end a stopped child whose node died.
        let mut process = command.process_group(0).kill_on_drop(true).spawn()?;
        let (output, errors) = process.stdout.take().zip(process.stderr.take()).expect("both are piped");
        let last_error = tokio::spawn(async move {
            let (mut errors, mut last) = (BufReader::new(errors), None);
            while let Some(line) = next_line(&mut errors).await {
                last = Some(line).filter(|line| !line.is_empty()).inspect(&log).or(last);
            }
            last
        });
        Ok((Self { process, last_error }, BufReader::new(output)))
    }

    /// How it ended, and the last line of its error output. A GPU has its memory back by then.
    pub async fn wait(mut self) -> (Option<ExitStatus>, Option<String>) {
        let status = within(EXIT_DEADLINE, self.process.wait()).await.ok();
        (status, timeout(HEARTBEAT, self.last_error).await.ok().and_then(Result::ok).flatten())
    }
}

/// The next line that is a `T` in JSON, or `None` at the end. Drivers print lines of their own.
pub(crate) async fn next_answer<T: DeserializeOwned>(output: &mut Output) -> Option<T> {
    loop {
        if let Ok(answer) = serde_json::from_str(&next_line(output).await?) {
            return Some(answer);
        }
    }
}

/// Runs a child for its one answer.
pub(crate) async fn ask_child<T: DeserializeOwned>(command: &mut Command, deadline: Duration) -> Result<T, String> {
    let (child, mut output) = Child::start(command, Stdio::null(), |_| ()).map_err(|error| error.to_string())?;
    let answer = within(deadline, next_answer(&mut output).map(Ok)).await.map_err(|error| error.to_string())?;
    let (status, last_error) = child.wait().await;
    let cause = last_error.as_deref().unwrap_or("the test ended").trim_start_matches("error: ");
    answer.ok_or_else(|| status.map_or_else(|| cause.to_owned(), |status| format!("{cause} ({status})")))
}

/// `None` at the end.
async fn next_line(reader: &mut BufReader<impl AsyncRead + Unpin>) -> Option<String> {
    let mut line = Vec::new();
    reader.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok().filter(|&bytes| bytes > 0)?;
    Some(String::from_utf8_lossy(&line).trim().to_owned())
}
