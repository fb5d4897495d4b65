//! Who a rank works with: the ranks of its stage, and its neighbours in the pipeline.

use super::RankConfig;
use super::order;
use crate::Error;
use crate::device::RankDevice;
use pyrosome_checkpoint::Shard;
use pyrosome_comm::Group;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ops::Range;

/// What ranks tell each other of themselves.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Peer {
    pub kernels: String,
    pub is_gpu: bool,
    /// As its plan says. A rank that has outlasted a failure may have an earlier plan than the others.
    pub overlaps_sums: bool,
    pub ram_expert_layers: Range<usize>,
    pub cache_epoch: Option<u64>,
}

impl Peer {
    pub fn new(device: &RankDevice) -> Self {
        let (kernels, ram_expert_layers) = (device.kernels.clone(), device.ram_expert_layers.clone());
        Self { kernels, is_gpu: device.handle.is_gpu(), overlaps_sums: false, ram_expert_layers, cache_epoch: None }
    }
}

pub(super) struct Stage {
    pub team: Vec<usize>,
    /// Who feeds this rank, and whom it feeds.
    pub upstream: Option<usize>,
    pub downstream: Vec<usize>,
    /// By rank, of all stages.
    pub peers: Vec<Peer>,
}

impl Stage {
    /// Returns once every rank has called it.
    pub fn meet(group: &mut Group, config: &RankConfig, own: &Peer) -> Result<Self, Error> {
        let (rank, layout) = (group.rank(), &config.layout);
        // Under the expert split a rank shares no layer but the experts.
        let teams = if layout.expert_ranks.is_some() {
            Vec::from_iter(std::iter::once(rank..rank + 1))
        } else {
            layout.teams()
        };
        let stage = teams.iter().position(|team| team.contains(&rank)).ok_or(Error::Plan)?;
        let feeder =
            |stage: usize, rank: usize| teams[stage - 1].start + (rank - teams[stage].start) % teams[stage - 1].len();
        let next = teams.get(stage + 1).cloned().unwrap_or_default();
        let own = &Peer { overlaps_sums: config.overlaps_sums, ..own.clone() };
        let all = group.all().all_gather(&postcard::to_stdvec(own).map_err(|_| Error::Malformed(rank))?)?;
        Ok(Self {
            team: teams[stage].clone().collect(),
            upstream: (stage > 0).then(|| feeder(stage, rank)),
            downstream: next.filter(|&other| feeder(stage + 1, other) == rank).collect(),
            peers: all.iter().enumerate().map(|(rank, bytes)| order::decode(rank, bytes)).collect::<Result<_, _>>()?,
        })
    }

    pub fn has_gpu(&self, ranks: Range<usize>) -> bool {
        self.peers[ranks].iter().any(|peer| peer.is_gpu)
    }

    /// Whether large steps run in halves. A GPU would need far larger ones to hide reading its weights twice.
    pub fn overlaps(&self) -> bool {
        let is_only_team = self.team.len() == self.peers.len() && self.team.len() > 1;
        is_only_team && !self.has_gpu(0..self.peers.len()) && self.peers.iter().all(|peer| peer.overlaps_sums)
    }

    /// The layers in which all ranks follow the first one's routing, since they round differently and so could choose
    /// different experts at a near tie.
    ///
    /// GPUs that each hold columns of every expert are spared that stop. If they disagree, each adds its columns of the
    /// expert that it chose, and the sum is a blend of two outcomes that rounding could both have given.
    pub fn layers_with_shared_routing(&self, config: &RankConfig, shards: &[Shard]) -> BTreeSet<usize> {
        let (first, count) = (self.team[0], config.model.config.experts().map_or(0, |experts| experts.count));
        let is_mixed = self.team.iter().any(|&rank| self.peers[rank].kernels != self.peers[first].kernels);
        let routes_itself = |rank: usize, at: usize| {
            let (peer, layer) = (&self.peers[rank], &shards[rank].layers[at]);
            peer.is_gpu && !peer.ram_expert_layers.contains(&layer.index) && layer.experts == (0..count)
        };
        let layers = shards[first].layers.iter().enumerate();
        let shared = layers.filter(|&(at, _)| is_mixed && !self.team.iter().all(|&rank| routes_itself(rank, at)));
        shared.map(|(_, layer)| layer.index).collect()
    }
}
