//! The order in which a product goes through its weights and inputs.

use super::format::{Format, Strip};
use crate::interleaved::GROUP_ROWS;
use std::arch::x86_64::*;
use std::ops::Range;

/// So many inputs share one pass over a group, with all their sums in registers.
const TILE_INPUTS: usize = 4;
const MOST_STREAMS: usize = 4;
const MOST_STRIPS: usize = 128;

/// The entries of a product that take one matrix.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub matrix: *const [u8; 2],
    pub first: usize,
    pub count: usize,
}

/// Groups that are equally far apart.
#[derive(Clone, Copy)]
struct Streams {
    first: usize,
    apart: usize,
    count: usize,
}

/// Each entry multiplies an input of `blocks` blocks, and gives an output of `rows` values.
pub(super) struct Product<'a, F: Format> {
    pub inputs: *const F::Rounded,
    pub outputs: *mut f32,
    /// By entry: its input, and the output that it is added to. Without a list each has its own.
    pub sources: Option<&'a [i32]>,
    pub targets: Option<&'a [i32]>,
    pub rows: usize,
    pub blocks: usize,
}

impl<F: Format> Product<'_, F> {
    fn input(&self, entry: usize) -> *const F::Rounded {
        self.inputs.wrapping_add(self.sources.map_or(entry, |sources| sources[entry] as usize) * self.blocks)
    }

    fn output(&self, entry: usize, row: usize) -> *mut f32 {
        self.outputs.wrapping_add(self.targets.map_or(entry, |targets| targets[entry] as usize) * self.rows + row)
    }

    /// Multiplies a run by these groups of its matrix's rows. All must exist, and no other thread may touch their outputs.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub unsafe fn compute(&self, run: Run, groups: Range<usize>) {
        let whole = groups.start..groups.end.min(self.rows / GROUP_ROWS);
        let (apart, end) = (whole.len().div_ceil(F::STREAMS), run.first + run.count);
        for first in whole.clone().take(apart) {
            let streams = Streams { first, apart, count: (whole.end - first).div_ceil(apart) };
            for entry in (run.first..end).step_by(TILE_INPUTS) {
                // Later entries find these groups in the cache, and meanwhile memory brings the next ones.
                let ahead = if entry == run.first { F::PANELS_AHEAD } else { self.blocks };
                // SAFETY: the caller vouches for the memory, and these groups are whole.
                unsafe {
                    match end - entry {
                        1 => self.tile::<1>(run.matrix.cast(), streams, entry, ahead),
                        2 => self.tile::<2>(run.matrix.cast(), streams, entry, ahead),
                        3 => self.tile::<3>(run.matrix.cast(), streams, entry, ahead),
                        _ => self.tile::<TILE_INPUTS>(run.matrix.cast(), streams, entry, ahead),
                    }
                }
            }
        }
        if groups.contains(&(self.rows / GROUP_ROWS)) {
            // SAFETY: the caller vouches for the memory.
            unsafe { self.plain_rows(run, self.rows / GROUP_ROWS * GROUP_ROWS..self.rows) };
        }
    }

    /// Some whole groups times the `N` entries from `first` on. It prefetches so many panels `ahead`.
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn tile<const N: usize>(&self, matrix: *const Strip, streams: Streams, first: usize, ahead: usize) {
        let inputs: [_; N] = std::array::from_fn(|entry| self.input(first + entry));
        let [start, apart] = [streams.first, streams.apart].map(|groups| groups * self.blocks * F::STRIPS);
        let (mut sums, ahead) = ([[[_mm256_setzero_ps(); 2]; N]; MOST_STREAMS], ahead * F::STRIPS);
        for block in 0..self.blocks {
            let mut panel = matrix.wrapping_add(start + block * F::STRIPS);
            for sums in &mut sums[..streams.count] {
                // SAFETY: the caller vouches for the groups and the inputs.
                unsafe {
                    let strips = std::slice::from_raw_parts(panel, F::STRIPS);
                    F::add_panel(sums, strips, panel.wrapping_add(ahead), inputs.map(|input| &*input.add(block)));
                }
                panel = panel.wrapping_add(apart);
            }
        }
        for (stream, sums) in sums[..streams.count].iter().enumerate() {
            for (entry, &sums) in (first..).zip(sums) {
                let output = self.output(entry, (streams.first + stream * streams.apart) * GROUP_ROWS);
                // SAFETY: the caller vouches for the outputs.
                unsafe { self.give(output, bytemuck::cast::<_, [f32; GROUP_ROWS]>(sums)) };
            }
        }
    }

    /// The rows past the last whole group. They are interleaved on the way, and so round as the others do.
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn plain_rows(&self, run: Run, rows: Range<usize>) {
        let panel = &mut [Strip::default(); MOST_STRIPS][..F::STRIPS];
        for entry in run.first..run.first + run.count {
            let mut sums = [[_mm256_setzero_ps(); 2]];
            // SAFETY: the caller vouches for the rows, the inputs and the outputs.
            unsafe {
                for block in 0..self.blocks {
                    for (lane, row) in rows.clone().enumerate() {
                        let pairs = run.matrix.add((row * self.blocks + block) * F::STRIPS);
                        panel.iter_mut().enumerate().for_each(|(at, strip)| strip[lane] = *pairs.add(at));
                    }
                    F::add_panel(&mut sums, panel, panel.as_ptr(), [&*self.input(entry).add(block)]);
                }
                let sums = rows.clone().zip(bytemuck::cast::<_, [f32; GROUP_ROWS]>(sums));
                sums.for_each(|(row, sum)| self.give(self.output(entry, row), [sum]));
            }
        }
    }

    /// `output` must have room for the values, and hold numbers if it is a target.
    #[inline(always)]
    unsafe fn give<const N: usize>(&self, output: *mut f32, mut values: [f32; N]) {
        let output = output.cast::<[f32; N]>();
        // SAFETY: the caller vouches for it.
        unsafe {
            if self.targets.is_some() {
                values.iter_mut().zip(output.read()).for_each(|(value, earlier)| *value += earlier);
            }
            output.write(values);
        }
    }
}
