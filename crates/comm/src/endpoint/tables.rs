//! Answering other ranks' requests for rows, so that the owner's caller takes no part in a fetch.

use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::peer::{Peer, Presence};
use super::queues::{REQUEST_TAG, SESSION_TAG};
use super::{CHUNK_BYTES, Endpoint, Lane, Session};
use crate::link::Envelope;

/// Answers are queued up to this, and further requests wait.
const ANSWER_QUEUE_BYTES: usize = 4 * CHUNK_BYTES;

/// Rows of one size that peers may read.
pub(crate) trait Table: Send + Sync {
    fn row_bytes(&self) -> usize;

    fn has_row(&self, layer: usize, row: usize) -> bool;

    /// Copies a row that the table has.
    fn read(&self, layer: usize, row: usize, out: &mut [u8]);
}

/// The answer holds the rows in this order, or is empty if the table is no more.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub table: u64,
    pub layer: usize,
    pub rows: Vec<usize>,
}

impl Request {
    pub fn max_rows(row_bytes: usize) -> usize {
        (CHUNK_BYTES / row_bytes).max(1)
    }
}

#[derive(Default)]
pub(super) struct Tables(Vec<(u64, Weak<dyn Table>)>);

impl Tables {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn find(&self, wanted: u64) -> Option<Arc<dyn Table>> {
        self.0.iter().find(|(id, _)| *id == wanted)?.1.upgrade()
    }
}

fn awaits_answer(peer: &Peer) -> bool {
    peer.inbox.holds(REQUEST_TAG)
        && peer.presence == Presence::Present
        && !peer.mid_message
        && peer.outbox.bytes() < ANSWER_QUEUE_BYTES
}

impl Endpoint {
    /// Answers for `table` as long as it lives.
    pub fn publish(&mut self, id: u64, table: Weak<dyn Table>) {
        self.tables.0.retain(|(_, table)| table.strong_count() > 0);
        self.tables.0.push((id, table));
    }

    pub fn is_published(&self, id: u64) -> bool {
        self.tables.find(id).is_some()
    }

    /// The answers come in this order, in the lane of the owner's rows.
    pub fn request(&mut self, session: &Session, owner: usize, requests: impl Iterator<Item = Request>) {
        if !self.reaches(session, owner) {
            return;
        }
        for request in requests {
            let bytes = postcard::to_stdvec(&request).expect("numbers can be serialized");
            self.emit_bytes(owner, REQUEST_TAG, session.label(owner, Lane::Rows(owner)), &bytes);
        }
        self.announce_to(owner);
    }

    pub(super) fn can_answer(&self) -> bool {
        !self.leaving && self.peers.iter().any(awaits_answer)
    }

    /// Answers one request of each peer, and says whether there was any.
    pub(super) fn answer_requests(&mut self) -> bool {
        if !self.can_answer() {
            return false;
        }
        for index in 0..self.peers.len() {
            let peer = &mut self.peers[index];
            let Some(message) = awaits_answer(peer).then(|| peer.inbox.take(REQUEST_TAG)).flatten() else { continue };
            let rank = peer.rank;
            if self.answer(rank, message.envelope.label, &message.bytes).is_none() {
                self.accuse(rank, "it asked for rows that do not exist");
            }
            self.pool.give(message.bytes);
        }
        true
    }

    fn answer(&mut self, to: usize, label: u64, request: &[u8]) -> Option<()> {
        let Request { table, layer, rows } = postcard::from_bytes(request).ok()?;
        let envelope = |length: usize| Envelope { tag: SESSION_TAG, length: length as u32, label };
        let Some(table) = self.tables.find(table) else {
            self.emit(to, envelope(0), |_| {});
            return Some(());
        };
        let row_bytes = table.row_bytes();
        if rows.len() > Request::max_rows(row_bytes) || !rows.iter().all(|&row| table.has_row(layer, row)) {
            return None;
        }
        self.emit(to, envelope(rows.len() * row_bytes), |out| {
            out.chunks_exact_mut(row_bytes).zip(&rows).for_each(|(out, &row)| table.read(layer, row, out));
        });
        Some(())
    }
}
