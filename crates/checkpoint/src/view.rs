//! Where a format keeps a weight: the name of a tensor, and which of its values they are.

use std::ops::Range;

/// Every `step`th index from `first`, along an axis that has `of`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pick {
    pub first: usize,
    pub step: usize,
    pub of: usize,
}

impl Pick {
    fn all(of: usize) -> Self {
        Self { first: 0, step: 1, of }
    }

    /// From the first index picked for `range` to the last. `range` is not empty.
    pub fn span(self, range: &Range<usize>) -> Range<usize> {
        self.first + range.start * self.step..self.first + (range.end - 1) * self.step + 1
    }
}

/// How each matrix of a weight lies within a matrix of a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    /// Of the tensor.
    pub columns: Pick,
    pub rows: Pick,
    /// Whether the weight's rows are the tensor's columns.
    pub transposed: bool,
}

impl View {
    pub fn whole([columns, rows, _]: [usize; 3]) -> Self {
        Self { columns: Pick::all(columns), rows: Pick::all(rows), transposed: false }
    }
}

/// One of the places where a weight may be. Without picks, it is the whole tensor.
#[derive(Clone, Default)]
pub(crate) struct Name {
    /// A `*` in it stands for the index of a matrix, each of which is then a tensor of its own.
    pub tensor: String,
    pub columns: Option<Pick>,
    pub rows: Option<Pick>,
    pub transposed: bool,
}

impl From<String> for Name {
    fn from(tensor: String) -> Self {
        Self { tensor, ..Self::default() }
    }
}

impl Name {
    pub fn view(&self, [columns, rows, _]: [usize; 3]) -> View {
        let (columns, rows) = if self.transposed { (rows, columns) } else { (columns, rows) };
        View {
            columns: self.columns.unwrap_or(Pick::all(columns)),
            rows: self.rows.unwrap_or(Pick::all(rows)),
            transposed: self.transposed,
        }
    }
}
