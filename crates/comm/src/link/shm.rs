//! Messages over two single-writer rings in shared memory.
//!
//! A ring holds slots. A slot is one line of header and then a piece of a message, padded to whole lines; it never
//! wraps. Each side keeps its own position privately, and checks every number that it reads from the segment.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{io, slice};

use super::{Envelope, Link, Segment, Sink};
use crate::error::violation;
use crate::os::PollSet;

const LINE: usize = 64;

/// Small enough that the reader copies one piece out while the writer copies the next in.
const MAX_PIECE_BYTES: usize = 64 << 10;

/// Keeps what different cores write on different cache lines, which are 128 bytes on Apple silicon.
#[repr(C, align(128))]
struct Padded<T>(T);

/// One side stores a position and then loads a flag; the other stores the flag and then loads the position. Both
/// use `SeqCst`, so at least one of them sees the other, and no wake-up is lost.
#[repr(C)]
struct RingState {
    written: Padded<AtomicU64>,
    read: Padded<AtomicU64>,
    reader_asleep: Padded<AtomicU32>,
    writer_asleep: Padded<AtomicU32>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct SlotHeader {
    envelope: [u8; Envelope::BYTES],
    piece_bytes: u32,
}

const _: () = assert!(2 * size_of::<RingState>() <= Segment::HEADER_BYTES && size_of::<SlotHeader>() <= LINE);

pub(crate) struct ShmLink {
    segment: Segment,
    outgoing: usize,
    incoming: usize,
    written: u64,
    read: u64,
    /// The peer's read position when last looked at. Looking costs a cache miss, so it waits until room seems short.
    peer_read: u64,
    doorbell: bool,
}

impl ShmLink {
    pub fn new(segment: Segment, is_creator: bool) -> Self {
        let (outgoing, incoming) = if is_creator { (0, 1) } else { (1, 0) };
        Self { segment, outgoing, incoming, written: 0, read: 0, peer_read: 0, doorbell: false }
    }

    fn state(&self, ring: usize) -> &RingState {
        // SAFETY: the page-aligned header holds two states and is mapped as long as `self` lives. They consist of
        // atomics, for which any bits are valid.
        let states = unsafe { &*self.segment.start().cast::<[RingState; 2]>() };
        &states[ring]
    }

    /// The slot at `position`, and the bytes from there to the ring's end: at least a line, as slots are whole lines.
    fn slot(&self, ring: usize, position: u64) -> (*mut u8, usize) {
        let ring_bytes = self.segment.ring_bytes();
        let offset = position as usize & (ring_bytes - 1);
        (self.segment.start().wrapping_add(Segment::HEADER_BYTES + ring * ring_bytes + offset), ring_bytes - offset)
    }

    /// The bytes between two positions, one of which the peer wrote.
    fn filled(&self, written: u64, read: u64) -> io::Result<usize> {
        match usize::try_from(written.wrapping_sub(read)) {
            Ok(bytes) if bytes <= self.segment.ring_bytes() && bytes.is_multiple_of(LINE) => Ok(bytes),
            _ => Err(violation("a position in shared memory is out of range")),
        }
    }

    fn room(&self) -> io::Result<usize> {
        Ok(self.segment.ring_bytes() - self.filled(self.written, self.peer_read)?)
    }

    /// The room for writing, which is looked at afresh if there seems to be less than `wanted`.
    fn room_for(&mut self, wanted: usize) -> io::Result<usize> {
        if self.room()? < wanted {
            self.peer_read = self.state(self.outgoing).read.0.load(SeqCst);
        }
        self.room()
    }

    /// Publishes a slot of `count` bytes that `fill` writes.
    ///
    /// # Safety
    ///
    /// The slot must fit both the room and the bytes before the ring's end.
    unsafe fn write_slot(&mut self, envelope: Envelope, count: usize, fill: impl FnOnce(&mut [u8])) {
        let slot = self.slot(self.outgoing, self.written).0;
        // SAFETY: `LINE + count` bytes from the line-aligned `slot` lie inside the ring, and the reader is past them.
        unsafe {
            slot.cast::<SlotHeader>().write(SlotHeader { envelope: envelope.encode(), piece_bytes: count as u32 });
            fill(slice::from_raw_parts_mut(slot.add(LINE), count));
        }
        self.written += slot_bytes(count) as u64;
        let state = self.state(self.outgoing);
        state.written.0.store(self.written, SeqCst);
        self.doorbell |= take_flag(&state.reader_asleep);
    }
}

fn slot_bytes(piece_bytes: usize) -> usize {
    LINE + piece_bytes.next_multiple_of(LINE)
}

fn take_flag(flag: &Padded<AtomicU32>) -> bool {
    flag.0.load(SeqCst) != 0 && flag.0.swap(0, SeqCst) != 0
}

impl Link for ShmLink {
    fn post(&mut self, envelope: Envelope, rest: &[u8]) -> io::Result<Option<usize>> {
        let wanted = rest.len().min(MAX_PIECE_BYTES);
        let to_end = self.slot(self.outgoing, self.written).1;
        // With one line left before the end, the piece is empty and only moves the position on.
        let Some(fits) = self.room_for(slot_bytes(wanted))?.min(to_end).checked_sub(LINE) else { return Ok(None) };
        let count = wanted.min(fits);
        // SAFETY: `count` is at most `fits`.
        unsafe { self.write_slot(envelope, count, |piece| piece.copy_from_slice(&rest[..count])) };
        Ok(Some(count))
    }

