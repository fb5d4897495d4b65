//! Who is in the cluster. Every second a node trades reports with each address that it knows of.

use crate::calls::{Call, await_reply};
use crate::instance::Record;
use crate::{DownloadStatus, LinkStatus, Node, NodeStatus, PeerProblem, lock};
use futures_util::future::join_all;
use pyrosome_comm::Transport;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

const ROUND: Duration = Duration::from_secs(1);
const TRADE_DEADLINE: Duration = Duration::from_secs(3);
/// A node is down once trading with it has failed and it has not called for this long.
const GRACE: Duration = Duration::from_secs(2);
const FORGET_AFTER: Duration = Duration::from_secs(3600);
const MAX_ADDRESSES: usize = 256;
/// How long a refused caller stays listed after its last try.
const REFUSAL_MEMORY: Duration = Duration::from_secs(10);

/// All that a node says about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Reports cross on the wire, and only a later one may replace another.
    pub sequence: u64,
    pub node: NodeStatus,
    pub listen: SocketAddr,
    pub neighbours: Vec<SocketAddr>,
    pub links: Vec<LinkStatus>,
    pub problems: Vec<PeerProblem>,
    pub downloads: Vec<DownloadStatus>,
    pub instances: Vec<Record>,
}

#[derive(Clone)]
pub(crate) struct Member {
    pub report: Report,
    pub address: SocketAddr,
    pub round_trip: Option<Duration>,
    heard: Instant,
    unreachable: bool,
}

impl Member {
    pub fn new(report: Report, address: SocketAddr) -> Self {
        Self { report, address, round_trip: None, heard: Instant::now(), unreachable: false }
    }

    pub fn is_up(&self) -> bool {
        !self.unreachable || self.heard.elapsed() < GRACE
    }
}

#[derive(Default)]
pub(crate) struct Membership {
    pub members: BTreeMap<String, Member>,
    /// By address: why dialing it fails.
    failures: BTreeMap<String, String>,
    /// By address: why a caller was turned away, and when.
    refusals: BTreeMap<IpAddr, (String, Instant)>,
}

impl Membership {
    fn hear(&mut self, report: Report, address: SocketAddr, round_trip: Option<Duration>) {
        let id = report.node.id.clone();
        // A node that restarts comes back at its address under a new id.
        self.members.retain(|other, member| *other == id || member.address != address);
        if !self.members.get(&id).is_some_and(Member::is_up) {
            tracing::info!("node {} at {address} is up", report.node.name);
        }
        let member = self.members.entry(id).or_insert_with(|| Member::new(report.clone(), address));
        if report.sequence > member.report.sequence {
            member.report = report;
        }
        member.heard = Instant::now();
        if let Some(round_trip) = round_trip {
            (member.address, member.unreachable) = (address, false);
            member.round_trip = Some(member.round_trip.map_or(round_trip, |best| best.min(round_trip)));
        }
    }

    fn fail(&mut self, target: &str, error: &io::Error) {
        for member in self.members.values_mut().filter(|member| member.address.to_string() == target) {
            member.unreachable = true;
        }
        let error = error.to_string();
        if self.failures.insert(target.to_owned(), error.clone()).as_ref() != Some(&error) {
            tracing::warn!("cannot join {target}: {error}");
        }
    }

    pub fn refuse(&mut self, caller: IpAddr, error: &io::Error) {
        let known = self.refusals.contains_key(&caller);
        if known || self.refusals.len() < MAX_ADDRESSES {
            self.refusals.insert(caller, (error.to_string(), Instant::now()));
            if !known {
                tracing::warn!("refused a node at {caller}: {error}");
            }
        }
    }

    /// The addresses to trade with: members, and their neighbours that this node has not met.
    fn targets(&self, own: SocketAddr) -> BTreeSet<String> {
        let rumours = self.members.values().filter(|member| member.is_up()).flat_map(|member| {
            // Another host's loopback is not ours.
            let local = member.address.ip().is_loopback();
            member.report.neighbours.iter().filter(move |address| local || !address.ip().is_loopback())
        });
        let known = self.members.values().map(|member| &member.address);
        known.chain(rumours).filter(|&&address| address != own).take(MAX_ADDRESSES).map(ToString::to_string).collect()
    }

    pub fn neighbours(&self) -> Vec<SocketAddr> {
        self.members.values().filter(|member| !member.unreachable).map(|member| member.address).collect()
    }

    pub fn links(&self, from: &str) -> Vec<LinkStatus> {
        let link = |member: &Member| {
            let latency_us = (member.round_trip?.as_secs_f64() * 1e6 / 2.0).round();
            let to = member.report.node.name.clone();
            Some(LinkStatus { from: from.to_owned(), to, kind: Transport::Tcp, latency_us, bytes_per_s: None })
        };
        self.members.values().filter(|member| !member.unreachable).filter_map(link).collect()
    }

    pub fn problems(&self, node: &str) -> Vec<PeerProblem> {
        let refusals = self.refusals.iter().map(|(caller, (error, _))| (caller.to_string(), error.clone()));
        let problem = |(address, error)| PeerProblem { node: node.to_owned(), address, error };
        self.failures.clone().into_iter().chain(refusals).map(problem).collect()
    }
}

impl Node {
    pub(crate) async fn keep_in_touch(self) {
        loop {
            let targets = {
                let mut membership = lock(&self.0.membership);
                membership.members.retain(|_, member| member.heard.elapsed() < FORGET_AFTER);
                membership.refusals.retain(|_, (_, when)| when.elapsed() < REFUSAL_MEMORY);
                let mut targets = membership.targets(self.0.listen);
                targets.extend(self.0.config.peers.iter().cloned());
                membership.failures.retain(|target, _| targets.contains(target));
                targets
            };
            join_all(targets.iter().map(|target| self.trade(target))).await;
            tokio::time::sleep(ROUND).await;
        }
    }

    /// Fetches a fresh report from every node that is up.
    pub(crate) async fn refresh(&self) {
        let up = |member: &Member| member.is_up().then(|| member.address.to_string());
        let targets: Vec<_> = lock(&self.0.membership).members.values().filter_map(up).collect();
        join_all(targets.iter().map(|target| self.trade(target))).await;
    }

    async fn trade(&self, target: &str) {
        let exchange = async {
            let mut dialed = self.0.network.dial(target).await?;
            dialed.channel.writer.send(&Call::Hello(Box::new(self.report()))).await?;
            let report: Report = await_reply(&mut dialed.channel).await?.map_err(io::Error::other)?;
            Ok((report, dialed))
        };
        let result = tokio::time::timeout(TRADE_DEADLINE, exchange).await;
        let mut membership = lock(&self.0.membership);
        match result.unwrap_or_else(|_| Err(crate::wire::timed_out(TRADE_DEADLINE))) {
            Ok((report, dialed)) => {
                membership.failures.remove(target);
                if report.node.id != self.0.id {
                    membership.hear(report, dialed.address, Some(dialed.round_trip));
                }
            }
            Err(error) => membership.fail(target, &error),
        }
    }

    /// Takes in the report of a node that called from `source`.
    pub(crate) fn greet(&self, report: Report, source: SocketAddr) {
        let mut address = report.listen;
        if address.ip().is_unspecified() {
            address = source;
            address.set_port(report.listen.port());
        }
        if report.node.id != self.0.id {
            lock(&self.0.membership).hear(report, address, None);
        }
    }
}
