//! What a model would be fed, without loading its weights.

use crate::answer::document;
use crate::body::Body;
use crate::fields::Field;
use crate::openai::chat_prompt;
use crate::question::{Prompt, model_name};
use crate::routes::Routes;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use pyrosome_cluster::Lexicon;
use pyrosome_vocab::{Span, Vocabulary};
use serde_json::{Value, json};
use std::convert::Infallible;
use std::sync::Arc;

const TOKENS_AT_ONCE: usize = 2048;

pub(crate) fn routes(routes: &mut Routes) {
    routes.post("/tokenize", tokenize, "Tokenize", "The token ids of a text");
    routes.post("/apply-template", apply_template, "ChatCompletion", "The prompt that a chat request becomes");
}

async fn spans(app: &App, lexicon: &Lexicon, prompt: Prompt) -> Result<Vec<Span>, ApiError> {
    match prompt {
        Prompt::Chat(conversation) => Ok(app.templates.prepare(lexicon.vocabulary(), conversation).await?.spans),
        Prompt::Text(text) => Ok(document(text, lexicon.vocabulary())),
        Prompt::Tokens(_) => Err(ApiError::invalid("the prompt is token ids already")),
    }
}

pub(crate) async fn count(app: &App, model: &str, prompt: Prompt) -> Result<usize, ApiError> {
    let lexicon = app.lexicon(model).await?;
    Ok(lexicon.encode(spans(app, &lexicon, prompt).await?).await?.len())
}

async fn apply_template(State(app): State<App>, Body(body): Body<Value>) -> Result<Json<Value>, ApiError> {
    let body = Field::root(&body)?;
    let prompt = chat_prompt(&body)?;
    let spans = spans(&app, &app.lexicon(&model_name(&body)?).await?, prompt).await?;
    Ok(Json(json!({"prompt": spans.into_iter().map(|span| span.text).collect::<String>()})))
}

/// With the options of llama.cpp's server.
async fn tokenize(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let body = Field::root(&body)?;
    let text = body.get("content").required_text()?.to_owned();
    let (literal, with_pieces) = (body.get("parse_special").flag()? == Some(false), body.get("with_pieces").is_true()?);
    let adds_special = body.get("add_special").is_true()?;
    let lexicon = app.lexicon(&model_name(&body)?).await?;
    let mut spans = if adds_special { document(String::new(), lexicon.vocabulary()) } else { Vec::new() };
    spans.push(Span { text, literal });
    Ok(token_list(lexicon.encode(spans).await?, lexicon.vocabulary().clone(), with_pieces))
}

/// Written as the client reads it, since it can be tens of times the size of its text.
fn token_list(tokens: Vec<u32>, vocabulary: Arc<Vocabulary>, with_pieces: bool) -> Response {
    let entry = move |id: u32| {
        let bytes = vocabulary.bytes(id);
        match str::from_utf8(bytes) {
            _ if !with_pieces => json!(id),
            Ok(piece) => json!({"id": id, "piece": piece}),
            Err(_) => json!({"id": id, "piece": bytes}),
        }
    };
    let parts = (0..tokens.len()).step_by(TOKENS_AT_ONCE).map(move |start| {
        let entries: Vec<_> = tokens[start..].iter().take(TOKENS_AT_ONCE).map(|&id| entry(id).to_string()).collect();
        format!("{}{}", if start == 0 { "" } else { "," }, entries.join(","))
    });
    let parts = std::iter::once(r#"{"tokens":["#.to_owned()).chain(parts).chain(["]}".to_owned()]);
    let parts = stream::iter(parts).then(async |part| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(part)
    });
    ([(header::CONTENT_TYPE, "application/json")], axum::body::Body::from_stream(parts)).into_response()
}
