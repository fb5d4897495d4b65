//! The wide kernels: one for all quantized types, one for floats, and one for pairs of BF16.

use super::expanded;
use super::lanes::{Bf16Lanes, Lanes};
use super::quants::{Block, Quant};
use crate::own_kernels::floats::{BLOCK, Float, Floats};
use crate::own_kernels::format::{Format, Strip, prefetch};
use crate::own_kernels::tiles::{self, Product};
use bytemuck::cast;
use std::arch::x86_64::*;
use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

const RUN_VALUES: usize = 32;
/// Fewer inputs do not repay the expanding of weights.
const LEAST_EXPANDED_INPUTS: usize = 17;

/// A block of `Q` has so many `RUNS`. Inputs are rounded to 8 bits, as ggml does.
pub(in super::super) struct Bytes<L, Q, const RUNS: usize>(PhantomData<(L, Q)>);
/// It gives the very sums of `Floats`.
pub(in super::super) struct WideFloats<L, F>(PhantomData<(L, F)>);
/// Inputs are rounded to BF16, as ggml does.
pub(in super::super) struct Bf16Pairs<L>(PhantomData<L>);

/// A run of an input.
pub(in super::super) struct Run {
    quads: [u32; 8],
    scale: f32,
    /// By part: what takes the weights' offset out of its sum, and the sum of its values.
    starts: [i32; 2],
    sums: [f32; 2],
}

#[target_feature(enable = "avx2")]
#[inline]
fn round<Q: Quant>(values: &[f32; RUN_VALUES], weight: f32) -> Run {
    let (values, most): ([__m256; 4], _) = (cast(*values), f32::from(i8::MAX));
    // Compared as bits, a NaN is the largest, and so reaches the product through the scale.
    let size = |at: usize| _mm256_and_si256(cast(values[at]), _mm256_set1_epi32(i32::MAX));
    let mut largest = _mm256_max_epi32(_mm256_max_epi32(size(0), size(1)), _mm256_max_epi32(size(2), size(3)));
    largest = _mm256_max_epi32(largest, _mm256_permute4x64_epi64::<0b01_00_11_10>(largest));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32::<0b01_00_11_10>(largest));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32::<0b10_11_00_01>(largest));
    let factor = _mm256_div_ps(_mm256_set1_ps(most), cast(largest));
    let whole = |at: usize| _mm256_cvtps_epi32(_mm256_mul_ps(values[at], factor));
    let bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole(0), whole(1)), _mm256_packs_epi32(whole(2), whole(3)));
    let quads = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    // Each eight bytes are summed as unsigned ones, which are 128 more.
    let eights = _mm256_sad_epu8(_mm256_xor_si256(quads, _mm256_set1_epi8(i8::MIN)), _mm256_setzero_si256());
    let halves: [i32; 8] = cast(_mm256_add_epi32(eights, _mm256_shuffle_epi32::<0b01_00_11_10>(eights)));
    let [first, second] = [halves[0], halves[4]].map(|sum| sum.wrapping_sub(16 * 128));
    let sums = if Q::PARTS == 1 { [first.wrapping_add(second), 0] } else { [first, second] };
    let scale = weight / most * _mm256_cvtss_f32(cast(largest));
    Run {
        quads: cast(quads),
        scale,
        starts: sums.map(|sum| sum.wrapping_mul(-Q::OFFSET)),
        sums: if Q::HAS_MINIMUM { sums.map(|sum| scale * sum as f32) } else { [0.0; 2] },
    }
}

/// A run of each row of a group, in the terms of `Quant`.
pub(super) trait Weights<L>: Copy {
    const PARTS: usize;

    fn quad(self, quad: usize) -> L;
    fn scale(self, part: usize) -> L;
    fn minimum(self, part: usize) -> Option<L>;
}

/// A block of `Q`, and the index of a run in it.
impl<L: Lanes, Q: Quant> Weights<L> for (Block<'_, L>, usize, PhantomData<Q>) {
    const PARTS: usize = Q::PARTS;

    #[inline(always)]
    fn quad(self, quad: usize) -> L {
        Q::quad(self.0, self.1, quad).lanes()
    }

    #[inline(always)]
    fn scale(self, part: usize) -> L {
        Q::scale(self.0, self.1 * Q::PARTS + part).lanes()
    }

    #[inline(always)]
    fn minimum(self, part: usize) -> Option<L> {
        Some(Q::minimum(self.0, self.1 * Q::PARTS + part)?.lanes())
    }
}

/// Adds the products of `N` inputs with `G` groups. The CPU must have the instructions of `L`.
#[inline(always)]
pub(super) unsafe fn add_run<L: Lanes, W: Weights<L>, const G: usize, const N: usize>(
    sums: &mut [[L; G]; N],
    groups: [W; G],
    inputs: [&Run; N],
) {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        for part in 0..W::PARTS {
            let mut whole = [[L::all(0); G]; N];
            for at in 0..N {
                whole[at] = [L::all(inputs[at].starts[part] as u32); G];
            }
            for quad in 0..8 / W::PARTS {
                let quad = part * 8 / W::PARTS + quad;
                let mut weights = [L::all(0); G];
                for group in 0..G {
                    weights[group] = groups[group].quad(quad);
                }
                for at in 0..N {
                    let input = L::all(inputs[at].quads[quad]);
                    for group in 0..G {
                        whole[at][group] = whole[at][group].add_bytes(weights[group], input).in_order();
                    }
                }
            }
            for group in 0..G {
                let (scale, minimum) = (groups[group].scale(part), groups[group].minimum(part));
                for at in 0..N {
                    let (sum, input) = (&mut sums[at][group], inputs[at]);
                    *sum = sum.add_product(whole[at][group].to_float(), scale.times(L::all(input.scale.to_bits())));
                    if let Some(minimum) = minimum {
                        *sum = sum.add_product(minimum, L::all(input.sums[part].to_bits()));
                    }
                    *sum = sum.in_order();
                }
            }
        }
    }
}

