//! Operations that stream many messages between many ranks, several of which may be under way at once.
//!
//! Each pair of ranks counts the sessions that it shares, and a message's label holds that number. So a session finds
//! its own messages whatever arrived first, and what is left of one that was given up is recognised and dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Endpoint;
use super::peer::{INBOX_BYTES, Presence};
use super::queues::{OUTBOX_BYTES, SESSION_TAG};
use super::transfer::ANNOUNCE_BYTES;
use super::wait::Interest;
use crate::control::Cause;
use crate::link::Envelope;
use crate::ranks::{self, bit};
use crate::{Error, MAX_RANKS};

/// The size that streams aim at for a message: it stays in the cache, and is one write to a socket.
pub(crate) const CHUNK_BYTES: usize = 120 << 10;

/// The staging buffer is kept up to this size.
const STAGING_BYTES: usize = 16 << 20;

const MAX_REASON_BYTES: usize = 2000;

/// Sessions are counted apart by who starts them.
#[derive(Clone, Copy)]
pub(crate) enum Space {
    /// All ranks, in the same order.
    Collective,
    /// This rank alone.
    OneSided,
}

/// An ordered stream within a session.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    /// Rows of this rank's tokens.
    Rows(usize),
    Opening,
    /// Word that the sender has given up.
    Abort,
}

/// How far a writer may run ahead of the link.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// Not at all, which saves a copy.
    Link,
    /// As far as the send queue holds.
    Queue,
}

pub(crate) enum Next {
    Message(Vec<u8>),
    NotYet,
    /// The sender is masked, so nothing more will come.
    Masked,
}

/// What one attempt to advance a session did, and the ranks that it still has business with.
#[derive(Default)]
pub(crate) struct Attempt {
    pub progressed: bool,
    pub read: u64,
    pub write: u64,
    pub unfinished: bool,
}

/// The sessions that this rank has shared with one peer.
#[derive(Clone, Copy, Default)]
pub(super) struct Numbering {
    /// Numbers up to this one belong to an earlier process in the peer's place.
    floor: u64,
    last: [u64; 2],
}

impl Numbering {
    pub fn after(floor: u64) -> Self {
        Self { floor, last: [floor; 2] }
    }
}

pub(super) struct Claim {
    space: Space,
    /// By rank; 0 for one that takes no part.
    numbers: Vec<u64>,
    members: u64,
    settled: AtomicBool,
}

/// Keeps a session's messages from being dropped.
#[derive(Clone)]
pub(crate) struct Session(Arc<Claim>);

impl Session {
    /// The other ranks that take part.
    pub fn members(&self) -> u64 {
        self.0.members
    }

    /// For each member, a number that it also has for this session.
    pub fn numbers(&self) -> &[u64] {
        &self.0.numbers
    }

    /// Marks it as complete, so that dropping it does not call it off.
    pub fn settle(&self) {
        self.0.settled.store(true, Relaxed);
    }

    pub(super) fn label(&self, rank: usize, lane: Lane) -> u64 {
        let lane = match lane {
            Lane::Rows(origin) => origin,
            Lane::Opening => MAX_RANKS,
            Lane::Abort => MAX_RANKS + 1,
        };
        self.0.numbers[rank] << 9 | (self.0.space as u64) << 8 | lane as u64
    }
}

impl Endpoint {
    /// Starts a session with those of `ranks` that are neither this one nor masked.
    pub fn open(&mut self, space: Space, ranks: u64) -> Result<Session, Error> {
        self.health()?;
        self.sweep();
        let (mut numbers, mut members) = (vec![0; self.names.len()], 0);
        for peer in &mut self.peers {
            if ranks::has(ranks, peer.rank) && !peer.set_aside && peer.loss.is_none() {
                peer.numbering.last[space as usize] += 1;
                numbers[peer.rank] = peer.numbering.last[space as usize];
                members |= bit(peer.rank);
            }
        }
        let claim = Arc::new(Claim { space, numbers, members, settled: AtomicBool::new(false) });
        self.claims.push(claim.clone());
        Ok(Session(claim))
    }

    /// The highest number of any session with `rank`.
    pub fn last_session(&self, rank: usize) -> u64 {
        let [collective, one_sided] = self.peers[self.index_of(rank)].numbering.last;
        collective.max(one_sided)
    }

