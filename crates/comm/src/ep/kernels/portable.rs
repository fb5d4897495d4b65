//! Vectors as plain arrays, for processors that have neither AVX2 nor NEON.

use std::array::from_fn;

use bytemuck::cast;

use super::{LANES, Lanes};

#[derive(Clone, Copy)]
pub(super) struct Portable([u32; LANES]);

impl Portable {
    fn zip(self, other: Self, operation: impl Fn(u32, u32) -> u32) -> Self {
        Self(from_fn(|lane| operation(self.0[lane], other.0[lane])))
    }
}

impl Lanes for Portable {
    fn splat(word: u32) -> Self {
        Self([word; LANES])
    }

    fn load(bytes: &[u8; 32]) -> Self {
        Self(cast(*bytes))
    }

    fn load_u16(bytes: &[u8; 16]) -> Self {
        Self(cast::<_, [u16; LANES]>(*bytes).map(u32::from))
    }

    fn load_u8(bytes: &[u8; 8]) -> Self {
        Self(bytes.map(u32::from))
    }

    fn to_bytes(self) -> [u8; 32] {
        cast(self.0)
    }

    fn pack_u16(vectors: [Self; 2]) -> [u8; 32] {
        cast(vectors.map(|vector| vector.0.map(|word| word as u16)))
    }

    fn pack_u8(vectors: [Self; 4]) -> [u8; 32] {
        cast(vectors.map(|vector| vector.0.map(|word| word as u8)))
    }

    fn and(self, other: Self) -> Self {
        self.zip(other, |a, b| a & b)
    }

    fn or(self, other: Self) -> Self {
        self.zip(other, |a, b| a | b)
    }

    fn add(self, other: Self) -> Self {
        self.zip(other, u32::wrapping_add)
    }

    fn shift_left<const BITS: i32>(self) -> Self {
        Self(self.0.map(|word| word << BITS))
    }

    fn shift_right<const BITS: i32>(self) -> Self {
        Self(self.0.map(|word| word >> BITS))
    }

    fn max(self, other: Self) -> Self {
        self.if_less(other, other, self)
    }

    fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(
            |lane| if (self.0[lane] as i32) < limit.0[lane] as i32 { then.0[lane] } else { otherwise.0[lane] },
        ))
    }

    fn add_f32(self, other: Self) -> Self {
        self.zip(other, |a, b| (f32::from_bits(a) + f32::from_bits(b)).to_bits())
    }

    fn multiply_f32(self, other: Self) -> Self {
        self.zip(other, |a, b| (f32::from_bits(a) * f32::from_bits(b)).to_bits())
    }
}
