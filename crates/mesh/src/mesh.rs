//! One node's end of the mesh: its paths, its view of the members, and its own report.
//!
//! It takes no lock of its users under its own, so they may publish while they hold theirs.

use crate::addresses::Addresses;
use crate::members::Members;
use crate::path::{BulkStream, Path, Quality, Transport};
use crate::report::{PeerProblem, Profile, Report, Section};
use crate::runtime::lock;
use crate::wire::Channel;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// A node that dies looks half reachable for a moment, which is no problem of its own.
const LASTING: Duration = Duration::from_secs(2);

/// Data of which every node has a copy, and whose changes travel with gossip. Its owner calls `Mesh::wake` on a change.
pub trait Replica: Send + Sync {
    /// What has changed since `revision`, which it brings up to date. Empty if nothing has.
    fn changes_since(&self, revision: &mut u64) -> Vec<u8>;
    fn merge(&self, changes: &[u8]);
}

pub(crate) type Handler = Box<dyn Fn(Channel) + Send + Sync>;
type BulkHandler = Box<dyn Fn(Box<dyn BulkStream>) + Send + Sync>;

pub(crate) struct State {
    pub members: Arc<Members>,
    pub addresses: Addresses,
    /// The best first.
    pub paths: Vec<Arc<Path>>,
    /// By who found them: what is wrong with this node itself.
    faults: BTreeMap<&'static str, Vec<(String, String)>>,
    unreached_since: BTreeMap<String, Instant>,
}

impl State {
    pub fn paths_to<'s>(&'s self, node: &'s str) -> impl Iterator<Item = &'s Arc<Path>> {
        self.paths.iter().filter(move |path| path.peer.id == node)
    }

    pub fn hear(&mut self, report: Report) -> bool {
        let connected = self.paths_to(&report.profile.id).next().map(|path| path.peer.incarnation);
        Arc::make_mut(&mut self.members).hear(report, connected)
    }

    /// Why this node has dialed no sound path to a member that is up, once that is certain.
    fn cannot_reach(&self, member: &Report) -> Option<String> {
        let paths = || self.paths_to(&member.profile.id);
        let faults = paths().filter(|path| path.dialed.is_some()).map(|path| lock(&path.quality).fault.clone());
        faults.collect::<Option<Vec<_>>>()?.into_iter().next().or_else(|| {
            let cause = self.addresses.cannot_dial(member, &self.members.own.profile)?;
            let how = match paths().next() {
                Some(_) => "the link is one-way: it reaches this node, which cannot dial it",
                None => "it is reached only through other nodes",
            };
            Some(format!("{how} ({cause}); no instance will use both, so check its firewall and cables"))
        })
    }

    /// Brings membership and this node's report up to date, and logs what is new in it.
    fn settle(&mut self) {
        self.paths.sort_by_cached_key(|path| path.rank());
        let neighbours: BTreeSet<_> = self.paths.iter().map(|path| path.peer.id.clone()).collect();
        let members = Arc::make_mut(&mut self.members);
        members.trace(&neighbours, Instant::now());
        for id in std::mem::take(&mut members.arrivals) {
            members.get(&id).into_iter().for_each(|member| self.addresses.welcome(member, &members.own.profile));
        }
        let (own, mut problems) = (&self.members.own, self.addresses.problems(&self.members));
        problems.extend(self.faults.values().flatten().cloned());
        let before = std::mem::take(&mut self.unreached_since);
        for member @ Report { profile: Profile { id, name, .. }, .. } in self.members.others() {
            if let Some(cause) = self.members.first_hop(id).and_then(|_| self.cannot_reach(member)) {
                let since = before.get(id).copied().unwrap_or_else(Instant::now);
                self.unreached_since.insert(id.clone(), since);
                problems.extend((since.elapsed() >= LASTING).then(|| (name.clone(), cause)));
            }
        }
        let problem = |(address, error)| PeerProblem { node: own.profile.name.clone(), address, error };
        let problems: Vec<_> = problems.into_iter().map(problem).collect();
        problems.iter().filter(|new| !own.problems.contains(new)).for_each(|new| tracing::warn!("{new}"));
        let addresses = self.addresses.interfaces.own_addresses(own.profile.listen);
        let new = (addresses, neighbours, self.unreached_since.keys().cloned().collect(), problems);
        if (&own.addresses, &own.neighbours, &own.unreached, &own.problems) != (&new.0, &new.1, &new.2, &new.3) {
            let own = Arc::make_mut(&mut self.members).revise();
            (own.addresses, own.neighbours, own.unreached, own.problems) = new;
        }
    }
}

