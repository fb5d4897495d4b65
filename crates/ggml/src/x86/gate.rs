//! A product whose matrix holds gates and then as many values to gate. They meet while they are still in the cache.

use super::format::Format;
use super::tiles::{Product, Run};
use super::vector::Vector;
use super::width::uneven;
use crate::interleaved::GROUP_ROWS;
use bytemuck::{cast_slice_mut, pod_read_unaligned};
use std::arch::x86_64::*;
use std::cell::RefCell;
use std::ops::Range;

thread_local!(static UPS: RefCell<Vec<__m512>> = const { RefCell::new(Vec::new()) });

/// As `Product::compute`, for whole groups of the matrix's first half. Each output is `silu(gate) * up`.
pub(super) unsafe fn compute<F: Format>(product: &Product<F>, run: Run, groups: Range<usize>, has_avx512: bool) {
    let (half, stride) = (product.rows / 2 / GROUP_ROWS, groups.len() * GROUP_ROWS);
    UPS.with_borrow_mut(|room| {
        room.resize(room.len().max(run.count * groups.len()), bytemuck::Zeroable::zeroed());
        let ups: &mut [f32] = &mut cast_slice_mut(room)[..run.count * stride];
        let outputs = ups.as_mut_ptr().wrapping_sub(run.first * stride + (half + groups.start) * GROUP_ROWS);
        // SAFETY: the caller vouches for the gates and the instructions. The room has the other half's outputs for this run.
        unsafe {
            product.compute(run, groups.clone());
            Product { outputs, stride, ..*product }.compute(run, half + groups.start..half + groups.end);
            for (entry, ups) in (run.first..).zip(ups.chunks_exact(stride.max(1))) {
                let gates = std::slice::from_raw_parts_mut(product.output(entry, groups.start * GROUP_ROWS), stride);
                if has_avx512 { swiglu::<__m512>(gates, ups) } else { swiglu::<__m256>(gates, ups) }
            }
        }
    });
}

/// The CPU must have AVX-512.
pub(super) unsafe fn agrees_in_avx512() -> bool {
    let ups: [f32; 64] = std::array::from_fn(|at| 9.0 * uneven(at));
    let [mut narrow, mut wide] = [ups; 2];
    // SAFETY: the caller vouches for it.
    unsafe {
        swiglu::<__m256>(&mut narrow, &ups);
        swiglu::<__m512>(&mut wide, &ups);
    }
    narrow == wide
}

/// The CPU must have the instructions of `V`.
unsafe fn swiglu<V: Vector>(gates: &mut [f32], ups: &[f32]) {
    // SAFETY: the caller vouches for them.
    unsafe {
        V::compiled(
            #[inline(always)]
            || {
                for (gates, ups) in gates.chunks_exact_mut(V::LANES).zip(ups.chunks_exact(V::LANES)) {
                    let [gate, up]: [V; 2] =
                        [&*gates, ups].map(|values| pod_read_unaligned(bytemuck::cast_slice(values)));
                    gates.copy_from_slice(bytemuck::cast_slice(&[gate.silu().times(up)]));
                }
            },
        )
    }
}
