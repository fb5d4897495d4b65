//! An answer as an HTTP response in some dialect, whole or streamed.

use super::{Answer, Chunk, Ending, Reply, Update};
use crate::ApiError;
use axum::Json;
use axum::body::Body;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use pyrosome_engine::Sampling;
use serde_json::{Value, json};
use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};

/// A stream's status waits this long for the request to be admitted, so that a refusal can have its own. After that
/// the stream begins, to keep the client waiting for a long load.
const STATUS_PATIENCE: Duration = Duration::from_secs(10);
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    ServerSentEvents,
    JsonLines,
}

/// The next bytes of a stream.
pub(crate) struct Frames {
    format: Format,
    text: String,
}

/// How one specification writes an answer.
pub(crate) trait Dialect: Send + 'static {
    const FORMAT: Format = Format::ServerSentEvents;

    /// Another model answers than the request named.
    fn set_model(&mut self, name: String);

    fn set_sampling(&mut self, _: &Sampling) {}

    /// The body of an answer that is not streamed.
    fn whole(&mut self, reply: &Reply, ending: &Ending) -> Value;

    fn begin(&mut self, _: &mut Frames) {}

    /// `reply` includes the chunk.
    fn advance(&mut self, reply: &Reply, chunk: &Chunk, frames: &mut Frames);

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames);

    /// Ends the stream in a way that no client takes for a normal stop.
    fn fail(&mut self, error: &ApiError, frames: &mut Frames);

    fn keep_alive(&mut self, _: &Reply, frames: &mut Frames) {
        frames.comment("keep-alive");
    }
}

impl Frames {
    /// `data` is one line.
    pub fn data(&mut self, data: impl Display) {
        let _ = match self.format {
            Format::ServerSentEvents => writeln!(self.text, "data: {data}\n"),
            Format::JsonLines => writeln!(self.text, "{data}"),
        };
    }

    /// An event that is named after its `type`.
    pub fn event(&mut self, event: Value) {
        let _ = writeln!(self.text, "event: {}", event["type"].as_str().unwrap_or_default());
        self.data(event);
    }

    /// One line that clients skip. JSON lines have no such thing.
    pub fn comment(&mut self, comment: impl Display) {
        if self.format == Format::ServerSentEvents {
            let _ = writeln!(self.text, ": {comment}\n");
        }
    }
}

fn cut_short() -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the answer ended without a reason; try again")
}

/// The next update that is part of the answer itself. Those before it tell the dialect what was chosen for it.
async fn next_update(answer: &mut Answer, dialect: &mut impl Dialect) -> Result<Update, ApiError> {
    loop {
        match answer.next().await.ok_or_else(cut_short)?? {
            Update::DefaultModel(name) => dialect.set_model(name),
            Update::Sampling(sampling) => dialect.set_sampling(&sampling),
            update => return Ok(update),
        }
    }
}

/// Whether it streams or not, a client that leaves drops `answer`.
pub(crate) async fn respond(streams: bool, answer: Answer, dialect: impl Dialect) -> Result<Response, ApiError> {
    if streams { stream(answer, dialect).await } else { Ok(Json(collect(answer, dialect).await?).into_response()) }
}

async fn collect(mut answer: Answer, mut dialect: impl Dialect) -> Result<Value, ApiError> {
    let mut reply = Reply::default();
    loop {
        if let Update::Piece(piece) = next_update(&mut answer, &mut dialect).await? {
            let chunk = reply.apply(piece);
            reply.logprobs.extend(chunk.logprob);
            if let Some(ending) = chunk.ending {
                return Ok(dialect.whole(&reply, &ending));
            }
        }
    }
}

struct Streaming<D> {
    answer: Answer,
    dialect: D,
    reply: Reply,
}

impl<D: Dialect> Streaming<D> {
    /// Writes what happens next, and says whether more follows.
    async fn write_next(&mut self, frames: &mut Frames, deadline: Instant) -> bool {
        let Ok(update) = timeout_at(deadline, self.answer.next()).await else {
            self.dialect.keep_alive(&self.reply, frames);
            return true;
        };
        match update.unwrap_or_else(|| Err(cut_short())) {
            Ok(Update::DefaultModel(name)) => self.dialect.set_model(name),
            Ok(Update::Sampling(sampling)) => self.dialect.set_sampling(&sampling),
            Ok(Update::Admitted(usage)) => self.reply.usage = usage,
            Ok(Update::Failover(cause)) => frames.comment(format_args!("failover {}", json!({"cause": cause}))),
            Ok(Update::Piece(piece)) => {
                let chunk = self.reply.apply(piece);
                self.dialect.advance(&self.reply, &chunk, frames);
                if let Some(ending) = &chunk.ending {
                    self.dialect.finish(&self.reply, ending, frames);
                    return false;
                }
            }
            Err(error) => {
                self.dialect.fail(&error, frames);
                return false;
            }
        }
        true
    }

    /// Tokens that the parser holds back write nothing, so they count as silence.
    async fn next_frames(mut self) -> (String, Option<Self>) {
        let (mut frames, deadline) = (Frames { format: D::FORMAT, text: String::new() }, Instant::now() + KEEP_ALIVE);
        while frames.text.is_empty() {
            if !self.write_next(&mut frames, deadline).await {
                return (frames.text, None);
            }
        }
        (frames.text, Some(self))
    }
}

async fn stream<D: Dialect>(mut answer: Answer, mut dialect: D) -> Result<Response, ApiError> {
    let mut reply = Reply::default();
    let mut opening = Frames { format: D::FORMAT, text: String::new() };
    let first = timeout(STATUS_PATIENCE, next_update(&mut answer, &mut dialect)).await;
    dialect.begin(&mut opening);
    match first {
        Ok(first) => {
            if let Update::Admitted(usage) = first? {
                reply.usage = usage;
            }
        }
        Err(_) => dialect.keep_alive(&reply, &mut opening),
    }
    let rest =
        stream::unfold(
            Some(Streaming { answer, dialect, reply }),
            |state| async move { Some(state?.next_frames().await) },
        );
    let body = stream::iter(Some(opening.text).filter(|text| !text.is_empty())).chain(rest).map(Ok::<_, Infallible>);
    let content_type = match D::FORMAT {
        Format::ServerSentEvents => "text/event-stream",
        Format::JsonLines => "application/x-ndjson",
    };
    // The last keeps nginx from holding tokens back.
    let unbuffered = HeaderName::from_static("x-accel-buffering");
    let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache"), (unbuffered, "no")];
    Ok((headers, Body::from_stream(body)).into_response())
}
