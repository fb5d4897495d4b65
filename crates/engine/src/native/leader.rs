//! Rank 0 as an `Engine`: it places sequences in the pool, sends out orders and merges the outputs.

use super::lane::Lane;
use super::order::{self, COMMANDS, Command, LOGITS, OUTPUTS, Order};
use super::pool::Pool;
use super::transfers::Transfers;
use super::{Rank, RankConfig, Weights};
use crate::prefix::Prompt;
use crate::runner::PATIENCE;
use crate::sampling::best_first;
use crate::step::{Engine, Feed, Limits, Output, Saving, SequenceId, Want};
use crate::{Error, PoolUse, Work};
use pyrosome_checkpoint::capacity::MAX_SEQUENCES;
use pyrosome_checkpoint::capacity::efficient_chunk;
use pyrosome_comm::Group;
use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// In choosing a lane, each sequence that runs there weighs as much as computing this many prompt tokens.
const SEQUENCE_WEIGHT: usize = 256;

struct InFlight {
    wants: Vec<Want>,
    outputs: Vec<Output>,
    /// The ranks whose parts are still to come, each with the outputs that its part adds to.
    awaited: VecDeque<(usize, Vec<usize>)>,
}

impl InFlight {
    /// Adds the next rank's part. Ranks hold the vocabulary in order, so logits are appended.
    fn merge(&mut self, parts: Vec<Output>) -> Option<()> {
        let (_, feeds) = self.awaited.pop_front().filter(|(_, feeds)| feeds.len() == parts.len())?;
        for (feed, part) in feeds.into_iter().zip(parts) {
            match (&self.wants[feed], &mut self.outputs[feed], part) {
                (Want::Top(count), Output::Top(best), Output::Top(more)) => {
                    best.extend(more);
                    best.sort_unstable_by(best_first);
                    best.truncate(*count);
                }
                (Want::Logits, Output::Logits(logits), Output::Logits(more)) => logits.extend(more),
                (Want::Shortlist(_), Output::Shortlist(list), Output::Shortlist(more)) => list.merge(more),
                // Only the first rank of a stage gives them.
                (Want::Hidden, Output::Hidden(_), Output::Hidden(_)) => {}
                (Want::Shortlist(_), output, part @ Output::Shortlist(_))
                | (Want::Top(_), output, part @ Output::Top(_))
                | (Want::Logits, output, part @ Output::Logits(_))
                | (Want::Hidden, output, part @ Output::Hidden(_)) => *output = part,
                _ => return None,
            }
        }
        Some(())
    }
}

pub(crate) struct Leader {
    pub(super) rank: Rank,
    pub(super) lanes: Vec<Lane>,
    pub(super) transfers: Transfers,
    in_flight: VecDeque<InFlight>,
}

impl Leader {
    pub fn new(rank: Rank) -> Self {
        let (layout, everyone) = (&rank.config.layout, 0..rank.group.size());
        let lane = |ranks, answering| Lane::new(&rank, ranks, answering);
        let lanes = match layout.expert_ranks {
            Some(_) => everyone.map(|own| lane(own..own + 1, own..own + 1)).collect(),
            None => vec![lane(everyone, layout.teams().pop().unwrap_or_default())],
        };
        Self { transfers: Transfers::new(&rank.config), rank, lanes, in_flight: VecDeque::new() }
    }

