//! MLX's affine codes as Q4_K and Q5_K, which take no more room than groups of 64 do in the file.
//!
//! The codes stay. Only each group's scale and offset are rounded, to one of 64 multiples of a step that 256 values share.

use super::blocks::{Codes, ROUNDER};
use super::floats::{from_f16, to_f16};
use std::array;

/// A block has this many runs of 32 values, each with its own scale and offset.
pub(super) const RUNS: usize = 8;
/// MLX's groups are at least two runs long, so each pair of runs is fitted once.
const PAIRS: usize = RUNS / 2;
const LARGEST_MULTIPLE: f32 = 63.0;
/// Trying this many steps halves the error of taking the finest.
const CANDIDATES: usize = 32;

/// 32 values, each `code * scale + offset`.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub codes: Codes,
    pub scale: f32,
    pub offset: f32,
}

#[inline(always)]
fn round(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

/// The F16 step whose multiples come nearest to `values`, which are not negative, and each value's multiple.
#[inline(always)]
fn on_grid(values: [f32; PAIRS], least: f32) -> (f32, [f32; PAIRS]) {
    // Compared as bits, so that a value that is not a number makes the whole block so.
    let largest = f32::from_bits(values.iter().fold(1 << 23, |largest, value| largest.max(value.abs().to_bits())));
    let fractions: [f32; PAIRS] = array::from_fn(|pair| values[pair] / largest);
    let (mut steps, mut errors) = ([0.0; CANDIDATES], [0.0f32; CANDIDATES]);
    for candidate in 0..CANDIDATES {
        let multiples = fractions.map(|fraction| round(fraction * (LARGEST_MULTIPLE - candidate as f32)));
        let (mut product, mut square) = (0.0, f32::MIN_POSITIVE);
        for pair in 0..PAIRS {
            product += multiples[pair] * fractions[pair];
            square += multiples[pair] * multiples[pair];
        }
        steps[candidate] = product / square;
        for pair in 0..PAIRS {
            let miss = multiples[pair] * steps[candidate] - fractions[pair];
            errors[candidate] += miss * miss;
        }
    }
    // With each candidate's number in its error's lowest bits, the search is one vectorized minimum.
    let mask = CANDIDATES as u32 - 1;
    let best = (0..CANDIDATES).fold(u32::MAX, |best, one| best.min(errors[one].to_bits() & !mask | one as u32));
    let step = from_f16(to_f16(steps[(best & mask) as usize] * largest));
    let divisor = step.max(f32::MIN_POSITIVE);
    (step, array::from_fn(|pair| round(values[pair] / divisor).clamp(least, LARGEST_MULTIPLE)))
}

/// Writes one block from runs with codes of `BITS` bits, in groups of 64 or more: Q5_K for 5 bits, and else Q4_K.
#[inline(always)]
pub(super) fn write<const BITS: usize>(runs: [Run; RUNS], bytes: &mut [u8]) {
    let (top, room) = (u8::MAX >> (8 - BITS), if BITS == 5 { 31.0 } else { 15.0 });
    let span = f32::from(top);
    // ggml's scales are positive and its offsets negative. MLX counts half of its groups downwards.
    let wanted: [f32; PAIRS] = array::from_fn(|pair| runs[2 * pair].scale.abs());
    let lowest: [f32; PAIRS] = array::from_fn(|pair| runs[2 * pair].offset + runs[2 * pair].scale.min(0.0) * span);
    let (step, scales) = on_grid(array::from_fn(|pair| wanted[pair] + lowest[pair].max(0.0) / span), 1.0);
    // What the scale's rounding adds to the middle code, the offset takes away.
    let depth = |pair: usize| {
        let depth = (step * scales[pair] - wanted[pair]) * span / 2.0 - lowest[pair];
        if depth < 0.0 || lowest[pair] > 0.0 { 0.0 } else { depth }
    };
    let (depth_step, depths) = on_grid(array::from_fn(depth), 0.0);

    bytes[..2].copy_from_slice(&to_f16(step).to_le_bytes());
    bytes[2..4].copy_from_slice(&to_f16(depth_step).to_le_bytes());
    for run in 0..PAIRS {
        let [low, high] = [run / 2, (run + PAIRS) / 2];
        bytes[4 + run] = scales[low] as u8 | (scales[high] as u8) >> 4 << 6;
        bytes[8 + run] = depths[low] as u8 | (depths[high] as u8) >> 4 << 6;
        bytes[12 + run] = scales[high] as u8 & 15 | (depths[high] as u8) << 4;
    }
    let (fifth_bits, nibbles) = bytes[16..].split_at_mut(if BITS == 5 { 32 } else { 0 });
    fifth_bits.fill(0);
    for (pair, nibbles) in nibbles.chunks_exact_mut(32).enumerate() {
        let mirror = top * u8::from(runs[2 * pair].scale < 0.0);
        let mut codes = [runs[2 * pair].codes.mirrored(mirror), runs[2 * pair + 1].codes.mirrored(mirror)];
        let (scale, start) = (step * scales[pair], lowest[pair] + depth_step * depths[pair]);
        // Beside a far larger group, or wholly above zero, a group's values may lie nearer to other codes.
        if start.abs().max((start + (wanted[pair] - scale) * span).abs()) > scale / 2.0 {
            let nearest = |code: u8| round(((f32::from(code) * wanted[pair] + start) / scale).clamp(0.0, room)) as u8;
            codes = codes.map(|codes| codes.map(nearest));
        }
        Codes::write_k_pair(codes, pair, fifth_bits, nibbles);
    }
}
