//! What the loss of a rank does to the group: it fails it, or the rank is masked until it rejoins.

use super::Endpoint;
use super::peer::{INBOX_BYTES, Peer, Presence};
use super::queues::Outbox;
use super::session::Numbering;
use crate::control::{Cause, Notice};
use crate::setup::Connection;
use crate::{Error, ranks};

pub(super) struct Failure {
    pub rank: usize,
    pub cause: Cause,
    pub witness: usize,
}

impl Endpoint {
    /// The group's failure, as far as it is known already.
    pub fn health(&self) -> Result<(), Error> {
        let Some(Failure { rank, cause, witness }) = &self.failure else { return Ok(()) };
        if *rank != self.rank {
            return Err(self.describe(*rank, cause));
        }
        let reason = match cause {
            Cause::Dead => "seemed to have died".into(),
            Cause::Silent(silence) => format!("gave no sign of life for {silence:?}"),
            Cause::Timeout(timeout) => format!("did not answer within {timeout:?}"),
            Cause::LinkFailed(detail) => format!("had a failed link ({detail})"),
            Cause::Interrupted => return Err(Error::Interrupted),
        };
        Err(Error::Expelled { peer: self.name(*witness), reason })
    }

    /// The error for needing a peer that is gone.
    pub fn absence(&self, rank: usize) -> Error {
        match &self.peers[self.index_of(rank)].loss {
            Some(cause) => self.describe(rank, cause),
            None => Error::Left { peer: self.name(rank) },
        }
    }

    /// Loses a peer whose bytes break the protocol, and returns the error for it.
    pub fn accuse(&mut self, rank: usize, detail: &str) -> Error {
        self.lose(rank, Cause::LinkFailed(detail.into()));
        Error::LinkFailed { peer: self.name(rank), detail: detail.into() }
    }

    /// The peers that can no longer be reached.
    pub fn gone(&self) -> u64 {
        ranks::set(self.peers.iter().filter(|peer| peer.presence == Presence::Gone).map(|peer| peer.rank))
    }

    pub fn masked(&self) -> u64 {
        let set_aside = ranks::set(self.peers.iter().filter(|peer| peer.set_aside).map(|peer| peer.rank));
        if self.masking { self.gone() | set_aside } else { 0 }
    }

    pub fn set_aside(&mut self, rank: usize, set_aside: bool) {
        let index = self.index_of(rank);
        self.peers[index].set_aside = set_aside;
    }

    /// Replaces a masked peer. Sessions with it are numbered from beyond `last_session`.
    pub fn admit(&mut self, connection: Connection, last_session: u64) {
        // News of the old loss must not strike the new peer.
        self.attend();
        let index = self.index_of(connection.info.peer);
        let Peer { waited, bytes_sent, .. } = self.peers[index];
        let peer = &mut self.peers[index];
        *peer = Peer::new(connection);
        (peer.waited, peer.bytes_sent, peer.numbering) = (waited, bytes_sent, Numbering::after(last_session));
        self.attend();
    }

    pub(super) fn lose(&mut self, rank: usize, cause: Cause) {
        if self.leaving {
            let index = self.index_of(rank);
            self.peers[index].presence = Presence::Gone;
        } else {
            self.suffer(Failure { rank, cause, witness: self.rank });
        }
    }

    pub(super) fn give_up(&mut self) {
        self.suffer(Failure { rank: self.rank, cause: Cause::Interrupted, witness: self.rank });
    }

    /// Every rank passes the news on before its caller hears it, so that it precedes that rank's own exit.
    pub(super) fn suffer(&mut self, failure: Failure) {
        let masked = (self.masking && failure.rank != self.rank).then(|| self.index_of(failure.rank));
        if self.failure.is_some() || masked.is_some_and(|index| self.peers[index].loss.is_some()) {
            return;
        }
        let notice = Notice::Lost { rank: failure.rank, cause: failure.cause.clone() };
        self.peers.iter_mut().for_each(|peer| peer.notify(&notice));
        let Some(index) = masked else {
            self.failure = Some(failure);
            return;
        };
        let peer = &mut self.peers[index];
        // What it sent before it died still counts.
        while matches!(failure.cause, Cause::Dead) && peer.pull(INBOX_BYTES, &mut self.pool) {}
        (peer.presence, peer.loss, peer.outbox) = (Presence::Gone, Some(failure.cause), Outbox::default());
    }

    fn describe(&self, rank: usize, cause: &Cause) -> Error {
        let peer = self.name(rank);
        match cause.clone() {
            Cause::Dead => Error::Dead { peer },
            Cause::Silent(silence) => Error::Silent { peer, silence },
            Cause::Timeout(timeout) => Error::Timeout { peer, timeout },
            Cause::LinkFailed(detail) => Error::LinkFailed { peer, detail },
            Cause::Interrupted => Error::PeerInterrupted { peer },
        }
    }
}
