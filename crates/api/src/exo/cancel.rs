//! Ending a chat completion by its id, from another connection.

use super::not_found;
use crate::answer::Answer;
use crate::fields::quoted;
use crate::{ApiError, App, lock};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Mutex;

/// By id. Each is closed once its answer is dropped.
#[derive(Default)]
pub(crate) struct Running(Mutex<BTreeMap<String, tokio::sync::oneshot::Sender<()>>>);

impl Running {
    /// The same answer, which fails if it is cancelled.
    pub fn watch(&self, id: &str, answer: Answer) -> Answer {
        let ((cancel, cancelled), mut all) = (tokio::sync::oneshot::channel(), lock(&self.0));
        all.retain(|_, cancel| !cancel.is_closed());
        all.insert(id.to_owned(), cancel);
        let error =
            |_| Err(ApiError::new(StatusCode::CONFLICT, "cancelled", "a client cancelled it through /v1/cancel"));
        stream::select(answer, stream::once(cancelled).map(error)).boxed()
    }
}

pub(super) async fn cancel(
    State(app): State<App>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(ApiError::invalid)?;
    match lock(&app.exo.running.0).remove(&id).map(|cancel| cancel.send(())) {
        Some(Ok(())) => Ok(Json(json!({"message": "Command cancelled.", "command_id": id}))),
        _ => Err(not_found(format!(
            "this node is not answering {}; give the id of a running chat completion",
            quoted(&id)
        ))),
    }
}
