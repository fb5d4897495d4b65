//! Tokens that the scheduler draws on a device, against those that the host draws from transformers' logits.

use super::models::Reference;
use super::{Worst, largest_magnitude};
use crate::sampling::{Draw, sample};
use crate::scheduler::Scheduler;
use crate::step::{Engine, Output};
use crate::{Error, Event, Request, Sampling};
use std::time::Duration;

/// Rounding decides between tokens whose logits are closer than this part of the largest.
const NEAR_TIE: f32 = 0.01;
const SEEDS: u64 = 2;
/// One token follows a prefill, and one is decoded.
const ANSWER_TOKENS: usize = 2;

/// `favourite` is the likeliest first token.
fn settings(favourite: u32) -> [(&'static str, Sampling); 8] {
    let warm = Sampling { temperature: 0.7, ..Sampling::default() };
    let greedy = Sampling { temperature: 0.0, ..Sampling::default() };
    [
        ("temperature 0", greedy.clone()),
        ("temperature 0.7", warm.clone()),
        ("temperature 1.5", Sampling { temperature: 1.5, ..warm.clone() }),
        ("top_k", Sampling { top_k: 40, ..warm.clone() }),
        ("top_p", Sampling { top_p: 0.5, ..warm.clone() }),
        ("min_p", Sampling { min_p: 0.2, ..warm.clone() }),
        ("penalties", Sampling { repetition_penalty: 1.5, presence_penalty: 2.0, ..greedy.clone() }),
        ("logit_bias", Sampling { logit_bias: vec![(favourite, -100.0)], ..greedy }),
    ]
}

fn draw(request: &Request, logits: &[f32]) -> Option<u32> {
    let drawn = sample(request, logits.len(), Output::Logits(logits.to_vec()), None);
    if let Ok(Draw::Token(token, _)) = drawn { Some(token) } else { None }
}

/// Whether `token` is the draw from `logits`, or would be if a near tie fell its way.
fn is_due(token: u32, request: &Request, logits: &[f32]) -> bool {
    let Some(expected) = draw(request, logits).filter(|_| (token as usize) < logits.len()) else { return false };
    token == expected || {
        let (slack, mut tilted) = (NEAR_TIE * largest_magnitude(logits), logits.to_vec());
        tilted[token as usize] += slack;
        tilted[expected as usize] -= slack;
        draw(request, &tilted) == Some(token)
    }
}

/// The error is the part of the requests that got a wrong token.
pub(super) fn compare(engine: impl Engine, Reference { tokens, logits }: &Reference) -> Result<Worst, Error> {
    let (mut scheduler, mut requests) = (Scheduler::new(engine), Vec::new());
    let prompt = &tokens[..=logits[0].0];
    for (name, sampling) in settings(tokens[prompt.len()]) {
        for _ in 0..if sampling.temperature == 0.0 { 1 } else { SEEDS } {
            let id = requests.len() as u64;
            let sampling = Sampling { seed: id, ..sampling.clone() };
            let request = Request::new(prompt.to_vec(), ANSWER_TOKENS, Vec::new(), sampling);
            scheduler.add(id, request.clone()).map_err(|_| Error::Step("its request is not valid"))?;
            requests.push((name, request, true));
        }
    }
    while !scheduler.is_idle() {
        for (id, event) in scheduler.advance(Duration::ZERO)? {
            let (_, request, is_right) = &mut requests[id as usize];
            let Ok(Event::Token(token)) = event else {
                *is_right = false;
                continue;
            };
            // Logits are known only while an answer follows the reference's tokens, as a greedy one does.
            let is_known = |row: &&(usize, _)| request.tokens == tokens[..=row.0];
            *is_right &= logits.iter().find(is_known).is_none_or(|(_, row)| is_due(token.id, request, row));
            request.tokens.push(token.id);
        }
    }
    let is_wrong = |(_, request, is_right): &&(_, Request, bool)| !is_right || request.answer().len() != ANSWER_TOKENS;
    let mut wrong: Vec<&str> = requests.iter().filter(is_wrong).map(|&(name, ..)| name).collect();
    let error = wrong.len() as f32 / requests.len() as f32;
    wrong.dedup();
    Ok(Worst { error, place: if wrong.is_empty() { String::new() } else { format!("with {}", wrong.join(", ")) } })
}
