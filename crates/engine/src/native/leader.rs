//! Rank 0 as an `Engine`: it places sequences in the pool, sends out orders and merges the outputs.

use super::extents::Extents;
use super::order::{self, ORDERS, OUTPUTS, Order, Placed};
use super::rank::CACHED_TOKENS;
use super::{GRANULE, Rank, RankConfig};
use crate::runner::PATIENCE;
use crate::sampling::best_first;
use crate::step::{EFFICIENT_CHUNK, Engine, Feed, Limits, Output, SequenceId, Want};
use crate::{Error, PoolUse, Work};
use std::collections::VecDeque;
use std::iter::repeat_n;
use std::ops::Range;
use std::time::{Duration, Instant};

/// In choosing a lane, each sequence that runs there weighs as much as computing this many prompt tokens.
const SEQUENCE_WEIGHT: usize = 256;
/// With fewer tokens for each expert, a step spends its time on reading weights.
const TOKENS_PER_EXPERT: usize = 16;

struct InFlight {
    wants: Vec<Want>,
    outputs: Vec<Output>,
    /// The ranks whose parts are still to come, each with the outputs that its part adds to.
    awaited: VecDeque<(usize, Vec<usize>)>,
    since: Instant,
}

impl InFlight {
    /// Adds the next rank's part. Ranks hold the vocabulary in order, so logits are appended.
    fn merge(&mut self, parts: Vec<Output>) -> Option<()> {
        let (_, feeds) = self.awaited.pop_front().filter(|(_, feeds)| feeds.len() == parts.len())?;
        for (feed, part) in feeds.into_iter().zip(parts) {
            match (self.wants[feed], &mut self.outputs[feed], part) {
                (Want::Top(count), Output::Top(best), Output::Top(more)) => {
                    best.extend(more);
                    best.sort_unstable_by(best_first);
                    best.truncate(count);
                }
                (Want::Logits, Output::Logits(logits), Output::Logits(more)) => logits.extend(more),
                (Want::Nothing, output, part @ Output::Nothing)
                | (Want::Top(_), output, part @ Output::Top(_))
                | (Want::Logits, output, part @ Output::Logits(_))
                | (Want::Hidden, output, part @ Output::Hidden(_)) => *output = part,
                _ => return None,
            }
        }
        Some(())
    }
}

/// A KV pool, and the ranks that work on its sequences. The expert split has one per rank, and the others have one.
struct Lane {
    extents: Extents,
    ranks: Range<usize>,
    /// Those of its ranks that give outputs.
    answering: Range<usize>,
}

pub(crate) struct Leader {
    pub(super) rank: Rank,
    lanes: Vec<Lane>,
    in_flight: VecDeque<InFlight>,
}

impl Leader {
    pub fn new(rank: Rank) -> Self {
        let (layout, everyone) = (&rank.config.layout, 0..rank.group.size());
        let lane = |ranks, answering| Lane { extents: Extents::new(rank.config.capacity.slots()), ranks, answering };
        let lanes = match layout.expert_ranks {
            Some(_) => everyone.map(|own| lane(own..own + 1, own..own + 1)).collect(),
            None => vec![lane(everyone, layout.teams().pop().unwrap_or_default())],
        };
        Self { rank, lanes, in_flight: VecDeque::new() }
    }

    fn lane_of(&self, sequence: SequenceId) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.extents.holds(sequence))
    }

    /// Runs one token through every rank, so that broken weights fail the load and not the first request.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        self.reserve(0, 1);
        self.submit(vec![Feed::new(0, 0, vec![0], Want::Logits)])?;
        self.lanes[0].extents = Extents::new(self.rank.config.capacity.slots());
        self.take_expert_load();
        let outputs = self.poll(PATIENCE)?;
        self.rank.meter.update(|figures| figures.work = Work::default());
        match outputs.as_deref() {
            Some([Output::Logits(logits)]) if logits.iter().all(|logit| logit.is_finite()) => Ok(()),
            _ => Err(Error::NotFinite),
        }
    }
}

impl Engine for Leader {
    fn limits(&self) -> Limits {
        let RankConfig { ref model, ref layout, capacity, .. } = self.rank.config;
        let pyrosome_checkpoint::Capacity { context, step_tokens, .. } = capacity;
        Limits {
            vocabulary: model.config.vocabulary,
            context,
            step_tokens,
            depth: layout.stages.len(),
            lanes: self.lanes.len(),
        }
    }

    fn reserve(&mut self, sequence: SequenceId, tokens: usize) -> bool {
        let mut lanes = self.lane_of(sequence).map_or_else(|| Vec::from_iter(0..self.lanes.len()), |lane| vec![lane]);
        lanes.sort_by_key(|&lane| self.lanes[lane].extents.sequences());
        tokens <= self.rank.config.capacity.context
            && lanes.into_iter().any(|lane| self.lanes[lane].extents.reserve(sequence, tokens))
    }

