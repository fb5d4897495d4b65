//! Casts to and from FP8 E4M3, one group of channels at a time.

use super::{INFINITY, Kernel, LANES, Lanes, MAGNITUDE, run};
use crate::ep::Element;
use crate::ep::fp8::GROUP;

const VECTORS: usize = GROUP / LANES;

const LARGEST: f32 = 448.0;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const FIRST_NORMAL_CODE: u32 = 8;
const NAN_CODE: u32 = 0x7f;
const SIGN_OF_CODE: u32 = 0x80;

/// The least magnitude that a group is scaled for.
const FLOOR: f32 = 1e-4;

/// The difference of the two exponent biases, in the place of E4M3's exponent.
const REBIAS: u32 = (127 - 7) << 3;

/// The last place of an F32 of this size is worth the smallest subnormal, so a sum with it ends in a subnormal's code.
const SUBNORMAL_BASE: f32 = 16384.0;

/// Casts a whole group and returns its scale. Only finite values count towards that; the others become NaN.
pub(in crate::ep) fn quantize_group(input: &[u8], element: Element, power_of_two: bool, out: &mut [u8; GROUP]) -> f32 {
    run(Quantize { input, element, power_of_two, out })
}

/// Writes a whole group.
pub(in crate::ep) fn dequantize_group(codes: &[u8; GROUP], scale: f32, element: Element, out: &mut [u8]) {
    run(Dequantize { codes, scale, element, out });
}

pub(super) struct Quantize<'a> {
    pub input: &'a [u8],
    pub element: Element,
    pub power_of_two: bool,
    pub out: &'a mut [u8; GROUP],
}

impl Kernel for Quantize<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<V: Lanes>(self) -> f32 {
        let (mut values, mut largest) = ([V::splat(0); VECTORS], V::splat(FLOOR.to_bits()));
        for (index, value) in values.iter_mut().enumerate() {
            *value = match self.element {
                Element::F32 => V::load(&self.input.as_chunks().0[index]),
                Element::Bf16 => V::load_u16(&self.input.as_chunks().0[index]).shift_left::<16>(),
            };
            let magnitude = value.and(V::splat(MAGNITUDE));
            largest = largest.max(magnitude.if_less(V::splat(INFINITY), magnitude, V::splat(0)));
        }
        let largest =
            f32::from_bits(bytemuck::cast::<_, [u32; LANES]>(largest.to_bytes()).into_iter().fold(0, u32::max));
        let (scale, factor) = if self.power_of_two {
            let scale = f32::from_bits(((largest / LARGEST).to_bits() + 0x7f_ffff) & !0x7f_ffff);
            (scale, 1.0 / scale)
        } else {
            (largest / LARGEST, LARGEST / largest)
        };
        let factor = V::splat(factor.to_bits());
        for (out, &[a, b, c, d]) in self.out.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
            *out = V::pack_u8([encode(a, factor), encode(b, factor), encode(c, factor), encode(d, factor)]);
        }
        scale
    }
}

pub(super) struct Dequantize<'a> {
    pub codes: &'a [u8; GROUP],
    pub scale: f32,
    pub element: Element,
    pub out: &'a mut [u8],
}

impl Kernel for Dequantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (scale, codes, out) =
            (V::splat(self.scale.to_bits()), self.codes.as_chunks().0, self.out.as_chunks_mut().0);
        for (index, [first, second]) in codes.as_chunks().0.iter().enumerate() {
            let (first, second) = (decode(first, scale), decode(second, scale));
            match self.element {
                Element::F32 => (out[2 * index], out[2 * index + 1]) = (first.to_bytes(), second.to_bytes()),
                Element::Bf16 => {
                    let (first, second) = (first.round_to_bf16(), second.round_to_bf16());
                    out[index] = V::pack_u16([first.shift_right::<16>(), second.shift_right::<16>()]);
                }
            }
        }
    }
}

/// Scales, and rounds to nearest with ties to even. A finite result is at most a rounding error above [`LARGEST`].
#[inline(always)]
fn encode<V: Lanes>(value: V, factor: V) -> V {
    let magnitude = value.multiply_f32(factor).and(V::splat(MAGNITUDE));
    let rounded = magnitude.add(V::splat(0x7_ffff)).add(magnitude.shift_right::<20>().and(V::splat(1)));
    let normal = rounded.shift_right::<20>().add(V::splat(REBIAS.wrapping_neg()));
    let normal = normal.if_less(V::splat(NAN_CODE), normal, V::splat(NAN_CODE));
    let subnormal = magnitude.add_f32(V::splat(SUBNORMAL_BASE.to_bits())).and(V::splat(NAN_CODE));
    let code = magnitude.if_less(V::splat(SMALLEST_NORMAL.to_bits()), subnormal, normal);
    code.or(value.shift_right::<24>().and(V::splat(SIGN_OF_CODE)))
}

#[inline(always)]
fn decode<V: Lanes>(codes: &[u8; LANES], scale: V) -> V {
    let codes = V::load_u8(codes);
    let rest = codes.and(V::splat(NAN_CODE));
    let subnormal = rest.or(V::splat(SUBNORMAL_BASE.to_bits())).add_f32(V::splat((-SUBNORMAL_BASE).to_bits()));
    let finite = rest.if_less(V::splat(FIRST_NORMAL_CODE), subnormal, rest.add(V::splat(REBIAS)).shift_left::<20>());
    let magnitude = rest.if_less(V::splat(NAN_CODE), finite, V::splat(f32::NAN.to_bits()));
    magnitude.or(codes.and(V::splat(SIGN_OF_CODE)).shift_left::<24>()).multiply_f32(scale)
}
