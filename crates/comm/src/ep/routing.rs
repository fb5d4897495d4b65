//! Where this rank's tokens go, and what it tells each rank about them.

use serde::{Deserialize, Serialize};

use super::Placement;
use super::placement::{Home, ranks_of};
use crate::error::{exact_length, in_range};
use crate::hosts::Hosts;
use crate::ranks::{bit, has};
use crate::{Error, Group};

/// The most token-expert pairs that one rank sends in one dispatch.
pub const MAX_PAIRS: usize = 1 << 24;

/// Rows are numbered in 32 bits with a sign, as DeepEP's callers expect.
pub(super) const MAX_ROWS: usize = i32::MAX as usize;

/// How a rank lays out the rows that it receives. Within any group, rows follow source rank and then source token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// One row for each token.
    Tokens,
    /// One row for each token-expert pair, grouped by expert. Each group starts at a multiple of `alignment`.
    Expanded { alignment: usize },
    /// The low-latency layout, whose size is known beforehand: each expert has `max_tokens` rows for every rank, and
    /// fills them from the front. A token that repeats an expert takes one row there.
    Slots { max_tokens: usize },
}

/// The experts that this rank's tokens have chosen.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a, I> {
    pub placement: &'a Placement,
    /// `top_k` global numbers for each token; -1 stands for none.
    pub experts: &'a [I],
    /// One for each of `experts`. Either all ranks give weights or none does.
    pub weights: Option<&'a [f32]>,
    pub top_k: usize,
    pub layout: Layout,
}

/// The tokens that one rank sends another.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Arrivals {
    pub tokens: Vec<u32>,
    /// `top_k` for each token: the receiver's local number, or -1.
    pub experts: Vec<i32>,
    pub weights: Vec<f32>,
    /// For a gateway, the ranks of its host that each passing token is for.
    pub passing: Vec<u64>,
}

/// A checked routing.
pub(super) struct Departures {
    pub rank: usize,
    pub layout: Layout,
    pub top_k: usize,
    pub local_experts: usize,
    /// The hosts as far as rows go through their gateways.
    pub paths: Hosts,
    /// By pair. Experts on masked ranks are left out.
    pub homes: Vec<Option<Home>>,
    pub weights: Option<Vec<f32>>,
    pub ranks_of_token: Vec<u64>,
}

impl Departures {
    pub fn new<I: Copy + Into<i64>>(group: &Group, routing: &Routing<'_, I>, members: u64) -> Result<Self, Error> {
        let Routing { placement, experts, weights, top_k, layout } = *routing;
        let (rank, size) = (group.rank(), group.size());
        in_range("the number of ranks in the placement", placement.ranks(), size, size)?;
        let mut homes = placement.locate(experts, top_k)?;
        weights.map_or(Ok(()), |weights| exact_length("the weights", weights.len(), experts.len()))?;
        let most_experts = (0..size).map(|rank| placement.experts_at(rank)).max().unwrap_or(1);
        match layout {
            Layout::Tokens => {}
            Layout::Expanded { alignment } => in_range("the alignment", alignment, 1, MAX_ROWS / 2 / most_experts)?,
            Layout::Slots { max_tokens } => {
                in_range("the cap on tokens", max_tokens, 0, MAX_ROWS / size / most_experts)?;
                if experts.len() / top_k > max_tokens {
                    return Err(Error::TooManyTokens { tokens: experts.len() / top_k, max_tokens });
                }
            }
        }
        for home in &mut homes {
            home.take_if(|home| !has(members | bit(rank), home.rank.into()));
        }
        // A gateway adds a hop, and its loss would take the rows of other ranks with it.
        let is_direct = matches!(layout, Layout::Slots { .. }) || group.origin.is_some();
        Ok(Self {
            rank,
            layout,
            top_k,
            local_experts: placement.experts_at(rank),
            paths: if is_direct { Hosts::apart(size) } else { group.hosts.clone() },
            ranks_of_token: homes.chunks(top_k).map(ranks_of).collect(),
            homes,
            weights: weights.map(<[f32]>::to_vec),
        })
    }

    pub fn tokens(&self) -> usize {
        self.ranks_of_token.len()
    }

    pub fn arrivals_at(&self, target: usize) -> Arrivals {
        let mut arrivals = Arrivals::default();
        for token in (0..self.tokens()).filter(|&token| has(self.ranks_of_token[token], target)) {
            arrivals.tokens.push(token as u32);
            let pairs = token * self.top_k..(token + 1) * self.top_k;
            let local = |pair: usize| self.homes[pair].filter(|home| usize::from(home.rank) == target);
            arrivals.experts.extend(pairs.clone().map(|pair| local(pair).map_or(-1, |home| home.local)));
            if let Some(weights) = &self.weights {
                arrivals.weights.extend(pairs.map(|pair| local(pair).map_or(0.0, |_| weights[pair])));
            }
        }
        let behind = self.paths.behind(self.rank, target);
        if behind.count_ones() > 1 {
            arrivals.passing.extend(self.ranks_of_token.iter().map(|set| set & behind).filter(|&set| set != 0));
        }
        arrivals
    }

    /// Whether `source`, making the same call as this rank, could have sent these.
    pub fn admits(&self, source: usize, arrivals: &Arrivals) -> bool {
        let Arrivals { tokens, experts, weights, passing } = arrivals;
        let max_tokens = match self.layout {
            Layout::Slots { max_tokens } => max_tokens,
            _ => MAX_PAIRS,
        };
        let behind = self.paths.behind(source, self.rank);
        let passing_fits = if behind.count_ones() > 1 {
            passing.iter().all(|&set| set != 0 && set & !behind == 0)
                && passing.iter().filter(|&&set| has(set, self.rank)).count() == tokens.len()
        } else {
            passing.is_empty()
        };
        passing_fits
            && tokens.len() <= max_tokens
            && experts.len() <= MAX_PAIRS
            && experts.len() == tokens.len() * self.top_k
            && weights.len() == if self.weights.is_some() { experts.len() } else { 0 }
            && experts.iter().all(|expert| (-1..self.local_experts as i32).contains(expert))
            && experts.chunks(self.top_k).all(|chosen| chosen.iter().any(|&expert| expert >= 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_that_no_rank_could_have_sent_are_not_admitted() {
        let (placement, layout) = (Placement::even(2, 1).unwrap(), Layout::Slots { max_tokens: 1 });
        let routing = Routing { placement: &placement, experts: &[1, -1], weights: None, top_k: 2, layout };
        let departures = Departures::new(&Group::solo(), &routing, 0).unwrap();
        let sound = || departures.arrivals_at(0);
        assert!(departures.admits(0, &sound()));
        for faulty in [
            Arrivals { experts: vec![2, -1], ..sound() },
            Arrivals { experts: vec![1, -2], ..sound() },
            Arrivals { experts: vec![-1, -1], ..sound() },
            Arrivals { experts: vec![1], ..sound() },
            Arrivals { weights: vec![1.0; 2], ..sound() },
            Arrivals { passing: vec![1], ..sound() },
            Arrivals { tokens: vec![0, 1], experts: vec![1; 4], ..sound() },
        ] {
            assert!(!departures.admits(0, &faulty));
        }
    }
}
