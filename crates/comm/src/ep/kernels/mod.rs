//! The arithmetic on rows.
//!
//! Each kernel is written once, without branches and on blocks of a fixed size, so that the compiler vectorizes it. It
//! is compiled for the baseline of the target, which on 64-bit ARM has NEON, and on x86-64 again for AVX2, which is
//! chosen at run time. Nothing is fused or reordered, so all give the same bits.

mod cast;
mod sum;

pub(super) use cast::{dequantize_group, quantize_group};
pub(super) use sum::weighted_sum;

/// Defines a function that runs its body with the widest vectors that the processor has.
macro_rules! vectorized {
    ($(#[$attribute:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        $(#[$attribute])*
        #[allow(unsafe_code)]
        $visibility fn $name($($argument: $type),*) $(-> $result)? {
            #[inline(always)]
            fn portable($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                #[target_feature(enable = "avx2")]
                fn with_avx2($($argument: $type),*) $(-> $result)? {
                    portable($($argument),*)
                }
                // SAFETY: the processor has just been found to have AVX2.
                return unsafe { with_avx2($($argument),*) };
            }
            portable($($argument),*)
        }
    };
}
use vectorized;

/// Rounds to the nearest BF16, ties to even, and leaves it in the upper half. The lower half is arbitrary.
#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { f32::NAN.to_bits() } else { bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1) }
}
