//! One task on its way through the scheduler.

use super::speculation::Lookup;
use crate::grammar::Constraint;
use crate::prefix::{Origin, Prompt};
use crate::sampling::{Draw, sample};
use crate::step::{Engine, Feed, Limits, Output, SequenceId, Want};
use crate::{Error, Event, Failure, Finish, Task, Token};
use std::collections::VecDeque;
use std::time::Duration;

/// A shortlist that does not settle a draw adds this to its sequence's debt, and each token takes one off.
const MISS_DEBT: u32 = 16;
/// Past this debt, as with top-p on a flat distribution, asking for whole logits at once is cheaper.
const MOST_DEBT: u32 = 24;

pub(super) struct Sequence {
    pub id: SequenceId,
    pub task: Task,
    /// Whether steps may also take draft tokens for it.
    pub speculates: bool,
    constraint: Option<Constraint>,
    /// Whether its grammar has yet to prove usable.
    pub compiling: bool,
    /// Whether it holds room in the cache.
    pub admitted: bool,
    /// Whether it ran when an output was not finite, and has given no token since.
    pub is_suspect: bool,
    /// How many of its tokens are in the cache or have been submitted.
    pub fed: usize,
    /// Its place in the line of those that decode. Each token sends it to the back.
    pub turn: u64,
    /// How many tokens the cache had when it was first admitted.
    cached: Option<usize>,
    /// Whether its next token is in flight, or waits for its mask.
    sampling: bool,
    debt: u32,
    vocabulary: usize,
    /// For its last token, and then for each draft token.
    pub outputs: VecDeque<Output>,
    pub draft_tokens: VecDeque<u32>,
    pub lookup: Lookup,
}

impl Sequence {
    pub fn new(id: SequenceId, task: Task, constraint: Option<Constraint>, vocabulary: usize) -> Self {
        let compiling = constraint.is_some();
        Self {
            id,
            // A grammar's masks come one token at a time.
            speculates: constraint.is_none() && matches!(&task, Task::Generate(request) if request.speculate),
            task,
            constraint,
            compiling,
            admitted: false,
            is_suspect: false,
            fed: 0,
            turn: 0,
            cached: None,
            sampling: false,
            debt: 0,
            vocabulary,
            outputs: VecDeque::new(),
            draft_tokens: VecDeque::new(),
            lookup: Lookup::default(),
        }
    }

    pub fn prompt(&self) -> Prompt<'_> {
        match &self.task {
            Task::Generate(request) => Prompt::of(request),
            // Pooling may need the hidden state of every token, so none comes from the cache.
            Task::Embed(tokens) => Prompt { tokens, origin: Origin::unshared(tokens.len()) },
        }
    }

    pub fn admit(&mut self, cached: usize) {
        (self.admitted, self.fed) = (true, cached);
        self.cached = self.cached.or(Some(cached.min(self.prompt().origin.prompt_length)));
    }

    /// Forgets all that the engine has done for it, but for the tokens that it has given.
    pub fn restart(&mut self) {
        (self.admitted, self.sampling) = (false, false);
        self.outputs.clear();
        self.draft_tokens.clear();
    }

    /// Whether its tokens are final until it is fed.
    pub fn can_start(&self) -> bool {
        !self.admitted && !self.compiling && !self.sampling
    }

    pub fn is_decoding(&self) -> bool {
        self.admitted && self.fed + 1 >= self.task.tokens().len()
    }

    pub fn unfed(&self) -> usize {
        if self.admitted && !self.sampling { self.task.tokens().len() - self.fed } else { 0 }
    }

    /// The most draft tokens that could still become part of its answer.
    pub fn spare_draft_tokens(&self, context: usize) -> usize {
        let Task::Generate(request) = &self.task else { return 0 };
        let left = (request.max_tokens - request.answer().len()).min(context.saturating_sub(request.tokens.len()));
        if self.speculates && self.sampling { left.saturating_sub(1) } else { 0 }
    }

    pub fn feed(&mut self, count: usize) -> Feed {
        let position = self.fed;
        self.fed += count;
        self.sampling = self.fed == self.task.tokens().len();
        let want = match &self.task {
            _ if !self.sampling => Want::Nothing,
            Task::Embed(_) => Want::Hidden,
            Task::Generate(_) if self.debt > MOST_DEBT => Want::Logits,
            Task::Generate(request) => request.sampling.want(self.vocabulary, self.constraint.is_some()),
        };
        Feed::new(self.id, position, self.task.tokens()[position..self.fed].to_vec(), want)
    }

    /// Its next event, once the model's output and the grammar's mask are both there. Waits only for the mask, and for
    /// the engine if the draw needs whole logits.
    pub fn next_event(
        &mut self,
        engine: &mut impl Engine,
        wait: Duration,
    ) -> Result<Option<Result<Event, Failure>>, Error> {
        let Limits { context, .. } = engine.limits();
        let mask = match self.constraint.as_mut().map(|constraint| constraint.mask(wait)) {
            Some(Err(failure)) => return Ok(Some(Err(failure))),
            Some(Ok(None)) => return Ok(None),
            Some(Ok(mask)) => mask,
            None => None,
        };
        self.compiling = false;
        let Some(mut output) = self.outputs.pop_front() else { return Ok(None) };
        self.sampling = false;
        let Task::Generate(request) = &mut self.task else {
            let Output::Hidden(values) = output else { return Err(Error::Step("an embedding got no hidden state")) };
            let is_finite = values.iter().all(|value| value.is_finite());
            return Ok(Some(is_finite.then_some(Event::Embedding(values)).ok_or(Failure::NotFinite)));
        };
        let (id, logprobs) = loop {
            output = match sample(request, self.vocabulary, output, mask) {
                Ok(Draw::Token(id, logprobs)) => break (id, logprobs),
                Ok(Draw::NeedsLogits(state)) => Output::Logits(engine.logits(&state)?),
                Err(failure) => return Ok(Some(Err(failure))),
            };
            self.debt += MISS_DEBT;
        };
        let (position, cached) = (request.tokens.len(), self.cached.unwrap_or(0));
        self.debt = self.debt.saturating_sub(1);
        request.tokens.push(id);
        self.lookup.note(id);
        if self.draft_tokens.pop_front() == Some(id) {
            (self.fed, self.sampling) = (self.fed + 1, true);
        } else {
            self.draft_tokens.clear();
            self.outputs.clear();
        }
        let spent = request.answer().len() >= request.max_tokens || request.tokens.len() >= context;
        let finish = request.end_tokens.contains(&id).then_some(Finish::End).or(spent.then_some(Finish::Length));
        if let Some(constraint) = self.constraint.as_mut().filter(|_| finish.is_none()) {
            constraint.advance(id);
        }
        Ok(Some(Ok(Event::Token(Token { id, position, logprobs, finish, cached }))))
    }
}
