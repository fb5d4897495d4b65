//! The seam between the scheduler and an engine.

use crate::prefix::Prompt;
use crate::sampling::{Shortlist, ShortlistParams};
use crate::saved::Piece;
use crate::{Error, PoolUse};
use pyrosome_checkpoint::capacity::EFFICIENT_CHUNK;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::time::Duration;

pub(crate) type SequenceId = u64;

/// What a step returns for a sequence's last token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Want {
    Nothing,
    /// The best candidates alone, which spares sending whole logits between ranks.
    Top(usize),
    /// What settles nearly every draw. An engine may give logits instead.
    Shortlist(ShortlistParams),
    Logits,
    Hidden,
    /// For each of so many last tokens, what gives the probability of the token that is known to follow it.
    Scores(Vec<u32>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Output {
    Nothing,
    /// Tokens with their logits, best first.
    Top(Vec<(u32, f32)>),
    Shortlist(Shortlist),
    Logits(Vec<f32>),
    Hidden(Vec<f32>),
}

/// One sequence's part of a step. Whatever the cache holds from `position` on is replaced, which truncates it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Feed {
    pub sequence: SequenceId,
    pub position: usize,
    pub tokens: Vec<u32>,
    pub want: Want,
    /// So many of the last tokens are draft tokens. Each has an output, as has the token before them.
    pub draft_tokens: usize,
    /// Those of its tokens that are an image's, in order.
    pub seen: Vec<Seen>,
    /// How far the rotary position of text lies behind its place, until the first of those.
    pub shift: usize,
}

/// A token of an image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub position: usize,
    pub cache_token: u32,
    /// Its rotary position: in time, and as a row and a column.
    pub axes: [usize; 3],
    /// The last position that it attends to, in the layers that let it look ahead.
    pub sees_until: usize,
    /// As `Feed::shift`, for the text after it.
    pub shift: usize,
    /// The tower's row for it, as floats.
    #[serde(with = "serde_bytes")]
    pub values: Vec<u8>,
}

impl Feed {
    pub fn new(sequence: SequenceId, position: usize, tokens: Vec<u32>, want: Want) -> Self {
        Self { sequence, position, tokens, want, draft_tokens: 0, seen: Vec::new(), shift: 0 }
    }

    pub fn outputs(&self) -> usize {
        if let Want::Scores(next) = &self.want { next.len() } else { 1 + self.draft_tokens }
    }

    /// What is wanted of each output.
    pub fn wants(&self) -> impl Iterator<Item = Want> {
        (0..self.outputs()).map(|index| match &self.want {
            Want::Scores(next) => Want::Shortlist(ShortlistParams::scoring(next[index])),
            want => want.clone(),
        })
    }

    /// Each of its positions, with the token of an image that is there.
    pub fn places(&self) -> impl Iterator<Item = (usize, Option<&Seen>)> {
        let mut seen = self.seen.iter().peekable();
        (self.position..).take(self.tokens.len()).map(move |at| (at, seen.next_if(|seen| seen.position == at)))
    }

    /// The rotary position of each token.
    pub fn axes(&self) -> impl Iterator<Item = [usize; 3]> {
        self.places().scan(self.shift, |shift, (position, seen)| {
            *shift = seen.map_or(*shift, |seen| seen.shift);
            Some(seen.map_or([position.saturating_sub(*shift); 3], |seen| seen.axes))
        })
    }

    /// Its tokens as the prefix cache knows them.
    pub fn cache_tokens(&self) -> Cow<'_, [u32]> {
        let known = |(&token, (_, seen)): (&u32, (_, Option<&Seen>))| seen.map_or(token, |seen| seen.cache_token);
        if self.seen.is_empty() {
            Cow::Borrowed(&self.tokens)
        } else {
            self.tokens.iter().zip(self.places()).map(known).collect()
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub vocabulary: usize,
    /// The longest sequence. An empty cache has room for one.
    pub context: usize,
    pub step_tokens: usize,
    /// How many may run at once.
    pub sequences: usize,
    /// How many steps in flight keep every rank busy.
    pub depth: usize,
    /// How many sequences of one step can attend at the same time, each on other ranks.
    pub lanes: usize,
}

pub(crate) trait Engine {
    fn limits(&self) -> Limits;

    /// Makes room in the cache for `sequence` to be `tokens` long, unless the cache is too full. One that is new shares
    /// nothing with others.
    fn reserve(&mut self, sequence: SequenceId, tokens: usize) -> bool;

