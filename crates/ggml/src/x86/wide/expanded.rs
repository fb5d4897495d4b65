//! Products of quantized weights with many inputs. A band of weights is expanded once, to bytes and F32 scales, so that
//! one kernel serves all types and does nothing but multiply. Its sums are those of `Bytes`, bit for bit.

use super::formats::{Bytes, Run as InputRun, Weights, add_run};
use super::lanes::Lanes;
use super::quants::{Block, Quant};
use crate::interleaved::GROUP_ROWS;
use crate::own_kernels::format::{CACHE_LINE, Format, Strip, by_row};
use crate::own_kernels::tiles::{BAND_BYTES, Product, Run, give};
use bytemuck::{Zeroable, cast_slice_mut};
use std::arch::x86_64::*;
use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;
use std::slice::from_raw_parts;

const TILE_INPUTS: usize = 6;

thread_local!(static BAND: RefCell<Vec<__m512i>> = const { RefCell::new(Vec::new()) });

/// A run of a group: its eight quads, each part's scale, and each part's minimum if it has one.
#[derive(Clone, Copy)]
struct Expanded<'a, L, const PARTS: usize, const HAS_MINIMUM: bool>(&'a [L]);

const fn vectors(parts: usize, has_minimum: bool) -> usize {
    8 + parts + if has_minimum { parts } else { 0 }
}

impl<L: Lanes, const PARTS: usize, const HAS_MINIMUM: bool> Weights<L> for Expanded<'_, L, PARTS, HAS_MINIMUM> {
    const PARTS: usize = PARTS;

    #[inline(always)]
    fn quad(self, quad: usize) -> L {
        self.0[quad]
    }

    #[inline(always)]
    fn scale(self, part: usize) -> L {
        self.0[8 + part]
    }

    #[inline(always)]
    fn minimum(self, part: usize) -> Option<L> {
        if HAS_MINIMUM { Some(self.0[8 + PARTS + part]) } else { None }
    }
}

/// The weights that come next, which memory brings a few lines at a time while a band is multiplied.
struct Ahead {
    next: *const i8,
    lines_each_run: usize,
}

/// As `Product::compute`, for whole groups. The CPU must have the instructions of `L`.
pub(super) unsafe fn sweep<L: Lanes, Q: Quant + Format, const RUNS: usize>(
    product: &Product<Bytes<L, Q, RUNS>>,
    run: Run,
    groups: Range<usize>,
) {
    let (runs, group_strips) = (product.blocks * RUNS, product.blocks * Q::STRIPS);
    let group_vectors = runs * vectors(Q::PARTS, Q::HAS_MINIMUM);
    let band = (BAND_BYTES / size_of::<L>() / group_vectors / L::TILE_GROUPS).max(1) * L::TILE_GROUPS;
    let tile_lines = (L::TILE_GROUPS * Q::STRIPS * size_of::<Strip>()).div_ceil(RUNS * CACHE_LINE);
    let lines_each_run = tile_lines.div_ceil(run.count.div_ceil(TILE_INPUTS));
    BAND.with_borrow_mut(|room| {
        room.resize(room.len().max(band * group_vectors), __m512i::zeroed());
        for first in groups.clone().step_by(band) {
            let count = band.min(groups.end - first);
            let expanded = &mut cast_slice_mut::<_, L>(room)[..count * group_vectors];
            // SAFETY: the caller vouches for the groups, the inputs, the outputs and the instructions.
            unsafe {
                let strips = from_raw_parts(run.matrix.cast::<Strip>().add(first * group_strips), count * group_strips);
                L::compiled(
                    #[inline(always)]
                    || expand::<L, Q, RUNS>(strips, expanded),
                );
                let mut ahead = Ahead { next: strips.as_ptr_range().end.cast(), lines_each_run };
                for start in (run.first..run.first + run.count).step_by(TILE_INPUTS) {
                    let count = TILE_INPUTS.min(run.first + run.count - start);
                    let entry = |at: usize| start + at.min(count - 1);
                    let tile = Tile {
                        inputs: from_fn(|at| product.input(entry(at)).cast()),
                        outputs: from_fn(|at| product.output(entry(at), first * GROUP_ROWS)),
                        adds: product.targets.is_some(),
                        count,
                        runs,
                    };
                    match const { (Q::PARTS, Q::HAS_MINIMUM) } {
                        (1, false) => tile.multiply::<L, 1, false>(expanded, &mut ahead),
                        (1, true) => tile.multiply::<L, 1, true>(expanded, &mut ahead),
                        (_, false) => tile.multiply::<L, 2, false>(expanded, &mut ahead),
                        (_, true) => tile.multiply::<L, 2, true>(expanded, &mut ahead),
                    }
                }
            }
        }
    });
}