    pub(super) fn lane_of(&self, sequence: SequenceId) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.pool.holds(sequence))
    }

    /// Leaves the group. The sequences stay until they are released, without what steps in flight were to add.
    pub fn unlink(&mut self) {
        self.rank.unlink();
        self.in_flight.clear();
        self.lanes.iter_mut().for_each(|lane| lane.take_back_orders(&self.rank));
        self.transfers.abandon().into_iter().for_each(|lane| self.lanes[lane].empty(&self.rank));
    }

    /// Each rank has a part of every token in its lane. So a lane keeps its tokens only if all of its ranks come
    /// straight from the group that this one has left.
    pub fn relink(&mut self, group: Group, epoch: u64) -> Result<(), Error> {
        let left = self.rank.cache_epoch;
        self.rank.relink(group, epoch)?;
        for lane in &mut self.lanes {
            if self.rank.stage.peers[lane.ranks.clone()].iter().any(|peer| peer.cache_epoch != left) {
                lane.empty(&self.rank);
            }
        }
        Ok(())
    }

    /// Frees all but the weights.
    pub fn into_weights(mut self) -> Weights {
        self.rank.take_weights()
    }

    /// Runs one token through every rank, so that broken weights fail the load and not the first request.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        let mut is_sound = self.gives_numbers()?;
        if !is_sound {
            // A request of an earlier group may have spoiled the cache.
            self.clear()?;
            is_sound = self.gives_numbers()?;
        }
        self.take_expert_load();
        self.rank.meter.update(|figures| figures.work = Work::default());
        is_sound.then_some(()).ok_or(Error::NotFinite)
    }

    /// Sends a step's orders out, and carries out its own.
    fn start(&mut self, step: Vec<Feed>, predicts: bool) -> Result<(), Error> {
        let wants: Vec<Want> = step.iter().flat_map(Feed::wants).collect();
        let tokens: usize = step.iter().map(|feed| feed.tokens.len()).sum();
        // By lane: its feeds, each with its first output.
        let (mut placed, mut outputs): (Vec<Vec<_>>, _) = (self.lanes.iter().map(|_| Vec::new()).collect(), 0);
        for feed in step {
            let (lane, count) = (self.lane_of(feed.sequence), feed.outputs());
            let place = |pool: &mut Pool| if predicts { pool.place_guess(feed) } else { pool.store(feed) };
            let (lane, feed) = lane
                .and_then(|lane| Some((lane, place(&mut self.lanes[lane].pool)?)))
                .ok_or(Error::Step("it lies outside its room"))?;
            placed[lane].push((feed, outputs));
            outputs += count;
        }

        let (mut orders, mut awaited) = (Vec::new(), VecDeque::new());
        for (lane, mut placed) in self.lanes.iter_mut().zip(placed) {
            // The order in which attention takes them, so that it need not gather its queries.
            placed.sort_by_key(|(placed, _)| (placed.feed.tokens.len() > 1, placed.offset));
            let wanted: Vec<usize> =
                placed.iter().flat_map(|(placed, first)| *first..first + placed.wanted()).collect();
            awaited.extend(lane.answering.clone().filter(|_| !placed.is_empty()).map(|rank| (rank, wanted.clone())));
            orders.push(Order {
                moves: lane.pool.take_moves(),
                feeds: placed.into_iter().map(|(placed, _)| placed).collect(),
                predicts,
            });
        }
        if !(1..=self.limits().step_tokens).contains(&tokens) || !orders.iter().all(|order| self.rank.accepts(order)) {
            return Err(Error::Step("it is empty, too large or has an unknown token"));
        }
        self.lanes.iter_mut().zip(&orders).for_each(|(lane, order)| lane.begin_order(order));
        for (lane, order) in self.lanes.iter().zip(&orders) {
            order::send(
                &mut self.rank.group,
                lane.ranks.clone().filter(|&rank| rank > 0),
                COMMANDS,
                &Command::Step(Cow::Borrowed(order), self.rank.meter.watchdog.patience()),
            )?;
        }
        let mut step = InFlight { outputs: vec![Output::Nothing; wants.len()], wants, awaited };
        if let Some(own) = self.rank.execute(&orders[0])? {
            step.merge(own).ok_or(Error::Malformed(0))?;
        }
        self.in_flight.push_back(step);
        Ok(())
    }

    fn gives_numbers(&mut self) -> Result<bool, Error> {
        let start = Instant::now();
        self.reserve(0, 1);
        self.submit(vec![Feed::new(0, 0, vec![0], Want::Logits)])?;
        let outputs = self.poll(PATIENCE)?;
        self.release(0);
        self.rank.meter.watchdog.note_step(1, start.elapsed());
        Ok(matches!(outputs.as_deref(), Some([Output::Logits(logits)]) if logits.iter().all(|logit| logit.is_finite())))
    }
}

impl Engine for Leader {
    fn limits(&self) -> Limits {
        let RankConfig { ref model, ref layout, capacity, .. } = self.rank.config;
        Limits {
            vocabulary: model.config.vocabulary,
            context: capacity.context,
            step_tokens: capacity.step_tokens.min(capacity.slots()),
            sequences: MAX_SEQUENCES.min(capacity.running() * self.lanes.len()),
            depth: layout.stages.len(),
            lanes: self.lanes.len(),
        }
    }

    fn reserve(&mut self, sequence: SequenceId, tokens: usize) -> bool {
        let mut lanes = self.lane_of(sequence).map_or_else(|| Vec::from_iter(0..self.lanes.len()), |lane| vec![lane]);
        lanes.sort_by_key(|&lane| self.lanes[lane].pool.sequences());
        tokens <= self.rank.config.capacity.context
            && lanes.into_iter().any(|lane| self.lanes[lane].pool.reserve(sequence, tokens))
    }

