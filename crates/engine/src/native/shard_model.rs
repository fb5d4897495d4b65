//! A rank's part of a model: what comes before, between and after its blocks.

use super::batch::Batch;
use super::block::Block;
use super::layers::{Embedding, RmsNorm, Rotary};
use super::loader::Loader;
use super::pass::{Pass, Role};
use super::program::Program;
use crate::Error;
use pyrosome_checkpoint::{Shard, Weight};
use pyrosome_ggml::{Builder, Tensor, Usage};

pub(super) struct ShardModel {
    pub embedding: Embedding,
    blocks: Vec<Block>,
    /// Present in the last stage.
    final_norm: Option<RmsNorm>,
    head: Option<Tensor>,
    hidden: usize,
    logit_scale: f32,
}

impl ShardModel {
    pub fn load(loader: &mut Loader, shard: &Shard) -> Result<Self, Error> {
        let config = loader.config;
        let rotary = Rotary::load(loader)?;
        // The largest tensors come first, so that staging them for repacking adds nothing to peak memory.
        let head_weight = loader.checkpoint.model().head();
        // A head that ggml has repacked could not serve as the embedding, and the largest weight would be held twice.
        let shared = head_weight == Weight::Embedding && !shard.embedding.is_empty();
        let usage = if shared { Usage::Table } else { Usage::Matrix };
        let head = if shard.head.is_empty() { None } else { loader.load(head_weight, usage)? };
        let embedding = Embedding::load(loader, shard.embedding.clone(), head.as_ref().filter(|_| shared))?;
        let blocks = shard.layers.iter().map(|layer| Block::load(loader, layer, &rotary));
        Ok(Self {
            embedding,
            blocks: blocks.collect::<Result<_, _>>()?,
            final_norm: shard.last.then(|| RmsNorm::load(loader, Weight::FinalNorm)).transpose()?,
            head,
            hidden: config.hidden,
            logit_scale: config.logit_divisor.recip(),
        })
    }

    pub fn record(&self, batch: Batch, role: Role) -> Program {
        let builder = Builder::default();
        let (mut pass, mut states) = Pass::begin(&builder, &batch, role, self.hidden);
        for (index, block) in self.blocks.iter().enumerate() {
            pass.last_layer = self.final_norm.is_some() && index + 1 == self.blocks.len();
            states = block.forward(&mut pass, states);
        }
        let mut logits = None;
        if let Some(norm) = &self.final_norm {
            pass.last_layer = true;
            states = pass.narrow(states);
            states = norm.forward(&pass, states);
            let head = self.head.as_ref().filter(|_| batch.wanted() > 0);
            logits = head.map(|head| states.scale(self.logit_scale).project(head));
        }
        let ops = pass.end(states, logits);
        Program { graph: builder.finish(), batch, ops }
    }
}
