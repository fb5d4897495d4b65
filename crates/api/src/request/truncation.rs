//! What a request allows to be left out of a prompt that is too long.

use crate::ApiError;
use crate::fields::Field;
use pyrosome_chat::{Message, Role};

/// vLLM's limit on a prompt's tokens.
#[derive(Clone, Copy)]
pub(crate) struct TokenLimit {
    /// `usize::MAX` for as many as fit.
    pub tokens: usize,
    pub keeps_start: Option<bool>,
}

impl TokenLimit {
    pub fn read(body: &Field) -> Result<Option<Self>, ApiError> {
        let tokens = super::token_count(&body.get("truncate_prompt_tokens"))?;
        let keeps_start = body.get("truncation_side").choice(&[("left", false), ("right", true)])?;
        Ok(tokens.map(|tokens| Self { tokens, keeps_start }))
    }
}

/// Where a shorter conversation may begin, in order. Never at a tool's result, which needs its call.
pub(crate) fn turn_starts(messages: &[Message]) -> Vec<usize> {
    let starts_turn = |&index: &usize| matches!(messages[index].role, Role::User | Role::Assistant);
    (0..messages.len()).filter(starts_turn).collect()
}

/// The messages from `start` on, after the system's and the question that they answer.
pub(crate) fn from_turn(messages: &[Message], start: usize) -> Vec<Message> {
    let question = messages[..=start].iter().rposition(|message| message.role == Role::User);
    let is_kept = |(index, message): &(usize, &Message)| {
        *index >= start || Some(*index) == question || message.role == Role::System
    };
    messages.iter().enumerate().filter(is_kept).map(|(_, message)| message.clone()).collect()
}
