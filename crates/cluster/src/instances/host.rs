//! Hosting one rank for one run: a runner, new or kept from an earlier run, is relayed to the instance's owner.

use super::draft::Draft;
use super::reservation::{Claim, Reservation, Reservations, Shard};
use crate::devices::{Devices, Hardware, Rendezvous, cases_for, forced_transport};
use crate::error::{Error, call};
use crate::files::{Files, RankSource, key_of};
use crate::processes::{Processes, Runner};
use crate::prompts::{Post, Prompts, Subject};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pyrosome_checkpoint::Model;
use pyrosome_engine::runner::{Blame, DraftSetup, FromRunner, Join, Setup, ToRunner};
use pyrosome_engine::{GpuSetup, RankConfig};
use pyrosome_mesh::{Callee, HEARTBEAT, Mesh, Path, Reader, Reply, SILENCE, Writer, spawn, within};
use pyrosome_planner::{GpuShare, Plan, TransportChoice};
use pyrosome_store::{LocalModel, ModelName, RankFiles, Stamp};
use serde::{Deserialize, Serialize};
use std::io;
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToHost {
    /// With the port of each rank. Only the host knows the addresses at which it reaches them.
    Join(Vec<u16>),
    Runner(ToRunner),
    /// The instance is still wanted.
    Alive,
}

/// What the hosts of all ranks of a run are told.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunConfig {
    pub epoch: u64,
    pub name: ModelName,
    pub model: Model,
    pub draft: Option<Draft>,
    pub plan: Plan,
    pub transport: TransportChoice,
    /// Set for the nodes that prefill: the epoch of the run whose prompts they read.
    pub prefills_for: Option<u64>,
}

// Gives the caller a runner for the rank with this index, for as long as the call lasts.
call!(pub(crate) struct HostRank(pub RunConfig, pub usize, pub RankSource) => FromRunner, ToHost);

enum Ending {
    OwnerLeft,
    Failed(String, Blame),
    RunnerLost(io::Error),
    /// A model has one instance, so a rank of another run of it ends this one.
    Claimed(Claim),
}

pub(crate) struct Host {
    pub mesh: Arc<Mesh>,
    pub files: Arc<Files>,
    pub prompts: Arc<Prompts>,
    pub devices: Arc<Devices>,
    pub rendezvous: Arc<Rendezvous>,
    pub processes: Arc<dyn Processes>,
    pub reservations: Arc<Reservations>,
}

impl Host {
    pub async fn answer(self: Arc<Self>, call: HostRank, mut owner: Callee<HostRank>) -> io::Result<()> {
        let failure = match owner.keep_alive(self.prepare(&call)).await? {
            Ok((_files, shard, reservation)) => self.supervise(&call, shard, reservation, &mut owner).await,
            Err(cause) => Some((cause, Blame::Rank)),
        };
        let Some((message, blame)) = failure else { return Ok(()) };
        owner.writer.send(&Some(Ok(FromRunner::Failed { message, blame }))).await
    }

