//! Carrying out what the reconciler decides: finding placements, and starting and stopping runs.

use crate::instance::{Launch, Run};
use crate::ledger::Record;
use crate::node::random;
use crate::reconciler::{Duty, Order, Phase, View, steward};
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

impl State {
    fn view(&self) -> View {
        let mut staying: Vec<&Report> = self.members.staying().collect();
        staying.sort_by_key(|report| &report.profile.id);
        let (mut members, mut capacity) = (DefaultHasher::new(), DefaultHasher::new());
        for report in &staying {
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
                (Phase::NoRoom { error, .. } | Phase::GaveUp(error), _) => (InstanceState::Failed, Some(error.clone())),
                (_, InstanceState::Loading) if recovers => (InstanceState::Recovering, duty.troubles.last.clone()),
                (_, state) => (state, duty.troubles.last.clone()),
            };
            (key.clone(), DutyReport { generation: duty.generation, state, error, run: run.map(|run| run.report()) })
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

    async fn fulfil(self, order: Order) {
        let withdrawn = async {
            while self.peek(|state| state.reconciler.awaits(order.ticket)) {
                sleep(TICK).await;
            }
        };
        let found = tokio::select! {
            found = self.find_placement(&order) => found,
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
