//! How many prompt tokens a step may take. A step cannot be interrupted, so its length is how long a cancelled
//! request keeps every rank busy, and how long a new one waits.

use super::MIN_CHUNK;
use std::ops::RangeInclusive;
use std::time::Duration;

pub(super) const STEP_TIME: Duration = Duration::from_millis(800);
/// Until a step has been timed.
const FIRST_CHUNK: usize = 128;

pub(super) struct Pace {
    step_time: Duration,
    bounds: RangeInclusive<usize>,
    chunk: usize,
}

impl Pace {
    pub fn new(step_time: Duration, least: usize, most: usize) -> Self {
        Self { step_time, bounds: least.min(most)..=most, chunk: FIRST_CHUNK }
    }

    pub fn chunk(&self) -> usize {
        self.chunk.clamp(*self.bounds.start(), *self.bounds.end())
    }

    /// Learns from a step with this many prompt tokens. A short one mostly shows the cost of any step.
    pub fn note(&mut self, tokens: usize, took: Duration) {
        let fitting = (tokens as f64 * self.step_time.div_duration_f64(took)) as usize / MIN_CHUNK * MIN_CHUNK;
        if tokens >= *self.bounds.start() || fitting > self.chunk {
            self.chunk = fitting;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_settle_at_what_fits_the_step_time_within_their_bounds() {
        for (tokens_per_s, expected) in [(10.0, 64), (130.0, 96), (330.0, 256), (1e4, 512)] {
            let mut pace = Pace::new(STEP_TIME, 64, 512);
            for _ in 0..3 {
                pace.note(pace.chunk(), Duration::from_secs_f64(pace.chunk() as f64 / tokens_per_s));
                pace.note(2, Duration::from_millis(100));
            }
            assert_eq!(pace.chunk(), expected);
        }
    }
}
