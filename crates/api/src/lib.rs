//! The HTTP interface of a node: each dialect to one validated request, and back.

mod answer;
mod body;
mod connections;
mod error;
mod guard;
mod manage;
mod openai;
mod preview;

pub use guard::Access;
pub use manage::{BenchRequest, BenchResult, CommBenchRequest, LoadRequest, OWNER_HEADER, PlanRequest};
pub use preview::{Preview, PreviewNode, PreviewPlan};

use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use error::ApiError;
use pyrosome_cluster::Node;
use std::sync::Arc;
use tokio::net::TcpListener;

#[derive(Clone)]
struct App {
    node: Node,
    access: Arc<Access>,
}

/// Answers requests for as long as it is polled.
pub async fn serve(listener: TcpListener, node: Node, access: Access) {
    let app = App { node, access: Arc::new(access) };
    let router = Router::new()
        .route("/health", get(async || Json(serde_json::json!({"status": "ok"}))))
        .route("/v1/models", get(openai::models))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/cluster", get(manage::status))
        .route("/v1/cluster/inventory", get(manage::inventory))
        .route("/v1/cluster/logs", get(manage::logs))
        .route("/v1/cluster/plan", post(manage::plan))
        .route("/v1/cluster/load", post(manage::load))
        .route("/v1/cluster/unload", post(manage::unload))
        .route("/v1/cluster/bench", post(manage::bench))
        .route("/v1/cluster/bench/comm", post(manage::bench_comm))
        .fallback(async || ApiError::no_route())
        .method_not_allowed_fallback(async || ApiError::wrong_method())
        .layer(middleware::from_fn_with_state(app.clone(), guard::check))
        .with_state(app);
    connections::accept(listener, router).await;
}
