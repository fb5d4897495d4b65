//! What the planner answers.

use crate::Split;
use pyrosome_checkpoint::capacity::MAX_SEQUENCES;
use pyrosome_checkpoint::{Capacity, KvType, Layout};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;

/// How many other nodes and missing links a refusal names besides its main reason.
const SIDE_REASONS: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedRank {
    pub id: String,
    pub name: String,
    /// All the memory to set aside: the runner's peak with a full KV pool and a full step.
    pub bytes: u64,
    pub weight_bytes: u64,
    /// `None` for a rank on the CPU.
    #[serde(default)]
    pub gpu: Option<GpuShare>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuShare {
    pub name: String,
    /// The part of the rank's memory that lies on the GPU.
    pub bytes: u64,
    /// Whether that is RAM as well.
    pub unified: bool,
    /// The layers whose routed experts stay in RAM.
    pub ram_expert_layers: Range<usize>,
}

impl PlannedRank {
    pub fn device(&self) -> &str {
        self.gpu.as_ref().map_or("CPU", |gpu| &gpu.name)
    }

    pub fn gpu_bytes(&self) -> u64 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.bytes)
    }

    pub fn ram_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.gpu.as_ref().filter(|gpu| !gpu.unified).map_or(0, |gpu| gpu.bytes))
    }

    pub fn ram_expert_layers(&self) -> Range<usize> {
        self.gpu.as_ref().map_or(0..0, |gpu| gpu.ram_expert_layers.clone())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    #[default]
    Native,
    Libllama,
}

impl fmt::Display for EngineKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Native { "native" } else { "libllama" })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    #[serde(default)]
    pub engine: EngineKind,
    #[serde(default)]
    pub only_embeds: bool,
    /// Whether rank 0 has room for the model's tower.
    #[serde(default)]
    pub sees_images: bool,
    /// The model's, on how its weights are converted.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Never `Auto`. A single node and a pipeline of tensor groups count as `Pipeline`.
    pub split: Split,
    pub ranks: Vec<PlannedRank>,
    pub layout: Layout,
    /// The pairs of ranks that carry tensors, where they form a ring or a chain. Otherwise all do.
    #[serde(default)]
    pub neighbours: Option<Vec<[usize; 2]>>,
    pub kv_type: KvType,
    pub context: usize,
    pub pool_tokens: usize,
    pub step_tokens: usize,
    /// Whether one half of a large step computes while the other's sum travels.
    #[serde(default)]
    pub overlaps_sums: bool,
    /// How many run at once. Under the expert split, this and the pool are each rank's.
    #[serde(default = "sequences_of_stored_plans")]
    pub sequences: usize,
    /// Why the context is shorter than the model allows, unless the user chose it.
    #[serde(default)]
    pub context_note: Option<String>,
    /// What it would be left with if it gave way to another model, step by step.
    #[serde(default)]
    pub smaller: Vec<Smaller>,
    /// The tokens that a sequence has already, in the speeds below. It is 0 in a stored plan that names none.
    #[serde(default)]
    pub depth: usize,
    /// For one sequence, on `ranks`.
    pub decode_tokens_per_s: f64,
    pub prefill_tokens_per_s: f64,
    #[serde(default)]
    pub prefill: Option<Box<Prefill>>,
}

/// Other nodes, which read long prompts and send their cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prefill {
    pub plan: Plan,
    /// A prompt that lacks fewer tokens stays where it decodes.
    pub from_tokens: usize,
    /// With the time of sending.
    pub tokens_per_s: f64,
}

/// The same layout with less cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Smaller {
    pub(crate) capacity: Capacity,
    pub(crate) ranks: Vec<PlannedRank>,
    pub(crate) context_note: Option<String>,
}

/// What an idle instance gives to another model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Giving {
    /// All that it has beyond one context.
    Pool,
    /// That, and up to half of a long context.
    Context,
}

/// A stored plan that names no count was sized for this many.
fn sequences_of_stored_plans() -> usize {
    32
}

impl Plan {
    pub fn capacity(&self) -> Capacity {
        let Self { context, pool_tokens, step_tokens, sequences, .. } = *self;
        Capacity { context, pool_tokens, step_tokens, sequences }
    }