    fn post_in_place(&mut self, envelope: Envelope, fill: &mut dyn FnMut(&mut [u8])) -> io::Result<bool> {
        let (count, to_end) = (envelope.length as usize, self.slot(self.outgoing, self.written).1);
        let fits = slot_bytes(count) <= self.room_for(slot_bytes(count))?.min(to_end);
        if fits {
            // SAFETY: just checked.
            unsafe { self.write_slot(envelope, count, fill) };
        }
        Ok(fits)
    }

    fn has_room(&mut self) -> io::Result<bool> {
        let half = self.segment.ring_bytes() / 2;
        Ok(self.room_for(half)? >= half)
    }

    fn poll(&mut self, sink: Sink<'_>) -> io::Result<bool> {
        let mut available = self.filled(self.state(self.incoming).written.0.load(SeqCst), self.read)?;
        let progressed = available > 0;
        while available > 0 {
            let (slot, to_end) = self.slot(self.incoming, self.read);
            // SAFETY: the line at `slot` is aligned and inside the ring, and any bits are a valid header. The read is
            // volatile so that the length that is checked is the length that is used.
            let header = unsafe { slot.cast::<SlotHeader>().read_volatile() };
            let count = header.piece_bytes as usize;
            if slot_bytes(count) > available.min(to_end) {
                return Err(violation("a length in shared memory is out of range"));
            }
            // SAFETY: the piece lies inside the ring, and the writer leaves it alone until `read` is published.
            let piece = unsafe { slice::from_raw_parts(slot.add(LINE), count) };
            sink(Envelope::decode(header.envelope), piece)?;
            available -= slot_bytes(count);
            self.read += slot_bytes(count) as u64;
            let state = self.state(self.incoming);
            state.read.0.store(self.read, SeqCst);
            self.doorbell |= take_flag(&state.writer_asleep);
        }
        Ok(progressed)
    }

    fn watch(&mut self, read: bool, write: bool, _: &mut PollSet) -> bool {
        let (incoming, outgoing) = (self.state(self.incoming), self.state(self.outgoing));
        let readable = || incoming.written.0.load(SeqCst) != self.read;
        let writable =
            || self.written.wrapping_sub(outgoing.read.0.load(SeqCst)) <= self.segment.ring_bytes() as u64 / 2;
        let ready = || (read && readable()) || (write && writable());
        if ready() {
            return true;
        }
        if read {
            incoming.reader_asleep.0.store(1, SeqCst);
        }
        if write {
            outgoing.writer_asleep.0.store(1, SeqCst);
        }
        ready()
    }

    fn take_doorbell(&mut self) -> bool {
        std::mem::take(&mut self.doorbell)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENVELOPE: Envelope = Envelope { tag: 1, length: 4, label: 2 };

    fn pair() -> (ShmLink, ShmLink) {
        let mut lender = crate::shared::Lender::new(true);
        let (segment, offer) = Segment::create(crate::MAX_RANKS, &mut lender).unwrap();
        let opened = Segment::open(offer, std::time::Duration::from_secs(60)).unwrap();
        (ShmLink::new(segment, true), ShmLink::new(opened, false))
    }

    fn discard(link: &mut ShmLink) -> io::Result<bool> {
        link.poll(&mut |_, _| Ok(()))
    }

    #[test]
    fn bytes_come_out_as_they_went_in_wherever_the_ring_wraps() {
        let (mut writer, mut reader) = pair();
        for length in (0..70_000).step_by(61) {
            let message: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            let mut copy: Vec<u8> = Vec::new();
            while copy.len() < length {
                writer.post(ENVELOPE, &message[copy.len()..]).unwrap().unwrap();
                let mut sink = |_, piece: &[u8]| {
                    copy.extend(piece);
                    Ok(())
                };
                assert!(reader.poll(&mut sink).unwrap());
            }
            assert!(copy == message, "{length} bytes");
        }
    }

    #[test]
    fn the_doorbell_rings_once_and_only_for_a_sleeper() {
        let (mut writer, mut reader) = pair();
        let set = &mut PollSet::default();
        writer.post(ENVELOPE, b"data").unwrap();
        assert!(reader.watch(true, false, set) && discard(&mut reader).unwrap());
        assert!(!writer.take_doorbell() && !reader.take_doorbell());

        assert!(!reader.watch(true, false, set));
        while writer.post(ENVELOPE, b"data").unwrap().is_some() {}
        assert!(writer.take_doorbell() && !writer.take_doorbell());

        assert!(!writer.watch(false, true, set));
        assert!(discard(&mut reader).unwrap() && reader.take_doorbell());
    }

    #[test]
    fn corrupt_positions_and_lengths_are_errors() {
        for position in [1, 1 << 40, u64::MAX - 63] {
            let (mut writer, mut reader) = pair();
            while writer.post(ENVELOPE, b"data").unwrap().is_some() {}
            writer.state(0).written.0.store(position, SeqCst);
            writer.state(0).read.0.store(position, SeqCst);
            assert!(discard(&mut reader).is_err() && writer.post(ENVELOPE, b"data").is_err());
        }
        let (mut writer, mut reader) = pair();
        writer.post(ENVELOPE, b"data").unwrap();
        // SAFETY: this is the first slot of a mapped ring that no other thread uses.
        unsafe { (*writer.slot(0, 0).0.cast::<SlotHeader>()).piece_bytes = u32::MAX };
        assert!(discard(&mut reader).is_err());
    }
}
