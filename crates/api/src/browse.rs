//! The routes behind `list`, `search` and `show`, and the one that says what a short name means.

use crate::manage::model_name;
use crate::routes::Routes;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use pyrosome_cluster::{ModelDetails, ModelList, Options, SearchResults};
use pyrosome_store::{ModelName, short_names};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const DEFAULT_SEARCH_RESULTS: usize = 8;
pub const MAX_SEARCH_RESULTS: usize = 50;
const MAX_QUERY_BYTES: usize = 200;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ModelRequest {
    pub model: String,
    #[serde(flatten)]
    pub options: Options,
}

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct Resolved {
    /// The name to load or pull.
    pub model: String,
    /// For the user, if the name was a short one.
    pub note: Option<String>,
}

#[derive(Deserialize)]
struct SearchQuery {
    query: String,
    limit: Option<usize>,
}

pub(crate) fn routes(routes: &mut Routes) {
    routes
        .get("/v1/cluster/models", list, "The models on the nodes' disks, and whether each fits")
        .get("/v1/cluster/short-names", list_short_names, "Every short name, with its repository")
        .get(
            "/v1/cluster/search",
            search,
            "Short names and hub models with the words in `?query=`, and whether each fits",
        )
        .post_typed("/v1/cluster/show", show, "Describes a model, which need not be downloaded")
        .post_typed("/v1/cluster/resolve", resolve, "Settles which quantization a short name means");
}

impl App {
    /// The model and the options that a user means, who may give the name of a named model.
    pub(crate) fn target(
        &self,
        headers: &HeaderMap,
        name: &str,
        options: Options,
    ) -> Result<(ModelName, Options), ApiError> {
        Ok(match self.node.named_model(name) {
            Some(named) => (named.model, options.or(&named.options)),
            None => (model_name(self, headers, name)?, options),
        })
    }
}

async fn list(State(app): State<App>) -> Json<ModelList> {
    Json(app.node.list_models().await)
}

async fn list_short_names() -> Json<Value> {
    Json(
        json!({"short_names": Value::from_iter(short_names().map(|(name, repo)| json!({"name": name, "repository": repo})))}),
    )
}

async fn search(
    State(app): State<App>,
    query: Result<Query<SearchQuery>, QueryRejection>,
) -> Result<Json<SearchResults>, ApiError> {
    let Query(SearchQuery { query, limit }) = query.map_err(ApiError::invalid)?;
    let limit = limit.unwrap_or(DEFAULT_SEARCH_RESULTS);
    if query.len() > MAX_QUERY_BYTES || !query.contains(char::is_alphanumeric) {
        return Err(ApiError::invalid(format!(
            "the query must have a letter or digit, and up to {MAX_QUERY_BYTES} bytes"
        )));
    } else if !(1..=MAX_SEARCH_RESULTS).contains(&limit) {
        return Err(ApiError::invalid(format!("limit must be from 1 to {MAX_SEARCH_RESULTS}")));
    }
    Ok(Json(app.node.search_models(query.trim(), limit).await))
}

async fn show(app: App, headers: HeaderMap, request: ModelRequest) -> Result<Json<ModelDetails>, ApiError> {
    let (model, options) = app.target(&headers, &request.model, request.options)?;
    let is_alias = app.node.named_model(&request.model).is_none() && !matches!(model, ModelName::Path { .. });
    let model = if is_alias { app.node.model_named(&request.model).await? } else { model };
    Ok(Json(app.or_nearest(app.node.show_model(&model, &options).await).await?))
}

async fn resolve(app: App, headers: HeaderMap, request: ModelRequest) -> Result<Json<Resolved>, ApiError> {
    let (model, options) = app.target(&headers, &request.model, request.options)?;
    let resolution = app.node.resolve(&model, &options, true).await?;
    // Only under its own name does a named model get its settings.
    let model =
        if app.node.named_model(&request.model).is_some() { request.model } else { resolution.model.to_string() };
    Ok(Json(Resolved { model, note: resolution.note }))
}
