//! Anthropic's dialect.

mod history;
mod request;
mod response;
mod signature;
mod tools;

use crate::answer::complete;
use crate::fields::Field;
use crate::request::{CHAT_EXAMPLE, GenerateRequest, Prompt, model_name};
use crate::routes::Routes;
use crate::{ApiError, App, tokenize};
use axum::Json;
use pyrosome_chat::Conversation;
use pyrosome_engine::Sampling;
use response::MessageResponse;
use serde_json::{Value, json};

pub(crate) fn routes(routes: &mut Routes) {
    routes.post("/v1/messages", CHAT_EXAMPLE, read, complete, "Anthropic's messages");
    let read_prompt = |_: &App, body: &Field| Ok((model_name(body)?, request::conversation(body)?));
    routes.post("/v1/messages/count_tokens", CHAT_EXAMPLE, read_prompt, count, tokenize::COUNTS);
}

fn read(app: &App, body: &Field) -> Result<(GenerateRequest, MessageResponse), ApiError> {
    let prompt = Prompt::Chat(request::conversation(body)?);
    let mut request = GenerateRequest::new(app, body, prompt, body, Sampling::default())?;
    request.limit(&body.get("max_tokens"))?;
    let response = MessageResponse::new(&request.model, *body.get("thinking").get("display").value == "omitted");
    Ok((request, response))
}

async fn count(app: App, (model, conversation): (String, Box<Conversation>)) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"input_tokens": tokenize::count(&app, &model, conversation).await?})))
}
