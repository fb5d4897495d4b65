//! How long a step takes: weights and cache read, arithmetic, graph segments and messages.

use crate::cluster::Cluster;
use crate::pools::RamExperts;
use crate::sizes::{Amount, Sizes};
use crate::{Link, LinkKind, Speed};
use pyrosome_checkpoint::capacity::{BORROWING_PAIRS, BORROWING_TOKENS, CHUNKS_PER_STAGE, MIN_CHUNK, efficient_chunk};
use pyrosome_checkpoint::kernel_rates::{ATTENDING_PROMPT_TOKENS, AttentionKernel, SOFTMAX_PRODUCTS};
use pyrosome_checkpoint::{Config, FeedForward, LayerShard, Layout, Mixer, Shard};
use std::ops::Range;

/// Prefill is predicted for a prompt of this length.
pub(crate) const PROMPT_TOKENS: usize = 512;
/// `comm` sends up to this much to every rank at once, and more in two exchanges of one part each.
const DIRECT_BYTES: f64 = 32_768.0;
/// What is left of a larger sum of a quantized model, which travels in 16 bits.
const ROUNDED_PART: f64 = 17.0 / 32.0;
/// An estimate of how fast a core rounds, encrypts, copies and adds the states of a sum, which no overlap hides.
const HANDLED_BYTES_PER_S: f64 = 1.5e9;
/// How much longer a step computes in two halves, each of which reads all weights.
const HALVES_FACTOR: f64 = 1.08;
/// Threads that outnumber their cores spin at ggml's barriers until the system's scheduler turns to another.
const TIME_SLICE_S: f64 = 2e-3;
/// A stage sleeps in the kernel while the others work.
pub(crate) const WAKE_S: f64 = 100e-6;
/// An estimate of what a GPU takes to launch a matrix product and the small kernels around it.
const GPU_START_S: f64 = 10e-6;
/// An estimate of what a token costs for each value of a recurrent state, in products with quantized weights.
const STATE_PRODUCTS: f64 = 16.0;
/// An estimate of what one thread spends on each logit to pick a token, in products, and of the kernels that a GPU launches.
const SAMPLING_PRODUCTS: f64 = 50.0;
const SAMPLING_LAUNCHES: f64 = 5.0;
/// An estimate of how fast borrowed experts get to a GPU: about what 16 lanes of PCIe 3 carry.
const BUS_BYTES_PER_S: f64 = 12e9;

/// The processor time of one more message to send and one to receive, which cannot overlap with the others.
fn message_seconds(link: &Link) -> f64 {
    link.latency_s.min(match link.kind {
        LinkKind::Shm | LinkKind::Rdma => 1e-6,
        LinkKind::Tcp | LinkKind::Lan => 10e-6,
    })
}

/// Attention over `bytes` of cache, which it reads once, with so many `products` for each of a step's tokens.
pub(crate) fn attention_seconds(speed: &Speed, kernel: AttentionKernel, bytes: f64, products: f64, tokens: f64) -> f64 {
    let ratios = speed.rates.attention[kernel as usize];
    let ratio = if tokens < ATTENDING_PROMPT_TOKENS as f64 { ratios.decode } else { ratios.prompt };
    (bytes / (speed.bytes_per_s * speed.rates.of_cache()))
        .max(2.0 * products * tokens / (speed.flops * f64::from(ratio)))
}

/// Picking a token from so many logits on a device.
pub(crate) fn sampling_seconds(cluster: &Cluster, device: usize, logits: usize) -> f64 {
    let machine = cluster.machine(device);
    match cluster.gpu(device) {
        Some(_) => SAMPLING_LAUNCHES * GPU_START_S,
        None => 2.0 * SAMPLING_PRODUCTS * logits as f64 * machine.threads.max(1) as f64 / machine.speed.flops,
    }
}

/// A layout on machines that have the links it needs.
pub(crate) struct Cost<'a> {
    pub config: &'a Config,
    pub sizes: &'a Sizes,
    pub cluster: &'a Cluster,
    /// Each rank's device and shard.
    pub members: &'a [usize],
    pub shards: &'a [Shard],
    pub ram_experts: &'a [RamExperts],
    pub layout: &'a Layout,
    pub neighbours: Option<&'a [[usize; 2]]>,
    pub attention: AttentionKernel,
    /// The tokens that a sequence has already.
    pub depth: usize,
}