    /// Numbers all sessions from beyond `floor`, as the ranks that admit this one do.
    pub fn number_after(&mut self, floor: u64) {
        self.peers.iter_mut().for_each(|peer| peer.numbering = Numbering::after(floor));
    }

    /// Does some of a session's work. If that fails, the other members are told why.
    pub fn within<T>(
        &mut self,
        session: &Session,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if session.0.settled.load(Relaxed) {
            return Err(Error::CallOver);
        }
        if !self.claims.iter().any(|claim| Arc::ptr_eq(claim, &session.0)) {
            return Err(Error::OtherGroup { what: "pending call" });
        }
        work(self).inspect_err(|error| match error {
            Error::Refused { peer, reason } => self.abort(session, peer.rank, reason),
            other => self.abort(session, self.rank, &other.to_string()),
        })
    }

    /// Calls a session off because of `culprit`.
    pub fn abort(&mut self, session: &Session, culprit: usize, reason: &str) {
        session.settle();
        if self.failure.is_some() || matches!(session.0.space, Space::OneSided) {
            return;
        }
        let word = [&[culprit as u8], &reason.as_bytes()[..reason.floor_char_boundary(MAX_REASON_BYTES)]].concat();
        for rank in ranks::each(session.members()) {
            self.put_bytes(session, rank, Lane::Abort, &word);
            self.announce_to(rank);
        }
    }

    /// Whether to write to `rank` now. Writing to one that is gone is always possible, and does nothing.
    pub fn has_room(&mut self, session: &Session, rank: usize, pace: Pace) -> bool {
        let (index, reachable) = (self.index_of(rank), self.reaches(session, rank));
        let peer = &mut self.peers[index];
        !reachable
            || match pace {
                Pace::Link => peer.has_room(),
                Pace::Queue => peer.outbox.bytes() < OUTBOX_BYTES,
            }
    }

    /// Sends a message that `fill` writes, without waiting. Callers bound their messages and ask `has_room`.
    ///
    /// Returns false, without calling `fill`, if the rank is gone.
    pub fn put(
        &mut self,
        session: &Session,
        to: usize,
        lane: Lane,
        length: usize,
        fill: impl FnMut(&mut [u8]),
    ) -> bool {
        let reachable = self.reaches(session, to);
        if reachable {
            self.emit(to, Envelope { tag: SESSION_TAG, length: length as u32, label: session.label(to, lane) }, fill);
        }
        reachable
    }

    /// The same for a message that lies ready, which saves a copy on links that cannot be written in place.
    pub fn put_bytes(&mut self, session: &Session, to: usize, lane: Lane, bytes: &[u8]) {
        if self.reaches(session, to) {
            self.emit_bytes(to, SESSION_TAG, session.label(to, lane), bytes);
        }
    }

    pub fn take(&mut self, session: &Session, from: usize, lane: Lane) -> Result<Next, Error> {
        if !self.includes(session, from) {
            return Ok(Next::Masked);
        }
        let index = self.index_of(from);
        if let Some(bytes) = self.peers[index].inbox.take_labelled(session.label(from, lane)) {
            return Ok(Next::Message(bytes));
        }
        self.check_abort(session, from)?;
        self.health()?;
        let peer = &self.peers[index];
        match (peer.presence, peer.inbox.unread_bytes()) {
            (Presence::Gone, _) if self.masking => Ok(Next::Masked),
            (Presence::Gone, _) => Err(self.absence(from)),
            (_, bytes) if bytes >= INBOX_BYTES => Err(Error::InboxFull { peer: self.name(from), bytes }),
            _ => Ok(Next::NotYet),
        }
    }

    /// An empty buffer with room for `length` bytes, whose pages have most likely been used before.
    pub fn borrow_buffer(&mut self, length: usize) -> Result<Vec<u8>, Error> {
        self.pool.take(length.next_power_of_two()).map_err(Error::system("allocate memory"))
    }

    pub fn return_buffer(&mut self, buffer: Vec<u8>) {
        self.pool.give(buffer);
    }

    /// Has `rank` read the `bytes` just sent while its caller computes, if they are worth waking it for.
    pub fn overlap(&mut self, rank: usize, bytes: usize) {
        if bytes >= ANNOUNCE_BYTES {
            self.announce_to(rank);
        }
    }

