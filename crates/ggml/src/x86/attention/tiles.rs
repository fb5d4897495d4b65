//! Attention of many tokens. Each lane holds one query, so both products are broadcasts and the softmax needs no sum
//! across lanes. A block of the cache is widened once for several tiles.
//!
//! Every function here needs the instructions of its `V`.

use super::{Attention, BLOCK, LANES, MASKED, Query, normalizer, run_at, widen_run};
use crate::own_kernels::vector::Vector;
use crate::own_kernels::width::uneven;
use crate::own_kernels::{Operand, share};
use bytemuck::{cast_slice, cast_slice_mut};
use std::arch::x86_64::*;
use std::array::from_fn;
use std::ops::Range;

/// Three vectors by four rows of sums, with their operands, fill the 16 registers of AVX2.
const VECTORS: usize = 3;
const ROWS: usize = 4;
const MOST_QUERIES: usize = VECTORS * <__m512 as Vector>::LANES;
/// So many queries go through the cache side by side.
const QUERIES_AT_ONCE: usize = 192;

/// A value for each query of a tile.
type Each<V> = [V; VECTORS];

/// Queries of one KV head, with their softmax so far.
struct Tile<V> {
    /// Both by channel. The queries are scaled already.
    channels: Vec<Each<V>>,
    sums: Vec<Each<V>>,
    best: Each<V>,
    total: Each<V>,
}

fn per_kv_head<V: Vector>(attention: &Attention) -> usize {
    attention.queries_per_kv_head().div_ceil(VECTORS * V::LANES)
}

pub(super) fn count<V: Vector>(attention: &Attention) -> usize {
    per_kv_head::<V>(attention) * attention.kv_heads()
}

fn each<V: Vector>(value: impl Fn(usize) -> f32) -> Each<V> {
    let mut each = [V::zeroed(); VECTORS];
    cast_slice_mut(&mut each).iter_mut().enumerate().for_each(|(lane, own)| *own = value(lane));
    each
}

/// The operands must be live, and each thread must have its own number.
pub(super) unsafe fn attend<V: Vector, const Q8: bool>(attention: &Attention, thread: usize, threads: usize) {
    let per_kv_head = per_kv_head::<V>(attention);
    let mut own = share(count::<V>(attention), thread, threads);
    while !own.is_empty() {
        let (kv_head, first) = (own.start / per_kv_head, own.start % per_kv_head);
        let count = own.len().min(per_kv_head - first).min(QUERIES_AT_ONCE / VECTORS / V::LANES);
        // SAFETY: no other thread has these tiles.
        unsafe { run::<V, Q8>(attention, kv_head, first..first + count) };
        own.start += count;
    }
}

/// Nothing else may touch the outputs of these tiles.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn run<V: Vector, const Q8: bool>(attention: &Attention, kv_head: usize, tiles: Range<usize>) {
    let size = VECTORS * V::LANES;
    let queries = Vec::from_iter((tiles.start * size..tiles.end * size).map(|at| attention.query(kv_head, at)));
    // SAFETY: `query` has checked the head.
    let mut tiles = Vec::from_iter(queries.chunks(size).map(|queries| unsafe { Tile::<V>::new(attention, queries) }));
    let [mut keys, mut values] =
        [attention.keys, attention.values].map(|cache| vec![_mm256_setzero_ps(); BLOCK * cache.shape[0] / LANES]);
    let mut masks = Vec::<&[u16; BLOCK]>::with_capacity(size);
    for block in 0..attention.blocks() {
        let mut is_widened = false;
        for (tile, queries) in tiles.iter_mut().zip(queries.chunks(size)) {
            // SAFETY: the mask covers every block.
            let mask = |query: &Query| unsafe { &*query.mask.add(block) };
            // The heads of a token share its mask.
            let by_token = || queries.chunk_by(|a, b| a.mask == b.mask).map(|same| mask(&same[0]));
            if by_token().all(|mask| *mask == MASKED) {
                continue;
            }
            let masks = by_token().any(|mask| *mask != [0; BLOCK]).then(|| {
                masks.clear();
                masks.extend(queries.iter().map(mask));
                &masks[..]
            });
            // SAFETY: the block and the head exist.
            unsafe {
                if !std::mem::replace(&mut is_widened, true) {
                    widen_block::<Q8>(&attention.keys, kv_head, block, &mut keys);
                    widen_block::<Q8>(&attention.values, kv_head, block, &mut values);
                }
                tile.add_block(cast_slice(&keys), cast_slice(&values), masks);
            }
        }
    }
    for (Tile { sums, total, .. }, queries) in tiles.iter().zip(queries.chunks(size)) {
        for (lane, (query, &total)) in queries.iter().zip(cast_slice::<V, f32>(total)).enumerate() {
            // SAFETY: an output has a value for each channel, and the caller vouches for the rest.
            let output = unsafe { std::slice::from_raw_parts_mut(query.output, sums.len()) };
            let factor = normalizer(total);
            output.iter_mut().zip(sums).for_each(|(value, sums)| *value = cast_slice::<V, f32>(sums)[lane] * factor);
        }
    }
}

