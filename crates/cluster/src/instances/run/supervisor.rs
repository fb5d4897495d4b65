//! The life of one run: gather its ranks, serve requests through rank 0, and end them all together.

use super::ranks::{Fault, Ranks};
use super::serving::serve;
use super::state::{Change, Job, Launch, Run};
use crate::devices::{cases_for, forced_transport};
use crate::error::Error;
use crate::files::{Files, SharedTokenizer};
use crate::instances::host::{HostRank, ToHost};
use crate::instances::status::{InstanceState, RankStatus};
use futures_util::future::try_join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use pyrosome_engine::RankConfig;
use pyrosome_engine::runner::{Blame, FromRunner, Join, Loaded};
use pyrosome_mesh::{Mesh, lock};
use pyrosome_planner::{Plan, PlannedRank};
use std::net::Ipv4Addr;
use std::sync::Arc;
use tokio::sync::mpsc;

pub(crate) struct Supervisor {
    pub mesh: Arc<Mesh>,
    pub files: Arc<Files>,
    pub run: Arc<Run>,
    pub launch: Launch,
    pub report: Box<dyn Fn(Change) + Send + Sync>,
}

impl Supervisor {
    pub async fn supervise(self, mut jobs: mpsc::Receiver<Job>) {
        let Self { mesh, run, launch, report, .. } = &self;
        let model = &run.spec.model;
        let names: Vec<String> = run.plan.ranks.iter().map(|rank| rank.name.clone()).collect();
        let degraded = if launch.assignment.fallback.is_some() { ", degraded" } else { "" };
        tracing::info!("loading {model} on {} ({}{degraded})", names.join(", "), run.plan.shape());
        let Plan { layout, kv_type, .. } = run.plan.clone();
        let config = RankConfig { model: launch.model.clone(), layout, kv_type, capacity: run.plan.capacity() };
        let mut ranks = None;
        let life = async {
            let host = async |(rank, planned): (usize, &PlannedRank)| {
                let (need, cpu_sharers) = (launch.needs[rank].clone(), run.plan.cpu_sharers(&planned.id));
                let (draft, mut share) = (launch.draft.clone().filter(|_| rank == 0), planned.clone());
                let more = draft.as_ref().map_or(0, |draft| draft.bytes);
                share.bytes += more;
                share.gpu.iter_mut().for_each(|gpu| gpu.bytes += more);
                let of_draft = draft.iter().map(|draft| (&draft.config.model, draft.config.kv_type));
                let cases = cases_for(of_draft.chain([(&launch.model, run.plan.kv_type)]));
                let call = HostRank {
                    model: model.clone(),
                    need,
                    draft,
                    epoch: run.epoch,
                    index: rank,
                    config: config.clone(),
                    rank: share,
                    cpu_sharers,
                    cases,
                };
                let called = mesh.call(&planned.id, &call).await;
                called.map_err(|error| Fault {
                    rank: Some(rank),
                    cause: Error::from(error).to_string(),
                    blame: Blame::Absence,
                })
            };
            let hosts = try_join_all(run.plan.ranks.iter().enumerate().map(host).collect::<Vec<_>>()).await?;
            let ranks = ranks.insert(Ranks::new(hosts, names.clone()));
            let tokenizer = self.gather(ranks).await?;
            tracing::info!("{model} is ready");
            lock(&run.usage).touch();
            run.progress
                .send_modify(|progress| (progress.state, progress.tokenizer) = (InstanceState::Ready, Some(tokenizer)));
            report(Change::Ready);
            serve(report, run, ranks, &mut jobs).await
        };
        let fault = tokio::select! {
            biased;
            _ = run.ending() => None,
            Err(fault) = life => Some(fault),
        };
        match fault {
            Some(Fault { rank, cause, blame }) => {
                let error = Error::instance(model, run.state() == InstanceState::Ready, cause);
                let blamed = rank.map(|rank| run.plan.ranks[rank].id.clone());
                tracing::error!("{error}");
                // First, or the coordinator would stop the run, and its requests would never hear the cause.
                run.end(error.clone());
                report(Change::Failed(blamed, blame, error));
            }
            None => tracing::info!("{model} no longer runs on {}", names.join(", ")),
        }
        if let Some(ranks) = ranks {
            ranks.close().await;
        }
    }

    /// Brings every rank to ready, while the tokenizer opens beside them.
    async fn gather(&self, ranks: &mut Ranks) -> Result<SharedTokenizer, Fault> {
        let Self { files, run, launch, report, .. } = self;
        let mut ports = vec![None; run.plan.ranks.len()];
        let (mut loading, mut tokenizer) = (ports.len(), None);
        let mut opening = FuturesUnordered::new();
        loop {
            if loading == 0
                && let Some(tokenizer) = tokenizer
            {
                return Ok(tokenizer);
            }
            let message = tokio::select! {
                biased;
                message = ranks.receive() => message,
                Some(opened) = opening.next() => {
                    tokenizer = Some(Result::map_err(opened, |error: Error| Fault { rank: Some(0), cause: error.to_string(), blame: Blame::Rank })?);
                    continue;
                }
            };
            match message {
                None => ranks.beat().await,
                Some((rank, FromRunner::Listening { port, pid })) => {
                    lock(&run.usage).ranks[rank].pid = Some(pid);
                    ports[rank] = Some(port);
                    if let Some(ports) = ports.iter().copied().collect::<Option<Vec<u16>>>() {
                        run.progress.send_modify(|progress| progress.state = InstanceState::Loading);
                        introduce(run, ranks, &ports).await;
                        opening.push(files.open_tokenizer(run.spec.model.clone(), launch.needs[0].clone()));
                    }
                    report(Change::Progress);
                }
                Some((rank, FromRunner::Ready(loaded))) => {
                    note_loaded(&mut lock(&run.usage).ranks[rank], &loaded);
                    report(Change::Progress);
                    loading = loading.saturating_sub(1);
                }
                Some((rank, FromRunner::Failed { message, blame })) => {
                    return Err(ranks.explain(rank, message, blame).await);
                }
                Some((rank, FromRunner::Figures(figures))) => lock(&run.usage).figures[rank] = figures,
                Some(_) => {}
            }
        }
    }
}

/// Tells every rank the ports of the others. Its own node fills in their addresses.
async fn introduce(run: &Run, ranks: &mut Ranks, ports: &[u16]) {
    let Plan { neighbours, ranks: planned, .. } = run.plan.clone();
    let (nodes, names): (Vec<_>, _) = planned.into_iter().map(|rank| (rank.id, rank.name)).unzip();
    let join = Join {
        addresses: ports.iter().map(|&port| (Ipv4Addr::UNSPECIFIED, port).into()).collect(),
        interfaces: Vec::new(),
        neighbours,
        no_rdma: None,
        names,
        epoch: run.epoch,
        transport: forced_transport(run.transport),
    };
    for rank in 0..nodes.len() {
        ranks.send(rank, &ToHost::Join(Box::new(join.clone()), nodes.clone())).await;
    }
}

fn note_loaded(rank: &mut RankStatus, loaded: &Loaded) {
    (rank.bytes, rank.read_bytes) = (loaded.weight_bytes, loaded.read_bytes);
    rank.gpu_weight_bytes = loaded.gpu_bytes;
    for (transport, fallback) in &loaded.links {
        if !rank.transports.contains(transport) {
            rank.transports.push(*transport);
        }
        rank.fallbacks.extend(fallback.clone().filter(|reason| !rank.fallbacks.contains(reason)));
    }
}
