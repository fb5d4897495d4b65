//! Downloading and deleting models, as Ollama's clients ask for it.

use super::models::read_name;
use crate::fields::Field;
use crate::models::untagged;
use crate::{ApiError, App, body};
use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use pyrosome_cluster::{DownloadState, Error};
use pyrosome_store::{Location, ModelName, Shorthand};
use serde_json::{Value, json};
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::timeout;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub(super) fn read_pull(app: &App, body: &Field) -> Result<(String, bool), ApiError> {
    Ok((read_name(app, body)?, !body.get("stream").is_false()?))
}

/// What a name stands for among the files.
async fn model_of(app: &App, name: &str) -> Result<ModelName, ApiError> {
    app.node.model_named(untagged(name)).await.map_err(ApiError::from)
}

/// The lines of a pull that is under way.
struct Pull {
    app: App,
    model: String,
    work: BoxFuture<'static, Result<(), Error>>,
    /// Known once the download has begun.
    total_bytes: u64,
}

impl Pull {
    /// Clients keep one bar for each digest, and a model here is one download.
    fn progress(&self, done_bytes: u64) -> Value {
        let digest = format!("sha256:{}", super::models::digest_of(&self.model));
        json!({"status": format!("pulling {}", self.model), "digest": digest, "total": self.total_bytes, "completed": done_bytes})
    }

    async fn next_lines(mut self) -> (Vec<Value>, Option<Self>) {
        match timeout(PROGRESS_INTERVAL, &mut self.work).await {
            Ok(Ok(())) => {
                let whole = (self.total_bytes > 0).then(|| self.progress(self.total_bytes));
                (whole.into_iter().chain([success()]).collect(), None)
            }
            Ok(Err(error)) => {
                let error = ApiError::from(error);
                self.app.entry.note_error(&error);
                (vec![error.ollama_body()], None)
            }
            Err(_) => {
                let mut downloads = self.app.node.downloads().into_iter().filter(|one| one.total_bytes > 0);
                let own = downloads
                    .find(|one| one.state != DownloadState::Failed && one.model.eq_ignore_ascii_case(&self.model));
                self.total_bytes = own.as_ref().map_or(self.total_bytes, |own| own.total_bytes);
                (vec![own.map_or_else(waiting, |own| self.progress(own.done_bytes))], Some(self))
            }
        }
    }
}

fn waiting() -> Value {
    json!({"status": "pulling manifest"})
}

fn success() -> Value {
    json!({"status": "success"})
}

fn json_lines(lines: impl futures_util::Stream<Item = Value> + Send + 'static) -> Response {
    let body = Body::from_stream(lines.map(|line| Ok::<_, Infallible>(format!("{line}\n"))));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response()
}

/// A client that leaves stops the download, and what has arrived is kept.
pub(super) async fn pull(app: App, (name, streams): (String, bool)) -> Result<Response, ApiError> {
    let is_here = app.node.card(untagged(&name)).await.is_ok();
    let model = match model_of(&app, &name).await {
        Ok(model @ ModelName::Hub { .. }) if !is_here && Shorthand::of(&model).is_none() => model,
        Ok(model) if !is_here && Shorthand::of(&model).is_some() => {
            let options = app.node.named_model(&name).map(|named| named.options).unwrap_or_default();
            app.node.resolve(&model, &options, true).await?.model
        }
        // `codex --oss` pulls any name that is not listed letter for letter, and stops if that fails.
        _ => {
            let status = format!("nothing is downloaded: {} answers to this name", app.card(&name).await?.name);
            let lines = [json!({"status": status}), success()];
            return Ok(if streams { json_lines(stream::iter(lines)) } else { Json(success()).into_response() });
        }
    };
    let (node, name) = (app.node.clone(), model.to_string());
    let work = async move { node.download(&model).await }.boxed();
    if !streams {
        return Ok(work.await.map(|()| Json(success()).into_response())?);
    }
    let pull = Pull { app, model: name, work, total_bytes: 0 };
    let rest = stream::unfold(Some(pull), |pull| async move { Some(pull?.next_lines().await) });
    Ok(json_lines(stream::iter([waiting()]).chain(rest.flat_map(stream::iter))))
}

/// An instance that is not pinned goes with its files, as in Ollama.
pub(super) async fn delete(State(app): State<App>, request: Request) -> Result<(), ApiError> {
    let reader = app.clone();
    let name = body::read(request, move |body: Value| read_name(&reader, &Field::root(&body)?)).await?;
    let model = model_of(&app, &name).await?;
    let text = model.to_string();
    if let Some(named) = app.node.named_model(&name).filter(|named| !named.is_called(&text)) {
        let message = format!("{} is a name in config.toml; remove it there, or delete its model, {text}", named.name);
        return Err(ApiError::new(StatusCode::CONFLICT, "named_model", message));
    }
    let removal = match app.node.remove_model(&model, &[]).await {
        Err(Error::FilesInUse(user)) if may_unload(&app, &user).await => {
            app.node.unload(&user).await?;
            app.node.remove_model(&model, &[]).await
        }
        removal => removal,
    };
    Ok(removal.map(drop)?)
}

/// Not if the deletion would be refused anyway, because the files are not Pyrosome's.
async fn may_unload(app: &App, model: &str) -> bool {
    let is_unpinned = app.node.status().await.instances.iter().any(|one| one.model == model && !one.pinned);
    let repository = |name: &str| ModelName::as_listed(name).ok().map(|name| name.untagged().to_lowercase());
    let listed = app
        .node
        .catalog()
        .await
        .models
        .into_iter()
        .filter(|one| one.loaded && repository(&one.name) == repository(model));
    is_unpinned && listed.flat_map(|one| one.copies).any(|copy| copy.location == Location::Store)
}
