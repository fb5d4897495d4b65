//! Hosting one rank: a runner process, relayed to the instance's owner and killed when that relay ends.

use super::draft::Draft;
use crate::devices::{CPU, Devices, Hardware, Rendezvous, Reserved, free_bytes};
use crate::error::{Error, call};
use crate::files::{Files, RankSource, key_of};
use crate::processes::{Processes, Runner};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pyrosome_engine::GpuSetup;
use pyrosome_engine::runner::{DraftSetup, FromRunner, Join, Setup, ToRunner};
use pyrosome_mesh::{Callee, Channel, HEARTBEAT, Mesh, Path, Reader, Reply, SILENCE, Writer, lock, within};
use pyrosome_planner::{GpuShare, PlannedRank, size};
use pyrosome_store::{LocalModel, ModelName, RankFiles, Stamp};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, MissedTickBehavior, timeout_at};

/// How long a new rank waits for ranks that are ending to give their memory back.
const ROOM_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub(crate) enum ToHost {
    /// With the node of each rank, since only the host knows the address at which it reaches them.
    Join(Box<Join>, Vec<String>),
    Runner(ToRunner),
    /// The instance is still wanted.
    Alive,
}

/// Starts a runner, which lives as long as the call does.
#[derive(Serialize, Deserialize)]
pub(crate) struct HostRank {
    pub model: ModelName,
    pub need: RankSource,
    pub draft: Option<Draft>,
    pub epoch: u64,
    pub rank: PlannedRank,
    /// Among how many ranks of this run the node divides its threads.
    pub cpu_sharers: usize,
    /// The names of the known answers that its device must give first.
    pub cases: Vec<String>,
}
call!(HostRank => FromRunner, ToHost);

struct Hosted {
    rank: PlannedRank,
    epoch: u64,
    /// A model has one instance, so a rank of another run of it ends this one.
    replaced: Arc<Notify>,
}

/// Gives memory back to the node when a rank ends.
struct Reservation<'h> {
    host: &'h Host,
    key: (String, String),
    replaced: Arc<Notify>,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut hosted = lock(&self.host.hosted);
        hosted.remove(&self.key);
        self.host.publish(&hosted);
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

pub(crate) struct Host {
    mesh: Arc<Mesh>,
    files: Arc<Files>,
    devices: Arc<Devices>,
    rendezvous: Arc<Rendezvous>,
    processes: Arc<dyn Processes>,
    /// By record key and device: the ranks that live here.
    hosted: Mutex<BTreeMap<(String, String), Hosted>>,
}

