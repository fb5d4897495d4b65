//! Failures as HTTP statuses with OpenAI's error body.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use pyrosome_cluster::Error;
use pyrosome_engine::Failure;
use serde_json::{Value, json};

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn no_route() -> Self {
        Self::new(StatusCode::NOT_FOUND, "unknown_route", "there is no such route; docs/http.md lists them")
    }

    pub fn wrong_method() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", "this route takes another method; see docs/http.md")
    }

    pub fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::UnknownModel(_) | Error::NotLoaded(_) => (StatusCode::NOT_FOUND, "model_not_found"),
            Error::Request(Failure::PastContext { .. }) => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Error::Request(Failure::Overloaded(_)) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Error::Request(Failure::Empty) | Error::Prompt(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Error::Files { .. } | Error::Request(_) => (StatusCode::UNPROCESSABLE_ENTITY, "model_unusable"),
            Error::Placement { .. } => (StatusCode::UNPROCESSABLE_ENTITY, "cannot_place"),
            Error::UnknownNode(_) => (StatusCode::NOT_FOUND, "node_not_found"),
            Error::State { .. } => (StatusCode::INTERNAL_SERVER_ERROR, "state_not_saved"),
            Error::InUse(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Error::Stopping(_) | Error::Unreachable { .. } => (StatusCode::SERVICE_UNAVAILABLE, "node_unavailable"),
            Error::Bench(_) => (StatusCode::UNPROCESSABLE_ENTITY, "cannot_bench"),
            Error::Conflict(_) => (StatusCode::CONFLICT, "already_loaded"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "instance_failed"),
        };
        Self::new(status, code, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
