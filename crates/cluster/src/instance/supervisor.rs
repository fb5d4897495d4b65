//! The life of one instance: gather its ranks, serve requests through rank 0, and end them all together.

use super::ranks::Ranks;
use super::{Instance, Job};
use crate::calls::Call;
use crate::files::blocking;
use crate::host::ToHost;
use crate::placement::Plan;
use crate::{Error, InstanceState, InstanceStatus, Node, TOKENIZER_COMMAND};
use futures_util::future::try_join_all;
use pyrosome_engine::runner::{FromRunner, Join, Loaded, ToRunner};
use pyrosome_engine::{Event, Token};
use pyrosome_store::ModelName;
use pyrosome_vocab::Tokenizer;
use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use tokio::sync::mpsc;

pub(super) async fn run(
    node: Node,
    instance: Arc<Instance>,
    plan: Plan,
    epoch: u64,
    download: bool,
    mut jobs: mpsc::Receiver<Job>,
) {
    let model = instance.record().model;
    let names: Vec<String> = plan.ranks.iter().map(|(node, _)| node.name.clone()).collect();
    tracing::info!("loading {model} on {} ({})", names.join(", "), plan.split);
    let mut ranks = None;
    let life = async {
        let host = async |(host, reserve_bytes): &(crate::placement::Candidate, u64)| {
            node.call(&host.id, &Call::Host { model: model.clone(), download, reserve_bytes: *reserve_bytes }).await
        };
        let hosts =
            try_join_all(plan.ranks.iter().map(host).collect::<Vec<_>>()).await.map_err(|error| error.to_string())?;
        let ranks = ranks.insert(Ranks::new(hosts, names.clone()));
        let tokenizer = gather(&node, &instance, ranks, &plan, epoch).await?;
        instance.state.send_modify(|state| {
            (state.record.status.state, state.tokenizer) = (InstanceState::Ready, Some(Arc::new(tokenizer)));
        });
        tracing::info!("{model} is ready");
        serve(ranks, &mut jobs).await
    };
    let cause = tokio::select! {
        Err(cause) = life => Some(cause),
        () = instance.until(|state| state.unloading.then_some(())) => None,
    };

    let phase = if instance.record().status.state == InstanceState::Ready { "running" } else { "loading" };
    let failure = match cause {
        Some(cause) => Error::Instance { model: model.to_string(), phase: phase.to_owned(), cause },
        None => Error::NotLoaded(model.to_string()),
    };
    match failure {
        Error::NotLoaded(_) => tracing::info!("{model} was unloaded"),
        _ => tracing::error!("{failure}"),
    }
    // Whoever sees the failure may load the model again at once, so its memory is freed first.
    if let Some(ranks) = ranks {
        ranks.close().await;
    }
    drop(jobs);
    instance.state.send_modify(|state| {
        let status = &mut state.record.status;
        (status.state, status.error) = (InstanceState::Failed, Some(failure.to_string()));
        status.ranks.iter_mut().for_each(|rank| rank.pid = None);
        (state.failure, state.tokenizer, state.ended) = (Some(failure), None, true);
    });
}

/// Brings every rank to ready, while the tokenizer opens beside them.
async fn gather(
    node: &Node,
    instance: &Instance,
    ranks: &mut Ranks,
    plan: &Plan,
    epoch: u64,
) -> Result<Tokenizer, String> {
    let update =
        |change: &dyn Fn(&mut InstanceStatus)| instance.state.send_modify(|state| change(&mut state.record.status));
    let mut ports = vec![None; plan.ranks.len()];
    let (mut loading, mut tokenizer) = (plan.ranks.len(), None);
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
                tokenizer = Some(opened.map_err(|error| error.to_string())??);
                continue;
            }
        };
        match message {
            None => ranks.beat().await,
            Some((rank, FromRunner::Listening { port, pid })) => {
                update(&|status| status.ranks[rank].pid = Some(pid));
                ports[rank] = Some(port);
                if let Some(ports) = ports.iter().copied().collect::<Option<Vec<u16>>>() {
                    update(&|status| status.state = InstanceState::Loading);
                    introduce(node, ranks, plan, epoch, &ports).await?;
                    opening.spawn(open_tokenizer(node.clone(), instance.record().model));
                }
            }
            Some((rank, FromRunner::Ready(loaded))) => {
                update(&|status| note_loaded(status, rank, &loaded));
                loading = loading.saturating_sub(1);
            }
            Some((rank, FromRunner::Failed { message, secondary })) => {
                return Err(ranks.explain(rank, message, secondary).await);
            }
            Some((_, FromRunner::Events(_) | FromRunner::Alive)) => {}
        }
    }
}

