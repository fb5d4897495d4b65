//! Hosting one rank: a runner process, relayed to the instance's owner and killed when that relay ends.

use crate::calls::keep_alive;
use crate::wire::{Channel, Reader, Writer};
use crate::{Error, Node, RUNNER_COMMAND, size};
use pyrosome_engine::runner::{FromRunner, HEARTBEAT, Join, Setup, ToRunner};
use pyrosome_store::{LocalModel, ModelName};
use serde::{Deserialize, Serialize};
use std::io;
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::{MissedTickBehavior, timeout};

const MAX_LINE_BYTES: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToHost {
    /// With the node of each rank, since only the host knows the address at which it reaches them.
    Join(Box<Join>, Vec<String>),
    Runner(ToRunner),
    /// The instance is still wanted.
    Alive,
}

/// Gives memory back to the node when a rank ends.
struct Reservation<'n>(&'n Node, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.0.hosted.send_modify(|hosted| *hosted = (hosted.0 - 1, hosted.1 - self.1));
    }
}

enum Ending {
    OwnerLeft,
    /// The runner has said why itself.
    Explained,
    RunnerLost(io::Error),
    NodeStopping,
}

fn failed(message: impl ToString) -> FromRunner {
    FromRunner::Failed { message: message.to_string(), secondary: false }
}

impl Node {
    pub(crate) async fn host(
        &self,
        owner: &mut Channel,
        model: &ModelName,
        download: bool,
        bytes: u64,
    ) -> io::Result<()> {
        let files = match keep_alive(owner, &FromRunner::Alive, self.locate(model, download)).await? {
            Ok(Some(files)) => files,
            Ok(None) => return owner.writer.send(&failed("it does not have the model's files")).await,
            Err(Error::Files { cause, .. }) => return owner.writer.send(&failed(cause)).await,
            Err(error) => return owner.writer.send(&failed(error)).await,
        };
        let free = self.free_bytes();
        if bytes > free {
            let message = format!("it needs {} but has {} free; unload another model", size(bytes), size(free));
            return owner.writer.send(&failed(message)).await;
        }
        self.0.hosted.send_modify(|hosted| *hosted = (hosted.0 + 1, hosted.1 + bytes));
        let _reservation = Reservation(self, bytes);
        let last_words = match self.spawn_runner() {
            Ok(runner) => self.supervise(runner, owner, files).await,
            Err(error) => Some(failed(format!("its runner cannot be started: {error}"))),
        };
        match last_words {
            Some(message) => owner.writer.send(&message).await,
            None => Ok(()),
        }
    }

    fn spawn_runner(&self) -> io::Result<Child> {
        let mut command = Command::new(&self.0.config.executable);
        command.arg(RUNNER_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // ggml would attach a debugger to print a backtrace when it aborts.
        command.env("GGML_NO_BACKTRACE", "1");
        // Its own group keeps Ctrl-C for the node, and makes the kernel end a stopped runner whose node died.
        command.process_group(0).kill_on_drop(true).spawn()
    }

    /// Relays until something ends, and reaps the runner. Gives what the owner has yet to be told.
    async fn supervise(&self, mut runner: Child, owner: &mut Channel, files: LocalModel) -> Option<FromRunner> {
        let (mut input, output) = (Writer::new(runner.stdin.take()?), Reader::new(runner.stdout.take()?));
        let errors = tokio::spawn(log_errors(runner.stderr.take()?));
        let (config, LocalModel { path, quantize }) = (&self.0.config, files);
        let setup =
            Setup { path, quantize, threads: config.threads, key: config.key.clone(), listen: self.0.listen.ip() };
        // If this fails the runner is dead, which its output shows next.
        let _ = input.send(&setup).await;

        owner.reader.expect_heartbeats();
        let mut stopping = self.0.stopping.subscribe();
        let ending = tokio::select! {
            ending = relay_up(output, &mut owner.writer) => ending,
            ending = self.relay_down(&mut owner.reader, input) => ending,
            _ = stopping.wait_for(|&stopping| stopping) => Ending::NodeStopping,
        };
        let _ = runner.start_kill();
        let status = timeout(10 * HEARTBEAT, runner.wait()).await.ok().and_then(Result::ok);
        match ending {
            Ending::OwnerLeft | Ending::Explained => None,
            Ending::NodeStopping => Some(failed("the node was stopped")),
            Ending::RunnerLost(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                Some(failed(format!("its runner froze ({error}) and was killed")))
            }
            Ending::RunnerLost(_) => {
                let last_line = timeout(HEARTBEAT, errors).await.ok().and_then(Result::ok).flatten();
                let how = status.map_or_else(String::new, |status| format!(" ({status})"));
                let message =
                    format!("its runner ended{how}{}", last_line.map_or_else(String::new, |line| format!(": {line}")));
                Some(FromRunner::Failed { message, secondary: status.is_some_and(|status| status.success()) })
            }
        }
    }

    async fn relay_down(&self, owner: &mut Reader, mut runner: Writer) -> Ending {
        loop {
            let command = match owner.receive().await {
                Ok(ToHost::Alive) => continue,
                Ok(ToHost::Runner(command)) => command,
                Ok(ToHost::Join(mut join, nodes)) => {
                    for (address, node) in join.addresses.iter_mut().zip(&nodes) {
                        let port = address.port();
                        *address = self.address_of(node).unwrap_or(*address);
                        address.set_port(port);
                    }
                    ToRunner::Join(join)
                }
                Err(_) => return Ending::OwnerLeft,
            };
            // A runner that cannot be written to is dead or frozen, and the other direction says which.
            let _ = runner.send(&command).await;
        }
    }
}

/// The heartbeats that go up are this node's own, so that the owner can tell a frozen runner from a lost node.
async fn relay_up(mut runner: Reader, owner: &mut Writer) -> Ending {
    let mut beats = tokio::time::interval(HEARTBEAT);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            message = runner.receive() => match message {
                Ok(FromRunner::Alive) => continue,
                Ok(message) => message,
                Err(error) => return Ending::RunnerLost(error),
            },
            _ = beats.tick() => FromRunner::Alive,
        };
        if owner.send(&message).await.is_err() {
            return Ending::OwnerLeft;
        }
        if matches!(message, FromRunner::Failed { .. }) {
            return Ending::Explained;
        }
    }
}

/// Copies a runner's error output to the log, and gives its last line.
async fn log_errors(errors: ChildStderr) -> Option<String> {
    let (mut errors, mut line, mut last) = (BufReader::new(errors), Vec::new(), None);
    while let Ok(1..) = (&mut errors).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        let text = String::from_utf8_lossy(&line).trim().to_owned();
        if !text.is_empty() {
            tracing::warn!("runner: {text}");
            last = Some(text);
        }
        line.clear();
    }
    last
}
