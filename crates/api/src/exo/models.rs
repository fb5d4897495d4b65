//! The catalogue: the models that the cluster has, and those that a client has added.

use super::card::Card;
use super::{Pairs, model_name, not_found, query_as_body, refusal};
use crate::fields::{Field, quoted};
use crate::{ApiError, App, openai};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use pyrosome_cluster::ModelCard;
use pyrosome_store::ModelName;
use serde_json::{Value, json};

const MAX_RESULTS: i64 = 100;

/// Adds exo's fields to OpenAI's, since both ask at the same paths. Anthropic's `capabilities` is of another type.
pub(crate) fn extend_entry(entry: &mut Value, name: &str, card: &ModelCard) {
    if let (Value::Object(entry), Value::Object(ours)) = (entry, Card::of_files(name, card).entry()) {
        ours.into_iter()
            .filter(|(key, _)| key != "capabilities")
            .for_each(|(key, value)| _ = entry.entry(key).or_insert(value));
    }
}

pub(super) async fn list(State(app): State<App>, query: Pairs) -> Result<Json<Value>, ApiError> {
    let status = Field::root(&query_as_body(query, &[])?)?.get("status").word()?;
    let Json(mut list) = openai::list_models(State(app.clone())).await;
    if let Some(entries) = list["data"].as_array_mut() {
        entries.iter_mut().for_each(|entry| entry["capabilities"] = json!(["text"]));
        for card in app.exo.cards.all().iter().filter(|card| card.is_custom) {
            let is_it = |entry: &&mut Value| entry["id"].as_str().is_some_and(|id| id.eq_ignore_ascii_case(&card.id));
            match entries.iter_mut().find(is_it) {
                Some(entry) => entry["is_custom"] = true.into(),
                None if status.as_deref() == Some("downloaded") => {}
                None => entries.push(card.entry()),
            }
        }
    }
    Ok(Json(list))
}

pub(super) fn read(_: &App, body: &Field) -> Result<ModelName, ApiError> {
    model_name(body.get("model_id").required_text()?)
}

pub(super) async fn add(app: App, name: ModelName) -> Result<Json<Value>, ApiError> {
    let (model, _) = app.node.plan_each(&name, Vec::new()).await.map_err(refusal)?;
    let mut card = Card::new(name.to_string(), &model);
    card.is_custom = true;
    Ok(Json(app.exo.cards.keep(card).entry()))
}

pub(super) async fn forget(
    State(app): State<App>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(ApiError::invalid)?;
    match app.exo.cards.take(id.trim()).filter(|card| card.is_custom) {
        Some(card) => Ok(Json(json!({"message": "Model card deleted", "model_id": card.id}))),
        None => {
            Err(not_found(format!("{} was not added through this node; /models lists those that were", quoted(&id))))
        }
    }
}

pub(super) async fn search(State(app): State<App>, query: Pairs) -> Result<Json<Value>, ApiError> {
    let query = query_as_body(query, &["limit"])?;
    let query = Field::root(&query)?;
    let limit = query.get("limit").integer(1..=MAX_RESULTS)?.unwrap_or(20) as usize;
    let found = app.node.search_hub(query.get("query").text()?.unwrap_or_default().trim(), limit).await?;
    let entries = found.iter().map(|model| {
        json!({
            "id": model.id, "author": model.id.split_once('/').map_or("", |(author, _)| author),
            "downloads": model.downloads, "likes": model.likes, "last_modified": model.last_modified,
            "tags": model.tags,
        })
    });
    Ok(Json(entries.collect()))
}