/// Tells every rank where the others listen.
async fn introduce(node: &Node, ranks: &mut Ranks, plan: &Plan, epoch: u64, ports: &[u16]) -> Result<(), String> {
    let (mut nodes, mut names, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
    for ((host, _), &port) in plan.ranks.iter().zip(ports) {
        let address = node.address_of(&host.id).ok_or_else(|| format!("node {} left the cluster", host.name))?;
        addresses.push(SocketAddr::new(address.ip(), port));
        nodes.push(host.id.clone());
        names.push(host.name.clone());
    }
    let join = Join { rank: 0, addresses, names, epoch, transport: plan.transport, config: plan.config.clone() };
    for rank in 0..nodes.len() {
        ranks.send(rank, &ToHost::Join(Box::new(Join { rank, ..join.clone() }), nodes.clone())).await;
    }
    Ok(())
}

fn note_loaded(status: &mut InstanceStatus, rank: usize, loaded: &Loaded) {
    let rank = &mut status.ranks[rank];
    (rank.bytes, rank.read_bytes) = (loaded.weight_bytes, loaded.read_bytes);
    for (transport, fallback) in &loaded.links {
        if !rank.transports.contains(transport) {
            rank.transports.push(*transport);
        }
        rank.fallbacks.extend(fallback.clone().filter(|reason| !rank.fallbacks.contains(reason)));
    }
}

async fn open_tokenizer(node: Node, model: ModelName) -> Result<Tokenizer, String> {
    let files = node.locate(&model, false).await.map_err(|error| error.to_string())?.ok_or("its files are gone")?;
    let executable = node.0.config.executable.clone();
    let worker = move || {
        let mut command = Command::new(&executable);
        command.arg(TOKENIZER_COMMAND).env("GGML_NO_BACKTRACE", "1");
        command
    };
    blocking(move || Tokenizer::open(&files.path, worker)).await.map_err(|error| node.files_error(error).to_string())
}

/// Passes requests to rank 0 and their tokens back, until a rank fails.
async fn serve(ranks: &mut Ranks, jobs: &mut mpsc::Receiver<Job>) -> Result<Infallible, String> {
    let mut clients: HashMap<u64, mpsc::Sender<Event>> = HashMap::new();
    let mut next_id = 0;
    loop {
        tokio::select! {
            Some((request, client)) = jobs.recv() => {
                next_id += 1;
                clients.insert(next_id, client);
                ranks.send(0, &ToHost::Runner(ToRunner::Generate(next_id, request))).await;
            }
            message = ranks.receive() => match message {
                None => ranks.beat().await,
                Some((_, FromRunner::Events(events))) => {
                    for (id, event) in events {
                        let more = matches!(event, Ok(Token { finish: None, .. }));
                        // The queue holds a whole answer, so this fails only if the client left.
                        let _ = clients.get(&id).map(|client| client.try_send(event));
                        if !more {
                            clients.remove(&id);
                        }
                    }
                }
                Some((rank, FromRunner::Failed { message, secondary })) => {
                    return Err(ranks.explain(rank, message, secondary).await);
                }
                Some(_) => {}
            },
        }
        for id in clients.extract_if(|_, client| client.is_closed()).map(|(id, _)| id).collect::<Vec<_>>() {
            ranks.send(0, &ToHost::Runner(ToRunner::Cancel(id))).await;
        }
    }
}
