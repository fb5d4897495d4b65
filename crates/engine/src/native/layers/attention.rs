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
    gated: bool,
}

impl Attention {
    /// `shard` must have heads.
    pub fn load(
        loader: &mut Loader,
        shard: &LayerShard,
        rotary: &Rotary,
        sizes: pyrosome_checkpoint::Attention,
    ) -> Result<Self, Error> {
        let layer = shard.index;
        let mut norm = |part| sizes.head_norms.then(|| RmsNorm::load(loader, Weight::Layer(layer, part))).transpose();
        Ok(Self {
            query_norm: norm(Part::QueryNorm)?,
            key_norm: norm(Part::KeyNorm)?,
            query_key_value: Linear::load(loader, layer, [Part::Query, Part::Key, Part::Value], Usage::Matrix)?
                .ok_or(Error::Plan)?,
            rotary: rotary.clone(),
            heads: CachedHeads::load(loader, shard, sizes.scale)?,
            output: Linear::load(loader, layer, [Part::AttentionOut], Usage::Matrix)?.ok_or(Error::Plan)?,
            size: sizes.head_size,
            gated: sizes.gated,
        })
    }

    /// This rank's part of the output.
    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Node<'g> {
        let [query, key, value] = self.query_key_value.forward(pass.graph, input);
        let rotate = |heads: Node<'g>, norm: &Option<RmsNorm>| {
            self.rotary.forward(pass, norm.as_ref().map_or(heads, |norm| norm.forward(pass, heads)))
        };
        let (size, query) = (self.size, query.split_heads(self.size * (1 + usize::from(self.gated))));
        let key = rotate(key.split_heads(size), &self.key_norm).merge_heads();
        let mut attended = self.heads.attend(pass, rotate(query.slice(0, 0..size), &self.query_norm), key, Some(value));
        if self.gated {
            attended = attended * query.slice(0, size..2 * size).contiguous().sigmoid();
        }
        let [_, heads, tokens] = query.shape();
        let [output] = self.output.forward(pass.graph, attended.reshape([size * heads, tokens, 1]));
        output
    }
}
