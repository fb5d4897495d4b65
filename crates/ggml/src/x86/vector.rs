//! Vectors of floats in either width. A lane's result does not depend on the width.

use bytemuck::Pod;
use std::arch::x86_64::*;
use std::f32::consts::{LN_2, LOG2_E};

/// Its functions are unsafe only in that they need their instructions.
pub(super) trait Vector: Pod {
    const LANES: usize = size_of::<Self>() / size_of::<f32>();

    /// Runs `work`, compiled for these instructions.
    unsafe fn compiled(work: impl FnOnce());
    unsafe fn all(value: f32) -> Self;
    /// From as many F16 values as it has lanes.
    unsafe fn from_halves(halves: &[u16]) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn minus(self, other: Self) -> Self;
    unsafe fn times(self, other: Self) -> Self;
    unsafe fn over(self, other: Self) -> Self;
    /// `negative` where this has its sign bit, and else `other`.
    unsafe fn by_sign(self, negative: Self, other: Self) -> Self;
    /// `other` if either is no number.
    unsafe fn larger(self, other: Self) -> Self;
    unsafe fn add_product(self, first: Self, second: Self) -> Self;
    /// The nearest whole number.
    unsafe fn rounded(self) -> Self;
    /// This times two to a whole power, but zero where `exponent` is below `least`.
    unsafe fn shifted(self, twos: Self, exponent: Self, least: Self) -> Self;

    /// For exponents up to zero. Results too small to matter are zero, since subnormal numbers are slow.
    #[inline(always)]
    unsafe fn exp(self) -> Self {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let twos = self.times(Self::all(LOG2_E)).rounded();
            let (rest, mut series) = (self.add_product(twos, Self::all(-LN_2)), Self::all(1.0 / 720.0));
            for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
                series = Self::all(term).add_product(series, rest);
            }
            series.shifted(twos, self, Self::all(-60.0))
        }
    }

    #[inline(always)]
    unsafe fn silu(self) -> Self {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let odds = self.by_sign(self, Self::all(0.0).minus(self)).exp();
            self.by_sign(self.times(odds), self).over(odds.plus(Self::all(1.0)))
        }
    }
}

/// Gives each function the instructions of its type.
macro_rules! needing {
    ($features:literal: $(fn $name:ident $arguments:tt $body:block)*) => {
        $(
            #[target_feature(enable = $features)]
            #[inline]
            unsafe fn $name $arguments -> Self $body
        )*
    };
}
pub(super) use needing;

impl Vector for __m256 {
    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline(never)]
    unsafe fn compiled(work: impl FnOnce()) {
        work()
    }

    needing! { "avx2,fma,f16c":
        fn all(value: f32) { _mm256_set1_ps(value) }
        fn from_halves(halves: &[u16]) { _mm256_cvtph_ps(bytemuck::cast(halves.as_chunks::<8>().0[0])) }
        fn plus(self, other: Self) { _mm256_add_ps(self, other) }
        fn minus(self, other: Self) { _mm256_sub_ps(self, other) }
        fn times(self, other: Self) { _mm256_mul_ps(self, other) }
        fn over(self, other: Self) { _mm256_div_ps(self, other) }
        fn by_sign(self, negative: Self, other: Self) { _mm256_blendv_ps(other, negative, self) }
        fn larger(self, other: Self) { _mm256_max_ps(self, other) }
        fn add_product(self, first: Self, second: Self) { _mm256_fmadd_ps(first, second, self) }
        fn rounded(self) { _mm256_cvtepi32_ps(_mm256_cvtps_epi32(self)) }
        fn shifted(self, twos: Self, exponent: Self, least: Self) {
            let power = _mm256_slli_epi32::<23>(_mm256_add_epi32(_mm256_cvtps_epi32(twos), _mm256_set1_epi32(127)));
            _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(exponent, least), _mm256_mul_ps(self, bytemuck::cast(power)))
        }
    }
}

impl Vector for __m512 {
    #[target_feature(enable = "avx512f,avx512bw")]
    #[inline(never)]
    unsafe fn compiled(work: impl FnOnce()) {
        work()
    }

    needing! { "avx512f":
        fn all(value: f32) { _mm512_set1_ps(value) }
        fn from_halves(halves: &[u16]) { _mm512_cvtph_ps(bytemuck::cast(halves.as_chunks::<16>().0[0])) }
        fn plus(self, other: Self) { _mm512_add_ps(self, other) }
        fn minus(self, other: Self) { _mm512_sub_ps(self, other) }
        fn times(self, other: Self) { _mm512_mul_ps(self, other) }
        fn over(self, other: Self) { _mm512_div_ps(self, other) }
        fn by_sign(self, negative: Self, other: Self) {
            _mm512_mask_blend_ps(_mm512_cmplt_epi32_mask(bytemuck::cast(self), _mm512_setzero_si512()), other, negative)
        }
        fn larger(self, other: Self) { _mm512_max_ps(self, other) }
        fn add_product(self, first: Self, second: Self) { _mm512_fmadd_ps(first, second, self) }
        fn rounded(self) { _mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(self) }
        fn shifted(self, twos: Self, exponent: Self, least: Self) {
            _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(exponent, least), self, twos)
        }
    }
}
