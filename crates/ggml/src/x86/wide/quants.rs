//! Where each quantized type keeps a run of 32 weights, in ggml's own terms: by the bytes of a block.

use super::lanes::Lanes;
use crate::own_kernels::format::Strip;
use crate::own_kernels::iq4::{self, Iq4Nl, Iq4Xs};
use crate::own_kernels::k_quants::{Q2, Q3, Q6, WithMinima};
use crate::own_kernels::nibbles::{FP4_LEVELS, FP4_OFFSET, Linear, Mxfp4};
use crate::own_kernels::q8::Q8;
use std::marker::PhantomData;

/// A weight is `scale * (byte - OFFSET) + minimum`. A part is a run, or half of one. A quad is four weights.
pub(in super::super) trait Quant {
    const OFFSET: i32 = 0;
    const PARTS: usize = 1;
    const HAS_MINIMUM: bool = false;

    fn quad<L: Lanes>(block: Block<L>, run: usize, quad: usize) -> Value<L>;
    fn scale<L: Lanes>(block: Block<L>, part: usize) -> Value<L>;

    #[inline(always)]
    fn minimum<L: Lanes>(_: Block<L>, _part: usize) -> Option<Value<L>> {
        None
    }
}

/// One block of each row. That it exists proves that the CPU has the instructions of `L`.
#[derive(Clone, Copy)]
pub(in super::super) struct Block<'a, L>(&'a [Strip], PhantomData<L>);

/// What was read from a `Block`, and so proves the same.
#[derive(Clone, Copy)]
pub(in super::super) struct Value<L>(L);

impl<'a, L: Lanes> Block<'a, L> {
    /// The CPU must have the instructions of `L`.
    #[inline(always)]
    pub unsafe fn new(panel: &'a [Strip]) -> Self {
        Self(panel, PhantomData)
    }

    #[inline(always)]
    pub fn two_bytes(self, at: usize) -> Value<L> {
        // SAFETY: see the type.
        Value(unsafe { L::widened(&self.0[at / 2]) })
    }

    #[inline(always)]
    pub fn four_bytes(self, at: usize) -> Value<L> {
        // SAFETY: see the type.
        let even = Value(unsafe { L::joined(&self.0[at / 2..][..2].as_chunks().0[0]) });
        if at.is_multiple_of(2) { even } else { even.down(8).with(self.two_bytes(at + 3), 24) }
    }

    #[inline(always)]
    pub fn half(self, at: usize) -> Value<L> {
        // SAFETY: see the type.
        Value(unsafe { L::halves(&self.0[at / 2]) })
    }

    /// So many `bits` of the byte `at`, from bit `first` on.
    #[inline(always)]
    fn field(self, at: usize, first: usize, bits: usize) -> Value<L> {
        self.two_bytes(at).down(at % 2 * 8 + first).masked((1 << bits) - 1)
    }

    /// The same of each of four bytes.
    #[inline(always)]
    fn fields(self, at: usize, first: usize, bits: usize) -> Value<L> {
        self.four_bytes(at).down(first).masked(0x0101_0101 * ((1 << bits) - 1))
    }

    /// A quad of the 16 bytes from `at` on, whose low nibbles are the first half of a run.
    #[inline(always)]
    fn nibbles(self, at: usize, quad: usize) -> Value<L> {
        self.fields(at + quad % 4 * 4, quad / 4 * 4, 4)
    }
}

/// Each is one call on the lanes, whose result is a value again.
macro_rules! on_lanes {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($this:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {
        $(
            $(#[$doc])*
            #[inline(always)]
            $visibility fn $name($this $(, $argument: $type)*) -> Self {
                // SAFETY: see the type.
                Self(unsafe { $body })
            }
        )*
    };
}

impl<L: Lanes> Value<L> {
    #[inline(always)]
    pub fn lanes(self) -> L {
        self.0
    }

    on_lanes! {
        pub fn up(self, bits: usize) { self.0.up(bits) }
        fn down(self, bits: usize) { self.0.down(bits) }
        fn masked(self, mask: u32) { self.0.and(L::all(mask)) }
        fn flipped(self, mask: u32) { self.0.xor(L::all(mask)) }
        /// Puts `higher` so many `bits` up, where this has zeros.
        fn with(self, higher: Self, bits: usize) { self.0.xor(higher.0.up(bits)) }
        /// Each of the four lowest bits in a byte of its own.
        fn spread(self) { self.masked(15).0.times_whole(L::all(0x0020_4081)).and(L::all(0x0101_0101)) }
        fn looked_up(self, table: [i8; 16]) { self.0.look_up(table) }
        fn scaled(self, factor: f32) { self.0.times(L::all(factor.to_bits())) }
        /// This float times a whole number.
        fn times(self, whole: Self) { self.0.times(whole.0.to_float()) }
        /// The same for one that is stored as so much more. F16 times 8 bits is exact, so this rounds nothing.
        fn times_less(self, whole: Self, offset: f32) { self.scaled(-offset).0.add_product(self.0, whole.0.to_float()) }
    }
}

/// Makes signed bytes into unsigned ones that are 128 more.
const SIGNS: u32 = 0x8080_8080;
const IQ4_LEVELS: [i8; 16] = {
    let (mut levels, mut at) = (iq4::LEVELS, 0);
    while at < levels.len() {
        levels[at] ^= i8::MIN;
        at += 1;
    }
    levels
};

impl Quant for Q8 {
    const OFFSET: i32 = 128;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, _: usize, quad: usize) -> Value<L> {
        block.four_bytes(2 + 4 * quad).flipped(SIGNS)
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, _: usize) -> Value<L> {
        block.half(0)
    }
}

impl<const BITS: usize, const HAS_MINIMUM: bool> Quant for Linear<BITS, HAS_MINIMUM> {
    const OFFSET: i32 = if HAS_MINIMUM { 0 } else { 1 << (BITS - 1) };
    const HAS_MINIMUM: bool = HAS_MINIMUM;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, _: usize, quad: usize) -> Value<L> {
        let at = if HAS_MINIMUM { 4 } else { 2 };
        match BITS {
            4 => block.nibbles(at, quad),
            _ => block.nibbles(at + 4, quad).with(block.four_bytes(at).down(4 * quad).spread(), 4),
        }
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, _: usize) -> Value<L> {
        block.half(0)
    }

    #[inline(always)]
    fn minimum<L: Lanes>(block: Block<L>, _: usize) -> Option<Value<L>> {
        if HAS_MINIMUM { Some(block.half(2)) } else { None }
    }
}

