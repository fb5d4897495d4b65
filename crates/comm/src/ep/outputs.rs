//! The rows that this rank's experts have produced, found by received token.

use std::ops::Range;

use super::kernels::Addend;
use super::rows::nth;
use super::{Handle, Layout};
use crate::Error;
use crate::endpoint::Endpoint;

pub(super) struct Outputs<'a> {
    pub handle: Handle,
    pub row_bytes: usize,
    /// Whether there is a row for each pair, and not one for each token.
    by_pair: bool,
    /// Whether the weights of the dispatch apply.
    weighted: bool,
    rows: Storage<'a>,
}

enum Storage<'a> {
    Borrowed(&'a [u8]),
    /// Some of the rows, and for each token or pair its place among them.
    Kept {
        bytes: Vec<u8>,
        places: Vec<u32>,
    },
}

impl<'a> Outputs<'a> {
    pub fn new(handle: &Handle, layout: Layout, rows: &'a [u8], row_bytes: usize, weighted: bool) -> Self {
        Self {
            handle: handle.clone(),
            row_bytes,
            by_pair: layout != Layout::Tokens,
            weighted,
            rows: Storage::Borrowed(rows),
        }
    }

    /// The rows of a received token, in the order of its choices.
    pub fn of_token(&self, token: usize) -> impl Iterator<Item = Addend<'_>> {
        self.entries(token)
            .map(|entry| (self.row(entry), if self.weighted { self.handle.weights()[entry] } else { 1.0 }))
    }

    /// The rows of consecutive tokens, if they are one each and lie side by side.
    pub fn run(&self, tokens: &Range<usize>) -> Option<&[u8]> {
        match self.rows {
            Storage::Borrowed(rows) if !self.by_pair => {
                Some(&rows[tokens.start * self.row_bytes..tokens.end * self.row_bytes])
            }
            _ => None,
        }
    }

    pub fn count(&self, token: usize) -> usize {
        self.entries(token).count()
    }

    /// Copies the rows of `tokens`, which are then the only ones left.
    pub fn keep(
        self,
        tokens: impl Iterator<Item = usize> + Clone,
        endpoint: &mut Endpoint,
    ) -> Result<Outputs<'static>, Error> {
        let entries = || tokens.clone().flat_map(|token| self.entries(token));
        let mut bytes = endpoint.borrow_buffer(entries().count() * self.row_bytes)?;
        let mut places = vec![0; self.handle.received_tokens() * self.entries_per_token()];
        for (place, entry) in entries().enumerate() {
            bytes.extend_from_slice(self.row(entry));
            places[entry] = place as u32;
        }
        let Self { handle, row_bytes, by_pair, weighted, .. } = self;
        Ok(Outputs { handle, row_bytes, by_pair, weighted, rows: Storage::Kept { bytes, places } })
    }

    pub fn release(self, endpoint: &mut Endpoint) {
        if let Storage::Kept { bytes, .. } = self.rows {
            endpoint.return_buffer(bytes);
        }
    }

    fn entries_per_token(&self) -> usize {
        if self.by_pair { self.handle.top_k() } else { 1 }
    }

    /// The token itself, or those of its pairs that are on this rank.
    fn entries(&self, token: usize) -> impl Iterator<Item = usize> {
        let count = self.entries_per_token();
        (token * count..(token + 1) * count).filter(|&entry| !self.by_pair || self.handle.slot_rows()[entry] >= 0)
    }

    fn row(&self, entry: usize) -> &[u8] {
        match &self.rows {
            Storage::Borrowed(rows) if self.by_pair => {
                nth(rows, self.handle.slot_rows()[entry] as usize, self.row_bytes)
            }
            Storage::Borrowed(rows) => nth(rows, entry, self.row_bytes),
            Storage::Kept { bytes, places } => nth(bytes, places[entry] as usize, self.row_bytes),
        }
    }
}
