//! Turns one arrangement of machines into a plan that fits their memory, or into how far it misses.

use crate::balance::{Claim, Load, balance};
use crate::capacity::{AMPLE_CONTEXT, Capacities, USEFUL_CONTEXT};
use crate::cluster::Cluster;
use crate::cost::Cost;
use crate::libllama::LibllamaCost;
use crate::memory::{CacheRow, Footprint, Place};
use crate::mix::TypeMix;
use crate::plan::Smaller;
use crate::pools::{Demand, Need, RamExperts};
use crate::search::Arrangement;
use crate::sizes::Sizes;
use crate::{Cause, EngineKind, GpuShare, Options, Plan, PlannedRank, Rejection, Split, Topology, encoder, size, turn};
use pyrosome_checkpoint::capacity::GRANULE;
use pyrosome_checkpoint::kernel_rates::AttentionKernel;
use pyrosome_checkpoint::saved_form::{SavedForm, bytes_under_way};
use pyrosome_checkpoint::{Capacity, KvType, Layout, Model, Shard};
use std::ops::Range;

/// How often shares are corrected for what rounding and buffers add.
const CORRECTIONS: i32 = 8;
const NAMED_NODES: usize = 8;
/// How a refusal for want of memory ends.
pub(crate) const QUANTIZE: &str = "choose a smaller quantization";

pub(crate) struct Planner<'a> {
    pub model: &'a Model,
    pub libllama: Option<LibllamaCost<'a>>,
    pub options: &'a Options,
    kv_type: KvType,
    pub capacities: Capacities<'a>,
    pub sizes: Sizes,
    pub cluster: Cluster,
    pub depth: usize,
    /// The sizes of a saved block and point.
    pub saved_bytes: [usize; 2],
}

/// A layout on devices.
pub(crate) struct Assignment {
    pub members: Vec<usize>,
    layout: Layout,
    neighbours: Option<Vec<[usize; 2]>>,
    /// Under libllama each rank has a run of layers, and neither shard nor footprint.
    pub runs: Vec<Range<usize>>,
    pub shards: Vec<Shard>,
    pub footprints: Vec<Footprint>,
    pub ram_experts: Vec<RamExperts>,
}

/// An arrangement that does not fit even the least capacity.
pub(crate) struct Miss {
    pub split: Split,
    pub members: Vec<usize>,
    demands: Vec<Demand>,
    /// The largest ratio of a pool's need to its free memory.
    pub ratio: f64,
}

impl<'a> Planner<'a> {
    /// The model must be valid.
    pub fn new(model: &'a Model, topology: &Topology, options: &'a Options, kv_type: KvType) -> Self {
        let cluster = Cluster::new(topology, options.transport, 4.0 * model.config.hidden as f64, &TypeMix::of(model));
        let libllama = model.libllama.as_ref().map(|info| LibllamaCost { info, config: &model.config, kv_type });
        let capacities = Capacities::new(model, options, kv_type);
        let saved_bytes = match libllama {
            _ if model.only_embeds() => [0; 2],
            Some(libllama) => [libllama.block_bytes(), 0],
            None => SavedForm::new(&model.config, kv_type).bytes(model.config.context),
        };
        let (sizes, depth) = (Sizes::new(model, kv_type), turn::depth(model, options));
        Self { model, libllama, options, kv_type, capacities, sizes, cluster, depth, saved_bytes }
    }

    /// What rank 0 holds of a cache that is on its way to a disk or from one.
    pub fn saving_bytes(&self, capacity: Capacity) -> f64 {
        bytes_under_way(self.saved_bytes, capacity.step_tokens) as f64
    }

    pub fn split(&self, widths: &[usize]) -> Split {
        match (self.options.split, widths) {
            (Split::Auto, &[width]) if width > 1 && self.libllama.is_none() => Split::Tensor,
            (Split::Auto, _) => Split::Pipeline,
            (explicit, _) => explicit,
        }
    }

