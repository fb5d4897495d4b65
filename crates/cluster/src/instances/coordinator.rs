//! Carrying out what the reconciler decides: finding placements, and starting and stopping runs.

use super::ledger::{Ledger, Record};
use super::placing::{Evict, Placer};
use super::reconciler::{Controller, Order, Phase, Purpose, Reconciler, View};
use super::registry::Registry;
use super::run::{Change, Launch, Run, RunEncode, RunVocabulary, Submit, Supervisor};
use super::snapshot::{Coordinated, InstanceReport};
use super::status::InstanceState;
use crate::devices::{Busy, Hardware, LinkMonitor, Links, Reserved};
use crate::error::{Error, call};
use crate::files::{Copies, Files};
use pyrosome_mesh::{Members, Mesh, Report, clock, lock, random, spawn};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const TICK: Duration = Duration::from_millis(250);
/// An instance that has been idle this long may be moved to a better plan.
const QUIET: Duration = Duration::from_secs(5);
/// How long a model that needs memory waits for the one that holds it to finish its requests.
const GIVE_WAY_DEADLINE: Duration = Duration::from_secs(30);
/// How long a request may take to reach a run that it has found ready.
const ARRIVAL: Duration = Duration::from_secs(2);
/// How long new requests wait for the answers that began on files that have been replaced.
const DRAIN_DEADLINE: Duration = Duration::from_secs(60);

// To the coordinator that has given up on the instance with this key.
call!(pub(crate) struct Retry(pub String) => ());

struct State {
    reconciler: Reconciler,
    /// By epoch: the instances that this node leads.
    runs: BTreeMap<u64, Arc<Run>>,
    started: Instant,
}

impl State {
    fn view(&self, members: &Members, ledger: &Ledger) -> View {
        let (nodes, me) = (members.staying_ids(), members.me());
        let (mut starts, mut capacity) = (DefaultHasher::new(), DefaultHasher::new());
        let mut files: BTreeMap<String, DefaultHasher> = BTreeMap::new();
        // The hashes take time in a large cluster, and most nodes have no use for them.
        let is_needed = ledger.live().any(|(_, record)| record.coordinator(&nodes).is_some_and(|node| node == me));
        for node @ Report { profile, .. } in nodes.iter().filter(|_| is_needed).filter_map(|id| members.get(id)) {
            for (key, copy) in &node.section::<Copies>().0 {
                (&profile.id, &copy.stamp).hash(files.entry(key.clone()).or_default());
                (&copy.stamp, copy.content.is_some()).hash(&mut capacity);
            }
            (&profile.id, profile.incarnation).hash(&mut starts);
            let speed = node.section::<Hardware>().speed.map(|speed| speed.bytes_per_s.to_bits());
            (node.section::<Reserved>(), speed).hash(&mut capacity);
            for link in &node.section::<Links>().0 {
                let rates = link.rates.iter().map(|rate| rate.message_s().to_bits());
                (&link.to, rates.fold(0, u64::wrapping_add)).hash(&mut capacity);
            }
        }
        starts.finish().hash(&mut capacity);
        let idle = self.runs.iter().filter(|(_, run)| run.idle_time() >= Some(QUIET));
        View {
            now: self.started.elapsed(),
            clock: clock(),
            nodes,
            members: starts.finish(),
            capacity: capacity.finish(),
            idle: idle.map(|(&epoch, _)| epoch).collect(),
            outdated: self.reconciler.controllers.keys().filter_map(|key| self.outdated_run(members, key)).collect(),
            files: files.into_iter().map(|(key, hasher)| (key, hasher.finish())).collect(),
        }
    }

    fn run_of(&self, key: &str) -> Option<&Arc<Run>> {
        self.runs.get(&self.reconciler.controllers.get(key)?.epoch()?)
    }

    /// The epoch of a ready run, if a node that held its files has read others in their place.
    fn outdated_run(&self, members: &Members, key: &str) -> Option<u64> {
        let controller = self.reconciler.controllers.get(key)?;
        let identity = controller.identity()?;
        let holders = members.staying().filter(|node| identity.holders.contains(&node.profile.id));
        let mut copies = holders.filter_map(|node| node.section::<Copies>().0.get(key));
        let is_replaced = copies.any(|copy| copy.content.is_some() && !identity.matches(copy));
        controller
            .epoch()
            .filter(|_| is_replaced && self.run_of(key).is_some_and(|run| run.state() == InstanceState::Ready))
    }

