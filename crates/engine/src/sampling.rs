//! Choosing a token, as a pure function of the logits, the request and its tokens so far.
//!
//! The order is penalties, bias, grammar, temperature, top-k, top-p, min-p. The draw adds Gumbel noise that is hashed from
//! seed, position and token. So it does not depend on the order of the candidates, and the rounding that
//! differs between splits changes it only at near ties.

use crate::grammar::Mask;
use crate::step::{Output, Want};
use crate::{Failure, Logprobs, Request, Sampling};
use std::cmp::Ordering;
use std::collections::HashMap;

/// Past this many, whole logits are cheaper than each rank's best.
const MAX_TOP: usize = 256;
/// The noise lies between -2.9 and 17.4, so a token this far behind the best can never be drawn.
const OUT_OF_REACH: f32 = 21.0;

type Candidate = (u32, f32);

pub(crate) fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` best of `logits`, whose first entry is that of `first_token`.
pub(crate) fn top(logits: &[f32], first_token: u32, count: usize) -> Vec<Candidate> {
    let mut best: Vec<Candidate> = Vec::new();
    let mut floor = f32::NEG_INFINITY;
    for (token, &logit) in (first_token..).zip(logits) {
        if logit > floor || best.len() < count {
            best.push((token, logit));
            if best.len() >= 2 * count.max(1) {
                best.select_nth_unstable_by(count, best_first);
                floor = best[count].1;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(best_first);
    best.truncate(count);
    best
}

impl Sampling {
    fn penalizes(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 || self.repetition_penalty != 1.0
    }

    /// How many of the best candidates can matter, if not all.
    fn shortlist(&self) -> Option<usize> {
        if self.temperature == 0.0 { Some(1) } else { Some(self.top_k).filter(|&count| count > 0) }
    }

    pub(crate) fn want(&self) -> Want {
        match self.shortlist() {
            Some(count @ ..=MAX_TOP) if !self.penalizes() && self.logit_bias.is_empty() && self.logprobs.is_none() => {
                Want::Top(count)
            }
            _ => Want::Logits,
        }
    }
}

/// Picks the token that follows `request.tokens`, from an output of the kind that `want` asked for.
/// A mask needs whole logits.
pub(crate) fn sample(
    request: &Request,
    output: Output,
    mask: Option<&Mask>,
) -> Result<(u32, Option<Logprobs>), Failure> {
    let sampling = &request.sampling;
    match output {
        Output::Top(candidates) if candidates.iter().all(|(_, logit)| logit.is_finite()) => {
            Ok((draw(candidates, sampling, request.tokens.len())?, None))
        }
        Output::Logits(mut logits) if logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) => {
            let original = sampling.logprobs.map(|count| (logits.clone(), count));
            if sampling.penalizes() {
                penalize(&mut logits, request);
            }
            for &(token, bias) in &sampling.logit_bias {
                let Some(logit) = logits.get_mut(token as usize) else { continue };
                *logit = (*logit + bias).clamp(f32::MIN, f32::MAX);
            }
            if let Some(mask) = mask {
                let forbidden = logits.iter_mut().zip(0..).filter(|&(_, token)| !mask.is_allowed(token));
                forbidden.for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
            }
            let candidates = match sampling.shortlist() {
                Some(count) => top(&logits, 0, count.min(logits.len())),
                None => (0..).zip(logits).collect(),
            };
            let token = draw(candidates, sampling, request.tokens.len())?;
            Ok((token, original.map(|(logits, count)| logprobs(&logits, token, count))))
        }
        _ => Err(Failure::NotFinite),
    }
}

fn penalize(logits: &mut [f32], request: &Request) {
    let sampling = &request.sampling;
    let mut generated: HashMap<u32, u32> = HashMap::new();
    for (position, &token) in request.tokens.iter().enumerate() {
        *generated.entry(token).or_default() += u32::from(position >= request.prompt_length);
    }
    for (token, count) in generated {
        let Some(logit) = logits.get_mut(token as usize) else { continue };
        *logit *= if *logit > 0.0 { sampling.repetition_penalty.recip() } else { sampling.repetition_penalty };
        if count > 0 {
            *logit -= sampling.presence_penalty + sampling.frequency_penalty * count as f32;
        }
    }
}

fn draw(mut candidates: Vec<Candidate>, sampling: &Sampling, position: usize) -> Result<u32, Failure> {
    let &(best_token, best) = candidates.iter().min_by(|a, b| best_first(a, b)).ok_or(Failure::NotFinite)?;
    if sampling.temperature == 0.0 {
        return Ok(best_token);
    }
    candidates.retain_mut(|(_, logit)| {
        *logit = (*logit - best) / sampling.temperature;
        *logit > -OUT_OF_REACH
    });
    if sampling.top_p < 1.0 {
        keep_nucleus(&mut candidates, sampling.top_p);
    }
    let floor = sampling.min_p.ln();
    let stream = mix(mix(sampling.seed) ^ position as u64);
    let mut winner = (best_token, f32::NEG_INFINITY);
    for &(token, score) in candidates.iter().filter(|(_, score)| *score >= floor) {
        let hash = mix(stream ^ u64::from(token));
        // The noise is below ln 2 for each leading one and one more, which spares nearly all the logarithms.
        if score + 0.7 * (hash.leading_ones() + 1) as f32 >= winner.1 {
            winner = std::cmp::min_by(winner, (token, score + noise(hash)), best_first);
        }
    }
    Ok(winner.0)
}

fn noise(hash: u64) -> f32 {
    let uniform = ((hash >> 40) as f64 + 0.5) / f64::from(1 << 24);
    -(-uniform.ln() as f32).ln()
}

/// Keeps the fewest best candidates that hold `mass` of the probability.
fn keep_nucleus(candidates: &mut Vec<Candidate>, mass: f32) {
    let total: f32 = candidates.iter().map(|(_, score)| score.exp()).sum();
    // Those below this floor cannot add up to the mass that is left out, so they need no sorting.
    let floor = ((1.0 - mass) * total / candidates.len() as f32).ln().min(0.0);
    candidates.retain(|(_, score)| *score >= floor);
    candidates.sort_unstable_by(best_first);
    let mut held = 0.0;
    let enough = candidates.iter().position(|(_, score)| {
        held += score.exp();
        held >= mass * total
    });
    candidates.truncate(enough.map_or(usize::MAX, |last| last + 1));
}

/// SplitMix64's output function.
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

fn logprobs(logits: &[f32], chosen: u32, count: usize) -> Logprobs {
    let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let normalizer = best + logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    let likeliest = top(logits, 0, count.min(logits.len())).into_iter();
    Logprobs {
        chosen: logits[chosen as usize] - normalizer,
        top: likeliest.map(|(token, logit)| (token, logit - normalizer)).collect(),
    }
}

#[cfg(test)]
mod tests;
