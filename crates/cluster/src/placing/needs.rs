//! Which files each rank of a plan reads, so that all have the same revision and as little as possible moves.

use super::survey::Survey;
use crate::files::{Need, WholeCopy};
use pyrosome_planner::{EngineKind, Options, Plan, Topology, displaces, reassess};
use pyrosome_store::{Content, Cut, Shards};
use std::cmp::Reverse;

/// Under libllama rank 0 reads the whole model and sends the others their layers.
fn readers(plan: &Plan) -> impl Iterator<Item = &str> {
    let count = if plan.engine == EngineKind::Libllama { 1 } else { plan.ranks.len() };
    plan.ranks.iter().take(count).map(|rank| rank.id.as_str())
}

impl Survey {
    /// The copies that say what the model is: the originals, if any is up.
    fn authorities(&self) -> impl Iterator<Item = (&String, &WholeCopy)> {
        let has_original = self.wholes().any(|(_, whole)| whole.is_original);
        self.wholes().filter(move |(_, whole)| whole.is_original || !has_original)
    }

    /// Whether the ranks read the very same files, so that nothing has to be compared.
    fn is_of_one_stamp(&self, plan: &Plan) -> bool {
        let stamp = |node: &str| self.authorities().find(|(id, _)| *id == node).map(|(_, whole)| &whole.stamp);
        let first = readers(plan).next().and_then(stamp);
        first.is_some() && readers(plan).all(|node| stamp(node) == first)
    }

    /// Whether nodes have to read their files before this plan's needs can be told.
    pub fn lacks_contents(&self, plan: &Plan) -> bool {
        !self.is_of_one_stamp(plan) && self.wholes().any(|(_, whole)| whole.content.is_none())
    }

    /// Settles what the ranks must read: what most of them have, else most nodes, else the first rank.
    pub fn agree(&mut self, plan: &Plan) {
        let mut held: Vec<_> =
            self.authorities().filter_map(|(id, whole)| Some((id, whole.content.as_ref()?))).collect();
        if held.is_empty() {
            held.extend(self.shard_sets().map(|(id, shards)| (id, &shards.content)));
        }
        let merit = |&&(_, content): &&(&String, &Content)| {
            let alike = || held.iter().filter(|(_, other)| other.weights == content.weights);
            let ranks: Vec<_> = alike().filter_map(|(id, _)| readers(plan).position(|node| node == *id)).collect();
            (ranks.len(), alike().count(), Reverse(ranks.iter().min().copied()))
        };
        self.content = held.iter().max_by_key(merit).map(|(_, content)| Content::clone(content));
        if self.is_of_one_stamp(plan) {
            self.content = None;
        }
    }

    fn is_agreed(&self, content: Option<&Content>) -> bool {
        self.content.as_ref().zip(content).is_some_and(|(agreed, own)| agreed.weights == own.weights)
    }

    /// Whether a node has a model of its own under this name, with other weights than those agreed on.
    pub fn dissents(&self, node: &str) -> bool {
        let differs = |whole: &WholeCopy| whole.is_original && !self.is_agreed(whole.content.as_ref());
        self.content.is_some() && self.whole(node).is_some_and(differs)
    }

    fn has_shard(&self, node: &str, cut: &Cut) -> bool {
        let serves = |shards: &Shards| self.is_agreed(Some(&shards.content)) && shards.has(cut);
        self.shard_sets().any(|(id, shards)| id == node && serves(shards))
    }

    /// By rank, with whether anything has to be sent. `Err` names a node whose files nobody can supply.
    pub fn needs(&self, plan: &Plan) -> Result<(Vec<Need>, bool), String> {
        let holds = |whole: &WholeCopy| self.is_agreed(whole.content.as_ref());
        let sources: Vec<_> = self.wholes().filter(|(_, whole)| holds(whole)).map(|(id, _)| id.clone()).collect();
        let (mut needs, mut moves, is_plain) = (Vec::new(), false, self.is_of_one_stamp(plan));
        for (index, rank) in plan.ranks.iter().enumerate() {
            let own = self.whole(&rank.id).filter(|whole| is_plain || holds(whole));
            let (content, sources) = (self.content.clone().ok_or_else(|| rank.name.clone()), sources.clone());
            let (need, is_here) = match own {
                _ if index >= readers(plan).count() => (Need::Nothing, true),
                Some(whole) => (Need::Own(whole.stamp.clone()), true),
                None if plan.engine == EngineKind::Libllama => (Need::Whole { content: content?, sources }, false),
                None => {
                    let cut = Box::new(Cut::new(&self.model, &plan.layout, index).ok_or_else(|| rank.name.clone())?);
                    let is_here = self.has_shard(&rank.id, &cut);
                    (Need::Shard { content: content?, cut, sources }, is_here)
                }
            };
            if !is_here && !self.wholes().any(|(_, whole)| holds(whole)) {
                return Err(rank.name.clone());
            }
            moves |= !is_here;
            needs.push(need);
        }
        Ok((needs, moves))
    }

    /// The plan with cuts whose shards its nodes have kept, unless its own cuts are clearly faster. Measurements differ
    /// from one start to the next, and that alone must not move any weights.
    pub fn on_kept_shards(&self, plan: &Plan, topology: &Topology, options: &Options) -> Option<Plan> {
        let present = self.needs(plan);
        let kept = self.shard_sets().flat_map(|(_, shards)| &shards.layouts);
        let mut recut = kept.filter(|_| !matches!(present, Ok((_, false)))).filter_map(|layout| {
            let recut = Plan { layout: layout.clone(), ..plan.clone() };
            let is_alike = recut.shape() == plan.shape()
                && layout.ranks() == plan.ranks.len()
                && layout.expert_ranks.is_some() == plan.layout.expert_ranks.is_some();
            (is_alike && matches!(self.needs(&recut), Ok((_, false)))).then_some(())?;
            reassess(&recut, &self.model, topology, options)
        });
        recut.find(|recut| present.is_err() || !displaces(plan, recut))
    }
}
