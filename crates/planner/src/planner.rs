//! Turns one arrangement of machines into a plan that fits their memory, or into how far it misses.

use crate::balance::{Claim, Load, balance};
use crate::cluster::Cluster;
use crate::cost::Cost;
use crate::memory::{self, AMPLE_CONTEXT, Capacity, Footprint, GRANULE, Place, USEFUL_CONTEXT};
use crate::search::Arrangement;
use crate::sizes::Sizes;
use crate::{Cause, Options, Plan, PlannedRank, Rejection, Split, Topology, size};
use pyrosome_checkpoint::{KvType, Layout, Model, Shard};

/// How often shares are corrected for what rounding and buffers add.
const CORRECTIONS: i32 = 8;
const NAMED_NODES: usize = 8;

pub(crate) struct Planner<'a> {
    model: &'a Model,
    options: &'a Options,
    kv_type: KvType,
    sizes: Sizes,
    pub cluster: Cluster,
}

/// A layout on machines.
pub(crate) struct Placement {
    members: Vec<usize>,
    layout: Layout,
    neighbours: Option<Vec<[usize; 2]>>,
    shards: Vec<Shard>,
    footprints: Vec<Footprint>,
}

/// An arrangement that does not fit even the least capacity.
pub(crate) struct Miss {
    pub split: Split,
    pub members: Vec<usize>,
    needs: Vec<f64>,
    /// The largest ratio of a rank's need to its free memory.
    pub ratio: f64,
}

impl<'a> Planner<'a> {
    /// The model must be valid.
    pub fn new(model: &'a Model, topology: &Topology, options: &'a Options, kv_type: KvType) -> Self {
        let cluster = Cluster::new(topology, options.transport, 4.0 * model.config.hidden as f64);
        Self { model, options, kv_type, sizes: Sizes::new(model, kv_type), cluster }
    }

    /// The user's context, or `default` within the model's limit.
    pub fn context(&self, default: usize) -> usize {
        self.options.context.unwrap_or(self.model.config.context.min(default))
    }

    pub fn split(&self, widths: &[usize]) -> Split {
        match (self.options.split, widths) {
            (Split::Auto, &[width]) if width > 1 => Split::Tensor,
            (Split::Auto, _) => Split::Pipeline,
            (explicit, _) => explicit,
        }
    }

    fn split_of(&self, arrangement: &Arrangement) -> Split {
        if arrangement.by_experts { Split::Expert } else { self.split(&arrangement.widths) }
    }

    /// `None` if the layout is not one of this model on so many machines.
    pub fn place(&self, members: &[usize], layout: Layout, neighbours: Option<Vec<[usize; 2]>>) -> Option<Placement> {
        let shards = layout.shards(self.model).filter(|shards| shards.len() == members.len())?;
        let footprint = |(rank, shard): (usize, &Shard)| {
            let threads = self.cluster.machines[members[rank]].threads;
            let (ranks, stages, by_experts) = (members.len(), layout.stages.len(), layout.expert_ranks.is_some());
            let place = Place { leads: rank == 0, ranks, stages, by_experts, threads };
            Footprint::new(&self.model.config, &self.sizes, shard, place)
        };
        let footprints = shards.iter().enumerate().map(footprint).collect();
        Some(Placement { members: members.to_vec(), layout, neighbours, shards, footprints })
    }

    fn free(&self, member: usize) -> f64 {
        self.cluster.machines[member].free_bytes as f64
    }

    pub fn fits(&self, placement: &Placement, capacity: Capacity) -> bool {
        let mut ranks = placement.members.iter().zip(&placement.footprints);
        ranks.all(|(&member, footprint)| footprint.bytes(capacity) <= self.free(member))
    }

    fn load(&self, stages: usize, capacity: Capacity) -> Load {
        let config = &self.model.config;
        let rows = |held: bool| if held { config.vocabulary } else { 0 };
        let tables = |stage: usize| self.sizes.table_bytes(rows(stage == 0), rows(stage + 1 == stages));
        let cache = config.kv_heads as f64 * self.sizes.kv_head_bytes * capacity.slots();
        Load {
            layers: config.layers,
            layer_bytes: self.sizes.mean_layer_bytes + cache,
            table_bytes: (0..stages).map(tables).collect(),
        }
    }

    /// Whether these machines together have the memory for the weights and the cache, let alone the buffers.
    pub fn might_hold(&self, members: &[usize], context: usize) -> bool {
        let load = self.load(1, Capacity::frugal(context));
        let free: f64 = members.iter().map(|&member| self.free(member)).sum();
        load.layers as f64 * load.layer_bytes + load.table_bytes[0] <= free
    }

    /// Shares follow speed while an ample context fits. Failing that they follow memory, which leaves the most room.
    pub fn plan(&self, arrangement: &Arrangement) -> Result<Plan, Miss> {
        let members = &arrangement.members;
        let attempts = [
            (Capacity::roomy(self.context(AMPLE_CONTEXT)), true),
            (Capacity::frugal(self.context(USEFUL_CONTEXT)), false),
        ];
        let least = Capacity::frugal(self.context(GRANULE));
        let placement = attempts
            .into_iter()
            .filter(|&(capacity, _)| capacity != least && self.might_hold(members, capacity.context))
            .find_map(|(capacity, by_speed)| self.solve(arrangement, capacity, by_speed).ok())
            .map_or_else(|| self.solve(arrangement, least, false), Ok)?;
        let limit = self.model.config.context;
        let capacity = memory::choose(limit, self.options.context, |capacity| self.fits(&placement, capacity));
        Ok(self.assess(placement, self.split_of(arrangement), capacity))
    }