    /// The same for a running sequence whose next feed has so many draft tokens after its `tokens`.
    fn reserve_drafts(&mut self, sequence: SequenceId, tokens: usize, drafts: usize) -> bool {
        self.reserve(sequence, tokens + drafts)
    }

    /// Makes room for a new sequence of these tokens, unless the cache is too full. Gives how many of the first it
    /// already has there, which is never all: feeding starts at that position.
    fn admit(&mut self, sequence: SequenceId, prompt: Prompt) -> Option<usize> {
        self.reserve(sequence, prompt.tokens.len()).then_some(0)
    }

    /// Whether `admit` can take a prefix from a sequence that still runs, so that waiting for one pays.
    fn shares_prefixes(&self) -> bool {
        false
    }

    /// Frees a sequence's room, though its tokens may stay for `admit` to find. Steps in flight are not disturbed.
    /// An unknown sequence is ignored.
    fn release(&mut self, sequence: SequenceId);

    /// Releases every sequence, and leaves zeros in the cache once the steps in flight have ended.
    fn clear(&mut self) -> Result<(), Error>;

    /// How many tokens' work a step would be.
    fn computed_tokens(&self, step: &[Feed]) -> usize {
        step.iter().map(|feed| feed.tokens.len()).sum()
    }

    /// Starts a step. A sequence appears in it at most once.
    fn submit(&mut self, step: Vec<Feed>) -> Result<(), Error>;

    /// The outputs of each feed of the oldest step in flight, if that step ends within `wait`.
    fn poll(&mut self, wait: Duration) -> Result<Option<Vec<Output>>, Error>;

    /// Whether the model has a layer that drafts for it.
    fn has_predictor(&self) -> bool {
        false
    }

    /// That layer's output for one token, unless it cannot run now. The token follows those that the sequence was fed, or
    /// the one of the call before. Later steps are not disturbed.
    fn predict(&mut self, _feed: Feed) -> Result<Option<Output>, Error> {
        Ok(None)
    }

    /// The whole row behind a shortlist, from its hidden state. Steps in flight are not disturbed.
    fn logits(&mut self, _state: &[f32]) -> Result<Vec<f32>, Error> {
        Err(Error::Step("this engine gives no shortlists"))
    }

    /// Prompts are not cut finer than this just to keep steps short, since that would cost too much speed.
    fn efficient_chunk(&self) -> usize {
        EFFICIENT_CHUNK
    }

    /// How many outputs a step with draft tokens may have. 0 if tokens cannot be taken back.
    fn most_outputs(&self) -> usize {
        0
    }

    /// How many outputs a step may have that scores prompts.
    fn most_scores(&self) -> usize {
        self.limits().sequences
    }

    fn pool_use(&self) -> PoolUse {
        PoolUse::default()
    }

    /// `None` if its cache cannot be saved.
    fn saving(&mut self) -> Option<&mut dyn Saving> {
        None
    }

    /// By layer and expert, how many of rank 0's tokens have chosen it since the last call. Empty for a dense model.
    fn take_expert_load(&mut self) -> Vec<Vec<u32>> {
        Vec::new()
    }
}

/// Taking a cache out of an engine and putting it back, in the pieces of its saved form. Steps in flight are not disturbed.
pub(crate) trait Saving {
    /// The size of a block and of a point after so many tokens. The second is 0 if it needs no points.
    fn saved_bytes(&self, end: usize) -> [usize; 2];

    /// Keeps the point at this position when the sequence gets there.
    fn mark(&mut self, _sequence: SequenceId, _position: usize) {}

    /// Starts to read a part of the block or point that these tokens end in, if the cache has that. Gives the piece's
    /// weight, and whether it is the last part.
    fn save(&mut self, tokens: &[u32], is_point: bool, part: usize) -> Result<Option<(usize, bool)>, Error>;

    /// The oldest piece that was started, once it is whole.
    fn poll_saved(&mut self) -> Result<Option<Piece>, Error>;

    /// Whether `poll_saved` has yet to hear from some rank.
    fn is_saving(&self) -> bool;

    /// Writes a piece into the room of a sequence that is not being fed, and whose tokens up to the piece's end these are.
    /// Blocks and parts come in order, and a point after its block. False if it does not fit.
    fn restore(&mut self, sequence: SequenceId, tokens: &[u32], piece: &Piece) -> Result<bool, Error>;

    /// Ends that. The pieces have made the sequence whole up to `position`. Gives where its feeding starts.
    fn resume(&mut self, sequence: SequenceId, position: usize) -> usize;
}
