//! Products with interleaved weights as operations, and how threads divide them.

use super::format::Format;
use super::reading::Reading;
use super::tiles::{Product, Run};
use super::width::Width;
use super::{Kernel, Operand, custom, gate, is_usable, share};
use crate::context::RawTensor;
use crate::interleaved::GROUP_ROWS;
use crate::ops::Pairing;
use crate::{Indices, Kind, Node, Pairs, Tensor};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Threads take work as they come free, so that a slow core does not hold up the others.
const TASKS_PER_THREAD: usize = 8;
/// A task with fewer bytes of weights would read memory in streams too short for its full speed.
const TASK_BYTES: usize = 512 << 10;
/// Rounded inputs follow a cache line that counts the tasks taken.
const COUNTER_BYTES: usize = 64;
/// The flags in an operation's word. Its tokens name rows of its result, and not of its input.
const SUMS: usize = 1;
/// The first half of a matrix's rows gates the second, with vectors of 256 bits or of 512.
const GATES: usize = 2;
const HAS_AVX512: usize = 4;
/// With fewer inputs for each matrix, memory sets the pace. The AVX2 kernels are tuned for that.
const LEAST_WIDE_INPUTS: usize = 3;

/// The two operations of a product, and the size of a block that the first hands to the second.
pub(super) struct Kernels {
    round_inputs: Kernel,
    multiply: Kernel,
    block: usize,
    rounded_bytes: usize,
}

impl Kernels {
    pub fn of<F: Format>() -> Self {
        let (block, rounded_bytes) = (F::BLOCK_VALUES, size_of::<F::Rounded>());
        Self { round_inputs: round_inputs::<F>, multiply: multiply::<F>, block, rounded_bytes }
    }
}

pub(crate) fn multiplies(kind: Kind, columns: usize) -> bool {
    is_usable() && Width::Avx2.kernels(kind).is_some_and(|kernels| columns.is_multiple_of(kernels.block))
}

/// `None` unless the matrices are interleaved.
pub(crate) fn project<'g>(input: Node<'g>, matrices: &Tensor, pairing: Pairing<'g>) -> Option<Node<'g>> {
    describe(input, matrices, pairing, false)
}

/// As `Node::project_gated`.
pub(crate) fn project_gated<'g>(input: Node<'g>, matrices: &Tensor, pairs: Option<Pairs<'g>>) -> Option<Node<'g>> {
    let pairing = pairs.map_or(Pairing::None, Pairing::Spread);
    matrices.shape()[1].is_multiple_of(2 * GROUP_ROWS).then(|| describe(input, matrices, pairing, true))?
}

fn describe<'g>(input: Node<'g>, matrices: &Tensor, pairing: Pairing<'g>, gates: bool) -> Option<Node<'g>> {
    let matrices = matrices.interleaved.then(|| input.builder.wrap(input.builder.keep(matrices)))?;
    let ([columns, rows, count], [width, outputs, stacked]) = (input.shape(), matrices.shape());
    assert!(input.kind() == Kind::F32 && columns == width, "an input does not fit its matrix");
    let list = |Indices { node, bound }: Indices<'g>, most: usize, shape: [usize; 3]| {
        assert!(bound <= most && node.shape() == shape, "indices do not fit a product");
        if node.is_view() { node.contiguous() } else { node }
    };
    let outputs = if gates { outputs / 2 } else { outputs };
    let mut unrounded = vec![input];
    let (word, shape, lists) = match pairing {
        Pairing::None => (0, [outputs, rows, count], Vec::new()),
        Pairing::ByRow(experts) => (0, [outputs, rows, count], vec![list(experts, stacked, [rows, count, 1])]),
        Pairing::Spread(pairs) => {
            let shape @ [_, length, _] = pairs.experts.node.shape();
            assert_eq!(shape, [1, length, 1]);
            (
                0,
                [outputs, 1, length],
                vec![list(pairs.experts, stacked, shape), list(pairs.tokens, rows * count, shape)],
            )
        }
        Pairing::Sum(pairs, weights) => {
            assert!(weights.kind() == Kind::F32 && weights.shape() == [1, rows, count], "each pair has a weight");
            unrounded.push(weights);
            let (shape, tokens) = ([rows, count, 1], pairs.tokens.bound);
            (SUMS, [outputs, tokens, 1], vec![list(pairs.experts, stacked, shape), list(pairs.tokens, tokens, shape)])
        }
    };
    let entries = (rows * count).max(shape[1] * shape[2]);
    let width = if entries >= LEAST_WIDE_INPUTS * stacked { Width::in_use() } else { Width::Avx2 };
    let Kernels { round_inputs, multiply, block, rounded_bytes } = width.kernels(matrices.kind())?;
    let word = word | if gates { GATES } else { 0 } | if width.has_avx512() { HAS_AVX512 } else { 0 };
    let bytes = COUNTER_BYTES + rows * count * columns / block * rounded_bytes;
    // SAFETY: both results have the sizes that the kernels write, and what they read has just been checked.
    // The width in use is one that this CPU has.
    unsafe {
        let rounded = custom(round_inputs, 0, Kind::I32, [bytes / 4, 1, 1], &unrounded);
        Some(custom(multiply, word, Kind::F32, shape, &[&[rounded, matrices], &lists[..]].concat()))
    }
}

