//! The arithmetic of a product. Inputs are rounded to 16 bits, which AVX2 multiplies as fast as 8.

use crate::interleaved::GROUP_ROWS;
use std::arch::x86_64::*;
use std::ops::Range;

pub(super) const BLOCK_VALUES: usize = 32;
/// So many inputs share one pass over a group, with all their sums in registers.
const TILE_INPUTS: usize = 4;
/// So many groups are read side by side, far apart. Memory gives a core a fifth more for four streams than for one.
const STREAMS: usize = 4;
const PANELS_AHEAD: usize = 2;

/// ggml's block as pairs of bytes: an F16 scale, and then two values in each.
type Block = [[u8; 2]; 1 + BLOCK_VALUES / 2];
/// The blocks of one group in the same columns.
type Panel = [[[u8; 2]; GROUP_ROWS]; 1 + BLOCK_VALUES / 2];

/// A block of an input.
#[repr(C)]
pub(super) struct Rounded {
    scale: f32,
    pairs: [i32; BLOCK_VALUES / 2],
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn round(block: &[f32; BLOCK_VALUES], weight: f32) -> Rounded {
    // Compared as bits, a NaN is the largest, and so reaches the product through the scale.
    let largest = f32::from_bits(block.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
    let factor = _mm256_set1_ps(f32::from(i16::MAX) / largest);
    let whole = |values| _mm256_cvtps_epi32(_mm256_mul_ps(values, factor));
    let narrow = |low, high| _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(whole(low), whole(high)));
    let [a, b, c, d] = bytemuck::cast(*block);
    Rounded { scale: weight * largest / f32::from(i16::MAX), pairs: bytemuck::cast([narrow(a, b), narrow(c, d)]) }
}

/// The entries of a product that take one matrix.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub matrix: *const Block,
    pub first: usize,
    pub count: usize,
}

/// Groups that are equally far apart.
#[derive(Clone, Copy)]
struct Streams {
    first: usize,
    apart: usize,
    count: usize,
}

/// Each entry multiplies an input of `blocks` blocks, and gives an output of `rows` values.
pub(super) struct Product<'a> {
    pub inputs: *const Rounded,
    pub outputs: *mut f32,
    /// By entry: its input, and the output that it is added to. Without a list each has its own.
    pub sources: Option<&'a [i32]>,
    pub targets: Option<&'a [i32]>,
    pub rows: usize,
    pub blocks: usize,
}