impl Host {
    pub fn new(
        files: Arc<Files>,
        devices: Arc<Devices>,
        rendezvous: Arc<Rendezvous>,
        processes: Arc<dyn Processes>,
    ) -> Arc<Self> {
        let mesh = rendezvous.mesh.clone();
        let host = Arc::new(Self { mesh, files, devices, rendezvous, processes, hosted: Mutex::default() });
        host.mesh.serve_stream(&host, Self::host);
        host
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.hosted).is_empty()
    }

    fn publish(&self, hosted: &BTreeMap<(String, String), Hosted>) {
        let mut reserved = Reserved::default();
        for ((key, _), Hosted { rank, .. }) in hosted {
            for (device, bytes) in rank.gpu.iter().map(|gpu| (&*gpu.name, gpu.bytes)).chain([(CPU, rank.ram_bytes())]) {
                *reserved.0.entry(device.to_owned()).or_default().entry(key.clone()).or_default() += bytes;
            }
        }
        self.mesh.publish(reserved);
    }

    fn try_reserve(&self, HostRank { model, epoch, rank, .. }: &HostRank) -> Result<Reservation<'_>, String> {
        let (mut hosted, key) = (lock(&self.hosted), (key_of(model), rank.device().to_owned()));
        let earlier =
            hosted.iter().filter(|(other, hosted)| other.0 == key.0 && (hosted.epoch != *epoch || other.1 == key.1));
        if earlier.inspect(|(_, hosted)| hosted.replaced.notify_one()).count() > 0 {
            return Err("its earlier runner does not end".to_owned());
        }
        let members = self.mesh.members();
        let on_gpu = rank.gpu.iter().map(|gpu| (&*gpu.name, gpu.bytes, format!(" on {}", gpu.name)));
        for (device, bytes, place) in on_gpu.chain([(CPU, rank.ram_bytes(), String::new())]) {
            let free = free_bytes(&members, &members.own, device, &[]);
            if bytes > free {
                return Err(format!(
                    "it needs {}{place} but has {} free; unload another model",
                    size(bytes),
                    size(free)
                ));
            }
        }
        let replaced = Arc::new(Notify::new());
        hosted.insert(key.clone(), Hosted { rank: rank.clone(), epoch: *epoch, replaced: replaced.clone() });
        self.publish(&hosted);
        Ok(Reservation { host: self, key, replaced })
    }

    async fn reserve(&self, call: &HostRank) -> Result<Reservation<'_>, String> {
        let room = timeout_at(Instant::now() + ROOM_DEADLINE, self.mesh.wait_for(|| self.try_reserve(call).ok())).await;
        room.or_else(|_| self.try_reserve(call))
    }

    /// What the runner is to load, and its files. They stay held until it ends. A worker of libllama opens none.
    async fn setup(&self, call: &HostRank) -> Result<(Setup, Vec<RankFiles>), Error> {
        let (mut files, mut draft) =
            (Vec::from_iter(self.files.rank_files(&call.model, &call.need, true).await?), None);
        let LocalModel { path, quantize } = files.first().map(|files| files.weights.clone()).unwrap_or_default();
        if let Some(Draft { name, config, .. }) = call.draft.clone() {
            let held = self.files.whole_files(name).await?;
            draft =
                Some(DraftSetup { path: held.weights.path.clone(), quantize: held.weights.quantize.clone(), config });
            files.push(held);
        }
        let gpu =
            call.rank.gpu.clone().map(|GpuShare { name, ram_expert_layers, .. }| GpuSetup { name, ram_expert_layers });
        let threads = (self.mesh.members().own.section::<Hardware>().threads / call.cpu_sharers.max(1)).max(1);
        let (key, listen, interfaces) =
            (self.rendezvous.key.clone(), self.mesh.profile.listen.ip(), self.mesh.twin_interfaces());
        Ok((Setup { path, quantize, threads, gpu, draft, key, listen, interfaces }, files))
    }

    async fn host(self: Arc<Self>, call: HostRank, mut owner: Callee<HostRank>) -> io::Result<()> {
        let prepare = async {
            let (setup, files) = self.setup(&call).await.map_err(|error| match error {
                Error::Files { cause, .. } => cause,
                error => error.to_string(),
            })?;
            let reservation = self.reserve(&call).await?;
            self.devices.check_rank(&call.rank, &call.cases).await?;
            let runner = self.processes.spawn_runner(&reservation.key.0);
            let mut runner = runner.map_err(|error| format!("its runner cannot be started: {error}"))?;
            // If this fails the runner is dead, which its output shows next.
            let _ = within(SILENCE, runner.channel.writer.send_first(&setup)).await;
            Ok::<_, String>((files, reservation, runner))
        };
        let last_message = match owner.keep_alive(prepare).await? {
            Ok((files, reservation, runner)) => self.supervise(runner, &mut owner, &files, &reservation).await,
            Err(cause) => Some(failed(cause)),
        };
        match last_message {
            Some(message) => owner.writer.send(&Some(Ok(message))).await,
            None => Ok(()),
        }
    }

    /// Relays until something ends, and reaps the runner. Gives what the owner has yet to be told.
    async fn supervise(
        &self,
        Runner { channel: Channel { reader: output, writer: input }, pid, kill }: Runner,
        owner: &mut Callee<HostRank>,
        files: &[RankFiles],
        reservation: &Reservation<'_>,
    ) -> Option<FromRunner> {
        let stamps = files.iter().map(|files| files.stamp.clone()).collect();
        owner.reader.expect_heartbeats();
        let ending = tokio::select! {
            biased;
            replaced = self.mesh.unless_leaving(reservation.replaced.notified()) => {
                Ending::Dismissed(replaced.map_or("the node was stopped", |()| "another instance of the model took its place"))
            }
            ending = self.relay_up(output, &mut owner.writer, stamps) => ending,
            ending = self.relay_down(&mut owner.reader, input, pid) => ending,
        };
        let (status, last_line) = kill.await;
        let last_message = match ending {
            Ending::OwnerLeft => None,
            Ending::Explained(message) => Some(message),
            Ending::Dismissed(cause) => Some(failed(cause)),
            Ending::LinkLost(message) => Some(FromRunner::Failed { message, secondary: true }),
            Ending::RunnerLost(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                Some(failed(format!("its runner froze ({error}) and was killed")))
            }
            Ending::RunnerLost(_) => {
                let how = status.map_or_else(String::new, |status| format!(" ({status})"));
                let message =
                    format!("its runner ended{how}{}", last_line.map_or_else(String::new, |line| format!(": {line}")));
                Some(FromRunner::Failed { message, secondary: status.is_some_and(|status| status.success()) })
            }
        };
        if let Some(FromRunner::Failed { message, .. }) = &last_message {
            tracing::warn!("a rank of {} ended: {message}", reservation.key.0);
        }
        last_message
    }

    async fn relay_down(&self, owner: &mut Reader<ToHost>, mut runner: Writer<ToRunner>, pid: Option<u32>) -> Ending {
        // A cable that the node knows to be dead need not wait for the ranks to find out.
        let mut losses = FuturesUnordered::new();
        let loss =
            async |path: Arc<Path>| format!("its link to node {} was lost ({})", path.peer.name, path.closed().await);
        loop {
            let message = tokio::select! {
                biased;
                message = owner.receive() => message,
                Some(cause) = losses.next() => return Ending::LinkLost(cause),
            };
            let command = match message {
                Ok(ToHost::Alive) => continue,
                Ok(ToHost::Runner(command)) => command,
                Ok(ToHost::Join(mut join, nodes)) => {
                    match self.rendezvous.route(
                        &nodes[..join.rank.min(nodes.len())],
                        &mut join.addresses,
                        &mut join.interfaces,
                    ) {
                        Ok(paths) => losses.extend(paths.into_iter().map(loss)),
                        Err(cause) => return Ending::LinkLost(cause),
                    }
                    join.no_rdma = self.rendezvous.no_rdma(&nodes).filter(|_| join.transport.is_none());
                    if let Some((pid, (part, whole))) = pid.zip(self.rendezvous.share_of_cores(&nodes, join.rank)) {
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

    /// The heartbeats that go up are this node's own, so that the owner can tell a frozen runner from a lost node.
    async fn relay_up(
        &self,
        mut runner: Reader<FromRunner>,
        owner: &mut Writer<Reply<HostRank>>,
        stamps: Vec<Stamp>,
    ) -> Ending {
        let mut beats = tokio::time::interval(HEARTBEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let message = tokio::select! {
                biased;
                message = runner.receive() => match message {
                    Ok(FromRunner::Alive) => continue,
                    Ok(message) => Some(message),
                    Err(error) => return Ending::RunnerLost(error),
                },
                _ = beats.tick() => None,
            };
            if let Some(FromRunner::Ready(_)) = message
                && let Err(error) = self.files.check_unchanged(stamps.clone()).await
            {
                return Ending::Explained(failed(error));
            }
            if let Some(message @ FromRunner::Failed { .. }) = message {
                return Ending::Explained(message);
            }
            if owner.send(&message.map(Ok)).await.is_err() {
                return Ending::OwnerLeft;
            }
        }
    }
}
