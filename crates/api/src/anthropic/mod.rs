//! Anthropic's dialect.

mod history;
mod request;
mod response;
mod signature;
mod tools;

use crate::answer::{self, respond};
use crate::body::Body;
use crate::fields::Field;
use crate::question::{Question, model_name};
use crate::routes::Routes;
use crate::{ApiError, App, blocking, tokenize};
use axum::Json;
use axum::extract::State;
use axum::response::Response;
use pyrosome_engine::Sampling;
use response::Message;
use serde_json::{Value, json};

pub(crate) fn routes(routes: &mut Routes) {
    routes.post("/v1/messages", create, "Messages", "Anthropic's messages");
    routes.post("/v1/messages/count_tokens", count, "Messages", "Counts the prompt, and loads no weights");
}

/// The question, how to write its answer, and whether that streams.
pub(crate) fn read(body: Value) -> Result<(Question, Message, bool), ApiError> {
    let body = Field::root(&body)?;
    let mut question = Question::new(&body, request::prompt(&body)?, &body, Sampling::default())?;
    question.limit(&body.get("max_tokens"))?;
    let message = Message::new(&question.model, body.value["thinking"]["display"] == "omitted");
    Ok((question, message, body.get("stream").is_true()?))
}

async fn create(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let (question, message, streams) = blocking(move || read(body)).await?;
    respond(answer::ask(&app, question), message, streams).await
}

async fn count(State(app): State<App>, Body(body): Body<Value>) -> Result<Json<Value>, ApiError> {
    let body = Field::root(&body)?;
    Ok(Json(json!({"input_tokens": tokenize::count(&app, &model_name(&body)?, request::prompt(&body)?).await?})))
}
