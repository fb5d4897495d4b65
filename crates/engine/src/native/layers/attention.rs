use super::cached_heads::CachedHeads;
use super::linear::Linear;
use super::{RmsNorm, Rotary};
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{LayerShard, Part, Weight};
use pyrosome_ggml::{Node, Usage};

/// Grouped-query attention with rotary positions, sharded by heads.
pub(in crate::native) struct Attention {
    query_key_value: Linear<3>,
    query_norm: Option<RmsNorm>,
    key_norm: Option<RmsNorm>,
    rotary: Rotary,
    heads: CachedHeads,
    output: Linear<1>,
    size: usize,
}

impl Attention {
    /// `shard` must have heads.
    pub fn load(loader: &mut Loader, shard: &LayerShard, rotary: &Rotary) -> Result<Self, Error> {
        let (config, layer) = (loader.config, shard.index);
        let mut norm = |part| config.head_norms.then(|| RmsNorm::load(loader, Weight::Layer(layer, part))).transpose();
        Ok(Self {
            query_norm: norm(Part::QueryNorm)?,
            key_norm: norm(Part::KeyNorm)?,
            query_key_value: Linear::load(loader, layer, [Part::Query, Part::Key, Part::Value], Usage::Matrix)?
                .ok_or(Error::Plan)?,
            rotary: rotary.clone(),
            heads: CachedHeads::load(loader, shard)?,
            output: Linear::load(loader, layer, [Part::AttentionOut], Usage::Matrix)?.ok_or(Error::Plan)?,
            size: config.head_size,
        })
    }

    /// This rank's part of the output.
    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Node<'g> {
        let [query, key, value] = self.query_key_value.forward(pass.graph, input);
        let rotate = |rows: Node<'g>, norm: &Option<RmsNorm>| {
            let heads = rows.split_heads(self.size);
            self.rotary.forward(pass, norm.as_ref().map_or(heads, |norm| norm.forward(pass, heads)))
        };
        let key = rotate(key, &self.key_norm).merge_heads();
        let attended = self.heads.attend(pass, rotate(query, &self.query_norm), key, Some(value));
        let [output] = self.output.forward(pass.graph, attended.reshape(query.shape()));
        output
    }
}
