//! Messages of one peer that have arrived and not been asked for, or been sent and not yet fitted into the link.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::pool::Pool;
use crate::MAX_MESSAGE_BYTES;
use crate::error::violation;
use crate::link::{Envelope, Link};

/// What a queued message costs beyond its bytes, so that empty messages cannot pile up without limit either.
const MESSAGE_OVERHEAD: usize = 64;

pub(super) const OUTBOX_BYTES: usize = 32 << 20;

/// The channel of collectives, just above those of callers.
pub(super) const COLLECTIVE_TAG: u32 = 1 << 16;

/// The channel of sessions, whose messages are taken by label and not in the order of their arrival.
pub(super) const SESSION_TAG: u32 = COLLECTIVE_TAG + 1;

/// The channel of requests for rows of a table.
pub(super) const REQUEST_TAG: u32 = COLLECTIVE_TAG + 2;

pub(super) struct Message {
    pub envelope: Envelope,
    pub bytes: Vec<u8>,
}

impl Message {
    fn cost(&self) -> usize {
        self.bytes.len() + MESSAGE_OVERHEAD
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    by_tag: BTreeMap<u32, VecDeque<Message>>,
    /// Keyed by label and then by arrival.
    by_label: BTreeMap<(u64, u64), Message>,
    partial: Option<Message>,
    unread_bytes: usize,
    arrived: u64,
}

impl Inbox {
    /// The size of the complete messages held. Readers stop at a limit on this.
    pub fn unread_bytes(&self) -> usize {
        self.unread_bytes
    }

    /// How many messages have ever been completed.
    pub fn arrived(&self) -> u64 {
        self.arrived
    }

    pub fn add_piece(&mut self, envelope: Envelope, piece: &[u8], pool: &mut Pool) -> io::Result<()> {
        let length = envelope.length as usize;
        if length > MAX_MESSAGE_BYTES || envelope.tag > REQUEST_TAG {
            return Err(violation("a message has an impossible length or tag"));
        }
        let mut message = match self.partial.take() {
            Some(message) => message,
            None => Message { envelope, bytes: pool.take(capacity_for(envelope.tag, length))? },
        };
        if message.envelope != envelope || message.bytes.len() + piece.len() > length {
            return Err(violation("a piece does not fit its message"));
        }
        message.bytes.extend_from_slice(piece);
        if message.bytes.len() < length {
            self.partial = Some(message);
        } else {
            self.arrived += 1;
            self.unread_bytes += message.cost();
            if envelope.tag == SESSION_TAG {
                self.by_label.insert((envelope.label, self.arrived), message);
            } else {
                self.by_tag.entry(envelope.tag).or_default().push_back(message);
            }
        }
        Ok(())
    }

    pub fn take(&mut self, tag: u32) -> Option<Message> {
        let message = self.by_tag.get_mut(&tag)?.pop_front()?;
        self.unread_bytes -= message.cost();
        Some(message)
    }

    pub fn holds(&self, tag: u32) -> bool {
        self.by_tag.get(&tag).is_some_and(|queue| !queue.is_empty())
    }

    pub fn take_labelled(&mut self, label: u64) -> Option<Vec<u8>> {
        let key = *self.by_label.range((label, 0)..=(label, u64::MAX)).next()?.0;
        let message = self.by_label.remove(&key)?;
        self.unread_bytes -= message.cost();
        Some(message.bytes)
    }

    pub fn discard_labelled(&mut self, is_stale: impl Fn(u64) -> bool, pool: &mut Pool) {
        for (_, message) in self.by_label.extract_if(.., |&(label, _), _| is_stale(label)) {
            self.unread_bytes -= message.cost();
            pool.give(message.bytes);
        }
    }
}

/// The messages of sessions vary in length, so their buffers come in few sizes that the pool can match.
fn capacity_for(tag: u32, length: usize) -> usize {
    if tag == SESSION_TAG { length.next_power_of_two() } else { length }
}

/// Holds the rest of each message: the first may have been posted in part before it was queued.
#[derive(Default)]
pub(super) struct Outbox {
    queue: VecDeque<Message>,
    front_posted: usize,
    bytes: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Queues a copy of `rest` if there is room for it.
    pub fn try_push(&mut self, envelope: Envelope, rest: &[u8], pool: &mut Pool) -> bool {
        self.bytes + rest.len() <= OUTBOX_BYTES && self.push(envelope, rest, pool).is_ok()
    }

    pub fn push(&mut self, envelope: Envelope, rest: &[u8], pool: &mut Pool) -> io::Result<()> {
        let mut bytes = pool.take(capacity_for(envelope.tag, rest.len()))?;
        bytes.extend_from_slice(rest);
        let message = Message { envelope, bytes };
        self.bytes += message.cost();
        self.queue.push_back(message);
        Ok(())
    }

    /// Posts one piece, and says whether the link took it.
    pub fn post_next(&mut self, link: &mut dyn Link, pool: &mut Pool) -> io::Result<bool> {
        let Some(front) = self.queue.front() else { return Ok(false) };
        let Some(count) = link.post(front.envelope, &front.bytes[self.front_posted..])? else { return Ok(false) };
        self.front_posted += count;
        if let Some(finished) = self.queue.pop_front_if(|front| front.bytes.len() == self.front_posted) {
            self.front_posted = 0;
            self.bytes -= finished.cost();
            pool.give(finished.bytes);
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn envelope(tag: u32, length: u32) -> Envelope {
        Envelope { tag, length, label: 0 }
    }

    #[test]
    fn pieces_that_contradict_their_envelope_are_refused() {
        let pool = &mut Pool::default();
        for (envelope, piece) in
            [(envelope(0, u32::MAX), &b""[..]), (envelope(u32::MAX, 1), b"a"), (envelope(0, 1), b"ab")]
        {
            assert!(Inbox::default().add_piece(envelope, piece, pool).is_err(), "{envelope:?}");
        }
        let mut inbox = Inbox::default();
        inbox.add_piece(envelope(0, 2), b"a", pool).unwrap();
        assert!(inbox.add_piece(envelope(1, 2), b"b", pool).is_err());
    }

    #[test]
    fn even_empty_messages_fill_the_outbox() {
        let (mut outbox, mut pool) = (Outbox::default(), Pool::default());
        assert!((0..OUTBOX_BYTES).any(|_| !outbox.try_push(envelope(0, 0), b"", &mut pool)));
    }
}
