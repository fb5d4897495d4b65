//! What a model would be fed, without loading its weights.

use crate::answer::{check_tokens, document};
use crate::fields::Field;
use crate::images::{Gallery, Viewer};
use crate::openai::conversation;
use crate::request::{CHAT_EXAMPLE, add_system_prompt, model_name};
use crate::routes::Routes;
use crate::{ApiError, App, blocking};
use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use pyrosome_chat::{Conversation, Prepared};
use pyrosome_checkpoint::Tower;
use pyrosome_cluster::ModelTokenizer;
use pyrosome_vocab::{Span, Vocabulary};
use serde_json::{Value, json};
use std::convert::Infallible;
use std::sync::Arc;

pub(crate) const COUNTS: &str = "Counts the prompt, and loads no weights";
const EXAMPLE: &str = r#"{"model": "owner/model", "content": "Hello"}"#;
const IDS_EXAMPLE: &str = r#"{"model": "owner/model", "tokens": [1, 2]}"#;
const TOKENS_AT_ONCE: usize = 2048;

/// With the options of llama.cpp's server.
struct TokenizeRequest {
    model: String,
    span: Span,
    adds_special: bool,
    with_pieces: bool,
}

pub(crate) fn routes(routes: &mut Routes) {
    routes.post("/tokenize", EXAMPLE, read, tokenize, "The token ids of a text");
    let read_ids = |_: &App, body: &Field| Ok((model_name(body)?, body.get("tokens").tokens()?));
    routes.post("/detokenize", IDS_EXAMPLE, read_ids, detokenize, "The text of token ids");
    let read_chat = |_: &App, body: &Field| Ok((model_name(body)?, conversation(body)?));
    routes.post("/apply-template", CHAT_EXAMPLE, read_chat, apply_template, "The prompt that a chat request becomes");
}

/// Without images it needs no more of the model than its tokenizer.
async fn prepare(
    app: &App,
    name: &str,
    mut conversation: Box<Conversation>,
) -> Result<(ModelTokenizer, Prepared, Gallery, Option<Tower>), ApiError> {
    let has_images = conversation.messages.iter().any(|message| !message.images.is_empty());
    let (named, tokenizer) = app.named_tokenizer(name).await?;
    add_system_prompt(&mut conversation, named.as_ref());
    let tower = if has_images { app.card(name).await?.abilities().tower } else { None };
    let viewer = Viewer { app, name, tower: tower.as_ref(), scope: app.tenant.cache_scope(""), context: usize::MAX };
    let gallery = viewer.gather(&mut conversation).await?;
    let prepared = app.templates.prepare(tokenizer.vocabulary(), conversation).await?;
    Ok((tokenizer, prepared, gallery, tower))
}

pub(crate) async fn count(app: &App, model: &str, conversation: Box<Conversation>) -> Result<usize, ApiError> {
    let (tokenizer, Prepared { spans, images, .. }, gallery, tower) = prepare(app, model, conversation).await?;
    let encode = |spans, _| async { Ok(tokenizer.encode(spans).await?) };
    Ok(gallery.encode(tower.as_ref(), (spans, images), encode).await?.tokens.len())
}

async fn apply_template(app: App, (model, conversation): (String, Box<Conversation>)) -> Result<Json<Value>, ApiError> {
    let spans = prepare(&app, &model, conversation).await?.1.spans;
    Ok(Json(json!({"prompt": spans.into_iter().map(|span| span.text).collect::<String>()})))
}

async fn detokenize(app: App, (model, tokens): (String, Vec<u32>)) -> Result<Response, ApiError> {
    let vocabulary = app.tokenizer(&model).await?.vocabulary().clone();
    blocking(move || {
        check_tokens("tokens", &tokens, &vocabulary)?;
        let bytes = Vec::from_iter(tokens.iter().flat_map(|&token| vocabulary.bytes(token)).copied());
        Ok(Json(json!({"content": String::from_utf8_lossy(&bytes)})).into_response())
    })
    .await
}

fn read(_: &App, body: &Field) -> Result<TokenizeRequest, ApiError> {
    let (text, literal) = (body.get("content").required_text()?.to_owned(), body.get("parse_special").is_false()?);
    let (adds_special, with_pieces) = (body.get("add_special").is_true()?, body.get("with_pieces").is_true()?);
    Ok(TokenizeRequest { model: model_name(body)?, span: Span { text, literal }, adds_special, with_pieces })
}

async fn tokenize(app: App, request: TokenizeRequest) -> Result<Response, ApiError> {
    let TokenizeRequest { model, span, adds_special, with_pieces } = request;
    let tokenizer = app.tokenizer(&model).await?;
    let mut spans = if adds_special { document(String::new(), tokenizer.vocabulary()) } else { Vec::new() };
    spans.push(span);
    Ok(token_list(tokenizer.encode(spans).await?, tokenizer.vocabulary().clone(), with_pieces))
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
