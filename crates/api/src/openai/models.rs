//! The list of models.

use crate::time::rfc3339;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use pyrosome_cluster::{ModelCard, NamedModel};
use serde_json::{Value, json};
use std::time::Duration;

/// Anthropic's clients ask at the same path, so it has their fields too. Clients look for the context length under
/// OpenRouter's name, vLLM's or Anthropic's, and for the kinds of input under OpenRouter's.
fn entry(name: &str, card: &ModelCard) -> Value {
    let sees_images = card.abilities().tower.is_some();
    let mut entry = json!({
        "id": name, "object": "model", "created": card.modified, "owned_by": "pyrosome",
        "context_length": card.context(), "max_model_len": card.context(), "max_input_tokens": card.context(),
        "type": "model", "display_name": name, "created_at": rfc3339(Duration::from_secs(card.modified)),
        "lifecycle": "active", "sees_images": sees_images,
        "architecture": {"input_modalities": if sees_images { &["text", "image"][..] } else { &["text"] }},
    });
    crate::exo::extend_entry(&mut entry, name, card);
    entry
}

/// A named model that has yet to be downloaded, of which only its settings are known.
fn awaited_entry(NamedModel { name, options, .. }: &NamedModel) -> Value {
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "pyrosome",
        "context_length": options.context, "max_model_len": options.context, "max_input_tokens": options.context,
        "type": "model", "display_name": name, "created_at": rfc3339(Duration::ZERO), "lifecycle": "active",
    })
}

pub(crate) async fn list(State(app): State<App>) -> Json<Value> {
    let cards = app.node.cards().await;
    let awaited = app.names_without(&cards);
    let data: Value =
        cards.iter().map(|card| entry(&card.name, card)).chain(awaited.iter().map(awaited_entry)).collect();
    Json(json!({"object": "list", "data": data, "has_more": false}))
}

pub(super) async fn retrieve(
    State(app): State<App>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(ApiError::invalid)?;
    Ok(Json(match (app.named_card(&name).await, app.node.named_model(&name)) {
        (Ok((name, card)), _) => entry(&name, &card),
        (Err(error), Some(named)) if error.status == StatusCode::NOT_FOUND => awaited_entry(&named),
        (Err(error), _) => return Err(error),
    }))
}
