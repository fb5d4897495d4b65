//! Which files each rank of a plan reads, so that all have the same revision and as little as possible moves.

use super::survey::Survey;
use crate::files::{Identity, RankSource, WholeCopy};
use pyrosome_planner::{EngineKind, Options, Plan, Topology, displaces, reassess};
use pyrosome_store::{Content, Cut, Shards};
use std::cmp::Reverse;

/// Under libllama rank 0 reads the whole model and sends the others their layers.
fn readers(plan: &Plan) -> impl Iterator<Item = &str> {
    let count = if plan.engine == EngineKind::Libllama { 1 } else { usize::MAX };
    plan.all_ranks().take(count).map(|rank| rank.id.as_str())
}

/// Why a plan cannot run, if `needs` names this node.
pub(super) fn lacking(node: &str) -> String {
    format!(
        "node {node} lacks its part of the files, and no node that is up has all of them; \
         start the node that does, or get them with `pyrosome pull`"
    )
}

impl Survey {
    /// The copies that say what the model is: those that the instance is bound to, else the originals if any is up.
    fn authorities(&self) -> impl Iterator<Item = (&String, &WholeCopy)> {
        let has_original = self.wholes().any(|(_, whole)| whole.is_original);
        self.wholes().filter(move |(_, whole)| match &self.bound {
            Some(identity) => identity.matches(&whole.signature),
            None => whole.is_original || !has_original,
        })
    }

    /// Whether the ranks read the very same files, so that nothing has to be compared.
    fn is_of_one_stamp(&self, plan: &Plan) -> bool {
        let stamp =
            |node: &str| self.authorities().find(|(id, _)| *id == node).map(|(_, whole)| &whole.signature.stamp);
        let first = readers(plan).next().and_then(stamp);
        first.is_some() && readers(plan).all(|node| stamp(node) == first)
    }

    /// Whether nodes have to read their files before this plan's needs can be told.
    pub fn lacks_contents(&self, plan: &Plan) -> bool {
        !self.is_of_one_stamp(plan) && self.wholes().any(|(_, whole)| whole.signature.content.is_none())
    }

    /// Settles what the ranks must read: what most of them have, else most nodes, else the first rank.
    pub fn agree(&mut self, plan: &Plan) {
        if self.bound.is_some() {
            return;
        }
        let mut held: Vec<_> =
            self.authorities().filter_map(|(id, whole)| Some((id, whole.signature.content.as_ref()?))).collect();
        if held.is_empty() {
            held.extend(self.shard_sets().map(|(id, shards)| (id, &shards.content)));
        }
        let merit = |&&(node, content): &&(&String, &Content)| {
            let alike = || held.iter().filter(|(_, other)| other.weights == content.weights);
            let ranks: Vec<_> = alike().filter_map(|(id, _)| readers(plan).position(|node| node == *id)).collect();
            // Among copies of the same weights, rank 0's own tokenizer and settings count.
            let leads = readers(plan).next() == Some(node.as_str());
            (ranks.len(), alike().count(), Reverse(ranks.iter().min().copied()), leads)
        };
        self.content = held.iter().max_by_key(merit).map(|(_, content)| Content::clone(content));
        if self.is_of_one_stamp(plan) {
            self.content = None;
        }
    }

    fn has_agreed_weights(&self, whole: &WholeCopy) -> bool {
        let own = whole.signature.content.as_ref();
        self.content.as_ref().zip(own).is_some_and(|(agreed, own)| agreed.weights == own.weights)
    }

    fn is_agreed(&self, content: Option<&Content>) -> bool {
        self.content.as_ref().zip(content).is_some_and(|(agreed, own)| agreed.is_same(own))
    }

    /// Whether a node is known to have a model of its own under this name, with other weights than those agreed on.
    pub fn dissents(&self, node: &str) -> bool {
        let differs = |whole: &WholeCopy| {
            whole.is_original && whole.signature.content.is_some() && !self.has_agreed_weights(whole)
        };
        self.content.is_some() && self.whole(node).is_some_and(differs)
    }

    fn has_shard(&self, node: &str, cut: &Cut) -> bool {
        let serves = |shards: &Shards| self.is_agreed(Some(&shards.content)) && shards.has(cut);
        self.shard_sets().any(|(id, shards)| id == node && serves(shards))
    }

    /// Of what the ranks of a plan read if they get its `needs`.
    pub fn identity(&self, plan: &Plan) -> Identity {
        let plain = readers(plan).next().and_then(|node| self.whole(node)).filter(|_| self.is_of_one_stamp(plan));
        let is_it = |whole: &WholeCopy| {
            plain.is_some_and(|plain| plain.signature.stamp == whole.signature.stamp)
                || self.is_agreed(whole.signature.content.as_ref())
        };
        let rank_of = |node: &str| readers(plan).position(|reader| reader == node);
        let mut copies: Vec<_> = self.wholes().filter(|(_, whole)| is_it(whole)).collect();
        copies.sort_by_key(|(node, whole)| (!whole.is_original, rank_of(node).unwrap_or(usize::MAX)));
        let mut identity = self.bound.clone().unwrap_or_default();
        identity.content = identity.content.or_else(|| self.content.clone());
        let Some(&(first, whole)) = copies.first() else { return identity };
        if whole.is_original {
            // Where no rank reads an original, all that could have supplied them count.
            let originals = copies.iter().filter(|(_, whole)| whole.is_original).map(|&(node, _)| node.clone());
            identity.holders.extend(originals.filter(|node| rank_of(node).is_some() == rank_of(first).is_some()));
        }
        identity.with_copy(&whole.signature, &whole.place)
    }

    /// For each of `all_ranks`, with whether anything has to be sent. `Err` names a node whose files nobody can supply.
    pub fn needs(&self, plan: &Plan) -> Result<(Vec<RankSource>, bool), String> {
        let holds = |whole: &WholeCopy| self.is_agreed(whole.signature.content.as_ref());
        let sources: Vec<_> = self.wholes().filter(|(_, whole)| holds(whole)).map(|(id, _)| id.clone()).collect();
        let (mut needs, mut moves, is_plain) = (Vec::new(), false, self.is_of_one_stamp(plan));
        let ranks = plan.parts().flat_map(|part| part.ranks.iter().enumerate().map(move |rank| (part, rank)));
        for (index, (part, (own_index, rank))) in ranks.enumerate() {
            // Only rank 0 reads the tokenizer and the settings.
            let serves = |whole: &&WholeCopy| is_plain || holds(whole) || index > 0 && self.has_agreed_weights(whole);
            let (content, sources) = (self.content.clone().ok_or_else(|| rank.name.clone()), sources.clone());
            let (need, is_here) = match self.whole(&rank.id).filter(serves) {
                _ if index >= readers(plan).count() => (RankSource::Nothing, true),
                Some(whole) => (RankSource::Own(whole.signature.stamp.clone()), true),
                None if plan.engine == EngineKind::Libllama => {
                    (RankSource::Whole { content: content?, sources }, false)
                }
                None => {
                    let cut =
                        Box::new(Cut::new(&self.model, &part.layout, own_index).ok_or_else(|| rank.name.clone())?);
                    let is_here = self.has_shard(&rank.id, &cut);
                    (RankSource::Shard { content: content?, cut, sources }, is_here)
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
