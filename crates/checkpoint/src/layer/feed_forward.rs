//! The half of a layer that works on each token alone: one gated block, or a mixture of experts.

use super::{MAX_WIDTH, Share, Spec, check_counts, check_positive};
use crate::{Part, Problem};
use serde::{Deserialize, Serialize};

const MAX_EXPERTS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FeedForward {
    /// With its inner width.
    Dense(usize),
    Experts(Experts),
}

/// How a router's outputs become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub per_token: usize,
    /// The inner width of one expert.
    pub ffn: usize,
    /// The inner width of the block that every token passes besides its experts, or zero.
    pub shared_ffn: usize,
    /// Whether the sigmoid of `Part::SharedScale` multiplies that block's output.
    pub shared_scale: bool,
    pub scoring: Scoring,
    /// Whether `Part::SelectionBias` is added to the scores while experts are chosen.
    pub selection_bias: bool,
    /// Experts come from the best `chosen_groups` of this many equal groups. A group counts by its two best scores
    /// where there is a selection bias, and otherwise by its best.
    pub groups: usize,
    pub chosen_groups: usize,
    /// Whether the chosen experts' scores are made to sum to one, before `scale` multiplies them.
    pub normalized: bool,
    pub scale: f32,
}

impl Experts {
    /// Weighted by a softmax over the chosen ones.
    pub(crate) fn plain(count: usize, per_token: usize, ffn: usize) -> Self {
        Self {
            count,
            per_token,
            ffn,
            shared_ffn: 0,
            shared_scale: false,
            scoring: Scoring::Softmax,
            selection_bias: false,
            groups: 1,
            chosen_groups: 1,
            normalized: true,
            scale: 1.0,
        }
    }

    /// How many of a group's scores count towards its own.
    pub fn scores_per_group(&self) -> usize {
        if self.selection_bias { 2 } else { 1 }
    }
}

/// gpt-oss's activation: `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within it of zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clamp {
    pub alpha: f32,
    pub limit: f32,
}

impl FeedForward {
    pub fn experts(&self) -> Option<Experts> {
        if let Self::Experts(experts) = *self { Some(experts) } else { None }
    }

    pub(super) fn spec(&self, part: Part, hidden: usize) -> Option<Spec> {
        let (inner, count) = match *self {
            Self::Dense(inner) => (inner, 1),
            Self::Experts(experts) => (experts.ffn, experts.count),
        };
        let with = |holds: fn(&Experts) -> bool| self.experts().filter(holds);
        let shared = || with(|experts| experts.shared_ffn > 0).map(|experts| experts.shared_ffn);
        Some(match part {
            Part::Gate | Part::Up => Spec::cut([hidden, inner, count], Share::Inner, 1),
            Part::Down => Spec::cut([inner, hidden, count], Share::Inner, 0),
            Part::Router => Spec::uncut(hidden, self.experts()?.count, Share::Whole),
            Part::SelectionBias => Spec::uncut(with(|experts| experts.selection_bias)?.count, 1, Share::Whole),
            Part::SharedGate | Part::SharedUp => Spec::cut([hidden, shared()?, 1], Share::SharedInner, 1),
            Part::SharedDown => Spec::cut([shared()?, hidden, 1], Share::SharedInner, 0),
            Part::SharedScale => with(|experts| experts.shared_scale).map(|_| Spec::uncut(hidden, 1, Share::Whole))?,
            _ => return None,
        })
    }

    pub(crate) fn validate(&self) -> Result<(), Problem> {
        let experts = match *self {
            Self::Dense(inner) => return check_counts(&[("feed-forward size", inner, MAX_WIDTH)]),
            Self::Experts(experts) => experts,
        };
        let Experts { count, groups, chosen_groups, .. } = experts;
        check_counts(&[
            ("expert count", count, MAX_EXPERTS),
            ("expert size", experts.ffn, MAX_WIDTH),
            ("shared expert size", experts.shared_ffn.max(1), MAX_WIDTH),
            ("count of expert groups", groups, count),
            ("count of expert groups per token", chosen_groups, groups),
            ("count of experts per token", experts.per_token, (count / groups.max(1)).saturating_mul(chosen_groups)),
        ])?;
        if !count.is_multiple_of(groups) || count / groups < experts.scores_per_group() {
            return Err(Problem::Corrupt(format!("its {count} experts do not form {groups} groups")));
        }
        check_positive("expert scale", experts.scale)
    }
}
