//! The blocking operations: send, receive, exchange and leave.

use std::time::Duration;

use super::Endpoint;
use super::peer::{INBOX_BYTES, Presence};
use super::queues::{COLLECTIVE_TAG, Message};
use super::wait::Interest;
use crate::control::{Cause, Notice};
use crate::error::{fits_message, known_rank};
use crate::link::Envelope;
use crate::ranks::bit;
use crate::{Error, MAX_RANKS};

/// From this size a sent message is worth waking the peer's service thread, to read it while the peer computes.
pub(super) const ANNOUNCE_BYTES: usize = 256 << 10;

/// The longest that leaving waits for peers to take what was sent.
const LINGER: Duration = Duration::from_secs(30);

/// One call of a collective, which all members must make alike.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub operation: &'static str,
    pub members: &'a [usize],
    /// A digest of everything that the members must agree on.
    pub label: u64,
}

fn envelope(tag: u32, label: u64, bytes: &[u8]) -> Result<Envelope, Error> {
    fits_message(bytes)?;
    Ok(Envelope { tag, length: bytes.len() as u32, label })
}

impl Endpoint {
    pub fn send(&mut self, to: usize, tag: u16, bytes: &[u8]) -> Result<(), Error> {
        let index = self.peer_index(to)?;
        let envelope = envelope(tag.into(), 0, bytes)?;
        let interest = Interest { read: bit(to), write: bit(to) };
        let mut wait = self.begin_wait(self.deadlines.timeout);
        self.begin_message(index, bytes.len());
        let mut rest = bytes;
        loop {
            self.health()?;
            let peer = &mut self.peers[index];
            if peer.presence != Presence::Present {
                return Err(self.absence(to));
            }
            if bytes.len() >= ANNOUNCE_BYTES {
                peer.announce();
            }
            let mut progressed = true;
            match peer.post(envelope, rest) {
                Some(count) if count == rest.len() => return Ok(()),
                Some(count) => rest = &rest[count..],
                None if peer.outbox.try_push(envelope, rest, &mut self.pool) => {
                    peer.mid_message = false;
                    return Ok(());
                }
                None => progressed = self.advance_transfers(interest, INBOX_BYTES),
            }
            if !self.pause(&mut wait, progressed, interest) {
                self.lose(to, Cause::Timeout(self.deadlines.timeout));
            }
        }
    }

    pub fn receive(&mut self, from: usize, tag: u16) -> Result<Vec<u8>, Error> {
        Ok(self.await_message(from, tag.into())?.bytes)
    }

