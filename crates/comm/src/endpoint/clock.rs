//! Time as this process has lived it.

use std::time::{Duration, Instant};

/// A clock that stands still while the process is suspended, so that it does not blame its own absence on a peer.
///
/// It is read at least once per heartbeat, so a much longer gap between readings can only be such an absence.
pub(super) struct AwakeClock {
    last_reading: Instant,
    awake: Duration,
    longest_step: Duration,
}

impl AwakeClock {
    pub fn new(heartbeat: Duration) -> Self {
        Self { last_reading: Instant::now(), awake: Duration::ZERO, longest_step: 2 * heartbeat }
    }

    pub fn now(&mut self) -> Duration {
        let reading = Instant::now();
        self.awake += (reading - self.last_reading).min(self.longest_step);
        self.last_reading = reading;
        self.awake
    }
}
