//! A model is a list of layers. Each has a mixer, which lets tokens see earlier ones, and a feed-forward block.
//!
//! Each kind of mixer has a file, which says what weights it has, how ranks share them, and what the formats call them.

mod attention;
mod delta_rule;
mod feed_forward;
mod latent;

pub use attention::Attention;
pub use delta_rule::DeltaRule;
pub use feed_forward::{Clamp, Experts, FeedForward, Scoring};
pub use latent::Latent;

use crate::view::{Format, Name};
use crate::{Part, Problem, Rope};
use serde::{Deserialize, Serialize};

pub(crate) const MAX_HEAD_SIZE: usize = 1024;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
pub(crate) const MAX_COUNT: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mixer {
    Attention(Attention),
    Latent(Latent),
    DeltaRule(DeltaRule),
}

/// What decides a rank's part of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// Every rank of the stage holds all of it.
    Whole,
    /// So does every rank that has a head.
    WithHeads,
    Heads,
    KvHeads,
    /// The inner columns of the dense block, or of its experts.
    Inner,
    /// Those of the shared experts.
    SharedInner,
}

/// The form of one weight.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// Columns (the inputs of a matrix), rows (its outputs) and matrices, as in GGUF.
    pub shape: [usize; 3],
    pub share: Share,
    /// The one along which ranks divide it.
    pub axis: usize,
    /// Set if its matrices are pieces of one, which lie side by side along this axis. A rank's slice is one box, so
    /// this is how it gets parts that lie apart in the file.
    pub joined_along: Option<usize>,
}

impl Spec {
    fn cut(shape: [usize; 3], share: Share, axis: usize) -> Self {
        Self { shape, share, axis, joined_along: None }
    }

    fn uncut(columns: usize, rows: usize, share: Share) -> Self {
        Self::cut([columns, rows, 1], share, 2)
    }
}

impl Layer {
    /// `None` if it has no such part.
    pub fn spec(&self, part: Part, hidden: usize) -> Option<Spec> {
        let of_mixer = match (part, &self.mixer) {
            (Part::AttentionNorm | Part::FfnNorm, _) => Some(Spec::uncut(hidden, 1, Share::Whole)),
            (_, Mixer::Attention(attention)) => attention.spec(part, hidden),
            (_, Mixer::Latent(latent)) => latent.spec(part, hidden),
            (_, Mixer::DeltaRule(rule)) => rule.spec(part, hidden),
        };
        of_mixer.or_else(|| self.feed_forward.spec(part, hidden))
    }

    pub fn specs(&self, hidden: usize) -> impl Iterator<Item = (Part, Spec)> {
        Part::ALL.iter().filter_map(move |&part| Some((part, self.spec(part, hidden)?)))
    }
}

impl Mixer {
    /// Those that ranks divide among them.
    pub fn heads(&self) -> usize {
        match self {
            Self::Attention(Attention { heads, .. }) | Self::Latent(Latent { heads, .. }) => *heads,
            Self::DeltaRule(rule) => rule.key_heads,
        }
    }

    /// Those that the KV cache holds.
    pub fn kv_heads(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.kv_heads,
            Self::Latent(_) => 1,
            Self::DeltaRule(_) => 0,
        }
    }

    /// The widths of the keys and of the values that a head attends over. `None` if it keeps a state instead.
    pub fn attended_sizes(&self) -> Option<[usize; 2]> {
        match self {
            Self::Attention(attention) => Some([attention.head_size; 2]),
            Self::Latent(latent) => Some([latent.rank + latent.rotating, latent.rank]),
            Self::DeltaRule(_) => None,
        }
    }

    /// What the cache holds of one token for one KV head. Latent values are a part of the keys.
    pub fn cached_values(&self) -> usize {
        let [keys, values] = self.attended_sizes().unwrap_or_default();
        if matches!(self, Self::Latent(_)) { keys } else { keys + values }
    }

    /// What one head keeps of a whole sequence, if it is recurrent.
    pub fn state_values(&self) -> usize {
        if let Self::DeltaRule(rule) = self { rule.state_sizes().iter().sum() } else { 0 }
    }

    /// The width of what one head gathers from earlier tokens.
    pub fn mixed_size(&self) -> usize {
        match self {
            Self::DeltaRule(rule) => rule.values_per_key * rule.head_size,
            _ => self.attended_sizes().unwrap_or_default()[1],
        }
    }

    pub fn window(&self) -> Option<usize> {
        if let Self::Attention(attention) = self { attention.window } else { None }
    }

    /// The matrix that ends it, whose columns are divided with the heads.
    pub fn output(&self) -> Part {
        if matches!(self, Self::DeltaRule(_)) { Part::DeltaOut } else { Part::AttentionOut }
    }

    /// Where one of its own weights may be within its layer, the published place first.
    pub(crate) fn names(&self, part: Part, format: Format) -> Vec<Name> {
        match self {
            Self::Attention(_) => attention::names(part, format),
            Self::Latent(latent) => latent.names(part, format),
            Self::DeltaRule(rule) => rule.names(part, format),
        }
    }

    pub(crate) fn validate(&self, rope: &Rope) -> Result<(), Problem> {
        match self {
            Self::Attention(attention) => attention.validate(rope),
            Self::Latent(latent) => latent.validate(rope),
            Self::DeltaRule(rule) => rule.validate(),
        }
    }
}

/// Each is a name, a value and its limit.
pub(crate) fn check_counts(counts: &[(&str, usize, usize)]) -> Result<(), Problem> {
    match counts.iter().find(|(_, value, limit)| !(1..=*limit).contains(value)) {
        Some((name, value, limit)) => Err(Problem::Corrupt(format!("its {name} is {value}, outside 1 to {limit}"))),
        None => Ok(()),
    }
}

pub(crate) fn check_positive(name: &str, value: f32) -> Result<(), Problem> {
    let flaw = || Problem::Corrupt(format!("its {name} is {value}, not a positive number"));
    (value.is_finite() && value > 0.0).then_some(()).ok_or_else(flaw)
}
