//! What a runner takes at its peak, and how much context and how large a step that leaves room for.
//!
//! The counts follow the engine's buffers. Its `plans` example compares them with real runs.

use crate::sizes::Sizes;
use pyrosome_checkpoint::{Config, LayerShard, Shard};

const KIB: f64 = 1024.0;
pub(crate) const MIB: f64 = 1024.0 * KIB;

/// The engine's KV pool comes in granules of this many tokens, and a sequence takes at least one.
pub(crate) const GRANULE: usize = 256;
const MAX_SEQUENCES: usize = 32;
/// Largest first. A smaller step needs smaller buffers, and prefills more slowly.
const STEPS: [usize; 6] = [512, 256, 128, 64, 32, 16];
/// A default context takes all the room up to this, and beyond it leaves half to other models.
pub(crate) const AMPLE_CONTEXT: usize = 8192;
/// A default context is shorter than this only if no plan has room for it.
pub(crate) const USEFUL_CONTEXT: usize = 2048;
/// Beyond one context, the KV pool takes up to this many tokens, and up to half of the room.
const SHARED_POOL_TOKENS: usize = 65_536;

/// The executable's pages, its threads, the checkpoint's tables and the buffers of loading.
const RUNNER_BYTES: f64 = 20.0 * MIB;
/// A thread's stack and its tiles for attention.
const THREAD_BYTES: f64 = 256.0 * KIB;
/// Each slab of weights may end in a huge page that is barely used.
const SLAB_WASTE: f64 = 2.0 / 256.0;
/// Two shared-memory rings or TLS buffers per peer. Rings shrink in groups of more than `FULL_RINGS` peers.
const PEER_BYTES: f64 = 2.5 * MIB;
const FULL_RINGS: usize = 12;
/// ggml's descriptions of one layer's operations, and of those that it repeats for each sequence.
const LAYER_GRAPH_BYTES: f64 = 32.0 * KIB;
const SEQUENCE_GRAPH_BYTES: f64 = 16.0 * KIB;
const CACHED_GRAPHS: usize = 8;
/// Logits lie in the graph, in the host's buffer, in the output, in its message and in the sampler.
const LOGIT_COPIES: f64 = 5.0;

/// The choices that a runner's memory depends on, besides its shard.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Capacity {
    pub context: usize,
    pub pool_tokens: usize,
    pub step_tokens: usize,
}

impl Capacity {
    pub fn roomy(context: usize) -> Self {
        Self { context, pool_tokens: context, step_tokens: STEPS[0] }
    }

    pub fn frugal(context: usize) -> Self {
        Self { context, pool_tokens: context, step_tokens: STEPS[STEPS.len() - 1] }
    }

    pub fn slots(&self) -> f64 {
        whole_granules(self.pool_tokens.max(self.context))
    }
}

fn whole_granules(tokens: usize) -> f64 {
    tokens.div_ceil(GRANULE) as f64 * GRANULE as f64
}

/// One rank's memory, by what it grows with.
pub(crate) struct Footprint {
    pub weights: f64,
    fixed: f64,
    /// A matrix is staged whole while it is repacked, before the pool and the step's buffers are touched.
    staging: f64,
    per_slot: f64,
    per_step_token: f64,
    per_graph: f64,
    per_sequence: f64,
    /// The sliding window, whose layers have masks of their own.
    window: Option<usize>,
}

impl Footprint {
    pub fn new(config: &Config, sizes: &Sizes, shard: &Shard, place: Place) -> Self {
        let most = |size: &dyn Fn(&LayerShard) -> f64| shard.layers.iter().map(size).fold(0.0, f64::max);
        let (hidden, layers) = (config.hidden as f64, shard.layers.len() as f64);
        let weights = sizes.weight_bytes(shard);

        let head_size = config.head_size.max(config.attended_sizes()[0]);
        let channels = most(&|layer| (layer.heads.len() + layer.kv_heads.len()) as f64) * head_size as f64;
        let is_routed = |layer: &LayerShard| config.experts_at(layer.index).is_some();
        let columns = most(&|layer| if is_routed(layer) { layer.ffn.len() as f64 } else { 0.0 });
        let dense = most(&|layer| if is_routed(layer) { layer.shared_ffn.len() } else { layer.ffn.len() } as f64);
        let (in_graph, on_host) = match config.experts {
            // Each chosen expert has its own copy of the token, on the host and as the graph's input and output.
            Some(experts) => {
                let chosen = experts.per_token as f64;
                (chosen * (2.5 * hidden + 3.5 * columns), chosen * hidden + hidden + 3.0 * experts.count as f64)
            }
            None => (0.0, 0.0),
        };
        let in_graph = in_graph.max(3.0 * hidden + 3.5 * dense);
        // A later stage may have every step in flight waiting in its inbox.
        let in_transit = if place.ranks > 1 { (2 + place.stages) as f64 * hidden } else { 0.0 };
        // Under the expert split a token's row is queued for each of its ranks, and its sums come back from each.
        let copies =
            config.experts.filter(|_| place.by_experts).map(|experts| 4 + 2 * experts.per_token.min(place.ranks));
        let in_transit = copies.map_or(in_transit, |copies| copies as f64 * hidden);
        let step_values = in_graph.max(3.0 * hidden + 4.0 * channels) + on_host + 2.0 * hidden + in_transit;

        let logits = if place.leads { config.vocabulary } else { shard.head.len() };
        // Only the last matrices of a shard are staged on top of nearly all its weights. The head comes first.
        let last_matrix = most(&|part| sizes.layers[part.index].staged_bytes(part));
        let repacked_rows = if sizes.tied && !shard.embedding.is_empty() { 0 } else { shard.head.len() };
        let staging = last_matrix.max(2.0 * sizes.head_row.bytes * repacked_rows as f64 - weights);
        Self {
            weights,
            fixed: RUNNER_BYTES
                + weights * SLAB_WASTE
                + THREAD_BYTES * place.threads as f64
                + PEER_BYTES * (place.ranks - 1).min(FULL_RINGS) as f64,
            staging: if sizes.quantized { staging } else { 0.0 },
            per_slot: shard.layers.iter().map(|layer| layer.kv_heads.len() as f64).sum::<f64>() * sizes.kv_head_bytes,
            per_step_token: 4.0 * step_values,
            per_graph: layers * LAYER_GRAPH_BYTES,
            per_sequence: 2.0 * layers * SEQUENCE_GRAPH_BYTES + LOGIT_COPIES * 4.0 * logits as f64,
            window: config.window.as_ref().map(|window| window.tokens),
        }
    }

