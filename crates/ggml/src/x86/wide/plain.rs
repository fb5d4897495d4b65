//! Lanes in plain arithmetic. They give the known answers, and let any CPU with AVX2 test the wide kernels.

use super::lanes::{Bf16Lanes, Lanes};
use crate::interleaved::GROUP_ROWS;
use crate::own_kernels::format::Strip;
use bytemuck::cast;
use std::arch::x86_64::*;
use std::array::from_fn;

pub(in super::super) type Plain = [u32; GROUP_ROWS];

fn floats(value: impl Fn(usize) -> f32) -> Plain {
    from_fn(|row| value(row).to_bits())
}

/// None is inlined, since nothing here needs to be fast, and there would be much to compile.
macro_rules! plainly {
    ($(fn $name:ident $arguments:tt $body:block)*) => {
        $(
            #[target_feature(enable = "fma,f16c")]
            #[inline(never)]
            unsafe fn $name $arguments -> Self $body
        )*
    };
}

impl Lanes for Plain {
    const TILE_INPUTS: usize = 8;
    const IS_UNPACKED: bool = false;

    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline(never)]
    unsafe fn compiled(work: impl FnOnce()) {
        work()
    }

    plainly! {
        fn all(word: u32) { [word; GROUP_ROWS] }
        fn widened(strip: &Strip) { strip.map(|bytes| u16::from_le_bytes(bytes).into()) }
        fn joined(strips: &[Strip; 2]) { from_fn(|row| cast([strips[0][row], strips[1][row]])) }
        fn halves(strip: &Strip) { floats(|row| _mm_cvtss_f32(_mm_cvtph_ps(_mm_set1_epi16(cast(strip[row]))))) }
        fn and(self, other: Self) { from_fn(|row| self[row] & other[row]) }
        fn xor(self, other: Self) { from_fn(|row| self[row] ^ other[row]) }
        fn up(self, bits: usize) { self.map(|lane| lane << bits) }
        fn down(self, bits: usize) { self.map(|lane| lane >> bits) }
        fn times_whole(self, other: Self) { from_fn(|row| self[row].wrapping_mul(other[row])) }
        fn look_up(self, table: [i8; 16]) { self.map(|lane| cast(lane.to_le_bytes().map(|code| table[code as usize]))) }
        fn add_bytes(self, unsigned: Self, signed: Self) {
            from_fn(|row| {
                let pairs = unsigned[row].to_le_bytes().into_iter().zip(cast::<_, [i8; 4]>(signed[row]));
                pairs.fold(self[row], |sum, (first, second)| sum.wrapping_add_signed(first as i32 * second as i32))
            })
        }
        fn in_order(self) { self }
        fn to_float(self) { floats(|row| self[row] as i32 as f32) }
        fn times(self, other: Self) { floats(|row| f32::from_bits(self[row]) * f32::from_bits(other[row])) }
        fn add_product(self, first: Self, second: Self) {
            floats(|row| f32::from_bits(first[row]).mul_add(cast(second[row]), cast(self[row])))
        }
    }
}

impl Bf16Lanes for Plain {
    unsafe fn compiled_for_bf16(work: impl FnOnce()) {
        // SAFETY: this needs no more than the caller vouches for.
        unsafe { Self::compiled(work) }
    }

    /// The upper values come first, as in the instruction.
    unsafe fn add_bf16(self, first: Self, second: Self) -> Self {
        let [lower, upper] = [16, 0].map(|bits| move |lanes: Self| lanes.map(|lane| (lane << bits) & 0xFFFF_0000));
        // SAFETY: as above.
        unsafe { self.add_product(upper(first), upper(second)).add_product(lower(first), lower(second)) }
    }
}