pub struct Mesh {
    pub profile: Profile,
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) state: Mutex<State>,
    pub(crate) handlers: Mutex<BTreeMap<&'static str, Handler>>,
    pub(crate) bulk_handler: OnceLock<BulkHandler>,
    pub(crate) replica: OnceLock<Weak<dyn Replica>>,
    changed: watch::Sender<()>,
    rewired: watch::Sender<()>,
    leaving: CancellationToken,
}

impl Mesh {
    /// It dials nobody until `start`.
    pub fn new(profile: Profile, transport: Arc<dyn Transport>) -> Arc<Self> {
        let (members, mut addresses) = (Arc::new(Members::new(profile.clone())), Addresses::default());
        addresses.interfaces.0 = transport.interfaces();
        let (paths, faults, unreached_since) = Default::default();
        let state = Mutex::new(State { members, addresses, paths, faults, unreached_since });
        let (handlers, bulk_handler, replica, changed, rewired, leaving) = Default::default();
        Arc::new(Self { profile, transport, state, handlers, bulk_handler, replica, changed, rewired, leaving })
    }

    pub fn id(&self) -> &str {
        &self.profile.id
    }

    /// As they are at this moment.
    pub fn members(&self) -> Arc<Members> {
        lock(&self.state).members.clone()
    }

    /// The best first.
    pub fn paths(&self) -> Vec<Arc<Path>> {
        lock(&self.state).paths.clone()
    }

    pub fn best_path(&self, node: &str) -> Option<Arc<Path>> {
        lock(&self.state).paths_to(node).next().cloned()
    }

    /// The interfaces on which a listener needs a twin, so that callers are answered on the cable that they used.
    pub fn twin_interfaces(&self) -> Vec<NonZeroU32> {
        let (listen, state) = (self.profile.listen.ip(), lock(&self.state));
        let served =
            state.addresses.interfaces.ambiguous().filter(|one| listen.is_unspecified() || listen == one.address);
        Vec::from_iter(served.map(|interface| interface.index).collect::<BTreeSet<_>>())
    }

    /// `change` says whether paths, addresses or the graph of nodes may have changed.
    fn update(&self, change: impl FnOnce(&mut State) -> bool) {
        let mut state = lock(&self.state);
        let before = state.members.revision;
        if change(&mut state) {
            state.settle();
            self.rewired.send_replace(());
        }
        if state.members.revision != before {
            self.wake();
        }
    }

    pub(crate) fn rewire(&self, change: impl FnOnce(&mut State)) {
        self.update(|state| {
            change(state);
            true
        });
    }

    /// Takes in other nodes' reports, as gossip does.
    pub fn hear(&self, reports: Vec<Report>) {
        self.update(|state| {
            // A problem that has lasted long enough by now is then shown by both of its nodes.
            let is_due = !reports.is_empty() && !state.unreached_since.is_empty();
            reports.into_iter().fold(is_due, |is_rewired, report| state.hear(report) | is_rewired)
        });
    }

    /// Changes a section of this node's report, and tells all nodes if that is news. `change` must take no lock.
    pub fn edit<T: Section>(&self, change: impl FnOnce(&mut T)) {
        self.update(|state| {
            let mut section = state.members.own.section::<T>().clone();
            change(&mut section);
            if *state.members.own.section::<T>() != section {
                Arc::make_mut(&mut state.members).revise().set_section(section);
            }
            false
        });
    }

    pub fn publish<T: Section>(&self, section: T) {
        self.edit(|own| *own = section);
    }

    /// Replaces what `source` has found wrong with this node. Each problem has a subject and an error.
    pub fn set_problems(&self, source: &'static str, problems: Vec<(String, String)>) {
        self.update(|state| state.faults.insert(source, problems.clone()).unwrap_or_default() != problems);
    }

    pub fn set_problem(&self, subject: &'static str, error: Option<String>) {
        self.set_problems(subject, Vec::from_iter(error.map(|error| (subject.to_owned(), error))));
    }

    /// Calls and transfers take the best path from here on.
    pub fn set_quality(&self, path: &Path, quality: Quality) {
        self.update(|_| std::mem::replace(&mut *lock(&path.quality), quality.clone()) != quality);
    }

    /// Tells all nodes that this one is about to stop.
    pub fn leave(&self) {
        self.rewire(|state| Arc::make_mut(&mut state.members).revise().leaving = true);
        self.leaving.cancel();
    }

    /// `None` if `leave` is called first.
    pub async fn unless_leaving<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.leaving.run_until_cancelled(work).await
    }

    pub fn wake(&self) {
        self.changed.send_replace(());
    }

    /// Of any report, and of the replica.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Of paths and addresses.
    pub fn path_changes(&self) -> watch::Receiver<()> {
        self.rewired.subscribe()
    }

    /// Tries `look` after each of `changes` until it finds something.
    pub async fn wait_for<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            if let Some(found) = look() {
                return found;
            }
            // It cannot fail, since `self` holds the sender.
            let _ = changes.changed().await;
        }
    }
}