impl Product<'_> {
    fn input(&self, entry: usize) -> *const Rounded {
        self.inputs.wrapping_add(self.sources.map_or(entry, |sources| sources[entry] as usize) * self.blocks)
    }

    fn output(&self, entry: usize, row: usize) -> *mut f32 {
        self.outputs.wrapping_add(self.targets.map_or(entry, |targets| targets[entry] as usize) * self.rows + row)
    }

    /// Multiplies a run by these groups of its matrix's rows. All must exist, and no other thread may touch their outputs.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub unsafe fn compute(&self, run: Run, groups: Range<usize>) {
        let whole = groups.start..groups.end.min(self.rows / GROUP_ROWS);
        let (apart, end) = (whole.len().div_ceil(STREAMS), run.first + run.count);
        for first in whole.clone().take(apart) {
            let streams = Streams { first, apart, count: (whole.end - first).div_ceil(apart) };
            for entry in (run.first..end).step_by(TILE_INPUTS) {
                // Later entries find these groups in the cache, and meanwhile memory brings the next ones.
                let ahead = if entry == run.first { PANELS_AHEAD } else { self.blocks };
                // SAFETY: the caller vouches for the memory, and these groups are whole.
                unsafe {
                    match end - entry {
                        1 => self.tile::<1>(run.matrix.cast(), streams, entry, ahead),
                        2 => self.tile::<2>(run.matrix.cast(), streams, entry, ahead),
                        3 => self.tile::<3>(run.matrix.cast(), streams, entry, ahead),
                        _ => self.tile::<TILE_INPUTS>(run.matrix.cast(), streams, entry, ahead),
                    }
                }
            }
        }
        for row in whole.end.max(groups.start) * GROUP_ROWS..self.rows.min(groups.end * GROUP_ROWS) {
            // SAFETY: the caller vouches for the memory.
            unsafe { self.plain_row(run, row) };
        }
    }

    /// Some whole groups times the `N` entries from `first` on. It prefetches so many panels `ahead`.
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn tile<const N: usize>(&self, matrix: *const Panel, streams: Streams, first: usize, ahead: usize) {
        let inputs: [_; N] = std::array::from_fn(|entry| self.input(first + entry));
        let (start, apart) = (matrix.wrapping_add(streams.first * self.blocks), streams.apart * self.blocks);
        let mut sums = [[[_mm256_setzero_ps(); 2]; N]; STREAMS];
        for block in 0..self.blocks {
            let mut panel = start.wrapping_add(block);
            for sums in &mut sums[..streams.count] {
                let later = panel.wrapping_add(ahead).cast::<i8>();
                (0..size_of::<Panel>()).step_by(64).for_each(|at| _mm_prefetch::<_MM_HINT_T0>(later.wrapping_add(at)));
                // SAFETY: the caller vouches for the groups and the inputs.
                unsafe { add_panel(sums, &*panel, inputs.map(|input| &*input.add(block))) };
                panel = panel.wrapping_add(apart);
            }
        }
        for (stream, sums) in sums[..streams.count].iter().enumerate() {
            for (entry, &sums) in (first..).zip(sums) {
                let output = self.output(entry, (streams.first + stream * streams.apart) * GROUP_ROWS);
                // SAFETY: the caller vouches for the outputs.
                unsafe { self.give(output, bytemuck::cast::<_, [f32; GROUP_ROWS]>(sums)) };
            }
        }
    }

    /// A row past the last whole group. It rounds as the others do, so that a shard's edges change no result.
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn plain_row(&self, run: Run, row: usize) {
        for entry in run.first..run.first + run.count {
            let mut sum = 0.0;
            for block in 0..self.blocks {
                // SAFETY: the caller vouches for the row and the inputs.
                let ([scale, weights @ ..], input) =
                    unsafe { (&*run.matrix.add(row * self.blocks + block), &*self.input(entry).add(block)) };
                let pairs = weights.as_flattened().iter().zip(bytemuck::cast_slice::<_, i16>(&input.pairs));
                let whole: i32 = pairs.map(|(&weight, &value)| i32::from(weight as i8) * i32::from(value)).sum();
                let scale = _mm_cvtss_f32(_mm_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(*scale))));
                sum = (whole as f32).mul_add(scale * input.scale, sum);
            }
            // SAFETY: the caller vouches for the outputs.
            unsafe { self.give(self.output(entry, row), [sum]) };
        }
    }

    /// `output` must have room for the values, and hold numbers if it is a target.
    #[inline(always)]
    unsafe fn give<const N: usize>(&self, output: *mut f32, mut values: [f32; N]) {
        let output = output.cast::<[f32; N]>();
        // SAFETY: the caller vouches for it.
        unsafe {
            if self.targets.is_some() {
                values.iter_mut().zip(output.read()).for_each(|(value, earlier)| *value += earlier);
            }
            output.write(values);
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn add_panel<const N: usize>(sums: &mut [[__m256; 2]; N], [scales, pairs @ ..]: &Panel, inputs: [&Rounded; N]) {
    let mut whole = [[_mm256_setzero_si256(); 2]; N];
    for (index, pairs) in pairs.iter().enumerate() {
        let [low, high] = bytemuck::cast(*pairs);
        let weights = [_mm256_cvtepi8_epi16(low), _mm256_cvtepi8_epi16(high)];
        for (whole, input) in whole.iter_mut().zip(inputs) {
            let pair = _mm256_set1_epi32(input.pairs[index]);
            for (whole, weights) in whole.iter_mut().zip(weights) {
                *whole = in_order(_mm256_add_epi32(*whole, _mm256_madd_epi16(weights, pair)));
            }
        }
    }
    let [low, high] = bytemuck::cast(*scales);
    let scales = [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)];
    for ((sums, whole), input) in sums.iter_mut().zip(whole).zip(inputs) {
        for ((sum, whole), scales) in sums.iter_mut().zip(whole).zip(scales) {
            let scales = _mm256_mul_ps(scales, _mm256_set1_ps(input.scale));
            *sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(whole), scales, *sum);
        }
    }
}

/// The compiler would otherwise regroup a long sum of integers, and run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: it is no instruction at all.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}
