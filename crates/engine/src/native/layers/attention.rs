use super::linear::Linear;
use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{LayerShard, Part};
use pyrosome_ggml::{Node, Rope, Tensor, Usage};
use std::ops::Range;

/// Grouped-query attention with rotary positions, sharded by heads.
pub(in crate::native) struct Attention(Option<Heads>);

struct Heads {
    query_key_value: Linear<3>,
    output: Linear<1>,
    keys: Tensor,
    values: Tensor,
    runs: Vec<Run>,
    size: usize,
    scale: f32,
    rope: Rope,
    rope_factors: Option<Tensor>,
}

/// Local query heads that share their local KV heads equally.
#[derive(Debug, PartialEq)]
struct Run {
    heads: Range<usize>,
    kv_heads: Range<usize>,
}

/// ggml assumes equal query groups, and silently pairs the wrong heads otherwise. So a partial group
/// at either end of a shard gets an attention operation of its own.
fn runs(shard: &LayerShard, group: usize) -> Vec<Run> {
    let local = |kv_head: usize| (kv_head * group).clamp(shard.heads.start, shard.heads.end) - shard.heads.start;
    let groups: Vec<_> = shard.kv_heads.clone().map(|kv_head| local(kv_head)..local(kv_head + 1)).enumerate().collect();
    let run = |equal: &[(usize, Range<usize>)]| {
        let (first, last) = (&equal[0], &equal[equal.len() - 1]);
        Run { heads: first.1.start..last.1.end, kv_heads: first.0..last.0 + 1 }
    };
    groups.chunk_by(|a, b| a.1.len() == b.1.len()).map(run).collect()
}

/// Joins in a balanced tree, so that no piece is copied more than a few times.
fn join<'g>(pieces: &[Node<'g>], axis: usize) -> Node<'g> {
    match pieces.split_at(pieces.len() / 2) {
        ([], [only]) => *only,
        (left, right) => join(left, axis).concat(join(right, axis), axis),
    }
}

impl Attention {
    pub fn load(loader: &mut Loader, shard: &LayerShard, rope_factors: Option<&Tensor>) -> Result<Self, Error> {
        let projections = Linear::load(loader, shard.index, [Part::Query, Part::Key, Part::Value], Usage::Matrix)?;
        let output = Linear::load(loader, shard.index, [Part::AttentionOut], Usage::Matrix)?;
        let Some((query_key_value, output)) = projections.zip(output) else { return Ok(Self(None)) };
        let (config, rope) = (loader.config, &loader.config.rope);
        let width = shard.kv_heads.len() * config.head_size;
        Ok(Self(Some(Heads {
            query_key_value,
            output,
            keys: loader.cache.add_tensor(loader.device, width)?,
            values: loader.cache.add_tensor(loader.device, width)?,
            runs: runs(shard, config.group_size()),
            size: config.head_size,
            scale: config.attention_scale,
            rope: Rope { interleaved: rope.interleaved, base: rope.base, position_scale: rope.position_scale },
            rope_factors: rope_factors.cloned(),
        })))
    }

    /// This rank's part of the output, if it has any heads.
    pub fn forward<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Option<Node<'g>> {
        let heads = self.0.as_ref()?;
        let (graph, batch) = (pass.graph, pass.batch);
        let [query, key, value] = heads.query_key_value.forward(graph, input);
        let factors = heads.rope_factors.as_ref().map(|factors| graph.node(factors));
        let (positions, slots) = (graph.node(&batch.positions), graph.node(&batch.slots));
        let rotate = |node: Node<'g>| node.split_heads(heads.size).rope(positions, factors, heads.rope);
        let queries = rotate(query);
        let keys = graph.node(&heads.keys).store_rows(slots, rotate(key).reshape(key.shape()));
        let values = graph.node(&heads.values).store_rows(slots, value);

        let (mut first_token, mut sequences) = (0, Vec::new());
        for (span, mask) in batch.spans.iter().zip(&batch.masks) {
            let queries = queries.slice(2, first_token..first_token + span.tokens);
            first_token += span.tokens;
            let window =
                |cache: Node<'g>| cache.slice(1, span.offset..span.offset + span.window).split_heads(heads.size);
            let (keys, values) = (window(keys), window(values));
            let attend = |run: &Run| {
                let cached = |window: Node<'g>| window.slice(1, run.kv_heads.clone()).swap_outer();
                let queries = queries.slice(1, run.heads.clone()).swap_outer();
                queries.attend(cached(keys), cached(values), graph.node(mask), heads.scale)
            };
            sequences.push(join(&heads.runs.iter().map(attend).collect::<Vec<_>>(), 1));
        }
        let [output] = heads.output.forward(graph, join(&sequences, 2).reshape(query.shape()));
        Some(output)
    }
}
