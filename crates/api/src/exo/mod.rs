//! exo's management routes, translated to what a node does anyway.

mod bench;
mod cancel;
mod card;
mod downloads;
mod instances;
mod models;
mod placement;
mod shapes;
mod state;

pub(crate) use models::extend_entry;

use crate::request::{CHAT_EXAMPLE, random};
use crate::routes::Routes;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use pyrosome_store::ModelName;
use serde_json::{Value, json};

/// The paths under which only exo's clients ask.
const PREFIXES: [&str; 8] =
    ["/state", "/instance", "/place_instance", "/download/", "/bench/", "/models/", "/node_id", "/v1/cancel/"];
const MODEL_EXAMPLE: &str = r#"{"model_id": "owner/model"}"#;

/// What this node remembers for exo's clients, until it stops.
#[derive(Default)]
pub(crate) struct Exo {
    cards: card::Remembered,
    pub running: cancel::Running,
}

pub(crate) fn routes(routes: &mut Routes) {
    let node_id = async |State(app): State<App>| Json(json!(app.node.id()));
    routes
        .get("/node_id", node_id, "exo: this node's id")
        .get("/state", state::whole, "exo: the cluster's state")
        .get("/state/{*path}", state::part, "exo: a part of the state, by keys and indices")
        .get("/models", models::list, "The models, with those added for exo unless `?status=downloaded`")
        .get("/models/search", models::search, "exo: searches the hub for `?query=`")
        .post("/models/add", MODEL_EXAMPLE, models::read, models::add, "exo: lists a model of the hub")
        .delete("/models/custom/{*model}", models::forget, "exo: stops listing an added model")
        .get("/instance/previews", placement::previews, "exo: the placements of `?model_id=`")
        .get("/instance/placement", placement::one, "exo: one placement of `?model_id=`")
        .post("/place_instance", MODEL_EXAMPLE, placement::read, placement::place, "exo: places and starts a model")
        .post("/instance", instances::EXAMPLE, instances::read, instances::create, "exo: starts a previewed placement")
        .get("/instance/await", instances::wait, "exo: waits until `?model_id=` has an instance")
        .get("/instance/{id}", instances::get, "exo: one instance")
        .delete("/instance/{id}", instances::delete, "exo: removes an instance")
        .post("/download/start", downloads::START, downloads::read_start, downloads::start, "exo: pulls to a node")
        .post("/download/cancel", downloads::CANCEL, downloads::read, downloads::cancel, "exo: stops that")
        .delete("/download/{node}/{*model}", downloads::delete, "exo: removes a node's download")
        .post("/bench/chat/completions", CHAT_EXAMPLE, bench::read, bench::create, "exo: a chat with its speeds")
        .post_without_body("/v1/cancel/{id}", cancel::cancel, "exo: ends the chat completion with this id")
        .get("/v1/feature-flags", async || Json(json!({"disaggregation": false})), "exo: optional features");

    let no_images = async || absent("Pyrosome runs only text models; use another server for images");
    for path in ["/v1/images/generations", "/v1/images/edits", "/bench/images/generations", "/bench/images/edits"] {
        routes.post_without_body(path, no_images, "Not implemented");
    }
    let no_events = async || absent("Pyrosome keeps no log of events; poll /state, or read /v1/cluster/logs");
    let no_traces = async || absent("Pyrosome keeps no traces; /v1/cluster shows where each rank's time goes");
    routes
        .get("/images", no_images, "Not implemented")
        .get("/images/{id}", no_images, "Not implemented")
        .get("/events", no_events, "Not implemented")
        .get("/v1/traces", no_traces, "Not implemented");
}

fn absent(message: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "not_implemented", message)
}

fn not_found(message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

pub(crate) fn owns(path: &str) -> bool {
    PREFIXES.iter().any(|prefix| path.starts_with(prefix))
}

pub(crate) fn error_body(error: &ApiError) -> Value {
    let mut body = error.body();
    body["error"]["type"] = error.status.canonical_reason().into();
    body["error"]["code"] = error.status.as_u16().into();
    body
}

/// exo answers 400 for a model that it cannot find, read or place.
fn refusal(error: pyrosome_cluster::Error) -> ApiError {
    let mut error = ApiError::from(error);
    if matches!(error.status, StatusCode::NOT_FOUND | StatusCode::UNPROCESSABLE_ENTITY) {
        error.status = StatusCode::BAD_REQUEST;
    }
    error
}

/// For instances and commands, in the form of a UUID as exo's are.
fn new_id() -> String {
    let digits = format!("{:016x}{:016x}", random(), random());
    format!("{}-{}-4{}-8{}-{}", &digits[..8], &digits[8..12], &digits[13..16], &digits[17..20], &digits[20..])
}

fn model_name(text: &str) -> Result<ModelName, ApiError> {
    ModelName::parse(text).map_err(ApiError::invalid)
}

type Pairs = Result<Query<Vec<(String, String)>>, QueryRejection>;

/// A query as a body would have it, with lists for the names that are repeated and numbers for `numeric`.
fn query_as_body(pairs: Pairs, numeric: &[&str]) -> Result<Value, ApiError> {
    let mut body = json!({});
    for (name, text) in pairs.map_err(ApiError::invalid)?.0 {
        let number = text.trim().parse::<f64>().ok().filter(|number| number.is_finite() && numeric.contains(&&*name));
        let value = number.map_or_else(|| text.into(), Value::from);
        match &mut body[&name] {
            Value::Array(items) => items.push(value),
            slot @ Value::Null => *slot = value,
            slot => *slot = json!([slot.take(), value]),
        }
    }
    Ok(body)
}