    /// Starts a runner or takes one over. Its files stay held until its run ends. A worker of libllama opens none.
    async fn prepare(&self, call: &HostRank) -> Result<(Vec<RankFiles>, Shard, Reservation), String> {
        let &HostRank(RunConfig { epoch, ref name, ref model, ref draft, ref plan, .. }, rank, ref source) = call;
        let mut share = plan.ranks.get(rank).ok_or("its plan has no such rank")?.clone();
        let cause = |error| if let Error::Files { cause, .. } = error { cause } else { error.to_string() };
        let mut files = Vec::from_iter(self.files.rank_files(name, source, true).await.map_err(cause)?);
        let LocalModel { path, quantize } = files.first().map(|files| files.weights.clone()).unwrap_or_default();
        let (own_draft, mut draft) = (draft.clone().filter(|_| rank == 0), None);
        if let Some(Draft { name, config, bytes }) = own_draft {
            let held = self.files.whole_files(name).await.map_err(cause)?;
            let LocalModel { path, quantize } = held.weights.clone();
            (draft, share.bytes) = (Some(DraftSetup { path, quantize, config }), share.bytes + bytes);
            share.gpu.iter_mut().for_each(|gpu| gpu.bytes += bytes);
            files.push(held);
        }
        let (layout, kv_type) = (plan.layout.clone(), plan.kv_type);
        let config = RankConfig {
            model: model.clone(),
            layout,
            kv_type,
            capacity: plan.capacity(),
            overlaps_sums: plan.overlaps_sums,
        };
        let gpu =
            share.gpu.clone().map(|GpuShare { name, ram_expert_layers, .. }| GpuSetup { name, ram_expert_layers });
        let threads = (self.mesh.members().own.section::<Hardware>().threads / plan.cpu_sharers(&share.id)).max(1);
        let (key, listen) = (self.rendezvous.key.clone(), self.mesh.profile.listen.ip());
        let sees_images = plan.sees_images && rank == 0;
        let setup = Setup { rank, config, path, quantize, threads, gpu, draft, sees_images, key, listen };
        let stamps = Vec::from_iter(files.iter().map(|files| files.stamp.clone()));

        let is_same = |kept: &Shard| {
            let mut resized = kept.setup.clone();
            resized.config.capacity = setup.config.capacity;
            resized == setup && kept.stamps.iter().map(Stamp::value).eq(stamps.iter().map(Stamp::value))
        };
        let (reservation, kept) = self.reservations.reserve(key_of(name), epoch, &share, is_same).await?;
        if let Some(mut kept) = kept {
            if kept.setup != setup {
                let _ =
                    within(SILENCE, kept.runner.channel.writer.send(&ToRunner::Resize(setup.config.capacity))).await;
            }
            return Ok((files, Shard { setup, ..kept }, reservation));
        }
        let configs = setup.draft.iter().map(|draft| &draft.config).chain([&setup.config]);
        let cases = cases_for(Vec::from_iter(configs.map(|config| (&config.model, config.kv_type))));
        self.devices.check_rank(&share, &cases).await?;
        let runner = self.processes.spawn_runner(&key_of(name));
        let mut runner = runner.map_err(|error| format!("its runner cannot be started: {error}"))?;
        // If this fails the runner is dead, which its output shows next.
        let _ = within(SILENCE, runner.channel.writer.send_first(&setup)).await;
        Ok((files, Shard { runner, setup, stamps, can_relink: false }, reservation))
    }

    /// Relays until something ends, and keeps or reaps the runner. Gives what the owner has yet to be told.
    async fn supervise(
        &self,
        HostRank(config, rank, source): &HostRank,
        mut shard: Shard,
        mut reservation: Reservation,
        owner: &mut Callee<HostRank>,
    ) -> Option<(String, Blame)> {
        let Shard { runner: Runner { channel, pid, .. }, stamps, can_relink, .. } = &mut shard;
        let &RunConfig { epoch, ref name, ref model, ref plan, prefills_for, .. } = config;
        let (post, own) = (*rank == 0).then(|| self.prompts.open(Subject { epoch, name, model, plan }, source)).unzip();
        owner.reader.expect_heartbeats();
        let ending = tokio::select! {
            biased;
            claim = self.mesh.unless_leaving(reservation.claims.recv()) => {
                claim.flatten().map_or_else(|| Ending::Failed("the node was stopped".to_owned(), Blame::Absence), Ending::Claimed)
            }
            ending = self.relay_up(&mut channel.reader, &mut owner.writer, stamps, can_relink, post, prefills_for) => ending,
            ending = self.relay_down(&mut owner.reader, own, &mut channel.writer, config, *rank, *pid) => ending,
        };
        let key = &reservation.place.0;
        let (failure, claim) = match ending {
            Ending::OwnerLeft => (None, None),
            Ending::Failed(message, blame) => (Some((message, blame)), None),
            Ending::Claimed(claim) => {
                (Some(("another instance of the model took its place".to_owned(), Blame::Absence)), Some(claim))
            }
            Ending::RunnerLost(error) => {
                let (message, blame) = explain_loss(shard.runner, error).await;
                tracing::warn!("a rank of {key} ended: {message}");
                return Some((message, blame));
            }
        };
        let is_kept = shard.can_relink && !matches!(failure, Some((_, Blame::Rank | Blame::Model)));
        if let Some((message, _)) = &failure {
            tracing::warn!("a rank of {key} {}: {message}", if is_kept { "left its run" } else { "ended" });
        }
        if is_kept {
            spawn(reservation.keep(shard, claim));
        } else {
            shard.runner.kill.await;
        }
        failure
    }

