//! Continuous batching: which tokens of which sequences make up each step. It handles ids and counts only.

use crate::sampling::sample;
use crate::step::{Engine, Feed, Limits, Output, SequenceId, Want};
use crate::{Error, Event, Failure, Finish, Request, Token};
use std::collections::VecDeque;
use std::time::Duration;

const MAX_RUNNING: usize = 32;
const MAX_REQUESTS: usize = 256;
/// While others are decoding, prompts go in pieces of this size, so that they do not stall them for long.
const SHARED_CHUNK: usize = 128;
/// Smaller pieces would overlap pipeline stages better, but run the kernels less efficiently.
const MIN_CHUNK: usize = 32;
const CHUNKS_PER_STAGE: usize = 4;

struct Sequence {
    id: SequenceId,
    request: Request,
    /// Whether it holds room in the cache.
    admitted: bool,
    /// How many of its tokens have been submitted.
    fed: usize,
    /// Whether its next token is in flight.
    sampling: bool,
}

impl Sequence {
    fn unfed(&self) -> usize {
        if self.admitted && !self.sampling { self.request.tokens.len() - self.fed } else { 0 }
    }

    fn feed(&mut self, count: usize) -> Feed {
        let position = self.fed;
        self.fed += count;
        self.sampling = self.fed == self.request.tokens.len();
        let want = if self.sampling { self.request.sampling.want() } else { Want::Nothing };
        Feed { sequence: self.id, position, tokens: self.request.tokens[position..self.fed].to_vec(), want }
    }
}

pub(crate) struct Scheduler<E> {
    engine: E,
    limits: Limits,
    /// Oldest first. The admitted ones come before the rest.
    sequences: Vec<Sequence>,
    in_flight: VecDeque<Vec<SequenceId>>,
}

impl<E: Engine> Scheduler<E> {
    pub fn new(engine: E) -> Self {
        Self { limits: engine.limits(), engine, sequences: Vec::new(), in_flight: VecDeque::new() }
    }

    pub fn engine(&mut self) -> &mut E {
        &mut self.engine
    }

    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty() && self.in_flight.is_empty()
    }

    /// `id` must not have been used before.
    pub fn add(&mut self, id: SequenceId, request: Request) -> Result<(), Failure> {
        let Limits { vocabulary, context, .. } = self.limits;
        request.check(context)?;
        if let Some(&token) = request.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Failure::UnknownToken { token, vocabulary });
        }
        if self.sequences.len() >= MAX_REQUESTS {
            return Err(Failure::Overloaded(MAX_REQUESTS));
        }
        self.sequences.push(Sequence { id, request, admitted: false, fed: 0, sampling: false });
        Ok(())
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.sequences.retain(|sequence| sequence.id != id);
        self.engine.release(id);
    }

    /// Submits a step if one is due, and collects one if it ends in time. It waits only when nothing was due.
    pub fn advance(&mut self, wait: Duration) -> Result<Vec<(SequenceId, Event)>, Error> {
        let step = if self.in_flight.len() < self.limits.depth { self.next_step() } else { Vec::new() };
        let wait = if step.is_empty() { wait } else { Duration::ZERO };
        if !step.is_empty() {
            self.in_flight.push_back(step.iter().map(|feed| feed.sequence).collect());
            self.engine.submit(step)?;
        }
        let Some(outputs) = self.engine.poll(wait)? else { return Ok(Vec::new()) };
        let ids = self.in_flight.pop_front().unwrap_or_default();
        let wanted = ids.into_iter().zip(outputs).filter(|(_, output)| *output != Output::Nothing);
        Ok(wanted.filter_map(|(id, output)| Some((id, self.complete(id, output)?))).collect())
    }

    /// Gives cache room to sequences in order of age. When it runs out, the youngest wait and are recomputed later.
    fn admit(&mut self) {
        for index in 0..self.sequences.len().min(MAX_RUNNING) {
            let (id, length) = (self.sequences[index].id, self.sequences[index].request.tokens.len());
            while !self.engine.reserve(id, length) {
                let Some(youngest) = self.sequences[index..].iter_mut().rfind(|other| other.admitted) else { return };
                self.engine.release(youngest.id);
                (youngest.admitted, youngest.fed) = (false, 0);
            }
            self.sequences[index].admitted = true;
        }
    }

    fn next_step(&mut self) -> Vec<Feed> {
        self.admit();
        let Limits { step_tokens, depth, lanes, .. } = self.limits;
        let admitted = || self.sequences.iter().filter(|sequence| sequence.admitted);
        let decoding = admitted().filter(|sequence| sequence.fed + 1 >= sequence.request.tokens.len()).count();
        let prompts = admitted().filter(|sequence| sequence.unfed() > 1).map(|sequence| sequence.request.tokens.len());
        let side_by_side = prompts.clone().count().clamp(1, lanes);
        let mut chunk = if decoding > 0 { SHARED_CHUNK } else { step_tokens };
        if depth > 1 {
            chunk = chunk.min(prompts.sum::<usize>().div_ceil(depth * CHUNKS_PER_STAGE).next_multiple_of(MIN_CHUNK));
        }

        // Decoding sequences are spread over the steps in flight, so that every stage has work.
        let ready = self.sequences.iter_mut().filter(|sequence| sequence.unfed() == 1);
        let count = decoding.div_ceil(depth).min(step_tokens);
        let mut step: Vec<Feed> = ready.take(count).map(|sequence| sequence.feed(1)).collect();
        let mut room = chunk.min(step_tokens - step.len());
        let most = room.div_ceil(side_by_side);
        for sequence in self.sequences.iter_mut().filter(|sequence| sequence.unfed() > 1) {
            let count = sequence.unfed().min(room).min(most);
            if count > 0 {
                step.push(sequence.feed(count));
                room -= count;
            }
        }
        step
    }

    /// `None` if the sequence was cancelled while its step was in flight.
    fn complete(&mut self, id: SequenceId, output: Output) -> Option<Event> {
        let sequence = self.sequences.iter_mut().find(|sequence| sequence.id == id)?;
        sequence.sampling = false;
        let request = &mut sequence.request;
        let event = sample(request, output).map(|(token, logprobs)| {
            request.tokens.push(token);
            let length = request.tokens.len();
            let spent = length - request.prompt_length >= request.max_tokens || length >= self.limits.context;
            let finish = request.end_tokens.contains(&token).then_some(Finish::End).or(spent.then_some(Finish::Length));
            Token { id: token, position: length - 1, logprobs, finish }
        });
        if !matches!(event, Ok(Token { finish: None, .. })) {
            self.cancel(id);
        }
        Some(event)
    }
}

#[cfg(test)]
mod tests;
