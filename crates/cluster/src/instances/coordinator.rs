//! Carrying out what the reconciler decides: finding placements, and starting and stopping runs.

use super::expert_load;
use super::ledger::{Ledger, Record};
use super::placing::{Evict, Placer, Shrink};
use super::reconciler::{Controller, Order, Phase, Purpose, Reconciler, View};
use super::registry::Registry;
use super::run::{Launch, Run, RunEncode, RunPixels, RunVocabulary, Submit, Supervisor};
use super::snapshot::{Coordinated, InstanceReport};
use super::status::InstanceState;
use crate::devices::{Busy, Hardware, LinkMonitor, Links, Reserved};
use crate::error::{Error, call};
use crate::files::Copies;
use crate::keep_alive::KeepAlive;
use pyrosome_mesh::{Members, Mesh, Report, clock, encode, lock, spawn};
use pyrosome_planner::{Giving, Plan};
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
/// The same for a model that could run without that memory.
const SHORT_GIVE_WAY_DEADLINE: Duration = Duration::from_secs(3);
/// How long a request may take to reach a run that it has found ready.
const ARRIVAL: Duration = Duration::from_secs(2);
/// How long new requests wait for the answers that began on files that have been replaced.
const DRAIN_DEADLINE: Duration = Duration::from_secs(60);
/// Spans the gaps between the calls of one request, when the keep-alive is shorter.
const LEAST_KEEP_ALIVE: Duration = Duration::from_millis(500);

// To the coordinator of the instance with this key: its idle time starts again, with this keep-alive.
call!(pub(crate) struct Renew(pub String, pub KeepAlive) => ());

// To the same. It replies once no answer is under way. The flag says that the caller cannot run otherwise.
call!(pub(super) struct AwaitIdle(pub String, pub bool) => ());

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
            let memory = Vec::from_iter(node.section::<Reserved>().0.values().flatten());
            let links = Vec::from_iter(node.section::<Links>().0.iter().map(|link| (&link.to, &link.rates)));
            encode(&(memory, node.section::<Hardware>().speed, links)).ok().hash(&mut capacity);
        }
        starts.finish().hash(&mut capacity);
        let idle = self.runs.iter().filter(|(_, run)| run.activity().idle_time() >= Some(QUIET));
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
        controller.epoch().filter(|_| is_replaced && self.run_of(key).is_some_and(|run| run.is_ready()))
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

    /// Removes the instances that have been idle for their keep-alive.
    fn expire(&self, ledger: &mut Ledger) {
        for key in self.reconciler.controllers.keys() {
            let Some((Record { spec, .. }, run)) = ledger.get(key).zip(self.run_of(key)) else { continue };
            let (activity, limit) = (run.activity(), spec.idle_limit().map(|limit| limit.max(LEAST_KEEP_ALIVE)));
            if limit.is_some() && activity.idle_time() >= limit && activity.may_give_way() {
                tracing::info!("{} has been idle for its keep-alive, and is unloaded", spec.model);
                ledger.remove(key, false, clock());
            }
        }
    }

    fn report(&self, ledger: &Ledger, key: &str, controller: &Controller) -> InstanceReport {
        let (run, last) = (self.run_of(key), controller.retries.last.clone());
        let recovers = last.is_some() && ledger.get(key).is_some_and(|record| record.assignment.served);
        let (state, error) = match (&controller.phase, run.map_or(InstanceState::Loading, |run| run.activity().state)) {
            (Phase::Blocked { error, .. } | Phase::GaveUp(error), _) => (InstanceState::Failed, Some(error.clone())),
            _ if controller.draining => (InstanceState::Loading, None),
            (_, InstanceState::Loading) if recovers => (InstanceState::Recovering, last),
            (_, state) => (state, last),
        };
        let (run, identity) = (run.map(|run| run.activity().report.clone()), controller.identity().cloned());
        InstanceReport { generation: controller.generation, state, error, run, identity }
    }
}

pub(crate) struct Coordinator {
    mesh: Arc<Mesh>,
    registry: Arc<Registry>,
    placer: Arc<Placer>,
    links: Arc<LinkMonitor>,
    state: Mutex<State>,
}