    /// `own` has what this node tells a rank 0 about saved prompts.
    async fn relay_down(
        &self,
        owner: &mut Reader<ToHost>,
        mut own: Option<mpsc::Receiver<ToRunner>>,
        runner: &mut Writer<ToRunner>,
        config: &RunConfig,
        rank: usize,
        pid: Option<u32>,
    ) -> Ending {
        let _ = runner.send(&ToRunner::Listen(self.mesh.twin_interfaces())).await;
        // A cable that the node knows to be dead need not wait for the ranks to find out.
        let mut losses = FuturesUnordered::new();
        let loss = async |path: Arc<Path>| {
            format!("its link to node {} was lost ({})", path.peer.name, path.ending.wait().await)
        };
        loop {
            let message = tokio::select! {
                biased;
                Some(command) = async { own.as_mut()?.recv().await } => Ok(ToHost::Runner(command)),
                message = owner.receive() => message,
                Some(cause) = losses.next() => return Ending::Failed(cause, Blame::Peer),
            };
            let command = match message {
                Ok(ToHost::Alive) => continue,
                Ok(ToHost::Runner(command)) => command,
                Ok(ToHost::Join(ports)) => {
                    let &RunConfig { epoch, ref plan, transport, .. } = config;
                    let (nodes, names): (Vec<_>, _) =
                        plan.ranks.iter().map(|rank| (rank.id.clone(), rank.name.clone())).unzip();
                    let (addresses, interfaces, paths) = match self.rendezvous.route(&nodes, rank, &ports) {
                        Ok(routes) => routes,
                        Err(cause) => return Ending::Failed(cause, Blame::Peer),
                    };
                    losses.extend(paths.into_iter().map(loss));
                    if let Some((pid, (part, whole))) = pid.zip(self.rendezvous.share_of_cores(&nodes, rank)) {
                        pyrosome_probe::confine(pid, part, whole);
                    }
                    let (transport, neighbours) = (forced_transport(transport), plan.neighbours.clone());
                    let no_rdma = self.rendezvous.no_rdma(&nodes).filter(|_| transport.is_none());
                    ToRunner::Join(Join { addresses, interfaces, names, epoch, transport, neighbours, no_rdma }.into())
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
        post: Option<Post>,
        prefills_for: Option<u64>,
    ) -> Ending {
        // What comes before `Ready` is of an earlier run.
        let (mut ready_post, mut _offer) = (None::<&Post>, None);
        let mut beats = tokio::time::interval(HEARTBEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let message = tokio::select! {
                biased;
                _ = beats.tick() => None,
                message = runner.receive() => match message {
                    Ok(FromRunner::Alive) => continue,
                    Ok(FromRunner::Keeper(news)) => {
                        ready_post.into_iter().zip([news]).for_each(|(post, news)| post.hear(news));
                        continue;
                    }
                    Ok(FromRunner::Failed { message, blame }) => return Ending::Failed(message, blame),
                    Ok(message) => Some(message),
                    Err(error) => return Ending::RunnerLost(error),
                },
            };
            if let Some(FromRunner::Ready(loaded)) = &message {
                if let Err(error) = self.files.check_unchanged(stamps.to_vec()).await {
                    return Ending::Failed(error.to_string(), Blame::Rank);
                }
                (*can_relink, ready_post) = (loaded.can_relink, post.as_ref().inspect(|post| post.state_terms()));
                _offer = ready_post.zip(prefills_for).map(|(post, epoch)| self.prompts.offer(post, epoch));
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
