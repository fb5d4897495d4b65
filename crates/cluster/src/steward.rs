//! Carrying out what the reconciler decides: finding placements, and starting and stopping runs.

use crate::instance::{Launch, Run};
use crate::ledger::Record;
use crate::node::random;
use crate::reconciler::{Duty, Order, Phase, Purpose, View, steward};
use crate::report::{DutyReport, Report};
use crate::state::{State, clock};
use crate::{Error, InstanceState, Node};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;
use tokio::time::{sleep, timeout};

const TICK: Duration = Duration::from_millis(250);
/// An instance that has been idle this long may be moved to a better plan.
const QUIET: Duration = Duration::from_secs(5);
/// How long a model that needs memory waits for the one that holds it to finish its requests.
const GIVE_WAY_DEADLINE: Duration = Duration::from_secs(30);
/// How long a request may take to reach a run that it has found ready.
const ARRIVAL: Duration = Duration::from_secs(2);
/// How long new requests wait for the answers that began on files that have been replaced.
const DRAIN_DEADLINE: Duration = Duration::from_secs(60);

impl State {
    fn view(&self) -> View {
        let mut staying: Vec<&Report> = self.members.staying().collect();
        staying.sort_by_key(|report| &report.profile.id);
        let (mut members, mut capacity) = (DefaultHasher::new(), DefaultHasher::new());
        let mut files: BTreeMap<String, DefaultHasher> = BTreeMap::new();
        for report in &staying {
            for (key, copy) in &report.whole {
                (&report.profile.id, &copy.stamp).hash(files.entry(key.clone()).or_default());
                (&copy.stamp, copy.content.is_some()).hash(&mut capacity);
            }
            (&report.profile.id, report.profile.incarnation).hash(&mut members);
            (&report.hosted, report.speed.map(|speed| speed.bytes_per_s.to_bits())).hash(&mut capacity);
            for link in &report.links {
                let rates = link.rates.iter().map(|rate| rate.message_s().to_bits());
                (&link.to, rates.fold(0, u64::wrapping_add)).hash(&mut capacity);
            }
        }
        members.finish().hash(&mut capacity);
        let idle = self.runs.iter().filter(|(_, run)| run.idle_time() >= Some(QUIET));
        View {
            now: self.started.elapsed(),
            clock: clock(),
            nodes: staying.iter().map(|report| report.profile.id.clone()).collect(),
            members: members.finish(),
            capacity: capacity.finish(),
            idle: idle.map(|(&epoch, _)| epoch).collect(),
            outdated: self.reconciler.duties.iter().filter_map(|(key, duty)| self.outdated_run(key, duty)).collect(),
            files: files.into_iter().map(|(key, hasher)| (key, hasher.finish())).collect(),
        }
    }

    /// The epoch of a ready run, if a node that held its files has read others in their place.
    fn outdated_run(&self, key: &str, duty: &Duty) -> Option<u64> {
        let (epoch, identity) = (duty.epoch()?, duty.identity()?);
        let holders = self.members.staying().filter(|report| identity.holders.contains(&report.profile.id));
        let mut copies = holders.filter_map(|report| report.whole.get(key));
        let is_replaced = copies.any(|copy| copy.content.is_some() && !identity.matches(copy));
        (is_replaced && self.runs.get(&epoch)?.state() == InstanceState::Ready).then_some(epoch)
    }

    /// Adds to each run's identity the content that a node has found in its files since it was placed.
    fn learn_contents(&mut self) {
        for (key, duty) in &mut self.reconciler.duties {
            if let Phase::Running { placement, .. } = &mut duty.phase
                && let Some(identity) = &mut placement.identity
            {
                identity.learn(self.members.up().filter_map(|report| report.whole.get(key)));
            }
        }
    }

    /// The steward of an instance and what it says of it, if it has taken it up yet.
    pub(crate) fn duty_of(&self, record: &Record) -> Option<(&str, &DutyReport)> {
        let nodes = self.members.staying_ids();
        let report = self.members.get(steward(record, &nodes)?)?;
        let duty = report.duties.get(&record.key()).filter(|duty| duty.generation == record.version.generation)?;
        Some((&report.profile.id, duty))
    }

    pub(crate) fn duty_reports(&self) -> BTreeMap<String, DutyReport> {
        let report = |(key, duty): (&String, &Duty)| {
            let run = duty.epoch().and_then(|epoch| self.runs.get(&epoch));
            let recovers =
                duty.troubles.last.is_some() && self.ledger.get(key).is_some_and(|record| record.placement.served);
            let (state, error) = match (&duty.phase, run.map_or(InstanceState::Loading, |run| run.state())) {
                (Phase::Blocked { error, .. } | Phase::GaveUp(error), _) => {
                    (InstanceState::Failed, Some(error.clone()))
                }
                _ if duty.draining => (InstanceState::Loading, None),
                (_, InstanceState::Loading) if recovers => (InstanceState::Recovering, duty.troubles.last.clone()),
                (_, state) => (state, duty.troubles.last.clone()),
            };
            let (run, identity) = (run.map(|run| run.report()), duty.identity().cloned());
            (key.clone(), DutyReport { generation: duty.generation, state, error, run, identity })
        };
        self.reconciler.duties.iter().map(report).collect()
    }