/// The tokens of one sequence in one step.
#[derive(Clone, Copy)]
struct Step {
    tokens: f64,
    /// How many cached tokens each attends to.
    position: f64,
    overlaps_sums: bool,
}

/// One rank's speeds while others work too.
struct Pace<'a> {
    /// Of its device, and of its part of the CPU.
    own: Speed,
    cpu: Speed,
    is_gpu: bool,
    ram_expert_layers: &'a Range<usize>,
}

impl Pace<'_> {
    /// On a CPU an operation starts as a segment does, with threads that meet and caches that are cold.
    fn start_s(&self) -> f64 {
        if self.is_gpu { GPU_START_S } else { self.own.segment_s }
    }
}

impl Cost<'_> {
    pub fn decode_tokens_per_s(&self) -> f64 {
        let (step, teams) =
            (Step { tokens: 1.0, position: self.depth as f64, overlaps_sums: false }, self.layout.teams());
        // One stage works at a time, so only its own ranks compete for cores.
        let stages = (0..teams.len()).map(|stage| self.stage_seconds(&teams, stage, teams[stage].clone(), step));
        let wakes = if teams.len() > 1 { teams.len() as f64 * WAKE_S } else { 0.0 };
        let sampling = |rank: usize| sampling_seconds(self.cluster, self.members[rank], self.shards[rank].head.len());
        let sampling = (0..self.members.len()).map(sampling).fold(0.0, f64::max);
        (stages.sum::<f64>() + wakes + sampling + self.ends_seconds(&teams)).recip()
    }

    /// Only CPUs that all share one stage can run a step in halves. The start of a prompt decides, since attention later
    /// dwarfs both the gain and the cost.
    pub fn gains_by_overlap(&self, step_tokens: usize) -> bool {
        let rate = |overlaps_sums| Self { depth: 0, ..*self }.prefill_tokens_per_s(step_tokens, overlaps_sums);
        self.members.len() > 1
            && self.layout.stages.len() == 1
            && self.layout.expert_ranks.is_none()
            && step_tokens >= 2 * efficient_chunk(self.config)
            && self.members.iter().all(|&member| self.cluster.gpu(member).is_none())
            && rate(true) > rate(false)
    }

    pub fn prefill_tokens_per_s(&self, step_tokens: usize, overlaps_sums: bool) -> f64 {
        let teams = self.layout.teams();
        let chunk = match teams.len() {
            1 => PROMPT_TOKENS,
            stages => PROMPT_TOKENS.div_ceil(stages * CHUNKS_PER_STAGE).next_multiple_of(MIN_CHUNK),
        };
        let chunks = PROMPT_TOKENS.div_ceil(chunk.min(step_tokens).max(1)) as f64;
        let step = Step {
            tokens: PROMPT_TOKENS as f64 / chunks,
            position: (self.depth + PROMPT_TOKENS / 2) as f64,
            overlaps_sums,
        };
        let stages = (0..teams.len()).map(|stage| self.stage_seconds(&teams, stage, 0..self.members.len(), step));
        let (first_chunk, slowest) = stages.fold((0.0, 0f64), |(sum, most), stage| (sum + stage, most.max(stage)));
        PROMPT_TOKENS as f64 / (first_chunk + (chunks - 1.0) * slowest + self.ends_seconds(&teams))
    }

    fn link(&self, a: usize, b: usize) -> Option<&Link> {
        self.cluster.link(self.members[a], self.members[b])
    }

    fn uses_cpu(&self, rank: usize) -> bool {
        self.cluster.gpu(self.members[rank]).is_none() || !self.ram_experts[rank].layers.is_empty()
    }

    /// The part of its node's threads that a rank gets.
    fn share_of_threads(&self, rank: usize) -> f64 {
        let node = |rank: usize| self.cluster.node(self.members[rank]);
        if self.cluster.machines[node(rank)].gpus.is_empty() {
            return 1.0;
        }
        let sharers = (0..self.members.len()).filter(|&other| node(other) == node(rank) && self.uses_cpu(other));
        (sharers.count().max(1) as f64).recip()
    }

    fn pace(&self, rank: usize, busy: Range<usize>) -> Pace<'_> {
        let (cpu, gpu) = (self.cpu_speed(rank, busy), self.cluster.gpu(self.members[rank]));
        let ram_expert_layers = &self.ram_experts[rank].layers;
        Pace { own: gpu.map_or(cpu, |gpu| gpu.speed), cpu, is_gpu: gpu.is_some(), ram_expert_layers }
    }

    /// A rank's speed on the CPU while the `busy` ranks work too.
    fn cpu_speed(&self, rank: usize, busy: Range<usize>) -> Speed {
        let machine = self.cluster.machine(self.members[rank]);
        let (mut threads, mut demand, mut supply) = (0.0, 0.0, 0f64);
        for neighbour in busy.filter(|&other| other == rank || self.uses_cpu(other)) {
            let other = self.cluster.machine(self.members[neighbour]);
            let (share, shares_cores) = (self.share_of_threads(neighbour), other.core_pool == machine.core_pool);
            threads += f64::from(shares_cores) * other.threads.max(1) as f64 * share;
            if shares_cores || other.memory_bus == machine.memory_bus {
                demand += other.speed.bytes_per_s * share;
                supply = supply.max(other.speed.pool_bytes_per_s).max(other.speed.bytes_per_s);
            }
        }
        let share = self.share_of_threads(rank);
        // Its own threads were there when it was measured.
        let of_cores = (machine.cores.max(machine.threads).max(1) as f64 / threads).min(1.0);
        let stall = if of_cores < 1.0 && machine.threads > 1 { TIME_SLICE_S } else { 0.0 };
        Speed {
            bytes_per_s: machine.speed.bytes_per_s * share * of_cores.min(supply / demand),
            flops: machine.speed.flops * share * of_cores,
            segment_s: machine.speed.segment_s + stall,
            ..machine.speed
        }
    }

    /// The order's way to the first stage, and the way of the candidates back from the last.
    fn ends_seconds(&self, teams: &[Range<usize>]) -> f64 {
        let farthest = |team: &Range<usize>| {
            team.clone()
                .filter_map(|rank| self.cluster.latency(self.members[0], self.members[rank]))
                .fold(0.0, f64::max)
        };
        let sends: f64 = (2..self.members.len()).filter_map(|rank| self.link(0, rank)).map(message_seconds).sum();
        farthest(&teams[0]) + farthest(&teams[teams.len() - 1]) + sends
    }

    fn all_reduce_seconds(&self, team: Range<usize>, bytes: f64) -> f64 {
        if let Some(ring) = self.neighbours.filter(|_| team.len() > 1) {
            let hop = |bytes: f64| {
                ring.iter().filter_map(|&[a, b]| self.link(a, b)).map(|link| link.seconds(bytes)).fold(0.0, f64::max)
            };
            // Whole vectors go half way round in both directions, or parts go round twice.
            let ranks = team.len() as f64;
            return ((ranks / 2.0).floor() * hop(2.0 * bytes)).min(2.0 * (ranks - 1.0) * hop(bytes / ranks));
        }
        let direct = team.len() <= 2 || bytes <= DIRECT_BYTES;
        let is_rounded = bytes > DIRECT_BYTES && self.sizes.quantized && self.layout.expert_ranks.is_none();
        let bytes = if is_rounded { ROUNDED_PART * bytes } else { bytes };
        let (exchanges, part) = if direct { (1.0, bytes) } else { (2.0, bytes / team.len() as f64) };
        let exchange = |rank: usize| {
            let (mut wait, mut work) = (0f64, 0.0);
            for link in team.clone().filter_map(|peer| self.link(rank, peer)) {
                wait = wait.max(link.latency_s - message_seconds(link));
                work += message_seconds(link) + part / link.bytes_per_s;
            }
            wait + work
        };
        exchanges * team.clone().map(exchange).fold(0.0, f64::max)
    }

    /// Where ranks hold whole experts, chance gives one more than its share of a step's choices, and the others wait.
    /// This is the expected factor for a normal spread.
    fn bad_luck(&self, part: &LayerShard, ranks: usize, step: Step) -> f64 {
        let Some(experts) = self.config.experts_at(part.index).filter(|_| !part.experts.is_empty()) else { return 1.0 };
        let (share, chosen) = (part.experts.len() as f64 / experts.count as f64, experts.per_token as f64);
        let without_repeats = 1.0 - chosen / experts.count as f64;
        let deviation = ((1.0 - share) * without_repeats / (share * chosen * step.tokens)).sqrt();
        (1.0 + deviation * (ranks as f64).ln().sqrt()).min(share.recip())
    }

    /// From the previous stage's result to this one's. Ranks meet after each half of a layer, so the slowest counts.
    fn stage_seconds(&self, teams: &[Range<usize>], stage: usize, busy: Range<usize>, step: Step) -> f64 {
        let (config, sizes, team) = (self.config, self.sizes, teams[stage].clone());
        let ranks: Vec<_> = team.clone().map(|rank| (&self.shards[rank], self.pace(rank, busy.clone()))).collect();
        let state_bytes = 4.0 * config.hidden as f64 * step.tokens;
        // A dispatch and a combine cost about as much as two of these.
        let all_reduce = self.all_reduce_seconds(team.clone(), state_bytes);
        let arrival = match stage.checked_sub(1).map(|previous| &teams[previous]) {
            None if self.layout.expert_ranks.is_some() => 0.0,
            None => all_reduce,
            Some(feeders) => {
                let feed = |rank: usize| self.link(feeders.start + (rank - team.start) % feeders.len(), rank);
                team.clone()
                    .filter_map(feed)
                    .map(|link| link.seconds(4.0 * config.carried_width() as f64 * step.tokens))
                    .fold(0.0, f64::max)
            }
        };

        // A segment ends at each all-reduce, and where a routing is read back. A GPU is waited for at both.
        let attention_segments = f64::from(team.len() > 1);
        let all_reduce_waits = f64::from(team.len() > 1 && self.layout.expert_ranks.is_none());
        // GPUs follow a routing by themselves if each has some columns of every expert.
        let routes_on_gpu = |index: usize| {
            let has_all = |(shard, pace): &(&Shard, Pace)| {
                let part = &shard.layers[index];
                let is_by_columns =
                    config.experts_at(part.index).is_some_and(|experts| part.experts.len() == experts.count);
                pace.is_gpu && is_by_columns && !pace.ram_expert_layers.contains(&part.index)
            };
            self.layout.expert_ranks.is_none() && ranks.iter().all(has_all)
        };
        let seconds = |read: f64, multiplied: f64, speed: &Speed| {
            (read / speed.bytes_per_s).max(2.0 * multiplied * step.tokens / speed.flops)
        };
        // Each matrix pays a start, and so do the small operations of each half of a layer.
        let attention = |part: &LayerShard, pace: &Pace| {
            let speed = &pace.own;
            let (layer, mixer, heads) =
                (&sizes.layers[part.index], &config.layers[part.index].mixer, part.heads.len() as f64);
            let Amount { bytes, values } = layer.mixer(part);
            let rows = mixer.attended_rows(step.position as usize) as f64;
            let cached = rows * (part.kv_heads.len() * mixer.read_values()) as f64 * sizes.cached_value_bytes;
            let index = mixer.index().filter(|index| index.source().is_none() && heads > 0.0);
            let [scanned, scorers] = index.map_or([0.0; 2], |own| {
                [step.position * (own.head_size as f64 / own.ratio() as f64), own.heads as f64]
            });
            let of_pair = mixer.attended_sizes().map_or(0, |[key, value]| key + value + SOFTMAX_PRODUCTS);
            let products = rows * heads * mixer.queries_per_head() as f64 * of_pair as f64;
            seconds(bytes, values, speed)
                + attention_seconds(speed, self.attention, cached, products, step.tokens)
                + seconds(scanned * sizes.cached_value_bytes, scanned * scorers, speed)
                + seconds(
                    2.0 * 4.0 * heads * mixer.state_values() as f64,
                    STATE_PRODUCTS * heads * mixer.state_values() as f64,
                    speed,
                )
                + attention_segments * speed.segment_s
                + all_reduce_waits * speed.wait_s
                + 3.0 * pace.start_s()
        };
        let ffn = |part: &LayerShard, pace: &Pace, routes_on_gpu: bool| {
            let (layer, experts) = (&sizes.layers[part.index], config.experts_at(part.index));
            let chosen = experts.map_or(1.0, |experts| experts.per_token as f64 / experts.count as f64);
            let touched = 1.0 - (1.0 - chosen).powf(step.tokens);
            let Amount { bytes, values } = layer.ffn(part) * self.bad_luck(part, team.len(), step);
            let (read, multiplied, matrices) =
                (bytes * touched, values * chosen, 2.0 * touched * part.experts.len() as f64);
            let Amount { bytes: common_bytes, values: common_values } = layer.common + layer.shared_experts(part);
            let in_ram = experts.is_some() && pace.ram_expert_layers.contains(&part.index);
            let pairs_per_expert = chosen * step.tokens / touched;
            let borrows =
                in_ram && step.tokens >= BORROWING_TOKENS as f64 && pairs_per_expert >= BORROWING_PAIRS as f64;
            if in_ram && !borrows {
                let on_gpu = seconds(common_bytes, common_values, &pace.own) + pace.own.segment_s + pace.start_s();
                let on_cpu = seconds(read, multiplied, &pace.cpu) + (1.0 + matrices) * pace.cpu.segment_s;
                return on_gpu + on_cpu + (1.0 + all_reduce_waits) * pace.own.wait_s;
            }
            let (segments, waits) = match experts.is_some() && !routes_on_gpu {
                true => (2.0, 2.0 + all_reduce_waits),
                false => (attention_segments, all_reduce_waits),
            };
            let copy = if borrows { read / BUS_BYTES_PER_S.min(pace.cpu.bytes_per_s) } else { 0.0 };
            // A GPU takes all experts in one launch.
            let starts = 1.0 + if pace.is_gpu { 2.0 } else { matrices };
            seconds(read + common_bytes, multiplied + common_values, &pace.own)
                + copy
                + segments * pace.own.segment_s
                + waits * pace.own.wait_s
                + starts * pace.start_s()
        };
        let (mut phases, mut of_ranks) = (Vec::new(), vec![0.0; ranks.len()]);
        for (index, part) in ranks[0].0.layers.iter().enumerate() {
            let (routes_on_gpu, own) = (routes_on_gpu(index), &config.layers[part.index]);
            let mut add_phase = |seconds: &dyn Fn(&LayerShard, &Pace) -> f64| {
                let times = ranks.iter().map(|(shard, pace)| seconds(&shard.layers[index], pace));
                phases.push(times.zip(&mut of_ranks).fold(0f64, |slowest, (time, sum)| {
                    *sum += time;
                    slowest.max(time)
                }));
            };
            // A predictor runs only when it gains more than it costs.
            if own.mixer != Mixer::None && !own.predicts {
                let norm = own
                    .mixer
                    .normalizes_across_heads()
                    .then(|| self.all_reduce_seconds(team.clone(), 8.0 * step.tokens));
                add_phase(&|part, pace| attention(part, pace) + norm.unwrap_or(0.0));
            }
            if own.feed_forward != FeedForward::None && !own.predicts {
                add_phase(&|part, pace| ffn(part, pace, routes_on_gpu));
            }
        }
        // With halves a rank may run ahead, which saves about half of the waits where ranks take turns at being slowest.
        let evened = (1.0 + of_ranks.into_iter().fold(0.0, f64::max) / phases.iter().sum::<f64>()) / 2.0;
        let with_sum = |compute: f64| match step.overlaps_sums {
            true => (HALVES_FACTOR * evened * compute + state_bytes / HANDLED_BYTES_PER_S).max(all_reduce),
            false => compute + all_reduce,
        };
        let head = |(shard, Pace { own: speed, .. }): &(&Shard, Pace)| {
            let Amount { bytes, values } = sizes.head_row * shard.head.len() as f64;
            // Only a prompt's last token needs logits.
            let wanted = if step.tokens > 1.0 { step.tokens / PROMPT_TOKENS as f64 } else { 1.0 };
            wanted * seconds(bytes, values / step.tokens, speed) + speed.segment_s + speed.wait_s
        };
        let layers: f64 = phases.into_iter().map(with_sum).sum();
        arrival + layers + ranks.iter().map(head).fold(0.0, f64::max)
    }
}
