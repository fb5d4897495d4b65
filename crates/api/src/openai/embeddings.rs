//! OpenAI's embeddings.

use crate::embed::{EmbedRequest, Embeddings};
use crate::fields::Field;
use crate::{ApiError, App, blocking};
use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};

/// Not a `Value`, which would take 72 bytes for each number and write it with the digits of an `f64`.
#[derive(Serialize)]
struct List {
    object: &'static str,
    model: String,
    data: Vec<Entry>,
    usage: Value,
}

#[derive(Serialize)]
struct Entry {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

type Encode = fn(Vec<f32>) -> Vector;

fn base64(vector: Vec<f32>) -> Vector {
    Vector::Base64(BASE64_STANDARD.encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()))
}

pub(super) fn read(_: &App, body: &Field) -> Result<(EmbedRequest, Encode), ApiError> {
    let input = body.get("input");
    if !input.is_used() {
        return Err(input.invalid("is empty; give a text or a list of texts"));
    }
    let encode = body.get("encoding_format").choice::<Encode>(&[("float", Vector::Floats), ("base64", base64)])?;
    Ok((EmbedRequest::read(body, &input)?, encode.unwrap_or(Vector::Floats)))
}

pub(super) async fn create(app: App, (request, encode): (EmbedRequest, Encode)) -> Result<Response, ApiError> {
    let Embeddings { model, vectors, tokens } = request.run(&app).await?;
    blocking(move || {
        let entry = |(index, vector)| Entry { object: "embedding", index, embedding: encode(vector) };
        let data = vectors.into_iter().enumerate().map(entry).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(Json(List { object: "list", model, data, usage }).into_response())
    })
    .await
}
