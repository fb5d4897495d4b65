//! What a run's supervisor, its requests and its coordinator share.

use crate::error::Error;
use crate::files::{RankSource, SharedTokenizer};
use crate::instances::host::RunConfig;
use crate::instances::ledger::Assignment;
use crate::instances::snapshot::RunReport;
use crate::instances::status::{InstanceState, PrefillStatus, RankStatus};
use pyrosome_engine::runner::{Blame, ToRunner};
use pyrosome_engine::{Event, Failure, Figures, MAX_REQUESTS, MAX_WANTED_TILES};
use pyrosome_mesh::{Members, clock, lock};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::sync::{Semaphore, SetOnce, mpsc};
use tokio::time::Instant;

/// A run counts as busy for this long after a call, which spans the gaps between the calls of one request.
const LINGER: Duration = Duration::from_secs(2);
/// The measured speed is a mean over roughly the last 256 to 512 tokens.
const WINDOW_TOKENS: f64 = 512.0;
const LEAST_TOKENS: f64 = 8.0;

/// All that it takes to start a run.
pub(crate) struct Launch {
    pub config: RunConfig,
    pub assignment: Assignment,
    /// By rank, and then by rank of the nodes that prefill.
    pub sources: Vec<RankSource>,
    /// Whether some node has yet to get its files.
    pub downloads: bool,
}

#[derive(Default)]
pub(crate) struct Activity {
    pub state: InstanceState,
    pub report: RunReport,
    /// Present while the run is ready.
    pub(super) tokenizer: Option<SharedTokenizer>,
    /// By id, where the events of each unfinished request go. `None` says that rank 0 can take it.
    pub(super) clients: BTreeMap<u64, mpsc::Sender<Result<Option<Event>, Failure>>>,
    /// The latest of each rank.
    pub(super) figures: Vec<Figures>,
    pub(super) prefill_figures: Vec<Figures>,
    pub(super) open_calls: usize,
    /// When it became ready or last answered, by both clocks.
    last_use: Option<(Instant, u64)>,
    /// Whether a request has been tokenized, or the run loaded for one, and has yet to generate.
    expects_more: bool,
    /// The request and time of the last token, if that request had the run to itself.
    last_token: Option<(u64, Instant)>,
    tokens: f64,
    seconds: f64,
}

impl Activity {
    pub fn touch(&mut self, expects_more: bool) {
        (self.last_use, self.expects_more) = (Some((Instant::now(), clock())), expects_more);
    }

    /// How long it has been ready with nothing to do.
    pub fn idle_time(&self) -> Option<Duration> {
        self.last_use.filter(|_| self.open_calls == 0).map(|(time, _)| time.elapsed())
    }

    /// It loads or serves, or did a moment ago.
    pub fn is_busy(&self) -> bool {
        self.idle_time() < Some(LINGER)
    }

    pub fn may_give_way(&self) -> bool {
        !self.is_busy() || (self.idle_time().is_some() && !self.expects_more)
    }

    /// Counts the time between two tokens of a request that has the run to itself.
    pub(super) fn note_token(&mut self, request: u64) {
        let before =
            std::mem::replace(&mut self.last_token, (self.clients.len() == 1).then(|| (request, Instant::now())));
        if let Some((_, time)) = before.filter(|&(earlier, _)| earlier == request && self.last_token.is_some()) {
            let kept = if self.tokens >= WINDOW_TOKENS { 0.5 } else { 1.0 };
            (self.tokens, self.seconds) =
                (kept * self.tokens + 1.0, kept * self.seconds + time.elapsed().as_secs_f64());
        }
    }
}

pub(crate) struct Run {
    pub config: RunConfig,
    activity: Mutex<Activity>,
    /// For rank 0.
    pub(super) commands: mpsc::Sender<ToRunner>,
    /// One for each request that it may hold.
    pub(super) places: Semaphore,
    /// What requests are told once it has ended.
    pub(super) ending: SetOnce<Error>,
}

