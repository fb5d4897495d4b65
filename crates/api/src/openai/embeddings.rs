//! OpenAI's embeddings.

use crate::body::Body;
use crate::embed::{Embed, Embeddings};
use crate::fields::Field;
use crate::{ApiError, App, blocking};
use axum::Json;
use axum::extract::State;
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
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

pub(super) async fn create(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let body = Field::root(&body)?;
    let (input, format) = (body.get("input"), body.get("encoding_format"));
    if !input.is_used() {
        return Err(input.invalid("is empty; give a text or a list of texts"));
    }
    let encode: fn(Vec<f32>) -> Vector = match format.word()?.as_deref() {
        None | Some("float") => Vector::Floats,
        Some("base64") => |vector| {
            let bytes: Vec<u8> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
            Vector::Base64(BASE64_STANDARD.encode(bytes))
        },
        Some(_) => return Err(format.invalid("must be float or base64")),
    };
    let request = Embed::read(&body, &input)?;
    let Embeddings { model, vectors, tokens } = request.run(&app).await?;
    blocking(move || {
        let entry = |(index, vector)| Entry { object: "embedding", index, embedding: encode(vector) };
        let data = vectors.into_iter().enumerate().map(entry).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(Json(List { object: "list", model, data, usage }).into_response())
    })
    .await
}
