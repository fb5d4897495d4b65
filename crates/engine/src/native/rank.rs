//! One rank: it loads its shard, and carries out orders on it.

use super::batch::{Batch, Span};
use super::cache::Cache;
use super::layers::{ExpertExchange, Routed};
use super::loader::{Loader, kind};
use super::order::{self, ACTIVATIONS, ORDERS, OUTPUTS, Order};
use super::pass::Role;
use super::program::{Buffers, Program};
use super::shard_model::ShardModel;
use super::{GRANULE, RankConfig};
use crate::device::Seat;
use crate::figures::{Meter, timed};
use crate::step::{Output, Want};
use crate::{Error, sampling};
use pyrosome_checkpoint::Checkpoint;
use pyrosome_comm::Group;
use pyrosome_comm::ep::Placement;
use pyrosome_ggml::Device;
use std::iter::repeat_n;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

const CACHED_PROGRAMS: usize = 8;
/// Masks and graphs grow with a program's tokens. Besides the newest, the cache holds enough for every sequence to
/// decode one, and the planner counts on that.
pub(super) const CACHED_TOKENS: usize = 32;
/// An idle follower just waits again. The links' heartbeats tell it when the leader is gone.
const IDLE_WAIT: Duration = Duration::from_secs(60);

pub(crate) struct Rank {
    pub(super) group: Group,
    pub(super) config: RankConfig,
    device: Rc<Device>,
    model: ShardModel,
    cache: Cache,
    /// The ranks of this stage, and who feeds it or is fed by it in the neighbouring ones.
    team: Vec<usize>,
    upstream: Option<usize>,
    downstream: Vec<usize>,
    /// The tokens whose logits this rank computes, if it is in the last stage.
    head: Option<Range<usize>>,
    /// The most recently used last.
    pub(super) programs: Vec<Program>,
    exchanges: Vec<Rc<ExpertExchange>>,
    pub(super) buffers: Buffers,
    pub weight_bytes: u64,
    pub meter: Meter,
    /// Its first order is the warm-up, which is no request's work.
    is_warm: bool,
}

impl Rank {
    /// Loads this rank's shard, and returns once every rank has.
    pub fn load(
        checkpoint: &Checkpoint,
        config: RankConfig,
        mut group: Group,
        Seat { device, ram_expert_layers, kernels, meter }: Seat,
    ) -> Result<Self, Error> {
        let (model, rank) = (checkpoint.model(), group.rank());
        if *model != config.model {
            return Err(Error::DifferentModel);
        }
        let shard =
            config.layout.shard(model, rank).filter(|_| config.layout.ranks() == group.size()).ok_or(Error::Plan)?;
        if config.capacity.pool_tokens.max(config.capacity.context) > i32::MAX as usize / 2
            || config.capacity.step_tokens == 0
        {
            return Err(Error::Plan);
        }
        let block = config.kv_type.data_type().block_values();
        if let Some(head_size) = model.config.attended_sizes().into_iter().find(|size| !size.is_multiple_of(block)) {
            return Err(Error::KvType { kv_type: config.kv_type, block, head_size });
        }

        let placement = |(layer, ranks): (usize, &Vec<u8>)| {
            let owners: Vec<usize> = ranks.iter().map(|&rank| rank.into()).collect();
            (!owners.is_empty()).then(|| Placement::new(&owners, group.size()).map(|placement| (layer, placement)))
        };
        let layers = config.layout.expert_ranks.as_ref();
        let placements = layers.map(|layers| layers.iter().enumerate().filter_map(placement).collect()).transpose()?;
        // Under the expert split a rank shares no layer but the experts.
        let teams =
            if placements.is_some() { Vec::from_iter(std::iter::once(rank..rank + 1)) } else { config.layout.teams() };
        let stage = teams.iter().position(|team| team.contains(&rank)).ok_or(Error::Plan)?;
        let team: Vec<usize> = teams[stage].clone().collect();
        let feeder =
            |stage: usize, rank: usize| teams[stage - 1].start + (rank - teams[stage].start) % teams[stage - 1].len();
        let next = teams.get(stage + 1).cloned().unwrap_or_default();
        let all_kernels = group.among(&team)?.all_gather(kernels.as_bytes())?;

        let mut loader = Loader {
            device: &device,
            ram_expert_layers,
            checkpoint,
            config: &model.config,
            slices: shard.slices(model),
            cache: Cache::new(kind(config.kv_type.data_type()), config.capacity.slots()),
            mixed_kernels: all_kernels.iter().any(|other| other != kernels.as_bytes()),
            placements: placements.map(|placements| (rank, placements)),
            exchanges: Vec::new(),
            loaded_bytes: 0,
            meter: &meter,
        };
        let shard_model = ShardModel::load(&mut loader, &shard)?;
        let Loader { cache, exchanges, loaded_bytes, .. } = loader;
        group.all().barrier()?;
        Ok(Self {
            group,
            config,
            device,
            model: shard_model,
            cache,
            team,
            upstream: (stage > 0).then(|| feeder(stage, rank)),
            downstream: next.filter(|&other| feeder(stage + 1, other) == rank).collect(),
            head: shard.last.then_some(shard.head),
            programs: Vec::new(),
            exchanges,
            buffers: Buffers::new(&model.config),
            weight_bytes: loaded_bytes,
            meter,
            is_warm: false,
        })
    }