#[target_feature(enable = "avx2,f16c")]
unsafe extern "C" fn round_inputs<F: Format>(result: RawTensor, thread: c_int, threads: c_int, _: *mut c_void) {
    // SAFETY: `project` made this operation, and each thread writes rows of its own. ggml aligns every tensor.
    unsafe {
        let [Some(input), weights] = [0, 1].map(|at| Operand::of(result, at)) else { return };
        let result = Operand::new(result);
        let ([columns, rows, count], rounded) = (input.shape, result.data.add(COUNTER_BYTES).cast::<F::Rounded>());
        if thread == 0 {
            result.data.cast::<usize>().write(0);
        }
        for row in share(rows * count, thread as usize, threads as usize) {
            let values = std::slice::from_raw_parts(input.row(row % rows, row / rows), columns);
            let weight = weights.map_or(1.0, |weights| *weights.row(row % rows, row / rows));
            for (index, block) in values.chunks_exact(F::BLOCK_VALUES).enumerate() {
                rounded.add(row * columns / F::BLOCK_VALUES + index).write(F::round(block, weight));
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe extern "C" fn multiply<F: Format>(result: RawTensor, thread: c_int, threads: c_int, word: *mut c_void) {
    // SAFETY: `project` made this operation, and ggml's barrier has made the rounded inputs and the counter visible.
    // Each part of the result is written by one thread: that of its columns, or the one that has taken its task.
    unsafe {
        let [Some(rounded), Some(matrices), experts, tokens] = [0, 1, 2, 3].map(|at| Operand::of(result, at)) else {
            return;
        };
        let (result, thread, threads) = (Operand::new(result), thread as usize, threads as usize);
        let list = |list: Operand| std::slice::from_raw_parts(list.row::<i32>(0, 0), list.shape[0] * list.shape[1]);
        let ([columns, rows, _], outputs) = (matrices.shape, result.shape[1] * result.shape[2]);
        let [sums, gates, has_avx512] = [SUMS, GATES, HAS_AVX512].map(|flag| word.addr() & flag != 0);
        let (tokens, groups) = (tokens.map(list), result.shape[0].div_ceil(GROUP_ROWS));
        let product = Product::<F> {
            inputs: rounded.data.add(COUNTER_BYTES).cast(),
            outputs: result.row(0, 0),
            stride: result.shape[0],
            sources: tokens.filter(|_| !sums),
            targets: tokens.filter(|_| sums),
            reading: Reading::of::<F>(),
            rows,
            blocks: columns / F::BLOCK_VALUES,
        };
        // Neighbours that take the same expert share the reading of its weights.
        let (experts, rows_each) = experts.map_or((&[0][..], outputs), |experts| (list(experts), 1));
        let runs = experts.chunk_by(i32::eq).scan(0, |end, run| {
            let (first, count) = (*end, run.len() * rows_each);
            *end += count;
            Some(Run { matrix: matrices.row(0, run[0] as usize), first, count })
        });

        if sums {
            let own = share(groups, thread, threads);
            let [start, end] = [own.start, own.end].map(|group| rows.min(group * GROUP_ROWS));
            (0..outputs).for_each(|token| result.row::<f32>(token, 0).add(start).write_bytes(0, end - start));
            return runs.for_each(|run| product.compute(run, own.clone()));
        }
        let count = runs.clone().count();
        let each = (count * matrices.strides[1] / TASK_BYTES / threads).clamp(1, TASKS_PER_THREAD);
        // A task is a stretch of the groups of all runs, one after another.
        let (taken, tasks, mut task) = (AtomicUsize::from_ptr(rounded.data.cast()), each * threads, thread);
        while task < tasks {
            let own = share(count * groups, task, tasks);
            for (index, run) in runs.clone().enumerate().take(own.end.div_ceil(groups)).skip(own.start / groups) {
                let own = own.start.saturating_sub(index * groups)..groups.min(own.end - index * groups);
                if gates { gate::compute(&product, run, own, has_avx512) } else { product.compute(run, own) }
            }
            task = threads + taken.fetch_add(1, Ordering::Relaxed);
        }
    }
}