/// What a format takes from its lanes, and from the format that has the same weights in AVX2.
macro_rules! like {
    ($lanes:ty, $narrow:ty, $compiled:ident) => {
        const BLOCK_VALUES: usize = <$narrow>::BLOCK_VALUES;
        const STRIPS: usize = <$narrow>::STRIPS;
        const STREAMS: usize = <$narrow>::STREAMS;
        const PANELS_AHEAD: usize = <$narrow>::PANELS_AHEAD;
        const TILE_INPUTS: usize = <$lanes>::TILE_INPUTS;
        const IS_WIDE: bool = true;
        const IS_UNPACKED: bool = <$lanes>::IS_UNPACKED;
        type Sum = $lanes;

        #[inline(always)]
        unsafe fn compiled(work: impl FnOnce()) {
            // SAFETY: the caller vouches for the instructions.
            unsafe { <$lanes>::$compiled(work) }
        }
    };
}

impl<L: Lanes, Q: Quant + Format, const RUNS: usize> Format for Bytes<L, Q, RUNS> {
    like!(L, Q, compiled);
    type Rounded = [Run; RUNS];

    #[target_feature(enable = "avx2")]
    #[inline]
    unsafe fn round(block: &[f32], weight: f32) -> [Run; RUNS] {
        const { assert!(Q::BLOCK_VALUES == RUNS * RUN_VALUES) };
        from_fn(|run| round::<Q>(&block.as_chunks().0[run], weight))
    }

    #[inline(always)]
    unsafe fn add_panel<const N: usize>(
        sums: &mut [L; N],
        panel: &[Strip],
        later: Option<*const Strip>,
        inputs: [&[Run; RUNS]; N],
    ) {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let block = Block::new(&panel[..Self::STRIPS]);
            for run in 0..RUNS {
                prefetch::<Self>(later, run, RUNS);
                add_run(
                    sums.as_chunks_mut::<1>().0.try_into().expect("there are N"),
                    [(block, run, PhantomData::<Q>)],
                    inputs.map(|input| &input[run]),
                );
            }
        }
    }

    unsafe fn sweep(product: &Product<Self>, run: tiles::Run, groups: Range<usize>) {
        // SAFETY: the caller vouches for the same.
        unsafe {
            match run.count {
                ..LEAST_EXPANDED_INPUTS => product.sweep(run, groups),
                _ => expanded::sweep(product, run, groups),
            }
        }
    }
}

impl<L: Lanes, F: Float> Format for WideFloats<L, F> {
    like!(L, Floats<F>, compiled);
    type Rounded = [f32; BLOCK];

    #[inline]
    unsafe fn round(block: &[f32], weight: f32) -> [f32; BLOCK] {
        from_fn(|at| block[at] * weight)
    }

    #[inline(always)]
    unsafe fn add_panel<const N: usize>(
        sums: &mut [L; N],
        panel: &[Strip],
        later: Option<*const Strip>,
        inputs: [&[f32; BLOCK]; N],
    ) {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            prefetch::<Self>(later, 0, 1);
            let block = Block::new(&panel[..Self::STRIPS]);
            for index in 0..BLOCK {
                let weights = F::read(block, index).lanes();
                for (sum, input) in sums.iter_mut().zip(inputs) {
                    *sum = sum.add_product(weights, L::all(input[index].to_bits()));
                }
            }
        }
    }
}

impl<L: Bf16Lanes> Format for Bf16Pairs<L> {
    like!(L, Floats<crate::own_kernels::floats::Bf16>, compiled_for_bf16);
    type Rounded = [u32; BLOCK / 2];

    #[inline]
    unsafe fn round(block: &[f32], weight: f32) -> [u32; BLOCK / 2] {
        let nearest = |value: f32| match value.to_bits() {
            _ if value.is_nan() => 0x7FC0,
            bits => (bits.wrapping_add(0x7FFF + ((bits >> 16) & 1)) >> 16) as u16,
        };
        cast(from_fn::<_, BLOCK, _>(|at| nearest(block[at] * weight)))
    }

    #[inline(always)]
    unsafe fn add_panel<const N: usize>(
        sums: &mut [L; N],
        panel: &[Strip],
        later: Option<*const Strip>,
        inputs: [&[u32; BLOCK / 2]; N],
    ) {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            prefetch::<Self>(later, 0, 1);
            for (index, strips) in panel[..Self::STRIPS].as_chunks().0.iter().enumerate() {
                let weights = L::joined(strips);
                for (sum, input) in sums.iter_mut().zip(inputs) {
                    *sum = sum.add_bf16(weights, L::all(input[index]));
                }
            }
        }
    }
}
