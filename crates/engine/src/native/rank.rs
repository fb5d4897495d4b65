//! One rank: it loads its shard, and carries out orders on it.

use super::batch::Batch;
use super::cache::Cache;
use super::layers::{ExpertExchange, ExpertPorts, Routed};
use super::loader::{Loader, Weights};
use super::order::{
    self, ACTIVATIONS, COMMANDS, Command, LOGITS, OUTPUTS, Order, Placed, ROWS, Seat, StateRun, Transfer,
};
use super::pass::Role;
use super::program::{Buffers, Program};
use super::progress::{self, Team};
use super::shape::Shape;
use super::shard_model::{Ends, ShardModel};
use super::stage::{Peer, Stage};
use super::tables::Tables;
use super::workspace::{StageFields, Workspace};
use super::{RankConfig, halves};
use crate::device::RankDevice;
use crate::figures::{Meter, timed};
use crate::step::{Feed, Output, Want};
use crate::watchdog::Activity;
use crate::{Error, Work};
use pyrosome_checkpoint::Checkpoint;
use pyrosome_checkpoint::capacity::{CACHED_GRAPHS, GRANULE};
use pyrosome_comm::Group;
use pyrosome_comm::ep::Placement;
use pyrosome_ggml::{Device, Field};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// An idle follower just waits again. The links' heartbeats tell it when the leader is gone.
const IDLE_WAIT: Duration = Duration::from_secs(60);

pub(crate) struct Rank {
    pub(super) group: Group,
    pub(super) config: RankConfig,
    pub(super) stage: Stage,
    pub(super) device: Rc<Device>,
    model: ShardModel,
    weights: Weights,
    tables: Tables,
    cache: Cache,
    /// A second one serves the second half of a step.
    workspaces: Vec<Workspace>,
    /// Each with its workspace, and the most recently used last.
    programs: Vec<(usize, Rc<Program>)>,
    exchanges: Vec<Rc<ExpertExchange>>,
    pub(super) buffers: Buffers,
    pub weight_bytes: u64,
    pub meter: Meter,
    /// That of the group whose leader has the account of what is in its cache.
    pub cache_epoch: Option<u64>,
    /// Its first order in a group is the warm-up, which is no request's work.
    is_warm: bool,
}

impl Rank {
    /// Loads this rank's shard with all the memory that its steps will need, and returns once every rank has.
    pub fn load(checkpoint: &Checkpoint, config: RankConfig, group: Group, device: RankDevice) -> Result<Self, Error> {
        Self::load_beside(Weights::default(), checkpoint, config, group, device)
    }

    /// The same around the weights that this shard has on this device already.
    pub fn load_beside(
        weights: Weights,
        checkpoint: &Checkpoint,
        config: RankConfig,
        mut group: Group,
        device: RankDevice,
    ) -> Result<Self, Error> {
        let (model, rank) = (checkpoint.model(), group.rank());
        if *model != config.model {
            return Err(Error::DifferentModel);
        }
        let shards =
            config.layout.shards(model).filter(|shards| shards.len() == group.size() && config.capacity.is_valid());
        let shards = shards.ok_or(Error::Plan)?;
        let block = config.kv_type.data_type().block_values();
        if let Some(head_size) = model.config.cached_sizes().find(|size| !size.is_multiple_of(block)) {
            return Err(Error::KvType { kv_type: config.kv_type, block, head_size });
        }

        let placement = |(layer, ranks): (usize, &Vec<u8>)| {
            let owners: Vec<usize> = ranks.iter().map(|&rank| rank.into()).collect();
            (!owners.is_empty()).then(|| Placement::new(&owners, group.size()).map(|placement| (layer, placement)))
        };
        let layers = config.layout.expert_ranks.as_ref();
        let placements = layers.map(|layers| layers.iter().enumerate().filter_map(placement).collect()).transpose()?;
        let stage = Stage::meet(&mut group, &config, &Peer::new(&device))?;
        let RankDevice { handle: device, ram_expert_layers, meter, .. } = device;

        let mut loader = Loader {
            device: &device,
            ram_expert_layers,
            checkpoint,
            config: &model.config,
            capacity: config.capacity,
            slices: shards[rank].slices(model),
            cache: Cache::new(&device, &config),
            caches: BTreeMap::new(),
            weights,
            layers_with_shared_routing: stage.layers_with_shared_routing(&config, &shards),
            placements: placements.map(|placements| (rank, placements)),
            expert_ports: ExpertPorts::default(),
            exchanges: Vec::new(),
            loaded_bytes: 0,
            meter: &meter,
        };
        let ends = Ends { is_first_stage: stage.upstream.is_none(), is_first_of_stage: stage.team[0] == rank };
        let tables = Tables::load(&mut loader, &mut group)?;
        let shard_model = ShardModel::load(&mut loader, &shards[rank], ends)?;
        let Loader { cache, exchanges, loaded_bytes, weights, .. } = loader;
        let halves = if config.overlaps_sums { 2 } else { 1 };
        let workspace =
            |_| Workspace::new(&device, &model.config, &config.capacity, &shards[rank], stage.upstream.is_none());
        let mut loaded = Self {
            workspaces: (0..halves).map(workspace).collect::<Result<_, _>>()?,
            group,
            config,
            stage,
            device,
            model: shard_model,
            weights,
            tables,
            cache,
            programs: Vec::new(),
            exchanges,
            buffers: Buffers::new(model),
            weight_bytes: loaded_bytes,
            meter,
            cache_epoch: None,
            is_warm: false,
        };
        loaded.reserve_scratch()?;
        loaded.group.all().barrier()?;
        Ok(loaded)
    }

