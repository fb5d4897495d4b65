//! Hosting one rank for one run: a runner, new or kept from an earlier run, is relayed to the instance's owner.

use super::draft::Draft;
use super::registry::Registry;
use super::reservation::{Claim, Reservation, Reservations, Shard};
use crate::devices::{Devices, Hardware, Rendezvous};
use crate::error::{Error, call};
use crate::files::{Files, RankSource, key_of};
use crate::processes::{Processes, Runner};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pyrosome_engine::runner::{Blame, DraftSetup, FromRunner, Join, Setup, ToRunner};
use pyrosome_engine::{GpuSetup, RankConfig};
use pyrosome_mesh::{Callee, Channel, HEARTBEAT, Mesh, Path, Reader, Reply, SILENCE, Writer, spawn, within};
use pyrosome_planner::{GpuShare, PlannedRank};
use pyrosome_store::{LocalModel, ModelName, RankFiles, Stamp};
use serde::{Deserialize, Serialize};
use std::io;
use std::sync::Arc;
use tokio::time::MissedTickBehavior;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToHost {
    /// With the node of each rank, since only the host knows the address at which it reaches them.
    Join(Box<Join>, Vec<String>),
    Runner(ToRunner),
    /// The instance is still wanted.
    Alive,
}

/// Gives the caller a runner for as long as the call lasts.
#[derive(Serialize, Deserialize)]
pub(crate) struct HostRank {
    pub model: ModelName,
    pub need: RankSource,
    pub draft: Option<Draft>,
    pub epoch: u64,
    pub index: usize,
    pub config: RankConfig,
    pub rank: PlannedRank,
    /// Among how many ranks of this run the node divides its threads.
    pub cpu_sharers: usize,
    /// The names of the known answers that its device must give first.
    pub cases: Vec<String>,
}
call!(HostRank => FromRunner, ToHost);

enum Ending {
    OwnerLeft,
    Failed(String, Blame),
    RunnerLost(io::Error),
    /// A model has one instance, so a rank of another run of it ends this one.
    Claimed(Claim),
}

pub(crate) struct Host {
    mesh: Arc<Mesh>,
    files: Arc<Files>,
    devices: Arc<Devices>,
    rendezvous: Arc<Rendezvous>,
    processes: Arc<dyn Processes>,
    reservations: Arc<Reservations>,
}

impl Host {
    pub fn new(
        registry: Arc<Registry>,
        files: Arc<Files>,
        devices: Arc<Devices>,
        rendezvous: Arc<Rendezvous>,
        processes: Arc<dyn Processes>,
    ) -> Arc<Self> {
        let (mesh, reservations) = (rendezvous.mesh.clone(), Reservations::new(registry, files.clone()));
        let host = Arc::new(Self { mesh, files, devices, rendezvous, processes, reservations });
        host.mesh.serve_stream(&host, Self::host);
        host
    }

    pub fn is_empty(&self) -> bool {
        self.reservations.is_empty()
    }

    /// What the runner is to load, and its files. They stay held until its run ends. A worker of libllama opens none.
    async fn shard(&self, call: &HostRank) -> Result<(Shard, Vec<RankFiles>), Error> {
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
        let (key, listen) = (self.rendezvous.key.clone(), self.mesh.profile.listen.ip());
        let setup =
            Setup { rank: call.index, config: call.config.clone(), path, quantize, threads, gpu, draft, key, listen };
        Ok((Shard { setup, stamps: files.iter().map(|files| files.stamp.clone()).collect() }, files))
    }

    async fn start_runner(&self, call: &HostRank, setup: &Setup) -> Result<Runner, String> {
        self.devices.check_rank(&call.rank, &call.cases).await?;
        let runner = self.processes.spawn_runner(&key_of(&call.model));
        let mut runner = runner.map_err(|error| format!("its runner cannot be started: {error}"))?;
        // If this fails the runner is dead, which its output shows next.
        let _ = within(SILENCE, runner.channel.writer.send_first(setup)).await;
        Ok(runner)
    }

    async fn host(self: Arc<Self>, call: HostRank, mut owner: Callee<HostRank>) -> io::Result<()> {
        let prepare = async {
            let (shard, files) = self.shard(&call).await.map_err(|error| match error {
                Error::Files { cause, .. } => cause,
                error => error.to_string(),
            })?;
            let (reservation, kept) =
                self.reservations.reserve(key_of(&call.model), call.epoch, &call.rank, &shard).await?;
            let (runner, can_relink) = match kept {
                Some(runner) => (runner, true),
                None => (self.start_runner(&call, &shard.setup).await?, false),
            };
            Ok((files, runner, can_relink, shard, reservation))
        };
        let failure = match owner.keep_alive(prepare).await? {
            Ok((_files, runner, can_relink, shard, reservation)) => {
                self.supervise(runner, can_relink, shard, reservation, &mut owner).await
            }
            Err(cause) => Some((cause, Blame::Rank)),
        };
        match failure {
            Some((message, blame)) => owner.writer.send(&Some(Ok(FromRunner::Failed { message, blame }))).await,
            None => Ok(()),
        }
    }