impl<V: Vector> Tile<V> {
    /// The queries must be those of a live operation.
    unsafe fn new(attention: &Attention, queries: &[Query]) -> Self {
        let mut channels = vec![[V::zeroed(); VECTORS]; attention.keys.shape[0]];
        // Query by query, since they often lie a page apart, and so share a set of the cache.
        for (lane, query) in queries[..VECTORS * V::LANES].iter().enumerate() {
            // SAFETY: a query has as many channels as a key.
            let own = unsafe { std::slice::from_raw_parts(query.channels, channels.len()) };
            for (channel, value) in channels.iter_mut().zip(own) {
                cast_slice_mut::<V, f32>(channel)[lane] = value * attention.scale;
            }
        }
        Self {
            channels,
            sums: vec![[V::zeroed(); VECTORS]; attention.values.shape[0]],
            best: each(|lane| queries[lane].best),
            total: each(|lane| queries[lane].total),
        }
    }

    unsafe fn add_block(&mut self, keys: &[f32], values: &[f32], masks: Option<&[&[u16; BLOCK]]>) {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            V::compiled(
                #[inline(always)]
                || {
                    let mut scores = [[V::zeroed(); VECTORS]; BLOCK];
                    self.multiply(keys, &mut scores);
                    if let Some(masks) = masks {
                        add_masks(masks, &mut scores);
                    }
                    let fade = self.weigh(&mut scores);
                    self.add_values(values, &scores, fade);
                },
            )
        }
    }

    /// Each query times each key of a block.
    #[inline(always)]
    unsafe fn multiply(&self, keys: &[f32], scores: &mut [Each<V>; BLOCK]) {
        let size = self.channels.len();
        for (scores, keys) in scores.as_chunks_mut().0.iter_mut().zip(keys.chunks_exact(ROWS * size)) {
            let rows: [_; ROWS] = from_fn(|row| &keys[row * size..][..size]);
            let mut sums = [[V::zeroed(); VECTORS]; ROWS];
            for (at, channel) in self.channels.iter().enumerate() {
                // SAFETY: the caller vouches for the instructions.
                unsafe { add_products(&mut sums, &rows.map(|row| row[at]), channel) };
            }
            *scores = sums;
        }
    }

    /// Turns scores into weights. Returns the factors by which all earlier weights fade.
    #[inline(always)]
    unsafe fn weigh(&mut self, scores: &mut [Each<V>; BLOCK]) -> Each<V> {
        let (mut best, mut fade, mut added) = (self.best, self.best, [V::zeroed(); VECTORS]);
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            for score in &*scores {
                for at in 0..VECTORS {
                    best[at] = score[at].larger(best[at]);
                }
            }
            for score in scores {
                for at in 0..VECTORS {
                    score[at] = score[at].minus(best[at]).exp();
                    added[at] = added[at].plus(score[at]);
                }
            }
            for at in 0..VECTORS {
                fade[at] = fade[at].minus(best[at]).exp();
                self.total[at] = added[at].add_product(self.total[at], fade[at]);
            }
        }
        self.best = best;
        fade
    }

    /// Multiplies the sums by their fade, and adds the weighted values of a block.
    #[inline(always)]
    unsafe fn add_values(&mut self, values: &[f32], weights: &[Each<V>; BLOCK], fade: Each<V>) {
        let (runs, values) = (self.sums.as_chunks_mut::<ROWS>().0, values.as_chunks().0);
        let rows: [_; BLOCK] = from_fn(|position| &values[position * runs.len()..][..runs.len()]);
        for (run, kept) in runs.iter_mut().enumerate() {
            let mut sums = *kept;
            // SAFETY: the caller vouches for the instructions.
            unsafe {
                for sums in &mut sums {
                    for at in 0..VECTORS {
                        sums[at] = sums[at].times(fade[at]);
                    }
                }
                for (row, weights) in rows.iter().zip(weights) {
                    add_products(&mut sums, &row[run], weights);
                }
            }
            *kept = sums;
        }
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector>(sums: &mut [Each<V>; ROWS], factors: &[f32; ROWS], each: &Each<V>) {
    for (sums, &factor) in sums.iter_mut().zip(factors) {
        for (sum, &each) in sums.iter_mut().zip(each) {
            // SAFETY: the caller vouches for the instructions.
            *sum = unsafe { sum.add_product(V::all(factor), each) };
        }
    }
}

#[inline(always)]
unsafe fn add_masks<V: Vector>(masks: &[&[u16; BLOCK]], scores: &mut [Each<V>; BLOCK]) {
    let mut halves = [0; MOST_QUERIES];
    for (position, scores) in scores.iter_mut().enumerate() {
        halves.iter_mut().zip(&masks[..VECTORS * V::LANES]).for_each(|(half, mask)| *half = mask[position]);
        for (score, halves) in scores.iter_mut().zip(halves.chunks_exact(V::LANES)) {
            // SAFETY: the caller vouches for the instructions.
            *score = unsafe { score.plus(V::from_halves(halves)) };
        }
    }
}

/// The block and the head must exist, and `wide` must have the block's size.
#[target_feature(enable = "avx2,f16c")]
unsafe fn widen_block<const Q8: bool>(cache: &Operand, kv_head: usize, block: usize, wide: &mut [__m256]) {
    for (position, wide) in wide.chunks_exact_mut(cache.shape[0] / LANES).enumerate() {
        for (index, wide) in wide.chunks_mut(BLOCK / LANES).enumerate() {
            let run = run_at::<Q8>(cache.row(block * BLOCK + position, kv_head), index * BLOCK);
            // SAFETY: the caller vouches for the row, which is whole vectors.
            wide.iter_mut().enumerate().for_each(|(at, wide)| *wide = unsafe { widen_run::<Q8>(run, at) });
        }
    }
}

/// The sums and the total of each of `MOST_QUERIES` queries after two blocks, the second of them partly masked.
pub(super) unsafe fn answers<V: Vector>() -> Vec<f32> {
    const SIZE: usize = 8;
    let (cache, mut answers) = (Vec::from_iter((0..3 * BLOCK * SIZE).map(uneven)), Vec::new());
    let rows = |index: usize| &cache[index * BLOCK * SIZE..][..BLOCK * SIZE];
    let masks: [[u16; BLOCK]; MOST_QUERIES] = from_fn(|query| from_fn(|at| if at < query { 0 } else { MASKED[at] }));
    for (first, masks) in (0..).step_by(VECTORS * V::LANES).zip(masks.each_ref().chunks(VECTORS * V::LANES)) {
        let channels = (0..SIZE).map(|at| each(|lane| 9.0 * uneven((first + lane) * SIZE + at))).collect();
        let (best, total) = (each(|_| f32::MIN), each(|_| 0.0));
        let mut tile = Tile::<V> { channels, sums: vec![total; SIZE], best, total };
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            tile.add_block(rows(0), rows(1), None);
            tile.add_block(rows(2), rows(0), Some(masks));
        }
        for lane in 0..masks.len() {
            answers.extend(tile.sums.iter().chain([&tile.total]).map(|each| cast_slice::<V, f32>(each)[lane]));
        }
    }
    answers
}
