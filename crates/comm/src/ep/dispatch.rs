//! Taking each token to the ranks of its experts.

use std::ops::Range;
use std::sync::Arc;

use super::exchange::{Call, Exchange, Inbound, Term, rows_per_message};
use super::routing::{Arrivals, Departures};
use super::rows::{Placer, nth};
use super::{Handle, Layout, Routing, Rows, RowsMut};
use crate::endpoint::{Attempt, Endpoint, Lane, Pace, Session, Space};
use crate::ranks::{self, bit, has};
use crate::{Error, Group};

/// Starts to send `rows`, one for each token of `routing`, and never waits.
///
/// If the arguments are wrong, the other ranks get [`Error::Refused`] and the next call works.
pub fn dispatch<'a, I: Copy + Into<i64>>(
    group: &mut Group,
    routing: &Routing<'_, I>,
    rows: Rows<'a>,
) -> Result<Dispatch<'a>, Error> {
    let mut endpoint = group.service.turn();
    let session = endpoint.open(Space::Collective, u64::MAX)?;
    let sent = endpoint.within(&session, |_| {
        let sent = Departures::new(group, routing, session.members())?;
        rows.check(sent.tokens()).map(|()| Arc::new(sent))
    })?;
    let (layout, max_tokens) = match routing.layout {
        Layout::Tokens => (0, 0),
        Layout::Expanded { .. } => (1, 0),
        Layout::Slots { max_tokens } => (2, max_tokens),
    };
    let mut terms = vec![
        Term::Number("top-k", routing.top_k),
        Term::Number("the number of experts", routing.placement.experts()),
        Term::Code("the placement of the experts", routing.placement.digest()),
        Term::Code("the layout", layout),
        Term::Number("the cap on tokens", max_tokens),
        Term::Code("whether they give weights", routing.weights.is_some().into()),
    ];
    terms.extend(size_terms(&rows));
    Ok(Dispatch::start(&mut endpoint, Exchange::new(session, Call::Dispatch, terms, None), sent, None, rows))
}

/// Starts to send other rows, of any size, the way that an earlier dispatch went. No routing travels.
pub fn redispatch<'a>(group: &mut Group, handle: &Handle, rows: Rows<'a>) -> Result<Dispatch<'a>, Error> {
    let mut endpoint = group.service.turn();
    let session = endpoint.open(Space::Collective, u64::MAX)?;
    endpoint.within(&session, |_| handle.expect_group(group).and_then(|()| rows.check(handle.sent_tokens())))?;
    let exchange = Exchange::new(session, Call::Redispatch, size_terms(&rows).into(), Some(&handle.0.numbers));
    Ok(Dispatch::start(&mut endpoint, exchange, handle.0.sent.clone(), Some(handle.clone()), rows))
}

fn size_terms(rows: &Rows<'_>) -> [Term; 2] {
    [Term::Number("the bytes of a row", rows.row_bytes), Term::Number("the bytes of a row's scales", rows.scale_bytes)]
}

/// A dispatch under way. If it is dropped, ranks that need more of it get an error once this rank calls again.
#[must_use = "a dispatch ends with `receive`"]
pub struct Dispatch<'a> {
    exchange: Exchange,
    sender: Sender<'a>,
    handle: Option<Handle>,
}

impl<'a> Dispatch<'a> {
    fn start(
        endpoint: &mut Endpoint,
        exchange: Exchange,
        sent: Arc<Departures>,
        handle: Option<Handle>,
        rows: Rows<'a>,
    ) -> Self {
        let mut legs = Vec::new();
        for to in ranks::each(exchange.session.members()) {
            let mut leg = Leg::new(&sent, to);
            let count = leg.left.min(rows_per_message(rows.wire_bytes(), true));
            let arrivals = if handle.is_none() { sent.arrivals_at(to) } else { Arrivals::default() };
            exchange.open(endpoint, to, arrivals, count * rows.wire_bytes(), |out| leg.pack(&sent, &rows, out));
            leg.left -= count;
            legs.push(leg);
        }
        Self { exchange, sender: Sender { sent, rows, legs, kept: None }, handle }
    }