    /// Adds to each run's identity the content that a node has found in its files since it was placed.
    fn learn_contents(&mut self, members: &Members) {
        for (key, controller) in &mut self.reconciler.controllers {
            if let Phase::Running { assignment, .. } = &mut controller.phase
                && let Some(identity) = &mut assignment.identity
            {
                identity.learn(members.up().filter_map(|node| node.section::<Copies>().0.get(key)));
            }
        }
    }

    fn report(&self, ledger: &Ledger, key: &str, controller: &Controller) -> InstanceReport {
        let (run, last) = (self.run_of(key), controller.retries.last.clone());
        let recovers = last.is_some() && ledger.get(key).is_some_and(|record| record.assignment.served);
        let (state, error) = match (&controller.phase, run.map_or(InstanceState::Loading, |run| run.state())) {
            (Phase::Blocked { error, .. } | Phase::GaveUp(error), _) => (InstanceState::Failed, Some(error.clone())),
            _ if controller.draining => (InstanceState::Loading, None),
            (_, InstanceState::Loading) if recovers => (InstanceState::Recovering, last),
            (_, state) => (state, last),
        };
        let (run, identity) = (run.map(|run| run.report()), controller.identity().cloned());
        InstanceReport { generation: controller.generation, state, error, run, identity }
    }
}

pub(crate) struct Coordinator {
    mesh: Arc<Mesh>,
    registry: Arc<Registry>,
    placer: Arc<Placer>,
    files: Arc<Files>,
    links: Arc<LinkMonitor>,
    state: Mutex<State>,
}

impl Coordinator {
    pub fn start(registry: Arc<Registry>, placer: Arc<Placer>, files: Arc<Files>, links: Arc<LinkMonitor>) {
        let mesh = registry.mesh.clone();
        let reconciler = Reconciler::new(mesh.id().to_owned(), &registry.snapshot().ledger);
        let state = Mutex::new(State { reconciler, runs: BTreeMap::new(), started: Instant::now() });
        let own = Arc::new(Self { mesh, registry, placer, files, links, state });
        own.mesh.serve(&own, Self::give_way);
        own.mesh.serve(&own, async |own, Retry(key)| {
            own.update(|state, _| state.reconciler.retry(&key));
            Ok(())
        });
        own.mesh.serve(&own, async |own, RunVocabulary(epoch)| own.run(epoch)?.vocabulary());
        own.mesh.serve(&own, async |own, RunEncode(epoch, window)| own.run(epoch)?.encode(window).await);
        own.mesh.serve_stream(&own, async |own, Submit(epoch, task), mut caller| match own.run(epoch) {
            Ok(run) => run.submit(task, caller).await,
            Err(error) => caller.writer.send(&Some(Err(error))).await,
        });
        let weak = Arc::downgrade(&own);
        let sample = move || {
            _ = weak.upgrade().map(|own| own.update(|state, _| state.runs.values().for_each(|run| run.take_sample())))
        };
        own.registry.on_refresh.get_or_init(|| Box::new(sample));
        spawn(own.keep_reconciling());
    }

    fn run(&self, epoch: u64) -> Result<Arc<Run>, Error> {
        lock(&self.state).runs.get(&epoch).cloned().ok_or_else(|| Error::Moving("the model".to_owned()))
    }

    /// Makes a change, stops the runs that are no longer wanted, and tells the other nodes.
    fn update<T>(&self, change: impl FnOnce(&mut State, &mut Ledger) -> T) -> T {
        let state = &mut *lock(&self.state);
        self.registry.update(|ledger| {
            let result = change(state, ledger);
            state
                .runs
                .extract_if(.., |&epoch, _| !state.reconciler.runs(epoch))
                .for_each(|(_, run)| run.stop(&self.mesh.members()));
            let reports =
                state.reconciler.controllers.iter().map(|(key, one)| (key.clone(), state.report(ledger, key, one)));
            let reports = Coordinated(reports.collect());
            for (key, report) in reports.0.iter().filter(|(_, report)| report.state == InstanceState::Failed) {
                let before = self.mesh.members().own.section::<Coordinated>().0.get(key).map(|before| before.state);
                report
                    .error
                    .iter()
                    .filter(|_| before != Some(report.state))
                    .for_each(|error| tracing::error!("{error}"));
            }
            self.mesh.publish(reports);
            let busy = state.runs.values().filter(|run| run.is_busy()).flat_map(|run| &run.plan.ranks);
            self.mesh.publish(Busy(busy.map(|rank| rank.id.clone()).collect()));
            result
        })
    }