    fn split_of(&self, arrangement: &Arrangement) -> Split {
        if arrangement.by_experts { Split::Expert } else { self.split(&arrangement.widths) }
    }

    /// `None` if the layout is not one of this model on so many machines.
    pub fn place(&self, members: &[usize], layout: Layout, neighbours: Option<Vec<[usize; 2]>>) -> Option<Assignment> {
        let (runs, shards) = match &self.model.libllama {
            Some(libllama) => (libllama.runs(&layout, self.cluster.gpu(*members.first()?).is_some())?, Vec::new()),
            None => (Vec::new(), layout.shards(self.model)?),
        };
        (layout.ranks() == members.len()).then_some(())?;
        let teams = layout.teams();
        let footprint = |(rank, shard): (usize, &Shard)| {
            let threads = self.cluster.machine(members[rank]).threads;
            let (ranks, stages, by_experts) = (members.len(), layout.stages.len(), layout.expert_ranks.is_some());
            let shares_stage = teams.iter().any(|team| team.contains(&rank) && team.len() > 1);
            let place = Place { leads: rank == 0, ranks, stages, shares_stage, by_experts, threads };
            Footprint::new(&self.model.config, &self.sizes, self.kv_type, shard, place)
        };
        let footprints = shards.iter().enumerate().map(footprint).collect();
        let ram_experts = vec![RamExperts::default(); members.len()];
        Some(Assignment { members: members.to_vec(), layout, neighbours, runs, shards, footprints, ram_experts })
    }

    fn load(&self, stages: usize, capacity: Capacity) -> Load {
        if let Some(libllama) = self.libllama {
            return libllama.load(stages, capacity);
        }
        let config = &self.model.config;
        let rows = |held: bool| if held { config.vocabulary } else { 0 };
        let tables = |stage: usize| self.sizes.table_bytes(rows(stage == 0), rows(stage + 1 == stages));
        let states = capacity.states(config).map_or(0, |states| states.rows);
        let cached = CacheRow::of(config.mixers().flat_map(|mixer| mixer.cached(mixer.kv_heads())), &self.sizes);
        let state_values: usize = config.mixers().map(|mixer| mixer.heads() * mixer.state_values()).sum();
        let cache =
            (cached.bytes(config, capacity) + 4.0 * states as f64 * state_values as f64) / config.layers.len() as f64;
        Load {
            layers: config.layers.len(),
            layer_bytes: self.sizes.mean_layer_bytes + cache,
            table_bytes: (0..stages).map(tables).collect(),
        }
    }

    /// Whether these machines together have the memory for the weights and the cache, let alone the buffers.
    pub fn might_hold(&self, members: &[usize], capacity: Capacity) -> bool {
        let load = self.load(1, capacity);
        let free: f64 = self.cluster.nodes(members).into_iter().map(|node| self.cluster.all_memory(node) as f64).sum();
        load.layers as f64 * load.layer_bytes + load.table_bytes[0] <= free
    }

    /// Shares follow speed while an ample context fits. Failing that they follow memory, which leaves the most room.
    /// Experts go to RAM only if the GPUs cannot hold them beside an ample context.
    pub fn plan(&self, arrangement: &Arrangement) -> Result<Plan, Miss> {
        let members = &arrangement.members;
        let (roomy, may_spill) =
            (self.capacities.roomy(AMPLE_CONTEXT), members.iter().any(|&device| self.may_spill(device)));
        let attempts = [
            Some((roomy, true, false)),
            may_spill.then_some((roomy, true, true)),
            Some((self.capacities.frugal(USEFUL_CONTEXT), false, may_spill)),
        ];
        let least = self.capacities.frugal(GRANULE);
        let assignment = attempts
            .into_iter()
            .flatten()
            .filter(|&(capacity, ..)| capacity != least && self.might_hold(members, capacity))
            .find_map(|(capacity, by_speed, spills)| self.solve(arrangement, capacity, by_speed, spills).ok())
            .map_or_else(|| self.solve(arrangement, least, false, may_spill), Ok)?;
        let capacity = self.capacities.choose(|capacity| self.fits(&assignment, capacity));
        Ok(self.assess(assignment, self.split_of(arrangement), capacity))
    }

