//! A model that only makes embeddings, as an `Engine`. Its tokens attend to later ones too, so it gathers the pieces
//! of a text and runs them together.

use super::Llama;
use crate::Error;
use crate::step::{Engine, Feed, Limits, Output, SequenceId, Want};
use pyrosome_ggml::LlamaRun;
use std::collections::HashMap;
use std::time::Duration;

pub(crate) struct Encoder {
    llama: Llama,
    texts: HashMap<SequenceId, Vec<u32>>,
    finished: Option<Vec<Output>>,
}

impl Encoder {
    pub fn new(llama: Llama) -> Self {
        Self { llama, texts: HashMap::new(), finished: None }
    }
}

impl Engine for Encoder {
    fn limits(&self) -> Limits {
        self.llama.limits
    }

    fn reserve(&mut self, _: SequenceId, tokens: usize) -> bool {
        tokens <= self.llama.limits.context
    }

    fn release(&mut self, sequence: SequenceId) {
        self.texts.remove(&sequence);
    }

    fn clear(&mut self) -> Result<(), Error> {
        self.texts.clear();
        self.llama.context.clear();
        Ok(())
    }

    fn computed_tokens(&self, step: &[Feed]) -> usize {
        step.iter().filter(|feed| feed.want == Want::Hidden).map(|feed| feed.position + feed.tokens.len()).sum()
    }

    fn submit(&mut self, step: Vec<Feed>) -> Result<(), Error> {
        let start = self.llama.start_step();
        let (mut outputs, mut complete) = (vec![Output::Nothing; step.len()], Vec::new());
        let Limits { context, step_tokens, .. } = self.llama.limits;
        for (index, feed) in step.iter().enumerate() {
            let text = self.texts.entry(feed.sequence).or_default();
            text.truncate(feed.position);
            text.extend(&feed.tokens);
            match feed.want {
                _ if !(1..=context).contains(&text.len()) => return Err(Error::Step("it lies outside its room")),
                Want::Nothing => {}
                Want::Hidden => complete.push(index),
                Want::Top(_) | Want::Shortlist(_) | Want::Logits => {
                    return Err(Error::Step("the model gives no logits"));
                }
            }
        }
        // Short texts share a call. Attention costs the square of its tokens, so long ones do not.
        let mut waiting = &complete[..];
        while !waiting.is_empty() {
            let (mut runs, mut total) = (Vec::new(), 0);
            for (sequence, &index) in waiting.iter().take(self.llama.sequences).enumerate() {
                let tokens = &self.texts[&step[index].sequence];
                total += tokens.len();
                if sequence > 0 && total > step_tokens.min(context) {
                    break;
                }
                runs.push(LlamaRun { sequence, position: 0, tokens, answers: true });
            }
            self.llama.context.hidden(&runs, |run, state| outputs[waiting[run]] = Output::Hidden(state.to_vec()))?;
            for run in &runs {
                self.llama.context.truncate(run.sequence, 0);
            }
            waiting = &waiting[runs.len()..];
        }
        self.llama.count_step(start, &step);
        self.finished = Some(outputs);
        Ok(())
    }

    fn poll(&mut self, _: Duration) -> Result<Option<Vec<Output>>, Error> {
        self.llama.check().map(|()| self.finished.take())
    }
}
