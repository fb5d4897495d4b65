//! Which model a request means.

use crate::fields::quoted;
use crate::{ApiError, App, lock};
use pyrosome_cluster::{Error, ModelCard, ModelTokenizer, Session};
use std::collections::BTreeSet;
use std::sync::Mutex;

/// The log starts afresh after so many names.
const MAX_LOGGED_NAMES: usize = 1024;

/// Answers for names that no node has.
pub(crate) struct DefaultModel {
    name: String,
    /// The names for which it has answered.
    logged: Mutex<BTreeSet<String>>,
}

/// What was found under a request's own name, or else the name of the default model.
pub(crate) enum Lookup<T> {
    Found(T),
    Default(String),
}

/// Ollama's clients add this tag to a name that has none.
pub(crate) fn untagged(name: &str) -> &str {
    let name = name.trim();
    name.rsplit_once(':').filter(|(_, tag)| tag.eq_ignore_ascii_case("latest")).map_or(name, |(name, _)| name)
}

fn missing_name() -> ApiError {
    ApiError::invalid("model is missing; name one from /v1/models, or start the node with --default-model")
        .about("model")
}

impl DefaultModel {
    pub fn new(name: String) -> Self {
        Self { name, logged: Mutex::default() }
    }

    fn stand_in_for(&self, name: &str) -> String {
        let (name, mut logged) = (quoted(name), lock(&self.logged));
        if !logged.contains(&name) {
            tracing::warn!("no node has the model {name}, so the default model {} answers for it", self.name);
            if logged.len() >= MAX_LOGGED_NAMES {
                logged.clear();
            }
            logged.insert(name);
        }
        self.name.clone()
    }
}

impl App {
    /// The default model's name for an empty one, and any other as it is.
    pub(crate) fn name_or_default(&self, name: &str) -> Result<String, ApiError> {
        let default = || self.default_model.as_ref().map(|default| default.name.as_str());
        Ok(Some(name).filter(|name| !untagged(name).is_empty()).or_else(default).ok_or_else(missing_name)?.to_owned())
    }

    async fn look_up<T, F>(&self, name: &str, look: impl Fn(String) -> F) -> Result<Lookup<T>, ApiError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let name = untagged(name);
        if name.is_empty() {
            return self.name_or_default(name).map(Lookup::Default);
        }
        match (look(name.to_owned()).await, &self.default_model) {
            (Err(Error::UnknownModel(_)), Some(default)) if default.name != name => {
                Ok(Lookup::Default(default.stand_in_for(name)))
            }
            (found, _) => Ok(Lookup::Found(found?)),
        }
    }

    /// Looks for the model with this name, and for the default model if no node has it. Gives the name that it took.
    async fn find<T, F>(&self, name: &str, look: impl Fn(String) -> F) -> Result<(String, T), ApiError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        match self.look_up(name, &look).await? {
            Lookup::Found(found) => Ok((name.to_owned(), found)),
            Lookup::Default(default) => Ok((default.clone(), look(default).await?)),
        }
    }

    /// Loads the model if need be, but only names the default model.
    pub(crate) async fn open_own(&self, name: &str) -> Result<Lookup<Session>, ApiError> {
        self.look_up(name, |name| async move { self.node.open(&name).await }).await
    }

    /// Loads the model if need be, and gives the name that answers too.
    pub(crate) async fn open(&self, name: &str) -> Result<(String, Session), ApiError> {
        self.find(name, |name| async move { self.node.open(&name).await }).await
    }

    /// Loads no weights.
    pub(crate) async fn tokenizer(&self, name: &str) -> Result<ModelTokenizer, ApiError> {
        Ok(self.find(name, |name| async move { self.node.tokenizer(&name).await }).await?.1)
    }

    pub(crate) async fn card(&self, name: &str) -> Result<ModelCard, ApiError> {
        Ok(self.named_card(name).await?.1)
    }

    /// With the name that answers.
    pub(crate) async fn named_card(&self, name: &str) -> Result<(String, ModelCard), ApiError> {
        self.find(name, |name| async move { self.node.card(&name).await }).await
    }
}
