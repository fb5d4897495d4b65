//! Whether a run is in use, and how fast it decodes.

use crate::instances::status::RankStatus;
use crate::instances::traffic::Traffic;
use pyrosome_engine::Figures;
use pyrosome_mesh::{clock, lock};
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;
use tokio::time::Instant;

/// A run counts as busy for this long after a call, which spans the gaps between the calls of one request.
const LINGER: Duration = Duration::from_secs(2);
/// The measured speed is a mean over roughly the last 256 to 512 tokens.
const WINDOW_TOKENS: f64 = 512.0;
const LEAST_TOKENS: f64 = 8.0;

#[derive(Default)]
pub(super) struct Usage {
    open_calls: usize,
    /// When it became ready or last answered, by both clocks.
    last_use: Option<(Instant, u64)>,
    /// Whether a request has been tokenized, or the run loaded for one, and has yet to generate.
    expects_more: bool,
    tokens: f64,
    seconds: f64,
    /// The latest of each rank.
    pub figures: Vec<Figures>,
    pub ranks: Vec<RankStatus>,
    pub traffic: Traffic,
}

impl Usage {
    pub fn new(ranks: Vec<RankStatus>) -> Self {
        Self { expects_more: true, figures: vec![Figures::default(); ranks.len()], ranks, ..Self::default() }
    }

    pub fn touch(&mut self) {
        self.last_use = Some((Instant::now(), clock()));
    }

    pub fn idle_time(&self) -> Option<Duration> {
        self.last_use.filter(|_| self.open_calls == 0).map(|(time, _)| time.elapsed())
    }

    pub fn is_busy(&self) -> bool {
        self.idle_time() < Some(LINGER)
    }

    pub fn may_give_way(&self) -> bool {
        !self.is_busy() || (self.idle_time().is_some() && !self.expects_more)
    }

    /// Counts the time between two tokens of a request that had the run to itself.
    pub fn note_token(&mut self, gap: Duration) {
        if self.tokens >= WINDOW_TOKENS {
            (self.tokens, self.seconds) = (self.tokens / 2.0, self.seconds / 2.0);
        }
        (self.tokens, self.seconds) = (self.tokens + 1.0, self.seconds + gap.as_secs_f64());
    }

    pub fn take_sample(&mut self, teams: &[Range<usize>], open_requests: usize) {
        let speed = Some(self.tokens / self.seconds).filter(|speed| speed.is_finite() && self.tokens >= LEAST_TOKENS);
        let idle_since = self.last_use.filter(|_| self.open_calls == 0).map(|(_, time)| time);
        (self.traffic.idle_since, self.traffic.decode_tokens_per_s) = (idle_since, speed);
        self.traffic.update(&mut self.ranks, &self.figures, teams, open_requests);
    }
}

pub(super) struct OpenCall<'u> {
    usage: &'u Mutex<Usage>,
    is_last_of_request: bool,
}

impl<'u> OpenCall<'u> {
    pub fn begin(usage: &'u Mutex<Usage>, is_last_of_request: bool) -> Self {
        lock(usage).open_calls += 1;
        Self { usage, is_last_of_request }
    }
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        let mut usage = lock(self.usage);
        (usage.open_calls, usage.expects_more) = (usage.open_calls - 1, !self.is_last_of_request);
        usage.touch();
    }
}