impl Coordinator {
    pub fn start(registry: Arc<Registry>, placer: Arc<Placer>, links: Arc<LinkMonitor>) {
        let mesh = registry.mesh.clone();
        let reconciler = Reconciler::new(mesh.id().to_owned(), &registry.snapshot().ledger);
        let state = Mutex::new(State { reconciler, runs: BTreeMap::new(), started: Instant::now() });
        let own = Arc::new(Self { mesh, registry, placer, links, state });
        own.mesh.serve(&own, Self::give_way);
        own.mesh.serve(&own, Self::shrink);
        own.mesh.serve(&own, Self::await_idle);
        own.mesh.serve(&own, async |own, Renew(key, keep_alive)| {
            own.update(|state, ledger| {
                state.run_of(&key).filter(|run| run.is_ready()).inspect(|run| run.activity().touch(true));
                ledger.set_keep_alive(&key, keep_alive, clock());
            });
            Ok(())
        });
        own.mesh.serve(&own, async |own, Retry(key)| {
            own.update(|state, _| state.reconciler.retry(&key));
            Ok(())
        });
        own.mesh.serve(&own, async |own, RunVocabulary(epoch)| own.run(epoch)?.vocabulary());
        own.mesh.serve(&own, async |own, RunEncode(epoch, window)| own.run(epoch)?.encode(window).await);
        own.mesh.serve(&own, async |own, RunPixels(epoch, key, pixels)| own.run(epoch)?.supply(key, pixels).await);
        own.mesh.serve_stream(&own, async |own, Submit(epoch, task, resumes), mut caller| match own.run(epoch) {
            Ok(run) => run.submit(task, resumes, caller).await,
            Err(error) => caller.writer.send(&Some(Err(error))).await,
        });
        let weak = Arc::downgrade(&own);
        let sample = |state: &mut State, _: &mut Ledger| state.runs.values().for_each(|run| run.take_sample());
        own.registry.on_refresh.get_or_init(|| Box::new(move || _ = weak.upgrade().map(|own| own.update(sample))));
        spawn(own.keep_reconciling());
    }

    fn run(&self, epoch: u64) -> Result<Arc<Run>, Error> {
        lock(&self.state).runs.get(&epoch).cloned().ok_or_else(|| Error::Moving("the model".to_owned()))
    }

    /// Makes a change, stops the runs that are no longer wanted, and tells the other nodes.
    fn update<T>(&self, change: impl FnOnce(&mut State, &mut Ledger) -> T) -> T {
        let state = &mut *lock(&self.state);
        self.registry.update(|ledger| {
            let ready = state.runs.iter().filter(|(_, run)| run.is_ready());
            ready.for_each(|(&epoch, _)| state.reconciler.ready(epoch, state.started.elapsed()));
            let result = change(state, ledger);
            let unwanted = state.runs.extract_if(.., |&epoch, _| !state.reconciler.runs(epoch));
            unwanted.for_each(|(_, run)| run.stop(&self.mesh.members()));
            let reports =
                state.reconciler.controllers.iter().map(|(key, one)| (key.clone(), state.report(ledger, key, one)));
            let reports = Coordinated(reports.collect());
            for (key, report) in reports.0.iter().filter(|(_, report)| report.state == InstanceState::Failed) {
                let before = self.mesh.members().own.section::<Coordinated>().0.get(key).map(|before| before.state);
                let news = report.error.iter().filter(|_| before != Some(report.state));
                news.for_each(|error| tracing::error!("{error}"));
            }
            self.mesh.publish(reports);
            let busy =
                state.runs.values().filter(|run| run.activity().is_busy()).flat_map(|run| run.config.plan.all_ranks());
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
                state.expire(ledger);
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
                self.update(|state, _| state.reconciler.awaiting(order).map(|controller| controller.draining = true));
                sleep(ARRIVAL).await;
                let is_idle = || lock(&self.state).run_of(&key).is_none_or(|run| run.activity().may_give_way());
                let _ = timeout(DRAIN_DEADLINE, poll(TICK / 5, is_idle)).await;
            }
        } else if let (Err(error), Purpose::Review) = (&found, order.purpose)
            && lock(&self.state).outdated_run(&self.mesh.members(), &key).is_some()
        {
            tracing::warn!("the files of {} were replaced, and it goes on with the earlier ones: {error}", spec.model);
        }
        found
    }

