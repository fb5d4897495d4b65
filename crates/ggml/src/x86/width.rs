//! Which instructions our kernels use. Those beyond AVX2 stay off until they have given the known answers on this CPU.

use super::floats::{Bf16, F16, F32, Floats};
use super::format::{Format, Strip, by_row};
use super::iq4::{Iq4Nl, Iq4Xs};
use super::k_quants::{Q2, Q3, Q6, WithMinima};
use super::nibbles::{Linear, Mxfp4};
use super::product::Kernels;
use super::q8::Q8;
use super::wide::formats::{Bf16Pairs, Bytes, WideFloats};
use super::wide::lanes::{Avx512, AvxVnni, Lanes};
use super::wide::plain::Plain;
use super::{attention, gate, is_usable};
use crate::Kind;
use crate::interleaved::GROUP_ROWS;
use bytemuck::{Zeroable, cast_slice_mut};
use llama_cpp_sys_2 as sys;
use std::array::from_fn;
use std::sync::OnceLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Width {
    Avx2,
    AvxVnni,
    Avx512,
    Avx512Bf16,
    /// What `Avx512Bf16` computes, without its instructions.
    #[cfg(test)]
    Plain,
}

#[cfg(test)]
thread_local!(pub(super) static UNDER_TEST: std::cell::Cell<Option<Width>> = const { std::cell::Cell::new(None) });

/// Hands `$make` each type's id, its format in AVX2, and the runs of a block if it is quantized.
macro_rules! each_type {
    ($make:ident) => {
        $make! {
            [GGML_TYPE_F16: F16, GGML_TYPE_BF16: Bf16, GGML_TYPE_F32: F32]
            [
                GGML_TYPE_Q8_0: Q8 = 1,
                GGML_TYPE_Q4_0: Linear<4, false> = 1,
                GGML_TYPE_Q4_1: Linear<4, true> = 1,
                GGML_TYPE_Q5_0: Linear<5, false> = 1,
                GGML_TYPE_Q5_1: Linear<5, true> = 1,
                GGML_TYPE_MXFP4: Mxfp4 = 2,
                GGML_TYPE_IQ4_NL: Iq4Nl = 1,
                GGML_TYPE_IQ4_XS: Iq4Xs = 8,
                GGML_TYPE_Q2_K: Q2 = 8,
                GGML_TYPE_Q3_K: Q3 = 8,
                GGML_TYPE_Q4_K: WithMinima<4> = 8,
                GGML_TYPE_Q5_K: WithMinima<5> = 8,
                GGML_TYPE_Q6_K: Q6 = 8
            ]
        }
    };
}