    /// Leaves the group, on a thread of its own: a goodbye waits for ranks that may be frozen.
    pub fn unlink(&mut self) {
        let group = std::mem::replace(&mut self.group, Group::solo());
        std::thread::spawn(move || drop(group));
        self.device.wait();
        self.is_warm = false;
        self.meter.update(|figures| figures.work = Work::default());
    }

    /// Takes the same place in another group, whose other ranks call this or `load`. Returns once they have loaded.
    pub fn relink(&mut self, mut group: Group, epoch: u64) -> Result<(), Error> {
        let shards = self.config.layout.shards(&self.config.model).filter(|shards| shards.len() == group.size());
        let shards = shards.ok_or(Error::Plan)?;
        let own = Peer { cache_epoch: self.cache_epoch, ..self.stage.peers[group.rank()].clone() };
        let stage = Stage::meet(&mut group, &self.config, &own)?;
        let shared_routing = |stage: &Stage| stage.layers_with_shared_routing(&self.config, &shards);
        if self.config.model.config.experts().is_some() && shared_routing(&stage) != shared_routing(&self.stage) {
            return Err(Error::OtherKernels);
        }
        self.tables.rejoin(&mut group)?;
        group.all().barrier()?;
        (self.group, self.stage, self.cache_epoch) = (group, stage, Some(epoch));
        Ok(())
    }

    /// Places the graphs of the largest steps, which also shows whether the device can compute them.
    fn reserve_scratch(&self) -> Result<(), Error> {
        let capacity = &self.config.capacity;
        let tokens = capacity.step_tokens.min(capacity.slots());
        let states = capacity.states(&self.config.model.config);
        let runs = |tokens: usize, kept: usize| {
            Vec::from_iter(states.map(|states| StateRun { tokens, from: 0, to: vec![0; kept.min(1 + states.drafts)] }))
        };
        // The most tokens at the end of the context, alone and beside the largest group of sequences that decode.
        for decoding in [0, capacity.running().min(capacity.outputs()) - 1] {
            let length = (capacity.attended_slots() / decoding.max(1) / GRANULE * GRANULE).min(capacity.context);
            let decoder = |at: usize| Placed {
                offset: at * length.next_multiple_of(GRANULE),
                ring: at,
                earlier: Vec::new(),
                seat: Seat::default(),
                runs: runs(1, 1),
                feed: Feed::new(0, length - 1, vec![0], Want::Logits),
            };
            let count = (tokens - decoding).min(capacity.context);
            let draft_tokens = (capacity.outputs() - decoding).min(count) - 1;
            let feed = Feed { draft_tokens, ..Feed::new(0, capacity.context - count, vec![0; count], Want::Logits) };
            // A prompt that comes first has the queries gathered.
            let prompt = Placed { runs: runs(count, feed.outputs()), feed, ..decoder(0) };
            let feeds = std::iter::once(prompt).chain((0..decoding).map(decoder)).collect();
            let mut orders = vec![Order { moves: Vec::new(), feeds, predicts: false }];
            let predicts = decoding == 0 && self.config.model.config.predictor().is_some();
            orders.extend(predicts.then(|| Order { moves: Vec::new(), feeds: vec![decoder(0)], predicts }));
            for order in orders {
                let has_images = self.config.model.config.tower().is_some() && !order.predicts;
                let shape = Shape { has_images, ..Shape::of(&order, &self.device, &self.cache, capacity).0 };
                self.record(shape, &self.workspaces[0]).graph.place(&self.device)?;
            }
        }
        self.cache.prepare_moves(&self.device)?;
        self.device.settle_scratch()?;
        if self.device.is_gpu() { Ok(self.device.host().settle_scratch()?) } else { Ok(()) }
    }

