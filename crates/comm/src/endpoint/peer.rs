//! This rank's dealings with one other.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::pool::Pool;
use super::queues::{Inbox, Outbox};
use crate::control::{Cause, Control, Notice};
use crate::link::{Envelope, Link};
use crate::os::PollSet;
use crate::setup::Connection;

/// Unread bytes from one peer at which a waiting caller stops reading. It is large because reading on is what keeps
/// ranks that send to each other from deadlock.
pub(super) const INBOX_BYTES: usize = 2 << 30;

/// The same while the caller computes. Nothing is stuck then, so a fast sender is held back early.
pub(super) const READ_AHEAD_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Present,
    /// It has said goodbye, and some of its messages are still on the way.
    Leaving,
    /// Nothing more will pass in either direction.
    Gone,
}

/// News that ends the group.
pub(super) enum Alarm {
    /// About the peer itself.
    Seen(Cause),
    /// From the peer, about any rank.
    Reported { rank: usize, cause: Cause },
}

pub(super) struct Peer {
    pub rank: usize,
    pub presence: Presence,
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// Messages begun, and how many of them the peer has been told to expect.
    pub posted: u64,
    announced: u64,
    /// Messages that the peer has told this rank to expect.
    expected: u64,
    control: Control,
    link: Box<dyn Link>,
    link_fault: Option<String>,
    link_fault_is_old: bool,
    heard: bool,
    silent_for: Duration,
}

impl Peer {
    pub fn new(Connection { control, link, info }: Connection) -> Self {
        Self {
            rank: info.peer,
            presence: Presence::Present,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            posted: 0,
            announced: 0,
            expected: 0,
            control,
            link,
            link_fault: None,
            link_fault_is_old: false,
            heard: true,
            silent_for: Duration::ZERO,
        }
    }

    /// Posts a piece of the caller's own message, once everything queued before it has left.
    pub fn post(&mut self, envelope: Envelope, rest: &[u8]) -> Option<usize> {
        if !self.may_write() || !self.outbox.is_empty() {
            return None;
        }
        self.use_link(|peer| peer.link.post(envelope, rest))
    }

    /// Moves queued output along, and says whether any moved.
    pub fn push(&mut self, pool: &mut Pool) -> bool {
        self.has_backlog()
            && self.use_link(|peer| Ok(peer.link.flush()? | peer.outbox.post_next(&mut *peer.link, pool)?))
    }

    /// Reads from the link unless `limit` bytes lie unread, and says whether anything came.
    pub fn pull(&mut self, limit: usize, pool: &mut Pool) -> bool {
        let progressed = self.may_read(limit)
            && self.use_link(|Self { link, inbox, .. }| {
                link.poll(&mut |envelope, piece| inbox.add_piece(envelope, piece, pool))
            });
        self.heard |= progressed;
        self.release_if_complete();
        progressed
    }

    /// A fault is only recorded here. A link also breaks when its rank leaves because of another, and the control
    /// connection is about to say so.
    fn use_link<T: Default>(&mut self, action: impl FnOnce(&mut Self) -> io::Result<T>) -> T {
        if self.link_fault.is_some() {
            return T::default();
        }
        let outcome = action(self);
        if self.link.take_doorbell() {
            self.show_life();
        }
        outcome.unwrap_or_else(|error| {
            self.link_fault = Some(error.to_string());
            T::default()
        })
    }

    fn may_read(&self, limit: usize) -> bool {
        // A peer that is leaving cannot wait for the caller to catch up.
        let limit = if self.presence == Presence::Leaving { INBOX_BYTES } else { limit };
        self.presence != Presence::Gone && self.link_fault.is_none() && self.inbox.unread_bytes() < limit
    }

    fn may_write(&self) -> bool {
        self.presence == Presence::Present && self.link_fault.is_none()
    }

    pub fn has_backlog(&self) -> bool {
        self.may_write() && (!self.outbox.is_empty() || self.link.has_unsent())
    }

    /// Whether announced messages are still to come and there is room for them.
    pub fn is_due(&self, limit: usize) -> bool {
        self.inbox.arrived() < self.expected && self.may_read(limit)
    }

    /// Prepares to sleep on what the caller wants and on all unfinished transfers. True if there is work already.
    pub fn watch(&mut self, wants_read: bool, wants_write: bool, limit: usize, set: &mut PollSet) -> bool {
        let read = (wants_read && self.may_read(limit)) || self.is_due(limit);
        let write = (wants_write && self.may_write()) || self.has_backlog();
        if write {
            self.announce();
        }
        self.watch_control(set);
        (read || write) && self.link.watch(read, write, set)
    }

    pub fn watch_control(&self, set: &mut PollSet) {
        if self.presence != Presence::Gone {
            self.control.watch(set);
        }
    }

    /// Asks the peer to read what has been posted, whatever its caller is doing.
    pub fn announce(&mut self) {
        if self.announced < self.posted && !self.control.has_unsent() {
            self.announced = self.posted;
            self.notify(&Notice::Expect { messages: self.posted });
        }
    }

    pub fn show_life(&mut self) {
        // A notice that is still on its way serves as well, and this bounds the queue to a peer that does not read.
        if !self.control.has_unsent() {
            self.notify(&Notice::Alive);
        }
    }

    pub fn notify(&mut self, notice: &Notice) {
        if self.presence != Presence::Gone {
            // `listen` will find the same failure, after anything that the peer said before it.
            let _ = self.control.send(notice);
        }
    }

    /// Acts on what the control connection has brought, if it is `ready` or holds notices from an earlier read.
    pub fn listen(&mut self, ready: bool, pool: &mut Pool) -> Option<Alarm> {
        if !ready && !self.control.has_unread() {
            return None;
        }
        while self.presence != Presence::Gone {
            match self.control.poll() {
                Ok(None) => break,
                Ok(Some(Notice::Alive)) => {}
                Ok(Some(Notice::Expect { messages })) => self.expected = messages,
                Ok(Some(Notice::Goodbye { messages })) => {
                    (self.presence, self.expected, self.outbox) = (Presence::Leaving, messages, Outbox::default());
                    self.release_if_complete();
                }
                Ok(Some(Notice::Released)) => self.presence = Presence::Gone,
                Ok(Some(Notice::Lost { rank, cause })) => return Some(Alarm::Reported { rank, cause }),
                Err(_) if self.presence == Presence::Leaving => {
                    while self.pull(INBOX_BYTES, pool) {}
                    self.presence = Presence::Gone;
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    return Some(Alarm::Seen(Cause::LinkFailed(error.to_string())));
                }
                Err(_) => return Some(Alarm::Seen(Cause::Dead)),
            }
            self.heard = true;
        }
        None
    }

    fn release_if_complete(&mut self) {
        if self.presence == Presence::Leaving && self.inbox.arrived() >= self.expected {
            self.notify(&Notice::Released);
            self.presence = Presence::Gone;
        }
    }

    /// Lets `elapsed` pass, and says whether that makes the peer lost.
    pub fn age(&mut self, elapsed: Duration, silence: Duration) -> Option<Cause> {
        if self.presence == Presence::Gone {
            return None;
        }
        self.silent_for = if std::mem::take(&mut self.heard) { Duration::ZERO } else { self.silent_for + elapsed };
        if let Some(fault) = &self.link_fault {
            // The control connection gets one whole heartbeat to give a better explanation.
            if std::mem::replace(&mut self.link_fault_is_old, true) {
                return Some(Cause::LinkFailed(fault.clone()));
            }
        }
        (self.silent_for >= silence).then_some(Cause::Silent(silence))
    }
}
