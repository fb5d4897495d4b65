//! Bringing the experts' rows back to their tokens' ranks, and summing them.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::exchange::{Call, Exchange, Term, rows_per_message};
use super::kernels::weighted_sum;
use super::outputs::Outputs;
use super::reducer::Reducer;
use super::routing::Arrivals;
use super::{Element, Handle, Layout};
use crate::endpoint::{Attempt, Endpoint, Lane, Pace, Session, Space};
use crate::error::{exact_length, in_range, least_length};
use crate::ranks::{self, bit};
use crate::{Error, Group, MAX_MESSAGE_BYTES};

/// The factors of a combine's rows. A row whose weight is 0 is left out, whatever it holds.
#[derive(Clone, Copy, Debug)]
pub enum Weights<'a> {
    None,
    /// Those of the dispatch. The experts' rank applies them, so one row travels for each token and rank.
    Dispatched,
    /// `top_k` for each of this rank's tokens. This rank applies them, so one row travels for each pair.
    Given(&'a [f32]),
}

/// How a combine sums. It accumulates in F32, in an order that depends only on the routing and the hosts.
#[derive(Clone, Copy, Debug)]
pub struct Sum<'a> {
    pub element: Element,
    pub hidden: usize,
    /// Weights need a layout with a row for each pair.
    pub weights: Weights<'a>,
    /// Sends every row to its token's rank, so that no partial sum is rounded on the way.
    pub single_reduction: bool,
}

impl Sum<'_> {
    /// A plain sum.
    pub fn new(element: Element, hidden: usize) -> Self {
        Self { element, hidden, weights: Weights::None, single_reduction: false }
    }
}

/// Where partial sums are formed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reduction {
    /// On each rank, and then at each gateway.
    PerHost,
    PerRank,
    /// Nowhere: each pair's row travels.
    AtOrigin,
}

/// Starts to send back `rows`, which are laid out as the dispatch of `handle` was, and never waits.
///
/// If the arguments are wrong, the other ranks get [`Error::Refused`] and the next call works.
pub fn combine<'a>(group: &mut Group, handle: &Handle, sum: Sum<'_>, rows: &'a [u8]) -> Result<Combine<'a>, Error> {
    Combine::start(group, handle, handle.layout(), sum, rows)
}

/// Sums `weights` back into `top_k` for each of this rank's tokens, as the gradient of a dispatch's weights needs.
///
/// They are `top_k` for each received token in [`Layout::Tokens`], and one for each row otherwise.
pub fn return_weights(group: &mut Group, handle: &Handle, weights: &[f32], out: &mut [f32]) -> Result<(), Error> {
    let gathered: Vec<f32>;
    let mut by_pair = weights;
    if handle.layout() != Layout::Tokens {
        least_length("the weights", weights.len(), handle.rows())
            .inspect_err(|error| super::refuse(group, &error.to_string()))?;
        gathered = handle.slot_rows().iter().map(|&row| usize::try_from(row).map_or(0.0, |row| weights[row])).collect();
        by_pair = &gathered;
    }
    let sum = Sum::new(Element::F32, handle.top_k());
    Combine::start(group, handle, Layout::Tokens, sum, cast_slice(by_pair))?.receive(group, &[], cast_slice_mut(out))
}

/// A combine under way. If it is dropped, ranks that need more of it get an error once this rank calls again.
#[must_use = "a combine ends with `receive`"]
pub struct Combine<'a> {
    exchange: Exchange,
    sender: Sender<'a>,
    /// The weights that this rank applies to the rows of its own tokens.
    weights: Option<Vec<f32>>,
}

impl<'a> Combine<'a> {
    fn start(group: &mut Group, handle: &Handle, layout: Layout, sum: Sum<'_>, rows: &'a [u8]) -> Result<Self, Error> {
        let mut endpoint = group.service.turn();
        let session = endpoint.open(Space::Collective, u64::MAX)?;
        endpoint.within(&session, |_| handle.expect_group(group).and_then(|()| check(handle, layout, &sum, rows)))?;

        let sent = &handle.0.sent;
        let (reduction, weights, weighting) = match (sum.weights, sum.single_reduction) {
            (Weights::Given(weights), _) => (Reduction::AtOrigin, Some(weights.to_vec()), 2),
            (Weights::Dispatched, true) => (Reduction::AtOrigin, sent.weights.clone(), 1),
            (Weights::Dispatched, false) => (Reduction::PerHost, None, 1),
            (Weights::None, true) if layout == Layout::Tokens => (Reduction::PerRank, None, 0),
            (Weights::None, true) => (Reduction::AtOrigin, None, 0),
            (Weights::None, false) => (Reduction::PerHost, None, 0),
        };
        let terms = vec![
            Term::Number("the hidden size", sum.hidden),
            Term::Number("the bytes of an element", sum.element.bytes()),
            Term::Code("the weights that they apply", weighting),
            Term::Code("whether they reduce once", reduction as u64),
        ];
        let exchange = Exchange::new(session, Call::Combine, terms, Some(&handle.0.numbers));
        let is_weighted = matches!(sum.weights, Weights::Dispatched);
        let outputs = Outputs::new(handle, layout, rows, sum.hidden * sum.element.bytes(), is_weighted);
        let mut sender = Sender { outputs, element: sum.element, reduction, legs: Vec::new() };

        for origin in ranks::each(exchange.session.members()) {
            let gateway =
                if reduction == Reduction::PerHost { sent.paths.gateway(origin, sent.rank) } else { sent.rank };
            let to = if gateway == sent.rank { origin } else { gateway };
            let mut tokens = if sender.is_gateway_of(origin) { 0..0 } else { handle.0.tokens_from(origin) };
            let first = if to == origin { sender.next_batch(&mut tokens, true) } else { Batch::default() };
            exchange.open(&mut endpoint, origin, Arrivals::default(), first.bytes, |out| sender.pack(&first, out));
            sender.legs.push(Leg { to, origin, tokens, bytes_sent: first.bytes });
        }
        Ok(Self { exchange, sender, weights })
    }

