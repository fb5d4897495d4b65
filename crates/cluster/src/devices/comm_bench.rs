//! `bench comm`: one rank inside each node, on the paths that an instance would use.

use super::gpus::CPU;
use super::hardware::{free_bytes, workers};
use super::rendezvous::{Rendezvous, forced_transport};
use crate::error::{Error, call};
use futures_util::future::try_join_all;
use pyrosome_comm::bench::{Row, Settings};
use pyrosome_comm::{Group, GroupConfig, MAX_RANKS, Transport};
use pyrosome_mesh::{Callee, Caller, Members, blocking, random};
use pyrosome_planner::{Options, size};
use serde::{Deserialize, Serialize};
use std::io;
use std::sync::Arc;
use std::time::Duration;

const MAX_SIZES: usize = 16;
const TURN_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CommBench {
    pub nodes: Vec<String>,
    /// Those of the first node's links.
    pub transports: Vec<Transport>,
    pub rows: Vec<Row>,
}

// Gives the port of the callee's rank, takes the others' ports, and gives the times.
call!(pub(super) struct JoinBench => BenchReply, Setup);

#[derive(Serialize, Deserialize)]
pub(super) enum BenchReply {
    Port(u16),
    Times(CommBench),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup {
    rank: usize,
    /// The id and port of each rank.
    nodes: Vec<String>,
    ports: Vec<u16>,
    epoch: u64,
    transport: Option<Transport>,
    settings: Settings,
}

fn failed(cause: impl ToString) -> Error {
    Error::Bench(cause.to_string())
}

/// The ids of the nodes that the options name, or else of the first by name.
fn bench_nodes(members: &Members, options: &Options, settings: &Settings) -> Result<Vec<String>, Error> {
    let mut everyone: Vec<_> = workers(members).map(|(node, _)| &node.profile).collect();
    everyone.sort_by_key(|node| (&node.name, &node.id));
    let mut nodes: Vec<String> = match &options.on[..] {
        [] => everyone.iter().map(|node| node.id.clone()).collect(),
        names => names.iter().map(|name| members.named(name).map_err(Error::UnknownNode)).collect::<Result<_, _>>()?,
    };
    let (wanted, found) = (options.nodes.unwrap_or(nodes.len().min(MAX_RANKS)), nodes.len());
    if wanted < 2 && found >= 2 {
        return Err(failed("it needs at least 2 nodes; pass a larger --nodes"));
    }
    if wanted < 2 || wanted > found.min(MAX_RANKS) {
        let wanted = wanted.clamp(2, MAX_RANKS);
        let cause = format!("it needs {wanted} nodes and has {found}; add one, or pass --local-nodes {wanted}");
        return Err(failed(cause));
    }
    nodes.truncate(wanted);
    if nodes.iter().enumerate().any(|(rank, node)| nodes[..rank].contains(node)) {
        return Err(failed("--on names a node twice"));
    }
    // A rank holds its tokens twice, and those that arrive from its peers.
    let tokens = settings.tokens.iter().copied().max().unwrap_or(0) as u64;
    let row_copies = 2 + 2 * nodes.len().min(settings.top_k) as u64;
    let needed = tokens.saturating_mul(2 * settings.hidden as u64 * row_copies);
    let short =
        members.up().find(|node| nodes.contains(&node.profile.id) && free_bytes(members, node, CPU, &[]) < needed);
    let refusal =
        short.map(|node| format!("it needs {} free on {}; pass fewer --tokens", size(needed), node.profile.name));
    refusal.map_or(Ok(nodes), |refusal| Err(failed(refusal)))
}

impl Rendezvous {
    /// Times collectives, and dispatch with combine at each count of `tokens`. Of the options it heeds nodes and transport.
    pub async fn bench_comm(&self, options: &Options, tokens: Option<Vec<usize>>) -> Result<CommBench, Error> {
        let mut settings = Settings::default();
        settings.tokens = tokens.unwrap_or(settings.tokens);
        if settings.tokens.len() > MAX_SIZES {
            return Err(failed(format!("give up to {MAX_SIZES} counts of tokens")));
        }
        let nodes = bench_nodes(&self.mesh.members(), options, &settings)?;
        let enlist = async |node: &String| {
            let mut rank = self.mesh.call(node, &JoinBench).await?;
            let BenchReply::Port(port) = rank.reply().await? else { return Err(failed("a node gave no port")) };
            Ok((rank, port))
        };
        let (ranks, ports): (Vec<_>, _) =
            try_join_all(nodes.iter().map(enlist).collect::<Vec<_>>()).await?.into_iter().unzip();
        let setup =
            Setup { rank: 0, nodes, ports, epoch: random(), transport: forced_transport(options.transport), settings };
        let run = async |(rank, mut call): (usize, Caller<JoinBench>)| {
            // If this fails the node is lost, which its reply shows next.
            let _ = call.channel.writer.send(&Setup { rank, ..setup.clone() }).await;
            let BenchReply::Times(times) = call.reply().await? else { return Err(failed("a node gave no times")) };
            Ok(times)
        };
        Ok(try_join_all(ranks.into_iter().enumerate().map(run).collect::<Vec<_>>()).await?.swap_remove(0))
    }

    pub(super) async fn answer_bench(self: Arc<Self>, _: JoinBench, mut caller: Callee<JoinBench>) -> io::Result<()> {
        let turn = tokio::time::timeout(TURN_DEADLINE, self.measured.lock()).await;
        let listener = match &turn {
            Ok(_) => self.rank_listener().map_err(failed),
            Err(_) => Err(failed(format!("node {} is being measured; try again", self.mesh.profile.name))),
        };
        let port = listener.as_ref().map(|listener| BenchReply::Port(listener.port())).map_err(Error::clone);
        caller.writer.send(&Some(port)).await?;
        let Ok(listener) = listener else { return Ok(()) };
        let Setup { rank, nodes, ports, epoch, transport, settings } = caller.reader.receive().await?;
        let bench = async {
            let (addresses, interfaces, _) = self.route(&nodes, rank, &ports).map_err(failed)?;
            let mut config = GroupConfig::new(rank, addresses, self.key.clone(), epoch);
            (config.transport, config.interfaces) = (transport, interfaces);
            config.names = nodes.iter().map(|node| self.mesh.members().name(node)).collect();
            // The thread ends soon after this future is dropped.
            let wanted = Arc::new(());
            let watch = Arc::downgrade(&wanted);
            let measure = move || {
                let nodes = config.names.clone();
                let mut group = Group::connect(listener, config)?;
                group.set_interrupt(move || watch.strong_count() == 0);
                let transports = group.links().iter().map(|link| link.transport).collect();
                pyrosome_comm::bench::run(&mut group, &settings).map(|rows| CommBench { nodes, transports, rows })
            };
            blocking(measure).await.map(BenchReply::Times).map_err(failed)
        };
        caller.reply(bench).await
    }
}
