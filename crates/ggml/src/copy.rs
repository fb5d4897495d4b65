//! Copies within lasting tensors, on their device.

use crate::{Builder, Device, Error, Graph, Kind, Segment, Tensor};

/// A copy onto its own source goes through the scratch memory, in pieces of this many words.
const BOUNCE_WORDS: usize = 2 << 20;
/// Kernels count elements in 32 bits.
const MOST_WORDS: usize = 64 << 20;

/// Rows to copy within a tensor. They start and end at whole words, and the two ranges may overlap.
#[derive(Clone, Copy)]
pub struct RowCopy<'t> {
    pub tensor: &'t Tensor,
    pub from: usize,
    pub to: usize,
    pub count: usize,
}

impl RowCopy<'_> {
    /// `from`, `to` and `count` in words.
    fn words(&self) -> [usize; 3] {
        let bytes = [self.from, self.to, self.count].map(|rows| rows * self.tensor.row_bytes());
        assert!(bytes.iter().all(|bytes| bytes.is_multiple_of(4)), "rows are copied in whole words");
        assert!(!self.tensor.is_repacked() && bytes[0].max(bytes[1]) + bytes[2] <= self.tensor.bytes());
        bytes.map(|bytes| bytes / 4)
    }
}

impl Device {
    /// Queues the copies, in order.
    pub fn copy_rows(&self, copies: &[RowCopy<'_>]) -> Result<(), Error> {
        if self.is_gpu() {
            let (graph, segment) = self.copying_graph(copies);
            return graph.run(self, segment);
        }
        for copy in copies {
            let ([from, to, count], words) = (copy.words(), copy.tensor.address().cast::<u32>());
            assert!(!copy.tensor.on_gpu && copy.tensor.access.is_none());
            // SAFETY: both ranges lie inside the tensor, which is in RAM and not lent out.
            unsafe { std::ptr::copy(words.add(from), words.add(to), count) }
        }
        Ok(())
    }

    /// Grows the scratch memory to what such copies need.
    pub fn prepare_copies(&self, copies: &[RowCopy<'_>]) -> Result<(), Error> {
        if self.is_gpu() { self.copying_graph(copies).0.place(self) } else { Ok(()) }
    }

    fn copying_graph(&self, copies: &[RowCopy<'_>]) -> (Graph, Segment) {
        let builder = Builder::new(self);
        for copy in copies.iter().filter(|copy| copy.from != copy.to) {
            // As integers, since every back end copies those, and none rounds them.
            let words = builder.node(&copy.tensor.part(Kind::I32, [copy.tensor.bytes() / 4, 1, 1], 0));
            let [from, to, count] = copy.words();
            let distance = from.abs_diff(to);
            let piece = distance.clamp(BOUNCE_WORDS, MOST_WORDS);
            let mut starts: Vec<usize> = (0..count).step_by(piece).collect();
            // Each piece is read before another lands on it.
            if to > from {
                starts.reverse();
            }
            for start in starts {
                let length = piece.min(count - start);
                let [source, target] = [from, to].map(|first| words.slice(0, first + start..first + start + length));
                builder.compute(if length > distance { source.contiguous() } else { source }.copy_to(target));
            }
        }
        let segment = builder.cut();
        (builder.finish_in_order(), segment)
    }
}
