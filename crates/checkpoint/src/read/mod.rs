//! Reads a slice of a weight from its tensors, piece by piece, as rows of a ggml type.

mod blocks;
mod disk;
mod floats;
mod k_quants;
mod tensor;

pub(crate) use disk::{Position, Reader, Storage};
pub(crate) use floats::Float;
pub(crate) use tensor::{Scales, Tensor};

use crate::encoding::Encoding;
use crate::view::{Pick, View};
use crate::{DataType, Error, Slice};
use disk::Rows;
use std::ops::Range;
use std::sync::mpsc;

const PIECE_BYTES: usize = 1 << 20;

/// Where a weight is.
pub(crate) struct Place {
    /// One for all its matrices, or one for each.
    pub tensors: Vec<Tensor>,
    pub view: View,
    /// The type in which it is handed out.
    pub stored: DataType,
}

/// Some rows of one matrix.
struct Piece {
    columns: Range<usize>,
    rows: Range<usize>,
    matrix: usize,
}

impl Place {
    /// A tensor that is handed out as it lies in the file.
    pub fn plain(position: Position, stored: DataType, shape: [usize; 3]) -> Self {
        let tensor = Tensor { position, encoding: Encoding::Ggml(stored), columns: shape[0], scales: None };
        Self { tensors: vec![tensor], view: View::whole(shape), stored }
    }

    /// `slice` is not empty, and lies within the weight and on its blocks.
    pub fn read(&self, storage: &Storage, slice: &Slice, sink: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        let [columns, rows, matrices] = &slice.0;
        // Counted in whole rows, since the gaps between partial ones may be read too.
        let row = if self.view.transposed { columns.len() } else { self.view.columns.of };
        let step = (PIECE_BYTES / self.stored.bytes(row).max(1)).max(1);
        let per_matrix = rows.len().div_ceil(step);
        let piece = |index: usize| {
            let start = rows.start + index % per_matrix * step;
            let matrix = matrices.start + index / per_matrix;
            Piece { columns: columns.clone(), rows: start..rows.end.min(start + step), matrix }
        };
        let count = per_matrix * matrices.len();
        let copied = !self.view.transposed && self.tensors[0].encoding == Encoding::Ggml(self.stored);
        let workers = if copied { 1 } else { storage.threads.min(slice.bytes(self.stored) / (PIECE_BYTES / 2)) };
        if workers <= 1 {
            let (mut reader, mut bytes) = (Reader::new(storage), Vec::new());
            return (0..count)
                .try_for_each(|index| self.piece(&mut reader, &piece(index), &mut bytes).map(|()| sink(&bytes)));
        }
        // One core converts more slowly than a disk reads. Workers take turns, and each is at most two pieces ahead.
        std::thread::scope(|scope| {
            let start = |worker: usize| {
                let (sender, receiver) = mpsc::sync_channel(1);
                scope.spawn(move || {
                    let mut reader = Reader::new(storage);
                    (worker..count).step_by(workers).all(|index| {
                        let mut bytes = Vec::new();
                        sender.send(self.piece(&mut reader, &piece(index), &mut bytes).map(|()| bytes)).is_ok()
                    })
                });
                receiver
            };
            let receivers: Vec<_> = (0..workers).map(start).collect();
            let pieces = receivers.iter().cycle().take(count).map_while(|receiver| receiver.recv().ok());
            pieces.into_iter().try_for_each(|bytes| bytes.map(|bytes| sink(&bytes)))
        })
    }

    /// Where `slice` starts, if it is one run of bytes that is handed out as it lies in the file.
    pub fn run_of(&self, Slice([columns, rows, matrices]): &Slice) -> Option<Position> {
        let View { columns: across, rows: down, transposed: false, shift: [0, shift], change: None } = self.view else {
            return None;
        };
        let [tensor] = &self.tensors[..] else { return None };
        let is_plain = tensor.encoding == Encoding::Ggml(self.stored) && across.step == 1 && down.step == 1;
        let is_run = across.span(columns) == (0..tensor.columns) && matrices.len() == 1;
        let before = (matrices.start * shift + down.span(rows).start) * self.stored.bytes(tensor.columns);
        (is_plain && is_run).then_some(Position { offset: tensor.position.offset + before as u64, ..tensor.position })
    }

    fn piece(&self, reader: &mut Reader, piece: &Piece, bytes: &mut Vec<u8>) -> Result<(), Error> {
        let View { columns: column_pick, rows: row_pick, transposed, shift, change } = self.view;
        let (tensor, matrix) = match &self.tensors[..] {
            [stack] => (stack, piece.matrix),
            each => (&each[piece.matrix], 0),
        };
        let (columns, rows) = if transposed { (&piece.rows, &piece.columns) } else { (&piece.columns, &piece.rows) };
        let columns = Pick { first: column_pick.first + matrix * shift[0], ..column_pick }.span(columns);
        let first = matrix * shift[1] + row_pick.span(rows).start;
        let rows = Rows { first, step: row_pick.step, count: rows.len() };
        let is_compact = [DataType::Q4_K, DataType::Q5_K].contains(&self.stored);
        let is_in_order = !transposed && column_pick.step == 1;
        if is_in_order && change.is_none() && (tensor.encoding.nearest() == self.stored || is_compact) {
            return tensor.read_blocks(reader, self.stored, columns, rows, bytes);
        }

        let (values, read) = tensor.read_floats(reader, &columns, rows)?;
        let (origin, across, down) = (columns.start - read.start, column_pick.step, read.len());
        let (column_stride, row_stride) = if transposed { (down, across) } else { (across, down) };
        let mut row = vec![0.0; piece.columns.len()];
        bytes.clear();
        for index in 0..piece.rows.len() {
            let picked = values[origin + index * row_stride..].iter().step_by(column_stride);
            row.iter_mut()
                .zip(picked)
                .for_each(|(value, picked)| *value = change.map_or(*picked, |one| one.apply(*picked)));
            match Float::of(self.stored) {
                Some(float) => float.encode(&row, bytes),
                None => bytes.extend(row.as_chunks().0.iter().flat_map(blocks::q8_0)),
            }
        }
        Ok(())
    }
}
