//! What a product needs to know of a type of weights, and what the types share.

use super::tiles::{Product, Run};
use crate::interleaved::GROUP_ROWS;
use std::arch::x86_64::*;
use std::ops::Range;

/// The same two bytes of each row of a group. A panel is all the strips of one block.
pub(super) type Strip = [[u8; 2]; GROUP_ROWS];
/// For each of `N` inputs, a value for each row of a group.
pub(super) type Sums<const N: usize> = [[__m256; 2]; N];

pub(super) const CACHE_LINE: usize = 64;

/// Its functions are unsafe only in that they need AVX2, FMA, F16C and the instructions of `compiled`.
pub(super) trait Format: Sized {
    const BLOCK_VALUES: usize;
    /// Half the bytes of a block.
    const STRIPS: usize;
    /// On most CPUs so many groups are read side by side, far apart, and prefetching runs so far ahead in each.
    const STREAMS: usize;
    const PANELS_AHEAD: usize;
    /// So many inputs share one pass over a group, as registers allow: 4, 6 or 8.
    const TILE_INPUTS: usize = 4;
    /// A wide format serves only many inputs. So it fills tiles of a few sizes, which leaves less to compile.
    const IS_WIDE: bool = false;
    /// Whether its sums lie in the order that unpacking gives.
    const IS_UNPACKED: bool = false;
    /// A float for each row of a group.
    type Sum: bytemuck::Pod;
    /// A block of an input.
    type Rounded;

    /// Runs `work`, compiled for the instructions that `add_panel` needs.
    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline(never)]
    unsafe fn compiled(work: impl FnOnce()) {
        work()
    }

    /// Rounds `block` times `weight`.
    unsafe fn round(block: &[f32], weight: f32) -> Self::Rounded;

    /// Adds the products of a panel, and prefetches the one at `later`, which need not exist.
    unsafe fn add_panel<const N: usize>(
        sums: &mut [Self::Sum; N],
        panel: &[Strip],
        later: Option<*const Strip>,
        inputs: [&Self::Rounded; N],
    );

    /// As `Product::compute`, for whole groups and a run with many entries.
    unsafe fn sweep(product: &Product<Self>, run: Run, groups: Range<usize>) {
        // SAFETY: the caller vouches for the same.
        unsafe { product.sweep(run, groups) }
    }
}

/// Puts finished sums in the order of their rows.
#[inline(always)]
pub(super) fn by_row(sum: impl bytemuck::Pod, is_unpacked: bool) -> [f32; GROUP_ROWS] {
    let lanes: [f32; GROUP_ROWS] = bytemuck::cast(sum);
    if is_unpacked { std::array::from_fn(|row| lanes[unpacked_lane(row)]) } else { lanes }
}

/// Where a row's value lands when a strip is unpacked: rows 0 to 3 and 8 to 11 come first, and then the others.
#[inline(always)]
fn unpacked_lane(row: usize) -> usize {
    [0, 8, 4, 12][row / 4] + row % 4
}

/// Each row's 16 bits at the top of 32, in the unpacked order.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn raised(words: __m256i) -> [__m256i; 2] {
    [_mm256_unpacklo_epi16(_mm256_setzero_si256(), words), _mm256_unpackhi_epi16(_mm256_setzero_si256(), words)]
}

/// Each row's F16 value, in the unpacked order.
#[target_feature(enable = "avx2,f16c")]
#[inline]
pub(super) fn unpacked_halves(strip: &Strip) -> [__m256; 2] {
    let [low, high] = bytemuck::cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(bytemuck::cast(*strip)));
    [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
}

/// Each byte of a strip, shifted down and masked.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn field(strip: &Strip, shift: i32, mask: i8) -> __m256i {
    _mm256_and_si256(_mm256_srl_epi16(bytemuck::cast(*strip), _mm_cvtsi32_si128(shift)), _mm256_set1_epi8(mask))
}

/// Replaces each byte, which is below 16, by its entry.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn look_up(table: [i8; 16], codes: __m256i) -> __m256i {
    _mm256_shuffle_epi8(bytemuck::cast([table; 2]), codes)
}

/// Each pair of 16-bit integers as two bytes, twice over, since only words are broadcast for free.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn byte_pairs(values: __m256i) -> __m256i {
    let low_bytes_twice: [u8; 32] = std::array::from_fn(|at| (at % 16 / 4 * 4 + at % 2 * 2) as u8);
    _mm256_shuffle_epi8(values, bytemuck::cast(low_bytes_twice))
}

/// The sums of the first and of the last eight 16-bit integers.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn sums_of_eight(values: __m256i) -> [i32; 2] {
    let twos = _mm256_madd_epi16(values, _mm256_set1_epi16(1));
    let fours = _mm256_hadd_epi32(twos, twos);
    let sums: [i32; 8] = bytemuck::cast(_mm256_hadd_epi32(fours, fours));
    [sums[0], sums[4]]
}

/// Compared as bits, a NaN is the largest, and so reaches the product through the scale.
#[inline(always)]
pub(super) fn largest_magnitude(block: &[f32]) -> f32 {
    f32::from_bits(block.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// The nearest 16-bit integers to `values` times `factor`.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn nearest(values: &[f32; 16], factor: f32) -> __m256i {
    let whole = |values| _mm256_cvtps_epi32(_mm256_mul_ps(values, _mm256_set1_ps(factor)));
    let [low, high] = bytemuck::cast(*values);
    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(whole(low), whole(high)))
}

/// Adds each row's whole sum, times its F16 scale and the input's.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub(super) fn add_scaled(sums: &mut [__m256; 2], whole: [__m256i; 2], scales: &Strip, input_scale: f32) {
    let [low, high] = bytemuck::cast(*scales);
    add_times(sums, whole, [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)], input_scale);
}

/// The same with scales that are widened already.
#[target_feature(enable = "avx2,fma")]
#[inline]
pub(super) fn add_times(sums: &mut [__m256; 2], whole: [__m256i; 2], scales: [__m256; 2], input_scale: f32) {
    for ((sum, whole), scales) in sums.iter_mut().zip(whole).zip(scales) {
        let scales = _mm256_mul_ps(scales, _mm256_set1_ps(input_scale));
        *sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(whole), scales, *sum);
    }
}

/// Asks for one of so many `parts` of a panel. A core that asks for too much at once stalls.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn prefetch<F: Format>(panel: Option<*const Strip>, part: usize, parts: usize) {
    let Some(panel) = panel else { return };
    let lines = (F::STRIPS * size_of::<Strip>()).div_ceil(CACHE_LINE * parts);
    let start = panel.cast::<[i8; CACHE_LINE]>().wrapping_add(part * lines);
    (0..lines).for_each(|line| _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(line).cast()));
}

/// The compiler would otherwise regroup long sums of integers, or take one after the other, and run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: it is no instruction at all.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// A loop that is always unrolled, so that its index is a constant and its sums stay in registers.
macro_rules! unrolled {
    ($index:ident in $count:tt $body:block) => {
        unrolled!(@$count $index $body)
    };
    (@2 $index:ident $body:block) => { unrolled!($index $body 0 1) };
    (@4 $index:ident $body:block) => { unrolled!($index $body 0 1 2 3) };
    (@8 $index:ident $body:block) => { unrolled!($index $body 0 1 2 3 4 5 6 7) };
    ($index:ident $body:block $($value:literal)*) => {
        $({
            let $index: usize = $value;
            $body
        })*
    };
}
pub(super) use unrolled;
