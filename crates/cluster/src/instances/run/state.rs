//! What a run's supervisor, its requests and its coordinator share.

use super::usage::Usage;
use crate::error::Error;
use crate::files::{RankSource, SharedTokenizer};
use crate::instances::draft::Draft;
use crate::instances::ledger::{Assignment, Spec};
use crate::instances::snapshot::RunReport;
use crate::instances::status::{InstanceState, RankStatus};
use pyrosome_checkpoint::Model;
use pyrosome_engine::runner::Blame;
use pyrosome_engine::{Event, Failure, MAX_REQUESTS, PackedTask};
use pyrosome_mesh::{Members, lock};
use pyrosome_planner::{Plan, TransportChoice};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{Notify, Semaphore, mpsc, watch};

/// All that it takes to start a run.
pub(crate) struct Launch {
    pub model: Model,
    pub draft: Option<Draft>,
    pub assignment: Assignment,
    /// By rank.
    pub needs: Vec<RankSource>,
    /// Whether some node has yet to get its files.
    pub downloads: bool,
}

/// What a run tells its coordinator.
pub(crate) enum Change {
    /// Its report has changed.
    Progress,
    Ready,
    /// By layer and expert: how many tokens have chosen it since the last such news.
    ExpertLoad(Vec<Vec<u32>>),
    /// With the node at fault, if that is known.
    Failed(Option<String>, Blame, Error),
}

/// `None` says that the request's grammar is usable.
pub(super) type Client = mpsc::Sender<Option<Result<Event, Failure>>>;
pub(super) type Job = (PackedTask, Client);

pub(super) struct Progress {
    pub state: InstanceState,
    /// Present while the run is ready.
    pub tokenizer: Option<SharedTokenizer>,
    /// What requests are told once it has ended.
    ending: Option<Error>,
}

pub(crate) struct Run {
    pub(super) epoch: u64,
    pub(super) spec: Spec,
    pub plan: Plan,
    pub(super) transport: TransportChoice,
    pub(super) progress: watch::Sender<Progress>,
    pub(super) usage: Mutex<Usage>,
    pub(super) jobs: mpsc::Sender<Job>,
    /// One for each request that it may hold.
    pub(super) places: Semaphore,
    /// Rung when a request ends, so that rank 0 hears at once of one whose client left.
    pub(super) departures: Notify,
}

impl Run {
    /// With the queue of its requests. `None` if the launch has no plan.
    pub fn new(epoch: u64, spec: Spec, launch: &Launch) -> Option<(Arc<Self>, mpsc::Receiver<Job>)> {
        let (plan, transport) = (launch.assignment.plan()?.clone(), launch.assignment.transport(&spec.options));
        let state = if launch.downloads { InstanceState::Downloading } else { InstanceState::Loading };
        let progress = watch::Sender::new(Progress { state, tokenizer: None, ending: None });
        let usage = Mutex::new(Usage::new(plan.ranks.iter().map(RankStatus::planned).collect()));
        let ((jobs, queue), places, departures) =
            (mpsc::channel(MAX_REQUESTS), Semaphore::new(MAX_REQUESTS), Notify::new());
        Some((Arc::new(Self { epoch, spec, plan, transport, progress, usage, jobs, places, departures }), queue))
    }

    /// Open requests go on wherever the instance runs next. Gossip may tell of a lost node before its rank's call does.
    pub fn stop(&self, members: &Members) {
        let (model, is_ready) = (&self.spec.model, self.state() == InstanceState::Ready);
        self.end(match self.plan.ranks.iter().find(|rank| !members.is_up(&rank.id)) {
            Some(rank) => Error::instance(model, is_ready, format!("node {} was lost", rank.name)),
            None => Error::Moving(model.to_string()),
        });
    }

    pub(super) fn end(&self, error: Error) {
        self.progress.send_modify(|progress| {
            progress.tokenizer = None;
            progress.ending.get_or_insert(error);
        });
    }

    pub(super) async fn ending(&self) -> Error {
        let mut changes = self.progress.subscribe();
        let ending =
            changes.wait_for(|progress| progress.ending.is_some()).await.ok().and_then(|ended| ended.ending.clone());
        ending.expect("`self` holds the sender")
    }

    pub fn state(&self) -> InstanceState {
        self.progress.borrow().state
    }

    /// How long it has been ready with nothing to do.
    pub fn idle_time(&self) -> Option<Duration> {
        lock(&self.usage).idle_time()
    }

    pub fn may_give_way(&self) -> bool {
        lock(&self.usage).may_give_way()
    }

    pub fn take_sample(&self) {
        let teams = match self.plan.layout.expert_ranks {
            Some(_) => Vec::from_iter(std::iter::once(0..self.plan.ranks.len())),
            None => self.plan.layout.teams(),
        };
        lock(&self.usage).take_sample(&teams, MAX_REQUESTS - self.places.available_permits());
    }

    /// It loads or serves, or did a moment ago.
    pub fn is_busy(&self) -> bool {
        lock(&self.usage).is_busy()
    }

    pub fn report(&self) -> RunReport {
        let usage = lock(&self.usage);
        RunReport { epoch: self.epoch, ranks: usage.ranks.clone(), traffic: usage.traffic.clone() }
    }

    pub(super) fn tokenizer(&self) -> Result<SharedTokenizer, Error> {
        let progress = self.progress.borrow();
        let gone = || progress.ending.clone().unwrap_or_else(|| Error::Moving(self.spec.model.to_string()));
        progress.tokenizer.clone().ok_or_else(gone)
    }
}