    /// The size of the weights that lie on its GPU.
    pub fn gpu_bytes(&self) -> u64 {
        if self.device.is_gpu() { self.device.weight_bytes() } else { 0 }
    }

    /// Carries out the leader's orders until it ends the instance.
    pub fn follow(&mut self) -> Result<(), Error> {
        loop {
            let Some(bytes) = self.group.receive_within(0, ORDERS, IDLE_WAIT)? else { continue };
            let Some(order) = order::decode::<Option<Order>>(0, &bytes)? else { return Ok(()) };
            if !self.accepts(&order) {
                return Err(Error::Malformed(0));
            }
            if let Some(outputs) = self.execute(&order)? {
                order::send(&mut self.group, [0], OUTPUTS, &outputs)?;
            }
        }
    }

    pub(super) fn accepts(&self, order: &Order) -> bool {
        order.is_valid(&self.config)
    }

    /// Runs this rank's stage. In the last stage, gives this rank's part of each feed's output.
    pub(super) fn execute(&mut self, order: &Order) -> Result<Option<Vec<Output>>, Error> {
        let start = Instant::now();
        self.buffers.work.tokens = order.tokens().count() as u64;
        let outputs = self.run_stage(order);
        let work = std::mem::take(&mut self.buffers.work);
        if std::mem::replace(&mut self.is_warm, true) {
            self.meter.add_step(start, work);
        }
        outputs
    }

    fn run_stage(&mut self, order: &Order) -> Result<Option<Vec<Output>>, Error> {
        order.moves.iter().for_each(|&step| self.cache.apply(step));
        if order.feeds.is_empty() {
            let Self { device, group, buffers, .. } = self;
            for exchange in &self.exchanges {
                let Buffers { transit, work, .. } = buffers;
                exchange.add_routed(
                    device,
                    group,
                    &Routed::default(),
                    &mut Vec::new(),
                    transit,
                    &mut work.collectives,
                )?;
            }
            return Ok(None);
        }
        let program = self.program(order)?;
        self.cache.expose(program.batch.spans.iter().map(|span| span.offset + span.window).max().unwrap_or(0));
        program.batch.fill(order);

        let Buffers { hidden, work, .. } = &mut self.buffers;
        if let Some(upstream) = self.upstream {
            hidden.resize(program.batch.tokens() * self.config.model.config.hidden, 0.0);
            timed(&mut work.waiting, || {
                self.group.receive_into(upstream, ACTIVATIONS, bytemuck::cast_slice_mut(hidden))
            })?;
        } else {
            self.model.embedding.look_up(order.tokens(), hidden);
            if self.team.len() > 1 {
                timed(&mut work.collectives, || self.group.among(&self.team)?.all_reduce(hidden))?;
            }
        }
        program.run(&self.device, &mut self.group, &self.team, &mut self.buffers)?;
        self.programs.push(program);
        for &rank in &self.downstream {
            let Buffers { hidden, work, .. } = &mut self.buffers;
            timed(&mut work.sending, || self.group.send(rank, ACTIVATIONS, bytemuck::cast_slice(hidden)))?;
        }
        Ok(self.head.as_ref().map(|tokens| self.outputs(order, tokens)))
    }

    /// Takes the program for this order's shape out of the cache, or records it.
    fn program(&mut self, order: &Order) -> Result<Program, Error> {
        let config = &self.config.model.config;
        let spans = || order.feeds.iter().map(|placed| Span::of(placed, config));
        if let Some(index) = self.programs.iter().position(|program| spans().eq(program.batch.spans.iter().copied())) {
            return Ok(self.programs.remove(index));
        }
        let most_tokens = CACHED_TOKENS.min(self.config.capacity.slots() / GRANULE);
        let tokens = |programs: &[Program]| programs.iter().map(|program| program.batch.tokens()).sum::<usize>();
        self.programs.retain(|program| program.batch.tokens() <= most_tokens);
        while self.programs.len() >= CACHED_PROGRAMS || tokens(&self.programs) > most_tokens {
            self.programs.remove(0);
        }
        let role = match self.team[..] {
            [_] => Role::Alone,
            [first, ..] if first == self.group.rank() => Role::First,
            _ => Role::Other,
        };
        Ok(self.model.record(Batch::new(&self.device, spans().collect(), config)?, role))
    }

    fn outputs(&self, order: &Order, tokens: &Range<usize>) -> Vec<Output> {
        let (hidden, mut row) = (self.config.model.config.hidden, 0);
        let output = |want: Want| {
            let logits = || &self.buffers.logits[row * tokens.len()..][..tokens.len()];
            let output = match want {
                Want::Nothing => return Output::Nothing,
                Want::Top(count) => Output::Top(sampling::top(logits(), tokens.start as u32, count)),
                Want::Logits => Output::Logits(logits().to_vec()),
                Want::Hidden => Output::Hidden(self.buffers.hidden[row * hidden..][..hidden].to_vec()),
            };
            row += 1;
            output
        };
        order.feeds.iter().flat_map(|placed| repeat_n(placed.feed.want, placed.feed.outputs())).map(output).collect()
    }
}