    pub fn receive_within(&mut self, from: usize, tag: u16, limit: Duration) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.message_within(from, tag.into(), limit)?.map(|message| message.bytes))
    }

    pub fn receive_into(&mut self, from: usize, tag: u16, out: &mut [u8]) -> Result<(), Error> {
        let bytes = self.receive(from, tag)?;
        self.expect_length(from, &bytes, out.len())?;
        out.copy_from_slice(&bytes);
        self.pool.give(bytes);
        Ok(())
    }

    pub fn expect_length(&self, from: usize, bytes: &[u8], expected: usize) -> Result<(), Error> {
        if bytes.len() == expected {
            return Ok(());
        }
        Err(Error::LengthMismatch { peer: self.name(from), expected, found: bytes.len() })
    }

    /// Gives each other member `part(its index)` and returns what each gave this rank, whose own entry is empty.
    ///
    /// A member that has left or called differently is reported only after all the others have been heard, which
    /// leaves the channel of collectives in step.
    pub fn exchange<'a>(&mut self, call: Call<'_>, part: impl Fn(usize) -> &'a [u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.scatter(call, part)?;
        let mut parts = std::mem::take(&mut self.spare_parts);
        let mut first_error = None;
        for &member in call.members {
            match if member == self.rank { Ok(Vec::new()) } else { self.collect(call, member) } {
                Ok(bytes) => parts.push(bytes),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(parts), Err)
    }

    /// Takes back the result of an exchange, to use its buffers again.
    pub fn recycle(&mut self, mut parts: Vec<Vec<u8>>) {
        parts.drain(..).for_each(|part| self.pool.give(part));
        self.spare_parts = parts;
    }

    /// Posts `part(its index)` to each other member that is present, to all side by side and without copying.
    pub fn scatter<'a>(&mut self, call: Call<'_>, part: impl Fn(usize) -> &'a [u8]) -> Result<(), Error> {
        let own_rank = self.rank;
        let others = || call.members.iter().copied().enumerate().filter(move |&(_, member)| member != own_rank);
        others().try_for_each(|(position, _)| envelope(COLLECTIVE_TAG, call.label, part(position)).map(drop))?;
        let mut wait = self.begin_wait(self.deadlines.timeout);
        let mut interest = Interest::NONE;
        for (position, member) in others() {
            self.begin_message(self.index_of(member), part(position).len());
            interest.read |= bit(member);
        }
        interest.write = interest.read;
        let mut posted = [0_u32; MAX_RANKS];
        loop {
            self.health()?;
            let mut progressed = false;
            for (position, member) in others() {
                if interest.write & bit(member) == 0 {
                    continue;
                }
                let (index, bytes) = (self.index_of(member), part(position));
                let peer = &mut self.peers[index];
                let rest = &bytes[posted[position] as usize..];
                match peer.post(envelope(COLLECTIVE_TAG, call.label, bytes)?, rest) {
                    Some(count) if count < rest.len() => posted[position] += count as u32,
                    None if peer.presence == Presence::Present => continue,
                    _ => interest.write &= !bit(member),
                }
                progressed = true;
            }
            if interest.write == 0 {
                return Ok(());
            }
            progressed |= self.advance_transfers(interest, INBOX_BYTES);
            if !self.pause(&mut wait, progressed, interest) {
                self.lose(interest.write.trailing_zeros() as usize, Cause::Timeout(self.deadlines.timeout));
            }
        }
    }

    /// What `from` scattered to this rank in the same call.
    pub fn collect(&mut self, call: Call<'_>, from: usize) -> Result<Vec<u8>, Error> {
        let message = self.await_message(from, COLLECTIVE_TAG)?;
        if message.envelope.label != call.label {
            return Err(Error::CollectiveMismatch { peer: self.name(from), operation: call.operation });
        }
        Ok(message.bytes)
    }

    /// The label and the bytes of what `from` scattered next, in whichever call.
    pub fn collect_any(&mut self, from: usize) -> Result<(u64, Vec<u8>), Error> {
        self.await_message(from, COLLECTIVE_TAG).map(|message| (message.envelope.label, message.bytes))
    }

    /// Says goodbye and waits until every peer has all that was sent to it. Closing a socket sooner could discard data.
    pub fn leave(&mut self) {
        (self.leaving, self.interrupt) = (true, None);
        for peer in &mut self.peers {
            peer.notify(&Notice::Goodbye { messages: peer.posted });
        }
        let mut wait = self.begin_wait(LINGER.min(self.deadlines.timeout));
        while self.failure.is_none() && self.peers.iter().any(|peer| peer.presence == Presence::Present) {
            let progressed = self.advance_transfers(Interest::NONE, INBOX_BYTES);
            if !self.pause(&mut wait, progressed, Interest::NONE) {
                break;
            }
        }
    }

    fn peer_index(&self, rank: usize) -> Result<usize, Error> {
        known_rank(rank, self.names.len())?;
        if rank == self.rank {
            return Err(Error::OwnRank { rank });
        }
        Ok(self.index_of(rank))
    }

    pub(super) fn begin_message(&mut self, index: usize, length: usize) {
        self.peers[index].posted += 1;
        self.traffic.messages += 1;
        self.traffic.bytes += length as u64;
        self.peers[index].bytes_sent += length as u64;
    }

    fn await_message(&mut self, from: usize, tag: u32) -> Result<Message, Error> {
        let timeout = self.deadlines.timeout;
        self.message_within(from, tag, timeout)?.ok_or_else(|| {
            self.lose(from, Cause::Timeout(timeout));
            self.health().err().unwrap_or_else(|| Error::Timeout { peer: self.name(from), timeout })
        })
    }

    /// A message that has arrived is delivered even if the group has failed since.
    fn message_within(&mut self, from: usize, tag: u32, limit: Duration) -> Result<Option<Message>, Error> {
        let index = self.peer_index(from)?;
        if let Some(message) = self.peers[index].inbox.take(tag) {
            return Ok(Some(message));
        }
        let interest = Interest { read: bit(from), write: 0 };
        let mut wait = self.begin_wait(limit);
        loop {
            let progressed = self.advance_transfers(interest, INBOX_BYTES);
            let peer = &mut self.peers[index];
            if let Some(message) = peer.inbox.take(tag) {
                return Ok(Some(message));
            }
            let (presence, bytes) = (peer.presence, peer.inbox.unread_bytes());
            self.health()?;
            if presence == Presence::Gone {
                return Err(self.absence(from));
            }
            if bytes >= INBOX_BYTES {
                return Err(Error::InboxFull { peer: self.name(from), bytes });
            }
            if !self.pause(&mut wait, progressed, interest) {
                return self.health().map(|()| None);
            }
        }
    }
}
