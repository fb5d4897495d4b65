//! The figures that a run's ranks report, as `status` shows them.

use crate::RankStatus;
use pyrosome_engine::Figures;
use std::ops::Range;

/// What is known of a run's load. Like all of a `Sample`, it is brought up to date only when a node asks.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Traffic {
    pub running: usize,
    pub queued: usize,
    pub pool: pyrosome_engine::PoolUse,
    pub speculation: pyrosome_engine::SpeculationStats,
    ranks: Vec<Times>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
struct Times {
    compute_s: f64,
    network_s: f64,
    wait_s: f64,
    tokens: u64,
    loaded_bytes: u64,
}

impl Traffic {
    /// `figures` are by rank, and `teams` are the ranks that meet in collectives.
    ///
    /// A rank cannot tell a slow link from a slow peer. But the slowest rank of a team waits for nobody, so its time in
    /// collectives is the network's, and what the others spend beyond that is waiting.
    pub fn update(&mut self, figures: &[Figures], teams: &[Range<usize>], open_requests: usize) {
        let Some(first) = figures.first() else { return };
        (self.running, self.queued, self.pool) =
            (first.running, open_requests.saturating_sub(first.running), first.pool);
        self.speculation = first.speculation;
        self.ranks.resize(figures.len(), Times::default());
        for team in teams {
            let network = figures[team.clone()].iter().map(|rank| rank.work.collectives).min().unwrap_or_default();
            for (times, Figures { work, loaded_bytes, .. }) in
                self.ranks[team.clone()].iter_mut().zip(&figures[team.clone()])
            {
                *times = Times {
                    compute_s: work.computing.as_secs_f64(),
                    network_s: work.sending.saturating_add(network).as_secs_f64(),
                    // Ranks report at different moments, and a counter must never fall.
                    wait_s: work.waiting.saturating_add(work.collectives - network).as_secs_f64().max(times.wait_s),
                    tokens: work.tokens,
                    loaded_bytes: *loaded_bytes,
                };
            }
        }
    }

    pub fn fill(&self, mut ranks: Vec<RankStatus>) -> Vec<RankStatus> {
        for (rank, times) in ranks.iter_mut().zip(&self.ranks) {
            (rank.compute_s, rank.network_s, rank.wait_s) = (times.compute_s, times.network_s, times.wait_s);
            (rank.tokens, rank.loaded_bytes) = (times.tokens, times.loaded_bytes);
        }
        ranks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn time_in_collectives_beyond_that_of_the_slowest_rank_is_waiting() {
        let mut figures = [Figures::default(); 3];
        for (rank, seconds) in figures.iter_mut().zip([5, 2, 0]) {
            (rank.work.collectives, rank.work.sending) = (Duration::from_secs(seconds), Duration::from_secs(1));
        }
        let mut traffic = Traffic::default();
        traffic.update(&figures, &[0..2, 2..3], 0);
        let times: Vec<_> = traffic.ranks.iter().map(|times| (times.network_s, times.wait_s)).collect();
        assert_eq!(times, [(3.0, 3.0), (3.0, 0.0), (1.0, 0.0)]);
    }
}
