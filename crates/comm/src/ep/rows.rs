//! The caller's memory that rows are read from and written to.

use super::kernels::copy_past_cache;
use super::{Handle, Layout};
use crate::error::{exact_length, in_range, least_length, whole_units};
use crate::{Error, MAX_MESSAGE_BYTES};

/// Scales come in packs of this size: one F32, or four exponents.
const PACK_BYTES: usize = 4;

/// An output of this size has left the cache by the time that it is read.
const BEYOND_CACHE_BYTES: usize = 12 << 20;

/// Writing past the cache has a fixed cost for each row, which shorter ones do not earn back.
const LONG_ROW_BYTES: usize = 2048;

/// A type that rows are summed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    Bf16,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

/// One row for each token. A dispatch only moves the bytes, so they may be of any type.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    pub data: &'a [u8],
    pub row_bytes: usize,
    /// A second row for each token, such as the scales of FP8.
    pub scales: &'a [u8],
    /// A multiple of 4, or 0 for no scales.
    pub scale_bytes: usize,
}

impl<'a> Rows<'a> {
    pub fn plain(data: &'a [u8], row_bytes: usize) -> Self {
        Self { data, row_bytes, scales: &[], scale_bytes: 0 }
    }

    pub(super) fn check(&self, tokens: usize) -> Result<(), Error> {
        in_range("the size of a row in bytes", self.row_bytes, 1, MAX_MESSAGE_BYTES / 2)?;
        in_range("the size of a row's scales in bytes", self.scale_bytes, 0, MAX_MESSAGE_BYTES / 2)?;
        whole_units("the size of a row's scales in bytes", self.scale_bytes, PACK_BYTES)?;
        exact_length("the input in bytes", self.data.len(), tokens * self.row_bytes)?;
        exact_length("the input of scales in bytes", self.scales.len(), tokens * self.scale_bytes)
    }

    /// On the wire, each row is followed by its scales.
    pub(super) fn wire_bytes(&self) -> usize {
        self.row_bytes + self.scale_bytes
    }

    pub(super) fn get(&self, token: usize) -> (&'a [u8], &'a [u8]) {
        (nth(self.data, token, self.row_bytes), nth(self.scales, token, self.scale_bytes))
    }
}

/// Room for at least [`Handle::rows`] rows. Those that no token fills are left as they are.
#[derive(Debug)]
pub struct RowsMut<'a> {
    pub data: &'a mut [u8],
    pub scales: &'a mut [u8],
    /// Whether to clear the gaps of [`Layout::Expanded`].
    pub zero_padding: bool,
    /// Makes the scales column-major in blocks of `b` rows: pack `p` of row `r` is at `(r / b * packs + p) * b + r % b`.
    pub scale_block: Option<usize>,
}

impl<'a> RowsMut<'a> {
    pub fn plain(data: &'a mut [u8]) -> Self {
        Self { data, scales: &mut [], zero_padding: false, scale_block: None }
    }
}

pub(super) fn nth(rows: &[u8], index: usize, row_bytes: usize) -> &[u8] {
    &rows[index * row_bytes..][..row_bytes]
}

/// Puts received tokens into their rows.
pub(super) struct Placer<'a> {
    out: RowsMut<'a>,
    handle: &'a Handle,
    row_bytes: usize,
    scale_bytes: usize,
    beyond_cache: bool,
}

impl<'a> Placer<'a> {
    pub fn new(out: RowsMut<'a>, handle: &'a Handle, input: &Rows<'_>) -> Result<Self, Error> {
        let Rows { row_bytes, scale_bytes, .. } = *input;
        let block = out.scale_block.filter(|_| handle.rows() > 0).unwrap_or(1);
        in_range("the block of scales", block, 1, super::routing::MAX_ROWS)?;
        least_length("the output in bytes", out.data.len(), handle.rows() * row_bytes)?;
        let scale_rows = handle.rows().next_multiple_of(block);
        least_length("the output of scales in bytes", out.scales.len(), scale_rows * scale_bytes)?;
        let beyond_cache = row_bytes >= LONG_ROW_BYTES && handle.filled_rows() * row_bytes >= BEYOND_CACHE_BYTES;
        let mut placer = Self { out, handle, row_bytes, scale_bytes, beyond_cache };
        if let (true, Layout::Expanded { alignment }) = (placer.out.zero_padding, handle.layout()) {
            for (&start, &count) in handle.expert_starts().iter().zip(handle.expert_counts()) {
                let end = (start + count) as usize;
                (end..end.next_multiple_of(alignment)).for_each(|row| placer.write(row, None));
            }
        }
        Ok(placer)
    }

    /// Writes a row and its scales, or else zeros, wherever this received token belongs.
    pub fn place(&mut self, token: usize, content: Option<(&[u8], &[u8])>) {
        let handle = self.handle;
        if handle.layout() == Layout::Tokens {
            return self.write(token, content);
        }
        for &row in handle.slot_rows()[token * handle.top_k()..][..handle.top_k()].iter().filter(|&&row| row >= 0) {
            self.write(row as usize, content);
        }
    }

    fn write(&mut self, row: usize, content: Option<(&[u8], &[u8])>) {
        let out = &mut self.out.data[row * self.row_bytes..][..self.row_bytes];
        match content {
            Some((data, _)) if self.beyond_cache => copy_past_cache(data, out),
            Some((data, _)) => out.copy_from_slice(data),
            None => out.fill(0),
        }
        let (packs, block) = (self.scale_bytes / PACK_BYTES, self.out.scale_block.unwrap_or(1));
        let first = row / block * packs * block + row % block;
        let out = self.out.scales.as_chunks_mut::<PACK_BYTES>().0;
        for pack in 0..packs {
            out[first + pack * block] = content.map_or([0; PACK_BYTES], |(_, scales)| scales.as_chunks().0[pack]);
        }
    }
}
