//! Weighted sums of rows, accumulated in F32.

use super::{Kernel, LANES, Lanes, run};
use crate::ep::Element;

/// A row and the factor that it enters a sum with.
pub(in crate::ep) type Addend<'a> = (&'a [u8], f32);

/// The sums of a block stay in registers while every addend passes.
const VECTORS: usize = 4;
const BLOCK_BYTES: usize = 4 * LANES * VECTORS;

/// How far ahead rows are asked for. The processor's own prefetching stops at the end of each page.
const PREFETCH_BYTES: usize = 2048;

type Block = [u8; BLOCK_BYTES];

/// Adds rows as long as `out` in their order, after removing those whose weight is 0.
pub(in crate::ep) fn weighted_sum(element: Element, addends: &mut Vec<Addend<'_>>, out: &mut [u8]) {
    addends.retain(|(_, weight)| *weight != 0.0);
    match addends[..] {
        [(row, 1.0)] => out.copy_from_slice(row),
        _ => run(Sum { element, addends, out }),
    }
}

pub(super) struct Sum<'a> {
    pub element: Element,
    pub addends: &'a [Addend<'a>],
    pub out: &'a mut [u8],
}

impl Kernel for Sum<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        match self.element {
            Element::F32 => sum::<V, F32Sums<V>>(self.addends, self.out),
            Element::Bf16 => sum::<V, Bf16Sums<V>>(self.addends, self.out),
        }
    }
}

/// The running sums of one vector's worth of bytes.
trait Sums<V>: Copy {
    fn zero() -> Self;
    fn add(self, words: V, weight: V) -> Self;
    fn words(self) -> V;
}

#[inline(always)]
fn sum<V: Lanes, S: Sums<V>>(addends: &[Addend<'_>], out: &mut [u8]) {
    let (blocks, tail) = out.as_chunks_mut::<BLOCK_BYTES>();
    for (index, block) in blocks.iter_mut().enumerate() {
        let mut sums = [S::zero(); VECTORS];
        for &(row, weight) in addends {
            let block = &row.as_chunks().0[index];
            V::prefetch(block.as_ptr().wrapping_add(PREFETCH_BYTES));
            V::prefetch(block.as_ptr().wrapping_add(PREFETCH_BYTES + BLOCK_BYTES / 2));
            add_block(&mut sums, block, weight);
        }
        store_block(sums, block);
    }
    if !tail.is_empty() {
        let (mut sums, mut padded) = ([S::zero(); VECTORS], [0; BLOCK_BYTES]);
        for &(row, weight) in addends {
            padded[..tail.len()].copy_from_slice(row.as_chunks::<BLOCK_BYTES>().1);
            add_block(&mut sums, &padded, weight);
        }
        store_block(sums, &mut padded);
        tail.copy_from_slice(&padded[..tail.len()]);
    }
}

#[inline(always)]
fn add_block<V: Lanes, S: Sums<V>>(sums: &mut [S; VECTORS], block: &Block, weight: f32) {
    for (sum, bytes) in sums.iter_mut().zip(block.as_chunks().0) {
        *sum = sum.add(V::load(bytes), V::splat(weight.to_bits()));
    }
}

#[inline(always)]
fn store_block<V: Lanes, S: Sums<V>>(sums: [S; VECTORS], block: &mut Block) {
    for (sum, bytes) in sums.iter().zip(block.as_chunks_mut().0) {
        *bytes = sum.words().to_bytes();
    }
}

#[derive(Clone, Copy)]
struct F32Sums<V>(V);

impl<V: Lanes> Sums<V> for F32Sums<V> {
    #[inline(always)]
    fn zero() -> Self {
        Self(V::splat(0))
    }

    #[inline(always)]
    fn add(self, words: V, weight: V) -> Self {
        Self(self.0.add_f32(words.multiply_f32(weight)))
    }

    #[inline(always)]
    fn words(self) -> V {
        self.0
    }
}

/// Each word holds two values. Summing its halves apart takes shifts and masks, but no shuffles.
#[derive(Clone, Copy)]
struct Bf16Sums<V> {
    low: F32Sums<V>,
    high: F32Sums<V>,
}

const HIGH_HALF: u32 = 0xffff_0000;

impl<V: Lanes> Sums<V> for Bf16Sums<V> {
    #[inline(always)]
    fn zero() -> Self {
        Self { low: F32Sums::zero(), high: F32Sums::zero() }
    }

    #[inline(always)]
    fn add(self, words: V, weight: V) -> Self {
        let (low, high) = (words.shift_left::<16>(), words.and(V::splat(HIGH_HALF)));
        Self { low: self.low.add(low, weight), high: self.high.add(high, weight) }
    }

    #[inline(always)]
    fn words(self) -> V {
        self.low.0.round_to_bf16().shift_right::<16>().or(self.high.0.round_to_bf16().and(V::splat(HIGH_HALF)))
    }
}