    fn solve(
        &self,
        arrangement: &Arrangement,
        capacity: Capacity,
        by_speed: bool,
        spills: bool,
    ) -> Result<Assignment, Miss> {
        let Arrangement { members, widths, fastest_first, by_experts, neighbours } = arrangement;
        let load = match by_experts {
            // What every rank holds besides comes off its room in the corrections.
            true => Load {
                layers: self.model.config.layers.len(),
                layer_bytes: self.sizes.mean_ffn_bytes,
                table_bytes: vec![0.0],
            },
            false => self.load(widths.len(), capacity),
        };
        let bytes = load.layers as f64 * load.layer_bytes + load.table_bytes.iter().sum::<f64>();
        let mut claims = self.claims(members, bytes, spills);
        let mut miss =
            Miss { split: self.split_of(arrangement), members: members.clone(), demands: Vec::new(), ratio: f64::MAX };
        for round in 0..CORRECTIONS {
            if !by_speed {
                claims.iter_mut().for_each(|claim| claim.weight = claim.room);
            }
            let (layout, dealt) = balance(&load, widths, &claims, by_speed && *fastest_first && !spills);
            let layout = if *by_experts {
                Layout::expert(self.model, &layout.stages[0].shares)
            } else {
                layout.on_borders(self.model)
            };
            let mut assignment =
                self.place(members, layout, neighbours.clone()).expect("balancing deals out every layer");
            if spills {
                self.spill(&mut assignment, capacity);
            }
            let demands = self.demands(&assignment, capacity);
            if demands.iter().all(|demand| demand.need <= demand.free) {
                return Ok(assignment);
            }
            let spare: Vec<f64> = members.iter().map(|&device| self.spare(members, device, &demands, spills)).collect();
            let ratio = demands.iter().map(|demand| demand.need / demand.free.max(1.0)).fold(0.0, f64::max);
            if ratio < miss.ratio {
                (miss.demands, miss.ratio) = (demands, ratio);
            }
            if members.len() == 1 || (round > 0 && spare.iter().sum::<f64>() < 0.0) {
                break;
            }
            for ((Claim { room, .. }, dealt), spare) in claims.iter_mut().zip(dealt).zip(spare) {
                // Cuts are coarse, so a rank that stays too full gives up more each round.
                let change = if spare < 0.0 { spare * 1.5f64.powi(round) } else { spare };
                *room = room.min(dealt + change).max(1.0);
            }
        }
        Err(miss)
    }

    fn planned(&self, assignment: &Assignment, rank: usize, capacity: Capacity) -> PlannedRank {
        let (device, Need { ram, gpu: on_gpu }) = (assignment.members[rank], self.need(assignment, rank, capacity));
        let (machine, gpu) = (self.cluster.machine(device), self.cluster.gpu(device));
        let of_layers = match &self.model.libllama {
            Some(libllama) => libllama.weight_bytes(assignment.runs[rank].clone(), rank == 0),
            None => assignment.footprints[rank].weights,
        };
        PlannedRank {
            id: machine.id.clone(),
            name: machine.name.clone(),
            bytes: (if gpu.is_some_and(|gpu| gpu.unified) { ram } else { ram + on_gpu }) as u64,
            weight_bytes: of_layers as u64 + if rank == 0 { self.model.encoder_bytes() } else { 0 },
            gpu: gpu.map(|gpu| GpuShare {
                name: gpu.name.clone(),
                bytes: on_gpu as u64,
                unified: gpu.unified,
                ram_expert_layers: assignment.ram_experts[rank].layers.clone(),
            }),
        }
    }

