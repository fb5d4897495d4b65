//! This rank's dealings with one other.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::pool::Pool;
use super::queues::{Inbox, Outbox};
use super::session::Numbering;
use crate::control::{Cause, Control, Notice};
use crate::link::{Envelope, Link, NoLink};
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

/// News of a loss.
pub(super) enum Alarm {
    /// About the peer itself.
    Seen(Cause),
    /// From the peer, about any rank.
    Reported { rank: usize, cause: Cause },
}

pub(super) struct Peer {
    pub rank: usize,
    pub presence: Presence,
    /// Why it is gone, in a group that masks its losses.
    pub loss: Option<Cause>,
    /// Whether the caller has masked it.
    pub set_aside: bool,
    pub numbering: Numbering,
    pub bytes_sent: u64,
    /// How long sessions have waited for it.
    pub waited: Duration,
    /// Whether a message of the caller has been posted in part, so that no other may begin.
    pub mid_message: bool,
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// Messages begun, and how many of them the peer has been told to expect.
    pub posted: u64,
    announced: u64,
    wants_announcing: bool,
    /// Messages that the peer has told this rank to expect.
    expected: u64,
    control: Option<Control>,
    link: Box<dyn Link>,
    link_fault: Option<String>,
    link_fault_is_old: bool,
    heard: bool,
    silent_for: Duration,
}

impl Peer {
    pub fn new(Connection { control, link, info, .. }: Connection) -> Self {
        Self { presence: Presence::Present, loss: None, control: Some(control), link, ..Self::absent(info.peer) }
    }

    pub fn is_local(&self) -> bool {
        self.control.as_ref().is_some_and(Control::is_local)
    }

    /// A rank that was lost before this one joined.
    pub fn absent(rank: usize) -> Self {
        Self {
            rank,
            presence: Presence::Gone,
            loss: Some(Cause::Dead),
            set_aside: false,
            numbering: Numbering::default(),
            bytes_sent: 0,
            waited: Duration::ZERO,
            mid_message: false,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            posted: 0,
            announced: 0,
            wants_announcing: false,
            expected: 0,
            control: None,
            link: Box::new(NoLink),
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
        let count = self.use_link(|peer| peer.link.post(envelope, rest))?;
        self.mid_message = count < rest.len();
        Some(count)
    }

    /// Posts or queues a whole message that `fill` writes, in the link itself if it can and else in `staging`.
    pub fn put(&mut self, envelope: Envelope, fill: &mut dyn FnMut(&mut [u8]), staging: &mut Vec<u8>, pool: &mut Pool) {
        if self.may_write() && self.outbox.is_empty() && self.use_link(|peer| peer.link.post_in_place(envelope, fill)) {
            return;
        }
        let length = envelope.length as usize;
        if staging.len() < length {
            staging.resize(length, 0);
        }
        fill(&mut staging[..length]);
        self.put_bytes(envelope, &staging[..length], pool);
    }

    /// Posts what the link takes of a whole message, and queues the rest.
    pub fn put_bytes(&mut self, envelope: Envelope, mut rest: &[u8], pool: &mut Pool) {
        while let Some(count) = self.post(envelope, rest) {
            if count == rest.len() {
                return;
            }
            rest = &rest[count..];
        }
        self.mid_message = false;
        if self.may_write() {
            self.use_link(|peer| peer.outbox.push(envelope, rest, pool));
        }
    }

    /// Whether a message would leave without being queued.
    pub fn has_room(&mut self) -> bool {
        self.outbox.is_empty() && self.use_link(|peer| peer.link.has_room())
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
        if write || self.wants_announcing {
            self.announce();
        }
        self.watch_control(set);
        self.has_unread_notice() || ((read || write) && self.link.watch(read, write, set))
    }

    pub fn watch_control(&self, set: &mut PollSet) {
        if let Some(control) = self.control.as_ref().filter(|_| self.presence != Presence::Gone) {
            control.watch(set);
        }
    }

    /// Asks the peer to read what has been posted, whatever its caller is doing.
    pub fn announce(&mut self) {
        self.wants_announcing = self.has_unsent_notice();
        if self.announced < self.posted && !self.wants_announcing {
            self.announced = self.posted;
            self.notify(&Notice::Expect { messages: self.posted });
        }
    }

    /// Whether the last read of the control connection brought more than has been acted on.
    pub fn has_unread_notice(&self) -> bool {
        self.presence != Presence::Gone && self.control.as_ref().is_some_and(Control::has_unread)
    }

    fn has_unsent_notice(&self) -> bool {
        self.control.as_ref().is_some_and(Control::has_unsent)
    }

    pub fn show_life(&mut self) {
        // A notice that is still on its way serves as well, and this bounds the queue to a peer that does not read.
        if !self.has_unsent_notice() {
            self.notify(&Notice::Alive);
        }
    }

    pub fn notify(&mut self, notice: &Notice) {
        if let Some(control) = self.control.as_mut().filter(|_| self.presence != Presence::Gone) {
            // `listen` will find the same failure, after anything that the peer said before it.
            let _ = control.send(notice);
        }
    }

    /// Acts on what the control connection has brought, if it is `ready` or holds notices from an earlier read.
    pub fn listen(&mut self, ready: bool, pool: &mut Pool) -> Option<Alarm> {
        if !ready && !self.has_unread_notice() {
            return None;
        }
        while self.presence != Presence::Gone {
            match self.control.as_mut()?.poll() {
                Ok(None) => break,
                Ok(Some(Notice::Alive)) => {}
                Ok(Some(Notice::Expect { messages })) => self.expected = messages,
                Ok(Some(Notice::Goodbye { messages })) => {
                    (self.presence, self.expected, self.outbox) = (Presence::Leaving, messages, Outbox::default());
                    self.release_if_complete();
                }
                Ok(Some(Notice::Sent { count })) => self.link.expect(count),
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
        if let Some(count) = self.use_link(|peer| peer.link.audit(elapsed, silence / 2)) {
            self.notify(&Notice::Sent { count });
        }
        if let Some(fault) = &self.link_fault {
            // The control connection gets one whole heartbeat to give a better explanation.
            if std::mem::replace(&mut self.link_fault_is_old, true) {
                return Some(Cause::LinkFailed(fault.clone()));
            }
        }
        (self.silent_for >= silence).then_some(Cause::Silent(silence))
    }
}
