//! Notices a rank that is alive and gets nowhere, as when a GPU or a disk stops answering.
//!
//! It counts the ticks of another thread and not the time, so a process that was stopped or asleep loses no patience.

use crate::Error;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const USUAL_STEPS: u32 = 20;
const LEAST_PATIENCE: Duration = Duration::from_secs(30);
/// Without a byte loaded. A disk may have to spin up, and a driver to compile its kernels.
const LOADING_PATIENCE: Duration = Duration::from_secs(120);
/// What is left of a slow step's time after each faster one of its size.
const FADING: f64 = 0.95;

#[derive(Clone, Copy, Default)]
pub(crate) enum Activity {
    #[default]
    Idle,
    Loading,
    /// With its patience, which rank 0 sets for all ranks.
    Step(Duration),
}

#[derive(Default)]
struct State {
    activity: Activity,
    spent: Duration,
    /// Whether it has waited for another rank since the last tick.
    has_waited: bool,
    /// By the number of tokens, rounded up to a power of two.
    usual_steps: BTreeMap<usize, Duration>,
}

#[derive(Clone, Default)]
pub(crate) struct Watchdog(Arc<Mutex<State>>);

impl Watchdog {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn begin(&self, activity: Activity) {
        let mut state = self.state();
        (state.activity, state.spent) = (activity, Duration::ZERO);
    }

    pub fn note_progress(&self) {
        self.state().spent = Duration::ZERO;
    }

    pub fn note_wait(&self) {
        self.state().has_waited = true;
    }

    /// A step that took longer than it may has been through a pause, and teaches nothing. Nor does one that computes nothing.
    pub fn note_step(&self, tokens: usize, took: Duration) {
        if tokens > 0 && took < self.patience() {
            let mut state = self.state();
            let usual = state.usual_steps.entry(tokens.next_power_of_two()).or_default();
            *usual = took.max(usual.mul_f64(FADING));
        }
    }

    /// A step of a new size is taken to be as slow for each token as the next smaller one.
    pub fn begin_step(&self, tokens: usize) {
        let size = tokens.next_power_of_two();
        let scaled = |(known, time): (&usize, &Duration)| *time * (size / known) as u32 * USUAL_STEPS;
        let patience = self.state().usual_steps.range(..=size).next_back().map_or(LOADING_PATIENCE, scaled);
        self.begin(Activity::Step(patience.max(LEAST_PATIENCE)));
    }

    pub fn patience(&self) -> Duration {
        if let Activity::Step(patience) = self.state().activity { patience } else { LOADING_PATIENCE }
    }

    /// Fails once the patience is spent. Waiting for other ranks spends it at half the rate, so that the one that is
    /// stuck speaks first, and not at all while they load.
    pub fn tick(&self, period: Duration) -> Result<(), Error> {
        let (patience, mut state) = (self.patience(), self.state());
        let (cost, what) = match (state.activity, std::mem::take(&mut state.has_waited)) {
            (Activity::Idle, _) | (Activity::Loading, true) => return Ok(()),
            (Activity::Loading, false) => (period, "loading"),
            (Activity::Step(_), false) => (period, "a step"),
            (Activity::Step(_), true) => (period / 2, "a step, in which it waits for other ranks,"),
        };
        state.spent += cost;
        if state.spent < patience { Ok(()) } else { Err(Error::Stuck { what, seconds: patience.as_secs() }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// `each_second` is what the rank does meanwhile.
    fn seconds_until_noticed(watchdog: &Watchdog, each_second: fn(&Watchdog)) -> Option<u64> {
        (1..=10_000).find(|_| {
            each_second(watchdog);
            watchdog.tick(SECOND).is_err()
        })
    }

    #[test]
    fn a_step_gets_twenty_times_what_is_usual_for_its_size_and_at_least_thirty_seconds() {
        let watchdog = Watchdog::default();
        let noticed = |tokens, each_second| {
            watchdog.begin_step(tokens);
            seconds_until_noticed(&watchdog, each_second).unwrap()
        };
        watchdog.note_step(1, SECOND / 4);
        assert_eq!([1, 500].map(|tokens| noticed(tokens, |_| ())), [30, 2560]);
        watchdog.note_step(512, 40 * SECOND);
        assert_eq!([1, 500].map(|tokens| noticed(tokens, |_| ())), [30, 800]);
        assert_eq!(noticed(1, Watchdog::note_wait), 60);

        watchdog.note_step(1, 3600 * SECOND);
        assert_eq!(noticed(1, |_| ()), 30, "a night's sleep is no usual step");
        watchdog.note_step(1, 7 * SECOND);
        assert_eq!(noticed(1, |_| ()), 140);
        (0..100).for_each(|_| watchdog.note_step(1, SECOND / 4));
        assert_eq!(noticed(1, |_| ()), 30);
    }

    #[test]
    fn loading_may_take_any_time_while_bytes_arrive_here_or_at_another_rank() {
        let watchdog = Watchdog::default();
        assert_eq!(seconds_until_noticed(&watchdog, |_| ()), None);
        watchdog.begin(Activity::Loading);
        assert_eq!(seconds_until_noticed(&watchdog, Watchdog::note_wait), None);
        assert_eq!(seconds_until_noticed(&watchdog, Watchdog::note_progress), None);
        watchdog.note_progress();
        assert_eq!(seconds_until_noticed(&watchdog, |_| ()), Some(120));
    }
}
