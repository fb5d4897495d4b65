//! Grouped-query attention with rotary positions.

use super::{MAX_COUNT, MAX_HEAD_SIZE, MAX_WIDTH, Share, Spec, check_counts, check_positive};
use crate::view::{Format, Name};
use crate::{Part, Problem, Rope};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Whether each head's queries and keys are normalized before they rotate.
    pub head_norms: bool,
    pub sinks: bool,
    /// Whether each head's queries are followed by as many gates, whose sigmoids multiply its output.
    pub gated: bool,
    /// How many tokens a token attends to, itself included, unless to all.
    pub window: Option<usize>,
    pub scale: f32,
}

impl Attention {
    /// Llama's.
    pub(crate) fn plain(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        let scale = (head_size as f32).sqrt().recip();
        Self { heads, kv_heads, head_size, head_norms: false, sinks: false, gated: false, window: None, scale }
    }

    pub(super) fn spec(&self, part: Part, hidden: usize) -> Option<Spec> {
        let (queries, keys) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        Some(match part {
            Part::Query => Spec::cut([hidden, queries * (1 + usize::from(self.gated)), 1], Share::Heads, 1),
            Part::Key | Part::Value => Spec::cut([hidden, keys, 1], Share::KvHeads, 1),
            Part::AttentionOut => Spec::cut([queries, hidden, 1], Share::Heads, 0),
            Part::QueryNorm | Part::KeyNorm if self.head_norms => Spec::uncut(self.head_size, 1, Share::WithHeads),
            Part::Sinks if self.sinks => Spec::cut([self.heads, 1, 1], Share::Heads, 0),
            _ => return None,
        })
    }

    pub(super) fn validate(&self, rope: &Rope) -> Result<(), Problem> {
        let Self { heads, kv_heads, head_size, .. } = *self;
        check_counts(&[
            ("head count", heads, MAX_WIDTH),
            ("KV head count", kv_heads, heads),
            ("head size", head_size, MAX_HEAD_SIZE),
            ("count of rotating channels", rope.size, head_size),
            ("sliding window", self.window.unwrap_or(1), MAX_COUNT),
        ])?;
        if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            return Err(Problem::Corrupt(format!(
                "{heads} heads of size {head_size} cannot share {kv_heads} KV heads"
            )));
        }
        check_positive("attention scale", self.scale)
    }
}

pub(super) fn names(part: Part, format: Format) -> Vec<Name> {
    vec![match part {
        Part::Query => format.name("self_attn.q_proj.weight", "attn_q.weight"),
        Part::Key => format.name("self_attn.k_proj.weight", "attn_k.weight"),
        Part::Value => format.name("self_attn.v_proj.weight", "attn_v.weight"),
        Part::AttentionOut => format.name("self_attn.o_proj.weight", "attn_output.weight"),
        Part::QueryNorm => format.name("self_attn.q_norm.weight", "attn_q_norm.weight"),
        Part::KeyNorm => format.name("self_attn.k_norm.weight", "attn_k_norm.weight"),
        Part::Sinks => format.name("self_attn.sinks", "attn_sinks.weight"),
        _ => return Vec::new(),
    }]
}
