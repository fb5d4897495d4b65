//! Vectors in pairs of NEON registers.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::{Kernel, Lanes, with_instructions};

#[target_feature(enable = "neon")]
pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Neon>()
}

#[derive(Clone, Copy)]
struct Neon([uint32x4_t; 2]);

/// Applies an expression to each half of its operands.
macro_rules! halves {
    ($($name:ident = $vector:expr),* => $body:expr) => {
        Neon([{ $(let $name = $vector.0[0];)* $body }, { $(let $name = $vector.0[1];)* $body }])
    };
}

impl Lanes for Neon {
    #[inline(always)]
    fn load(bytes: &[u8; 32]) -> Self {
        Self(cast(*bytes))
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; 32] {
        cast(self.0)
    }

    with_instructions! {
        fn splat(word: u32) -> Self { Self([vdupq_n_u32(word); 2]) }
        fn load_u16(bytes: &[u8; 16]) -> Self {
            let values: uint16x8_t = cast(*bytes);
            Self([vmovl_u16(vget_low_u16(values)), vmovl_high_u16(values)])
        }
        fn load_u8(bytes: &[u8; 8]) -> Self { Self::load_u16(&cast(vmovl_u8(cast(*bytes)))) }
        fn pack_u16(vectors: [Self; 2]) -> [u8; 32] {
            let [Self([a, b]), Self([c, d])] = vectors;
            cast([vuzp1q_u16(cast(a), cast(b)), vuzp1q_u16(cast(c), cast(d))])
        }
        fn pack_u8(vectors: [Self; 4]) -> [u8; 32] {
            let [a, b]: [uint8x16_t; 2] = cast(Self::pack_u16([vectors[0], vectors[1]]));
            let [c, d]: [uint8x16_t; 2] = cast(Self::pack_u16([vectors[2], vectors[3]]));
            cast([vuzp1q_u8(a, b), vuzp1q_u8(c, d)])
        }
        fn and(self, other: Self) -> Self { halves!(a = self, b = other => vandq_u32(a, b)) }
        fn or(self, other: Self) -> Self { halves!(a = self, b = other => vorrq_u32(a, b)) }
        fn add(self, other: Self) -> Self { halves!(a = self, b = other => vaddq_u32(a, b)) }
        fn shift_left<const BITS: i32>(self) -> Self { halves!(a = self => vshlq_n_u32::<BITS>(a)) }
        fn shift_right<const BITS: i32>(self) -> Self { halves!(a = self => vshrq_n_u32::<BITS>(a)) }
        fn max(self, other: Self) -> Self { halves!(a = self, b = other => cast(vmaxq_s32(cast(a), cast(b)))) }
        fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
            halves!(a = self, b = limit, yes = then, no = otherwise => vbslq_u32(vcltq_s32(cast(a), cast(b)), yes, no))
        }
        fn add_f32(self, other: Self) -> Self { halves!(a = self, b = other => cast(vaddq_f32(cast(a), cast(b)))) }
        fn multiply_f32(self, other: Self) -> Self { halves!(a = self, b = other => cast(vmulq_f32(cast(a), cast(b)))) }
    }
}