    /// Finds a placement, and leads its run if that is this node's part.
    async fn fulfil(self: Arc<Self>, order: Order) {
        let launch = tokio::select! {
            biased;
            found = self.prepare_launch(&order) => found,
            () = poll(TICK, || lock(&self.state).reconciler.awaiting(&order).is_none()) => return,
        };
        let epoch = launch.iter().flatten().next().map_or(0, |launch| launch.config.epoch);
        let started = self.update(|state, ledger| {
            let answer = launch.as_ref().map(|launch| launch.as_ref().map(|launch| launch.assignment.clone()));
            let view = state.view(&self.mesh.members(), ledger);
            let is_mine = state.reconciler.placed(ledger, &view, &order, answer.map_err(Error::clone), epoch);
            let launch = launch.ok()?.filter(|_| is_mine)?;
            let (run, commands) = Run::new(&launch);
            state.runs.insert(epoch, run.clone());
            Some((launch, run, commands))
        });
        let Some((launch, run, commands)) = started else { return };
        let (key, loads) = (order.record.key(), &self.placer.expert_loads);
        let count_experts = &|more: &[Vec<u32>]| expert_load::count(&mut lock(loads), key.clone(), more);
        let supervisor = Supervisor { registry: &self.registry, run: &run, launch, commands, count_experts };
        if let Some((node, blame, error)) = supervisor.supervise().await {
            self.links.doubt();
            self.update(|state, _| state.reconciler.failed(epoch, Some(node), blame, error, state.started.elapsed()));
        }
    }

    async fn give_way(self: Arc<Self>, Evict(key): Evict) -> Result<(), Error> {
        let attempt = |state: &mut State, ledger: &mut Ledger| {
            let Some(Record { spec, .. }) = ledger.get(&key) else { return true };
            let may_go = !spec.pinned && state.run_of(&key).is_some_and(|run| run.activity().may_give_way());
            if may_go {
                tracing::info!("{} is idle, and gives way to another model", spec.model);
                ledger.remove(&key, false, clock());
            }
            may_go
        };
        timeout(GIVE_WAY_DEADLINE, poll(TICK / 5, || self.update(attempt))).await.map_err(|_| Error::InUse(key.clone()))
    }

    async fn await_idle(self: Arc<Self>, AwaitIdle(key, is_needed): AwaitIdle) -> Result<(), Error> {
        let is_idle = || lock(&self.state).run_of(&key).is_none_or(|run| run.activity().may_give_way());
        let patience = if is_needed { GIVE_WAY_DEADLINE } else { SHORT_GIVE_WAY_DEADLINE };
        timeout(patience, poll(TICK / 5, is_idle)).await.map_err(|_| Error::BusyAsLoaded(key.clone()))
    }

    async fn shrink(self: Arc<Self>, Shrink(key, giving, is_needed): Shrink) -> Result<(), Error> {
        // A request that is on its way finds the next run, and only a shorter context could fail it.
        let is_idle = |run: &Arc<Run>| {
            if giving == Giving::Pool { run.activity().idle_time().is_some() } else { run.activity().may_give_way() }
        };
        let attempt = |state: &mut State, ledger: &mut Ledger| {
            let may_go = state.run_of(&key).is_none_or(is_idle);
            if may_go
                && let Some(Plan { context, pool_tokens, .. }) = state.reconciler.shrink(ledger, &key, giving, clock())
            {
                tracing::info!(
                    "{key} is idle, and keeps a context of {context} and a pool of {pool_tokens} to make room for another model"
                );
            }
            may_go
        };
        let patience = if is_needed { GIVE_WAY_DEADLINE } else { SHORT_GIVE_WAY_DEADLINE };
        timeout(patience, poll(TICK / 5, || self.update(attempt))).await.map_err(|_| Error::InUse(key.clone()))?;
        // Until its next run has the runners, the caller would take all of their memory.
        let has_runners = || {
            let state = lock(&self.state);
            let listen = |run: &Arc<Run>| run.activity().report.ranks.iter().all(|rank| rank.pid.is_some());
            state.run_of(&key).is_some_and(listen) || !state.reconciler.controllers.contains_key(&key)
        };
        let _ = timeout(GIVE_WAY_DEADLINE, poll(TICK / 25, has_runners)).await;
        Ok(())
    }
}

/// For what turns true with time alone, or wakes nobody.
async fn poll(interval: Duration, is_done: impl Fn() -> bool) {
    while !is_done() {
        sleep(interval).await;
    }
}
