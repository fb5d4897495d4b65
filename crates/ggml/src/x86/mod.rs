//! Our own kernels for x86, where profiles show ggml's to be slow. They run as custom operations on its threads.

mod attention;
mod floats;
mod format;
mod gate;
mod iq4;
mod k_quants;
mod nibbles;
mod product;
mod q8;
mod reading;
mod rows;
#[cfg(test)]
mod tests;
mod tiles;
mod vector;
mod wide;
mod width;

pub(crate) use attention::{attend, attends};
pub(crate) use product::{multiplies, project, project_gated};
pub(crate) use rows::{gelu, padded_halves, top_k, weighted_norm};
pub(crate) use width::{are_widest, failed_instructions};

use crate::context::RawTensor;
use crate::{Kind, Node};
use llama_cpp_sys_2 as sys;
use std::ffi::{c_int, c_void};

const ALL_THREADS: c_int = -1;

/// ggml calls it on every thread with the result, the thread's index, their number and the operation's word.
type Kernel = unsafe extern "C" fn(RawTensor, c_int, c_int, *mut c_void);

/// It goes by what ggml is compiled for, so that ranks which name the same kernels round alike.
fn is_usable() -> bool {
    let is_compiled = ["AVX2", "FMA", "F16C"].iter().all(|feature| crate::simd::in_use().has(feature));
    is_compiled && is_x86_feature_detected!("avx2")
}

/// `kernel` must stay inside the result and these operands, which it finds in their order in the result's `src`.
unsafe fn custom<'g>(kernel: Kernel, word: usize, kind: Kind, shape: [usize; 3], operands: &[Node<'g>]) -> Node<'g> {
    let builder = operands[0].builder;
    let mut raw: Vec<_> = operands.iter().map(|&operand| operands[0].beside(operand)).collect();
    let ([columns, rows, count], word) = (shape.map(|size| size as i64), std::ptr::without_provenance_mut(word));
    let (context, list, length) = (builder.context(), raw.as_mut_ptr(), raw.len() as c_int);
    // SAFETY: the context has room, ggml copies the list, and the builder keeps every operand alive.
    builder.wrap(unsafe {
        sys::ggml_custom_4d(context, kind.0, columns, rows, count, 1, list, length, Some(kernel), ALL_THREADS, word)
    })
}

/// A tensor as a kernel sees it.
#[derive(Clone, Copy)]
struct Operand {
    data: *mut u8,
    shape: [usize; 3],
    strides: [usize; 2],
}

impl Operand {
    /// `tensor` must be live.
    unsafe fn new(tensor: RawTensor) -> Self {
        // SAFETY: the caller vouches for it, and no thread writes to descriptions while a graph runs.
        let sys::ggml_tensor { data, ne, nb, .. } = unsafe { &*tensor };
        Self { data: data.cast(), shape: [ne[0], ne[1], ne[2]].map(|size| size as usize), strides: [nb[1], nb[2]] }
    }

    /// The operand at `index` of the live operation `result`, if it has so many.
    unsafe fn of(result: RawTensor, index: usize) -> Option<Self> {
        // SAFETY: an operation's operands live as long as it does.
        unsafe { Some((*result).src[index]).filter(|operand| !operand.is_null()).map(|operand| Self::new(operand)) }
    }

    fn matrices(self, first: usize, count: usize) -> Self {
        Self { data: self.row(0, first), shape: [self.shape[0], self.shape[1], count], ..self }
    }

    fn swap_outer(self) -> Self {
        let Self { data, shape: [columns, rows, count], strides: [row, matrix] } = self;
        Self { data, shape: [columns, count, rows], strides: [matrix, row] }
    }

    fn row<T>(&self, row: usize, matrix: usize) -> *mut T {
        self.data.wrapping_add(row * self.strides[0] + matrix * self.strides[1]).cast()
    }
}

/// One of so many even `parts` of `count` things.
fn share(count: usize, part: usize, parts: usize) -> std::ops::Range<usize> {
    count * part / parts..count * (part + 1) / parts
}
