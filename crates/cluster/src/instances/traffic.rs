//! Figures that change with every token. They are brought up to date only when a node asks, to keep gossip quiet.

use super::status::RankStatus;
use pyrosome_engine::Figures;
use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Traffic {
    /// In microseconds since 1970. `None` while it loads or has open requests.
    pub idle_since: Option<u64>,
    pub decode_tokens_per_s: Option<f64>,
    pub running: usize,
    pub queued: usize,
    pub pool: pyrosome_engine::PoolUse,
    pub speculation: pyrosome_engine::SpeculationStats,
}

impl Traffic {
    /// `figures` are by rank, and `teams` are the ranks that meet in collectives.
    ///
    /// A rank cannot tell a slow link from a slow peer. But the slowest rank of a team waits for nobody, so its time in
    /// collectives is the network's, and what the others spend beyond that is waiting.
    pub fn update(
        &mut self,
        ranks: &mut [RankStatus],
        figures: &[Figures],
        teams: &[Range<usize>],
        open_requests: usize,
    ) {
        let Some(first) = figures.first() else { return };
        (self.running, self.queued, self.pool) =
            (first.running, open_requests.saturating_sub(first.running), first.pool);
        self.speculation = first.speculation;
        for team in teams {
            let network = figures[team.clone()].iter().map(|rank| rank.work.collectives).min().unwrap_or_default();
            for (rank, Figures { work, loaded_bytes, .. }) in ranks[team.clone()].iter_mut().zip(&figures[team.clone()])
            {
                (rank.compute_s, rank.tokens, rank.loaded_bytes) =
                    (work.computing.as_secs_f64(), work.tokens, *loaded_bytes);
                rank.network_s = work.sending.saturating_add(network).as_secs_f64();
                // Ranks report at different moments, and a counter must never fall.
                rank.wait_s = work.waiting.saturating_add(work.collectives - network).as_secs_f64().max(rank.wait_s);
            }
        }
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
        let mut ranks = vec![RankStatus::default(); 3];
        Traffic::default().update(&mut ranks, &figures, &[0..2, 2..3], 0);
        let times: Vec<_> = ranks.iter().map(|rank| (rank.network_s, rank.wait_s)).collect();
        assert_eq!(times, [(3.0, 3.0), (3.0, 0.0), (1.0, 0.0)]);
    }
}