    /// Calls `advance` until it is finished. Peers that hold it up for a whole timeout are lost.
    pub fn drive(
        &mut self,
        session: &Session,
        mut advance: impl FnMut(&mut Self, &mut Attempt) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let timeout = self.deadlines.timeout;
        let mut wait = self.begin_wait(timeout);
        loop {
            let mut attempt = Attempt::default();
            advance(self, &mut attempt)?;
            if !attempt.unfinished {
                return Ok(());
            }
            self.health()?;
            // A rank that only writes must read as well, lest two such ranks wait for each other.
            let awaited = if attempt.read == 0 { attempt.write } else { attempt.read };
            if attempt.read == 0 && !attempt.progressed {
                ranks::each(attempt.write).try_for_each(|rank| self.check_abort(session, rank))?;
            }
            let interest = Interest { read: awaited, write: attempt.write };
            let moved = self.advance_transfers(interest, INBOX_BYTES);
            if attempt.progressed {
                wait.extend(timeout);
            }
            let before = wait.now;
            let in_time = self.pause(&mut wait, attempt.progressed | moved, interest);
            if attempt.progressed {
                continue;
            }
            for rank in ranks::each(awaited) {
                let index = self.index_of(rank);
                self.peers[index].waited += wait.now - before;
                if !in_time && !moved {
                    self.lose(rank, Cause::Timeout(timeout));
                }
            }
        }
    }

    pub(super) fn emit(&mut self, to: usize, envelope: Envelope, mut fill: impl FnMut(&mut [u8])) {
        let index = self.index_of(to);
        self.begin_message(index, envelope.length as usize);
        self.peers[index].put(envelope, &mut fill, &mut self.staging, &mut self.pool);
        if self.staging.len() > STAGING_BYTES {
            self.staging = Vec::new();
        }
    }

    pub(super) fn emit_bytes(&mut self, to: usize, tag: u32, label: u64, bytes: &[u8]) {
        let index = self.index_of(to);
        self.begin_message(index, bytes.len());
        self.peers[index].put_bytes(Envelope { tag, length: bytes.len() as u32, label }, bytes, &mut self.pool);
    }

    pub(super) fn announce_to(&mut self, rank: usize) {
        let index = self.index_of(rank);
        self.peers[index].announce();
    }

    pub(super) fn reaches(&self, session: &Session, rank: usize) -> bool {
        self.includes(session, rank) && self.peers[self.index_of(rank)].presence == Presence::Present
    }

    fn includes(&self, session: &Session, rank: usize) -> bool {
        let peer = &self.peers[self.index_of(rank)];
        session.0.numbers[rank] > peer.numbering.floor && !peer.set_aside
    }

    fn check_abort(&mut self, session: &Session, from: usize) -> Result<(), Error> {
        let index = self.index_of(from);
        let Some(word) = self.peers[index].inbox.take_labelled(session.label(from, Lane::Abort)) else { return Ok(()) };
        match word.split_first() {
            Some((&culprit, reason)) if usize::from(culprit) < self.names.len() => {
                Err(Error::Refused { peer: self.name(culprit.into()), reason: String::from_utf8_lossy(reason).into() })
            }
            _ => Err(self.accuse(from, "a refusal names no rank")),
        }
    }

    /// Calls off the sessions that were dropped unfinished, and discards the messages of all that are over.
    fn sweep(&mut self) {
        let dropped: Vec<_> = self.claims.extract_if(.., |claim| Arc::strong_count(claim) == 1).collect();
        for claim in dropped.into_iter().filter(|claim| !claim.settled.load(Relaxed)) {
            self.abort(&Session(claim), self.rank, "it dropped the call unfinished");
        }
        for peer in &mut self.peers {
            let is_stale = |label: u64| {
                let (number, space) = (label >> 9, (label >> 8 & 1) as usize);
                let is_claimed =
                    |claim: &Arc<Claim>| claim.space as usize == space && claim.numbers[peer.rank] == number;
                number <= peer.numbering.last[space] && !self.claims.iter().any(is_claimed)
            };
            peer.inbox.discard_labelled(is_stale, &mut self.pool);
        }
    }
}
