//! Which model a request means.

use crate::{ApiError, App};
use pyrosome_cluster::{Error, Lexicon, ModelCard, Session};

/// Ollama's clients add this tag to a name that has none.
pub(crate) fn untagged(name: &str) -> &str {
    let name = name.trim();
    name.rsplit_once(':').filter(|(_, tag)| tag.eq_ignore_ascii_case("latest")).map_or(name, |(name, _)| name)
}

pub(crate) fn missing_name() -> ApiError {
    ApiError::invalid("model is missing; name one from /v1/models, or start the node with --default-model")
        .about("model")
}

impl App {
    /// Looks for the model with this name, and for the default model if no node has it.
    async fn find<T, F>(&self, name: &str, look: impl Fn(String) -> F) -> Result<T, ApiError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (name, default) = (untagged(name), self.default_model.as_deref());
        if !name.is_empty() {
            match look(name.to_owned()).await {
                Err(Error::UnknownModel(_)) if default.is_some() => {}
                found => return Ok(found?),
            }
        }
        Ok(look(default.ok_or_else(missing_name)?.to_owned()).await?)
    }

    /// Loads the model if need be.
    pub(crate) async fn open(&self, name: &str) -> Result<Session, ApiError> {
        self.find(name, |name| async move { self.node.open(&name).await }).await
    }

    /// Loads no weights.
    pub(crate) async fn lexicon(&self, name: &str) -> Result<Lexicon, ApiError> {
        self.find(name, |name| async move { self.node.lexicon(&name).await }).await
    }

    pub(crate) async fn card(&self, name: &str) -> Result<ModelCard, ApiError> {
        self.find(name, |name| async move { self.node.card(&name).await }).await
    }
}
