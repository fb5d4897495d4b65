//! The log's line for each request. It has counts and times, and nothing of what a client or a model wrote.

use crate::answer::Update;
use crate::{ApiError, App, lock};
use axum::extract::{MatchedPath, Request};
use axum::http::{Extensions, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use std::fmt::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The target of these lines in `tracing`.
pub const REQUEST_LOG: &str = "request";
const MAX_METHOD_CHARACTERS: usize = 16;

#[derive(Default)]
struct Facts {
    /// `None` if the client has left before it.
    status: Option<StatusCode>,
    /// As the cluster calls it.
    model: Option<String>,
    prompt_tokens: usize,
    cached_tokens: usize,
    answer_tokens: usize,
    first_token: Option<Duration>,
    unfinished_answers: usize,
    /// The code alone: a message may quote the request.
    error: Option<&'static str>,
}

/// Written when the last of the handler and its stream is dropped.
struct Line {
    method: Method,
    /// The route's pattern, since a path is the client's text.
    route: Option<MatchedPath>,
    arrival: Instant,
    facts: Mutex<Facts>,
}

/// A request's line, while it is being answered. Outside a request it notes nothing.
#[derive(Clone, Default)]
pub(crate) struct Entry(Option<Arc<Line>>);

impl Entry {
    fn note(&self, change: impl FnOnce(&mut Facts, Duration)) {
        if let Some(line) = &self.0 {
            change(&mut lock(&line.facts), line.arrival.elapsed());
        }
    }

    pub fn note_model(&self, model: &str) {
        self.note(|facts, _| facts.model = Some(model.to_owned()));
    }

    pub fn note_prompt(&self, tokens: usize) {
        self.note(|facts, _| facts.prompt_tokens += tokens);
    }

    pub fn note_error(&self, error: &ApiError) {
        self.note(|facts, _| facts.error = Some(error.code));
    }

    pub fn observe(&self, update: &Result<Update, ApiError>) {
        self.note(|facts, elapsed| match update {
            Ok(Update::Admitted(usage)) => {
                (facts.prompt_tokens, facts.unfinished_answers) =
                    (facts.prompt_tokens + usage.prompt, facts.unfinished_answers + 1);
            }
            Ok(Update::Piece(piece)) => {
                facts.first_token.get_or_insert(elapsed);
                facts.answer_tokens += usize::from(piece.usage.completion > 0);
                facts.cached_tokens += if piece.usage.completion <= 1 { piece.usage.cached } else { 0 };
                facts.unfinished_answers = facts.unfinished_answers.saturating_sub(piece.ending.is_some().into());
            }
            Ok(_) => {}
            Err(error) => facts.error = Some(error.code),
        });
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let facts = lock(&self.facts);
        // Dashboards and monitors ask every second.
        if self.method.is_safe() && facts.status.is_none_or(|status| status.as_u16() < 400) {
            return;
        }
        let mut line = format!(
            "{:.MAX_METHOD_CHARACTERS$} {} {} {:.2}s",
            self.method.as_str(),
            self.route.as_ref().map_or("-", MatchedPath::as_str),
            facts.status.as_ref().map_or("-", StatusCode::as_str),
            self.arrival.elapsed().as_secs_f64()
        );
        let has_left = facts.status.is_none() || facts.unfinished_answers > 0;
        for (name, value) in [
            ("model", facts.model.clone()),
            ("prompt", (facts.prompt_tokens > 0).then(|| facts.prompt_tokens.to_string())),
            ("cached", facts.first_token.map(|_| facts.cached_tokens.to_string())),
            ("answer", facts.first_token.map(|_| facts.answer_tokens.to_string())),
            ("first_token", facts.first_token.map(|time| format!("{:.2}s", time.as_secs_f64()))),
            ("error", facts.error.or(has_left.then_some("client_left")).map(str::to_owned)),
        ] {
            let _ = value.map(|value| write!(line, " {name}={value}"));
        }
        tracing::info!(target: REQUEST_LOG, "{line}");
    }
}

impl App {
    /// The state for the request with these extensions.
    pub(crate) fn answering(self, extensions: &Extensions) -> Self {
        Self { entry: extensions.get().cloned().unwrap_or_default(), ..self }
    }
}

pub(crate) async fn record(mut request: Request, next: Next) -> Response {
    let (method, route) = (request.method().clone(), request.extensions().get().cloned());
    let entry = Entry(Some(Arc::new(Line { method, route, arrival: Instant::now(), facts: Mutex::default() })));
    request.extensions_mut().insert(entry.clone());
    let response = next.run(request).await;
    entry.note(|facts, _| facts.status = Some(response.status()));
    response.extensions().get().into_iter().for_each(|error| entry.note_error(error));
    response
}
