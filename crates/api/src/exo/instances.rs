//! Starting, reading, awaiting and removing instances.

use super::shapes::{Instance, in_snake_case, read_instance};
use super::{Pairs, model_name, new_id, not_found, query_as_body, refusal};
use crate::fields::{Field, quoted};
use crate::{ApiError, App};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use pyrosome_cluster::{Deployment, Options};
use pyrosome_store::ModelName;
use serde_json::{Value, json};
use std::convert::Infallible;
use std::time::Duration;

pub(super) const EXAMPLE: &str = r#"{"instance": {"MlxRingInstance": {"instanceId": "ID", "shardAssignments": {
    "modelId": "owner/model", "nodeToRunner": {"NODE": "RUNNER"},
    "runnerToShard": {"RUNNER": {"PipelineShardMetadata": {"deviceRank": 0}}}}}}}"#;
const MAX_ID_BYTES: usize = 100;
const MAX_WAIT_SECONDS: f32 = 300.0;
const POLL: Duration = Duration::from_millis(250);
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const RECEIVED: &str = "Command received.";

impl App {
    pub(super) async fn instance_json(&self, deployment: &Deployment) -> Value {
        Instance::deployed(deployment).json(&self.known_card(&deployment.status.model).await)
    }

    async fn deployment(&self, id: Result<Path<String>, PathRejection>) -> Result<Deployment, ApiError> {
        let Path(id) = id.map_err(ApiError::invalid)?;
        let found = self.node.deployments().await.into_iter().find(|one| one.status.id == id);
        found.ok_or_else(|| not_found(format!("there is no instance {}; /state/instances lists them", quoted(&id))))
    }
}

/// Answers once the instance is in the state, and before it has loaded.
pub(super) async fn create(
    app: App,
    (model, options, id): (ModelName, Options, String),
) -> Result<Json<Value>, ApiError> {
    app.node.start_load(model.clone(), options, Some(id)).await.map_err(refusal)?;
    let card = app.known_card(&model.to_string()).await;
    Ok(Json(json!({"message": RECEIVED, "command_id": new_id(), "model_card": card.json()})))
}

pub(super) fn read(_: &App, body: &Field) -> Result<(ModelName, Options, String), ApiError> {
    let (id, model, options) = read_instance(&body.get("instance"))?;
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if !is_plain || !(1..=MAX_ID_BYTES).contains(&id.len()) || ["previews", "placement", "await"].contains(&id) {
        let message =
            format!("instanceId must be 1 to {MAX_ID_BYTES} letters, digits, - and _, and not a route's name");
        return Err(ApiError::invalid(message));
    }
    Ok((model_name(model)?, options, id.to_owned()))
}

pub(super) async fn get(
    State(app): State<App>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(app.instance_json(&app.deployment(id).await?).await))
}

pub(super) async fn delete(
    State(app): State<App>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let status = app.deployment(id).await?.status;
    app.node.unload(&status.model).await?;
    Ok(Json(json!({"message": RECEIVED, "command_id": new_id(), "instance_id": status.id})))
}

/// A timeout of 0 waits for as long as the client does.
pub(super) async fn wait(State(app): State<App>, query: Pairs) -> Result<impl IntoResponse, ApiError> {
    let query = query_as_body(query, &["timeout_seconds"])?;
    let query = Field::root(&query)?;
    let model = model_name(query.get("model_id").required_text()?)?.to_string();
    let seconds = query.get("timeout_seconds").number(0.0..=MAX_WAIT_SECONDS)?.filter(|&seconds| seconds > 0.0);
    let deadline = seconds.map(|seconds| tokio::time::Instant::now() + Duration::from_secs_f32(seconds));
    let outcome = async move {
        loop {
            let all = app.node.deployments().await;
            if let Some(found) = all.iter().find(|one| one.status.model.eq_ignore_ascii_case(&model)) {
                return json!({"type": "ready", "instance": in_snake_case(app.instance_json(found).await, false)});
            }
            if deadline.is_some_and(|deadline| tokio::time::Instant::now() >= deadline) {
                return json!({"type": "timeout", "message": format!("No instance found for model {model}")});
            }
            tokio::time::sleep(POLL).await;
        }
    };
    let outcome = stream::once(outcome).map(|outcome| Event::default().data(outcome.to_string()));
    let events = stream::iter([Event::default().comment("keep-alive")]).chain(outcome).map(Ok::<_, Infallible>);
    Ok(Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive")))
}