    /// The size of the weights that lie on its GPU.
    pub fn gpu_bytes(&self) -> u64 {
        if self.device.is_gpu() { self.device.weight_bytes() } else { 0 }
    }

    /// Carries out the leader's commands until it ends the instance.
    pub fn follow(&mut self) -> Result<(), Error> {
        loop {
            let Some(bytes) = self.group.receive_within(0, COMMANDS, IDLE_WAIT)? else { continue };
            match order::decode(0, &bytes)? {
                Command::Step(order, patience) if self.accepts(&order) => {
                    self.meter.watchdog.begin(Activity::Step(patience));
                    if let Some(outputs) = self.execute(&order)? {
                        order::send(&mut self.group, [0], OUTPUTS, &outputs)?;
                    }
                    self.meter.watchdog.begin(Activity::Idle);
                }
                Command::Step(..) => return Err(Error::Malformed(0)),
                Command::Logits(state) => {
                    let logits = self.logits(&state)?;
                    order::send(&mut self.group, [0], LOGITS, &logits)?;
                }
                Command::Transfer(transfer) => {
                    self.meter.watchdog.begin(Activity::Loading);
                    let read = self.transfer(&transfer)?;
                    self.group.send(0, ROWS, &read)?;
                    self.meter.watchdog.begin(Activity::Idle);
                }
                Command::Clear => self.clear_cache(),
                Command::End => return Ok(()),
            }
        }
    }

    pub(super) fn clear_cache(&mut self) {
        self.cache.clear(&self.device);
    }

    /// Gives the rows that it has read.
    pub(super) fn transfer(&mut self, transfer: &Transfer) -> Result<Vec<u8>, Error> {
        transfer.moves.iter().all(|step| step.is_valid(&self.config)).then_some(()).ok_or(Error::Malformed(0))?;
        self.cache.apply(&self.device, &transfer.moves)?;
        self.device.wait();
        self.cache.transfer(transfer).ok_or(Error::Malformed(0))
    }

    /// For loading it again with another capacity, once it has been dropped.
    pub fn take_weights(&mut self) -> Weights {
        std::mem::take(&mut self.weights)
    }

    pub(super) fn accepts(&self, order: &Order) -> bool {
        order.is_valid(&self.config)
    }

    /// In the last stage: this rank's part of the logits of a hidden state.
    pub(super) fn logits(&mut self, state: &[f32]) -> Result<Vec<f32>, Error> {
        let head = self.model.head.as_mut().filter(|_| state.len() == self.config.model.config.hidden);
        head.ok_or(Error::Malformed(0))?.logits(&self.device, state)
    }

    /// Runs this rank's stage. In the last stage, gives this rank's part of each wanted output.
    pub(super) fn execute(&mut self, order: &Order) -> Result<Option<Vec<Output>>, Error> {
        let start = Instant::now();
        self.buffers.work.tokens = if order.predicts { 0 } else { order.tokens().count() as u64 };
        let outputs =
            if order.feeds.is_empty() { self.serve_experts(order).map(|()| None) } else { self.run_stage(order) };
        let work = std::mem::take(&mut self.buffers.work);
        if std::mem::replace(&mut self.is_warm, true) {
            self.meter.add_step(start, work);
        }
        outputs
    }

    /// A step of the expert split in which this rank has no tokens of its own.
    fn serve_experts(&mut self, order: &Order) -> Result<(), Error> {
        self.cache.apply(&self.device, &order.moves)?;
        let Buffers { transit, work, .. } = &mut self.buffers;
        for exchange in self.exchanges.iter().filter(|exchange| exchange.predicts == order.predicts) {
            exchange.add_routed(
                &self.device,
                &mut self.group,
                (&[], &Routed::default()),
                &mut [],
                transit,
                &mut work.collectives,
            )?;
        }
        Ok(())
    }

