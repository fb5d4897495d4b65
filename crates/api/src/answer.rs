//! The one validated request that every dialect becomes, and its answer as pieces of text.

use crate::ApiError;
use axum::http::StatusCode;
use pyrosome_chat::{Template, TextStream};
use pyrosome_cluster::{Generation, Node};
use pyrosome_engine::{Finish, Logprobs, Request, Sampling};
use pyrosome_vocab::Vocabulary;
use serde_json::{Map, Value};
use std::sync::Arc;

pub(crate) struct ChatRequest {
    pub model: String,
    /// Objects with a role and text content.
    pub messages: Vec<Value>,
    pub template_arguments: Map<String, Value>,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub sampling: Sampling,
}

/// What one token adds. Its text may be empty, or include text that was held back.
pub(crate) struct Piece {
    pub text: String,
    pub logprobs: Option<(u32, Logprobs)>,
    /// Set on the last piece. A stop string counts as `End`.
    pub finish: Option<Finish>,
}

pub(crate) struct Answer {
    generation: Generation,
    text: TextStream,
    pub vocabulary: Arc<Vocabulary>,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

impl Answer {
    pub async fn start(node: &Node, request: ChatRequest) -> Result<Self, ApiError> {
        let ChatRequest { model, messages, template_arguments, max_tokens, stop, ignore_eos, sampling } = request;
        let session = node.open(&model).await?;
        let vocabulary = session.vocabulary().clone();
        let render = {
            let vocabulary = vocabulary.clone();
            move || Template::new(&vocabulary)?.render(&messages, &template_arguments)
        };
        let crashed =
            |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "template", "the model's chat template crashed");
        let spans = tokio::task::spawn_blocking(render).await.map_err(crashed)?.map_err(ApiError::invalid)?;
        let prompt = session.encode(spans).await?;
        let end_tokens = if ignore_eos { Vec::new() } else { vocabulary.end_tokens.clone() };
        Ok(Self {
            prompt_tokens: prompt.len(),
            generation: session.generate(Request::new(
                prompt,
                max_tokens.unwrap_or(usize::MAX),
                end_tokens,
                sampling,
            ))?,
            text: TextStream::new(stop),
            vocabulary,
            completion_tokens: 0,
        })
    }

    pub async fn next(&mut self) -> Result<Piece, ApiError> {
        let token = self.generation.next().await?;
        self.completion_tokens += 1;
        let ends = token.finish == Some(Finish::End);
        let shown = !ends && !self.vocabulary.is_special(token.id);
        let mut text = if shown { self.text.push(self.vocabulary.bytes(token.id)) } else { String::new() };
        if token.finish.is_some() && !self.text.stopped() {
            text += &self.text.finish();
        }
        let finish = if self.text.stopped() { Some(Finish::End) } else { token.finish };
        Ok(Piece { text, logprobs: token.logprobs.filter(|_| !ends).map(|logprobs| (token.id, logprobs)), finish })
    }
}

pub(crate) fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
}
