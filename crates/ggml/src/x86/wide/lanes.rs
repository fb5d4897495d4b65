//! Sixteen lanes of 32 bits, one for each row of a group, in each set of instructions that can add products of bytes.

use crate::interleaved::GROUP_ROWS;
use crate::own_kernels::format::{self, Strip, unpacked_halves};
use crate::own_kernels::vector::needing;
use bytemuck::{Pod, cast};
use std::arch::x86_64::*;

/// A lane holds an integer, a float or four bytes. Its functions are unsafe only in that they need their instructions.
pub(in super::super) trait Lanes: Pod {
    /// As in `Format`.
    const TILE_INPUTS: usize;
    const IS_UNPACKED: bool;
    /// So many groups of expanded weights share one reading of the inputs, as registers allow: 1 or 2.
    const TILE_GROUPS: usize = 2;

    /// Runs `work`, compiled for these instructions.
    unsafe fn compiled(work: impl FnOnce());

    unsafe fn all(word: u32) -> Self;
    /// Each row's two bytes, and zeros above them.
    unsafe fn widened(strip: &Strip) -> Self;
    /// Each row's four bytes.
    unsafe fn joined(strips: &[Strip; 2]) -> Self;
    /// Each row's F16 value.
    unsafe fn halves(strip: &Strip) -> Self;

    unsafe fn and(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    unsafe fn up(self, bits: usize) -> Self;
    unsafe fn down(self, bits: usize) -> Self;
    unsafe fn times_whole(self, other: Self) -> Self;
    /// Replaces each byte, which is below 16, by its entry.
    unsafe fn look_up(self, table: [i8; 16]) -> Self;
    /// Adds the four products of bytes.
    unsafe fn add_bytes(self, unsigned: Self, signed: Self) -> Self;
    /// As `format::in_order`.
    unsafe fn in_order(self) -> Self;

    unsafe fn to_float(self) -> Self;
    unsafe fn times(self, other: Self) -> Self;
    /// Adds a product of floats, and rounds once.
    unsafe fn add_product(self, first: Self, second: Self) -> Self;
}

pub(in super::super) trait Bf16Lanes: Lanes {
    unsafe fn compiled_for_bf16(work: impl FnOnce());
    /// Adds the two products of BF16 values.
    unsafe fn add_bf16(self, first: Self, second: Self) -> Self;
}

/// AVX-512 with VNNI.
pub(in super::super) type Avx512 = __m512i;

impl Lanes for Avx512 {
    /// Eight sums under way hide the latency of two multipliers.
    const TILE_INPUTS: usize = 8;
    const IS_UNPACKED: bool = false;

    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    #[inline(never)]
    unsafe fn compiled(work: impl FnOnce()) {
        work()
    }

    needing! { "avx512f,avx512bw,avx512vnni":
        fn all(word: u32) { _mm512_set1_epi32(word as i32) }
        fn widened(strip: &Strip) { _mm512_cvtepu16_epi32(cast(*strip)) }
        fn joined(strips: &[Strip; 2]) {
            let in_turns: [u16; 32] = std::array::from_fn(|at| (at / 2 + at % 2 * GROUP_ROWS) as u16);
            _mm512_permutexvar_epi16(cast(in_turns), cast(*strips))
        }
        fn halves(strip: &Strip) { cast(_mm512_cvtph_ps(cast(*strip))) }
        fn and(self, other: Self) { _mm512_and_si512(self, other) }
        fn xor(self, other: Self) { _mm512_xor_si512(self, other) }
        fn up(self, bits: usize) { _mm512_sllv_epi32(self, _mm512_set1_epi32(bits as i32)) }
        fn down(self, bits: usize) { _mm512_srlv_epi32(self, _mm512_set1_epi32(bits as i32)) }
        fn times_whole(self, other: Self) { _mm512_mullo_epi32(self, other) }
        fn look_up(self, table: [i8; 16]) { _mm512_shuffle_epi8(cast([table; 4]), self) }
        fn add_bytes(self, unsigned: Self, signed: Self) { _mm512_dpbusd_epi32(self, unsigned, signed) }
        fn in_order(self) {
            let mut sum = self;
            // SAFETY: it is no instruction at all.
            unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
        fn to_float(self) { cast(_mm512_cvtepi32_ps(self)) }
        fn times(self, other: Self) { cast(_mm512_mul_ps(cast(self), cast(other))) }
        fn add_product(self, first: Self, second: Self) { cast(_mm512_fmadd_ps(cast(first), cast(second), cast(self))) }
    }
}

impl Bf16Lanes for Avx512 {
    #[target_feature(enable = "avx512f,avx512bw,avx512vnni,avx512bf16")]
    #[inline(never)]
    unsafe fn compiled_for_bf16(work: impl FnOnce()) {
        work()
    }

    needing! { "avx512f,avx512bf16":
        fn add_bf16(self, first: Self, second: Self) { cast(_mm512_dpbf16_ps(cast(self), cast(first), cast(second))) }
    }
}

/// Two registers of 256 bits.
pub(in super::super) type AvxVnni = [__m256i; 2];

/// The same for both registers, on whatever type the instruction takes.
macro_rules! both {
    ($instruction:ident($($operand:expr),*)) => {
        [cast($instruction($(cast($operand[0])),*)), cast($instruction($(cast($operand[1])),*))]
    };
}

impl Lanes for AvxVnni {
    const TILE_INPUTS: usize = 4;
    const IS_UNPACKED: bool = true;
    const TILE_GROUPS: usize = 1;

    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    #[inline(never)]
    unsafe fn compiled(work: impl FnOnce()) {
        work()
    }

    needing! { "avx2,fma,f16c,avxvnni":
        fn all(word: u32) { [_mm256_set1_epi32(word as i32); 2] }
        fn widened(strip: &Strip) {
            let (words, zeros) = (cast(*strip), _mm256_setzero_si256());
            [_mm256_unpacklo_epi16(words, zeros), _mm256_unpackhi_epi16(words, zeros)]
        }
        fn joined(strips: &[Strip; 2]) {
            let [low, high] = cast(*strips);
            [_mm256_unpacklo_epi16(low, high), _mm256_unpackhi_epi16(low, high)]
        }
        fn halves(strip: &Strip) { cast(unpacked_halves(strip)) }
        fn and(self, other: Self) { both!(_mm256_and_si256(self, other)) }
        fn xor(self, other: Self) { both!(_mm256_xor_si256(self, other)) }
        fn up(self, bits: usize) { both!(_mm256_sllv_epi32(self, [_mm256_set1_epi32(bits as i32); 2])) }
        fn down(self, bits: usize) { both!(_mm256_srlv_epi32(self, [_mm256_set1_epi32(bits as i32); 2])) }
        fn times_whole(self, other: Self) { both!(_mm256_mullo_epi32(self, other)) }
        fn look_up(self, table: [i8; 16]) { [format::look_up(table, self[0]), format::look_up(table, self[1])] }
        fn add_bytes(self, unsigned: Self, signed: Self) { both!(_mm256_dpbusd_avx_epi32(self, unsigned, signed)) }
        fn in_order(self) { [format::in_order(self[0]), format::in_order(self[1])] }
        fn to_float(self) { both!(_mm256_cvtepi32_ps(self)) }
        fn times(self, other: Self) { both!(_mm256_mul_ps(self, other)) }
        fn add_product(self, first: Self, second: Self) { both!(_mm256_fmadd_ps(first, second, self)) }
    }
}