    /// Queues all rows, so that they travel while the caller does other things, and frees the input.
    ///
    /// It waits only where the rows for one rank exceed the send queue.
    pub fn detach(self, group: &mut Group) -> Result<Dispatch<'static>, Error> {
        let Self { exchange, mut sender, handle } = self;
        let kept = group.service.turn().within(&exchange.session, |endpoint| {
            endpoint.drive(&exchange.session, |endpoint, attempt| {
                sender.advance(endpoint, &exchange.session, Pace::Queue, attempt);
                Ok(())
            })?;
            for leg in &sender.legs {
                endpoint.overlap(leg.to, leg.total * sender.rows.wire_bytes());
            }
            sender.keep_own(endpoint)
        })?;
        let rows = Rows { data: &[], scales: &[], ..sender.rows };
        Ok(Dispatch {
            exchange,
            handle,
            sender: Sender { sent: sender.sent, rows, legs: Vec::new(), kept: Some(kept) },
        })
    }

    /// Waits for every rank's routing, but not for its rows. The handle says how large the output is.
    pub fn handle(&mut self, group: &mut Group) -> Result<Handle, Error> {
        let session = self.exchange.session.clone();
        group.service.turn().within(&session, |endpoint| self.hear(endpoint, &session))
    }

    /// Finishes the dispatch. Rows that a rank had yet to send when it was masked are zeros.
    pub fn receive(mut self, group: &mut Group, out: RowsMut<'_>) -> Result<Handle, Error> {
        let session = self.exchange.session.clone();
        group.service.turn().within(&session, |endpoint| {
            let handle = self.hear(endpoint, &session)?;
            let mut placer = Placer::new(out, &handle, &self.sender.rows)?;
            let (rank, rows) = (handle.0.sent.rank, self.sender.rows);
            let others = (0..session.numbers().len()).filter(|&source| source != rank);
            let mut sources: Vec<_> =
                others.map(|source| Source::new(&mut self.exchange, &handle, source, &rows)).collect();
            let mut own = handle.0.tokens_from(rank);
            endpoint.drive(&session, |endpoint, attempt| {
                self.sender.advance(endpoint, &session, Pace::Link, attempt);
                self.sender.place_own(&handle, &mut own, &mut placer, attempt);
                sources
                    .iter_mut()
                    .try_for_each(|source| source.advance(endpoint, &session, &rows, &mut placer, attempt))
            })?;
            endpoint.return_buffer(self.sender.kept.take().unwrap_or_default());
            self.exchange.finish(endpoint);
            Ok(handle)
        })
    }

    fn hear(&mut self, endpoint: &mut Endpoint, session: &Session) -> Result<Handle, Error> {
        endpoint.drive(session, |endpoint, attempt| {
            self.sender.advance(endpoint, session, Pace::Link, attempt);
            self.exchange.hear(endpoint, attempt)
        })?;
        if let Some(handle) = &self.handle {
            return Ok(handle.clone());
        }
        let sent = &self.sender.sent;
        let openings = self.exchange.openings.iter_mut();
        let mut arrivals: Vec<_> = openings.map(|opening| std::mem::take(&mut opening.arrivals)).collect();
        if let Some(source) = (0..arrivals.len()).find(|&source| !sent.admits(source, &arrivals[source])) {
            return Err(endpoint.accuse(source, "its routing is impossible"));
        }
        arrivals[sent.rank] = sent.arrivals_at(sent.rank);
        Ok(self.handle.insert(Handle::new(sent.clone(), session.numbers(), arrivals)).clone())
    }
}

/// This rank's tokens on their way to one rank, for it and for any ranks behind it.
struct Leg {
    to: usize,
    behind: u64,
    next_token: usize,
    total: usize,
    left: usize,
}

impl Leg {
    fn new(sent: &Departures, to: usize) -> Self {
        let behind = sent.paths.behind(sent.rank, to);
        let total = sent.ranks_of_token.iter().filter(|&&set| set & behind != 0).count();
        Self { to, behind, next_token: 0, total, left: total }
    }

    /// The next `count` rows, if they lie in the input as they go on the wire.
    fn take_run<'a>(&mut self, sent: &Departures, rows: &Rows<'a>, count: usize) -> Option<&'a [u8]> {
        let tokens = self.next_token..self.next_token + count;
        let is_run =
            rows.scale_bytes == 0 && sent.ranks_of_token[tokens.clone()].iter().all(|set| set & self.behind != 0);
        is_run.then(|| {
            self.next_token = tokens.end;
            &rows.data[tokens.start * rows.row_bytes..tokens.end * rows.row_bytes]
        })
    }

    /// Fills `out` with the next rows.
    fn pack(&mut self, sent: &Departures, rows: &Rows<'_>, out: &mut [u8]) {
        let tokens = (self.next_token..sent.tokens()).filter(|&token| sent.ranks_of_token[token] & self.behind != 0);
        for (out, token) in out.chunks_exact_mut(rows.wire_bytes()).zip(tokens) {
            let (data, scales) = rows.get(token);
            out[..data.len()].copy_from_slice(data);
            out[data.len()..].copy_from_slice(scales);
            self.next_token = token + 1;
        }
    }
}

struct Sender<'a> {
    sent: Arc<Departures>,
    rows: Rows<'a>,
    legs: Vec<Leg>,
    /// The rows that stay on this rank, as on the wire, once the input has been given back.
    kept: Option<Vec<u8>>,
}

