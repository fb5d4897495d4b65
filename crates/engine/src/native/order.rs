//! What ranks send each other for a step.

use super::RankConfig;
use crate::Error;
use crate::step::{Feed, Want};
use pyrosome_comm::Group;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// An `Option<Order>` from the leader, where `None` ends the instance.
pub(super) const ORDERS: u16 = 1;
/// Hidden states, from one stage to the next.
pub(super) const ACTIVATIONS: u16 = 2;
/// Each last-stage rank's part of the outputs, to the leader.
pub(super) const OUTPUTS: u16 = 3;

/// A copy of cache slots. The two ranges may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Move {
    pub from: usize,
    pub to: usize,
    pub count: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Placed {
    /// The first cache slot of the sequence.
    pub offset: usize,
    pub feed: Feed,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Order {
    /// Done in order, before the feeds.
    pub moves: Vec<Move>,
    /// Under the expert split they are the receiver's own, and there may be none.
    pub feeds: Vec<Placed>,
}

impl Order {
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.feeds.iter().flat_map(|placed| placed.feed.tokens.iter().copied())
    }

    pub fn is_valid(&self, config: &RankConfig) -> bool {
        let (slots, vocabulary) = (config.capacity.slots(), config.model.config.vocabulary);
        let inside = |start: usize, count: usize| start.checked_add(count).is_some_and(|end| end <= slots);
        let placed = |Placed { offset, feed }: &Placed| {
            offset.is_multiple_of(super::GRANULE)
                && feed.guesses < feed.tokens.len()
                && inside(offset.saturating_add(feed.position), feed.tokens.len())
                && !matches!(feed.want, Want::Top(count) if count > u32::MAX as usize)
        };
        self.moves.iter().all(|step| inside(step.from.max(step.to), step.count))
            && self.feeds.iter().all(placed)
            && (usize::from(config.layout.expert_ranks.is_none())..=config.capacity.step_tokens)
                .contains(&self.tokens().count())
            && self.tokens().all(|token| (token as usize) < vocabulary)
    }
}

pub(super) fn send(
    group: &mut Group,
    to: impl IntoIterator<Item = usize>,
    tag: u16,
    message: &impl Serialize,
) -> Result<(), Error> {
    let bytes = postcard::to_stdvec(message).map_err(|_| Error::Malformed(group.rank()))?;
    to.into_iter().try_for_each(|rank| Ok(group.send(rank, tag, &bytes)?))
}

pub(super) fn decode<T: DeserializeOwned>(from: usize, bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).map_err(|_| Error::Malformed(from))
}
