//! The routes behind `status`, `logs`, `plan`, `load`, `unload` and `bench`.

use crate::bench::bench;
use crate::guard::is_secret;
use crate::routes::Routes;
use crate::{ApiError, App, Preview};
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use pyrosome_checkpoint::Model;
use pyrosome_cluster::{CommBench, InstanceStatus, Inventories, Options, Status};
use pyrosome_store::ModelName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Carries the proof that lets the command line load a model by its path.
pub const OWNER_HEADER: &str = "x-pyrosome-owner";
const MAX_ALIAS_BYTES: usize = 200;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LoadRequest {
    pub model: String,
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The instance gives way when it is idle and its memory is needed.
    #[serde(default)]
    pub unpinned: bool,
    /// Answer once the instance is listed, and leave its download and loading to the cluster.
    #[serde(default)]
    pub background: bool,
    #[serde(flatten)]
    pub options: Options,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PlanRequest {
    pub model: String,
    /// Stands in for a model that no node has.
    #[serde(default)]
    #[schemars(with = "Option<Value>")]
    pub description: Option<Model>,
    #[serde(flatten)]
    pub options: Options,
}

#[derive(Deserialize)]
pub(crate) struct LogQuery {
    node: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct UnloadRequest {
    model: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CommBenchRequest {
    #[serde(default)]
    pub tokens: Option<Vec<usize>>,
    #[serde(flatten)]
    pub options: Options,
}

pub(crate) fn routes(routes: &mut Routes) {
    routes
        .get("/v1/cluster", status, "Nodes, links and instances")
        .get("/v1/cluster/inventory", inventory, "What each node read on its host")
        .get("/v1/cluster/logs", logs, "The log of this node, or of the one that `?node=` names")
        .post_typed("/v1/cluster/plan", plan, "Ranks the placements of a model")
        .post_typed("/v1/cluster/load", load, "Loads a model, and answers once it is ready or has failed")
        .post_typed("/v1/cluster/unload", unload, "Removes an instance")
        .post_typed("/v1/cluster/bench", bench, "Times prefill and decoding")
        .post_typed("/v1/cluster/bench/comm", bench_comm, "Times collectives and dispatch");
}

pub(crate) async fn status(State(app): State<App>) -> Json<Status> {
    Json(app.node.status().await)
}

pub(crate) async fn inventory(State(app): State<App>) -> Json<Inventories> {
    Json(app.node.inventories().await)
}

pub(crate) async fn logs(
    State(app): State<App>,
    query: Result<Query<LogQuery>, QueryRejection>,
) -> Result<Json<Value>, ApiError> {
    let node = query.map_err(ApiError::invalid)?.0.node;
    Ok(Json(json!({"lines": app.node.log(node.as_deref()).await?})))
}

pub(crate) fn model_name(app: &App, headers: &HeaderMap, text: &str) -> Result<ModelName, ApiError> {
    let proof = headers.get(OWNER_HEADER).zip(app.access.owner_proof.as_ref());
    if !text.starts_with('/') {
        ModelName::parse(text).map_err(ApiError::invalid)
    } else if proof.is_some_and(|(offered, secret)| is_secret(offered.as_bytes(), secret)) {
        ModelName::from_command_line(text).map_err(ApiError::invalid)
    } else {
        let message = "a path can be used only from a command line that has this node's cluster key; \
                       set PYROSOME_HOME or PYROSOME_CLUSTER_KEY as for the node, or put the model in a --models-dir";
        Err(ApiError::new(StatusCode::FORBIDDEN, "path_refused", message))
    }
}

pub(crate) async fn plan(app: App, headers: HeaderMap, request: PlanRequest) -> Result<Json<Preview>, ApiError> {
    request.options.draft.as_ref().map(|draft| model_name(&app, &headers, draft)).transpose()?;
    let (model, options) = app.target(&headers, &request.model, request.options)?;
    Ok(Json(app.preview(&model, request.description, &options).await?))
}

pub(crate) async fn load(app: App, headers: HeaderMap, request: LoadRequest) -> Result<Json<InstanceStatus>, ApiError> {
    let model = model_name(&app, &headers, &request.model)?;
    request.options.draft.as_ref().map(|draft| model_name(&app, &headers, draft)).transpose()?;
    let aliases: Vec<String> = request.aliases.iter().map(|alias| alias.trim().to_owned()).collect();
    if aliases.iter().any(|alias| alias.is_empty() || alias.len() > MAX_ALIAS_BYTES || alias.contains(char::is_control))
    {
        return Err(ApiError::invalid(format!("an alias must be one line of 1 to {MAX_ALIAS_BYTES} bytes")));
    }
    if request.background {
        if request.unpinned || !aliases.is_empty() {
            return Err(ApiError::invalid(
                "a load in the background is pinned and has no alias; add one with a second load",
            ));
        }
        return Ok(Json(app.or_nearest(app.node.start_load(model, request.options, None).await).await?));
    }
    Ok(Json(match request.unpinned {
        true if !aliases.is_empty() => return Err(ApiError::invalid("only a pinned instance can have an alias")),
        true => app.or_nearest(app.node.load_unpinned(model, request.options).await).await?,
        false => app.or_nearest(app.node.load(model, request.options, aliases).await).await?,
    }))
}

pub(crate) async fn unload(app: App, _: HeaderMap, request: UnloadRequest) -> Result<Json<Value>, ApiError> {
    app.node.unload(&request.model).await?;
    Ok(Json(json!({"unloaded": request.model})))
}

pub(crate) async fn bench_comm(app: App, _: HeaderMap, request: CommBenchRequest) -> Result<Json<CommBench>, ApiError> {
    Ok(Json(app.node.bench_comm(&request.options, request.tokens).await?))
}