    fn admit(&mut self, sequence: SequenceId, tokens: &[u32]) -> Option<usize> {
        let fitting = self.lanes.iter_mut().map(|lane| &mut lane.extents).filter(|pool| pool.has_room(tokens.len()));
        // Rounding keeps a template's first few tokens from drawing every request to one lane.
        let cost = |pool: &Extents| {
            let saved = pool.cached(tokens) / EFFICIENT_CHUNK * EFFICIENT_CHUNK;
            (tokens.len() - saved + SEQUENCE_WEIGHT * pool.sequences(), pool.usage().cached / SEQUENCE_WEIGHT)
        };
        fitting.min_by_key(|pool| cost(pool))?.admit(sequence, tokens)
    }

    fn shares_prefixes(&self) -> bool {
        true
    }

    fn release(&mut self, sequence: SequenceId) {
        self.lanes.iter_mut().for_each(|lane| lane.extents.release(sequence));
    }

    fn submit(&mut self, step: Vec<Feed>) -> Result<(), Error> {
        let wants: Vec<Want> = step.iter().flat_map(|feed| repeat_n(feed.want, feed.outputs())).collect();
        let tokens: usize = step.iter().map(|feed| feed.tokens.len()).sum();
        let start = |lane: &mut Lane| (Order { moves: lane.extents.take_moves(), feeds: Vec::new() }, Vec::new());
        let mut orders: Vec<(Order, Vec<usize>)> = self.lanes.iter_mut().map(start).collect();
        let mut outputs = 0..;
        for feed in step {
            let lane = self.lane_of(feed.sequence);
            let store =
                |lane: usize| Some((lane, self.lanes[lane].extents.store(feed.sequence, feed.position, &feed.tokens)?));
            let (lane, offset) = lane.and_then(store).ok_or(Error::Step("it lies outside its room"))?;
            orders[lane].1.extend(outputs.by_ref().take(feed.outputs()));
            orders[lane].0.feeds.push(Placed { offset, feed });
        }
        if !(1..=self.rank.config.capacity.step_tokens).contains(&tokens)
            || !orders.iter().all(|(order, _)| self.rank.accepts(order))
        {
            return Err(Error::Step("it is empty, too large or has an unknown token"));
        }

        let mut awaited = VecDeque::new();
        for (lane, (order, feeds)) in self.lanes.iter().zip(&orders) {
            order::send(&mut self.rank.group, lane.ranks.clone().filter(|&rank| rank > 0), ORDERS, &Some(order))?;
            awaited.extend(lane.answering.clone().filter(|_| !feeds.is_empty()).map(|rank| (rank, feeds.clone())));
        }
        let mut step = InFlight { outputs: vec![Output::Nothing; wants.len()], wants, awaited, since: Instant::now() };
        if let Some(own) = self.rank.execute(&orders[0].0)? {
            step.merge(own).ok_or(Error::Malformed(0))?;
        }
        self.in_flight.push_back(step);
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Vec<Output>>, Error> {
        let Some(step) = self.in_flight.front_mut() else { return Ok(self.rank.group.check().map(|()| None)?) };
        while let Some(&(rank, _)) = step.awaited.front() {
            let start = Instant::now();
            let part = self.rank.group.receive_within(rank, OUTPUTS, wait)?;
            self.rank.meter.update(|figures| figures.work.waiting += start.elapsed());
            match part {
                Some(bytes) => step.merge(order::decode(rank, &bytes)?).ok_or(Error::Malformed(rank))?,
                None if step.since.elapsed() < PATIENCE => return Ok(None),
                None => return Err(Error::Late { rank, seconds: PATIENCE.as_secs() }),
            }
        }
        Ok(self.in_flight.pop_front().map(|step| step.outputs))
    }

    fn efficient_chunk(&self) -> usize {
        let experts = self.rank.config.model.config.experts.as_ref();
        experts.map_or(0, |experts| TOKENS_PER_EXPERT * experts.count / experts.per_token).max(EFFICIENT_CHUNK)
    }

    /// The planner counts the logits of as many sequences as the pool can hold.
    fn most_outputs(&self) -> usize {
        CACHED_TOKENS.min(self.rank.config.capacity.slots() / GRANULE)
    }

    fn pool_use(&self) -> PoolUse {
        self.lanes.iter().map(|lane| lane.extents.usage()).fold(PoolUse::default(), |sum, lane| PoolUse {
            used: sum.used + lane.used,
            cached: sum.cached + lane.cached,
            size: sum.size + lane.size,
        })
    }

    fn take_expert_load(&mut self) -> Vec<Vec<u32>> {
        let take = |layer: &mut Vec<u32>| layer.iter_mut().map(std::mem::take).collect();
        self.rank.buffers.expert_load.iter_mut().map(take).collect()
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        // A follower that cannot be told finds its link closed.
        let followers = 1..self.rank.group.size();
        let _ = order::send(&mut self.rank.group, followers, ORDERS, &None::<Order>);
    }
}
