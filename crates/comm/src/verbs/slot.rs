//! What one send holds: a header, and then a piece of a message.

use std::io;

use twox_hash::XxHash3_64;

use crate::error::violation;
use crate::link::Envelope;

/// A cache line, so that pieces are aligned.
pub(super) const HEADER_BYTES: usize = 64;
const CHECKSUM_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// The receiver's.
    pub nonce: u32,
    /// How many slots the sender has sent before this one.
    pub sequence: u64,
    /// How many pieces the sender has ever taken out of its receive slots.
    pub credits: u64,
    /// The piece's message and length; `None` in a slot that only brings credits.
    pub piece: Option<(Envelope, usize)>,
}

impl Header {
    /// Completes a slot that ends with its piece.
    pub fn seal(self, slot: &mut [u8], with_checksum: bool) {
        let (envelope, bytes) = self.piece.map_or(([0; 16], u64::MAX), |(of, bytes)| (of.encode(), bytes as u64));
        let [first, second] = bytemuck::cast(envelope);
        let words: [u64; 8] = [0, self.nonce.into(), self.sequence, self.credits, bytes, first, second, 0];
        slot[..HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&words));
        if with_checksum {
            let (checksum, rest) = slot.split_at_mut(CHECKSUM_BYTES);
            checksum.copy_from_slice(&XxHash3_64::oneshot(rest).to_ne_bytes());
        }
    }

    pub fn open(slot: &[u8], with_checksum: bool) -> io::Result<Self> {
        let damaged = || violation("an RDMA message arrived damaged");
        let words: [u64; 8] = bytemuck::pod_read_unaligned(slot.get(..HEADER_BYTES).ok_or_else(damaged)?);
        let [checksum, nonce, sequence, credits, bytes, first, second, _] = words;
        let piece = (bytes != u64::MAX).then(|| (Envelope::decode(bytemuck::cast([first, second])), bytes as usize));
        let end = HEADER_BYTES.saturating_add(piece.map_or(0, |(_, bytes)| bytes));
        let covered = slot.get(CHECKSUM_BYTES..end).ok_or_else(damaged)?;
        if with_checksum && XxHash3_64::oneshot(covered) != checksum {
            return Err(damaged());
        }
        Ok(Self { nonce: nonce as u32, sequence, credits, piece })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        for piece in [None, Some((Envelope { tag: 1, length: 900, label: 3 }, 300))] {
            let header = Header { nonce: 5, sequence: 6, credits: 7, piece };
            let mut slot = vec![9; HEADER_BYTES + piece.map_or(0, |(_, bytes)| bytes)];
            header.seal(&mut slot, true);
            assert_eq!(Header::open(&[&slot[..], b"padding"].concat(), true).unwrap(), header);
            assert!((0..slot.len()).all(|cut| Header::open(&slot[..cut], false).is_err()));
            for bit in 0..8 * slot.len() {
                let mut damaged = slot.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(Header::open(&damaged, true).is_err(), "bit {bit}");
            }
        }
    }
}
