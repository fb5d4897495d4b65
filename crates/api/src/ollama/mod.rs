//! Ollama's dialect.

mod embed;
mod files;
mod models;
mod request;
mod response;

use crate::answer::complete;
use crate::fields::Field;
use crate::models::untagged;
use crate::request::{CHAT_EXAMPLE, GenerateRequest, INPUT_EXAMPLE, PROMPT_EXAMPLE, model_name};
use crate::routes::Routes;
use crate::{ApiError, App};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use pyrosome_cluster::{Demand, Error, KeepAlive};
use response::{Lines, Route};
use serde_json::json;
use std::time::Duration;

/// The Ollama release whose interface this follows. Clients turn features on by it, and some parse only `x.y.z`.
/// `codex --oss` needs at least this one.
const VERSION: &str = "0.13.4";
const MODEL_EXAMPLE: &str = r#"{"model": "owner/model"}"#;

/// One without a prompt loads or unloads its model.
enum OllamaRequest {
    Generate(Box<GenerateRequest>),
    Load(String, Demand),
    Unload(String),
}

pub(crate) fn routes(routes: &mut Routes) {
    let read_chat = |app: &App, body: &Field| read(app, body, Route::Chat);
    let read_generate = |app: &App, body: &Field| read(app, body, Route::Generate);
    for base in ["/api", "/ollama/api"] {
        let path = |route| format!("{base}/{route}");
        routes
            .post(&path("chat"), CHAT_EXAMPLE, read_chat, answer, "Ollama's chat")
            .post(&path("generate"), PROMPT_EXAMPLE, read_generate, answer, "Ollama's completion of one prompt")
            .post(&path("embed"), INPUT_EXAMPLE, embed::read_several, embed::several, "Ollama's embeddings")
            .post(&path("embeddings"), PROMPT_EXAMPLE, embed::read_one, embed::one, "Ollama's older embedding")
            .post(&path("show"), MODEL_EXAMPLE, models::read_name, models::show, "A model's details and template")
            .get(&path("tags"), models::tags, "Every name that a request may use")
            .get(&path("ps"), models::running, "The models that are loaded")
            .get(&path("version"), async || Json(json!({"version": VERSION})), "The Ollama release that this follows")
            .post(&path("pull"), MODEL_EXAMPLE, files::read_pull, files::pull, "Downloads a model, with its progress")
            .delete(&path("delete"), files::delete, "Deletes what was downloaded of the `model` in its body");
        for route in ["push", "create", "copy"] {
            routes.post_without_body(&path(route), refuse_modelfiles, "Refused: config.toml names models");
        }
    }
    for path in ["/ollama", "/ollama/"] {
        routes.get(path, async || "Ollama is running", "The words by which clients know an Ollama server");
    }
}

async fn refuse_modelfiles() -> ApiError {
    let message = "Ollama's registry and Modelfiles are not supported; give a model a name and settings in config.toml";
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "not_supported", message)
}

fn read(app: &App, body: &Field, route: Route) -> Result<(OllamaRequest, Route), ApiError> {
    body.refuse(&["template", "context"])?;
    let (prompt, others): (&[&str], &[&str]) = match route {
        Route::Chat => (&["messages"], &["images", "suffix"]),
        Route::Generate => (&["prompt", "images", "suffix"], &[]),
    };
    body.refuse(others)?;
    if prompt.iter().any(|name| body.get(name).is_used()) {
        return Ok((OllamaRequest::Generate(request::read(app, body, route)?.into()), route));
    }
    let (model, demand) = (model_name(body)?, request::demand(body)?);
    let unloads = demand.keep_alive == Some(KeepAlive::For(Duration::ZERO));
    Ok((if unloads { OllamaRequest::Unload(model) } else { OllamaRequest::Load(model, demand) }, route))
}

async fn answer(app: App, (request, route): (OllamaRequest, Route)) -> Result<Response, ApiError> {
    let (model, reason) = match request {
        OllamaRequest::Generate(request) => {
            let lines = Lines::new(&request.model, route);
            return complete(app, (*request, lines)).await;
        }
        OllamaRequest::Load(model, demand) => (app.open(&model, demand).await?.0, "load"),
        OllamaRequest::Unload(model) => {
            // A mistyped name must not unload the default model, nor seem to.
            let model = app.name_or_default(&model)?;
            match app.node.unload(untagged(&model)).await {
                Err(Error::NotLoaded(_)) => _ = app.node.card(untagged(&model)).await?,
                result => result?,
            }
            (model, "unload")
        }
    };
    Ok(Json(Lines::new(&model, route).done(reason)).into_response())
}