impl Width {
    /// The widest first. Each has the instructions that ggml must be compiled for, and whether this CPU has ours.
    pub fn candidates() -> [(Self, &'static str, bool); 3] {
        let has_avx512 = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vnni");
        [
            (Self::Avx512Bf16, "AVX512-BF16", has_avx512 && is_x86_feature_detected!("avx512bf16")),
            (Self::Avx512, "AVX512-VNNI", has_avx512),
            (Self::AvxVnni, "AVX-VNNI", is_x86_feature_detected!("avxvnni")),
        ]
    }

    pub fn in_use() -> Self {
        #[cfg(test)]
        if let Some(width) = UNDER_TEST.get() {
            return width;
        }
        choice().0
    }

    pub fn has_avx512(self) -> bool {
        matches!(self, Self::Avx512 | Self::Avx512Bf16)
    }

    pub fn kernels(self, kind: Kind) -> Option<Kernels> {
        macro_rules! choose {
            ([$($float:ident: $values:ty),*] [$($quant:ident: $format:ty = $runs:literal),*]) => {
                Some(match (kind.0, self) {
                    (sys::GGML_TYPE_BF16, Self::Avx512Bf16) => Kernels::of::<Bf16Pairs<Avx512>>(),
                    #[cfg(test)]
                    (sys::GGML_TYPE_BF16, Self::Plain) => Kernels::of::<Bf16Pairs<Plain>>(),
                    $(
                        (sys::$float, Self::Avx2 | Self::AvxVnni) => Kernels::of::<Floats<$values>>(),
                        #[cfg(test)]
                        #[allow(unreachable_patterns)]
                        (sys::$float, Self::Plain) => Kernels::of::<WideFloats<Plain, $values>>(),
                        (sys::$float, _) => Kernels::of::<WideFloats<Avx512, $values>>(),
                    )*
                    $(
                        (sys::$quant, Self::Avx2) => Kernels::of::<$format>(),
                        (sys::$quant, Self::AvxVnni) => Kernels::of::<Bytes<AvxVnni, $format, $runs>>(),
                        #[cfg(test)]
                        (sys::$quant, Self::Plain) => Kernels::of::<Bytes<Plain, $format, $runs>>(),
                        (sys::$quant, _) => Kernels::of::<Bytes<Avx512, $format, $runs>>(),
                    )*
                    _ => return None,
                })
            };
        }
        each_type!(choose)
    }

    /// The CPU must have its instructions.
    pub unsafe fn gives_known_answers(self) -> bool {
        // SAFETY: the caller vouches for them.
        unsafe {
            match self {
                Self::AvxVnni => multiplies_rightly::<AvxVnni>(),
                Self::Avx512 => {
                    multiplies_rightly::<Avx512>() && attention::agrees_in_avx512() && gate::agrees_in_avx512()
                }
                Self::Avx512Bf16 => {
                    Self::Avx512.gives_known_answers()
                        && agree::<Bf16Pairs<Avx512>, Bf16Pairs<Plain>>(sys::GGML_TYPE_BF16)
                }
                _ => true,
            }
        }
    }
}

/// The width, and the instructions that were passed over for a wrong answer. It goes by what ggml is compiled for, so
/// that `PYROSOME_CPU` chooses ours too.
fn choice() -> &'static (Width, Vec<&'static str>) {
    static CHOICE: OnceLock<(Width, Vec<&'static str>)> = OnceLock::new();
    CHOICE.get_or_init(|| {
        let mut failed = Vec::new();
        for (width, feature, is_on_cpu) in Width::candidates() {
            if is_usable() && is_on_cpu && crate::simd::in_use().has(feature) {
                // SAFETY: this CPU has the instructions.
                if unsafe { width.gives_known_answers() } {
                    return (width, failed);
                }
                failed.push(feature);
            }
        }
        (Width::Avx2, failed)
    })
}

pub(crate) fn failed_instructions() -> &'static [&'static str] {
    &choice().1
}

/// Whether our products are as wide as ggml's could be. None uses AMX, or AVX-512 without VNNI.
pub(crate) fn are_widest() -> bool {
    #[cfg(test)]
    if UNDER_TEST.get().is_some() {
        return true;
    }
    let variant = crate::simd::in_use();
    !variant.has("AMX") && (!variant.has("AVX512") || Width::in_use().has_avx512())
}

/// The CPU must have the instructions of `L`.
unsafe fn multiplies_rightly<L: Lanes>() -> bool {
    macro_rules! check {
        ([$($float:ident: $values:ty),*] [$($quant:ident: $format:ty = $runs:literal),*]) => {
            // SAFETY: the caller vouches for them.
            unsafe {
                $(agree::<WideFloats<L, $values>, WideFloats<Plain, $values>>(sys::$float))&&*
                    && $(agree::<Bytes<L, $format, $runs>, Bytes<Plain, $format, $runs>>(sys::$quant))&&*
            }
        };
    }
    each_type!(check)
}

/// Between -1 and 1, with a scale that changes from run to run.
pub(super) fn uneven(at: usize) -> f32 {
    (at as f32 * 2.4).sin() / (1 + at / 16 % 7) as f32
}

/// Whether both give the same bits for a panel of this type. The CPU must have the instructions of both.
pub(super) unsafe fn agree<F: Format, Reference: Format>(id: sys::ggml_type) -> bool {
    let values = Vec::from_iter((0..(GROUP_ROWS + 1) * F::BLOCK_VALUES).map(uneven));
    let ((input, weights), mut bytes) = (values.split_at(F::BLOCK_VALUES), Vec::new());
    Kind(id).encode(weights, F::BLOCK_VALUES, &mut bytes);
    crate::interleaved::interleave(&mut bytes, 2 * F::STRIPS, GROUP_ROWS);
    let panel = cast_slice_mut(&mut bytes);
    // SAFETY: the caller vouches for the instructions.
    unsafe { products::<F>(panel, input) == products::<Reference>(panel, input) }
}

/// The CPU must have the format's instructions.
unsafe fn products<F: Format>(panel: &[Strip], input: &[f32]) -> [u32; GROUP_ROWS] {
    let mut sums = [F::Sum::zeroed()];
    // SAFETY: the caller vouches for them.
    unsafe {
        let input = F::round(input, 0.5);
        F::compiled(|| F::add_panel(&mut sums, panel, None, [&input]));
    }
    let sums = by_row(sums[0], F::IS_UNPACKED);
    from_fn(|row| sums[row].to_bits())
}
