//! What a dispatch has learned: which tokens came to this rank, and which rows they take.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::Layout;
use super::routing::{Arrivals, Departures};
use crate::error::{exact_length, least_length};
use crate::{Error, Group};

/// The routing of one dispatch, seen from both of its ends. It serves any number of combines and further dispatches.
///
/// Received tokens are numbered by source rank and then by source token. A pair is one of a token's `top_k` choices.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Route>);

pub(super) struct Route {
    pub sent: Arc<Departures>,
    /// For each peer, the number that both know this dispatch by.
    pub numbers: Vec<u64>,
    /// By source rank: [`Arrivals::passing`].
    pub passing: Vec<Vec<u64>>,
    source_starts: Vec<usize>,
    tokens_per_source: Vec<u32>,
    source_tokens: Vec<u32>,
    local_experts: Vec<i32>,
    weights: Vec<f32>,
    slot_rows: Vec<i32>,
    expert_counts: Vec<u32>,
    expert_starts: Vec<u32>,
    rows: usize,
}

impl Route {
    /// The received tokens that came from `source`.
    pub fn tokens_from(&self, source: usize) -> Range<usize> {
        self.source_starts[source]..self.source_starts[source + 1]
    }

    fn lay_out(&mut self) {
        let Departures { layout, top_k, local_experts, .. } = *self.sent;
        let stride = match layout {
            Layout::Slots { max_tokens } => Some(self.tokens_per_source.len() * max_tokens),
            _ => None,
        };
        // First each pair's place within its expert's group.
        let mut places = vec![-1; self.local_experts.len()];
        let mut last_token = vec![usize::MAX; local_experts];
        self.expert_counts = vec![0; local_experts];
        for (token, (experts, places)) in self.local_experts.chunks(top_k).zip(places.chunks_mut(top_k)).enumerate() {
            for (&expert, place) in experts.iter().zip(places).filter(|(expert, _)| **expert >= 0) {
                let is_repeat = std::mem::replace(&mut last_token[expert as usize], token) == token;
                let count = &mut self.expert_counts[expert as usize];
                *count += u32::from(!is_repeat || stride.is_none());
                *place = *count as i32 - 1;
            }
        }
        let alignment = match layout {
            Layout::Tokens => {
                self.rows = self.source_tokens.len();
                return;
            }
            Layout::Expanded { alignment } => alignment,
            Layout::Slots { .. } => 1,
        };
        self.expert_starts.reserve(local_experts);
        for &count in &self.expert_counts {
            self.expert_starts.push(self.rows as u32);
            self.rows += stride.unwrap_or((count as usize).next_multiple_of(alignment));
        }
        for (place, &expert) in places.iter_mut().zip(&self.local_experts).filter(|(_, expert)| **expert >= 0) {
            *place += self.expert_starts[expert as usize] as i32;
        }
        self.slot_rows = places;
    }
}

impl Handle {
    /// `arrivals` holds one entry for each rank, which `sent` admits.
    pub(super) fn new(sent: Arc<Departures>, numbers: &[u64], arrivals: Vec<Arrivals>) -> Self {
        let mut route = Route {
            sent,
            numbers: numbers.to_vec(),
            passing: Vec::new(),
            source_starts: vec![0],
            tokens_per_source: Vec::new(),
            source_tokens: Vec::new(),
            local_experts: Vec::new(),
            weights: Vec::new(),
            slot_rows: Vec::new(),
            expert_counts: Vec::new(),
            expert_starts: Vec::new(),
            rows: 0,
        };
        for Arrivals { tokens, experts, weights, passing } in arrivals {
            route.tokens_per_source.push(tokens.len() as u32);
            route.source_tokens.extend(tokens);
            route.source_starts.push(route.source_tokens.len());
            route.local_experts.extend(experts);
            route.weights.extend(weights);
            route.passing.push(passing);
        }
        route.lay_out();
        Self(Arc::new(route))
    }

    pub fn layout(&self) -> Layout {
        self.0.sent.layout
    }

    pub fn top_k(&self) -> usize {
        self.0.sent.top_k
    }

    /// The tokens that this rank dispatched, which a combine gives back.
    pub fn sent_tokens(&self) -> usize {
        self.0.sent.tokens()
    }

