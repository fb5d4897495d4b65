//! Hosting one rank: a runner process, relayed to the instance's owner and killed when that relay ends.

use crate::calls::keep_alive;
use crate::files::Need;
use crate::ledger::key_of;
use crate::mesh::Path;
use crate::placing::Draft;
use crate::state::State;
use crate::wire::{Channel, Reader, Writer};
use crate::{Error, Node, RUNNER_COMMAND, size};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pyrosome_engine::GpuSetup;
use pyrosome_engine::runner::{DraftSetup, FromRunner, HEARTBEAT, Join, Setup, ToRunner};
use pyrosome_planner::{GpuShare, PlannedRank};
use pyrosome_store::{LocalModel, ModelName, Stamp};
use serde::{Deserialize, Serialize};
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::Notify;
use tokio::time::{MissedTickBehavior, timeout};

/// How long a new rank waits for ranks that are ending to give their memory back.
const ROOM_DEADLINE: Duration = Duration::from_secs(3);
const MAX_LINE_BYTES: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToHost {
    /// With the node of each rank, since only the host knows the address at which it reaches them.
    Join(Box<Join>, Vec<String>),
    Runner(ToRunner),
    /// The instance is still wanted.
    Alive,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Lodging {
    pub model: ModelName,
    pub need: Need,
    pub draft: Option<Draft>,
    pub epoch: u64,
    pub rank: PlannedRank,
    /// Among how many ranks of this run the node divides its threads.
    pub cpu_sharers: usize,
    /// The names of the known answers that its device must give first.
    pub cases: Vec<String>,
}

pub(crate) struct Hosted {
    pub rank: PlannedRank,
    epoch: u64,
    /// A model has one instance, so a rank of another run of it ends this one.
    replaced: Arc<Notify>,
}

/// Gives memory back to the node when a rank ends.
struct Reservation<'n> {
    node: &'n Node,
    key: String,
    lodging: &'n Lodging,
    replaced: Arc<Notify>,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.node.update(|state| state.hosted.remove(&(self.key.clone(), self.lodging.rank.device().to_owned())));
    }
}

enum Ending {
    OwnerLeft,
    /// The runner has said why itself.
    Explained(FromRunner),
    RunnerLost(io::Error),
    /// The node at the other end may have a better story.
    LinkLost(String),
    Dismissed(&'static str),
}

fn failed(message: impl ToString) -> FromRunner {
    FromRunner::Failed { message: message.to_string(), secondary: false }
}

impl State {
    fn lodge(
        &mut self,
        key: &str,
        Lodging { epoch, rank, .. }: &Lodging,
        replaced: &Arc<Notify>,
    ) -> Result<(), String> {
        let is_earlier = |((other, device), hosted): &(&(String, String), &Hosted)| {
            other == key && (hosted.epoch != *epoch || device == rank.device())
        };
        let earlier: Vec<_> = self.hosted.iter().filter(is_earlier).collect();
        if !earlier.is_empty() {
            earlier.iter().for_each(|(_, hosted)| hosted.replaced.notify_one());
            return Err("its earlier runner does not end".to_owned());
        }
        let own = &self.members.own.profile;
        let on_gpu =
            |gpu: &GpuShare| (gpu.bytes, self.free_gpu_bytes(own, &gpu.name, &[]), format!(" on {}", gpu.name));
        let in_ram = (rank.ram_bytes(), self.free_bytes(own, &[]), String::new());
        if let Some((bytes, free, place)) = rank.gpu.iter().map(on_gpu).chain([in_ram]).find(|pool| pool.0 > pool.1) {
            return Err(format!("it needs {}{place} but has {} free; unload another model", size(bytes), size(free)));
        }
        let hosted = Hosted { rank: rank.clone(), epoch: *epoch, replaced: replaced.clone() };
        self.hosted.insert((key.to_owned(), rank.device().to_owned()), hosted);
        Ok(())
    }
}

impl Node {
    pub(crate) async fn host(&self, owner: &mut Channel, lodging: &Lodging) -> io::Result<()> {
        let prepare = async {
            let cause = |error| match error {
                Error::Files { cause, .. } => cause,
                error => error.to_string(),
            };
            let files = self.rank_files(&lodging.model, &lodging.need, true).await.map_err(cause)?;
            let draft = match &lodging.draft {
                Some(draft) => Some(self.draft_files(draft).await.map_err(cause)?),
                None => None,
            };
            let reservation = self.reserve(lodging).await?;
            self.check_rank(&lodging.rank, &lodging.cases).await?;
            let runner = self.spawn_runner().map_err(|error| format!("its runner cannot be started: {error}"))?;
            Ok::<_, String>((files, draft.unzip(), reservation, runner))
        };
        let last_words = match keep_alive(owner, &FromRunner::Alive, prepare).await? {
            Ok((files, (draft, draft_files), reservation, runner)) => {
                // A worker of libllama opens nothing. Any other rank's files stay held until it ends.
                let weights = files.as_ref().map(|files| files.weights.clone()).unwrap_or_default();
                let stamps = files.iter().chain(&draft_files).map(|files| files.stamp.clone()).collect();
                self.supervise(runner, owner, weights, draft, stamps, &reservation).await
            }
            Err(cause) => Some(failed(cause)),
        };
        match last_words {
            Some(message) => owner.writer.send(&message).await,
            None => Ok(()),
        }
    }