    fn reserve_drafts(&mut self, sequence: SequenceId, tokens: usize, drafts: usize) -> bool {
        self.reserve(sequence, tokens + drafts)
            && self.lane_of(sequence).is_some_and(|lane| self.lanes[lane].pool.reserve_drafts(sequence, drafts))
    }

    fn admit(&mut self, sequence: SequenceId, prompt: Prompt) -> Option<usize> {
        let length = prompt.tokens.len();
        let fitting = self.lanes.iter_mut().map(|lane| &mut lane.pool).filter(|pool| pool.has_room(length));
        let cost = |pool: &Pool| {
            (length - pool.cached(prompt) + SEQUENCE_WEIGHT * pool.sequences(), pool.usage().cached / SEQUENCE_WEIGHT)
        };
        fitting.min_by_key(|pool| cost(pool))?.admit(sequence, prompt)
    }

    fn shares_prefixes(&self) -> bool {
        true
    }

    fn release(&mut self, sequence: SequenceId) {
        self.lanes.iter_mut().for_each(|lane| lane.release(sequence));
    }

    fn clear(&mut self) -> Result<(), Error> {
        // First, since the command may reach only some ranks.
        self.lanes.iter_mut().for_each(|lane| lane.empty(&self.rank));
        let followers = 1..self.rank.group.size();
        order::send(&mut self.rank.group, followers, COMMANDS, &Command::Clear)?;
        self.rank.clear_cache();
        Ok(())
    }

    fn submit(&mut self, step: Vec<Feed>) -> Result<(), Error> {
        self.lanes.iter_mut().for_each(|lane| lane.pool.pack(&step));
        self.start(step, false)
    }

    fn has_predictor(&self) -> bool {
        self.rank.config.model.config.predictor().is_some()
    }

    fn predict(&mut self, feed: Feed) -> Result<Option<Output>, Error> {
        // It would wait behind them, while they keep the stages busy anyway.
        if !self.in_flight.is_empty() || !self.reserve(feed.sequence, feed.position + 1) {
            return Ok(None);
        }
        self.start(vec![feed], true)?;
        Ok(self.poll(PATIENCE)?.and_then(|mut outputs| outputs.pop()))
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Vec<Output>>, Error> {
        let Some(step) = self.in_flight.front_mut() else { return Ok(self.rank.group.check().map(|()| None)?) };
        while let Some(&(rank, _)) = step.awaited.front() {
            let start = Instant::now();
            let part = self.rank.group.receive_within(rank, OUTPUTS, wait)?;
            self.rank.meter.update(|figures| figures.work.waiting += start.elapsed());
            match part {
                Some(bytes) => step.merge(order::decode(rank, &bytes)?).ok_or(Error::Malformed(rank))?,
                None => {
                    self.rank.meter.watchdog.note_wait();
                    return Ok(None);
                }
            }
        }
        self.lanes.iter_mut().for_each(Lane::finish_order);
        Ok(self.in_flight.pop_front().map(|step| step.outputs))
    }

    /// Under the expert split every rank has the whole head, so the first lane serves.
    fn logits(&mut self, state: &[f32]) -> Result<Vec<f32>, Error> {
        let ranks = self.lanes[0].answering.clone();
        order::send(
            &mut self.rank.group,
            ranks.clone().filter(|&rank| rank > 0),
            COMMANDS,
            &Command::Logits(state.into()),
        )?;
        let mut logits = Vec::new();
        for rank in ranks {
            logits.extend(match rank {
                0 => self.rank.logits(state)?,
                _ => order::decode::<Vec<f32>>(rank, &self.rank.group.receive(rank, LOGITS)?)?,
            });
        }
        Ok(logits)
    }

    fn efficient_chunk(&self) -> usize {
        let parts = if self.rank.stage.overlaps() { 2 } else { 1 };
        parts * efficient_chunk(&self.rank.config.model.config)
    }

    fn most_outputs(&self) -> usize {
        let RankConfig { model, capacity, .. } = &self.rank.config;
        capacity.outputs().min(capacity.states(&model.config).map_or(usize::MAX, |states| 1 + states.drafts))
    }

    fn most_scores(&self) -> usize {
        self.rank.config.capacity.outputs()
    }

    fn pool_use(&self) -> PoolUse {
        self.lanes.iter().map(|lane| lane.pool.usage()).fold(PoolUse::default(), |sum, lane| PoolUse {
            used: sum.used + lane.used,
            cached: sum.cached + lane.cached,
            size: sum.size + lane.size,
        })
    }

    fn saving(&mut self) -> Option<&mut dyn Saving> {
        Some(self)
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
        let _ = order::send(&mut self.rank.group, followers, COMMANDS, &Command::End);
    }
}