    pub fn received_tokens(&self) -> usize {
        self.0.source_tokens.len()
    }

    /// The rows of a dispatch's output and of a combine's input, gaps included.
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    /// The rows that hold a token.
    pub fn filled_rows(&self) -> usize {
        match self.layout() {
            Layout::Tokens => self.rows(),
            _ => self.expert_counts().iter().sum::<u32>() as usize,
        }
    }

    pub fn tokens_per_source(&self) -> &[u32] {
        &self.0.tokens_per_source
    }

    /// For each received token, its index at its source rank.
    pub fn source_tokens(&self) -> &[u32] {
        &self.0.source_tokens
    }

    /// For each received pair, the local number of its expert, or -1 if that is not on this rank.
    pub fn local_experts(&self) -> &[i32] {
        &self.0.local_experts
    }

    /// For each received pair, its weight, or 0 if its expert is not on this rank. Empty if none were sent.
    pub fn weights(&self) -> &[f32] {
        &self.0.weights
    }

    /// For each received pair, its row or -1. Empty for [`Layout::Tokens`].
    pub fn slot_rows(&self) -> &[i32] {
        &self.0.slot_rows
    }

    /// For each local expert, its pairs; in [`Layout::Slots`], its filled rows.
    pub fn expert_counts(&self) -> &[u32] {
        &self.0.expert_counts
    }

    /// For each local expert, its first row. Empty for [`Layout::Tokens`].
    pub fn expert_starts(&self) -> &[u32] {
        &self.0.expert_starts
    }

    /// Writes the weight of each row, and 0 for the rest of `out`.
    pub fn row_weights(&self, out: &mut [f32]) -> Result<(), Error> {
        self.expect_pairs("a weight for each row")?;
        self.expect_weights("a weight for each row")?;
        least_length("the output of weights", out.len(), self.rows())?;
        out.fill(0.0);
        for (&row, &weight) in self.slot_rows().iter().zip(self.weights()).filter(|(row, _)| **row >= 0) {
            out[row as usize] += weight;
        }
        Ok(())
    }

    /// Writes the source token of each filled row, and for each expert and source rank the first of its rows there
    /// (high 32 bits) and their count (low 32 bits). These are the two tensors of DeepEP's low-latency handle.
    pub fn slot_sources(&self, tokens: &mut [i32], ranges: &mut [i64]) -> Result<(), Error> {
        self.expect_pairs("the source of each row")?;
        let (sources, top_k) = (self.tokens_per_source().len(), self.top_k());
        exact_length("the output of source tokens", tokens.len(), self.rows())?;
        exact_length("the output of ranges", ranges.len(), self.expert_counts().len() * sources)?;
        ranges.fill(0);
        for source in 0..sources {
            let received = self.0.tokens_from(source);
            for pair in (received.start * top_k..received.end * top_k).filter(|&pair| self.slot_rows()[pair] >= 0) {
                let (row, expert) = (self.slot_rows()[pair], self.local_experts()[pair] as usize);
                tokens[row as usize] = self.source_tokens()[pair / top_k] as i32;
                let place = i64::from(row) - i64::from(self.expert_starts()[expert]);
                let range = &mut ranges[expert * sources + source];
                let first = if *range == 0 { place } else { *range >> 32 };
                *range = first << 32 | (place + 1 - first);
            }
        }
        Ok(())
    }

    pub(super) fn expect_pairs(&self, wanted: &'static str) -> Result<(), Error> {
        match self.layout() {
            Layout::Tokens => Err(Error::WrongDispatch { wanted, needs: "a row for each token and expert" }),
            _ => Ok(()),
        }
    }

    pub(super) fn expect_weights(&self, wanted: &'static str) -> Result<(), Error> {
        self.0.sent.weights.as_ref().map(drop).ok_or(Error::WrongDispatch { wanted, needs: "weights" })
    }

    pub(super) fn expect_group(&self, group: &Group) -> Result<(), Error> {
        let fits = self.0.sent.rank == group.rank() && self.0.numbers.len() == group.size();
        if fits { Ok(()) } else { Err(Error::OtherGroup { what: "handle" }) }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("layout", &self.layout())
            .field("sent_tokens", &self.sent_tokens())
            .field("tokens_per_source", &self.tokens_per_source())
            .finish_non_exhaustive()
    }
}
