//! An instance as users see it.

use pyrosome_checkpoint::{KvType, Stage};
use pyrosome_comm::Transport;
use pyrosome_engine::runner::Loaded;
use pyrosome_planner::{EngineKind, Plan, PlannedRank, Prefill, Split};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InstanceState {
    Downloading,
    #[default]
    Loading,
    Ready,
    Recovering,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InstanceStatus {
    pub id: String,
    pub model: String,
    pub aliases: Vec<String>,
    /// The named models that run on it.
    pub names: Vec<String>,
    /// `None` while there is no plan.
    pub engine: Option<EngineKind>,
    /// What converting the model's weights costs, and why its context is short if it is.
    pub notes: Vec<String>,
    pub only_embeds: bool,
    pub sees_images: bool,
    /// How many tiles of images its tower has encoded since it loaded.
    pub encoded_tiles: u64,
    pub split: Split,
    /// The split in words.
    pub shape: String,
    pub pinned: bool,
    /// How long it stays after its last request. `None` is until its memory is needed, or for good if it is pinned.
    pub keep_alive_s: Option<f64>,
    /// When that time is up, in seconds since 1970. `None` while it is in use.
    pub expires_at: Option<f64>,
    pub degraded: bool,
    /// The last failure, unless the instance is ready on its chosen plan.
    pub error: Option<String>,
    pub state: InstanceState,
    pub context: usize,
    /// How many requests it can run at once.
    pub sequences: usize,
    pub kv_type: KvType,
    /// With `predicted_depth` tokens of context.
    pub predicted_decode_tokens_per_s: Option<f64>,
    pub predicted_depth: Option<usize>,
    /// Over the last few hundred tokens of requests that ran alone.
    pub measured_decode_tokens_per_s: Option<f64>,
    pub running_requests: usize,
    pub queued_requests: usize,
    /// The KV pool: the room of running requests, what the prefix cache keeps, and its size.
    pub kv_used_tokens: usize,
    pub kv_cached_tokens: usize,
    pub kv_pool_tokens: usize,
    /// Speculative decoding: the draft model, and the draft tokens verified and accepted since the instance loaded.
    pub draft: Option<String>,
    pub guessed_tokens: u64,
    pub accepted_tokens: u64,
    /// The pipeline's stages, which take the ranks in order.
    pub stages: Vec<Stage>,
    pub ranks: Vec<RankStatus>,
    pub prefill: Option<PrefillStatus>,
}

/// The nodes that read an instance's long prompts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PrefillStatus {
    pub shape: String,
    /// They get the prompts of which so many tokens are in no cache.
    pub from_tokens: usize,
    /// While they are not ready, prompts are read where they decode.
    pub state: InstanceState,
    pub error: Option<String>,
    pub ranks: Vec<RankStatus>,
}

impl PrefillStatus {
    pub(super) fn planned(plan: &Plan) -> Option<Self> {
        let Prefill { plan, from_tokens, .. } = plan.prefill.as_deref()?;
        let ranks = plan.ranks.iter().map(RankStatus::planned).collect();
        Some(Self { shape: plan.shape(), from_tokens: *from_tokens, state: InstanceState::Loading, error: None, ranks })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStatus {
    pub node: String,
    pub pid: Option<u32>,
    /// The weights that it holds.
    pub bytes: u64,
    /// The memory set aside for it: weights, KV pool and compute buffers.
    pub reserved_bytes: u64,
    /// `CPU`, or the name of one of its node's GPUs.
    pub device: String,
    /// The parts of `reserved_bytes` and of `bytes` that lie on that GPU.
    pub gpu_bytes: u64,
    pub gpu_weight_bytes: u64,
    /// How many layers keep their experts in RAM beside a GPU.
    pub ram_expert_layers: usize,
    /// What it read from the model's files.
    pub read_bytes: u64,
    /// The weights that the native engine has loaded so far.
    pub loaded_bytes: u64,
    pub transports: Vec<Transport>,
    /// Why some link is not on a better transport.
    pub fallbacks: Vec<String>,
    /// Seconds since it loaded: computing, in collectives and transfers, and waiting for other ranks in a step.
    pub compute_s: f64,
    pub network_s: f64,
    pub wait_s: f64,
    /// The prompt and answer tokens that it has processed.
    pub tokens: u64,
}

impl RankStatus {
    pub(super) fn note_loaded(&mut self, loaded: &Loaded) {
        (self.bytes, self.read_bytes, self.gpu_weight_bytes) =
            (loaded.weight_bytes, loaded.read_bytes, loaded.gpu_bytes);
        for (transport, fallback) in &loaded.links {
            if !self.transports.contains(transport) {
                self.transports.push(*transport);
            }
            self.fallbacks.extend(fallback.clone().filter(|reason| !self.fallbacks.contains(reason)));
        }
    }

    pub(super) fn planned(rank: &PlannedRank) -> Self {
        Self {
            node: rank.name.clone(),
            bytes: rank.weight_bytes,
            reserved_bytes: rank.bytes,
            device: rank.device().to_owned(),
            gpu_bytes: rank.gpu_bytes(),
            ram_expert_layers: rank.ram_expert_layers().len(),
            ..Self::default()
        }
    }
}
