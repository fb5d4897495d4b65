//! How long a step of decoding takes, by its number of tokens.

use super::blend;
use std::collections::BTreeMap;

/// After this many steps a time is forgotten, so that a size that was once slow gets another try.
const MAX_AGE_STEPS: u64 = 400;
/// What one more token is hoped to add to a step, until that has been timed.
const HOPED_COST: f64 = 0.15;

#[derive(Default)]
pub(super) struct StepTimes {
    /// Seconds, and the step at which they were last seen.
    by_tokens: BTreeMap<usize, (f64, u64)>,
    steps: u64,
}

impl StepTimes {
    pub fn note(&mut self, tokens: usize, seconds: f64) {
        self.steps += 1;
        self.by_tokens.retain(|_, (_, seen)| self.steps - *seen < MAX_AGE_STEPS);
        let (mean, seen) = self.by_tokens.entry(tokens).or_insert((seconds, 0));
        // A neighbour can only slow a step down, so a quick one says more.
        let weight = if seconds < *mean { 0.5 } else { 0.2 };
        blend(mean, seconds.min(2.0 * *mean), weight);
        *seen = self.steps;
    }

    /// The seconds of a step of `tokens`, and of one with `more`. An untimed size is estimated hopefully.
    pub fn compare(&self, tokens: usize, more: usize) -> Option<(f64, f64)> {
        let &(without, _) = self.by_tokens.get(&tokens)?;
        let (&nearest, &(seconds, _)) = self.by_tokens.range(tokens..=tokens + more).next_back()?;
        let (added, by) =
            if nearest == tokens { (HOPED_COST * without, 1) } else { (seconds - without, nearest - tokens) };
        Some((without, without + added.max(0.0) * (more as f64 / by as f64).sqrt()))
    }
}
