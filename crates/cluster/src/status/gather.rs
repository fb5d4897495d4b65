//! Reports and records turned into what users read.

use super::{InstanceState, InstanceStatus, LinkStatus, NodeStatus, RankStatus, Status};
use crate::calls::Call;
use crate::check::CPU;
use crate::ledger::Record;
use crate::report::{Rate, Report};
use crate::state::State;
use crate::{Error, Node};
use pyrosome_comm::Transport;
use std::net::SocketAddr;

/// Microseconds, to two places.
fn microseconds(seconds: f64) -> f64 {
    (seconds * 1e8).round() / 100.0
}

impl State {
    pub(crate) fn instance_status(&self, record: &Record) -> InstanceStatus {
        let Record { spec, placement, .. } = record;
        let (plan, duty) = (placement.plan(), self.duty_of(record).map(|(_, duty)| duty));
        let run = duty.and_then(|duty| duty.run.as_ref());
        let waiting = if placement.served { InstanceState::Recovering } else { InstanceState::Loading };
        let (state, degraded) = (duty.map_or(waiting, |duty| duty.state), placement.fallback.is_some());
        let error = duty.and_then(|duty| duty.error.as_ref()).filter(|_| degraded || state != InstanceState::Ready);
        let planned = || plan.iter().flat_map(|plan| &plan.ranks).map(RankStatus::planned).collect();
        let traffic = run.map(|run| run.sample.traffic.clone()).unwrap_or_default();
        InstanceStatus {
            id: record.id(),
            model: spec.model.to_string(),
            aliases: spec.aliases.clone(),
            engine: plan.map(|plan| plan.engine),
            notes: plan.map(|plan| plan.notes.clone()).unwrap_or_default(),
            only_embeds: plan.is_some_and(|plan| plan.only_embeds),
            split: plan.map_or(spec.options.split, |plan| plan.split),
            shape: plan.map_or_else(|| "no plan".to_owned(), |plan| plan.shape()),
            pinned: spec.pinned,
            degraded,
            error: error.map(ToString::to_string),
            state,
            context: plan.map_or(0, |plan| plan.context),
            sequences: plan.map_or(0, |plan| plan.total_sequences()),
            kv_type: plan.map_or(spec.options.kv_type.unwrap_or_default(), |plan| plan.kv_type),
            predicted_decode_tokens_per_s: plan.map(|plan| plan.decode_tokens_per_s),
            measured_decode_tokens_per_s: run.and_then(|run| run.sample.decode_tokens_per_s),
            running_requests: traffic.running,
            queued_requests: traffic.queued,
            kv_used_tokens: traffic.pool.used,
            kv_cached_tokens: traffic.pool.cached,
            kv_pool_tokens: Some(traffic.pool.size)
                .filter(|&size| size > 0)
                .or(plan.map(|plan| plan.pool_tokens))
                .unwrap_or(0),
            draft: spec.options.draft.clone(),
            guessed_tokens: traffic.speculation.drafted,
            accepted_tokens: traffic.speculation.accepted,
            stages: plan.map(|plan| plan.layout.stages.clone()).unwrap_or_default(),
            ranks: run.map_or_else(planned, |run| traffic.fill(run.ranks.clone())),
        }
    }

    /// Those of the ledger, and then those that wait for a download.
    pub(crate) fn instances(&self) -> impl Iterator<Item = (&Record, InstanceStatus)> {
        let downloading = |record| InstanceStatus { state: InstanceState::Downloading, ..self.instance_status(record) };
        let awaited = self.awaited().into_iter().map(move |record| (record, downloading(record)));
        self.ledger.live().map(|(_, record)| (record, self.instance_status(record))).chain(awaited)
    }

