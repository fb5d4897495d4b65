//! Vectors in AVX2 registers.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Kernel, Lanes, with_instructions};

#[target_feature(enable = "avx2")]
pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx2>()
}

#[target_feature(enable = "avx2")]
pub(super) fn copy_past_cache(source: &[u8], out: &mut [u8]) {
    const LINE: usize = 64;
    let head = out.as_ptr().align_offset(LINE).min(out.len());
    out[..head].copy_from_slice(&source[..head]);
    let ((lines, tail), (out_lines, out_tail)) = (source[head..].as_chunks(), out[head..].as_chunks_mut::<LINE>());
    for (line, out) in lines.iter().zip(out_lines) {
        let ([first, second], out) = (cast::<[u8; LINE], [__m256i; 2]>(*line), out.as_mut_ptr().cast::<__m256i>());
        // SAFETY: `out` is one aligned line, and the fence below comes before anything else touches it.
        unsafe {
            _mm256_stream_si256(out, first);
            _mm256_stream_si256(out.add(1), second);
        }
    }
    _mm_sfence();
    out_tail.copy_from_slice(tail);
}

#[derive(Clone, Copy)]
struct Avx2(__m256i);

impl Lanes for Avx2 {
    #[inline(always)]
    fn load(bytes: &[u8; 32]) -> Self {
        Self(cast(*bytes))
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; 32] {
        cast(self.0)
    }

    with_instructions! {
        fn splat(word: u32) -> Self { Self(_mm256_set1_epi32(word as i32)) }
        fn load_u16(bytes: &[u8; 16]) -> Self { Self(_mm256_cvtepu16_epi32(cast(*bytes))) }
        fn load_u8(bytes: &[u8; 8]) -> Self { Self(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(cast(*bytes)))) }
        // Packing works within each half of a register, so the pieces must be put back in order.
        fn pack_u16(vectors: [Self; 2]) -> [u8; 32] {
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(vectors[0].0, vectors[1].0)))
        }
        fn pack_u8(vectors: [Self; 4]) -> [u8; 32] {
            let [Self(a), Self(b), Self(c), Self(d)] = vectors;
            let packed = _mm256_packus_epi16(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
            cast(_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn and(self, other: Self) -> Self { Self(_mm256_and_si256(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm256_or_si256(self.0, other.0)) }
        fn add(self, other: Self) -> Self { Self(_mm256_add_epi32(self.0, other.0)) }
        fn shift_left<const BITS: i32>(self) -> Self { Self(_mm256_slli_epi32::<BITS>(self.0)) }
        fn shift_right<const BITS: i32>(self) -> Self { Self(_mm256_srli_epi32::<BITS>(self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_epi32(self.0, other.0)) }
        fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_epi8(otherwise.0, then.0, _mm256_cmpgt_epi32(limit.0, self.0)))
        }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn add_f32(self, other: Self) -> Self { Self(cast(_mm256_add_ps(cast(self.0), cast(other.0)))) }
        fn multiply_f32(self, other: Self) -> Self { Self(cast(_mm256_mul_ps(cast(self.0), cast(other.0)))) }
    }
}