    /// The cache, and the buffers of a step.
    fn running_bytes(&self, capacity: Capacity) -> (f64, f64) {
        let slots = capacity.slots();
        let sequences = (slots / GRANULE as f64).min(MAX_SEQUENCES as f64);
        let step = slots.min(capacity.step_tokens as f64);
        let reach = |tokens: usize| capacity.step_tokens.saturating_add(tokens + GRANULE);
        let sliding = self.window.map_or(0, |tokens| capacity.context.min(reach(tokens)));
        let masks = 2.0 * (whole_granules(capacity.context) + whole_granules(sliding)) * (step + sequences);
        let graphs = self.per_graph * (sequences + 1.0).min(CACHED_GRAPHS as f64);
        (self.per_slot * slots, self.per_step_token * step + self.per_sequence * sequences + masks + graphs)
    }

    pub fn bytes(&self, capacity: Capacity) -> f64 {
        let (cache, buffers) = self.running_bytes(capacity);
        (self.weights + self.fixed + self.staging.max(cache + buffers)).ceil()
    }

    /// What lies on a rank's GPU and on its host, if `in_ram` bytes of the weights stay there. A step's buffers count
    /// in both, and only weights that the CPU multiplies by are repacked.
    pub fn bytes_with_gpu(&self, capacity: Capacity, in_ram: f64, repacks: bool) -> (f64, f64) {
        let ((cache, buffers), on_gpu) = (self.running_bytes(capacity), self.weights - in_ram);
        let staging = if repacks { self.staging } else { 0.0 };
        (on_gpu + cache + buffers, in_ram + self.fixed - on_gpu * SLAB_WASTE + staging.max(buffers))
    }
}

/// Where a rank stands in its instance.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub leads: bool,
    pub ranks: usize,
    pub stages: usize,
    pub by_experts: bool,
    pub threads: usize,
}

/// The capacity for a model whose context is at most `limit`, given that the least one fits.
pub(crate) fn choose(limit: usize, context: Option<usize>, fits: impl Fn(Capacity) -> bool) -> Capacity {
    let longest = context.unwrap_or(limit);
    let room = |step_tokens: usize| {
        let (mut granules, mut too_many) = (0, 2 * longest.max(SHARED_POOL_TOKENS).div_ceil(GRANULE) + 1);
        while too_many - granules > 1 {
            let middle = granules.midpoint(too_many);
            let pool_tokens = middle * GRANULE;
            let capacity = Capacity { context: longest.min(pool_tokens), pool_tokens, step_tokens };
            *(if fits(capacity) { &mut granules } else { &mut too_many }) = middle;
        }
        granules * GRANULE
    };
    // A larger step may cost a default context an eighth of its room, but never its being useful.
    let most = room(Capacity::frugal(0).step_tokens);
    let wanted = context.unwrap_or((most - most / 8).max(most.min(USEFUL_CONTEXT)).min(limit).min(AMPLE_CONTEXT));
    let with_room = STEPS.into_iter().map(|step| (step, room(step))).find(|&(_, room)| room >= wanted);
    let (step_tokens, room) = with_room.expect("the smallest step has the most room");

    let half = room / 2 / GRANULE * GRANULE;
    let context = context.unwrap_or(limit.min(half.max(room.min(AMPLE_CONTEXT))));
    let slots = context.next_multiple_of(GRANULE);
    let pool_tokens = slots.max(half.min(SHARED_POOL_TOKENS).min(MAX_SEQUENCES * slots));
    Capacity { context, pool_tokens, step_tokens }
}
