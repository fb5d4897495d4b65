//! OpenAI's responses.

mod history;
mod input;
mod output;
mod store;
mod tools;

pub(crate) use store::Store;

use crate::answer::{self, Answer, Update, Usage, respond};
use crate::body::Body;
use crate::fields::Field;
use crate::question::{Question, model_name};
use crate::{ApiError, App, blocking, tokenize};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use input::Input;
use output::Output;
use pyrosome_engine::Sampling;
use serde_json::{Value, json};

/// The question, how to write its answer, and whether that streams.
pub(crate) fn read(body: &Value, store: &Store) -> Result<(Question, Output, bool), ApiError> {
    let body = Field::root(body)?;
    body.refuse(&["background", "moderation"])?;
    body.get("prompt_cache_options").refuse(&["prewarm"])?;
    let includes = body.get("include").list()?;
    let logprobs = includes.into_iter().find(|item| *item.value == "message.output_text.logprobs");
    if let Some(field) = logprobs.or(Some(body.get("top_logprobs")).filter(|top| top.is_set() && *top.value != 0)) {
        return Err(field.invalid("asks for logprobs, which only /v1/chat/completions gives"));
    }
    let Input { prompt, items, tools, client_searches } = Input::read(&body, store)?;
    let mut question = Question::new(&body, prompt, &body, Sampling::default())?;
    question.limit(&body.get("max_output_tokens"))?;
    let keep = body.get("store").flag()?.unwrap_or(true).then(|| (store.clone(), Value::from(items).to_string()));
    let output = Output::new(&body, &question, tools, client_searches, keep);
    Ok((question, output, body.get("stream").is_true()?))
}

pub(super) async fn create(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let store = app.responses.clone();
    let (question, output, streams) = blocking(move || read(&body, &store)).await?;
    let answer = answer::ask(&app, question);
    respond(if streams { with_overflow_in_stream(answer) } else { answer }, output, streams).await
}

/// Codex knows an overflow by a stream that fails with its code, and shows a 400 as raw JSON.
fn with_overflow_in_stream(answer: Answer) -> Answer {
    let updates = answer.flat_map(|update| {
        let overflows = update.as_ref().is_err_and(ApiError::is_past_context);
        stream::iter(overflows.then(|| Ok(Update::Admitted(Usage::default()))).into_iter().chain([update]))
    });
    updates.boxed()
}

pub(super) async fn count(State(app): State<App>, Body(body): Body<Value>) -> Result<Json<Value>, ApiError> {
    let (store, model) = (app.responses.clone(), model_name(&Field::root(&body)?)?);
    let input = blocking(move || Input::read(&Field::root(&body)?, &store)).await?;
    let tokens = tokenize::count(&app, &model, input.prompt).await?;
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": tokens})))
}

type Id = Result<Path<String>, PathRejection>;

pub(super) async fn retrieve(State(app): State<App>, id: Id) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(ApiError::invalid)?;
    blocking(move || app.responses.response(&id)).await.map(Json)
}

pub(super) async fn delete(State(app): State<App>, id: Id) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(ApiError::invalid)?;
    app.responses.remove(&id)?;
    Ok(Json(json!({"id": id, "object": "response.deleted", "deleted": true})))
}
