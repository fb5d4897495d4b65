//! Shortens a prompt, where its request asks for that.

use super::prompt::Chats;
use crate::ApiError;
use crate::request::{TokenLimit, from_turn, turn_starts};
use pyrosome_chat::Conversation;
use pyrosome_cluster::Excess;
use pyrosome_engine::{Request, Sampling};

/// The tokens that a shortened prompt may have. Its answer gets what it asked for, up to a quarter of the context.
pub(super) fn room(context: usize, max_tokens: usize) -> usize {
    context - max_tokens.min(context.div_ceil(4))
}

pub(super) fn cut_tokens(tokens: &mut Vec<u32>, limit: TokenLimit, room: usize) {
    let kept = if limit.tokens == usize::MAX { room } else { limit.tokens };
    match limit.keeps_start {
        Some(true) => tokens.truncate(kept),
        _ => drop(tokens.drain(..tokens.len().saturating_sub(kept))),
    }
}

/// Leaves out as few of the oldest turns as it takes, and never the last. Gives the number of their messages.
pub(super) async fn drop_old_turns(
    chats: &Chats<'_>,
    conversation: &mut Conversation,
    room: usize,
) -> Result<usize, ApiError> {
    let starts = turn_starts(&conversation.messages);
    if starts.len() < 2 {
        return Ok(0);
    }
    let messages = std::mem::take(&mut conversation.messages);
    let candidate = |turn: usize| Conversation { messages: from_turn(&messages, starts[turn]), ..conversation.clone() };
    // The first turn that fits lies from `low` to `high`. The search grows from the end, so that no try is much
    // longer than the context, however long the history is.
    let (mut low, mut high, mut stride) = (0, starts.len() - 1, 1);
    while low < high {
        let turn = high.saturating_sub(stride).max((low + high) / 2);
        match fits(chats, candidate(turn), room).await? {
            true => (high, stride) = (turn, stride * 2),
            false => low = turn + 1,
        }
    }
    conversation.messages = from_turn(&messages, starts[high]);
    Ok(messages.len() - conversation.messages.len())
}

async fn fits(chats: &Chats<'_>, conversation: Conversation, room: usize) -> Result<bool, ApiError> {
    let mut trial = Request::new(Vec::new(), 1, Vec::new(), Sampling::default());
    match chats.encode(conversation.into(), Excess::Refuse, &mut trial).await {
        Err(error) if error.is_past_context() => Ok(false),
        result => result.map(|_| trial.tokens.len() <= room),
    }
}