impl Quant for Mxfp4 {
    const OFFSET: i32 = FP4_OFFSET;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, run: usize, quad: usize) -> Value<L> {
        block.nibbles(17 * run + 1, quad).looked_up(FP4_LEVELS)
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, run: usize) -> Value<L> {
        block.field(17 * run, 0, 8).up(23).scaled(0.5)
    }
}

impl Quant for Iq4Nl {
    const OFFSET: i32 = 128;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, _: usize, quad: usize) -> Value<L> {
        block.nibbles(2, quad).looked_up(IQ4_LEVELS)
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, _: usize) -> Value<L> {
        block.half(0)
    }
}

impl Quant for Iq4Xs {
    const OFFSET: i32 = 128;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, run: usize, quad: usize) -> Value<L> {
        block.nibbles(8 + 16 * run, quad).looked_up(IQ4_LEVELS)
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, run: usize) -> Value<L> {
        let stored = block.field(4 + run / 2, run % 2 * 4, 4).with(block.field(2, 2 * run, 2), 4);
        block.half(0).times_less(stored, 32.0)
    }
}

impl Quant for Q2 {
    const PARTS: usize = 2;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, run: usize, quad: usize) -> Value<L> {
        block.fields(16 + run / 4 * 32 + 4 * quad, run % 4 * 2, 2)
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, part: usize) -> Value<L> {
        block.half(80).times(block.field(part, 0, 4))
    }

    #[inline(always)]
    fn minimum<L: Lanes>(block: Block<L>, part: usize) -> Option<Value<L>> {
        Some(block.half(82).scaled(-1.0).times(block.field(part, 4, 4)))
    }
}

impl Quant for Q3 {
    const OFFSET: i32 = 4;
    const PARTS: usize = 2;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, run: usize, quad: usize) -> Value<L> {
        block.fields(32 + run / 4 * 32 + 4 * quad, run % 4 * 2, 2).with(block.fields(4 * quad, run, 1), 2)
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, part: usize) -> Value<L> {
        let stored = block.field(96 + part % 8, part / 8 * 4, 4).with(block.field(104 + part % 4, part / 4 * 2, 2), 4);
        block.half(108).times_less(stored, 32.0)
    }
}

/// A run's scale, or with `which` 1 its minimum. Each of the first four has a byte, whose top bits belong to a later one.
#[inline(always)]
fn six_bits<L: Lanes>(block: Block<L>, run: usize, which: usize) -> Value<L> {
    match run {
        ..4 => block.field(4 + 4 * which + run, 0, 6),
        _ => block.field(8 + run, 4 * which, 4).with(block.field(4 * which + run, 6, 2), 4),
    }
}

impl<const BITS: usize> Quant for WithMinima<BITS> {
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, run: usize, quad: usize) -> Value<L> {
        let low = block.fields(16 + (BITS - 4) * 32 + run / 2 * 32 + 4 * quad, run % 2 * 4, 4);
        if BITS == 4 { low } else { low.with(block.fields(16 + 4 * quad, run, 1), 4) }
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, run: usize) -> Value<L> {
        block.half(0).times(six_bits(block, run, 0))
    }

    #[inline(always)]
    fn minimum<L: Lanes>(block: Block<L>, run: usize) -> Option<Value<L>> {
        Some(block.half(2).scaled(-1.0).times(six_bits(block, run, 1)))
    }
}

impl Quant for Q6 {
    const OFFSET: i32 = 32;
    const PARTS: usize = 2;

    #[inline(always)]
    fn quad<L: Lanes>(block: Block<L>, run: usize, quad: usize) -> Value<L> {
        let low = block.fields(run / 4 * 64 + run % 2 * 32 + 4 * quad, run % 4 / 2 * 4, 4);
        low.with(block.fields(128 + run / 4 * 32 + 4 * quad, run % 4 * 2, 2), 4)
    }

    #[inline(always)]
    fn scale<L: Lanes>(block: Block<L>, part: usize) -> Value<L> {
        block.half(208).times_less(block.field(192 + part, 0, 8).flipped(0x80), 128.0)
    }
}
