//! OpenAI's dialect.

mod request;
mod response;

use crate::answer::Answer;
use crate::body::Body;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub(crate) async fn models(State(app): State<App>) -> Json<Value> {
    let model = |id: String| json!({"id": id, "object": "model", "created": 0, "owned_by": "pyrosome"});
    Json(json!({"object": "list", "data": app.node.models().await.into_iter().map(model).collect::<Vec<_>>()}))
}

pub(crate) async fn chat(State(app): State<App>, Body(body): Body<request::ChatBody>) -> Result<Response, ApiError> {
    let (stream, include_usage) = (body.stream(), body.include_usage());
    let request = body.validate()?;
    let envelope = response::Envelope::new(&request);
    let answer = Answer::start(&app.node, request).await?;
    Ok(if stream {
        envelope.stream(answer, include_usage).into_response()
    } else {
        Json(envelope.collect(answer).await?).into_response()
    })
}
