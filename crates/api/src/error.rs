//! Failures as HTTP statuses, with the error body of each dialect.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use pyrosome_cluster::Error;
use pyrosome_engine::Failure;
use serde_json::{Value, json};

const PAST_CONTEXT: &str = "context_length_exceeded";
/// Claude Code shortens its conversation on these words, by as much as the numbers after them differ.
const TOO_LONG: &str = "prompt is too long: ";

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The request's field at fault.
    param: Option<String>,
    /// The words with which Anthropic's message for this starts. Claude Code mends its conversation by them.
    anthropic_lead: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), param: None, anthropic_lead: None }
    }

    pub fn about(self, field: &str) -> Self {
        Self { param: Some(field.to_owned()), ..self }
    }

    /// Claude Code would otherwise join each later message to the refused one, and be refused for ever.
    pub fn about_medium(self, medium: &str) -> Self {
        let name = if medium == "document" { "PDF" } else { medium };
        Self { anthropic_lead: Some(format!("Could not process {name}: ")), ..self }
    }

    pub fn is_past_context(&self) -> bool {
        self.code == PAST_CONTEXT
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn no_route() -> Self {
        Self::new(StatusCode::NOT_FOUND, "unknown_route", "there is no such route; /openapi.json lists them")
    }

    pub fn wrong_method() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", "this route takes another method; see /openapi.json")
    }

    /// OpenAI's, which the routes of no dialect use too.
    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let lead = self.anthropic_lead.as_deref().or(self.is_past_context().then_some(TOO_LONG)).unwrap_or_default();
        json!({"type": "error", "error": {"type": kind, "message": format!("{lead}{}", self.message)}})
    }

    pub fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::UnknownModel(_) | Error::NotLoaded(_) | Error::NotDownloaded(_) => {
                (StatusCode::NOT_FOUND, "model_not_found")
            }
            Error::Request(Failure::PastContext { .. }) | Error::FarPastContext { .. } => {
                (StatusCode::BAD_REQUEST, PAST_CONTEXT)
            }
            Error::Request(Failure::Overloaded(_)) | Error::InUse(_) | Error::BusyAsLoaded(_) => {
                (StatusCode::TOO_MANY_REQUESTS, "overloaded")
            }
            Error::Request(
                Failure::Empty | Failure::Grammar(_) | Failure::Bias { .. } | Failure::EmbeddingsOnly | Failure::Images,
            )
            | Error::Prompt(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Error::Files { .. } | Error::Request(_) => (StatusCode::UNPROCESSABLE_ENTITY, "model_unusable"),
            Error::Placement { .. } => (StatusCode::UNPROCESSABLE_ENTITY, "cannot_place"),
            Error::UnknownNode(_) => (StatusCode::NOT_FOUND, "node_not_found"),
            Error::State { .. } => (StatusCode::INTERNAL_SERVER_ERROR, "state_not_saved"),
            Error::Stopping(_) | Error::Unreachable { .. } => (StatusCode::SERVICE_UNAVAILABLE, "node_unavailable"),
            Error::Bench(_) => (StatusCode::UNPROCESSABLE_ENTITY, "cannot_bench"),
            Error::FilesInUse(_) => (StatusCode::CONFLICT, "model_in_use"),
            Error::Cancelled(_) => (StatusCode::CONFLICT, "cancelled"),
            Error::Conflict(_) => (StatusCode::CONFLICT, "already_loaded"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "instance_failed"),
        };
        let anthropic_lead = match error {
            Error::Request(Failure::PastContext { prompt, context }) | Error::FarPastContext { prompt, context } => {
                // The answer takes a token too.
                Some(format!("{TOO_LONG}{prompt} tokens > {} maximum; ", context.min(prompt.saturating_sub(1))))
            }
            _ => None,
        };
        Self { anthropic_lead, ..Self::new(status, code, error) }
    }
}

impl From<pyrosome_chat::Error> for ApiError {
    fn from(error: pyrosome_chat::Error) -> Self {
        match error {
            pyrosome_chat::Error::TooLong { .. } => Self::new(StatusCode::BAD_REQUEST, PAST_CONTEXT, error),
            pyrosome_chat::Error::Lost { .. } => Self::new(StatusCode::SERVICE_UNAVAILABLE, "node_unavailable", error),
            _ => Self::invalid(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response.extensions_mut().insert(self);
        response
    }
}

/// Gives any failure, those of guards and bodies too, the error body that the route's clients read.
pub(crate) async fn translate(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let write: Option<fn(&ApiError) -> Value> = if path.strip_prefix("/ollama").unwrap_or(path).starts_with("/api/") {
        Some(ApiError::ollama_body)
    } else if path.starts_with("/v1/messages") || request.headers().contains_key("anthropic-version") {
        Some(ApiError::anthropic_body)
    } else {
        crate::exo::owns(path).then_some(crate::exo::error_body)
    };
    let mut response = next.run(request).await;
    if let Some(body) = response.extensions_mut().remove::<ApiError>().zip(write).map(|(error, write)| write(&error)) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = body.to_string().into();
    }
    response
}