    async fn reserve<'n>(&'n self, lodging: &'n Lodging) -> Result<Reservation<'n>, String> {
        let (key, replaced, mut changes) = (key_of(&lodging.model), Arc::new(Notify::new()), self.changes());
        let deadline = tokio::time::Instant::now() + ROOM_DEADLINE;
        loop {
            let attempt = self.update(|state| state.lodge(&key, lodging, &replaced));
            if attempt.is_ok() || tokio::time::timeout_at(deadline, changes.changed()).await.is_err() {
                return attempt.map(|()| Reservation { node: self, key, lodging, replaced });
            }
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
    async fn supervise(
        &self,
        mut runner: Child,
        owner: &mut Channel,
        files: LocalModel,
        draft: Option<DraftSetup>,
        stamps: Vec<Stamp>,
        reservation: &Reservation<'_>,
    ) -> Option<FromRunner> {
        let (mut input, output) = (Writer::new(runner.stdin.take()?), Reader::new(runner.stdout.take()?));
        let errors = tokio::spawn(log_errors(runner.stderr.take()?, reservation.key.clone()));
        let (config, LocalModel { path, quantize }) = (&self.0.config, files);
        let (listen, interfaces) = (self.listen_address().ip(), self.twin_interfaces());
        let Lodging { rank, cpu_sharers, .. } = reservation.lodging;
        let gpu = rank.gpu.clone().map(|GpuShare { name, ram_expert_layers, .. }| GpuSetup { name, ram_expert_layers });
        let threads = (config.threads / cpu_sharers.max(&1)).max(1);
        let setup = Setup { path, quantize, threads, gpu, draft, key: config.key.clone(), listen, interfaces };
        // If this fails the runner is dead, which its output shows next.
        let _ = input.send(&setup).await;

        owner.reader.expect_heartbeats();
        let ending = tokio::select! {
            ending = relay_up(self, output, &mut owner.writer, stamps) => ending,
            ending = self.relay_down(&mut owner.reader, input, runner.id()) => ending,
            () = self.leaving() => Ending::Dismissed("the node was stopped"),
            () = reservation.replaced.notified() => Ending::Dismissed("another instance of the model took its place"),
        };
        let _ = runner.start_kill();
        let status = timeout(10 * HEARTBEAT, runner.wait()).await.ok().and_then(Result::ok);
        let last_words = match ending {
            Ending::OwnerLeft => None,
            Ending::Explained(message) => Some(message),
            Ending::Dismissed(cause) => Some(failed(cause)),
            Ending::LinkLost(message) => Some(FromRunner::Failed { message, secondary: true }),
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
        };
        if let Some(FromRunner::Failed { message, .. }) = &last_words {
            tracing::warn!("a rank of {} ended: {message}", reservation.key);
        }
        last_words
    }

    async fn relay_down(&self, owner: &mut Reader, mut runner: Writer, pid: Option<u32>) -> Ending {
        // A cable that the node knows to be dead need not wait for the ranks to find out.
        let mut losses = FuturesUnordered::new();
        let loss =
            async |path: Arc<Path>| format!("its link to node {} was lost ({})", path.peer.name, path.closed().await);
        loop {
            let message = tokio::select! {
                message = owner.receive() => message,
                Some(cause) = losses.next() => return Ending::LinkLost(cause),
            };
            let command = match message {
                Ok(ToHost::Alive) => continue,
                Ok(ToHost::Runner(command)) => command,
                Ok(ToHost::Join(mut join, nodes)) => {
                    match self.route(&nodes[..join.rank.min(nodes.len())], &mut join.addresses, &mut join.interfaces) {
                        Ok(paths) => losses.extend(paths.into_iter().map(loss)),
                        Err(cause) => return Ending::LinkLost(cause),
                    }
                    join.no_rdma = self.no_rdma(&nodes).filter(|_| join.transport.is_none());
                    if let Some((pid, (part, whole))) = pid.zip(self.share_of_cores(&nodes, join.rank)) {
                        pyrosome_probe::confine(pid, part, whole);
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
async fn relay_up(node: &Node, mut runner: Reader, owner: &mut Writer, stamps: Vec<Stamp>) -> Ending {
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
        if let FromRunner::Ready(_) = message
            && let Err(error) = node.check_unchanged(stamps.clone()).await
        {
            return Ending::Explained(failed(error));
        }
        if let FromRunner::Failed { .. } = message {
            return Ending::Explained(message);
        }
        if owner.send(&message).await.is_err() {
            return Ending::OwnerLeft;
        }
    }
}

/// Copies a runner's error output to the log, and gives its last line.
async fn log_errors(errors: ChildStderr, model: String) -> Option<String> {
    let (mut errors, mut line, mut last) = (BufReader::new(errors), Vec::new(), None);
    while let Ok(1..) = (&mut errors).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        let text = String::from_utf8_lossy(&line).trim().to_owned();
        if !text.is_empty() {
            tracing::warn!("the runner of {model} says: {text}");
            last = Some(text);
        }
        line.clear();
    }
    last
}
