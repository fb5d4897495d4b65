//! What a request does to logits before the draw: penalties, bias and its grammar's mask.

use crate::Request;
use crate::grammar::Mask;
use std::collections::HashMap;

#[derive(Clone, Copy, Default)]
struct Edit {
    is_repeated: bool,
    /// How often the answer has it.
    generated: u32,
    bias: f32,
}

pub(super) struct Edits<'r> {
    request: &'r Request,
    by_token: HashMap<u32, Edit>,
    mask: Option<&'r Mask>,
}

impl<'r> Edits<'r> {
    pub fn new(request: &'r Request, mask: Option<&'r Mask>) -> Self {
        let mut by_token: HashMap<u32, Edit> = HashMap::new();
        let penalized = if request.sampling.penalizes() { &request.tokens[..] } else { &[] };
        let too_old = penalized.len().saturating_sub(request.sampling.penalty_window);
        for (position, &token) in penalized.iter().enumerate().skip(too_old) {
            let edit = by_token.entry(token).or_default();
            (edit.is_repeated, edit.generated) = (true, edit.generated + u32::from(position >= request.prompt_length));
        }
        for &(token, bias) in &request.sampling.logit_bias {
            let edit = by_token.entry(token).or_default();
            edit.bias = (edit.bias + bias).clamp(f32::MIN, f32::MAX);
        }
        if request.tokens.len() - request.prompt_length < request.sampling.min_tokens {
            request.end_tokens.iter().for_each(|&token| by_token.entry(token).or_default().bias = f32::MIN);
        }
        Self { request, by_token, mask }
    }

    pub fn is_empty(&self) -> bool {
        self.by_token.is_empty() && self.mask.is_none()
    }

    /// Those with a penalty or a bias.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.by_token.keys().copied()
    }

    fn is_forbidden(&self, token: u32) -> bool {
        self.mask.is_some_and(|mask| token as usize >= mask.len() || !mask.is_allowed(token))
    }

    pub fn apply(&self, token: u32, mut logit: f32) -> f32 {
        if self.is_forbidden(token) {
            return f32::NEG_INFINITY;
        }
        let Some(edit) = self.by_token.get(&token) else { return logit };
        let sampling = &self.request.sampling;
        if edit.is_repeated {
            logit *= if logit > 0.0 { sampling.repetition_penalty.recip() } else { sampling.repetition_penalty };
        }
        if edit.generated > 0 {
            logit -= sampling.presence_penalty + sampling.frequency_penalty * edit.generated as f32;
        }
        (logit + edit.bias).clamp(f32::MIN, f32::MAX)
    }

    pub fn apply_to_row(&self, logits: &mut [f32]) {
        for token in self.tokens() {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = self.apply(token, *logit);
        }
        if self.mask.is_some() {
            logits
                .iter_mut()
                .zip(0..)
                .filter(|&(_, token)| self.is_forbidden(token))
                .for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
        }
    }
}
