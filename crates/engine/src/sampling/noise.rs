//! Gumbel noise for every token, as a pure function of seed and position, whose largest values are known in advance.
//!
//! Arrivals of a Poisson process each fall on a random token. A token's first arrival is exponentially distributed, and
//! minus its logarithm is Gumbel noise. Only the first arrivals are played through. The process has no memory, so any
//! other token's comes an exponential time after those, which is hashed from the token.

use super::mix;
use serde::{Deserialize, Serialize};

pub(super) const ARRIVALS: usize = 512;
const FILTER_BITS: usize = 1 << 13;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NoiseKey {
    seed: u64,
    /// Arrivals fall on tokens with so many bits. Models that pad one vocabulary differently so get the same noise.
    bits: u8,
}

impl NoiseKey {
    pub fn new(seed: u64, vocabulary: usize) -> Self {
        Self { seed, bits: vocabulary.next_power_of_two().ilog2() as u8 }
    }

    fn stream(self, position: usize) -> u64 {
        mix(mix(self.seed) ^ position as u64)
    }

    fn span(self) -> u64 {
        1 << self.bits.min(32)
    }

    /// The token of each arrival, and a hash for its time.
    fn arrivals(self, position: usize) -> impl Iterator<Item = (u32, u64)> {
        let stream = self.stream(position);
        (0..self.span().min(ARRIVALS as u64))
            .map(move |index| mix(stream ^ (1 << 32 | index)))
            .map(move |hash| ((hash % self.span()) as u32, mix(hash)))
    }

    /// The tokens with the most noise. Some repeat, and some lie past the vocabulary.
    pub fn luckiest(self, position: usize) -> impl Iterator<Item = u32> {
        self.arrivals(position).map(|(token, _)| token)
    }
}

pub(super) struct Noise {
    stream: u64,
    /// The luckiest tokens in order, each with the time of its first arrival.
    early: Vec<(u32, f64)>,
    /// Rules most other tokens out without a search.
    filter: [u64; FILTER_BITS / 64],
    /// The time of the last of those arrivals, and the noise that no other token exceeds.
    horizon: f64,
    pub bound: f32,
}

fn exponential(hash: u64) -> f64 {
    -(((hash >> 12) as f64 + 0.5) / (1u64 << 52) as f64).ln()
}

impl Noise {
    pub fn new(key: NoiseKey, position: usize) -> Self {
        let (mut horizon, mut filter) = (0.0, [0; FILTER_BITS / 64]);
        let arrive = |(token, hash): (u32, u64)| {
            horizon += exponential(hash) / key.span() as f64;
            filter[token as usize % FILTER_BITS / 64] |= 1 << (token % 64);
            (token, horizon)
        };
        let mut early: Vec<_> = key.arrivals(position).map(arrive).collect();
        early.sort_by_key(|&(token, _)| token);
        early.dedup_by_key(|&mut (token, _)| token);
        Self { stream: key.stream(position), early, filter, horizon, bound: -horizon.ln() as f32 }
    }

    /// `score` plus the token's noise, unless that is surely below `least`.
    pub fn add(&self, token: u32, score: f32, least: f32) -> Option<f32> {
        let may_be_early = self.filter[token as usize % FILTER_BITS / 64] >> (token % 64) & 1 == 1;
        let time = match may_be_early.then(|| self.early.binary_search_by_key(&token, |&(token, _)| token)) {
            Some(Ok(index)) => self.early[index].1,
            _ if score + self.bound < least => return None,
            _ => self.horizon + exponential(mix(self.stream ^ u64::from(token))),
        };
        Some(score - time.ln() as f32)
    }
}