    pub fn assess(&self, assignment: Assignment, split: Split, capacity: Capacity) -> Plan {
        let sized = |capacity: Capacity| {
            let ranks = (0..assignment.members.len()).map(|rank| self.planned(&assignment, rank, capacity)).collect();
            Smaller { capacity, ranks, context_note: self.capacities.explain_context(capacity.context) }
        };
        let Smaller { ranks, context_note, .. } = sized(capacity);
        let is_smaller = |one: &Smaller| one.ranks.iter().zip(&ranks).all(|(new, old)| new.bytes <= old.bytes);
        let smaller = self.capacities.smaller(capacity).into_iter().map(sized).filter(is_smaller).collect();
        let Assignment { members, layout, neighbours, runs, shards, ram_experts, .. } = assignment;
        let (config, sizes, cluster) = (&self.model.config, &self.sizes, &self.cluster);
        let cost = Cost {
            config,
            sizes,
            cluster,
            members: &members,
            shards: &shards,
            ram_experts: &ram_experts,
            layout: &layout,
            neighbours: neighbours.as_deref(),
            attention: AttentionKernel::of(self.kv_type, true),
            depth: self.depth,
        };
        let Capacity { context, pool_tokens, step_tokens, sequences } = capacity;
        let overlaps_sums = self.libllama.is_none() && cost.gains_by_overlap(step_tokens);
        let (engine, [decode_tokens_per_s, prefill_tokens_per_s]) = match self.libllama {
            Some(libllama) => {
                (EngineKind::Libllama, libllama.speeds(cluster, &members, &runs, step_tokens, self.depth))
            }
            None if config.text_encoder().is_some() => {
                (EngineKind::Native, [encoder::tokens_per_s(self.model, cluster.speed(members[0]).flops); 2])
            }
            None => (
                EngineKind::Native,
                [cost.decode_tokens_per_s(), cost.prefill_tokens_per_s(step_tokens, overlaps_sums)],
            ),
        };
        Plan {
            engine,
            only_embeds: self.model.only_embeds(),
            sees_images: config.tower().is_some(),
            notes: self.model.notes.clone(),
            split,
            ranks,
            kv_type: self.kv_type,
            context,
            pool_tokens,
            step_tokens,
            overlaps_sums,
            sequences: self.model.libllama.as_ref().map_or(sequences, |libllama| libllama.sequences(capacity)),
            context_note,
            smaller,
            depth: self.depth,
            decode_tokens_per_s,
            prefill_tokens_per_s,
            prefill: None,
            layout,
            neighbours,
        }
    }

    pub fn explain(&self, miss: &Miss) -> Rejection {
        let mut pools = miss.demands.clone();
        let short = pools.iter().map(|pool| (pool.need - pool.free).max(0.0)).sum::<f64>() as u64;
        pools.sort_by_key(|pool| pool.need <= pool.free);
        let describe = |&Demand { pool, need, free }: &Demand| {
            format!("{} on {}, which has {} free", size(need as u64), self.cluster.device_name(pool), size(free as u64))
        };
        let mut needs: Vec<String> = pools.iter().take(NAMED_NODES).map(describe).collect();
        needs
            .extend((pools.len() > NAMED_NODES).then(|| format!("shares of {} more nodes", pools.len() - NAMED_NODES)));
        let context = self.capacities.context(GRANULE);
        let (pool, lower) = match self.options.pool {
            Some(pool) => (format!(" and a pool of {pool}"), "lower --pool, "),
            None => (String::new(), if context > GRANULE { "lower --context, " } else { "" }),
        };
        let reason = format!(
            "needs {} ({} short with a context of {context}{pool}); {lower}unload another model, add a node, or {QUANTIZE}",
            needs.join(", and "),
            size(short),
        );
        Rejection { split: miss.split, nodes: self.cluster.names(&miss.members), reason, cause: Cause::Memory }
    }
}
