//! Whole copies of models on nodes, which is what exo's downloads are.

use super::card::Card;
use super::shapes::{field, memory, read_shard, shard};
use super::{model_name, new_id};
use crate::fields::Field;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use pyrosome_cluster::{Catalog, DownloadState, DownloadStatus, ModelCopy, NodeStatus};
use pyrosome_store::{Extent, Location, ModelName};
use serde_json::{Value, json};

pub(super) const START: &str = r#"{"targetNodeId": "NODE",
    "shardMetadata": {"PipelineShardMetadata": {"modelCard": {"modelId": "owner/model"}}}}"#;
pub(super) const CANCEL: &str = r#"{"targetNodeId": "NODE", "modelId": "owner/model"}"#;

fn accepted() -> Json<Value> {
    Json(json!({"commandId": new_id()}))
}

/// A model and its node.
type Download = (ModelName, String);

fn download(body: &Field, card: &Field) -> Result<Download, ApiError> {
    Ok((model_name(field(card, "modelId").required_text()?)?, field(body, "targetNodeId").required_text()?.to_owned()))
}

pub(super) fn read(_: &App, body: &Field) -> Result<Download, ApiError> {
    download(body, body)
}

pub(super) fn read_start(_: &App, body: &Field) -> Result<Download, ApiError> {
    download(body, &field(&read_shard(&field(body, "shardMetadata"))?.1, "modelCard"))
}

pub(super) async fn start(app: App, (model, node): Download) -> Result<Json<Value>, ApiError> {
    app.node.start_pull(&model, &[node]).await?;
    app.exo.cards.keep(app.known_card(&model.to_string()).await);
    Ok(accepted())
}

pub(super) async fn cancel(app: App, (model, node): Download) -> Result<Json<Value>, ApiError> {
    app.node.cancel_download(&model, &[node]).await?;
    Ok(accepted())
}

pub(super) async fn delete(
    State(app): State<App>,
    path: Result<Path<(String, String)>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path((node, model)) = path.map_err(ApiError::invalid)?;
    app.node.remove_model(&model_name(&model)?, &[node]).await?;
    Ok(accepted())
}

fn transfer(download: &DownloadStatus) -> (&'static str, Value) {
    let (done, total) = (memory(download.done_bytes), memory(download.total_bytes));
    match download.state {
        DownloadState::Failed => ("DownloadFailed", json!({"errorMessage": download.error})),
        DownloadState::Waiting => ("DownloadPending", json!({"downloaded": done, "total": total})),
        _ => {
            let progress = json!({
                "total": total, "downloaded": done, "downloadedThisSession": done, "completedFiles": 0,
                "totalFiles": 1, "speed": download.bytes_per_s.unwrap_or(0.0), "files": {},
                "etaMs": (download.seconds_left.unwrap_or(0.0) * 1e3) as u64,
            });
            ("DownloadOngoing", json!({"downloadProgress": progress}))
        }
    }
}

fn at_rest(copy: &ModelCopy, model_bytes: u64) -> (&'static str, Value) {
    match copy.extent {
        Extent::Whole => {
            ("DownloadCompleted", json!({"total": memory(copy.bytes), "readOnly": copy.location != Location::Store}))
        }
        _ => ("DownloadPending", json!({"downloaded": memory(copy.bytes), "total": memory(model_bytes)})),
    }
}

/// Whether a client's name differs from the catalog's only in case, or by a tag that the other lacks.
fn is_other_name(asked: &str, listed: &str) -> bool {
    let untagged = |name: &str| name.split(':').next().unwrap_or(name).to_lowercase();
    let is_same = asked.eq_ignore_ascii_case(listed) || asked.contains(':') != listed.contains(':');
    asked != listed && is_same && untagged(asked) == untagged(listed)
}

/// By node. A model's whole copy there comes first, then its transfer, and then what an interrupted one has left.
pub(super) async fn list(app: &App, nodes: &[NodeStatus], catalog: &Catalog, transfers: &[DownloadStatus]) -> Value {
    let (mut found, asked) = (Vec::new(), app.exo.cards.all());
    for extent in [Extent::Whole, Extent::Partial] {
        for model in &catalog.models {
            let others = asked.iter().map(|card| &card.id).filter(|id| is_other_name(id, &model.name));
            for name in [&model.name].into_iter().chain(others) {
                let copies = model.copies.iter().filter(|copy| copy.extent == extent);
                found.extend(copies.map(|copy| (&copy.node, name, at_rest(copy, model.bytes))));
            }
        }
        if extent == Extent::Whole {
            found.extend(transfers.iter().map(|download| (&download.node, &download.model, transfer(download))));
        }
    }
    found.sort_by_key(|&(node, model, _)| (model, node));
    found.dedup_by_key(|&mut (node, model, _)| (model, node));

    let (mut lists, mut card) = (nodes.iter().map(|node| (&node.id, json!([]))).collect::<Value>(), Card::default());
    for (name, model, (tag, mut inner)) in found {
        if card.id != *model {
            card = app.known_card(model).await;
        }
        for node in nodes.iter().filter(|node| node.name == *name) {
            (inner["nodeId"], inner["modelDirectory"]) = (node.id.as_str().into(), "".into());
            inner["shardMetadata"] = shard(&card, false, [0, 1], None);
            lists[&node.id].as_array_mut().into_iter().for_each(|list| list.push(json!({tag: inner})));
        }
    }
    lists
}
