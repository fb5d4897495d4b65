//! The limits of an instance, and the sizes that follow from them. The engine allocates by these, and the planner
//! counts by them.

use crate::{Config, Keeping};
use serde::{Deserialize, Serialize};

/// Room in the KV pool, and the lengths that attention reads, come in granules of this many tokens.
pub const GRANULE: usize = 256;
/// The most sequences that an instance runs at once.
pub const MAX_SEQUENCES: usize = 128;
/// The most tokens that a plan gives one step.
pub const MAX_STEP_TOKENS: usize = 512;
/// Slots are counted in `i32`.
pub const MAX_SLOTS: usize = 1 << 29;
/// GPU kernels address a tensor with 32 bits, so a layer's keys or values take at most this, unless one context does.
pub const MAX_CACHE_TENSOR_BYTES: usize = (2 << 30) - (16 << 20);
/// How many recorded forward passes a rank keeps.
pub const CACHED_GRAPHS: usize = 8;
/// Experts that are routed through the host run at most this many (token, expert) pairs at a time.
pub const MAX_PAIRS: usize = 4096;
/// A GPU borrows experts from RAM for a step with this many tokens, and this many pairs for each expert that is used.
pub const BORROWING_TOKENS: usize = 32;
pub const BORROWING_PAIRS: usize = 4;
/// A pipeline cuts a prompt into about so many chunks for each stage, so that they overlap.
pub const CHUNKS_PER_STAGE: usize = 4;
/// Smaller chunks would overlap better, but run the kernels less efficiently.
pub const MIN_CHUNK: usize = 32;
/// With this many tokens, a CPU spends its time on arithmetic and not on reading dense weights.
pub const EFFICIENT_CHUNK: usize = 64;
/// With fewer tokens for each expert, a step spends its time on reading weights.
const TOKENS_PER_EXPERT: usize = 16;

/// Snapshots cut one sequence's tokens of a step into at most so many runs through a recurrent layer.
pub const MAX_STATE_RUNS: usize = 3;

/// For a predictor, each sequence keeps the last states of so many tokens: all of a step with draft tokens.
pub const RECENT_STATES: usize = 16;

/// Borrowed experts cross the bus in pieces of about this size.
const BORROWED_BYTES: usize = 32 << 20;
/// However few the sequences, a step has this many outputs for draft tokens.
const DRAFT_OUTPUTS: usize = 32;
/// A state weighs as much as thousands of tokens in the KV pool, so drafts get few.
const DRAFT_STATES: usize = 7;
/// Sequences share an attention operation up to this many slots.
const SHARED_ATTENTION_SLOTS: usize = 1 << 17;

/// From so many tokens on, reading the weights once more costs little.
pub fn efficient_chunk(config: &Config) -> usize {
    config.experts().map_or(0, |experts| TOKENS_PER_EXPERT * experts.count / experts.per_token).max(EFFICIENT_CHUNK)
}

/// The choices that a rank's memory depends on, besides its shard. Under the expert split they hold for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// The longest sequence.
    pub context: usize,
    /// The tokens of all sequences together. The pool holds at least one context.
    pub pool_tokens: usize,
    /// The most tokens in one step.
    pub step_tokens: usize,
    /// The most sequences at once.
    pub sequences: usize,
}

/// The cache of the layers with a sliding window: a ring for each sequence, which it writes round and round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rings {
    pub count: usize,
    /// Of each: the window, and the step that follows it.
    pub slots: usize,
}

/// What the recurrent layers keep: a state for each sequence, and snapshots of earlier states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct States {
    /// Of each layer's tensor. The first two are `ZERO` and `UNUSED`.
    pub rows: usize,
    /// At most so many of the snapshots are those of draft tokens.
    pub drafts: usize,
}

impl States {
    /// The state before a sequence's first token, which nothing writes.
    pub const ZERO: usize = 0;
    /// Takes the states of the tokens that only pad a step.
    pub const UNUSED: usize = 1;
}

