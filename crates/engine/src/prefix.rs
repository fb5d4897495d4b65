//! How much of another request's cached tokens a prompt may start from.
//!
//! A client sees what was cached, in its usage and in its wait. If that were exact, it could find another's prompt by
//! guessing one token at a time. So it must guess a whole block at once, unless it knows the whole prompt already.

use crate::Request;
use crate::request::CacheScope;
pub(crate) use pyrosome_checkpoint::saved_form::BLOCK_TOKENS;

/// A template may write the last few tokens of a prompt differently once an answer follows them.
pub(crate) const REWRITTEN_TOKENS: usize = 4;
/// Layers that forget get a snapshot after every so many tokens of a prompt.
pub(crate) const SNAPSHOT_TOKENS: usize = 8192;

/// The request that tokens in a cache belong to. By default no other may use them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Origin {
    pub scope: Option<CacheScope>,
    /// How many of the tokens its client sent.
    pub prompt_length: usize,
}

/// The tokens that a sequence starts with: its prompt, and its answer so far if it was interrupted.
#[derive(Clone, Copy)]
pub(crate) struct Prompt<'t> {
    pub tokens: &'t [u32],
    pub origin: Origin,
}

/// How many tokens two sequences start with alike.
pub(crate) fn shared_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

pub(crate) fn whole_blocks(tokens: usize) -> usize {
    tokens / BLOCK_TOKENS * BLOCK_TOKENS
}

impl Origin {
    pub fn unshared(prompt_length: usize) -> Self {
        Self { scope: None, prompt_length }
    }

    /// Whether its tokens may outlast it.
    pub fn is_shared(&self) -> bool {
        self.scope.is_some()
    }

    /// How many of its `cached` tokens a prompt may take. The prompt's last is left, since its output is needed.
    pub fn offer(&self, cached: &[u32], prompt: Prompt) -> usize {
        if !self.is_shared() || self.scope != prompt.origin.scope {
            return 0;
        }
        let shared = shared_prefix(cached, prompt.tokens);
        let usable = shared.min(prompt.tokens.len().saturating_sub(1));
        // A repeat lacks its last token until its first step.
        let is_about_to_be_whole = shared == cached.len() && shared + 1 == self.prompt_length;
        if shared >= self.prompt_length || is_about_to_be_whole { usable } else { whole_blocks(usable) }
    }

    /// Whether its `cached` tokens offer every prompt as much as the other's do, so that nobody can tell when those go.
    pub fn covers(&self, cached: &[u32], other: Prompt) -> bool {
        self.scope == other.origin.scope
            && self.prompt_length <= other.origin.prompt_length.min(other.tokens.len())
            && cached.starts_with(other.tokens)
    }
}

impl<'t> Prompt<'t> {
    pub fn of(request: &'t Request) -> Self {
        let scope = request.cache_prompt.then_some(request.cache_scope);
        Self { tokens: &request.tokens, origin: Origin { scope, prompt_length: request.prompt_length } }
    }
}

#[cfg(test)]
impl<'t> Prompt<'t> {
    pub fn shared(tokens: &'t [u32]) -> Self {
        Self { tokens, origin: Origin { scope: Some(CacheScope::default()), prompt_length: tokens.len() } }
    }
}