    /// Queues all rows, so that they travel while the caller does other things, and frees the input.
    ///
    /// It waits only where the rows for one rank exceed the send queue.
    pub fn detach(self, group: &mut Group) -> Result<Combine<'static>, Error> {
        let Self { exchange, mut sender, weights } = self;
        let sender = group.service.turn().within(&exchange.session, |endpoint| {
            endpoint.drive(&exchange.session, |endpoint, attempt| {
                sender.advance(endpoint, &exchange.session, Pace::Queue, attempt);
                Ok(())
            })?;
            sender.legs.iter().for_each(|leg| endpoint.overlap(leg.to, leg.bytes_sent));
            let route = sender.outputs.handle.0.clone();
            let summed_here: Vec<_> = sender.guests().chain([route.sent.rank]).collect();
            let Sender { outputs, element, reduction, .. } = sender;
            let outputs = outputs.keep(summed_here.iter().flat_map(|&origin| route.tokens_from(origin)), endpoint)?;
            Ok(Sender { outputs, element, reduction, legs: Vec::new() })
        })?;
        Ok(Combine { exchange, sender, weights })
    }

    /// Finishes the combine: `out` gets one row for each of this rank's tokens, with that row of every `bias` added.
    ///
    /// Rows that a rank had yet to send when it was masked are left out.
    pub fn receive(self, group: &mut Group, bias: &[&[u8]], out: &mut [u8]) -> Result<(), Error> {
        let Self { mut exchange, mut sender, weights } = self;
        let (session, handle) = (exchange.session.clone(), sender.outputs.handle.clone());
        let (element, row_bytes) = (sender.element, sender.outputs.row_bytes);
        group.service.turn().within(&session, |endpoint| {
            exact_length("the output in bytes", out.len(), handle.sent_tokens() * row_bytes)?;
            bias.iter().try_for_each(|bias| exact_length("a bias in bytes", bias.len(), out.len()))?;
            endpoint.drive(&session, |endpoint, attempt| {
                sender.advance(endpoint, &session, Pace::Link, attempt);
                exchange.hear(endpoint, attempt)
            })?;

            let mut own = match sender.reduction {
                Reduction::AtOrigin => Reducer::by_pair(&mut exchange, &handle, weights.as_deref(), row_bytes),
                other => Reducer::by_rank(&mut exchange, &handle, other == Reduction::PerHost, row_bytes),
            };
            let for_host = |origin| Reducer::for_host(&mut exchange, &handle, origin, row_bytes);
            let mut guests: Vec<_> = sender.guests().map(for_host).collect();
            endpoint.drive(&session, |endpoint, attempt| {
                sender.advance(endpoint, &session, Pace::Link, attempt);
                for guest in guests.iter_mut().filter(|guest| !guest.is_finished()) {
                    sender.pass_on(guest, endpoint, &session, attempt)?;
                }
                let ready = own.ready(endpoint, &session, attempt)?;
                if ready > 0 {
                    let out = &mut out[own.next_token() * row_bytes..][..ready * row_bytes];
                    own.sum(element, &sender.outputs, bias, out);
                    attempt.progressed = true;
                }
                attempt.unfinished |= !own.is_finished();
                Ok(())
            })?;
            guests.into_iter().chain([own]).for_each(|reducer| reducer.release(endpoint));
            sender.outputs.release(endpoint);
            exchange.finish(endpoint);
            Ok(())
        })
    }
}

