//! The routes behind `models`, `pull` and `rm`.

use crate::manage::model_name;
use crate::routes::Routes;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use pyrosome_cluster::{Catalog, Removal};
use pyrosome_store::ModelName;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize, JsonSchema)]
struct FilesRequest {
    model: String,
    /// Names or ids of nodes.
    #[serde(default)]
    on: Vec<String>,
    /// For a pull: answer at once.
    #[serde(default)]
    background: bool,
}

impl FilesRequest {
    /// Here a path only names the store's own copy, so it takes no proof.
    fn listed(&self) -> Result<ModelName, ApiError> {
        ModelName::as_listed(&self.model).map_err(ApiError::invalid)
    }
}

pub(crate) fn routes(routes: &mut Routes) {
    routes
        .get("/v1/cluster/files", list, "The model files and the disk of each node")
        .post_typed("/v1/cluster/pull", pull, "Gets a whole model onto this node, or onto those in `on`")
        .post_typed("/v1/cluster/cancel", cancel, "Stops a model's downloads, and keeps what has arrived")
        .post_typed("/v1/cluster/remove", remove, "Deletes what Pyrosome has downloaded of a model");
}

async fn list(State(app): State<App>) -> Json<Catalog> {
    Json(app.node.catalog().await)
}

async fn pull(app: App, headers: HeaderMap, request: FilesRequest) -> Result<Json<Value>, ApiError> {
    let model = model_name(&app, &headers, &request.model)?;
    match request.background {
        true => app.node.start_pull(&model, &request.on).await?,
        false => app.or_nearest(app.node.pull(&model, &request.on).await).await?,
    }
    Ok(Json(json!({"model": model.to_string(), "state": if request.background { "started" } else { "whole" }})))
}

async fn cancel(app: App, _: HeaderMap, request: FilesRequest) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"cancelled": app.node.cancel_download(&request.listed()?, &request.on).await?})))
}

async fn remove(app: App, _: HeaderMap, request: FilesRequest) -> Result<Json<Removal>, ApiError> {
    Ok(Json(app.node.remove_model(&request.listed()?, &request.on).await?))
}
