//! Summing streams of rows token by token, in an order that does not depend on when they arrive.

use super::exchange::{Exchange, Inbound, rows_per_message};
use super::kernels::weighted_sum;
use super::outputs::Outputs;
use super::placement::Home;
use super::rows::nth;
use super::{Element, Handle};
use crate::endpoint::{Attempt, Endpoint, Session};
use crate::ranks::{self, bit};
use crate::{Error, MAX_RANKS};

/// What the sum of each token is made of.
enum Recipe<'a> {
    /// One row from each gateway that has any of the token's ranks behind it, in rank order.
    ByRank { ranks_of_token: &'a [u64], gateways: Vec<(usize, u64)> },
    /// One row for each pair, in the order of the token's choices.
    ByPair { homes: &'a [Option<Home>], weights: Option<&'a [f32]>, top_k: usize },
}

impl Recipe<'_> {
    fn tokens(&self) -> usize {
        match self {
            Self::ByRank { ranks_of_token, .. } => ranks_of_token.len(),
            Self::ByPair { homes, top_k, .. } => homes.len() / top_k,
        }
    }

    /// Gives the sender and the weight of each of a token's parts.
    fn for_parts(&self, token: usize, mut visit: impl FnMut(usize, f32)) {
        match self {
            Self::ByRank { ranks_of_token, gateways } => {
                for &(gateway, _) in gateways.iter().filter(|(_, behind)| behind & ranks_of_token[token] != 0) {
                    visit(gateway, 1.0);
                }
            }
            Self::ByPair { homes, weights, top_k } => {
                for pair in token * top_k..(token + 1) * top_k {
                    if let Some(home) = homes[pair] {
                        visit(home.rank.into(), weights.map_or(1.0, |weights| weights[pair]));
                    }
                }
            }
        }
    }
}

/// Sums the tokens of one origin: this rank's own, or those that pass through it as a gateway.
pub(super) struct Reducer<'a> {
    pub origin: usize,
    recipe: Recipe<'a>,
    /// By rank; `None` for this one and for those with nothing to send.
    inputs: Vec<Option<Inbound>>,
    next_token: usize,
    /// The received token that this rank's own next part belongs to.
    next_own: usize,
    own_rank: usize,
    row_bytes: usize,
}

impl<'a> Reducer<'a> {
    pub fn by_rank(exchange: &mut Exchange, handle: &'a Handle, through_gateways: bool, row_bytes: usize) -> Self {
        let sent = &handle.0.sent;
        let behind = |gateway| if through_gateways { sent.paths.behind(sent.rank, gateway) } else { bit(gateway) };
        let gateways = (0..sent.paths.ranks()).map(|gateway| (gateway, behind(gateway))).collect();
        let recipe = Recipe::ByRank { ranks_of_token: &sent.ranks_of_token, gateways };
        Self::new(exchange, handle, sent.rank, recipe, row_bytes)
    }

    pub fn by_pair(exchange: &mut Exchange, handle: &'a Handle, weights: Option<&'a [f32]>, row_bytes: usize) -> Self {
        let sent = &handle.0.sent;
        Self::new(
            exchange,
            handle,
            sent.rank,
            Recipe::ByPair { homes: &sent.homes, weights, top_k: sent.top_k },
            row_bytes,
        )
    }

    pub fn for_host(exchange: &mut Exchange, handle: &'a Handle, origin: usize, row_bytes: usize) -> Self {
        let sent = &handle.0.sent;
        let gateways = ranks::each(sent.paths.behind(origin, sent.rank)).map(|mate| (mate, bit(mate))).collect();
        Self::new(
            exchange,
            handle,
            origin,
            Recipe::ByRank { ranks_of_token: &handle.0.passing[origin], gateways },
            row_bytes,
        )
    }

    fn new(exchange: &mut Exchange, handle: &Handle, origin: usize, recipe: Recipe<'a>, row_bytes: usize) -> Self {
        let own_rank = handle.0.sent.rank;
        let mut rows = vec![0; handle.0.numbers.len()];
        (0..recipe.tokens()).for_each(|token| recipe.for_parts(token, |from, _| rows[from] += 1));
        let input = |(from, rows)| {
            (from != own_rank && rows > 0).then(|| exchange.inbound(from, origin, origin == own_rank, rows, row_bytes))
        };
        let inputs = rows.into_iter().enumerate().map(input).collect();
        Self {
            origin,
            recipe,
            inputs,
            next_token: 0,
            next_own: handle.0.tokens_from(origin).start,
            own_rank,
            row_bytes,
        }
    }

    pub fn next_token(&self) -> usize {
        self.next_token
    }

    pub fn is_finished(&self) -> bool {
        self.next_token == self.recipe.tokens()
    }

    /// How many tokens, up to a message's worth, have all their parts at hand.
    pub fn ready(&mut self, endpoint: &mut Endpoint, session: &Session, attempt: &mut Attempt) -> Result<usize, Error> {
        let mut at_hand = [usize::MAX; MAX_RANKS];
        for input in self.inputs.iter_mut().flatten() {
            input.refill(endpoint, session, attempt)?;
            if !input.masked {
                at_hand[input.from] = input.rows().len() / self.row_bytes;
            }
        }
        let limit = rows_per_message(self.row_bytes, false).min(self.recipe.tokens() - self.next_token);
        for ready in 0..limit {
            let mut lacking = None;
            self.recipe.for_parts(self.next_token + ready, |from, _| match at_hand[from].checked_sub(1) {
                Some(rest) => at_hand[from] = rest,
                None => lacking = Some(from),
            });
            match lacking.and_then(|from| self.inputs[from].as_ref()) {
                None => {}
                // A message never ends within a token.
                Some(input) if ready == 0 && !input.rows().is_empty() => return Err(input.fault(endpoint)),
                Some(_) => return Ok(ready),
            }
        }
        Ok(limit)
    }

    /// Writes the sums of the next tokens, which must be ready, each after its row of every `bias`.
    pub fn sum(&mut self, element: Element, outputs: &Outputs<'_>, bias: &[&[u8]], out: &mut [u8]) {
        let mut taken = [0; MAX_RANKS];
        let mut addends = Vec::new();
        let is_by_pair = matches!(self.recipe, Recipe::ByPair { .. });
        for out in out.chunks_exact_mut(self.row_bytes) {
            addends.clear();
            addends.extend(bias.iter().map(|bias| (nth(bias, self.next_token, self.row_bytes), 1.0)));
            let mut own = None;
            self.recipe.for_parts(self.next_token, |from, weight| {
                if from == self.own_rank {
                    let rows = own.get_or_insert_with(|| outputs.of_token(self.next_own));
                    if is_by_pair {
                        addends.extend(rows.next().map(|(row, _)| (row, weight)));
                    } else {
                        addends.extend(rows);
                    }
                } else if let Some(input) = self.inputs[from].as_ref().filter(|input| !input.masked) {
                    addends.push((nth(input.rows(), taken[from], self.row_bytes), weight));
                    taken[from] += 1;
                }
            });
            self.next_own += usize::from(own.is_some());
            self.next_token += 1;
            weighted_sum(element, &mut addends, out);
        }
        for input in self.inputs.iter_mut().flatten() {
            input.consume(taken[input.from] * self.row_bytes);
        }
    }

    pub fn release(self, endpoint: &mut Endpoint) {
        self.inputs.into_iter().flatten().for_each(|mut input| input.release(endpoint));
    }
}
