//! Ollama's embeddings.

use super::response::nanoseconds;
use crate::body::Body;
use crate::embed::{Embed, Embeddings};
use crate::fields::Field;
use crate::{ApiError, App, blocking};
use axum::Json;
use axum::extract::State;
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
fn read(body: &Value, input: &str) -> Result<Embed, ApiError> {
    let body = Field::root(body)?;
    let mut input = body.get(input);
    if !input.is_used() {
        input.value = &Value::Null;
    }
    let mut request = Embed::read(&body, &input)?;
    request.truncate = body.get("truncate").flag()?.unwrap_or(true);
    Ok(request)
}

pub(super) async fn several(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let (request, start) = (read(&body, "input")?, Instant::now());
    let Embeddings { model, vectors, tokens } = request.run(&app).await?;
    let total_duration = nanoseconds(start.elapsed());
    let answer = Several { model, embeddings: vectors, total_duration, prompt_eval_count: tokens };
    blocking(move || Ok(Json(answer).into_response())).await
}

pub(super) async fn one(State(app): State<App>, Body(body): Body<Value>) -> Result<Json<One>, ApiError> {
    Field::root(&body)?.get("prompt").text()?;
    Ok(Json(One { embedding: read(&body, "prompt")?.run(&app).await?.vectors.pop().unwrap_or_default() }))
}
