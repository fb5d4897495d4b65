//! Floats in about half their bytes: each block is an `f32` scale and 16-bit integers. Unlike F16 that cannot overflow.

/// Values are rounded to one part in 65,534 of the largest of so many.
pub const ROUNDED_BLOCK: usize = 32;
const BLOCK_BYTES: usize = size_of::<f32>() + 2 * ROUNDED_BLOCK;
/// Added to a float, it leaves the nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

type Block = [f32; ROUNDED_BLOCK];

pub(crate) fn size(blocks: usize) -> usize {
    blocks * BLOCK_BYTES
}

/// Replaces `bytes`. A value that is not finite makes its whole block so.
pub(crate) fn pack(blocks: &[Block], bytes: &mut Vec<u8>) {
    bytes.clear();
    for block in blocks {
        let mut packed = [0; BLOCK_BYTES];
        // Compared as bits, a NaN is the largest.
        let largest = f32::from_bits(block.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
        let (factor, (scale, integers)) = (f32::from(i16::MAX) / largest, packed.split_at_mut(size_of::<f32>()));
        scale.copy_from_slice(&(largest / f32::from(i16::MAX)).to_ne_bytes());
        for (integer, value) in integers.as_chunks_mut().0.iter_mut().zip(block) {
            *integer = ((value * factor + ROUNDER).to_bits() as i16).to_ne_bytes();
        }
        bytes.extend_from_slice(&packed);
    }
}

/// Replaces `sums` by the sum of the parts in their order. Each must have as many blocks.
pub(crate) fn sum(sums: &mut [Block], parts: &[&[u8]]) {
    for (index, sums) in sums.iter_mut().enumerate() {
        let mut total = [0.0; ROUNDED_BLOCK];
        for part in parts {
            let [a, b, c, d, integers @ ..] = &part.as_chunks::<BLOCK_BYTES>().0[index];
            let scale = f32::from_ne_bytes([*a, *b, *c, *d]);
            for (total, integer) in total.iter_mut().zip(integers.as_chunks().0) {
                *total += scale * f32::from(i16::from_ne_bytes(*integer));
            }
        }
        for (sum, total) in sums.iter_mut().zip(total) {
            // The bits of a NaN depend on the processor.
            *sum = if total.is_finite() { total } else { f32::NAN };
        }
    }
}