    /// `None` if it has no such thing to give.
    pub fn giving(&self, giving: Giving) -> Option<Self> {
        let is_enough = |one: &Smaller| giving == Giving::Context || one.capacity.context == self.context;
        let index = self.smaller.iter().rposition(is_enough)?;
        let Smaller { capacity: Capacity { context, pool_tokens, step_tokens, sequences }, ranks, context_note } =
            self.smaller[index].clone();
        let smaller = self.smaller[index + 1..].to_vec();
        Some(Self { context, pool_tokens, step_tokens, sequences, ranks, context_note, smaller, ..self.clone() })
    }

    /// Itself, and the plan of the nodes that prefill for it.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.prefill.as_ref().map(|prefill| &prefill.plan))
    }

    /// Those of all its parts.
    pub fn all_ranks(&self) -> impl Iterator<Item = &PlannedRank> {
        self.parts().flat_map(|part| &part.ranks)
    }

    /// For a long prompt, wherever that is read.
    pub fn prompt_tokens_per_s(&self) -> f64 {
        self.prefill.as_ref().map_or(self.prefill_tokens_per_s, |prefill| prefill.tokens_per_s)
    }

    /// All that a user should know of it.
    pub fn all_notes(&self) -> Vec<String> {
        self.notes.iter().chain(&self.context_note).cloned().collect()
    }

    /// How many sequences all ranks together run at once.
    pub fn total_sequences(&self) -> usize {
        let pools = if self.layout.expert_ranks.is_some() { self.ranks.len() } else { 1 };
        self.capacity().running().saturating_mul(pools).min(MAX_SEQUENCES)
    }

    /// "single node", "tensor over 3", "expert over 3", "pipeline over 2" or "2 stages of 2+2".
    pub fn shape(&self) -> String {
        let widths: Vec<_> = self.layout.stages.iter().map(|stage| stage.shares.len().to_string()).collect();
        match (widths.len(), self.layout.ranks()) {
            (_, 1) => "single node".to_owned(),
            (1, ranks) if self.split == Split::Expert => format!("expert over {ranks}"),
            (1, ranks) if self.neighbours.is_some() => format!("tensor over a ring of {ranks}"),
            (1, ranks) => format!("tensor over {ranks}"),
            (stages, ranks) if stages == ranks => format!("pipeline over {ranks}"),
            (stages, _) => format!("{stages} stages of {}", widths.join("+")),
        }
    }

    /// The first rank on each node.
    pub fn nodes(&self) -> impl Iterator<Item = &PlannedRank> {
        let is_first =
            |&(index, rank): &(usize, &PlannedRank)| self.ranks[..index].iter().all(|other| other.id != rank.id);
        self.ranks.iter().enumerate().filter(is_first).map(|(_, rank)| rank)
    }

    /// Among how many of its ranks a node divides its threads: those with weights for the CPU to multiply by.
    pub fn cpu_sharers(&self, node: &str) -> usize {
        let uses_cpu = |rank: &&PlannedRank| rank.gpu.is_none() || !rank.ram_expert_layers().is_empty();
        self.ranks.iter().filter(|rank| rank.id == node).filter(uses_cpu).count().max(1)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.nodes().map(|rank| rank.name.clone()).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// No plan can follow the options, whatever the memory and the links.
    Options,
    Memory,
    Link,
    Unfit,
    /// It would run, but another plan is preferred although it predicts less.
    Preference,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    pub split: Split,
    pub nodes: Vec<String>,
    pub reason: String,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ranking {
    /// Best first.
    pub plans: Vec<Plan>,
    /// By cause, and within one the nearest miss first.
    pub rejected: Vec<Rejection>,
}

impl Ranking {
    /// Why there is no plan: the nearest miss, and what keeps further nodes out.
    pub fn refusal(&self) -> String {
        let Some((nearest, others)) = self.rejected.split_first() else { return "no plan was rejected".to_owned() };
        let side = |other: &Rejection| match other.cause {
            // The nearest miss has given the fix already.
            Cause::Memory if other.nodes.len() == 1 && !nearest.nodes.contains(&other.nodes[0]) => {
                other.reason.rsplit_once("; ").map(|(need, _)| format!("; alone it {need}"))
            }
            Cause::Link | Cause::Unfit => Some(format!("; also, {}", other.reason)),
            _ => None,
        };
        let subject = if nearest.cause == Cause::Memory { "it " } else { "" };
        let sides: String = others.iter().filter_map(side).take(SIDE_REASONS).collect();
        format!("{subject}{}{sides}", nearest.reason)
    }
}
