//! The lasting memory that a rank's steps work in. It is sized for the largest step, so serving allocates nothing.

use super::batch::Batch;
use crate::Error;
use pyrosome_checkpoint::{Capacity, Config, Shard};
use pyrosome_ggml::{Device, Kind, Port, Tensor};

pub(super) struct Workspace {
    pub inputs: Port,
    /// The hidden states as they enter and leave the stage, and in between each branch that the host completes.
    pub branch: Port,
    /// The hidden states while the host does that. A segment reads one and writes the other.
    pub residuals: [Tensor; 2],
    /// Where several operations of one mixer leave their results side by side.
    pub mixed: Tensor,
    /// The experts' input with its routing, for the host to follow.
    pub routing: Port,
    /// The experts that each layer chose, where a GPU follows its own routing.
    pub chosen: Port,
}

impl Workspace {
    pub fn new(device: &Device, config: &Config, capacity: &Capacity, shard: &Shard) -> Result<Self, Error> {
        let rows = capacity.step_tokens.min(capacity.slots());
        let widths = shard.layers.iter().map(|layer| layer.heads.len() * config.layers[layer.index].mixer.mixed_size());
        let (states, choices) =
            (4 * rows * config.hidden, 4 * rows * config.experts().map_or(0, |experts| experts.per_token));
        let residual = || device.tensor(Kind::F32, [config.hidden, rows, 1]);
        Ok(Self {
            inputs: Batch::port(device, config, capacity)?,
            branch: device.port(states, 1)?,
            residuals: [residual()?, residual()?],
            mixed: device.tensor(Kind::F32, [widths.fold(1, usize::max), rows + capacity.running(), 1])?,
            routing: device.port(config.experts().map_or(0, |_| states) + 2 * choices, 3)?,
            chosen: device.port(choices * shard.layers.len(), shard.layers.len().max(1))?,
        })
    }
}