/// `tokens`, rounded up to whole granules.
pub fn granules(tokens: usize) -> usize {
    tokens.div_ceil(GRANULE).saturating_mul(GRANULE)
}

/// The size of each of the two rooms in which a GPU takes borrowed experts, where a layer has `count` of `expert_bytes`.
/// Each has a pinned twin in RAM.
pub fn borrowing_room(expert_bytes: usize, count: usize) -> usize {
    (expert_bytes.saturating_mul(count) / 4).min(BORROWED_BYTES).max(expert_bytes)
}

impl Capacity {
    pub fn is_valid(&self) -> bool {
        (1..=MAX_SLOTS).contains(&self.context)
            && self.pool_tokens <= MAX_SLOTS
            && (1..=8 * MAX_STEP_TOKENS).contains(&self.step_tokens)
            && (1..=MAX_SEQUENCES).contains(&self.sequences)
    }

    /// The size of the KV pool.
    pub fn slots(&self) -> usize {
        granules(self.pool_tokens.max(self.context))
    }

    /// How many sequences can run at once. Each takes at least a granule.
    pub fn running(&self) -> usize {
        self.sequences.min(self.slots() / GRANULE)
    }

    /// The most tokens of one step that have logits.
    pub fn outputs(&self) -> usize {
        self.sequences.max(DRAFT_OUTPUTS).min(self.slots() / GRANULE).min(self.step_tokens)
    }

    /// `None` if no layer has a window, or if rings would be no smaller than the pool. Such layers then use the pool.
    pub fn rings(&self, config: &Config) -> Option<Rings> {
        // A prompt could start only where both a ring and a state were kept.
        let window = config.window().filter(|_| !config.is_recurrent())?;
        let slots = granules(window.saturating_add(self.step_tokens));
        // One more keeps the prefix that the last sequence starts from.
        let count = self.running() + 1;
        (count.saturating_mul(slots) < self.slots()).then_some(Rings { count, slots })
    }

    /// `None` if no layer is recurrent.
    pub fn states(&self, config: &Config) -> Option<States> {
        let (running, drafts) = (self.running(), self.running().min(DRAFT_STATES));
        config.is_recurrent().then_some(States { rows: 2 + running + (running + 1) + drafts, drafts })
    }

    /// The rows of one tensor of the cache. The last takes the keys of the tokens that only pad a step.
    pub fn cache_rows(&self, config: &Config, keeping: Keeping) -> usize {
        1 + match keeping {
            Keeping::Every => self.slots(),
            Keeping::Window(_) => self.rings(config).map_or(self.slots(), |rings| rings.count * rings.slots),
            // Attention may read on to the end of a granule of rows.
            Keeping::Groups(ratio) => self.slots() / ratio + GRANULE,
        }
    }

    /// The most groups of `ratio` tokens that end in one step.
    pub fn ending_groups(&self, ratio: usize) -> usize {
        self.step_tokens.min(self.step_tokens / ratio + self.running())
    }

    /// The rows in which a predictor finds the last states. The first is zeros, and the second takes what nobody reads.
    pub fn recent_rows(&self) -> usize {
        2 + self.running() * RECENT_STATES
    }

    /// The most slots that one attention operation reads. CUDA widens that many to F16 if the cache has another type.
    pub fn attended_slots(&self) -> usize {
        granules(self.context).max(SHARED_ATTENTION_SLOTS).min(self.slots())
    }

    /// The most F16 values in a step's masks. Padding at most doubles those of the sequences that decode.
    pub fn mask_values(&self, config: &Config) -> usize {
        let (context, rows) = (granules(self.context), self.step_tokens.min(self.slots()) + self.running());
        let windowed = self.rings(config).map_or(context, |rings| rings.slots);
        let grouped: usize = config.group_ratios().into_iter().map(|ratio| granules(context / ratio)).sum();
        rows.saturating_mul(context.saturating_add(config.window().map_or(0, |_| windowed)).saturating_add(grouped))
    }
}
