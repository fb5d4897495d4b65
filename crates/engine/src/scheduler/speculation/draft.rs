//! Draft tokens from a small model. It draws with the answer's own noise, so it picks the large model's token about as
//! often as their distributions allow.

use super::Sequence;
use super::record::Record;
use crate::prefix::Prompt;
use crate::runner::PATIENCE;
use crate::sampling::{Draw, sample};
use crate::step::{Engine, Feed, Output, SequenceId, Want};
use crate::{Error, Failure, Task};
use pyrosome_checkpoint::capacity::EFFICIENT_CHUNK;
use std::collections::BTreeMap;
use std::time::Instant;

/// What the draft holds of one answer.
#[derive(Default)]
struct DraftSequence {
    /// How many of the answer's tokens are in its cache.
    fed: usize,
    /// Those that followed, until the answer has shown which are accepted.
    draft_tokens: Vec<u32>,
}

pub(super) struct Draft {
    pub engine: Box<dyn Engine>,
    /// The large model's. Two models of a family may pad theirs differently.
    vocabulary: usize,
    sequences: BTreeMap<SequenceId, DraftSequence>,
    pub record: Record,
}

impl Draft {
    pub fn new(engine: Box<dyn Engine>, vocabulary: usize) -> Self {
        Self { engine, vocabulary, sequences: BTreeMap::new(), record: Record::default() }
    }

    pub fn release(&mut self, sequence: SequenceId) {
        self.sequences.remove(&sequence);
        self.engine.release(sequence);
    }

    /// Compares its last draft tokens with what the answer has become.
    pub fn learn(&mut self, sequence: &Sequence) {
        let mut unknown = DraftSequence::default();
        let own = self.sequences.get_mut(&sequence.id).unwrap_or(&mut unknown);
        let draft_tokens = std::mem::take(&mut own.draft_tokens);
        let accepted = self.record.learn(&draft_tokens, &sequence.task.tokens()[own.fed..]);
        // The last draft token was never fed.
        own.fed += accepted.min(draft_tokens.len().saturating_sub(1));
    }

    /// Up to `count` draft tokens. It gives none while it catches up with a long prompt, a chunk at a time.
    pub fn propose(&mut self, Sequence { id, task, .. }: &mut Sequence, count: usize) -> Result<Vec<u32>, Error> {
        let Task::Generate(request) = task else { return Ok(Vec::new()) };
        let (id, length, limits) = (*id, request.tokens.len(), self.engine.limits());
        if length + count > limits.context {
            self.release(id);
            return Ok(Vec::new());
        }
        let fed = self.sequences.get(&id).map(|own| own.fed);
        let Some(fed) = fed.or_else(|| self.engine.admit(id, Prompt::of(request))) else { return Ok(Vec::new()) };
        // The last token's output is needed.
        let (mut fed, chunk) = (fed.min(length - 1), EFFICIENT_CHUNK.min(limits.step_tokens));
        if length - fed > chunk {
            if self.engine.reserve(id, length) {
                self.step(id, fed, &request.tokens[fed..fed + chunk], Want::Nothing)?;
                fed += chunk;
            }
        } else if self.engine.reserve(id, length + count) {
            for _ in 0..count {
                let output =
                    self.step(id, fed, &request.tokens[fed..], request.sampling.want(self.vocabulary, false))?;
                fed = request.tokens.len();
                match sample(request, self.vocabulary, output, None) {
                    Ok(Draw::Token(token, _)) if (token as usize) < self.vocabulary => request.tokens.push(token),
                    // It would spread through the cache, and end all drafting.
                    Err(Failure::NotFinite) => {
                        request.tokens.truncate(length);
                        self.sequences.clear();
                        return self.engine.clear().map(|()| Vec::new());
                    }
                    _ => break,
                }
            }
        }
        let draft_tokens = request.tokens.split_off(length);
        self.sequences.insert(id, DraftSequence { fed: fed.min(length), draft_tokens: draft_tokens.clone() });
        Ok(draft_tokens)
    }

    fn step(&mut self, sequence: SequenceId, position: usize, tokens: &[u32], want: Want) -> Result<Output, Error> {
        let (start, last) = (Instant::now(), self.engine.limits().vocabulary as u32 - 1);
        let known = tokens.iter().map(|&token| token.min(last)).collect();
        self.engine.submit(vec![Feed::new(sequence, position, known, want)])?;
        let output = self.engine.poll(PATIENCE)?.and_then(|mut outputs| outputs.pop());
        if tokens.len() <= 2 {
            self.record.note_token(start.elapsed());
        }
        output.ok_or(Error::Step("the draft gave no output"))
    }
}
