//! Ollama's dialect.

mod embed;
mod models;
mod request;
mod response;

use crate::answer::{self, respond};
use crate::body::Body;
use crate::fields::Field;
use crate::models::untagged;
use crate::question::{Question, model_name};
use crate::routes::Routes;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use pyrosome_cluster::Error;
pub(crate) use response::{Lines, Route};
use serde_json::{Value, json};

/// The Ollama release whose interface this follows. Clients turn features on by it, and some parse only `x.y.z`.
/// `codex --oss` needs at least this one.
const VERSION: &str = "0.13.4";

pub(crate) fn routes(routes: &mut Routes) {
    for base in ["/api", "/ollama/api"] {
        let path = |route| format!("{base}/{route}");
        routes
            .post(&path("chat"), chat, "OllamaChat", "Ollama's chat")
            .post(&path("generate"), generate, "OllamaGenerate", "Ollama's completion of one prompt")
            .post(&path("embed"), embed::several, "Embeddings", "Ollama's embeddings")
            .post(&path("embeddings"), embed::one, "OllamaGenerate", "Ollama's older embedding of one prompt")
            .post(&path("show"), models::show, "Model", "A model's details, template and capabilities")
            .get(&path("tags"), models::tags, "Every name that a request may use")
            .get(&path("ps"), models::running, "The models that are loaded")
            .get(&path("version"), async || Json(json!({"version": VERSION})), "The Ollama release that this follows")
            .post(&path("pull"), pull, "Model", "Succeeds for a name that already answers, and downloads nothing")
            .delete(&path("delete"), refuse_files, "Refused: the command line manages files");
        for route in ["push", "create", "copy"] {
            routes.post(&path(route), refuse_files, "Model", "Refused: the command line manages files");
        }
    }
    for path in ["/ollama", "/ollama/"] {
        routes.get(path, async || "Ollama is running", "The words by which clients know an Ollama server");
    }
}

async fn refuse_files() -> ApiError {
    let message = "Ollama's registry and Modelfiles are not supported; use `pyrosome pull` and `pyrosome rm`";
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "not_supported", message)
}

/// `codex --oss` pulls any name that is not listed letter for letter, and stops if that fails.
async fn pull(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    let body = Field::root(&body)?;
    let name = body.get("model").or(body.get("name")).required_text()?;
    let Ok(card) = app.card(name).await else { return Err(refuse_files().await) };
    let success = json!({"status": "success"});
    if body.get("stream").flag()? == Some(false) {
        return Ok(Json(success).into_response());
    }
    let status = json!({"status": format!("nothing is downloaded: {} answers to this name", card.name)});
    Ok(([("content-type", "application/x-ndjson")], format!("{status}\n{success}\n")).into_response())
}

/// The question, how to write its answer, and whether that streams.
pub(crate) fn read(body: Value, route: Route) -> Result<(Question, Lines, bool), ApiError> {
    let body = Field::root(&body)?;
    let question = request::question(&body, route)?;
    let lines = Lines::new(&question.model, route);
    Ok((question, lines, body.get("stream").flag()?.unwrap_or(true)))
}

async fn chat(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    answer(app, body, Route::Chat).await
}

async fn generate(State(app): State<App>, Body(body): Body<Value>) -> Result<Response, ApiError> {
    answer(app, body, Route::Generate).await
}

async fn answer(app: App, body: Value, route: Route) -> Result<Response, ApiError> {
    let fields = Field::root(&body)?;
    fields.refuse(&["images", "suffix", "template", "context"])?;
    if !fields.get(if route == Route::Chat { "messages" } else { "prompt" }).is_used() {
        return Ok(Json(load_or_unload(&app, &fields, route).await?).into_response());
    }
    let (question, lines, streams) = read(body, route)?;
    respond(answer::ask(&app, question), lines, streams).await
}

/// What a request without a prompt means.
async fn load_or_unload(app: &App, body: &Field<'_>, route: Route) -> Result<Value, ApiError> {
    let (model, keep_alive) = (model_name(body)?, body.get("keep_alive").value);
    let number = |text: &str| text.trim().trim_end_matches(char::is_alphabetic).parse().ok();
    if keep_alive.as_f64().or_else(|| number(keep_alive.as_str()?)) != Some(0.0) {
        let (model, _) = app.open(&model).await?;
        return Ok(Lines::new(&model, route).done("load"));
    }
    // A mistyped name must not unload the default model, nor seem to.
    let model = app.name_or_default(&model)?;
    match app.node.unload(untagged(&model)).await {
        Err(Error::NotLoaded(_)) => _ = app.node.card(untagged(&model)).await?,
        result => result?,
    }
    Ok(Lines::new(&model, route).done("unload"))
}
