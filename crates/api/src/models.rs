//! Which model a request means.

use crate::fields::quoted;
use crate::{ApiError, App, lock};
use axum::http::StatusCode;
use pyrosome_cluster::{Demand, Error, ModelCard, ModelTokenizer, NamedModel, Session};
use pyrosome_store::{ModelName, Shorthand, suggestion};
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;
use tokio::time::timeout;

/// The log starts afresh after so many names.
const MAX_LOGGED_NAMES: usize = 1024;

/// A slow disk must not hold up an error.
const SUGGESTION_DEADLINE: Duration = Duration::from_secs(2);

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

    /// Adds the nearest names to the error about a mistyped one.
    pub(crate) async fn or_nearest<T>(&self, result: Result<T, Error>) -> Result<T, ApiError> {
        let is_short = |name: &str| ModelName::parse(name).is_ok_and(|name| Shorthand::of(&name).is_some());
        let (name, error) = match result {
            Err(ref error @ Error::UnknownModel(ref name)) if !is_short(name) => (name, error),
            result => return Ok(result?),
        };
        let held = timeout(SUGGESTION_DEADLINE, self.node.catalog()).await.unwrap_or_default().models;
        let held = held.into_iter().map(|model| model.name).filter(|name| !name.starts_with('/'));
        let known = Vec::from_iter(self.node.named_models().into_iter().map(|named| named.name).chain(held));
        let message = match suggestion(name, &known) {
            // Only a hub's model could be pulled under the name as it stands.
            nearest if nearest.is_empty() || name.contains('/') => format!("{error}{nearest}"),
            nearest => {
                format!("no node has the model {name}{nearest} `pyrosome list` and `pyrosome search` show others")
            }
        };
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message))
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
            (Err(Error::UnknownModel(_)), Some(default))
                if default.name != name && self.node.named_model(name).is_none() =>
            {
                Ok(Lookup::Default(default.stand_in_for(name)))
            }
            (found, _) => Ok(Lookup::Found(self.or_nearest(found).await?)),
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

    /// Loads the model if need be, and never takes the default model for it.
    pub(crate) async fn open_exact(&self, name: &str, demand: Demand) -> Result<Session, Error> {
        let session = self.node.open_for(untagged(name), demand).await?;
        self.entry.note_model(&session.status().model);
        Ok(session)
    }

    /// Loads the model if need be, but only names the default model.
    pub(crate) async fn open_own(&self, name: &str, demand: Demand) -> Result<Lookup<Session>, ApiError> {
        self.look_up(name, |name| async move { self.open_exact(&name, demand).await }).await
    }

    /// Loads the model if need be, and gives the name that answers too.
    pub(crate) async fn open(&self, name: &str, demand: Demand) -> Result<(String, Session), ApiError> {
        self.find(name, |name| async move { self.open_exact(&name, demand).await }).await
    }

    /// Loads no weights.
    pub(crate) async fn tokenizer(&self, name: &str) -> Result<ModelTokenizer, ApiError> {
        Ok(self.named_tokenizer(name).await?.1)
    }

    /// With the settings of the name that answers, if it has any.
    pub(crate) async fn named_tokenizer(&self, name: &str) -> Result<(Option<NamedModel>, ModelTokenizer), ApiError> {
        let (name, tokenizer) = self.find(name, |name| async move { self.node.tokenizer(&name).await }).await?;
        Ok((self.node.named_model(&name), tokenizer))
    }

    /// The named models that have no card, since their first request has yet to download them.
    pub(crate) fn names_without(&self, cards: &[ModelCard]) -> Vec<NamedModel> {
        let mut names = self.node.named_models();
        names.retain(|named| cards.iter().all(|card| card.name != named.name));
        names
    }

    pub(crate) async fn card(&self, name: &str) -> Result<ModelCard, ApiError> {
        Ok(self.named_card(name).await?.1)
    }

    /// With the name that answers.
    pub(crate) async fn named_card(&self, name: &str) -> Result<(String, ModelCard), ApiError> {
        self.find(name, |name| async move { self.node.card(&name).await }).await
    }
}
