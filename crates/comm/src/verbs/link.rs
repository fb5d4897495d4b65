//! Messages over a queue pair, cut into slots.
//!
//! UC drops whatever finds no receive posted, so a piece is sent only against a credit. Credits ride on every slot, and
//! get one of their own once a third of the window is owed. At most three such slots can lie unread, and each end keeps
//! that many receives beyond the window.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::abi::Completion;
use super::queue::{Card, Event, Queue};
use super::slot::{HEADER_BYTES, Header};
use crate::error::violation;
use crate::link::{Envelope, Link, Sink};
use crate::os::PollSet;

const CREDIT_SLOTS: usize = 3;

/// The most that one post takes, so that sends to several peers go side by side.
const BATCH_BYTES: usize = 128 << 10;

/// Without events to sleep on, a wait naps for a 64th of the time that the link has been idle, within these bounds.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// A piece that lies in its receive slot.
struct Arrival {
    slot: usize,
    envelope: Envelope,
    bytes: usize,
}

pub(crate) struct RdmaLink {
    queue: Queue,
    peer_nonce: u32,
    /// The most pieces that may be on their way or unread, in each direction.
    window: u64,
    slots_sent: u64,
    slots_received: u64,
    pieces_sent: u64,
    pieces_credited: u64,
    pieces_taken: u64,
    /// `pieces_taken` as the peer has been told it.
    pieces_reported: u64,
    arrivals: VecDeque<Arrival>,
    /// Held back until the arrivals before it have been taken.
    fault: Option<io::Error>,
    idle_since: Option<Instant>,
    audit: Audit,
}

/// A gap shows only a loss that something follows. For the rest, heartbeats say how much was sent.
#[derive(Default)]
struct Audit {
    own_claim: u64,
    peer_claim: u64,
    stalled_for: Option<Duration>,
}

impl RdmaLink {
    pub(super) fn new(queue: Queue, theirs: Card) -> Self {
        Self {
            peer_nonce: theirs.nonce,
            window: queue.card.slots.min(theirs.slots).saturating_sub(CREDIT_SLOTS).max(1) as u64,
            arrivals: VecDeque::with_capacity(queue.card.slots),
            queue,
            slots_sent: 0,
            slots_received: 0,
            pieces_sent: 0,
            pieces_credited: 0,
            pieces_taken: 0,
            pieces_reported: 0,
            fault: None,
            idle_since: None,
            audit: Audit::default(),
        }
    }

    pub(super) fn piece_bytes(&self) -> usize {
        self.queue.mode.slot_bytes() - HEADER_BYTES
    }

    fn third(&self) -> u64 {
        self.window.div_ceil(CREDIT_SLOTS as u64)
    }

    /// How many pieces could be sent, as far as is known.
    fn room(&self) -> u64 {
        (self.window - (self.pieces_sent - self.pieces_credited)).min(self.queue.free_send_slots() as u64)
    }

    fn has_room_for(&mut self, pieces: u64) -> io::Result<bool> {
        if self.room() < pieces {
            self.advance();
        }
        self.health().map(|()| self.room() >= pieces)
    }

    fn health(&self) -> io::Result<()> {
        self.fault.as_ref().map_or(Ok(()), |fault| Err(io::Error::new(fault.kind(), fault.to_string())))
    }

    /// Takes in all completions and pays the credits that are due.
    fn advance(&mut self) {
        if self.fault.is_none() {
            self.fault = self.reap().and_then(|()| self.return_credits()).err();
        }
    }

    fn reap(&mut self) -> io::Result<()> {
        const BATCH: usize = 8;
        let mut buffer = [Completion::default(); BATCH];
        // A queue holds no more than this, and stray messages must not keep the caller here.
        for _ in 0..=2 * self.queue.card.slots / BATCH {
            let completions = self.queue.poll(&mut buffer)?;
            for completion in completions {
                self.idle_since = None;
                if let Event::Received { slot, bytes } = self.queue.settle(completion)? {
                    self.accept(slot, bytes)?;
                }
            }
            if completions.len() < BATCH {
                break;
            }
        }
        Ok(())
    }

    fn accept(&mut self, slot: usize, bytes: usize) -> io::Result<()> {
        let (content, is_reliable) = (self.queue.received(slot), self.queue.mode.is_reliable());
        // On UC the checksum vouches for the length too.
        let content = if is_reliable { &content[..bytes.min(content.len())] } else { content };
        let header = Header::open(content, !is_reliable)?;
        if header.nonce != self.queue.card.nonce {
            // Another pair's test message, sent down the wrong cable.
            return self.queue.receive(slot);
        }
        if header.sequence != self.slots_received {
            return Err(violation("an RDMA message was lost"));
        }
        if !(self.pieces_credited..=self.pieces_sent).contains(&header.credits) {
            return Err(violation("an RDMA message brings impossible credits"));
        }
        (self.slots_received, self.pieces_credited) = (self.slots_received + 1, header.credits);
        self.audit.stalled_for = None;
        let Some((envelope, bytes)) = header.piece else { return self.queue.receive(slot) };
        self.arrivals.push_back(Arrival { slot, envelope, bytes });
        Ok(())
    }

