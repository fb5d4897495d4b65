//! All that a node's tasks share, behind one lock, and the report that the node derives from it.

use crate::check::Failures;
use crate::expert_load::ExpertLoads;
use crate::files::Files;
use crate::host::Hosted;
use crate::instance::Run;
use crate::ledger::Ledger;
use crate::measure::Links;
use crate::membership::Membership;
use crate::mesh::{Mesh, Path};
use crate::reconciler::Reconciler;
use crate::report::{LinkReport, Profile, Rate, Report};
use crate::{Node, PeerProblem, lock};
use pyrosome_planner::Speed;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use tokio::sync::watch;

/// A node that dies looks half reachable for a moment, which is no problem of its own.
const LASTING: Duration = Duration::from_secs(2);

pub(crate) struct State {
    pub members: Membership,
    pub ledger: Ledger,
    pub reconciler: Reconciler,
    pub mesh: Mesh,
    pub links: Links,
    pub speed: Option<Speed>,
    pub gpu_speeds: BTreeMap<String, Result<Speed, String>>,
    pub failed_checks: Failures,
    pub leaving: bool,
    /// By epoch: the instances that this node leads.
    pub runs: BTreeMap<u64, Arc<Run>>,
    /// By record key and device: the ranks that live here.
    pub hosted: BTreeMap<(String, String), Hosted>,
    pub files: Files,
    /// What is wrong with this node itself, by what it concerns.
    pub faults: BTreeMap<&'static str, String>,
    pub unreached_since: BTreeMap<String, Instant>,
    pub expert_loads: ExpertLoads,
    pub started: Instant,
}

/// Microseconds since 1970.
pub(crate) fn clock() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64)
}

impl State {
    /// What a node has left, not counting the ranks of the instances with the keys in `apart`.
    pub fn free_bytes(&self, node: &Profile, apart: &[String]) -> u64 {
        let hosted = self.members.get(&node.id).into_iter().flat_map(|report| &report.hosted);
        let taken = hosted.filter(|(key, _)| !apart.contains(key)).map(|(_, &bytes)| bytes);
        self.members.memory_bytes(node).saturating_sub(taken.fold(0, u64::saturating_add))
    }

    /// Whether an instance loads or computes on this node's cores.
    pub fn is_busy(&self, node: &str) -> bool {
        let pool = |id: &str| self.members.get(id).map(|report| &report.profile.core_pool);
        let runs = self.members.up().flat_map(|report| report.duties.values()).filter_map(|duty| duty.run.as_ref());
        runs.filter(|run| run.busy).flat_map(|run| &run.nodes).any(|id| pool(id) == pool(node))
    }

    /// The paths to a neighbour, best first: measured ones by speed, then others that this node dialed, then the rest.
    pub fn paths_by_merit<'s>(&'s self, node: &'s str) -> Vec<&'s Arc<Path>> {
        let seconds = |path: &Path| match (path.dialed, self.links.rates(path).first()) {
            (Some(_), Some(rate)) => (0, Rate::message_s(rate)),
            (Some((_, handshake)), None) => (1, handshake.as_secs_f64()),
            (None, _) => (2, 0.0),
        };
        let mut paths: Vec<_> = self.mesh.paths_to(node).map(|path| (seconds(path), path)).collect();
        paths.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        paths.into_iter().map(|(_, path)| path).collect()
    }

    /// Why this node's ranks cannot connect to a member that is up, once that is certain.
    fn cannot_reach(&self, member: &Report) -> Option<String> {
        let id = &member.profile.id;
        if let Some(cause) = self.mesh.cannot_dial(member, &self.members.own.profile) {
            let how = match self.mesh.paths_to(id).next() {
                Some(_) => "the link is one-way: it reaches this node, which cannot dial it",
                None => "it is reached only through other nodes",
            };
            return Some(format!("{how} ({cause}); no instance will use both, so check its firewall and cables"));
        }
        let dialed = self.mesh.paths_to(id).filter(|path| path.dialed.is_some());
        let errors: Option<Vec<_>> = dialed.map(|path| self.links.error(path)).collect();
        let error = *errors?.first()?;
        Some(format!("its ranks cannot be reached ({error}); let a firewall allow the program, and not just one port"))
    }

