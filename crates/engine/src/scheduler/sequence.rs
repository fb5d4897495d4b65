//! One request on its way through the scheduler.

use super::speculation::Lookup;
use crate::grammar::Constraint;
use crate::sampling::sample;
use crate::step::{Feed, Output, SequenceId, Want};
use crate::{Failure, Finish, Request, Token};
use std::collections::VecDeque;
use std::time::Duration;

pub(super) struct Sequence {
    pub id: SequenceId,
    pub request: Request,
    constraint: Option<Constraint>,
    /// Whether its grammar has yet to prove usable.
    pub compiling: bool,
    /// Whether it holds room in the cache.
    pub admitted: bool,
    /// How many of its tokens are in the cache or have been submitted.
    pub fed: usize,
    /// Its place in the line of those that decode. Each token sends it to the back.
    pub turn: u64,
    /// How many tokens the cache had when it was first admitted.
    cached: Option<usize>,
    /// Whether its next token is in flight, or waits for its mask.
    sampling: bool,
    /// For its last token, and then for each guess.
    pub outputs: VecDeque<Output>,
    pub guesses: VecDeque<u32>,
    pub lookup: Lookup,
}

impl Sequence {
    pub fn new(id: SequenceId, request: Request, constraint: Option<Constraint>) -> Self {
        let compiling = constraint.is_some();
        Self {
            id,
            request,
            constraint,
            compiling,
            admitted: false,
            fed: 0,
            turn: 0,
            cached: None,
            sampling: false,
            outputs: VecDeque::new(),
            guesses: VecDeque::new(),
            lookup: Lookup::default(),
        }
    }

    pub fn admit(&mut self, cached: usize) {
        (self.admitted, self.fed) = (true, cached);
        self.cached.get_or_insert(cached.min(self.request.prompt_length));
    }

    /// Whether its tokens are final until it is fed.
    pub fn can_start(&self) -> bool {
        !self.admitted && !self.compiling && !self.sampling
    }

    pub fn is_decoding(&self) -> bool {
        self.admitted && self.fed + 1 >= self.request.tokens.len()
    }

    pub fn unfed(&self) -> usize {
        if self.admitted && !self.sampling { self.request.tokens.len() - self.fed } else { 0 }
    }

    /// The most guesses that could still become part of its answer. A grammar's masks come one token at a time.
    pub fn spare_guesses(&self, context: usize) -> usize {
        let request = &self.request;
        let left = (request.max_tokens - request.answer().len()).min(context.saturating_sub(request.tokens.len()));
        if request.speculate && self.constraint.is_none() && self.sampling { left.saturating_sub(1) } else { 0 }
    }

    pub fn feed(&mut self, count: usize) -> Feed {
        let position = self.fed;
        self.fed += count;
        self.sampling = self.fed == self.request.tokens.len();
        let want = match self.sampling {
            false => Want::Nothing,
            true if self.request.embed => Want::Hidden,
            true if self.constraint.is_some() => Want::Logits,
            true => self.request.sampling.want(),
        };
        Feed::new(self.id, position, self.request.tokens[position..self.fed].to_vec(), want)
    }

    /// Its next token, once the model's output and the grammar's mask are both there. Waits only for the mask.
    pub fn next_token(&mut self, context: usize, wait: Duration) -> Result<Option<Token>, Failure> {
        let mask = match &mut self.constraint {
            Some(constraint) => match constraint.mask(wait)? {
                None => return Ok(None),
                mask => mask,
            },
            None => None,
        };
        self.compiling = false;
        let Some(output) = self.outputs.pop_front() else { return Ok(None) };
        self.sampling = false;
        let (request, cached) = (&mut self.request, self.cached.unwrap_or(0));
        let position = request.tokens.len();
        if let Output::Hidden(values) = output {
            let embedding = Some(values).filter(|values| values.iter().all(|value| value.is_finite()));
            let (embedding, finish) = (Some(embedding.ok_or(Failure::NotFinite)?), Some(Finish::End));
            return Ok(Some(Token { id: 0, position, logprobs: None, finish, cached, embedding }));
        }
        let (id, logprobs) = sample(request, output, mask)?;
        request.tokens.push(id);
        self.lookup.note(id);
        if self.guesses.pop_front() == Some(id) {
            (self.fed, self.sampling) = (self.fed + 1, true);
        } else {
            self.guesses.clear();
            self.outputs.clear();
        }
        let spent = request.answer().len() >= request.max_tokens || request.tokens.len() >= context;
        let finish = request.end_tokens.contains(&id).then_some(Finish::End).or(spent.then_some(Finish::Length));
        if let Some(constraint) = self.constraint.as_mut().filter(|_| finish.is_none()) {
            constraint.advance(id);
        }
        Ok(Some(Token { id, position, logprobs, finish, cached, embedding: None }))
    }
}
