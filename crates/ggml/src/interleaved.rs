//! The layout of quantized weights for our product: each lane of a vector follows one row, so no sum crosses lanes.
//!
//! The rows of a group take turns, two bytes at a time. It takes the same room as ggml's layout, and rows past a
//! matrix's last whole group stay as they are.

use bytemuck::{cast_slice, cast_slice_mut};

pub(crate) const GROUP_ROWS: usize = 16;

/// Rearranges a stack of matrices in place.
pub(crate) fn interleave(bytes: &mut [u8], row_bytes: usize, rows: usize) {
    let mut plain: Vec<[u8; 2]> = Vec::new();
    let matrices = bytes.chunks_exact_mut(rows * row_bytes);
    for group in matrices.flat_map(|matrix| matrix.chunks_exact_mut(GROUP_ROWS * row_bytes)) {
        cast_slice(group).clone_into(&mut plain);
        let rows: [&[[u8; 2]]; GROUP_ROWS] = std::array::from_fn(|row| &plain[row * row_bytes / 2..][..row_bytes / 2]);
        for (column, pairs) in cast_slice_mut::<_, [[u8; 2]; GROUP_ROWS]>(group).iter_mut().enumerate() {
            *pairs = std::array::from_fn(|row| rows[row][column]);
        }
    }
}

/// Gives one row of a matrix back in ggml's layout.
pub(crate) fn read_row(matrix: &[u8], row: usize, out: &mut [u8]) {
    let Some(group) = matrix.chunks_exact(GROUP_ROWS * out.len()).nth(row / GROUP_ROWS) else {
        return out.copy_from_slice(&matrix[row * out.len()..][..out.len()]);
    };
    for (pair, pairs) in cast_slice_mut(out).iter_mut().zip(cast_slice::<_, [[u8; 2]; GROUP_ROWS]>(group)) {
        *pair = pairs[row % GROUP_ROWS];
    }
}

/// Gives whole rows of a matrix back in ggml's layout, from the start of a group on.
pub(crate) fn deinterleave(rows: &[u8], row_bytes: usize, out: &mut [u8]) {
    const RUN: usize = 8;
    for (group, out) in rows.chunks(GROUP_ROWS * row_bytes).zip(out.chunks_mut(GROUP_ROWS * row_bytes)) {
        if group.len() < GROUP_ROWS * row_bytes {
            return out.copy_from_slice(group);
        }
        // Squares of a fixed size, which the compiler turns into vector shuffles.
        let (runs, rest) = cast_slice::<_, [[u8; 2]; GROUP_ROWS]>(group).as_chunks::<RUN>();
        let out: &mut [[u8; 2]] = cast_slice_mut(out);
        for (index, run) in runs.iter().enumerate() {
            let run: [[u16; GROUP_ROWS]; RUN] = bytemuck::cast(*run);
            let turned: [[u16; RUN]; GROUP_ROWS] = std::array::from_fn(|row| run.map(|column| column[row]));
            for (row, values) in turned.iter().enumerate() {
                out[row * row_bytes / 2 + index * RUN..][..RUN].copy_from_slice(cast_slice(values));
            }
        }
        for (column, pairs) in (runs.len() * RUN..).zip(rest) {
            pairs.iter().enumerate().for_each(|(row, &pair)| out[row * row_bytes / 2 + column] = pair);
        }
    }
}