    fn report(&self) -> Report {
        let own = &self.members.own;
        let problem =
            |address: &str, error| PeerProblem { node: own.profile.name.clone(), address: address.to_owned(), error };
        let mut report = Report {
            sequence: own.sequence,
            leaving: self.leaving,
            speed: self.speed,
            gpu_speeds: self.gpu_speeds.clone(),
            failed_checks: self.failed_checks.clone(),
            addresses: self.mesh.own_addresses(own.profile.listen),
            neighbours: self.mesh.neighbours(),
            problems: self.mesh.stranger_problems(own, |id| self.members.get(id).is_some()),
            duties: self.duty_reports(),
            downloads: self.files.jobs.statuses(),
            awaited: self.files.awaited.clone(),
            whole: self.files.whole.clone(),
            ..Report::new(own.profile.clone())
        };
        for ((key, _), Hosted { rank, .. }) in &self.hosted {
            *report.hosted.entry(key.clone()).or_default() += rank.ram_bytes();
            if let Some(gpu) = &rank.gpu {
                report.hosted_on_gpus.entry(gpu.name.clone()).or_default().insert(key.clone(), gpu.bytes);
            }
        }
        let of_devices = report.gpu_problems().into_iter().chain(report.check_problems());
        report.problems.extend(of_devices.map(|(subject, error)| problem(&subject, error)));
        report.problems.extend(self.faults.iter().map(|(subject, error)| problem(subject, error.clone())));
        for member in self.members.others().filter(|member| self.members.is_up(&member.profile.id)) {
            let Profile { id, name, .. } = &member.profile;
            report.links.extend(self.paths_by_merit(id).into_iter().filter_map(|path| {
                Some(LinkReport {
                    to: id.clone(),
                    address: path.address,
                    interface: path.interface.as_ref().map(|interface| interface.name.clone()),
                    handshake_s: path.dialed?.1.as_secs_f64(),
                    rates: self.links.rates(path).to_vec(),
                    no_rdma: self.links.no_rdma(path).cloned(),
                })
            }));
            if let Some(cause) = self.cannot_reach(member) {
                report.unreached.insert(id.clone());
                let has_lasted = self.unreached_since.get(id).is_some_and(|since| since.elapsed() >= LASTING);
                report.problems.extend(has_lasted.then(|| problem(name, cause)));
            }
        }
        report
    }

    /// Brings membership and this node's report up to date, and logs what is new in it.
    fn settle(&mut self) {
        self.members.trace(&self.mesh.neighbours(), Instant::now());
        for id in std::mem::take(&mut self.members.arrivals) {
            self.members.get(&id).into_iter().for_each(|member| self.mesh.welcome(member, &self.members.own.profile));
        }
        let (report, before) = (self.report(), &self.members.own);
        for problem in report.problems.iter().filter(|problem| !before.problems.contains(problem)) {
            tracing::warn!("{problem}");
        }
        let since = |id: &String| (id.clone(), self.unreached_since.get(id).copied().unwrap_or_else(Instant::now));
        self.unreached_since = report.unreached.iter().map(since).collect();
        self.members.publish(report);
    }

    fn revision(&self) -> (u64, u64) {
        (self.members.revision, self.ledger.revision)
    }
}

impl Node {
    /// Looks at the state. Anything that it changes must not show in reports or records.
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&mut State) -> T) -> T {
        look(&mut lock(&self.0.state))
    }

    /// Changes the state, and wakes those that wait for reports or records to change.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.0.state);
        let before = state.revision();
        let result = change(&mut state);
        state.settle();
        if state.revision() != before {
            self.0.changed.send_replace(());
        }
        result
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.0.changed.subscribe()
    }

    /// Waits until `look` finds something in the reports or records, or gives `None` after `patience`.
    pub(crate) async fn until<T>(&self, patience: Duration, mut look: impl FnMut(&State) -> Option<T>) -> Option<T> {
        let mut changes = self.changes();
        let watch = async {
            loop {
                if let Some(found) = self.peek(|state| look(state)) {
                    return found;
                }
                // It cannot fail, since the node holds the sender.
                let _ = changes.changed().await;
            }
        };
        tokio::time::timeout(patience, watch).await.ok()
    }

    /// Ends once the node has been told to stop.
    pub(crate) async fn leaving(&self) {
        while self.until(Duration::from_secs(3600), |state| state.leaving.then_some(())).await.is_none() {}
    }
}