    /// Relays until something ends, and keeps or reaps the runner. Gives what the owner has yet to be told.
    async fn supervise(
        &self,
        mut runner: Runner,
        mut can_relink: bool,
        shard: Shard,
        mut reservation: Reservation,
        owner: &mut Callee<HostRank>,
    ) -> Option<(String, Blame)> {
        let Channel { reader: output, writer: input } = &mut runner.channel;
        owner.reader.expect_heartbeats();
        let ending = tokio::select! {
            biased;
            claim = self.mesh.unless_leaving(reservation.claims.recv()) => {
                claim.flatten().map_or_else(|| Ending::Failed("the node was stopped".to_owned(), Blame::Rank), Ending::Claimed)
            }
            ending = self.relay_up(output, &mut owner.writer, &shard.stamps, &mut can_relink) => ending,
            ending = self.relay_down(&mut owner.reader, input, runner.pid, shard.setup.rank) => ending,
        };
        let key = &reservation.place.0;
        let (failure, claim) = match ending {
            Ending::OwnerLeft => (None, None),
            Ending::Failed(message, blame) => (Some((message, blame)), None),
            Ending::Claimed(claim) => {
                (Some(("another instance of the model took its place".to_owned(), Blame::Absence)), Some(claim))
            }
            Ending::RunnerLost(error) => {
                return Some(explain_loss(runner, error).await)
                    .inspect(|(message, _)| tracing::warn!("a rank of {key} ended: {message}"));
            }
        };
        let is_kept = can_relink && !matches!(failure, Some((_, Blame::Rank | Blame::Model)));
        if let Some((message, _)) = &failure {
            tracing::warn!("a rank of {key} {}: {message}", if is_kept { "left its run" } else { "ended" });
        }
        if is_kept {
            spawn(reservation.keep(runner, shard, claim));
        } else {
            runner.kill.await;
        }
        failure
    }

    async fn relay_down(
        &self,
        owner: &mut Reader<ToHost>,
        runner: &mut Writer<ToRunner>,
        pid: Option<u32>,
        rank: usize,
    ) -> Ending {
        let _ = runner.send(&ToRunner::Listen(self.mesh.twin_interfaces())).await;
        // A cable that the node knows to be dead need not wait for the ranks to find out.
        let mut losses = FuturesUnordered::new();
        let loss =
            async |path: Arc<Path>| format!("its link to node {} was lost ({})", path.peer.name, path.closed().await);
        loop {
            let message = tokio::select! {
                biased;
                message = owner.receive() => message,
                Some(cause) = losses.next() => return Ending::Failed(cause, Blame::Peer),
            };
            let command = match message {
                Ok(ToHost::Alive) => continue,
                Ok(ToHost::Runner(command)) => command,
                Ok(ToHost::Join(mut join, nodes)) => {
                    match self.rendezvous.route(
                        &nodes[..rank.min(nodes.len())],
                        &mut join.addresses,
                        &mut join.interfaces,
                    ) {
                        Ok(paths) => losses.extend(paths.into_iter().map(loss)),
                        Err(cause) => return Ending::Failed(cause, Blame::Peer),
                    }
                    join.no_rdma = self.rendezvous.no_rdma(&nodes).filter(|_| join.transport.is_none());
                    if let Some((pid, (part, whole))) = pid.zip(self.rendezvous.share_of_cores(&nodes, rank)) {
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
        runner: &mut Reader<FromRunner>,
        owner: &mut Writer<Reply<HostRank>>,
        stamps: &[Stamp],
        can_relink: &mut bool,
    ) -> Ending {
        let mut beats = tokio::time::interval(HEARTBEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let message = tokio::select! {
                biased;
                message = runner.receive() => match message {
                    Ok(FromRunner::Alive) => continue,
                    Ok(FromRunner::Failed { message, blame }) => return Ending::Failed(message, blame),
                    Ok(message) => Some(message),
                    Err(error) => return Ending::RunnerLost(error),
                },
                _ = beats.tick() => None,
            };
            if let Some(FromRunner::Ready(loaded)) = &message {
                if let Err(error) = self.files.check_unchanged(stamps.to_vec()).await {
                    return Ending::Failed(error.to_string(), Blame::Rank);
                }
                *can_relink = loaded.can_relink;
            }
            if owner.send(&message.map(Ok)).await.is_err() {
                return Ending::OwnerLeft;
            }
        }
    }
}

/// Why a runner's output ended or went silent.
async fn explain_loss(runner: Runner, error: io::Error) -> (String, Blame) {
    let (status, last_line) = runner.kill.await;
    if error.kind() != io::ErrorKind::UnexpectedEof {
        return (format!("its runner froze ({error}) and was killed"), Blame::Rank);
    }
    let how = status.map_or_else(String::new, |status| format!(" ({status})"));
    let why = last_line.map_or_else(String::new, |line| format!(": {line}"));
    let is_orderly = status.is_some_and(|status| status.success());
    (format!("its runner ended{how}{why}"), if is_orderly { Blame::Peer } else { Blame::Rank })
}
