//! A ranking without the plans that could not start, as most could not where only shards of a model are left.

use super::needs::lacking;
use super::survey::Survey;
use pyrosome_checkpoint::Layout;
use pyrosome_planner::{Cause, Options, Ranking, Rejection, Split, Topology, rank};

fn split_of(layout: &Layout) -> Split {
    match layout.stages.len() {
        _ if layout.expert_ranks.is_some() => Split::Expert,
        stages if stages == layout.ranks() => Split::Pipeline,
        1 => Split::Tensor,
        _ => Split::Auto,
    }
}

impl Survey {
    pub fn rank_possible(&mut self, topology: &Topology, options: &Options) -> Ranking {
        if !self.has_only_shards() {
            return rank(&self.model, topology, options);
        }
        let mut ranking = self.rank_on_shards(topology, options);
        if !ranking.plans.is_empty() || options.nodes.is_some() || !options.on.is_empty() {
            return ranking;
        }
        // Left to itself, the planner passes over a placement that is slower than one on fewer nodes.
        ranking.rejected.retain(|rejection| rejection.cause != Cause::Preference);
        for (split, on) in self.kept_placements(topology) {
            if options.split == Split::Auto || options.split == split {
                let note = format!("only shards of it are left, which serve `--split {split} --on {}`", on.join(","));
                let mut exact = options.clone();
                (exact.split, exact.on) = (split, on);
                let mut plans = self.rank_on_shards(topology, &exact).plans;
                plans.iter_mut().for_each(|plan| plan.notes.push(note.clone()));
                ranking.plans.extend(plans);
            }
        }
        ranking.plans.sort_by(|a, b| b.decode_tokens_per_s.total_cmp(&a.decode_tokens_per_s));
        ranking
    }

    /// Each split for which shards were cut, with the names of the nodes that have them.
    fn kept_placements(&self, topology: &Topology) -> Vec<(Split, Vec<String>)> {
        let mut placements = Vec::new();
        for layout in self.shard_sets().flat_map(|(_, shards)| &shards.layouts) {
            let keeps = |node: &str| self.shard_sets().any(|(id, own)| id == node && own.layouts.contains(layout));
            let keepers = topology.machines.iter().filter(|machine| keeps(&machine.id));
            let placement = (split_of(layout), keepers.map(|machine| machine.name.clone()).collect());
            if !placements.contains(&placement) {
                placements.push(placement);
            }
        }
        placements
    }

    /// It rejects the plans for which the shards are not enough.
    fn rank_on_shards(&mut self, topology: &Topology, options: &Options) -> Ranking {
        let ranking = rank(&self.model, topology, options);
        let (mut plans, mut rejected) = (Vec::new(), Vec::new());
        for plan in ranking.plans {
            self.agree(&plan);
            let plan = self.on_kept_shards(&plan, topology, options).unwrap_or(plan);
            let Err(node) = self.needs(&plan) else {
                plans.push(plan);
                continue;
            };
            let mut nodes = Vec::from_iter(plan.ranks.iter().map(|rank| rank.name.clone()));
            nodes.dedup();
            rejected.push(Rejection { split: plan.split, nodes, reason: lacking(&node), cause: Cause::Unfit });
        }
        Ranking { plans, rejected: [rejected, ranking.rejected].concat() }
    }
}
