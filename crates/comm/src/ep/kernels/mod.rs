//! The arithmetic on rows.
//!
//! Each kernel is written once, on vectors of eight lanes. AVX2 or NEON supplies those where the processor has it, and
//! plain arrays otherwise. Nothing is fused or reordered, so all give the same bits.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod cast;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;
mod sum;

pub(super) use cast::{dequantize_group, quantize_group};
pub(super) use sum::{Addend, weighted_sum};

const LANES: usize = 8;
const MAGNITUDE: u32 = 0x7fff_ffff;
const INFINITY: u32 = f32::INFINITY.to_bits();

/// Eight words, which are integers or F32 as each operation takes them.
///
/// A type with this trait is used only through [`run`], which has checked that the processor has its instructions.
trait Lanes: Copy {
    fn splat(word: u32) -> Self;
    fn load(bytes: &[u8; 4 * LANES]) -> Self;
    fn load_u16(bytes: &[u8; 2 * LANES]) -> Self;
    fn load_u8(bytes: &[u8; LANES]) -> Self;
    fn to_bytes(self) -> [u8; 4 * LANES];
    /// The words must fit the narrower type.
    fn pack_u16(vectors: [Self; 2]) -> [u8; 4 * LANES];
    fn pack_u8(vectors: [Self; 4]) -> [u8; 4 * LANES];

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    /// Wraps around.
    fn add(self, other: Self) -> Self;
    fn shift_left<const BITS: i32>(self) -> Self;
    fn shift_right<const BITS: i32>(self) -> Self;
    /// Like `if_less`, it compares signed integers.
    fn max(self, other: Self) -> Self;
    fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self;

    fn add_f32(self, other: Self) -> Self;
    fn multiply_f32(self, other: Self) -> Self;

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(_address: *const u8) {}

    /// Rounds to the nearest BF16, ties to even, and leaves it in the upper half. The lower half is arbitrary.
    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        let rounded = self.add(Self::splat(0x7fff)).add(self.shift_right::<16>().and(Self::splat(1)));
        self.and(Self::splat(MAGNITUDE)).if_less(Self::splat(INFINITY + 1), rounded, Self::splat(f32::NAN.to_bits()))
    }
}

/// Defines methods of [`Lanes`] whose bodies need the instructions of their type and nothing else.
#[allow(unused_macros, reason = "some processors have only the plain arrays")]
macro_rules! with_instructions {
    ($(fn $name:ident $(<const $bits:ident: i32>)? ($($arguments:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $bits: i32>)? ($($arguments)*) -> $result {
            // SAFETY: the type is private and reached only through `run`, so the processor has its instructions.
            unsafe { $body }
        }
    )*};
}
#[allow(unused_imports, reason = "as above")]
use with_instructions;

/// Work that any kind of vector can do. All of it must be inlined, to be compiled for that kind's instructions.
trait Kernel {
    type Output;

    fn run<V: Lanes>(self) -> Self::Output;
}

/// Runs a kernel on the best vectors that the processor has.
fn run<K: Kernel>(kernel: K) -> K::Output {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::run(kernel) };
    }
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    if std::arch::is_aarch64_feature_detected!("neon") {
        // SAFETY: the processor has NEON.
        return unsafe { neon::run(kernel) };
    }
    kernel.run::<portable::Portable>()
}

/// Copies into memory that is far larger than the cache, without first reading what it overwrites.
pub(super) fn copy_past_cache(source: &[u8], out: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::copy_past_cache(source, out) };
    }
    // ARM cores notice a run of whole-line writes by themselves.
    out.copy_from_slice(source);
}

#[cfg(test)]
mod tests {
    use super::portable::Portable;
    use super::*;
    use crate::ep::Element;
    use crate::ep::fp8::GROUP;

    /// Any bits, but no NaN among the F32: which of two NaNs an addition keeps is not defined.
    fn noise(seed: usize, length: usize) -> Vec<u8> {
        let word = |index: usize| ((seed * length + index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
        let number = |index| Some(f32::from_bits(word(index) as u32)).filter(|value| !value.is_nan()).unwrap_or(0.0);
        (0..length).flat_map(|index| number(index).to_ne_bytes()).take(length).collect()
    }

    #[test]
    fn the_processors_vectors_and_plain_arrays_give_the_same_bits() {
        for (seed, element) in (1..600).flat_map(|seed| [(seed, Element::F32), (seed, Element::Bf16)]) {
            let rows = [0, 1, 2].map(|row| noise(3 * seed + row, 4 * seed));
            let addends = [(&rows[0][..], 0.7), (&rows[1][..], -1.0), (&rows[2][..], 1e-3)];
            let [mut best, mut plain] = [0, 1].map(|_| vec![0; 4 * seed]);
            run(sum::Sum { element, addends: &addends, out: &mut best });
            sum::Sum { element, addends: &addends, out: &mut plain }.run::<Portable>();
            assert_eq!(best, plain);

            let (input, power_of_two) = (&noise(seed, 4 * GROUP), seed % 2 == 0);
            let [mut best, mut plain] = [[0; GROUP]; 2];
            let scale = run(cast::Quantize { input, element, power_of_two, out: &mut best });
            let plain_scale = cast::Quantize { input, element, power_of_two, out: &mut plain }.run::<Portable>();
            assert_eq!((best, scale), (plain, plain_scale));

            let codes = input.first_chunk().unwrap();
            let [mut best, mut plain] = [[0; 4 * GROUP]; 2];
            run(cast::Dequantize { codes, scale: 0.3, element, out: &mut best });
            cast::Dequantize { codes, scale: 0.3, element, out: &mut plain }.run::<Portable>();
            assert_eq!(best, plain);
        }
    }

    #[test]
    fn a_copy_past_the_cache_takes_any_length_and_alignment() {
        for (offset, length) in (0..70).flat_map(|offset| [0, 1, 63, 64, 200, 1001].map(|length| (offset, length))) {
            let (source, mut out) = (noise(offset, length), vec![7; offset + length + 1]);
            copy_past_cache(&source, &mut out[offset..][..length]);
            assert_eq!(out, [&vec![7; offset][..], &source, &[7]].concat());
        }
    }
}