    fn solve(&self, arrangement: &Arrangement, capacity: Capacity, by_speed: bool) -> Result<Placement, Miss> {
        let Arrangement { members, widths, fastest_first, by_experts, neighbours } = arrangement;
        let load = match by_experts {
            // What every rank holds besides comes off its room in the corrections.
            true => Load {
                layers: self.model.config.layers,
                layer_bytes: self.sizes.mean_ffn_bytes,
                table_bytes: vec![0.0],
            },
            false => self.load(widths.len(), capacity),
        };
        let speed = |member: usize| self.cluster.machines[member].speed.bytes_per_s;
        let mut rooms: Vec<f64> = members.iter().map(|&member| self.free(member).max(1.0)).collect();
        let mut miss =
            Miss { split: self.split_of(arrangement), members: members.clone(), needs: Vec::new(), ratio: f64::MAX };
        for round in 0..CORRECTIONS {
            let claim = |(&member, &room)| Claim { weight: if by_speed { speed(member) } else { room }, room };
            let claims: Vec<Claim> = members.iter().zip(&rooms).map(claim).collect();
            let (layout, dealt) = balance(&load, widths, &claims, by_speed && *fastest_first);
            let layout = if *by_experts { Layout::expert(self.model, &layout.stages[0].shares) } else { layout };
            let placement = self.place(members, layout, neighbours.clone()).expect("balancing deals out every layer");
            if self.fits(&placement, capacity) {
                return Ok(placement);
            }
            let needs: Vec<f64> = placement.footprints.iter().map(|footprint| footprint.bytes(capacity)).collect();
            let spare: Vec<f64> = members.iter().zip(&needs).map(|(&member, need)| self.free(member) - need).collect();
            let ratio =
                members.iter().zip(&needs).map(|(&member, need)| need / self.free(member).max(1.0)).fold(0.0, f64::max);
            if ratio < miss.ratio {
                (miss.needs, miss.ratio) = (needs, ratio);
            }
            if members.len() == 1 || (round > 0 && spare.iter().sum::<f64>() < 0.0) {
                break;
            }
            for ((room, dealt), spare) in rooms.iter_mut().zip(dealt).zip(spare) {
                // Cuts are coarse, so a rank that stays too full gives up more each round.
                let change = if spare < 0.0 { spare * 1.5f64.powi(round) } else { spare };
                *room = room.min(dealt + change).max(1.0);
            }
        }
        Err(miss)
    }

    pub fn assess(&self, placement: Placement, split: Split, capacity: Capacity) -> Plan {
        let Placement { members, layout, neighbours, shards, footprints } = placement;
        let (config, sizes, cluster) = (&self.model.config, &self.sizes, &self.cluster);
        let cost = Cost {
            config,
            sizes,
            cluster,
            members: &members,
            shards: &shards,
            layout: &layout,
            neighbours: neighbours.as_deref(),
        };
        let rank = |(&member, footprint): (&usize, &Footprint)| PlannedRank {
            id: cluster.machines[member].id.clone(),
            name: cluster.machines[member].name.clone(),
            bytes: footprint.bytes(capacity) as u64,
            weight_bytes: footprint.weights as u64,
        };
        let Capacity { context, pool_tokens, step_tokens } = capacity;
        Plan {
            split,
            ranks: members.iter().zip(&footprints).map(rank).collect(),
            kv_type: self.kv_type,
            context,
            pool_tokens,
            step_tokens,
            decode_tokens_per_s: cost.decode_tokens_per_s(),
            prefill_tokens_per_s: cost.prefill_tokens_per_s(step_tokens),
            layout,
            neighbours,
        }
    }

    pub fn explain(&self, miss: &Miss) -> Rejection {
        let machines = miss.members.iter().map(|&member| &self.cluster.machines[member]);
        let mut ranks: Vec<_> = machines.zip(miss.needs.iter().map(|&need| need as u64)).collect();
        let short =
            ranks.iter().fold(0u64, |sum, (machine, need)| sum.saturating_add(need.saturating_sub(machine.free_bytes)));
        ranks.sort_by_key(|(machine, need)| *need <= machine.free_bytes);
        let named = ranks.iter().take(NAMED_NODES);
        let mut needs: Vec<String> = named
            .map(|(machine, need)| {
                format!("{} on {}, which has {} free", size(*need), machine.name, size(machine.free_bytes))
            })
            .collect();
        needs
            .extend((ranks.len() > NAMED_NODES).then(|| format!("shares of {} more nodes", ranks.len() - NAMED_NODES)));
        let context = self.context(GRANULE);
        let lower = if context > GRANULE { "lower --context, " } else { "" };
        let reason = format!(
            "needs {} ({} short with a context of {context}); {lower}unload another model, add a node, or choose a \
             smaller quantization",
            needs.join(", and "),
            size(short),
        );
        Rejection { split: miss.split, nodes: self.cluster.names(&miss.members), reason, cause: Cause::Memory }
    }
}
