//! FP8 E4M3 with one scale for every 128 channels of a row, as DeepEP has it: value ≈ code × scale.

use super::Element;
use super::kernels::{dequantize_group, quantize_group};
use crate::error::{exact_length, in_range, whole_units};
use crate::{Error, MAX_MESSAGE_BYTES};

/// The channels that share a scale. The last group of a row may be shorter.
pub const GROUP: usize = 128;

/// How a group's scale is chosen and stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// An F32: the group's largest magnitude, at least 1e-4, over 448.
    Exact,
    /// That, raised to a power of two.
    PowerOfTwo,
    /// The exponent byte of that power. A row's bytes are padded with zeros to a multiple of 4.
    Ue8m0,
}

impl Scale {
    /// The size of one row's scales.
    pub fn row_bytes(self, hidden: usize) -> usize {
        match self {
            Self::Exact | Self::PowerOfTwo => 4 * hidden.div_ceil(GROUP),
            Self::Ue8m0 => hidden.div_ceil(GROUP).next_multiple_of(4),
        }
    }
}

/// Casts rows of `hidden` elements. Infinities become NaN, and neither harms the rest of its group.
pub fn quantize(
    input: &[u8],
    element: Element,
    hidden: usize,
    scale: Scale,
    data: &mut [u8],
    scales: &mut [u8],
) -> Result<(), Error> {
    check(input.len(), element, hidden, scale, data.len(), scales.len())?;
    scales.fill(0);
    let rows = input.chunks(hidden * element.bytes()).zip(data.chunks_mut(hidden));
    for ((input, data), scales) in rows.zip(scales.chunks_mut(scale.row_bytes(hidden))) {
        for (group, (input, data)) in input.chunks(GROUP * element.bytes()).zip(data.chunks_mut(GROUP)).enumerate() {
            let value = if let Some(data) = data.as_mut_array() {
                quantize_group(input, element, scale != Scale::Exact, data)
            } else {
                let (mut padded, mut codes) = ([0; 4 * GROUP], [0; GROUP]);
                padded[..input.len()].copy_from_slice(input);
                let value = quantize_group(&padded, element, scale != Scale::Exact, &mut codes);
                data.copy_from_slice(&codes[..data.len()]);
                value
            };
            match scale {
                Scale::Exact | Scale::PowerOfTwo => scales.as_chunks_mut().0[group] = value.to_ne_bytes(),
                Scale::Ue8m0 => scales[group] = (value.to_bits() >> 23) as u8,
            }
        }
    }
    Ok(())
}

/// Undoes [`quantize`].
pub fn dequantize(
    data: &[u8],
    scales: &[u8],
    scale: Scale,
    hidden: usize,
    element: Element,
    out: &mut [u8],
) -> Result<(), Error> {
    check(out.len(), element, hidden, scale, data.len(), scales.len())?;
    let rows = out.chunks_mut(hidden * element.bytes()).zip(data.chunks(hidden));
    for ((out, data), scales) in rows.zip(scales.chunks(scale.row_bytes(hidden))) {
        for (group, (out, data)) in out.chunks_mut(GROUP * element.bytes()).zip(data.chunks(GROUP)).enumerate() {
            let value = match scale {
                Scale::Exact | Scale::PowerOfTwo => f32::from_ne_bytes(scales.as_chunks().0[group]),
                Scale::Ue8m0 => f32::from_bits(u32::from(scales[group]) << 23),
            };
            if let Some(data) = data.as_array() {
                dequantize_group(data, value, element, out);
            } else {
                let (mut codes, mut padded) = ([0; GROUP], [0; 4 * GROUP]);
                codes[..data.len()].copy_from_slice(data);
                dequantize_group(&codes, value, element, &mut padded);
                out.copy_from_slice(&padded[..out.len()]);
            }
        }
    }
    Ok(())
}

fn check(wide: usize, element: Element, hidden: usize, scale: Scale, data: usize, scales: usize) -> Result<(), Error> {
    in_range("the hidden size", hidden, 1, MAX_MESSAGE_BYTES)?;
    let rows = whole_units("the size of the rows in bytes", wide, hidden * element.bytes())?;
    exact_length("the FP8 data", data, rows * hidden)?;
    exact_length("the scales in bytes", scales, rows * scale.row_bytes(hidden))
}
