//! The order in which a product goes through its weights and inputs.

use super::format::{Format, Strip, by_row};
use super::reading::Reading;
use super::share;
use crate::interleaved::GROUP_ROWS;
use bytemuck::Zeroable;
use std::ops::Range;

/// Two bands and some inputs fit the smallest second-level cache.
pub(super) const BAND_BYTES: usize = 192 << 10;
const MOST_STREAMS: usize = 4;
const MOST_STRIPS: usize = 128;

/// Compiles a call, which must be inlined, for the instructions of the format `F`.
macro_rules! compiled {
    ($call:expr) => {
        F::compiled(
            #[inline(always)]
            || $call,
        )
    };
}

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

/// Where prefetching starts after a group's first byte, and how many bytes it moves for each panel that is multiplied.
#[derive(Clone, Copy, Default)]
struct Ahead {
    start: usize,
    step: usize,
}

/// Each entry multiplies an input of `blocks` blocks, and gives an output of `rows` values.
pub(super) struct Product<'a, F: Format> {
    pub inputs: *const F::Rounded,
    pub outputs: *mut f32,
    /// The values from one output to the next.
    pub stride: usize,
    /// By entry: its input, and the output that it is added to. Without a list each has its own.
    pub sources: Option<&'a [i32]>,
    pub targets: Option<&'a [i32]>,
    pub reading: Reading,
    pub rows: usize,
    pub blocks: usize,
}