    fn node_status(&self, report @ Report { profile, speed, addresses, .. }: &Report) -> NodeStatus {
        let dialed = self.members.own.links.iter().find(|link| link.to == profile.id).map(|link| link.address);
        let announced = addresses.first().map(|&ip| SocketAddr::new(ip, profile.listen.port()));
        NodeStatus {
            id: profile.id.clone(),
            name: profile.name.clone(),
            state: if self.members.is_up(&profile.id) { "up" } else { "down" }.to_owned(),
            host: profile.host.clone(),
            address: dialed.or(announced).unwrap_or(profile.listen).to_string(),
            threads: profile.threads,
            kernels: profile.kernels.clone(),
            worker: profile.worker,
            memory_bytes: self.members.memory_bytes(profile),
            free_bytes: self.free_bytes(profile, &[]),
            bytes_per_s: speed.map(|speed| speed.bytes_per_s.round()),
            flops: speed.map(|speed| speed.flops.round()),
            segment_us: speed.map(|speed| microseconds(speed.segment_s)),
            cpu_unused: report.basic_failure(CPU),
            failed_checks: report.failed_checks.clone(),
            gpus: self.gpu_statuses(report),
        }
    }

    fn link_statuses(&self, from: &Report) -> Vec<LinkStatus> {
        let mut statuses: Vec<LinkStatus> = Vec::new();
        for (index, link) in from.links.iter().enumerate().filter(|(_, link)| self.members.is_up(&link.to)) {
            let is_best = from.links[..index].iter().all(|earlier| earlier.to != link.to);
            let guess = [Rate { kind: Transport::Tcp, latency_s: link.handshake_s / 2.0, bytes_per_s: None }];
            let rates = if link.rates.is_empty() { &guess[..] } else { &link.rates };
            statuses.extend(rates.iter().enumerate().map(|(index, rate)| LinkStatus {
                from: from.profile.name.clone(),
                to: self.members.name(&link.to),
                kind: rate.kind,
                address: link.address.to_string(),
                interface: link.interface.clone(),
                latency_us: microseconds(rate.latency_s),
                bytes_per_s: rate.bytes_per_s.map(f64::round),
                no_rdma: link.no_rdma.clone(),
                preferred: is_best && index == 0,
                one_way: self.members.get(&link.to).is_some_and(|to| to.unreached.contains(&from.profile.id)),
            }));
        }
        statuses.sort_by(|a, b| a.to.cmp(&b.to));
        statuses
    }

    fn status(&self) -> Status {
        let mut reports: Vec<_> = self.members.others().chain([&self.members.own]).collect();
        reports.sort_by_key(|report| (&report.profile.name, &report.profile.id));
        let up = || reports.iter().filter(|report| self.members.is_up(&report.profile.id));
        Status {
            nodes: reports.iter().map(|report| self.node_status(report)).collect(),
            links: up().flat_map(|report| self.link_statuses(report)).collect(),
            instances: self.instances().map(|(_, status)| status).collect(),
            downloads: up().flat_map(|report| report.downloads.clone()).collect(),
            sole_copies: self.sole_copies(),
            problems: up().flat_map(|report| report.problems.clone()).collect(),
        }
    }

    /// The id of the node with this name or id. One that is up wins over one that is down.
    pub(crate) fn node_named(&self, name: &str) -> Result<String, Error> {
        let is_named = |report: &&Report| report.profile.id == name || report.profile.name.eq_ignore_ascii_case(name);
        let up: Vec<_> = self.members.up().filter(is_named).collect();
        match up.first().copied().or_else(|| self.members.others().find(is_named)) {
            Some(_) if up.len() > 1 => {
                Err(Error::UnknownNode(format!("several nodes are named {name:?}, so give an id")))
            }
            Some(report) => Ok(report.profile.id.clone()),
            None => Err(Error::UnknownNode(format!("no node is named {name:?}"))),
        }
    }
}

impl Node {
    /// The cluster as its nodes report it now.
    pub async fn status(&self) -> Status {
        self.refresh(None).await;
        self.peek(|state| state.status())
    }

    /// The last lines of a node's log, by its name or id. `None` is this node.
    pub async fn log(&self, node: Option<&str>) -> Result<Vec<String>, Error> {
        let node = self.peek(|state| state.node_named(node.unwrap_or(self.id()).trim()))?;
        self.ask(&node, Call::Log).await
    }
}