    fn run_stage(&mut self, order: &Order) -> Result<Option<Vec<Output>>, Error> {
        self.cache.apply(&self.device, &order.moves)?;
        if let Some(halves) = self.stage.overlaps().then(|| halves::of(order, &self.config.model.config)).flatten() {
            return self.run_halves(&halves).map(Some);
        }
        let program = self.prepare(order, 0)?;
        let Self { device, group, stage, model, buffers, .. } = self;
        let StageFields { entry, exit, .. } = &program.fields;
        let bytes = |field: &Field| 0..order.tokens().count() * field.row_bytes();
        if let Some(upstream) = stage.upstream {
            let mut states = entry.host(device);
            timed(&mut buffers.work.waiting, || group.receive_into(upstream, ACTIVATIONS, &mut states[bytes(entry)]))?;
        }
        progress::run(device, (&program, order), Team { group, ranks: &stage.team }, buffers)?;
        let exit = exit.as_ref().filter(|_| !stage.downstream.is_empty());
        exit.iter().for_each(|exit| exit.download(device, bytes(exit)));
        let outputs = model.outputs(device, order)?;
        device.wait();
        for (&rank, exit) in stage.downstream.iter().zip(exit.iter().cycle()) {
            timed(&mut buffers.work.sending, || group.send(rank, ACTIVATIONS, &exit.host(device)[bytes(exit)]))?;
        }
        program.count_choices(device, order, &mut buffers.expert_load);
        Ok(outputs)
    }

    /// On a CPU, in the only stage.
    fn run_halves(&mut self, halves: &[Order; 2]) -> Result<Vec<Output>, Error> {
        let programs = [self.prepare(&halves[0], 0)?, self.prepare(&halves[1], 1)?];
        let Self { device, group, stage, model, buffers, .. } = self;
        let (steps, mut outputs) = ([0, 1].map(|half| (&*programs[half], &halves[half])), Vec::new());
        progress::run_halves(device, steps, Team { group, ranks: &stage.team }, buffers, |half| {
            model.outputs(device, &halves[half]).map(|own| outputs.extend(own.into_iter().flatten()))
        })?;
        Ok(outputs)
    }

    /// The program of an order in one of the workspaces, with its inputs written.
    fn prepare(&mut self, order: &Order, workspace: usize) -> Result<Rc<Program>, Error> {
        let (shape, places) = Shape::of(order, &self.device, &self.cache, &self.config.capacity);
        let program = self.choose_program(shape, workspace)?;
        let Self { device, group, config, model, tables, cache, buffers, .. } = self;
        let (StageFields { entry, table_rows, .. }, config) = (&program.fields, &config.model.config);
        model.embedding.iter().for_each(|embedding| embedding.supply(device, order, &program.batch, entry));
        program.batch.fill(device, config, order, &places, cache);
        if !order.predicts {
            timed(&mut buffers.work.collectives, || tables.supply(device, group, &config.tables, order, table_rows))?;
        }
        Ok(program)
    }

    /// Makes the program for this shape the last of `programs`, and records it if it is new.
    fn choose_program(&mut self, shape: Shape, workspace: usize) -> Result<Rc<Program>, Error> {
        let is_it = |(own, program): &(usize, Rc<Program>)| *own == workspace && program.batch.shape == shape;
        if let Some(index) = self.programs.iter().position(is_it) {
            let program = self.programs[index].1.clone();
            self.programs[index..].rotate_left(1);
            return Ok(program);
        }
        // Each batch adds a graph's worth of nodes to every recurrent layer, so only one such program is kept.
        if shape.state_batches.len() > 1 {
            self.programs.retain(|(_, program)| program.batch.shape.state_batches.len() <= 1);
        }
        if self.programs.len() >= CACHED_GRAPHS {
            // The shape of a step with a prompt seldom comes again.
            let with_prompt = self.programs.iter().position(|(_, program)| program.batch.shape.kept_rows.is_some());
            self.programs.remove(with_prompt.unwrap_or(0));
        }
        let program = Rc::new(self.record(shape, &self.workspaces[workspace]));
        program.graph.place(&self.device)?;
        self.programs.push((workspace, program.clone()));
        Ok(program)
    }

    fn record(&self, shape: Shape, workspace: &Workspace) -> Program {
        let RankConfig { model, capacity, .. } = &self.config;
        let batch = Batch::new(workspace.inputs.anew(), shape, &self.cache, &model.config, capacity);
        let kept_embedding = model.config.keeps_embedding().then_some(model.config.hidden);
        let role = Role { shares_stage: self.stage.team.len() > 1, leads: self.group.rank() == 0, kept_embedding };
        self.model.record(&self.device, workspace, batch, role)
    }
}
