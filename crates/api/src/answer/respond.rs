//! An answer as an HTTP response in some dialect, whole or streamed.

use super::{Answer, Choice, Chunk, Echo, Ending, Reply, Update, Usage};
use crate::ApiError;
use axum::Json;
use axum::body::Body;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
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
/// Enough to fill steps, and few enough to leave the instance's queue to others.
const CHOICES_AT_ONCE: usize = 32;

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

    fn set_echo(&mut self, _: Echo) {}

    /// The body of an answer that is not streamed.
    fn whole(&mut self, reply: &Reply, ending: &Ending) -> Value;

    /// One body from those of several choices.
    fn join(&self, wholes: Vec<Value>, _: &Usage) -> Value {
        wholes.into_iter().next().unwrap_or_default()
    }

    fn begin(&mut self, _: &mut Frames) {}

    /// `reply` includes the chunk.
    fn advance(&mut self, reply: &Reply, chunk: &Chunk, frames: &mut Frames);

    fn finish(&mut self, reply: &Reply, ending: &Ending, frames: &mut Frames);

    /// Follows the `finish` of the last choice, with the usage of all.
    fn close(&mut self, _: &Usage, _: &Ending, _: &mut Frames) {}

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

/// The answers of a request, each with a dialect of its own.
struct Choices<D> {
    /// With the index of their choice.
    updates: BoxStream<'static, (usize, Result<Update, ApiError>)>,
    each: Vec<(D, Reply, bool)>,
    unfinished: usize,
}

impl<D: Dialect> Choices<D> {
    /// The next update that is part of an answer itself. Others tell the dialects what was chosen for it.
    async fn next_update(&mut self) -> Result<(usize, Update), ApiError> {
        loop {
            let (index, update) = self.updates.next().await.ok_or_else(cut_short)?;
            match update? {
                Update::DefaultModel(name) => self.each.iter_mut().for_each(|(one, ..)| one.set_model(name.clone())),
                Update::Sampling(sampling) => self.each[index].0.set_sampling(&sampling),
                Update::Echo(echo) => self.each[index].0.set_echo(echo),
                update => return Ok((index, update)),
            }
        }
    }

    /// A prompt counts once.
    fn usage(&self) -> Usage {
        self.each.iter().fold(Usage::default(), |sum, (_, Reply { usage, .. }, follows)| Usage {
            prompt: sum.prompt + if *follows { 0 } else { usage.prompt },
            cached: sum.cached + if *follows { 0 } else { usage.cached },
            completion: sum.completion + usage.completion,
            reasoning: sum.reasoning + usage.reasoning,
            dropped_messages: sum.dropped_messages.max(usage.dropped_messages),
        })
    }

    async fn collect(mut self) -> Result<Value, ApiError> {
        let mut wholes = vec![Value::Null; self.each.len()];
        while self.unfinished > 0 {
            let (index, Update::Piece(piece)) = self.next_update().await? else { continue };
            let (dialect, reply, _) = &mut self.each[index];
            let chunk = reply.apply(piece);
            reply.logprobs.extend(chunk.logprob);
            if let Some(ending) = chunk.ending {
                (wholes[index], self.unfinished) = (dialect.whole(reply, &ending), self.unfinished - 1);
            }
        }
        Ok(self.each[0].0.join(wholes, &self.usage()))
    }

    fn keep_alive(&mut self, frames: &mut Frames) {
        let (dialect, reply, _) = &mut self.each[0];
        dialect.keep_alive(reply, frames);
    }

    fn write(&mut self, (index, update): (usize, Update), frames: &mut Frames) {
        let (dialect, reply, _) = &mut self.each[index];
        match update {
            Update::Admitted(usage) => reply.usage = usage,
            Update::Failover(cause) => frames.comment(format_args!("failover {}", json!({"cause": cause}))),
            Update::Piece(piece) => {
                let chunk = reply.apply(piece);
                dialect.advance(reply, &chunk, frames);
                let Some(ending) = &chunk.ending else { return };
                dialect.finish(reply, ending, frames);
                self.unfinished -= 1;
                if self.unfinished == 0 {
                    let usage = self.usage();
                    self.each[index].0.close(&usage, ending, frames);
                }
            }
            Update::DefaultModel(_) | Update::Sampling(_) | Update::Echo(_) => {}
        }
    }

    /// Tokens that the parser holds back write nothing, so they count as silence.
    async fn next_frames(mut self) -> (String, Option<Self>) {
        let (mut frames, deadline) = (Frames { format: D::FORMAT, text: String::new() }, Instant::now() + KEEP_ALIVE);
        while frames.text.is_empty() && self.unfinished > 0 {
            match timeout_at(deadline, self.next_update()).await {
                Ok(Ok(update)) => self.write(update, &mut frames),
                Ok(Err(error)) => {
                    self.each[0].0.fail(&error, &mut frames);
                    self.unfinished = 0;
                }
                Err(_) => self.keep_alive(&mut frames),
            }
        }
        (frames.text, Some(self).filter(|own| own.unfinished > 0))
    }
}

/// Whether it streams or not, a client that leaves drops `answer`.
pub(crate) async fn respond(streams: bool, answer: Answer, dialect: impl Dialect) -> Result<Response, ApiError> {
    respond_each(streams, vec![(Choice { answer, follows: false }, dialect)]).await
}

/// There is at least one choice. If any fails, all do.
pub(crate) async fn respond_each(streams: bool, choices: Vec<(Choice, impl Dialect)>) -> Result<Response, ApiError> {
    let split = |(Choice { answer, follows }, dialect)| (answer, (dialect, Reply::default(), follows));
    let (answers, each): (Vec<Answer>, Vec<_>) = choices.into_iter().map(split).unzip();
    let until_end = |(index, answer): (usize, Answer)| {
        let next = move |answer: Option<Answer>| async move {
            let mut answer = answer?;
            let update = answer.next().await.unwrap_or_else(|| Err(cut_short()));
            let is_last = matches!(&update, Err(_) | Ok(Update::Piece(super::Piece { ending: Some(_), .. })));
            Some(((index, update), (!is_last).then_some(answer)))
        };
        stream::unfold(Some(answer), next).boxed()
    };
    let answers = Vec::from_iter(answers.into_iter().enumerate().map(until_end));
    let choices = Choices {
        updates: stream::iter(answers).flatten_unordered(CHOICES_AT_ONCE).boxed(),
        unfinished: each.len(),
        each,
    };
    if streams {
        return stream(choices).await;
    }
    let whole = choices.collect().await?;
    crate::blocking(move || Ok(Json(whole).into_response())).await
}

async fn stream<D: Dialect>(mut choices: Choices<D>) -> Result<Response, ApiError> {
    let mut opening = Frames { format: D::FORMAT, text: String::new() };
    let first = timeout(STATUS_PATIENCE, choices.next_update()).await;
    choices.each.iter_mut().for_each(|(dialect, ..)| dialect.begin(&mut opening));
    match first {
        Ok(first) => choices.write(first?, &mut opening),
        Err(_) => choices.keep_alive(&mut opening),
    }
    let rest = stream::unfold(Some(choices), |state| async move { Some(state?.next_frames().await) });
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
