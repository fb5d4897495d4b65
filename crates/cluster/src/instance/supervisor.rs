//! The life of one run: gather its ranks, serve requests through rank 0, and end them all together.

use super::ranks::{Fault, Ranks};
use super::serving::{Job, serve};
use super::{Launch, Progress, Run};
use crate::calls::Call;
use crate::encoding::SharedTokenizer;
use crate::files::{Need, blocking};
use crate::host::{Lodging, ToHost};
use crate::rendezvous::forced_transport;
use crate::{Error, InstanceState, Node, RankStatus, lock};
use futures_util::future::try_join_all;
use pyrosome_checkpoint::Model;
use pyrosome_engine::RankConfig;
use pyrosome_engine::runner::{FromRunner, Join, Loaded};
use pyrosome_planner::{Plan, PlannedRank};
use pyrosome_store::ModelName;
use pyrosome_vocab::Tokenizer;
use std::net::Ipv4Addr;
use std::sync::Arc;
use tokio::sync::mpsc;

pub(super) async fn run(node: Node, run: Arc<Run>, launch: Launch, mut jobs: mpsc::Receiver<Job>) {
    let model = &run.spec.model;
    let names: Vec<String> = run.plan.ranks.iter().map(|rank| rank.name.clone()).collect();
    let degraded = if launch.placement.fallback.is_some() { ", degraded" } else { "" };
    tracing::info!("loading {model} on {} ({}{degraded})", names.join(", "), run.plan.shape());
    let mut ranks = None;
    let life = async {
        let host = async |(rank, planned): (usize, &PlannedRank)| {
            let (need, cpu_sharers) = (launch.needs[rank].clone(), run.plan.cpu_sharers(&planned.id));
            let (draft, mut share) = (launch.draft.clone().filter(|_| rank == 0), planned.clone());
            let more = draft.as_ref().map_or(0, |draft| draft.bytes);
            share.bytes += more;
            share.gpu.iter_mut().for_each(|gpu| gpu.bytes += more);
            let cases = crate::check::cases_of_rank(&launch.model, run.plan.kv_type, draft.as_ref());
            let lodging =
                Lodging { model: model.clone(), need, draft, epoch: run.epoch, rank: share, cpu_sharers, cases };
            let called = node.call(&planned.id, &Call::Host(Box::new(lodging))).await;
            called.map_err(|error| Fault { rank: Some(rank), cause: error.to_string() })
        };
        let hosts = try_join_all(run.plan.ranks.iter().enumerate().map(host).collect::<Vec<_>>()).await?;
        let ranks = ranks.insert(Ranks::new(hosts, names.clone()));
        let tokenizer = SharedTokenizer::new(gather(&node, &run, ranks, &launch).await?);
        tracing::info!("{model} is ready");
        lock(&run.usage).touch();
        run.progress
            .send_modify(|progress| (progress.state, progress.tokenizer) = (InstanceState::Ready, Some(tokenizer)));
        node.update(|state| state.reconciler.ready(run.epoch, state.started.elapsed()));
        serve(&node, &run, ranks, &mut jobs).await
    };
    let fault = tokio::select! {
        biased;
        _ = run.ending() => None,
        Err(fault) = life => Some(fault),
    };
    match fault {
        Some(Fault { rank, cause }) => {
            let error = Error::instance(model, run.state() == InstanceState::Ready, cause);
            let blamed = rank.map(|rank| run.plan.ranks[rank].id.clone());
            tracing::error!("{error}");
            node.run_failed(run.epoch, blamed, error.clone());
            run.end(error);
        }
        None => tracing::info!("{model} no longer runs on {}", names.join(", ")),
    }
    if let Some(ranks) = ranks {
        ranks.close().await;
    }
}

/// Brings every rank to ready, while the tokenizer opens beside them.
async fn gather(node: &Node, run: &Run, ranks: &mut Ranks, launch: &Launch) -> Result<Tokenizer, Fault> {
    let publish = |change: &dyn Fn(&mut Progress)| node.update(|_| run.progress.send_modify(change));
    let mut ports = vec![None; run.plan.ranks.len()];
    let (mut loading, mut tokenizer) = (ports.len(), None);
    let mut opening = tokio::task::JoinSet::new();
    loop {
        if loading == 0
            && let Some(tokenizer) = tokenizer
        {
            return Ok(tokenizer);
        }
        let message = tokio::select! {
            message = ranks.receive() => message,
            Some(opened) = opening.join_next() => {
                let opened = opened.unwrap_or_else(|error: tokio::task::JoinError| Err(error.to_string()));
                tokenizer = Some(opened.map_err(|cause| Fault { rank: Some(0), cause })?);
                continue;
            }
        };
        match message {
            None => ranks.beat().await,
            Some((rank, FromRunner::Listening { port, pid })) => {
                publish(&|progress| progress.ranks[rank].pid = Some(pid));
                ports[rank] = Some(port);
                if let Some(ports) = ports.iter().copied().collect::<Option<Vec<u16>>>() {
                    publish(&|progress| progress.state = InstanceState::Loading);
                    introduce(run, ranks, &launch.model, &ports).await;
                    opening.spawn(open_tokenizer(node.clone(), run.spec.model.clone(), launch.needs[0].clone()));
                }
            }
            Some((rank, FromRunner::Ready(loaded))) => {
                publish(&|progress| note_loaded(&mut progress.ranks[rank], &loaded));
                loading = loading.saturating_sub(1);
            }
            Some((rank, FromRunner::Failed { message, secondary })) => {
                return Err(ranks.explain(rank, message, secondary).await);
            }
            Some((rank, FromRunner::Figures(figures))) => lock(&run.usage).figures[rank] = figures,
            Some((
                _,
                FromRunner::Compiled(_) | FromRunner::Events(_) | FromRunner::ExpertLoad(_) | FromRunner::Alive,
            )) => {}
        }
    }
}

/// Tells every rank the ports of the others. Its own node fills in their addresses.
async fn introduce(run: &Run, ranks: &mut Ranks, model: &Model, ports: &[u16]) {
    let Plan { layout, neighbours, kv_type, ranks: planned, .. } = run.plan.clone();
    let (nodes, names): (Vec<_>, _) = planned.into_iter().map(|rank| (rank.id, rank.name)).unzip();
    let join = Join {
        rank: 0,
        addresses: ports.iter().map(|&port| (Ipv4Addr::UNSPECIFIED, port).into()).collect(),
        interfaces: Vec::new(),
        neighbours,
        no_rdma: None,
        names,
        epoch: run.epoch,
        transport: forced_transport(run.transport),
        config: RankConfig { model: model.clone(), layout, kv_type, capacity: run.plan.capacity() },
    };
    for rank in 0..nodes.len() {
        ranks.send(rank, &ToHost::Join(Box::new(Join { rank, ..join.clone() }), nodes.clone())).await;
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

async fn open_tokenizer(node: Node, model: ModelName, need: Need) -> Result<Tokenizer, String> {
    let open = async {
        let files = node.on_disk(move |node| node.hold_vocabulary(&model, &need)).await?;
        let (opener, path) = (node.clone(), files.weights.path.clone());
        let tokenizer = blocking(move || opener.open_tokenizer(&path)).await?;
        node.check_unchanged(vec![files.stamp.clone()]).await.map(|()| tokenizer)
    };
    open.await.map_err(|error| error.to_string())
}
