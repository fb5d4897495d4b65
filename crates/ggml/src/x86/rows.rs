//! Operations on each row by itself, which ggml does one value at a time.

use super::vector::Vector;
use super::{Operand, custom, is_usable, share};
use crate::context::RawTensor;
use crate::{Kind, Node};
use bytemuck::cast;
use std::arch::x86_64::*;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::ffi::{c_int, c_void};
use std::slice::{from_raw_parts, from_raw_parts_mut};

const LANES: usize = 8;

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub(super) fn exp(exponents: __m256) -> __m256 {
    // SAFETY: this function needs the same.
    unsafe { exponents.exp() }
}

/// By the error function or by tanh, either within 1e-6.
pub(crate) fn gelu(input: Node<'_>, by_erf: bool) -> Option<Node<'_>> {
    let kernel = if by_erf { gelu_rows::<true> } else { gelu_rows::<false> };
    // SAFETY: the result has the input's shape.
    has_our_rows(input).then(|| unsafe { custom(kernel, 0, Kind::F32, input.shape(), &[input]) })
}

/// `rms_norm(input) * weight`, if the weight is one row. ggml adds up the squares one after the other.
pub(crate) fn weighted_norm<'g>(input: Node<'g>, weight: Node<'g>, epsilon: f32) -> Option<Node<'g>> {
    let suits = has_our_rows(input) && has_our_rows(weight) && weight.shape() == [input.shape()[0], 1, 1];
    // SAFETY: the result has the input's shape, and each row the weight's.
    suits.then(|| unsafe { custom(norm_rows, epsilon.to_bits() as usize, Kind::F32, input.shape(), &[input, weight]) })
}

/// As `Node::top_k`, where the first of equal values wins. ggml sorts every row whole.
pub(crate) fn top_k(input: Node<'_>, count: usize) -> Option<Node<'_>> {
    let [columns, rows, matrices] = input.shape();
    let suits = has_our_rows(input) && count <= columns;
    // SAFETY: the result has a row for each of the input's, which has enough columns to choose from.
    suits.then(|| unsafe { custom(choose_in_rows, 0, Kind::I32, [count, rows, matrices], &[input]) })
}

fn has_our_rows(input: Node<'_>) -> bool {
    let is_packed = input.description().nb[0] == size_of::<f32>();
    is_usable() && !input.builder.is_for_gpu() && input.kind() == Kind::F32 && is_packed
}

/// Hands `work` each of this thread's rows, of the first operand and of the result.
#[inline(always)]
unsafe fn each_row<T>(result: RawTensor, [thread, threads]: [c_int; 2], mut work: impl FnMut(&[f32], &mut [T])) {
    // SAFETY: the caller vouches for the operation, whose result has a row of `T` for each of the input's.
    unsafe {
        let (Some(input), result) = (Operand::of(result, 0), Operand::new(result)) else { return };
        let [columns, rows, count] = result.shape;
        for (row, matrix) in share(rows * count, thread as usize, threads as usize).map(|at| (at % rows, at / rows)) {
            let from = from_raw_parts(input.row(row, matrix), input.shape[0]);
            work(from, from_raw_parts_mut(result.row(row, matrix), columns));
        }
    }
}

#[target_feature(enable = "avx2,fma")]
unsafe extern "C" fn norm_rows(result: RawTensor, thread: c_int, threads: c_int, word: *mut c_void) {
    // SAFETY: `weighted_norm` made this operation.
    unsafe {
        let Some(weight) = Operand::of(result, 1) else { return };
        let (weight, epsilon) = (from_raw_parts(weight.row::<f32>(0, 0), weight.shape[0]), word.addr() as u32);
        each_row(result, [thread, threads], |from, to: &mut [f32]| {
            let (mut squares, (runs, rest)) = ([0f32; 4 * LANES], from.as_chunks::<{ 4 * LANES }>());
            for run in runs {
                squares = std::array::from_fn(|lane| run[lane].mul_add(run[lane], squares[lane]));
            }
            let lanes: [f32; LANES] = std::array::from_fn(|lane| squares[lane..].iter().step_by(LANES).sum());
            let total = lanes.into_iter().chain(rest.iter().map(|value| value * value)).sum::<f32>();
            let factor = (total / from.len() as f32 + f32::from_bits(epsilon)).sqrt().recip();
            for ((to, value), weight) in to.iter_mut().zip(from).zip(weight) {
                *to = value * factor * weight;
            }
        });
    }
}

#[target_feature(enable = "avx2")]
unsafe extern "C" fn choose_in_rows(result: RawTensor, thread: c_int, threads: c_int, _: *mut c_void) {
    // Integers in the order of the values, with the column below. Even what is no number has a place in that order.
    let rank = |(column, value): (usize, &f32)| {
        let bits = value.to_bits() as i32;
        i64::from(bits ^ (bits >> 31 & i32::MAX)) << 32 | i64::from(!(column as u32))
    };
    let mut ranks = Vec::new();
    let choose = |from: &[f32], to: &mut [u32]| {
        ranks.clear();
        ranks.extend(from.iter().enumerate().map(rank));
        let mut last = i64::MAX;
        for (place, to) in to.iter_mut().enumerate() {
            let left = ranks.iter().map(|&rank| if rank < last || place == 0 { rank } else { i64::MIN });
            last = left.fold(i64::MIN, i64::max);
            *to = !(last as u32);
        }
    };
    // SAFETY: `top_k` made this operation.
    unsafe { each_row(result, [thread, threads], choose) }
}

/// As F16, with zeros after it up to `shape`.
pub(crate) fn padded_halves(input: Node<'_>, shape: [usize; 3]) -> Node<'_> {
    let is_larger = shape.iter().zip(input.shape()).all(|(&own, given)| own >= given);
    assert!(is_usable() && is_larger && input.kind() == Kind::F32, "the operand does not suit our padding");
    // SAFETY: the kernel reads no row that the input lacks, and each of those fits.
    unsafe { custom(halve_rows, 0, Kind::F16, shape, &[input]) }
}

/// Has `work` turn the values of this thread's rows into those of the result. Missing ones are zeros.
#[inline(always)]
unsafe fn each_vector<T: Copy>(result: RawTensor, [thread, threads]: [c_int; 2], work: impl Fn(__m256) -> [T; LANES]) {
    // SAFETY: the caller vouches for the operation, and for rows of `T` that are no shorter than the input's.
    unsafe {
        let (Some(input), result) = (Operand::of(result, 0), Operand::new(result)) else { return };
        let [columns, rows, count] = result.shape;
        for (row, matrix) in share(rows * count, thread as usize, threads as usize).map(|at| (at % rows, at / rows)) {
            let exists = row < input.shape[1] && matrix < input.shape[2];
            let from: &[f32] = if exists { from_raw_parts(input.row(row, matrix), input.shape[0]) } else { &[] };
            let (to, (vectors, rest)) =
                (from_raw_parts_mut(result.row(row, matrix), columns), from.as_chunks::<LANES>());
            to.as_chunks_mut().0.iter_mut().zip(vectors).for_each(|(to, &from)| *to = work(cast(from)));
            let mut last = [0.0; LANES];
            last[..rest.len()].copy_from_slice(rest);
            for to in to[vectors.len() * LANES..].chunks_mut(LANES) {
                to.copy_from_slice(&work(cast(std::mem::take(&mut last)))[..to.len()]);
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe extern "C" fn gelu_rows<const BY_ERF: bool>(result: RawTensor, thread: c_int, threads: c_int, _: *mut c_void) {
    let all = |value: f32| _mm256_set1_ps(value);
    let work = |input: __m256| {
        let (size, square) = (_mm256_andnot_ps(all(-0.0), input), _mm256_mul_ps(input, input));
        // The share of the distribution that lies beyond `size`.
        let tail = if BY_ERF {
            // Abramowitz and Stegun, 7.1.26.
            let near = _mm256_div_ps(all(1.0), _mm256_fmadd_ps(size, all(0.327_591_1 * FRAC_1_SQRT_2), all(1.0)));
            let terms = [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0].into_iter();
            let series = terms.fold(all(1.061_405_4 / 2.0), |sum, term| _mm256_fmadd_ps(sum, near, all(term / 2.0)));
            _mm256_mul_ps(series, exp(_mm256_mul_ps(square, all(-0.5))))
        } else {
            let linear = -2.0 * FRAC_2_PI.sqrt();
            let odds = exp(_mm256_mul_ps(size, _mm256_fmadd_ps(square, all(0.044715 * linear), all(linear))));
            _mm256_div_ps(odds, _mm256_add_ps(odds, all(1.0)))
        };
        cast::<_, [f32; LANES]>(_mm256_fnmadd_ps(size, tail, _mm256_max_ps(all(0.0), input)))
    };
    // SAFETY: `gelu` made this operation.
    unsafe { each_vector(result, [thread, threads], work) }
}

#[target_feature(enable = "avx2,f16c")]
unsafe extern "C" fn halve_rows(result: RawTensor, thread: c_int, threads: c_int, _: *mut c_void) {
    let work = |input| cast::<_, [u16; LANES]>(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(input));
    // SAFETY: `padded_halves` made this operation.
    unsafe { each_vector(result, [thread, threads], work) }
}
