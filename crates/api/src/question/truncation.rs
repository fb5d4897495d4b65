//! What a request allows to be left out of a prompt that is too long.

use crate::ApiError;
use crate::fields::Field;
use serde_json::Value;

/// vLLM's limit on a prompt's tokens.
#[derive(Clone, Copy)]
pub(crate) struct TokenLimit {
    /// `usize::MAX` for as many as fit.
    pub tokens: usize,
    pub keeps_start: Option<bool>,
}

impl TokenLimit {
    pub fn read(body: &Field) -> Result<Option<Self>, ApiError> {
        let (count, side) = (body.get("truncate_prompt_tokens"), body.get("truncation_side"));
        let tokens = match *count.value == -1 {
            true => Some(usize::MAX),
            false => count.integer(1..=i64::MAX)?.map(|count| count as usize),
        };
        let keeps_start = match side.word()?.as_deref() {
            None => None,
            Some("left") => Some(false),
            Some("right") => Some(true),
            Some(_) => return Err(side.invalid("must be left or right")),
        };
        Ok(tokens.map(|tokens| Self { tokens, keeps_start }))
    }
}

/// Where a shorter conversation may begin, in order. Never at a tool's result, which needs its call.
pub(crate) fn turn_starts(messages: &[Value]) -> Vec<usize> {
    let starts_turn = |&index: &usize| messages[index]["role"] == "user" || messages[index]["role"] == "assistant";
    (0..messages.len()).filter(starts_turn).collect()
}

/// The messages from `start` on, after the system's and the question that they answer.
pub(crate) fn from_turn(messages: &[Value], start: usize) -> Vec<Value> {
    let question = messages[..=start].iter().rposition(|message| message["role"] == "user");
    let is_kept = |(index, message): &(usize, &Value)| {
        *index >= start || Some(*index) == question || message["role"] == "system" || message["role"] == "developer"
    };
    messages.iter().enumerate().filter(is_kept).map(|(_, message)| message.clone()).collect()
}
