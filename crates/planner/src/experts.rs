//! Evening out an expert split by the load that its model has seen.

use crate::{Plan, PlannedRank, Topology};
use std::cmp::Reverse;

/// The time of a layer's slowest rank.
fn slowest(ranks: &[u8], load: &[u64], speeds: &[f64]) -> f64 {
    let mut seconds = vec![0.0; speeds.len()];
    for (&rank, &load) in ranks.iter().zip(load) {
        seconds[usize::from(rank)] += load as f64 / speeds[usize::from(rank)];
    }
    seconds.into_iter().fold(0.0, f64::max)
}

/// Deals the busiest expert first, each to the rank with room that would be done soonest.
fn deal(ranks: &[u8], load: &[u64], speeds: &[f64]) -> Vec<u8> {
    let (mut room, mut taken, mut dealt) = (vec![0; speeds.len()], vec![0.0; speeds.len()], ranks.to_vec());
    ranks.iter().for_each(|&rank| room[usize::from(rank)] += 1);
    let mut experts: Vec<usize> = (0..ranks.len()).collect();
    experts.sort_by_key(|&expert| Reverse(load[expert]));
    let mut left: f64 = load.iter().map(|&load| load as f64).sum();
    for (position, &expert) in experts.iter().enumerate() {
        let (own, later) = (load[expert] as f64, (experts.len() - position - 1).max(1) as f64);
        left -= own;
        // A rank with many places still to fill will get more, so it counts as that much busier.
        let seconds = |rank: usize| (taken[rank] + own + f64::from(room[rank] - 1) * left / later) / speeds[rank];
        let open = (0..speeds.len()).filter(|&rank| room[rank] > 0);
        if let Some(rank) = open.min_by(|&a, &b| seconds(a).total_cmp(&seconds(b))) {
            (dealt[expert], room[rank], taken[rank]) = (rank as u8, room[rank] - 1, taken[rank] + own);
        }
    }
    dealt
}

impl Plan {
    /// Trades experts between ranks so that each takes about as long. Each keeps its count, and so its memory.
    ///
    /// `load` says, by layer and expert, how often it was chosen. Gives how much of its time the slowest rank saves, or
    /// `None` if this is no expert split or the load says nothing about it.
    pub fn even_out_experts(&mut self, topology: &Topology, load: &[Vec<u64>]) -> Option<f64> {
        let speed = |rank: &PlannedRank| {
            let machine = topology.machines.iter().find(|one| one.id == rank.id)?;
            let gpu = machine.gpus.iter().find(|gpu| gpu.name == rank.device() && rank.ram_expert_layers().is_empty());
            Some(gpu.map_or(machine.speed, |gpu| gpu.speed).bytes_per_s.max(1.0))
        };
        let speeds: Vec<f64> = self.ranks.iter().map(speed).collect::<Option<_>>()?;
        let (mut before, mut after) = (0.0, 0.0);
        for (ranks, load) in self.layout.expert_ranks.as_mut()?.iter_mut().zip(load) {
            if load.len() == ranks.len() && ranks.iter().all(|&rank| usize::from(rank) < speeds.len()) {
                let dealt = deal(ranks, load, &speeds);
                let (old, new) = (slowest(ranks, load, &speeds), slowest(&dealt, load, &speeds));
                (before, after) = (before + old, after + old.min(new));
                if new < old {
                    *ranks = dealt;
                }
            }
        }
        (before > 0.0).then(|| 1.0 - after / before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hot_experts_are_spread_by_speed_and_counts_stay() {
        let load = [90, 80, 70, 60, 4, 3, 2, 1];
        for (ranks, speeds, best) in [
            ([0, 0, 0, 0, 1, 1, 1, 1], [1.0, 1.0], 155.0),
            ([0, 0, 0, 0, 1, 1, 1, 1], [1.0, 3.0], 76.0),
            ([1, 1, 1, 1, 1, 1, 0, 0], [1.0, 1.0], 160.0),
        ] {
            let mut dealt = deal(&ranks, &load, &speeds);
            let time = slowest(&dealt, &load, &speeds);
            assert!(time <= 1.1 * best && time < slowest(&ranks, &load, &speeds), "{dealt:?}: {time}");
            dealt.sort();
            assert_eq!(
                dealt.iter().filter(|&&rank| rank == 0).count(),
                ranks.iter().filter(|&&rank| rank == 0).count()
            );
        }
    }
}