    fn owes_credits(&self) -> bool {
        self.pieces_taken - self.pieces_reported >= self.third()
    }

    fn return_credits(&mut self) -> io::Result<()> {
        if self.owes_credits() && self.queue.free_send_slots() > 0 { self.send(None, |_| {}) } else { Ok(()) }
    }

    fn send(&mut self, piece: Option<(Envelope, usize)>, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let header = Header { nonce: self.peer_nonce, sequence: self.slots_sent, credits: self.pieces_taken, piece };
        let with_checksum = !self.queue.mode.is_reliable();
        self.queue.send(HEADER_BYTES + piece.map_or(0, |(_, bytes)| bytes), |slot| {
            fill(&mut slot[HEADER_BYTES..]);
            header.seal(slot, with_checksum);
        })?;
        self.slots_sent += 1;
        self.pieces_sent += u64::from(piece.is_some());
        self.pieces_reported = self.pieces_taken;
        Ok(())
    }
}

impl Link for RdmaLink {
    fn post(&mut self, envelope: Envelope, rest: &[u8]) -> io::Result<Option<usize>> {
        let mut taken = None;
        while taken.is_none_or(|taken| taken < rest.len().min(BATCH_BYTES)) && self.has_room_for(1)? {
            let start = taken.unwrap_or(0);
            let piece = &rest[start..rest.len().min(start + self.piece_bytes())];
            self.send(Some((envelope, piece.len())), |out| out.copy_from_slice(piece))?;
            taken = Some(start + piece.len());
        }
        Ok(taken)
    }

    fn post_in_place(&mut self, envelope: Envelope, fill: &mut dyn FnMut(&mut [u8])) -> io::Result<bool> {
        let bytes = envelope.length as usize;
        let fits = bytes <= self.piece_bytes() && self.has_room_for(1)?;
        if fits {
            self.send(Some((envelope, bytes)), fill)?;
        }
        Ok(fits)
    }

    fn has_room(&mut self) -> io::Result<bool> {
        self.has_room_for(self.third())
    }

    fn poll(&mut self, sink: Sink<'_>) -> io::Result<bool> {
        self.advance();
        if self.arrivals.is_empty() {
            return self.health().map(|()| false);
        }
        while let Some(Arrival { slot, envelope, bytes }) = self.arrivals.pop_front() {
            sink(envelope, &self.queue.received(slot)[HEADER_BYTES..][..bytes])?;
            self.pieces_taken += 1;
            if self.fault.is_none() {
                self.fault = self.queue.receive(slot).and_then(|()| self.return_credits()).err();
            }
        }
        Ok(true)
    }

    fn watch(&mut self, read: bool, write: bool, set: &mut PollSet) -> bool {
        // Arming comes before looking, so that no completion falls between the two.
        match self.queue.arm() {
            Ok(Some(descriptor)) => set.add(descriptor, true, false),
            Ok(None) => {
                let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
                set.wake_within((idle / 64).clamp(SHORTEST_NAP, LONGEST_NAP));
            }
            Err(error) => self.fault = self.fault.take().or(Some(error)),
        }
        self.advance();
        self.fault.is_some() || (read && !self.arrivals.is_empty()) || (write && self.room() >= self.third())
    }

    fn has_unsent(&self) -> bool {
        self.owes_credits()
    }

    fn flush(&mut self) -> io::Result<bool> {
        if !self.owes_credits() {
            return Ok(false);
        }
        self.advance();
        self.health().map(|()| !self.owes_credits())
    }

    fn audit(&mut self, elapsed: Duration, patience: Duration) -> io::Result<Option<u64>> {
        self.advance();
        if self.arrivals.is_empty() {
            self.health()?;
        }
        let audit = &mut self.audit;
        let stalled_for = audit.stalled_for.map_or(Duration::ZERO, |before| before + elapsed);
        audit.stalled_for = (self.slots_received < audit.peer_claim).then_some(stalled_for);
        if audit.stalled_for.is_some_and(|time| time >= patience) {
            return Err(violation("an RDMA message was sent and never arrived"));
        }
        let before = std::mem::replace(&mut audit.own_claim, self.slots_sent);
        Ok((before < self.slots_sent).then_some(self.slots_sent))
    }

    fn expect(&mut self, count: u64) {
        self.audit.peer_claim = count;
    }
}
