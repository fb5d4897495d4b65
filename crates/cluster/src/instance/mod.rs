//! A run: one launch of an instance, led by the node of rank 0, which also holds the tokenizer.

mod ranks;
mod serving;
mod supervisor;
mod traffic;
mod usage;

pub(crate) use traffic::Traffic;

use crate::calls::{RunCall, reply};
use crate::encoding::SharedTokenizer;
use crate::files::Need;
use crate::ledger::{Placement, Spec};
use crate::placing::Draft;
use crate::report::RunReport;
use crate::wire::Channel;
use crate::{Error, InstanceState, Node, RankStatus, lock};
use pyrosome_checkpoint::Model;
use pyrosome_engine::{Event, MAX_REQUESTS, PackedTask};
use pyrosome_planner::{Plan, TransportChoice};
use serving::{Job, Place};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{Notify, Semaphore, mpsc, watch};
use usage::Usage;

/// All that it takes to start a run.
pub(crate) struct Launch {
    pub model: Model,
    pub draft: Option<Draft>,
    pub placement: Placement,
    /// By rank.
    pub needs: Vec<Need>,
    /// Whether some node has yet to get its files.
    pub downloads: bool,
}

struct Progress {
    state: InstanceState,
    ranks: Vec<RankStatus>,
    /// Present while the run is ready.
    tokenizer: Option<Arc<SharedTokenizer>>,
    /// What requests are told once it has ended.
    ending: Option<Error>,
}

pub(crate) struct Run {
    epoch: u64,
    spec: Spec,
    plan: Plan,
    transport: TransportChoice,
    progress: watch::Sender<Progress>,
    usage: Mutex<Usage>,
    jobs: mpsc::Sender<Job>,
    /// One for each request that it may hold.
    places: Semaphore,
    /// Rung when a request ends, so that rank 0 hears at once of one whose client left.
    departures: Notify,
}

impl Run {
    /// `None` if the placement has no plan.
    pub fn start(node: &Node, epoch: u64, spec: Spec, launch: Launch) -> Option<Arc<Self>> {
        let plan = launch.placement.plan()?.clone();
        let state = if launch.downloads { InstanceState::Downloading } else { InstanceState::Loading };
        let ranks = plan.ranks.iter().map(RankStatus::planned).collect();
        let (jobs, queue) = mpsc::channel(MAX_REQUESTS);
        let run = Arc::new(Self {
            epoch,
            transport: launch.placement.transport(&spec.options),
            spec,
            progress: watch::Sender::new(Progress { state, ranks, tokenizer: None, ending: None }),
            usage: Mutex::new(Usage::new(plan.ranks.len())),
            plan,
            jobs,
            places: Semaphore::new(MAX_REQUESTS),
            departures: Notify::new(),
        });
        tokio::spawn(supervisor::run(node.clone(), run.clone(), launch, queue));
        Some(run)
    }

    /// Open requests go on wherever the instance runs next.
    pub fn stop(&self) {
        self.end(Error::Moving(self.spec.model.to_string()));
    }

    fn end(&self, error: Error) {
        self.progress.send_modify(|progress| {
            progress.tokenizer = None;
            progress.ending.get_or_insert(error);
        });
    }

    async fn ending(&self) -> Error {
        let mut changes = self.progress.subscribe();
        loop {
            if let Some(ending) = changes.borrow_and_update().ending.clone() {
                return ending;
            }
            // It cannot fail, since `self` holds the sender.
            let _ = changes.changed().await;
        }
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

    pub fn report(&self) -> RunReport {
        let usage = lock(&self.usage);
        RunReport {
            epoch: self.epoch,
            nodes: self.plan.ranks.iter().map(|rank| rank.id.clone()).collect(),
            ranks: self.progress.borrow().ranks.clone(),
            busy: usage.is_busy(),
            sample: usage.sample.clone(),
        }
    }

    fn tokenizer(&self) -> Result<Arc<SharedTokenizer>, Error> {
        let progress = self.progress.borrow();
        let gone = || progress.ending.clone().unwrap_or_else(|| Error::Moving(self.spec.model.to_string()));
        progress.tokenizer.clone().ok_or_else(gone)
    }

    /// Replies once the request is running or queued, and then with each token.
    async fn generate(&self, channel: &mut Channel, task: PackedTask) -> io::Result<()> {
        let mut place = None;
        reply(channel, async { Place::take(self, task).await.map(|taken| place = Some(taken)) }).await?;
        while let Some(held) = &mut place {
            let mut more = false;
            let next = async { held.next().await.inspect(|event: &Event| more = !event.is_last()) };
            reply(channel, next).await?;
            place.take_if(|_| !more);
        }
        Ok(())
    }
}

impl Node {
    pub(crate) async fn answer_for_run(&self, channel: &mut Channel, epoch: u64, call: RunCall) -> io::Result<()> {
        let Some(run) = self.peek(|state| state.runs.get(&epoch).cloned()) else {
            return reply::<()>(channel, async { Err(Error::Moving("the model".to_owned())) }).await;
        };
        let _visit = usage::Visit::begin(&run.usage, matches!(call, RunCall::Submit(_)));
        match call {
            RunCall::Vocabulary => reply(channel, async { Ok(run.tokenizer()?.vocabulary().clone()) }).await,
            RunCall::Encode(window) => {
                reply(channel, async { run.tokenizer()?.encode(&run.spec.model, window).await }).await
            }
            RunCall::Submit(task) => run.generate(channel, task).await,
        }
    }
}
