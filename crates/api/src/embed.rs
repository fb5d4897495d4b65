//! Embeddings, in no dialect yet.

use crate::answer::check_tokens;
use crate::fields::Field;
use crate::request::{TokenLimit, model_name, refuse_for_embedding};
use crate::{ApiError, App};
use futures_util::{StreamExt, TryStreamExt, stream};
use pyrosome_cluster::{Demand, Error, Excess, Session};
use pyrosome_engine::Failure;
use serde_json::Value;

pub(crate) const MAX_INPUTS: usize = 2048;
/// Enough to share steps, and few enough to leave the instance's queue to others.
pub(crate) const AT_ONCE: usize = 64;
const SEND_TEXT: &str = "send text; in LangChain, set check_embedding_ctx_length=False";

enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

pub(crate) struct EmbedRequest {
    model: String,
    pub demand: Demand,
    inputs: Vec<Input>,
    dimensions: Option<usize>,
    /// Whether a text gets the tokens that the model expects around it.
    is_framed: bool,
    token_limit: Option<TokenLimit>,
    /// Whether a text that is longer than the context is cut, and not refused.
    pub truncate: bool,
    /// Whether vectors get the length one, also where the model's files do not ask for that.
    pub normalizes: bool,
}

pub(crate) struct Embeddings {
    pub model: String,
    /// In the order of the inputs.
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
}

impl EmbedRequest {
    /// `input` is a text, token ids, or a list of either.
    pub fn read(body: &Field, input: &Field) -> Result<Self, ApiError> {
        refuse_for_embedding(body)?;
        let input = input.clone().either(["string", "array"])?;
        let entries = if input.value[0].is_number() { vec![input.clone()] } else { input.one_or_more() };
        if entries.len() > MAX_INPUTS {
            return Err(input.invalid(format!("has {} entries; send at most {MAX_INPUTS}", entries.len())));
        }
        let read = |entry: &Field| match entry.value {
            Value::String(text) => Ok(Input::Text(text.clone())),
            Value::Array(_) => entry.tokens().map(Input::Tokens),
            Value::Object(_) => Err(entry.unsupported_kind("a string")),
            _ => Err(entry.invalid("must be a string or a list of token ids")),
        };
        Ok(Self {
            model: model_name(body)?,
            demand: Demand::default(),
            inputs: entries.iter().map(read).collect::<Result<_, _>>()?,
            dimensions: body.get("dimensions").integer(1..=i64::MAX)?.map(|count| count as usize),
            is_framed: !body.get("add_special_tokens").is_false()?,
            token_limit: TokenLimit::read(body)?,
            truncate: *body.get("truncate").value == true,
            normalizes: ["normalize", "use_activation", "embd_normalize"].iter().any(|name| body.get(name).is_used()),
        })
    }

    /// The default model never stands in for another, since their vectors could not be compared.
    pub async fn run(mut self, app: &App) -> Result<Embeddings, ApiError> {
        let model = app.name_or_default(&self.model)?;
        let (session, inputs) = (app.open_exact(&model, self.demand).await?, std::mem::take(&mut self.inputs));
        if session.abilities().reranking.is_some() {
            let message = format!("{model} is a reranker, and makes no embeddings; send it to /v1/rerank");
            return Err(ApiError::invalid(message).about("model"));
        }
        let work =
            stream::iter(inputs.into_iter().enumerate()).map(|input| self.embed(&session, input)).buffered(AT_ONCE);
        let (vectors, counts): (Vec<_>, Vec<usize>) = work.boxed().try_collect().await?;
        app.entry.note_prompt(counts.iter().sum());
        self.normalizes |= session.abilities().normalizes;
        let vectors = vectors.into_iter().map(|vector| self.finish(vector)).collect::<Result<_, _>>()?;
        Ok(Embeddings { model, vectors, tokens: counts.iter().sum() })
    }