impl<F: Format> Product<'_, F> {
    #[inline(always)]
    pub fn input(&self, entry: usize) -> *const F::Rounded {
        self.inputs.wrapping_add(self.sources.map_or(entry, |sources| sources[entry] as usize) * self.blocks)
    }

    #[inline(always)]
    pub fn output(&self, entry: usize, row: usize) -> *mut f32 {
        self.outputs.wrapping_add(self.targets.map_or(entry, |targets| targets[entry] as usize) * self.stride + row)
    }

    /// Multiplies a run by these groups of its matrix's rows. All must exist, and no other thread may touch their outputs.
    pub unsafe fn compute(&self, run: Run, groups: Range<usize>) {
        let whole = groups.start..groups.end.min(self.rows / GROUP_ROWS);
        // SAFETY: the caller vouches for the memory, and these groups are whole.
        unsafe {
            match run.count {
                1 if const { !F::IS_WIDE } => self.stream::<1>(run, whole),
                2 if const { !F::IS_WIDE } => self.stream::<2>(run, whole),
                _ => F::sweep(self, run, whole),
            }
            if groups.contains(&(self.rows / GROUP_ROWS)) {
                compiled!(self.plain_rows(run, self.rows / GROUP_ROWS * GROUP_ROWS..self.rows));
            }
        }
    }

    /// For many entries, where arithmetic sets the pace. They take turns at a band of groups, which stays in the cache.
    pub unsafe fn sweep(&self, run: Run, groups: Range<usize>) {
        let (panel_bytes, tiles) = (F::STRIPS * size_of::<Strip>(), run.count.div_ceil(F::TILE_INPUTS));
        // Two wide tiles come near the pace of memory. In bursts, cores that share it would stall each other.
        let (group_bytes, prefetches_evenly) = (self.blocks * panel_bytes, F::IS_WIDE && tiles == 2);
        let band = if prefetches_evenly { 1 } else { (BAND_BYTES / group_bytes).max(1) };
        for first in groups.clone().step_by(band) {
            for tile in 0..tiles {
                let entries = match F::IS_WIDE {
                    true => tile * F::TILE_INPUTS..run.count.min((tile + 1) * F::TILE_INPUTS),
                    false => share(run.count, tile, tiles),
                };
                let ahead = match prefetches_evenly {
                    true => Some(Ahead { start: group_bytes + tile * group_bytes / 2, step: panel_bytes / 2 }),
                    // The first has to wait for memory. For the second, memory already brings the next band.
                    false => [self.reading.ahead * size_of::<Strip>(), band * group_bytes]
                        .get(tile)
                        .map(|&start| Ahead { start, step: panel_bytes }),
                };
                for group in first..groups.end.min(first + band) {
                    let entries = run.first + entries.start..run.first + entries.end;
                    // SAFETY: the caller vouches for the memory.
                    unsafe {
                        match entries.len() {
                            ..3 => entries.for_each(|one| compiled!(self.tile::<1>(run, group, one..one + 1, ahead))),
                            3 if const { !F::IS_WIDE } => compiled!(self.tile::<3>(run, group, entries, ahead)),
                            5 if const { F::TILE_INPUTS == 6 } => compiled!(self.tile::<5>(run, group, entries, ahead)),
                            6 if const { F::TILE_INPUTS == 6 } => compiled!(self.tile::<6>(run, group, entries, ahead)),
                            5.. if const { F::TILE_INPUTS == 8 } => {
                                compiled!(self.tile::<8>(run, group, entries, ahead))
                            }
                            _ => compiled!(self.tile::<4>(run, group, entries, ahead)),
                        }
                    }
                }
            }
        }
    }

    /// A whole group times up to `N` entries, with all sums in registers.
    #[inline(always)]
    unsafe fn tile<const N: usize>(&self, run: Run, group: usize, entries: Range<usize>, ahead: Option<Ahead>) {
        let mut inputs: [_; N] = std::array::from_fn(|at| self.input((entries.start + at).min(entries.end - 1)));
        let mut panel = run.matrix.cast::<Strip>().wrapping_add(group * self.blocks * F::STRIPS);
        let mut sums = [F::Sum::zeroed(); N];
        let Ahead { start, step } = ahead.unwrap_or_default();
        let mut later = panel.wrapping_byte_add(start);
        // SAFETY: the caller vouches for the group, the inputs and the outputs.
        unsafe {
            for _ in 0..self.blocks {
                let strips = std::slice::from_raw_parts(panel, F::STRIPS);
                F::add_panel(&mut sums, strips, ahead.and(Some(later)), inputs.map(|input| &*input));
                later = later.wrapping_byte_add(step);
                (panel, inputs) = (panel.add(F::STRIPS), inputs.map(|input| input.add(1)));
            }
            for (entry, sums) in entries.zip(sums) {
                self.give(self.output(entry, group * GROUP_ROWS), by_row(sums, F::IS_UNPACKED));
            }
        }
    }

    /// For the `N` entries of a short run, where memory sets the pace. Several groups are read side by side.
    unsafe fn stream<const N: usize>(&self, run: Run, groups: Range<usize>) {
        let apart = groups.len().div_ceil(self.reading.streams);
        for first in groups.clone().take(apart) {
            let streams = Streams { first, apart, count: (groups.end - first).div_ceil(apart) };
            // SAFETY: the caller vouches for the memory.
            unsafe { compiled!(self.read_streams::<N>(run.matrix.cast(), streams, run.first)) };
        }
    }

    /// Some whole groups times the `N` entries from `first` on.
    #[inline(always)]
    unsafe fn read_streams<const N: usize>(&self, matrix: *const Strip, streams: Streams, first: usize) {
        let inputs: [_; N] = std::array::from_fn(|entry| self.input(first + entry));
        let [start, apart] = [streams.first, streams.apart].map(|groups| groups * self.blocks * F::STRIPS);
        let (mut sums, ahead) = ([[F::Sum::zeroed(); N]; MOST_STREAMS], self.reading.ahead);
        for block in 0..self.blocks {
            let mut panel = matrix.wrapping_add(start + block * F::STRIPS);
            for sums in &mut sums[..streams.count] {
                // SAFETY: the caller vouches for the groups and the inputs.
                unsafe {
                    let strips = std::slice::from_raw_parts(panel, F::STRIPS);
                    F::add_panel(sums, strips, Some(panel.wrapping_add(ahead)), inputs.map(|input| &*input.add(block)));
                }
                panel = panel.wrapping_add(apart);
            }
        }
        for (stream, sums) in sums[..streams.count].iter().enumerate() {
            for (entry, &sums) in (first..).zip(sums) {
                let output = self.output(entry, (streams.first + stream * streams.apart) * GROUP_ROWS);
                // SAFETY: the caller vouches for the outputs.
                unsafe { self.give(output, by_row(sums, F::IS_UNPACKED)) };
            }
        }
    }

    /// The rows past the last whole group. They are interleaved on the way, and so round as the others do.
    #[inline(always)]
    unsafe fn plain_rows(&self, run: Run, rows: Range<usize>) {
        let panel = &mut [Strip::default(); MOST_STRIPS][..F::STRIPS];
        for entry in run.first..run.first + run.count {
            let mut sums = [F::Sum::zeroed()];
            // SAFETY: the caller vouches for the rows, the inputs and the outputs.
            unsafe {
                for block in 0..self.blocks {
                    for (lane, row) in rows.clone().enumerate() {
                        let pairs = run.matrix.add((row * self.blocks + block) * F::STRIPS);
                        panel.iter_mut().enumerate().for_each(|(at, strip)| strip[lane] = *pairs.add(at));
                    }
                    F::add_panel(&mut sums, panel, None, [&*self.input(entry).add(block)]);
                }
                let sums = rows.clone().zip(by_row(sums[0], F::IS_UNPACKED));
                sums.for_each(|(row, sum)| self.give(self.output(entry, row), [sum]));
            }
        }
    }

    /// `output` must have room for the values, and hold numbers if it is a target.
    #[inline(always)]
    unsafe fn give<const N: usize>(&self, output: *mut f32, values: [f32; N]) {
        // SAFETY: the caller vouches for it.
        unsafe { give(output, values, self.targets.is_some()) }
    }
}

/// `output` must have room for the values, and hold numbers if this `adds` to them.
#[inline(always)]
pub(super) unsafe fn give<const N: usize>(output: *mut f32, mut values: [f32; N], adds: bool) {
    let output = output.cast::<[f32; N]>();
    // SAFETY: the caller vouches for it.
    unsafe {
        if adds {
            values.iter_mut().zip(output.read()).for_each(|(value, earlier)| *value += earlier);
        }
        output.write(values);
    }
}