impl Sender<'_> {
    /// Sends one message to each rank that has room.
    fn advance(&mut self, endpoint: &mut Endpoint, session: &Session, pace: Pace, attempt: &mut Attempt) {
        let wire_bytes = self.rows.wire_bytes();
        for leg in self.legs.iter_mut().filter(|leg| leg.left > 0) {
            if endpoint.has_room(session, leg.to, pace) {
                let count = leg.left.min(rows_per_message(wire_bytes, false));
                let lane = Lane::Rows(self.sent.rank);
                if let Some(run) = leg.take_run(&self.sent, &self.rows, count) {
                    endpoint.put_bytes(session, leg.to, lane, run);
                } else {
                    endpoint
                        .put(session, leg.to, lane, count * wire_bytes, |out| leg.pack(&self.sent, &self.rows, out));
                }
                leg.left -= count;
                attempt.progressed = true;
            } else {
                attempt.write |= bit(leg.to);
            }
            attempt.unfinished |= leg.left > 0;
        }
    }

    fn keep_own(&mut self, endpoint: &mut Endpoint) -> Result<Vec<u8>, Error> {
        if let Some(kept) = self.kept.take() {
            return Ok(kept);
        }
        let own = || (0..self.sent.tokens()).filter(|&token| has(self.sent.ranks_of_token[token], self.sent.rank));
        let mut kept = endpoint.borrow_buffer(own().count() * self.rows.wire_bytes())?;
        for (data, scales) in own().map(|token| self.rows.get(token)) {
            kept.extend_from_slice(data);
            kept.extend_from_slice(scales);
        }
        Ok(kept)
    }

    /// Places one message's worth of the rows that stay, in step with the sending, which has brought them into cache.
    fn place_own(&self, handle: &Handle, own: &mut Range<usize>, placer: &mut Placer<'_>, attempt: &mut Attempt) {
        let (first, wire_bytes) = (handle.0.tokens_from(self.sent.rank).start, self.rows.wire_bytes());
        for token in own.by_ref().take(rows_per_message(wire_bytes, false)) {
            let content = match &self.kept {
                Some(kept) => nth(kept, token - first, wire_bytes).split_at(self.rows.row_bytes),
                None => self.rows.get(handle.source_tokens()[token] as usize),
            };
            placer.place(token, Some(content));
            attempt.progressed = true;
        }
        attempt.unfinished |= own.start < own.end;
    }
}

/// Another rank's tokens on their way here.
struct Source<'a> {
    rank: usize,
    inbound: Inbound,
    /// The received tokens that are still to be placed.
    tokens: Range<usize>,
    /// Where this rank is the gateway: the ranks that each row still to come is for, and its fellows on the host.
    passing: &'a [u64],
    mates: u64,
    own_rank: usize,
}

impl<'a> Source<'a> {
    fn new(exchange: &mut Exchange, handle: &'a Handle, rank: usize, rows: &Rows<'_>) -> Self {
        let Departures { rank: own_rank, paths, .. } = &*handle.0.sent;
        let (tokens, passing) = (handle.0.tokens_from(rank), &handle.0.passing[rank]);
        let gateway = paths.gateway(rank, *own_rank);
        let from = if gateway == *own_rank { rank } else { gateway };
        let inbound = exchange.inbound(from, rank, from == rank, tokens.len().max(passing.len()), rows.wire_bytes());
        let mates = passing.iter().fold(0, |all, set| all | set) & !bit(*own_rank);
        Self { rank, inbound, tokens, passing, mates, own_rank: *own_rank }
    }

    /// Places and passes on all rows that have come, as far as there is room for them.
    fn advance(
        &mut self,
        endpoint: &mut Endpoint,
        session: &Session,
        shape: &Rows<'_>,
        placer: &mut Placer<'_>,
        attempt: &mut Attempt,
    ) -> Result<(), Error> {
        loop {
            self.inbound.refill(endpoint, session, attempt)?;
            if self.inbound.masked {
                self.tokens.by_ref().for_each(|token| placer.place(token, None));
                self.passing = &[];
            }
            let bytes = self.inbound.rows();
            if bytes.is_empty() {
                break;
            }
            let full =
                ranks::set(ranks::each(self.mates).filter(|&mate| !endpoint.has_room(session, mate, Pace::Link)));
            if full != 0 {
                attempt.write |= full;
                break;
            }
            let rows = bytes.chunks_exact(shape.wire_bytes());
            let (targets, rest) = self.passing.split_at(rows.len().min(self.passing.len()));
            for mate in ranks::each(self.mates) {
                let theirs = || rows.clone().zip(targets).filter(|(_, set)| has(**set, mate)).map(|(row, _)| row);
                let length = theirs().count() * shape.wire_bytes();
                if length > 0 {
                    endpoint.put(session, mate, Lane::Rows(self.rank), length, |out| {
                        out.chunks_exact_mut(shape.wire_bytes())
                            .zip(theirs())
                            .for_each(|(out, row)| out.copy_from_slice(row));
                    });
                }
            }
            let own =
                rows.enumerate().filter(|(index, _)| targets.get(*index).is_none_or(|&set| has(set, self.own_rank)));
            for ((_, row), token) in own.zip(&mut self.tokens) {
                placer.place(token, Some(row.split_at(shape.row_bytes)));
            }
            self.passing = rest;
            self.inbound.consume(bytes.len());
            attempt.progressed = true;
        }
        attempt.unfinished |= !self.tokens.is_empty() || !self.passing.is_empty();
        Ok(())
    }
}
