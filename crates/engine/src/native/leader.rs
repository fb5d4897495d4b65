//! Rank 0 as an `Engine`: it places sequences in the pool, sends out orders and merges the outputs.

use super::extents::Extents;
use super::order::{self, ORDERS, OUTPUTS, Order, Placed};
use super::{Rank, RankConfig};
use crate::Error;
use crate::runner::PATIENCE;
use crate::sampling::best_first;
use crate::step::{Engine, Feed, Limits, Output, SequenceId, Want};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

struct InFlight {
    wants: Vec<Want>,
    outputs: Option<Vec<Output>>,
    /// The ranks of the last stage whose parts are still to come.
    awaited: Range<usize>,
    since: Instant,
}

impl InFlight {
    /// Adds the next rank's part. Ranks hold the vocabulary in order, so logits are appended.
    fn merge(&mut self, parts: Vec<Output>) -> Option<()> {
        self.awaited.next();
        let outputs = self.outputs.get_or_insert_with(|| vec![Output::Nothing; self.wants.len()]);
        (parts.len() == outputs.len()).then_some(())?;
        for ((output, part), &want) in outputs.iter_mut().zip(parts).zip(&self.wants) {
            match (want, output, part) {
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

pub(crate) struct Leader {
    rank: Rank,
    extents: Extents,
    last_stage: Range<usize>,
    in_flight: VecDeque<InFlight>,
}

impl Leader {
    pub fn new(rank: Rank) -> Self {
        let last_stage = rank.config.layout.teams().pop().unwrap_or_default();
        Self { extents: Extents::new(rank.config.slots()), rank, last_stage, in_flight: VecDeque::new() }
    }

    fn tell_followers(&mut self, order: Option<&Order>) -> Result<(), Error> {
        let followers = 1..self.rank.group.size();
        order::send(&mut self.rank.group, followers, ORDERS, &order)
    }

    /// Runs one token through every rank, so that broken weights fail the load and not the first request.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        self.reserve(0, 1);
        self.submit(vec![Feed { sequence: 0, position: 0, tokens: vec![0], want: Want::Logits }])?;
        self.release(0);
        match self.poll(PATIENCE)?.as_deref() {
            Some([Output::Logits(logits)]) if logits.iter().all(|logit| logit.is_finite()) => Ok(()),
            _ => Err(Error::NotFinite),
        }
    }
}

impl Engine for Leader {
    fn limits(&self) -> Limits {
        let RankConfig { ref model, ref layout, context, step_tokens, .. } = self.rank.config;
        Limits { vocabulary: model.config.vocabulary, context, step_tokens, depth: layout.stages.len() }
    }

    fn reserve(&mut self, sequence: SequenceId, tokens: usize) -> bool {
        tokens <= self.rank.config.context && self.extents.reserve(sequence, tokens)
    }

    fn release(&mut self, sequence: SequenceId) {
        self.extents.release(sequence);
    }

    fn submit(&mut self, step: Vec<Feed>) -> Result<(), Error> {
        let wants = step.iter().map(|feed| feed.want).collect();
        let place = |feed: Feed| {
            Some(Placed { offset: self.extents.store(feed.sequence, feed.position, feed.tokens.len())?, feed })
        };
        let feeds =
            step.into_iter().map(place).collect::<Option<_>>().ok_or(Error::Step("it lies outside its room"))?;
        let order = Order { moves: self.extents.take_moves(), feeds };
        if !self.rank.accepts(&order) {
            return Err(Error::Step("it is empty, too large or has an unknown token"));
        }
        self.tell_followers(Some(&order))?;
        let own = self.rank.execute(&order)?;
        let mut step = InFlight { wants, outputs: None, awaited: self.last_stage.clone(), since: Instant::now() };
        if let Some(own) = own {
            step.merge(own).ok_or(Error::Malformed(0))?;
        }
        self.in_flight.push_back(step);
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Vec<Output>>, Error> {
        let Some(step) = self.in_flight.front_mut() else { return Ok(self.rank.group.check().map(|()| None)?) };
        while let Some(rank) = step.awaited.clone().next() {
            match self.rank.group.receive_within(rank, OUTPUTS, wait)? {
                Some(bytes) => step.merge(order::decode(rank, &bytes)?).ok_or(Error::Malformed(rank))?,
                None if step.since.elapsed() < PATIENCE => return Ok(None),
                None => return Err(Error::Late { rank, seconds: PATIENCE.as_secs() }),
            }
        }
        Ok(self.in_flight.pop_front().and_then(|step| step.outputs))
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        // A follower that cannot be told finds its link closed.
        let _ = self.tell_followers(None);
    }
}
