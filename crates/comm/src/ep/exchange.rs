//! What dispatch and combine have in common: each rank opens with one message to every other, and rows follow.
//!
//! An opening says what its sender takes the call to be, and carries the first rows, so that a small call is one
//! message each way and no rank waits for an answer before it sends.

use serde::{Deserialize, Serialize};

use super::routing::Arrivals;
use crate::endpoint::{Attempt, CHUNK_BYTES, Endpoint, Lane, Next, Session, Space};
use crate::ranks::{self, bit};
use crate::{Error, Group};

/// Takes the place of a dispatch or combine that this rank cannot make. The others get [`Error::Refused`] from theirs.
pub fn refuse(group: &mut Group, reason: &str) {
    let mut endpoint = group.service.turn();
    // A failed group has told the others already.
    if let Ok(session) = endpoint.open(Space::Collective, u64::MAX) {
        endpoint.abort(&session, group.rank(), reason);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Call {
    Dispatch,
    Redispatch,
    Combine,
}

impl Call {
    fn name(self) -> &'static str {
        match self {
            Self::Dispatch => "a dispatch",
            Self::Redispatch => "a dispatch with a handle",
            Self::Combine => "a combine",
        }
    }
}

/// Something that all ranks must agree on.
#[derive(Clone, Copy)]
pub(super) enum Term {
    /// Its value means something to the user.
    Number(&'static str, usize),
    Code(&'static str, u64),
}

impl Term {
    fn value(&self) -> u64 {
        match *self {
            Self::Number(_, value) => value as u64,
            Self::Code(_, value) => value,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Head {
    call: Call,
    terms: Vec<u64>,
    /// The number of the dispatch whose handle is used.
    route: u64,
    arrivals: Arrivals,
}

/// A received opening.
#[derive(Default)]
pub(super) struct Opening {
    pub arrivals: Arrivals,
    bytes: Vec<u8>,
    rows_start: usize,
}

pub(super) struct Exchange {
    pub session: Session,
    /// By rank. Empty for this one and for masked ones.
    pub openings: Vec<Opening>,
    call: Call,
    terms: Vec<Term>,
    routes: Vec<u64>,
    unheard: u64,
}

impl Exchange {
    /// `routes` are the numbers in the call's handle, if it has one.
    pub fn new(session: Session, call: Call, terms: Vec<Term>, routes: Option<&[u64]>) -> Self {
        let size = session.numbers().len();
        let openings = std::iter::repeat_with(Opening::default).take(size).collect();
        let routes = routes.map_or_else(|| vec![0; size], <[u64]>::to_vec);
        Self { unheard: session.members(), session, openings, call, terms, routes }
    }

    /// Sends an opening that ends with `row_bytes` written by `fill`.
    pub fn open(
        &self,
        endpoint: &mut Endpoint,
        to: usize,
        arrivals: Arrivals,
        row_bytes: usize,
        mut fill: impl FnMut(&mut [u8]),
    ) {
        let terms = self.terms.iter().map(Term::value).collect();
        let head = Head { call: self.call, terms, route: self.routes[to], arrivals };
        let head = postcard::to_extend(&head, Vec::with_capacity(256)).expect("numbers can be serialized");
        endpoint.put(&self.session, to, Lane::Opening, head.len() + row_bytes, |out| {
            let (start, rows) = out.split_at_mut(head.len());
            start.copy_from_slice(&head);
            fill(rows);
        });
    }

    /// Takes the openings that have come.
    pub fn hear(&mut self, endpoint: &mut Endpoint, attempt: &mut Attempt) -> Result<(), Error> {
        for from in ranks::each(self.unheard) {
            match endpoint.take(&self.session, from, Lane::Opening)? {
                Next::NotYet => continue,
                Next::Masked => {}
                Next::Message(bytes) => {
                    let Ok((head, rows)) = postcard::take_from_bytes::<Head>(&bytes) else {
                        return Err(endpoint.accuse(from, "the opening of a call is malformed"));
                    };
                    if let Some(difference) = self.difference(from, &head) {
                        return Err(Error::Disagreement { peer: endpoint.name(from), difference });
                    }
                    self.openings[from] =
                        Opening { arrivals: head.arrivals, rows_start: bytes.len() - rows.len(), bytes };
                }
            }
            self.unheard &= !bit(from);
            attempt.progressed = true;
        }
        (attempt.read, attempt.unfinished) = (self.unheard, self.unheard != 0);
        Ok(())
    }

    /// The stream of `rows` rows of `origin`'s tokens that `from` sends. `opened` says that its opening began it.
    pub fn inbound(&mut self, from: usize, origin: usize, opened: bool, rows: usize, row_bytes: usize) -> Inbound {
        let Opening { bytes, rows_start, .. } =
            if opened { std::mem::take(&mut self.openings[from]) } else { Opening::default() };
        Inbound { from, origin, row_bytes, to_come: rows, masked: false, checked: false, bytes, offset: rows_start }
    }

    /// Ends a call whose rows have all been sent and received.
    pub fn finish(&mut self, endpoint: &mut Endpoint) {
        self.session.settle();
        self.openings.drain(..).for_each(|opening| endpoint.return_buffer(opening.bytes));
    }

    fn difference(&self, from: usize, head: &Head) -> Option<String> {
        if head.call != self.call || head.terms.len() != self.terms.len() {
            return Some(format!("the call ({} there, {} here)", head.call.name(), self.call.name()));
        }
        if head.route != self.routes[from] {
            return Some("the dispatch that their handles come from".into());
        }
        Some(match self.terms.iter().zip(&head.terms).find(|(own, theirs)| own.value() != **theirs)? {
            (Term::Number(name, own), theirs) => format!("{name} ({theirs} there, {own} here)"),
            (Term::Code(name, _), _) => (*name).into(),
        })
    }
}

/// How many rows make one message. An opening takes no row that is larger than a message should be.
pub(super) fn rows_per_message(row_bytes: usize, is_opening: bool) -> usize {
    (CHUNK_BYTES / row_bytes).max(usize::from(!is_opening))
}

/// Rows that come from one rank in order.
pub(super) struct Inbound {
    pub from: usize,
    /// Whether the sender was masked before its last rows came.
    pub masked: bool,
    origin: usize,
    row_bytes: usize,
    /// Rows beyond those in `bytes`, once that has been `checked`.
    to_come: usize,
    checked: bool,
    bytes: Vec<u8>,
    offset: usize,
}

impl Inbound {
    /// The whole rows at hand.
    pub fn rows(&self) -> &[u8] {
        &self.bytes[self.offset..]
    }

    pub fn consume(&mut self, bytes: usize) {
        self.offset += bytes;
    }

    /// Takes the next message if no rows are at hand, or notes that it is awaited.
    pub fn refill(&mut self, endpoint: &mut Endpoint, session: &Session, attempt: &mut Attempt) -> Result<(), Error> {
        loop {
            if !std::mem::replace(&mut self.checked, true) {
                let length = self.rows().len();
                let rest = self.to_come.checked_sub(length / self.row_bytes);
                self.to_come =
                    rest.filter(|_| length.is_multiple_of(self.row_bytes)).ok_or_else(|| self.fault(endpoint))?;
            }
            if !self.rows().is_empty() {
                return Ok(());
            }
            self.release(endpoint);
            if self.to_come == 0 || self.masked {
                return Ok(());
            }
            match endpoint.take(session, self.from, Lane::Rows(self.origin))? {
                Next::Message(bytes) => (self.bytes, self.checked) = (bytes, false),
                Next::Masked => self.masked = true,
                Next::NotYet => {
                    attempt.read |= bit(self.from);
                    return Ok(());
                }
            }
        }
    }

    /// Gives up the message at hand.
    pub fn release(&mut self, endpoint: &mut Endpoint) {
        endpoint.return_buffer(std::mem::take(&mut self.bytes));
        self.offset = 0;
    }

    pub fn fault(&self, endpoint: &mut Endpoint) -> Error {
        endpoint.accuse(self.from, "its rows do not match the routing")
    }
}
