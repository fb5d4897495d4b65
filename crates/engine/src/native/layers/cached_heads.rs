//! The core of every kind of attention: a rank's heads, over its cached keys and values.

use crate::Error;
use crate::native::batch::{CacheInputs, Gather, Reading};
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{LayerShard, Part, Weight};
use pyrosome_ggml::{Cached, Node, Tensor, Usage};
use std::ops::Range;

pub(super) struct CachedHeads {
    keys: Tensor,
    /// Absent in latent attention, whose values are the first channels of the keys.
    values: Option<Tensor>,
    key_size: usize,
    value_size: usize,
    sinks: Option<Tensor>,
    /// Its kind of layer, as an index into the inputs of a batch.
    kind: usize,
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

impl CachedHeads {
    pub fn load(loader: &mut Loader, shard: &LayerShard, scale: f32) -> Result<Self, Error> {
        let (config, mixer) = (loader.config, loader.config.layers[shard.index].mixer);
        let [key_size, value_size] = mixer.attended_sizes().ok_or(Error::Plan)?;
        let mut cache =
            |size: usize| loader.cache.add_tensor(loader.device, config, shard.index, shard.kv_heads.len() * size);
        let (keys, kind) = cache(key_size)?;
        Ok(Self {
            values: (mixer.cached_values() > key_size)
                .then(|| cache(value_size))
                .transpose()?
                .map(|(values, _)| values),
            sinks: loader.load(Weight::Layer(shard.index, Part::Sinks), Usage::Plain)?,
            runs: runs(shard, mixer.heads() / mixer.kv_heads()),
            scale,
            keys,
            key_size,
            value_size,
            kind,
        })
    }

    /// Stores a row of `key` and of `value` per token, and attends. Queries and result are `[size, heads, tokens]`, and
    /// contiguous.
    pub fn attend<'g>(&self, pass: &Pass<'g>, queries: Node<'g>, key: Node<'g>, value: Option<Node<'g>>) -> Node<'g> {
        let (graph, CacheInputs { slots, reading }) = (pass.graph, &pass.batch.caches[self.kind]);
        let store =
            |cache: &Tensor, rows, size| graph.node(cache).store_rows(graph.node(slots), rows).split_heads(size);
        let keys = store(&self.keys, key, self.key_size);
        let values = self.values.as_ref().zip(value).map(|(cache, value)| store(cache, value, self.value_size));
        let values = values.unwrap_or_else(|| keys.slice(0, 0..self.value_size));
        let by_run = |queries: Node<'g>, attend: &dyn Fn(Node<'g>, Cached<'g>) -> Node<'g>| {
            let results = self.runs.iter().map(|Run { heads, kv_heads }| {
                let [keys, values] = [keys, values].map(|cache| cache.slice(1, kv_heads.clone()));
                let sinks = self.sinks.as_ref().map(|sinks| graph.node(sinks).slice(0, heads.clone()));
                let (queries, cached) =
                    (queries.slice(1, heads.clone()), Cached { keys, values, sinks, scale: self.scale });
                // CUDA has no kernel for a lone latent head.
                if heads.len() == 1 && self.values.is_none() && graph.is_for_gpu() {
                    return attend(queries.concat(queries, 1), cached).slice(1, 0..1).contiguous();
                }
                attend(queries, cached)
            });
            results.reduce(|joined, result| joined.concat(result, 1)).expect("a shard with heads has a run")
        };
        let (tiling, masks, gather) = match reading {
            Reading::Spans { table, masks } => {
                return by_run(queries, &|queries, cached| {
                    queries.attend_spans(cached, graph.node(table), graph.node(masks))
                });
            }
            Reading::Tiles { tiling, masks, gather } => (tiling, masks, gather),
        };

        let reordered =
            |heads: Node<'g>, rows| heads.merge_heads().rows(graph.node(rows)).split_heads(heads.shape()[0]);
        let queries = gather.as_ref().map_or(queries, |Gather { row_of_query, .. }| reordered(queries, row_of_query));
        let mut end = 0;
        let attended = pass.join(tiling.tiles.iter().zip(masks).map(|(tile, mask)| {
            end += tile.queries();
            by_run(queries.slice(2, end - tile.queries()..end), &|queries, cached| {
                queries.attend(cached, tile.cells, graph.node(mask))
            })
        }));
        gather.as_ref().map_or(attended, |Gather { query_of_row, .. }| reordered(attended, query_of_row))
    }
}
