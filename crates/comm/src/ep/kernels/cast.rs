//! Casts to and from FP8 E4M3, one group of channels at a time.

use super::{round_to_bf16, vectorized};
use crate::ep::Element;
use crate::ep::fp8::GROUP;

const LARGEST: f32 = 448.0;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const SMALLEST: f32 = 1.0 / 512.0;
const NAN_CODE: u32 = 0x7f;

/// The least magnitude that a group is scaled for.
const FLOOR: f32 = 1e-4;

/// The difference of the two exponent biases, in the place of E4M3's exponent.
const REBIAS: u32 = (127 - 7) << 3;

/// The last place of an F32 of this size is worth [`SMALLEST`], so adding it rounds to a subnormal's code.
const SUBNORMAL_ROUNDER: f32 = 16384.0;

const MAGNITUDE: u32 = 0x7fff_ffff;

vectorized! {
    /// Casts a whole group and returns its scale. Only finite values count towards that; the others become NaN.
    pub(in crate::ep) fn quantize_group(input: &[u8], element: Element, power_of_two: bool, out: &mut [u8; GROUP]) -> f32 {
        let mut values = [0.0; GROUP];
        match element {
            Element::F32 => {
                for (value, bytes) in values.iter_mut().zip(&input.as_chunks().0[..GROUP]) {
                    *value = f32::from_ne_bytes(*bytes);
                }
            }
            Element::Bf16 => {
                for (value, bytes) in values.iter_mut().zip(&input.as_chunks().0[..GROUP]) {
                    *value = f32::from_bits(u32::from(u16::from_ne_bytes(*bytes)) << 16);
                }
            }
        }
        let mut largest = FLOOR.to_bits();
        for value in values {
            let magnitude = value.to_bits() & MAGNITUDE;
            largest = largest.max(if magnitude < f32::INFINITY.to_bits() { magnitude } else { 0 });
        }
        let largest = f32::from_bits(largest);
        let (scale, factor) = if power_of_two {
            let scale = f32::from_bits(((largest / LARGEST).to_bits() + 0x7f_ffff) & !0x7f_ffff);
            (scale, 1.0 / scale)
        } else {
            (largest / LARGEST, LARGEST / largest)
        };
        for (code, value) in out.iter_mut().zip(values) {
            *code = encode(value * factor);
        }
        scale
    }
}

vectorized! {
    /// Writes a whole group.
    pub(in crate::ep) fn dequantize_group(codes: &[u8; GROUP], scale: f32, element: Element, out: &mut [u8]) {
        match element {
            Element::F32 => {
                for (bytes, &code) in out.as_chunks_mut().0[..GROUP].iter_mut().zip(codes) {
                    *bytes = (decode(code) * scale).to_ne_bytes();
                }
            }
            Element::Bf16 => {
                for (bytes, &code) in out.as_chunks_mut().0[..GROUP].iter_mut().zip(codes) {
                    *bytes = ((round_to_bf16(decode(code) * scale) >> 16) as u16).to_ne_bytes();
                }
            }
        }
    }
}

/// Rounds to nearest, ties to even. A finite value is at most a rounding error above [`LARGEST`].
#[inline(always)]
fn encode(value: f32) -> u8 {
    let (magnitude, bits) = (value.abs(), value.to_bits() & MAGNITUDE);
    let normal = (bits.wrapping_add(0x7_ffff).wrapping_add(bits >> 20 & 1) >> 20).wrapping_sub(REBIAS).min(NAN_CODE);
    let subnormal = (magnitude + SUBNORMAL_ROUNDER).to_bits().wrapping_sub(SUBNORMAL_ROUNDER.to_bits());
    (if magnitude < SMALLEST_NORMAL { subnormal } else { normal } | value.to_bits() >> 24 & 0x80) as u8
}

#[inline(always)]
fn decode(code: u8) -> f32 {
    let (sign, rest) = (u32::from(code & 0x80) << 24, u32::from(code & 0x7f));
    let finite = if rest < 8 { (rest as i32 as f32 * SMALLEST).to_bits() } else { rest.wrapping_add(REBIAS) << 20 };
    f32::from_bits(if rest == NAN_CODE { f32::NAN.to_bits() } else { finite } | sign)
}
