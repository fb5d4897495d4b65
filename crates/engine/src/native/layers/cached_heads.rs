//! The core of every kind of attention: a rank's heads, over its cached keys and values.

use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{LayerShard, Part, Weight};
use pyrosome_ggml::{Node, Tensor, Usage};
use std::ops::Range;

pub(super) struct CachedHeads {
    keys: Tensor,
    /// Absent in latent attention, whose values are the first channels of the keys.
    values: Option<Tensor>,
    key_size: usize,
    value_size: usize,
    sinks: Option<Tensor>,
    sliding: Option<usize>,
    runs: Vec<Run>,
    scale: f32,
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

impl CachedHeads {
    pub fn load(loader: &mut Loader, shard: &LayerShard) -> Result<Self, Error> {
        let config = loader.config;
        let [key_size, value_size] = config.attended_sizes();
        let mut cache = |size: usize| loader.cache.add_tensor(loader.device, shard.kv_heads.len() * size);
        Ok(Self {
            keys: cache(key_size)?,
            values: config.latent.is_none().then(|| cache(value_size)).transpose()?,
            key_size,
            value_size,
            sinks: loader.load(Weight::Layer(shard.index, Part::Sinks), Usage::Plain)?,
            sliding: config.window_at(shard.index),
            runs: runs(shard, config.group_size()),
            scale: config.attention_scale,
        })
    }

    /// Stores a row of `key` and of `value` per token, and attends. Queries and result are `[size, heads, tokens]`.
    pub fn attend<'g>(&self, pass: &Pass<'g>, queries: Node<'g>, key: Node<'g>, value: Option<Node<'g>>) -> Node<'g> {
        let (graph, batch) = (pass.graph, pass.batch);
        let store = |cache: &Tensor, rows| graph.node(cache).store_rows(graph.node(&batch.slots), rows);
        let keys = store(&self.keys, key);
        let values = self.values.as_ref().zip(value).map(|(cache, value)| store(cache, value));
        let sinks_of = |run: &Run| {
            let sinks = graph.node(self.sinks.as_ref()?).slice(0, run.heads.clone());
            // A view that starts at any head is not aligned as Vulkan needs.
            Some(if run.heads.start == 0 { sinks } else { sinks.contiguous() })
        };
        let sinks: Vec<_> = self.runs.iter().map(sinks_of).collect();

        let (mut first_token, mut sequences) = (0, Vec::new());
        for (span, mask) in batch.spans.iter().zip(batch.masks(self.sliding)) {
            let queries = queries.slice(2, first_token..first_token + span.tokens);
            first_token += span.tokens;
            let Range { start, end } = span.attended(self.sliding);
            let window =
                |cache: Node<'g>, size| cache.slice(1, span.offset + start..span.offset + end).split_heads(size);
            let keys = window(keys, self.key_size);
            let values = values.map_or_else(|| keys.slice(0, 0..self.value_size), |all| window(all, self.value_size));
            let attend = |(run, &sinks): (&Run, _)| {
                let cached = |window: Node<'g>| window.slice(1, run.kv_heads.clone()).swap_outer();
                let queries = queries.slice(1, run.heads.clone()).swap_outer();
                queries.attend(cached(keys), cached(values), graph.node(mask), sinks, self.scale)
            };
            sequences.push(join(&self.runs.iter().zip(&sinks).map(attend).collect::<Vec<_>>(), 1));
        }
        join(&sequences, 2)
    }
}
