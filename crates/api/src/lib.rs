//! The HTTP interface of a node: each dialect to one validated request, and back.

mod answer;
mod anthropic;
mod bench;
mod body;
mod browse;
mod bulk;
mod connection;
mod constraint;
mod content;
mod dashboard;
mod embed;
mod error;
mod exo;
mod fields;
mod files;
mod guard;
mod images;
mod infill;
mod intake;
mod listener;
mod manage;
mod messages;
mod metrics;
mod models;
mod ollama;
mod openai;
mod preview;
mod props;
mod request;
mod request_log;
mod rerank;
mod routes;
mod scan;
mod templates;
mod tenant;
mod time;
mod tokenize;
mod tool_set;

pub use bench::{BenchRequest, BenchResult};
pub use browse::{DEFAULT_SEARCH_RESULTS, MAX_SEARCH_RESULTS, ModelRequest, Resolved};
pub use guard::Access;
pub use listener::listen;
pub use manage::{CommBenchRequest, LoadRequest, OWNER_HEADER, PlanRequest};
pub use preview::{Preview, PreviewNode, PreviewPlan};
pub use request_log::REQUEST_LOG;

use axum::http::StatusCode;
use axum::{Json, middleware};
use error::ApiError;
use pyrosome_cluster::Node;
use routes::Routes;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::net::TcpListener;

#[derive(Clone)]
struct App {
    node: Node,
    access: Arc<Access>,
    default_model: Option<Arc<models::DefaultModel>>,
    templates: templates::Templates,
    images: Arc<images::Images>,
    responses: openai::Store,
    tenant: tenant::Tenant,
    metrics: Arc<metrics::Metrics>,
    exo: Arc<exo::Exo>,
    entry: request_log::Entry,
}

/// Answers requests for as long as it is polled. `default_model` answers for names that no node has.
pub async fn serve(listener: TcpListener, node: Node, access: Access, default_model: Option<String>) {
    let app = App {
        node,
        access: Arc::new(access),
        default_model: default_model.map(|name| Arc::new(models::DefaultModel::new(name))),
        templates: Default::default(),
        images: Arc::default(),
        responses: Default::default(),
        tenant: Default::default(),
        metrics: Arc::new(metrics::Metrics::new()),
        exo: Arc::default(),
        entry: Default::default(),
    };
    let mut routes = Routes::default();
    routes.get("/health", async || Json(serde_json::json!({"status": "ok"})), "Whether this node is alive");
    routes.get("/metrics", metrics::scrape, "Metrics for Prometheus");
    openai::routes(&mut routes);
    anthropic::routes(&mut routes);
    ollama::routes(&mut routes);
    tokenize::routes(&mut routes);
    rerank::routes(&mut routes);
    infill::routes(&mut routes);
    props::routes(&mut routes);
    manage::routes(&mut routes);
    files::routes(&mut routes);
    browse::routes(&mut routes);
    exo::routes(&mut routes);
    dashboard::routes(&mut routes);
    let router = routes
        .finish()
        .layer(middleware::from_fn_with_state(intake::Intake::new(), intake::receive))
        .layer(middleware::from_fn_with_state(app.clone(), guard::check))
        .layer(middleware::from_fn(request_log::record))
        .layer(middleware::from_fn(error::translate))
        .layer(middleware::from_fn_with_state(app.clone(), metrics::count_response));
    let router = tenant::route_by_key(router, &app);
    tokio::join!(listener::accept(listener, router), app.templates.drop_idle(), app.images.drop_idle());
}

/// Runs long work on another thread, since one thread passes on the tokens of every answer.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let message = "the node failed on this request; `pyrosome logs` may show why";
    let crashed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", message);
    tokio::task::spawn_blocking(work).await.map_err(crashed)?
}

/// Locks shared state that stays consistent even if a holder panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
