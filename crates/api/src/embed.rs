//! Embeddings, in no dialect yet.

use crate::answer::check_tokens;
use crate::fields::Field;
use crate::models::untagged;
use crate::request::{TokenLimit, model_name, refuse_for_embedding};
use crate::{ApiError, App};
use futures_util::{StreamExt, TryStreamExt, stream};
use pyrosome_cluster::{Excess, Session};
use serde_json::Value;

const MAX_INPUTS: usize = 2048;
/// Enough to share steps, and few enough to leave the instance's queue to others.
const AT_ONCE: usize = 16;

enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

pub(crate) struct EmbedRequest {
    model: String,
    inputs: Vec<Input>,
    dimensions: Option<usize>,
    /// Whether a text gets the tokens that the model expects around it.
    is_framed: bool,
    token_limit: Option<TokenLimit>,
    /// Whether a text that is longer than the context is cut, and not refused.
    pub truncate: bool,
}

pub(crate) struct Embeddings {
    pub model: String,
    /// Each of length one, in the order of the inputs.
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
            inputs: entries.iter().map(read).collect::<Result<_, _>>()?,
            dimensions: body.get("dimensions").integer(1..=i64::MAX)?.map(|count| count as usize),
            is_framed: !body.get("add_special_tokens").is_false()?,
            token_limit: TokenLimit::read(body)?,
            truncate: *body.get("truncate").value == true,
        })
    }

    /// The default model never stands in for another, since their vectors could not be compared.
    pub async fn run(mut self, app: &App) -> Result<Embeddings, ApiError> {
        let model = app.name_or_default(&self.model)?;
        let (session, inputs) = (app.node.open(untagged(&model)).await?, std::mem::take(&mut self.inputs));
        let work = stream::iter(inputs).map(|input| self.embed(&session, input)).buffered(AT_ONCE);
        let (vectors, counts): (Vec<_>, Vec<usize>) = work.boxed().try_collect().await?;
        let vectors = vectors.into_iter().map(|vector| shorten(vector, self.dimensions)).collect::<Result<_, _>>()?;
        Ok(Embeddings { model, vectors, tokens: counts.iter().sum() })
    }

    async fn embed(&self, session: &Session, input: Input) -> Result<(Vec<f32>, usize), ApiError> {
        let (vocabulary, context) = (session.vocabulary(), session.status().context);
        let sheds_frame = !self.is_framed && matches!(input, Input::Text(_));
        let excess = match self.token_limit {
            Some(TokenLimit { keeps_start: Some(false), .. }) => Excess::Keep,
            None if !self.truncate => Excess::Refuse,
            _ => Excess::DropEnd,
        };
        let mut tokens = match input {
            Input::Text(text) => session.encode_text(&text, excess).await?,
            Input::Tokens(tokens) => tokens,
        };
        if sheds_frame {
            tokens.truncate(tokens.len() - vocabulary.text_end.len());
            tokens.drain(..vocabulary.text_start.len());
        }
        check_tokens("input", &tokens, vocabulary)?;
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
        Ok((session.embed(tokens).await?, count))
    }
}

fn shorten(mut vector: Vec<f32>, dimensions: Option<usize>) -> Result<Vec<f32>, ApiError> {
    let Some(dimensions) = dimensions else { return Ok(vector) };
    if dimensions > vector.len() {
        let message = format!("dimensions is {dimensions}, but the model's vectors have {}", vector.len());
        return Err(ApiError::invalid(message).about("dimensions"));
    }
    vector.truncate(dimensions);
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    Ok(vector.into_iter().map(|value| value / length).collect())
}