    fn stop_unwanted_runs(&mut self) {
        self.runs.extract_if(.., |&epoch, _| !self.reconciler.runs(epoch)).for_each(|(_, run)| run.stop());
    }

    fn log_lasting_failures(&self) {
        for (key, duty) in self.duty_reports() {
            let before = self.members.own.duties.get(&key).filter(|before| before.state == InstanceState::Failed);
            if let (InstanceState::Failed, Some(error), None) = (duty.state, duty.error, before) {
                tracing::error!("{error}");
            }
        }
    }
}

impl Node {
    pub(crate) async fn keep_reconciling(self) {
        let mut changes = self.changes();
        loop {
            let orders = self.update(|state| {
                state.learn_contents();
                let view = state.view();
                let orders = state.reconciler.tick(&mut state.ledger, &view);
                state.stop_unwanted_runs();
                orders
            });
            for order in orders {
                tokio::spawn(self.clone().fulfil(order));
            }
            let _ = timeout(TICK, changes.changed()).await;
        }
    }

    /// If a running instance is to take up other files, this also lets its answers end on those that they began on.
    async fn prepare_launch(&self, order: &Order) -> Result<Option<Launch>, Error> {
        let (found, Record { spec, placement, .. }) = (self.find_placement(order).await, &order.record);
        let key = order.record.key();
        let new = found.iter().flatten().find_map(|launch| launch.placement.identity.as_ref());
        if let (Some(old), Some(new)) = (placement.identity.as_ref().filter(|_| placement.served), new)
            && !old.is_same(new)
        {
            tracing::info!("{} ran on {old}, and is loaded from other files now, {new}", spec.model);
            if order.purpose == Purpose::Review {
                self.update(|state| state.reconciler.drain(order.ticket));
                sleep(ARRIVAL).await;
                let is_busy = |state: &mut State| {
                    let run = state.reconciler.duties.get(&key).and_then(|duty| state.runs.get(&duty.epoch()?));
                    run.is_some_and(|run| !run.may_give_way())
                };
                let _ = timeout(DRAIN_DEADLINE, async {
                    while self.peek(is_busy) {
                        sleep(TICK / 5).await;
                    }
                })
                .await;
            }
        } else if let (Err(error), Purpose::Review) = (&found, order.purpose)
            && self.peek(|state| state.outdated_run(&key, state.reconciler.duties.get(&key)?)).is_some()
        {
            tracing::warn!("the files of {} were replaced, and it goes on with the earlier ones: {error}", spec.model);
        }
        found
    }

    async fn fulfil(self, order: Order) {
        let withdrawn = async {
            while self.peek(|state| state.reconciler.awaits(order.ticket)) {
                sleep(TICK).await;
            }
        };
        let found = tokio::select! {
            found = self.prepare_launch(&order) => found,
            () = withdrawn => return,
        };
        let (launch, epoch): (Result<Option<Launch>, Error>, u64) = match random() {
            Ok(epoch) => (found, epoch),
            Err(error) => (Err(error), 0),
        };
        self.update(|state| {
            let answer = launch.as_ref().map(|launch| launch.as_ref().map(|launch| launch.placement.clone()));
            let view = state.view();
            let starts = state.reconciler.placed(&mut state.ledger, &view, &order, answer.map_err(Error::clone), epoch);
            state.stop_unwanted_runs();
            if let (true, Ok(Some(launch))) = (starts, launch) {
                state.runs.extend(Run::start(&self, epoch, order.record.spec, launch).map(|run| (epoch, run)));
            }
            state.log_lasting_failures();
        });
    }

    pub(crate) fn run_failed(&self, epoch: u64, blamed: Option<String>, error: Error) {
        self.update(|state| {
            state.links.doubt();
            state.reconciler.failed(epoch, blamed, error, state.started.elapsed());
            state.log_lasting_failures();
        });
    }

    /// Removes an unpinned instance of which this node is the steward, as soon as it is idle.
    pub(crate) async fn give_way(&self, key: &str) -> Result<(), Error> {
        let attempt = |state: &mut State| {
            let Some(Record { spec, .. }) = state.ledger.get(key) else { return Some(()) };
            let duty = state.reconciler.duties.get(key).filter(|_| !spec.pinned)?;
            state.runs.get(&duty.epoch()?).filter(|run| run.may_give_way())?;
            tracing::info!("{} is idle, and gives way to another model", spec.model);
            state.ledger.evict(key, clock());
            Some(())
        };
        let wait = async {
            while self.update(attempt).is_none() {
                sleep(TICK / 5).await;
            }
        };
        timeout(GIVE_WAY_DEADLINE, wait).await.map_err(|_| Error::InUse(key.to_owned()))
    }
}