/// The CPU must have the instructions of `L`.
#[inline(always)]
unsafe fn expand<L: Lanes, Q: Quant + Format, const RUNS: usize>(strips: &[Strip], expanded: &mut [L]) {
    let each = vectors(Q::PARTS, Q::HAS_MINIMUM);
    for (panel, expanded) in strips.chunks_exact(Q::STRIPS).zip(expanded.chunks_exact_mut(RUNS * each)) {
        // SAFETY: the caller vouches for the instructions.
        let block = unsafe { Block::new(panel) };
        for run in 0..RUNS {
            let expanded = &mut expanded[run * each..][..each];
            for (quad, expanded) in expanded[..8].iter_mut().enumerate() {
                *expanded = Q::quad(block, run, quad).lanes();
            }
            for part in 0..Q::PARTS {
                expanded[8 + part] = Q::scale(block, run * Q::PARTS + part).lanes();
                if let Some(minimum) = Q::minimum(block, run * Q::PARTS + part) {
                    expanded[8 + Q::PARTS + part] = minimum.lanes();
                }
            }
        }
    }
}

/// So many inputs of so many `runs`, each with the place of its output's rows. The last one repeats.
struct Tile {
    inputs: [*const InputRun; TILE_INPUTS],
    outputs: [*mut f32; TILE_INPUTS],
    adds: bool,
    count: usize,
    runs: usize,
}

impl Tile {
    /// The inputs must exist, the outputs must have room for the band's rows, and the CPU the instructions of `L`.
    unsafe fn multiply<L: Lanes, const PARTS: usize, const HAS_MINIMUM: bool>(&self, band: &[L], ahead: &mut Ahead) {
        macro_rules! by_groups {
            ($groups:literal, $inputs:literal) => {
                L::compiled(
                    #[inline(always)]
                    || self.by_groups::<L, PARTS, HAS_MINIMUM, $groups, $inputs>(band, ahead),
                )
            };
        }
        // SAFETY: the caller vouches for all that.
        unsafe {
            match self.count {
                ..=2 if const { L::TILE_GROUPS == 2 } => by_groups!(2, 2),
                ..=4 if const { L::TILE_GROUPS == 2 } => by_groups!(2, 4),
                _ if const { L::TILE_GROUPS == 2 } => by_groups!(2, 6),
                ..=4 => by_groups!(1, 4),
                _ => by_groups!(1, 6),
            }
        }
    }

    /// Takes `G` groups and `N` inputs at a time, with all sums in registers. Past the end, the last group repeats.
    #[inline(always)]
    unsafe fn by_groups<L: Lanes, const PARTS: usize, const HAS_MINIMUM: bool, const G: usize, const N: usize>(
        &self,
        band: &[L],
        ahead: &mut Ahead,
    ) {
        let (each, mut next) = (vectors(PARTS, HAS_MINIMUM), ahead.next);
        let count = band.len() / (self.runs * each);
        for first in (0..count).step_by(G) {
            let groups: [_; G] = from_fn(|at| band[(first + at).min(count - 1) * self.runs * each..].as_ptr());
            let mut sums = [[L::zeroed(); G]; N];
            // SAFETY: every group has so many runs, and the caller vouches for the rest.
            unsafe {
                for output in &self.outputs[..N] {
                    (first..first + G)
                        .for_each(|group| _mm_prefetch::<_MM_HINT_T0>(output.wrapping_add(group * GROUP_ROWS).cast()));
                }
                for run in 0..self.runs {
                    for _ in 0..ahead.lines_each_run {
                        _mm_prefetch::<_MM_HINT_T1>(next);
                        next = next.wrapping_add(CACHE_LINE);
                    }
                    let weights = groups
                        .map(|group| Expanded::<L, PARTS, HAS_MINIMUM>(from_raw_parts(group.add(run * each), each)));
                    add_run(&mut sums, weights, from_fn(|at| &*self.inputs[at].add(run)));
                }
                #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
                for at in 0..N {
                    for group in 0..G {
                        if at < self.count && first + group < count {
                            let output = self.outputs[at].add((first + group) * GROUP_ROWS);
                            give(output, by_row(sums[at][group], L::IS_UNPACKED), self.adds);
                        }
                    }
                }
            }
        }
        ahead.next = next;
    }
}
