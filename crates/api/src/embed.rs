//! Embeddings, in no dialect yet.

use crate::answer::check_tokens;
use crate::fields::Field;
use crate::models::{missing_name, untagged};
use crate::question::model_name;
use crate::{ApiError, App};
use futures_util::{StreamExt, TryStreamExt, stream};
use pyrosome_cluster::Session;
use serde_json::Value;

const MAX_INPUTS: usize = 2048;
/// Enough to share steps, and few enough to leave the instance's queue to others.
const AT_ONCE: usize = 16;

enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

pub(crate) struct Embed {
    pub model: String,
    inputs: Vec<Input>,
    dimensions: Option<usize>,
    /// Whether a text that is longer than the context is cut, and not refused.
    pub truncate: bool,
}

pub(crate) struct Embeddings {
    /// Each of length one, in the order of the inputs.
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
}

impl Embed {
    /// `input` is a text, token ids, or a list of either.
    pub fn read(body: &Field, input: &Field) -> Result<Self, ApiError> {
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
            truncate: false,
        })
    }

    /// The default model never stands in for another, since their vectors could not be compared.
    pub async fn run(self, app: &App) -> Result<Embeddings, ApiError> {
        let name = Some(untagged(&self.model)).filter(|name| !name.is_empty()).or(app.default_model.as_deref());
        let session = app.node.open(name.ok_or_else(missing_name)?).await?;
        let work = stream::iter(self.inputs).map(|input| embed(&session, input, self.truncate)).buffered(AT_ONCE);
        let (vectors, counts): (Vec<_>, Vec<usize>) = work.boxed().try_collect().await?;
        let vectors = vectors.into_iter().map(|vector| shorten(vector, self.dimensions)).collect::<Result<_, _>>()?;
        Ok(Embeddings { vectors, tokens: counts.iter().sum() })
    }
}

async fn embed(session: &Session, input: Input, truncate: bool) -> Result<(Vec<f32>, usize), ApiError> {
    let mut tokens = match input {
        Input::Text(text) => session.encode_text(text).await?,
        Input::Tokens(tokens) => tokens,
    };
    check_tokens("input", tokens.iter().copied(), session.vocabulary())?;
    let (context, closing) = (session.status().context, session.vocabulary().text_end.len());
    if truncate && tokens.len() > context && context > closing {
        tokens.drain(context - closing..tokens.len() - closing);
    }
    let count = tokens.len();
    Ok((session.embed(tokens).await?, count))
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