impl Run {
    /// With the queue of its commands, which has room for each request, its cancellation and the tiles under way.
    pub fn new(Launch { config, downloads, .. }: &Launch) -> (Arc<Self>, mpsc::Receiver<ToRunner>) {
        let state = if *downloads { InstanceState::Downloading } else { InstanceState::Loading };
        let ranks = Vec::from_iter(config.plan.ranks.iter().map(RankStatus::planned));
        let figures = vec![Figures::default(); ranks.len()];
        let prefill_figures = vec![Figures::default(); config.plan.all_ranks().count() - ranks.len()];
        let report = RunReport {
            epoch: config.epoch,
            ranks,
            prefill: PrefillStatus::planned(&config.plan),
            ..RunReport::default()
        };
        let activity = Mutex::new(Activity { state, report, figures, prefill_figures, ..Activity::default() });
        let ((commands, queue), places) =
            (mpsc::channel(2 * MAX_REQUESTS + MAX_WANTED_TILES), Semaphore::new(MAX_REQUESTS));
        (Arc::new(Self { config: config.clone(), activity, commands, places, ending: SetOnce::new() }), queue)
    }

    pub fn activity(&self) -> MutexGuard<'_, Activity> {
        lock(&self.activity)
    }

    pub fn is_ready(&self) -> bool {
        self.activity().state == InstanceState::Ready
    }

    /// Open requests go on wherever the instance runs next. Gossip may tell of a lost node before its rank's call does.
    pub fn stop(&self, members: &Members) {
        let RunConfig { name, plan, .. } = &self.config;
        let _ = self.ending.set(match plan.ranks.iter().find(|rank| !members.is_up(&rank.id)) {
            Some(rank) => {
                Error::instance(name, self.is_ready(), format!("node {} was lost", rank.name), Blame::Absence)
            }
            None => Error::Moving(name.to_string()),
        });
    }

    /// Brings up to date the figures that change with every token. Only a node's question does, to keep gossip quiet.
    pub fn take_sample(&self) {
        let Activity { report, figures, prefill_figures, last_use, open_calls, tokens, seconds, .. } =
            &mut *self.activity();
        report.decode_tokens_per_s =
            Some(*tokens / *seconds).filter(|speed| speed.is_finite() && *tokens >= LEAST_TOKENS);
        report.idle_since = last_use.filter(|_| *open_calls == 0).map(|(_, time)| time);
        (report.figures, report.open_requests) = (figures[0], MAX_REQUESTS - self.places.available_permits());
        let ranks = [&mut report.ranks].into_iter().chain(report.prefill.as_mut().map(|prefill| &mut prefill.ranks));
        for ((part, ranks), figures) in self.config.plan.parts().zip(ranks).zip([figures, prefill_figures]) {
            match part.layout.expert_ranks {
                Some(_) => divide_time(ranks, figures),
                None => part
                    .layout
                    .teams()
                    .into_iter()
                    .for_each(|team| divide_time(&mut ranks[team.clone()], &figures[team])),
            }
        }
    }
}

/// Among ranks that meet in collectives. A rank cannot tell a slow link from a slow peer. But the slowest waits for
/// nobody, so its time in collectives is the network's, and what the others spend beyond that is waiting.
fn divide_time(ranks: &mut [RankStatus], figures: &[Figures]) {
    let network = figures.iter().map(|rank| rank.work.collectives).min().unwrap_or_default();
    for (rank, Figures { work, loaded_bytes, .. }) in ranks.iter_mut().zip(figures) {
        (rank.compute_s, rank.tokens, rank.loaded_bytes) = (work.computing.as_secs_f64(), work.tokens, *loaded_bytes);
        rank.network_s = work.sending.saturating_add(network).as_secs_f64();
        // Ranks report at different moments, and a counter must never fall.
        rank.wait_s = work.waiting.saturating_add(work.collectives - network).as_secs_f64().max(rank.wait_s);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_in_collectives_beyond_that_of_the_slowest_rank_is_waiting() {
        let (mut ranks, mut figures) = (vec![RankStatus::default(); 3], [Figures::default(); 3]);
        for (rank, seconds) in figures.iter_mut().zip([5, 2, 0]) {
            (rank.work.collectives, rank.work.sending) = (Duration::from_secs(seconds), Duration::from_secs(1));
        }
        [0..2, 2..3].into_iter().for_each(|team| divide_time(&mut ranks[team.clone()], &figures[team]));
        let times: Vec<_> = ranks.iter().map(|rank| (rank.network_s, rank.wait_s)).collect();
        assert_eq!(times, [(3.0, 3.0), (3.0, 0.0), (1.0, 0.0)]);
    }
}
