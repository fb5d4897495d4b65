//! Ollama's embeddings.

use super::response::nanoseconds;
use crate::embed::{EmbedRequest, Embeddings};
use crate::fields::Field;
use crate::{ApiError, App, blocking};
use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use std::time::Instant;

#[derive(Serialize)]
struct Several {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
pub(super) struct One {
    embedding: Vec<f32>,
}

/// An empty input only loads the model.
fn read(body: &Field, input: &str) -> Result<EmbedRequest, ApiError> {
    let mut input = body.get(input);
    if !input.is_used() {
        input.value = &Value::Null;
    }
    let mut request = EmbedRequest::read(body, &input)?;
    request.truncate = body.get("truncate").flag()?.unwrap_or(true);
    (request.normalizes, request.demand) = (true, super::request::demand(body)?);
    Ok(request)
}

pub(super) fn read_several(_: &App, body: &Field) -> Result<EmbedRequest, ApiError> {
    read(body, "input")
}

pub(super) fn read_one(_: &App, body: &Field) -> Result<EmbedRequest, ApiError> {
    body.get("prompt").text().and_then(|_| read(body, "prompt"))
}

pub(super) async fn several(app: App, request: EmbedRequest) -> Result<Response, ApiError> {
    let start = Instant::now();
    let Embeddings { model, vectors, tokens } = request.run(&app).await?;
    let total_duration = nanoseconds(start.elapsed());
    let answer = Several { model, embeddings: vectors, total_duration, prompt_eval_count: tokens };
    blocking(move || Ok(Json(answer).into_response())).await
}

pub(super) async fn one(app: App, request: EmbedRequest) -> Result<Json<One>, ApiError> {
    Ok(Json(One { embedding: request.run(&app).await?.vectors.pop().unwrap_or_default() }))
}
