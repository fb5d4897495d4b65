//! A rank's part of a model: what comes before, between and after its blocks.

use super::batch::Batch;
use super::block::Block;
use super::head::Head;
use super::layers::{Embedding, RmsNorm, Rotary};
use super::loader::Loader;
use super::pass::{Pass, Role};
use super::program::Program;
use super::workspace::Workspace;
use crate::Error;
use pyrosome_checkpoint::{Shard, Weight};
use pyrosome_ggml::{Builder, Device, Kind, Usage};

pub(super) struct ShardModel {
    /// Present in the first stage.
    pub embedding: Option<Embedding>,
    blocks: Vec<Block>,
    /// Present in the last stage.
    final_norm: Option<RmsNorm>,
    pub head: Option<Head>,
    hidden: usize,
}

/// Where a rank stands in the pipeline.
pub(super) struct Ends {
    pub is_first_stage: bool,
    pub is_first_of_stage: bool,
}

impl ShardModel {
    pub fn load(loader: &mut Loader, shard: &Shard, ends: Ends) -> Result<Self, Error> {
        let config = loader.config;
        let rotary = Rotary::load(loader)?;
        // The largest tensors come first, so that staging them for repacking adds nothing to peak memory.
        let head_weight = loader.checkpoint.model().head();
        // A head that ggml has repacked could not serve as the embedding, and the largest weight would be held twice.
        let shared = head_weight == Weight::Embedding && !shard.embedding.is_empty();
        let usage = if shared { Usage::Table } else { Usage::Matrix };
        let matrix = if shard.head.is_empty() { None } else { loader.load(head_weight, usage)? };
        let tied = matrix.as_ref().filter(|_| shared);
        let embedding =
            ends.is_first_stage.then(|| Embedding::load(loader, shard.embedding.clone(), tied)).transpose()?;
        let (mut blocks, mut rest) = (Vec::new(), &shard.layers[..]);
        while !rest.is_empty() {
            let layers;
            (layers, rest) = rest.split_at(loader.set_aside(rest)?);
            for layer in layers {
                blocks.push(Block::load(loader, layer, &rotary)?);
            }
        }
        let rows = loader.capacity.outputs();
        let head = || Head::new(loader.device, config, matrix, shard.head.clone(), rows, ends.is_first_of_stage);
        Ok(Self {
            head: shard.last.then(head).transpose()?,
            final_norm: shard.last.then(|| RmsNorm::load(loader, Weight::FinalNorm)).transpose()?,
            hidden: config.hidden,
            embedding,
            blocks,
        })
    }

    pub fn record(&self, device: &Device, workspace: &Workspace, batch: Batch, role: Role) -> Program {
        let builder = Builder::new(device);
        let branch = workspace.branch.anew().field(Kind::F32, [self.hidden, batch.shape.rows, 1]);
        let mut pass = Pass::new(&builder, &batch, workspace, &branch, role);
        let looked_up = self.embedding.as_ref().and_then(|embedding| embedding.forward(&pass));
        let mut states = pass.enter(looked_up, self.embedding.is_some());
        for (index, block) in self.blocks.iter().enumerate() {
            pass.last_layer = self.final_norm.is_some() && index + 1 == self.blocks.len();
            states = block.forward(&mut pass, states);
        }
        if let Some(norm) = &self.final_norm {
            pass.last_layer = true;
            states = pass.narrow(states);
            states = norm.forward(&pass, states);
        }
        let (ops, choices, all_choices) = pass.end(states, self.head.as_ref().map(|head| &*head.states));
        Program { graph: builder.finish(), batch, ops, branch, choices, all_choices }
    }
}
