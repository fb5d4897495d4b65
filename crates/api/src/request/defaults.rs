//! What a named model gives the requests that leave something open.

use super::{GenerateRequest, Prompt, overlay};
use pyrosome_chat::{Conversation, Message, Role};
use pyrosome_cluster::{NamedModel, RequestDefaults};
use pyrosome_vocab::{SamplingFields, Vocabulary};

/// Which of a request's fields the client has set, where their values cannot tell.
#[derive(Clone, Copy)]
pub(crate) struct Given {
    /// The seed that was drawn for it, if it has none. Its choices count up from that.
    pub drawn_seed: Option<u64>,
    pub max_tokens: bool,
}

/// What a request that sets nothing overrules the dialect with.
pub(crate) fn model_sampling(vocabulary: &Vocabulary, named: Option<&NamedModel>) -> SamplingFields {
    let (own, files) = (named.map(|named| named.defaults.sampling).unwrap_or_default(), vocabulary.sampling);
    SamplingFields {
        temperature: own.temperature.or(files.temperature),
        top_k: own.top_k.or(files.top_k),
        top_p: own.top_p.or(files.top_p),
        min_p: own.min_p.or(files.min_p),
        presence_penalty: own.presence_penalty.or(files.presence_penalty),
        frequency_penalty: own.frequency_penalty.or(files.frequency_penalty),
        repetition_penalty: own.repetition_penalty.or(files.repetition_penalty),
        penalty_window: own.penalty_window.or(files.penalty_window),
    }
}

/// A conversation that opens with a system message keeps that one alone, as in Ollama.
pub(crate) fn add_system_prompt(conversation: &mut Conversation, named: Option<&NamedModel>) {
    let has_own = conversation.messages.first().is_some_and(|first| first.role == Role::System);
    if let Some(system) = named.and_then(|named| named.defaults.system.as_deref()).filter(|_| !has_own) {
        conversation.messages.insert(0, Message::new(Role::System, system));
    }
}

impl GenerateRequest {
    /// Each field comes from the request, else the named model, else the model's files, else the dialect.
    pub fn fill_in(&mut self, vocabulary: &Vocabulary, named: Option<&NamedModel>) {
        let of_dialect = std::mem::take(&mut self.engine.sampling);
        self.engine.sampling = overlay(overlay(of_dialect, model_sampling(vocabulary, named)), self.requested_sampling);
        if let Prompt::Chat(conversation) = &mut self.prompt {
            add_system_prompt(conversation, named);
        }
        let Some(RequestDefaults { seed, max_tokens, stop, .. }) = named.map(|named| &named.defaults) else { return };
        if let Some((seed, drawn)) = seed.zip(self.given.drawn_seed) {
            self.engine.sampling.seed = seed.wrapping_add(self.engine.sampling.seed.wrapping_sub(drawn));
        }
        let is_open = !self.given.max_tokens && self.engine.max_tokens == usize::MAX;
        self.engine.max_tokens = max_tokens.filter(|_| is_open).unwrap_or(self.engine.max_tokens);
        if self.output.stop_strings.is_empty() {
            self.output.stop_strings.clone_from(stop);
        }
    }
}
