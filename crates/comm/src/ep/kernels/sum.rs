//! Weighted sums of rows, accumulated in F32.

use super::{round_to_bf16, vectorized};
use crate::ep::Element;
use crate::ep::outputs::Addend;

/// The sums of a block stay in registers while every addend passes.
const WORDS: usize = 32;
const BLOCK_BYTES: usize = 4 * WORDS;

type Block = [u8; BLOCK_BYTES];

/// Adds rows as long as `out` in their order, after removing those whose weight is 0.
pub(in crate::ep) fn weighted_sum(element: Element, addends: &mut Vec<Addend<'_>>, out: &mut [u8]) {
    addends.retain(|(_, weight)| *weight != 0.0);
    match (&addends[..], element) {
        ([(row, 1.0)], _) => out.copy_from_slice(row),
        (_, Element::F32) => sum_f32(addends, out),
        (_, Element::Bf16) => sum_bf16(addends, out),
    }
}

vectorized! {
    fn sum_f32(addends: &[Addend<'_>], out: &mut [u8]) {
        sum::<F32Sums>(addends, out);
    }
}

vectorized! {
    fn sum_bf16(addends: &[Addend<'_>], out: &mut [u8]) {
        sum::<Bf16Sums>(addends, out);
    }
}

trait Sums: Default {
    fn add(&mut self, block: &Block, weight: f32);
    fn store(&self, block: &mut Block);
}

#[inline(always)]
fn sum<S: Sums>(addends: &[Addend<'_>], out: &mut [u8]) {
    let (blocks, tail) = out.as_chunks_mut::<BLOCK_BYTES>();
    for (index, block) in blocks.iter_mut().enumerate() {
        let mut sums = S::default();
        for &(row, weight) in addends {
            sums.add(&row.as_chunks().0[index], weight);
        }
        sums.store(block);
    }
    if !tail.is_empty() {
        let (mut sums, mut padded) = (S::default(), [0; BLOCK_BYTES]);
        for &(row, weight) in addends {
            padded[..tail.len()].copy_from_slice(row.as_chunks::<BLOCK_BYTES>().1);
            sums.add(&padded, weight);
        }
        sums.store(&mut padded);
        tail.copy_from_slice(&padded[..tail.len()]);
    }
}

#[derive(Default)]
struct F32Sums([f32; WORDS]);

impl Sums for F32Sums {
    #[inline(always)]
    fn add(&mut self, block: &Block, weight: f32) {
        for (sum, word) in self.0.iter_mut().zip(block.as_chunks().0) {
            *sum += weight * f32::from_ne_bytes(*word);
        }
    }

    #[inline(always)]
    fn store(&self, block: &mut Block) {
        for (sum, word) in self.0.iter().zip(block.as_chunks_mut().0) {
            *word = sum.to_ne_bytes();
        }
    }
}

/// Each 32-bit word holds two values. Summing its halves apart takes shifts and masks, but no shuffles.
#[derive(Default)]
struct Bf16Sums {
    low: [f32; WORDS],
    high: [f32; WORDS],
}

const HIGH_HALF: u32 = 0xffff_0000;

impl Sums for Bf16Sums {
    #[inline(always)]
    fn add(&mut self, block: &Block, weight: f32) {
        let words = block.as_chunks().0;
        for (sum, word) in self.low.iter_mut().zip(words) {
            *sum += weight * f32::from_bits(u32::from_ne_bytes(*word) << 16);
        }
        for (sum, word) in self.high.iter_mut().zip(words) {
            *sum += weight * f32::from_bits(u32::from_ne_bytes(*word) & HIGH_HALF);
        }
    }

    #[inline(always)]
    fn store(&self, block: &mut Block) {
        for ((low, high), word) in self.low.iter().zip(&self.high).zip(block.as_chunks_mut().0) {
            *word = (round_to_bf16(*low) >> 16 | round_to_bf16(*high) & HIGH_HALF).to_ne_bytes();
        }
    }
}
