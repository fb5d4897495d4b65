//! How a caller waits: spinning, then yielding its core, then asleep in the kernel.

use std::time::Duration;
use std::{hint, thread};

use super::Endpoint;
use super::peer::INBOX_BYTES;
use crate::os::PollSet;
use crate::ranks::bit;

/// A peer with a core of its own often answers within this.
const SPIN: Duration = Duration::from_micros(20);

/// Covers the skew between ranks in a decoding step, so that no step pays for a wake-up. Yielding meanwhile lets a
/// peer that shares this core run.
const YIELD: Duration = Duration::from_micros(1500);

/// How often a waiting caller is asked whether it wants to stop.
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// How often a caller that holds the endpoint looks for requests on behalf of the service thread.
const REQUEST_PERIOD: Duration = Duration::from_millis(1);

/// The ranks that a caller waits to read from and to write to, one bit each.
#[derive(Clone, Copy)]
pub(crate) struct Interest {
    pub read: u64,
    pub write: u64,
}

impl Interest {
    pub const NONE: Self = Self { read: 0, write: 0 };
}

pub(super) struct Wait {
    deadline: Duration,
    last_progress: Duration,
    last_asked: Duration,
    /// The time at the latest pause.
    pub now: Duration,
}

impl Wait {
    /// Starts the deadline afresh.
    pub fn extend(&mut self, limit: Duration) {
        self.deadline = self.now.saturating_add(limit);
    }
}

impl Endpoint {
    pub(super) fn begin_wait(&mut self, limit: Duration) -> Wait {
        let now = self.keep_time();
        Wait { deadline: now.saturating_add(limit), last_progress: now, last_asked: now, now }
    }

    /// Passes a little time after an attempt that did not finish. Returns false once the deadline is reached.
    pub(super) fn pause(&mut self, wait: &mut Wait, progressed: bool, interest: Interest) -> bool {
        let now = self.keep_time();
        wait.now = now;
        if progressed {
            wait.last_progress = now;
        }
        if now - wait.last_asked >= INTERRUPT_PERIOD {
            wait.last_asked = now;
            if self.interrupt.as_ref().is_some_and(|wants_to_stop| wants_to_stop()) {
                self.give_up();
            }
        }
        if now >= wait.deadline {
            return false;
        }
        let idle = now - wait.last_progress;
        if idle < SPIN {
            hint::spin_loop();
        } else if idle < YIELD {
            thread::yield_now();
        } else if self.failure.is_none() {
            let mut set = std::mem::take(&mut self.poll_set);
            let limit = self.prepare_sleep(interest, INBOX_BYTES, &mut set);
            let patience = if self.interrupt.is_some() { INTERRUPT_PERIOD } else { Duration::MAX };
            set.wait(limit.min(patience).min(wait.deadline - now));
            self.poll_set = set;
            self.attend();
        }
        true
    }

    /// The time. A caller that never rests keeps the service thread out, so heartbeats are its duty as well.
    fn keep_time(&mut self) -> Duration {
        let now = self.clock.now();
        let requests_are_due = !self.tables.is_empty() && now >= self.last_attended + REQUEST_PERIOD;
        if (now >= self.next_heartbeat() || requests_are_due) && !self.peers.is_empty() {
            self.attend();
        }
        now
    }

    /// Moves all unfinished transfers and the reads of `interest` one step, and says whether anything moved.
    pub(super) fn advance_transfers(&mut self, interest: Interest, inbox_limit: usize) -> bool {
        let mut progressed = false;
        for peer in &mut self.peers {
            progressed |= peer.push(&mut self.pool);
            if interest.read & bit(peer.rank) != 0 || peer.is_due(inbox_limit) {
                progressed |= peer.pull(inbox_limit, &mut self.pool);
            }
        }
        progressed | self.answer_requests()
    }

    /// Fills `set` with all that could bring work, and returns how long to sleep on it.
    pub(super) fn prepare_sleep(&mut self, interest: Interest, inbox_limit: usize, set: &mut PollSet) -> Duration {
        set.clear();
        let mut has_work = self.can_answer();
        for peer in &mut self.peers {
            let bit = bit(peer.rank);
            has_work |= peer.watch(interest.read & bit != 0, interest.write & bit != 0, inbox_limit, set);
        }
        if has_work { Duration::ZERO } else { self.next_heartbeat().saturating_sub(self.clock.now()) }
    }
}