    async fn embed(&self, session: &Session, (index, input): (usize, Input)) -> Result<(Vec<f32>, usize), ApiError> {
        let (vocabulary, context) = (session.vocabulary(), session.status().context);
        let sheds_frame = !self.is_framed && matches!(input, Input::Text(_));
        let excess = match self.token_limit {
            Some(TokenLimit { keeps_start: Some(false), .. }) => Excess::Keep,
            None if !self.truncate => Excess::Refuse,
            _ => Excess::DropEnd,
        };
        let explain = |error| too_long(error, &format!("input[{index}]"), session);
        let mut tokens = match input {
            Input::Text(text) => session.encode_text(&as_trained(text, session), excess).await.map_err(explain)?,
            Input::Tokens(tokens) => self.check_own(&tokens, session).map(|()| tokens)?,
        };
        if sheds_frame {
            tokens.truncate(tokens.len() - vocabulary.text_end.len());
            tokens.drain(..vocabulary.text_start.len());
        }
        let most = self.token_limit.map(|limit| limit.tokens.min(context)).or(self.truncate.then_some(context));
        if let Some(most) = most.filter(|&most| tokens.len() > most) {
            // The tokens around the text stay, since pooling may read them.
            let excess = tokens.len() - most;
            let frame = |ends: &[u32]| if self.is_framed { ends.len().min(most) } else { 0 };
            let start = match self.token_limit.and_then(|limit| limit.keeps_start) {
                Some(false) => frame(&vocabulary.text_start),
                _ => most - frame(&vocabulary.text_end),
            };
            tokens.drain(start..start + excess);
        }
        let count = tokens.len();
        Ok((session.embed(tokens).await.map_err(explain)?, count))
    }

    /// LangChain sends the ids of OpenAI's tokenizer to any model.
    fn check_own(&self, tokens: &[u32], session: &Session) -> Result<(), ApiError> {
        let (vocabulary, refusal) = (session.vocabulary(), |cause| ApiError::invalid(format!("{cause}; {SEND_TEXT}")));
        check_tokens("input", tokens, vocabulary).map_err(|error| refusal(error.message).about("input"))?;
        let (start, end) = (&vocabulary.text_start, &vocabulary.text_end);
        if self.is_framed && session.status().only_embeds && !(tokens.starts_with(start) && tokens.ends_with(end)) {
            let cause =
                format!("input lacks the ids {start:?} and {end:?} around it, so another tokenizer has made it");
            return Err(refusal(cause).about("input"));
        }
        Ok(())
    }

    fn finish(&self, mut vector: Vec<f32>) -> Result<Vec<f32>, ApiError> {
        if let Some(dimensions) = self.dimensions.filter(|&dimensions| dimensions > vector.len()) {
            let message = format!("dimensions is {dimensions}, but the model's vectors have {}", vector.len());
            return Err(ApiError::invalid(message).about("dimensions"));
        }
        let length = |vector: &[f32]| vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        if !length(&vector).is_normal() {
            return Err(Error::from(Failure::NotFinite).into());
        }
        vector.truncate(self.dimensions.unwrap_or(usize::MAX));
        let length = if self.normalizes { length(&vector).max(f64::MIN_POSITIVE) } else { 1.0 };
        Ok(vector.into_iter().map(|value| (f64::from(value) / length) as f32).collect())
    }
}

pub(crate) fn as_trained(text: String, session: &Session) -> String {
    if session.abilities().lowercases { text.to_lowercase() } else { text }
}

/// Most of these models were trained on no more than their context, so a larger one is no advice.
pub(crate) fn too_long(error: Error, name: &str, session: &Session) -> ApiError {
    let count = match error {
        Error::Request(Failure::PastContext { prompt, .. }) => prompt.to_string(),
        Error::FarPastContext { prompt, .. } => format!("about {prompt}"),
        other => return other.into(),
    };
    let message = format!(
        "{name} has {count} tokens, but the context holds {}; split it into shorter texts, \
         or send \"truncate\": true to use only its start",
        session.status().context
    );
    let mut refusal = ApiError::from(error).about(name);
    refusal.message = message;
    refusal
}