    async fn keep_reconciling(self: Arc<Self>) {
        let mut changes = self.mesh.changes();
        loop {
            let orders = self.update(|state, ledger| {
                let members = self.mesh.members();
                state.learn_contents(&members);
                let view = state.view(&members, ledger);
                state.reconciler.tick(ledger, &view)
            });
            orders.into_iter().for_each(|order| spawn(self.clone().fulfil(order)));
            let _ = timeout(TICK, changes.changed()).await;
        }
    }

    /// If a running instance is to take up other files, this also lets its answers end on those that they began on.
    async fn prepare_launch(&self, order: &Order) -> Result<Option<Launch>, Error> {
        let (found, Record { spec, assignment, .. }) = (self.placer.find_placement(order).await, &order.record);
        let (key, new) =
            (order.record.key(), found.iter().flatten().find_map(|launch| launch.assignment.identity.as_ref()));
        if let (Some(old), Some(new)) = (assignment.identity.as_ref().filter(|_| assignment.served), new)
            && !old.is_same(new)
        {
            tracing::info!("{} ran on {old}, and is loaded from other files now, {new}", spec.model);
            if order.purpose == Purpose::Review {
                self.update(|state, _| state.reconciler.drain(order.ticket));
                sleep(ARRIVAL).await;
                let is_idle = || lock(&self.state).run_of(&key).is_none_or(|run| run.may_give_way());
                let _ = timeout(DRAIN_DEADLINE, poll(TICK / 5, is_idle)).await;
            }
        } else if let (Err(error), Purpose::Review) = (&found, order.purpose)
            && lock(&self.state).outdated_run(&self.mesh.members(), &key).is_some()
        {
            tracing::warn!("the files of {} were replaced, and it goes on with the earlier ones: {error}", spec.model);
        }
        found
    }

    async fn fulfil(self: Arc<Self>, order: Order) {
        let (launch, epoch) = tokio::select! {
            biased;
            found = self.prepare_launch(&order) => (found, random()),
            () = poll(TICK, || !lock(&self.state).reconciler.awaits(order.ticket)) => return,
        };
        self.update(|state, ledger| {
            let answer = launch.as_ref().map(|launch| launch.as_ref().map(|launch| launch.assignment.clone()));
            let view = state.view(&self.mesh.members(), ledger);
            if state.reconciler.placed(ledger, &view, &order, answer.map_err(Error::clone), epoch)
                && let Ok(Some(launch)) = launch
                && let Some((run, jobs)) = Run::new(epoch, order.record.spec.clone(), &launch)
            {
                state.runs.insert(epoch, run.clone());
                let (own, key) = (self.clone(), order.record.key());
                let report = Box::new(move |change| own.note(&key, epoch, change));
                spawn(
                    Supervisor { mesh: self.mesh.clone(), files: self.files.clone(), run, launch, report }
                        .supervise(jobs),
                );
            }
        });
    }

    fn note(&self, key: &str, epoch: u64, change: Change) {
        self.update(|State { reconciler, started, .. }, _| match change {
            Change::Progress => {}
            Change::Ready => reconciler.ready(epoch, started.elapsed()),
            Change::ExpertLoad(load) => lock(&self.placer.expert_loads).note(key.to_owned(), &load),
            Change::Failed(blamed, blame, error) => {
                self.links.doubt();
                reconciler.failed(epoch, blamed, blame, error, started.elapsed());
            }
        });
    }

    async fn give_way(self: Arc<Self>, Evict(key): Evict) -> Result<(), Error> {
        let attempt = |state: &mut State, ledger: &mut Ledger| {
            let Some(Record { spec, .. }) = ledger.get(&key) else { return true };
            let may_go = !spec.pinned && state.run_of(&key).is_some_and(|run| run.may_give_way());
            if may_go {
                tracing::info!("{} is idle, and gives way to another model", spec.model);
                ledger.evict(&key, clock());
            }
            may_go
        };
        timeout(GIVE_WAY_DEADLINE, poll(TICK / 5, || self.update(attempt))).await.map_err(|_| Error::InUse(key.clone()))
    }
}

/// For what turns true with time alone, or wakes nobody.
async fn poll(interval: Duration, is_done: impl Fn() -> bool) {
    while !is_done() {
        sleep(interval).await;
    }
}