fn check(handle: &Handle, layout: Layout, sum: &Sum<'_>, rows: &[u8]) -> Result<(), Error> {
    let (needed, per_token) =
        if layout == Layout::Tokens { (handle.received_tokens(), 1) } else { (handle.rows(), handle.top_k()) };
    in_range("the hidden size", sum.hidden, 1, MAX_MESSAGE_BYTES / sum.element.bytes() / per_token)?;
    least_length("the input in bytes", rows.len(), needed * sum.hidden * sum.element.bytes())?;
    const WANTED: &str = "a weighted combine";
    match sum.weights {
        Weights::None => Ok(()),
        Weights::Dispatched => handle.expect_pairs(WANTED).and(handle.expect_weights(WANTED)),
        Weights::Given(weights) => {
            handle.expect_pairs(WANTED).and(exact_length("the weights", weights.len(), handle.0.sent.homes.len()))
        }
    }
}

/// The rows for one origin's tokens on their way to it, or to this host's gateway from it.
struct Leg {
    to: usize,
    origin: usize,
    tokens: Range<usize>,
    bytes_sent: usize,
}

/// The received tokens of one message.
#[derive(Default)]
struct Batch {
    tokens: Range<usize>,
    bytes: usize,
}

struct Sender<'a> {
    outputs: Outputs<'a>,
    element: Element,
    reduction: Reduction,
    legs: Vec<Leg>,
}

impl Sender<'_> {
    fn is_gateway_of(&self, origin: usize) -> bool {
        self.reduction == Reduction::PerHost && !self.outputs.handle.0.passing[origin].is_empty()
    }

    /// The ranks for which this one sums the rows of its host.
    fn guests(&self) -> impl Iterator<Item = usize> {
        (0..self.outputs.handle.0.passing.len()).filter(|&origin| self.is_gateway_of(origin))
    }

    /// Sends one message of each leg that has room.
    fn advance(&mut self, endpoint: &mut Endpoint, session: &Session, pace: Pace, attempt: &mut Attempt) {
        let mut legs = std::mem::take(&mut self.legs);
        for leg in legs.iter_mut().filter(|leg| !leg.tokens.is_empty()) {
            if endpoint.has_room(session, leg.to, pace) {
                let batch = self.next_batch(&mut leg.tokens, false);
                if let Some(run) = self.outputs.run(&batch.tokens) {
                    endpoint.put_bytes(session, leg.to, Lane::Rows(leg.origin), run);
                } else {
                    endpoint.put(session, leg.to, Lane::Rows(leg.origin), batch.bytes, |out| self.pack(&batch, out));
                }
                leg.bytes_sent += batch.bytes;
                attempt.progressed = true;
            } else {
                attempt.write |= bit(leg.to);
            }
            attempt.unfinished |= !leg.tokens.is_empty();
        }
        self.legs = legs;
    }

    /// Takes whole tokens from the front of `tokens`.
    fn next_batch(&self, tokens: &mut Range<usize>, is_opening: bool) -> Batch {
        let (start, limit) = (tokens.start, rows_per_message(self.outputs.row_bytes, is_opening));
        let mut rows = 0;
        while tokens.start < tokens.end {
            let more = if self.reduction == Reduction::AtOrigin { self.outputs.count(tokens.start) } else { 1 };
            if rows + more > limit && (rows > 0 || is_opening) {
                break;
            }
            rows += more;
            tokens.start += 1;
        }
        Batch { tokens: start..tokens.start, bytes: rows * self.outputs.row_bytes }
    }

    fn pack(&self, batch: &Batch, out: &mut [u8]) {
        let out = out.chunks_exact_mut(self.outputs.row_bytes);
        if self.reduction == Reduction::AtOrigin {
            let rows = batch.tokens.clone().flat_map(|token| self.outputs.of_token(token));
            return out.zip(rows).for_each(|(out, (row, _))| out.copy_from_slice(row));
        }
        let mut addends = Vec::new();
        for (out, token) in out.zip(batch.tokens.clone()) {
            addends.clear();
            addends.extend(self.outputs.of_token(token));
            weighted_sum(self.element, &mut addends, out);
        }
    }

    /// Sends one message of this host's sums to the rank that they are for.
    fn pass_on(
        &self,
        guest: &mut Reducer<'_>,
        endpoint: &mut Endpoint,
        session: &Session,
        attempt: &mut Attempt,
    ) -> Result<(), Error> {
        attempt.unfinished = true;
        if !endpoint.has_room(session, guest.origin, Pace::Link) {
            attempt.write |= bit(guest.origin);
            return Ok(());
        }
        let bytes = guest.ready(endpoint, session, attempt)? * self.outputs.row_bytes;
        if bytes > 0 {
            let (origin, mut sum) = (guest.origin, |out: &mut [u8]| guest.sum(self.element, &self.outputs, &[], out));
            if !endpoint.put(session, origin, Lane::Rows(origin), bytes, &mut sum) {
                // The origin has left, but the rows of this host must still be used up.
                sum(&mut vec![0; bytes]);
            }
            attempt.progressed = true;
        }
        Ok(())
    }
}
