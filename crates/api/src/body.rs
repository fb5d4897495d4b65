//! JSON request bodies, bounded in size and time.

use crate::ApiError;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use std::time::Duration;

const MAX_BYTES: usize = 16 << 20;
const DEADLINE: Duration = Duration::from_secs(60);

/// Any content type will do, since `curl -d` sets none that fits. The Origin check keeps web forms out.
pub(crate) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "slow_body", "the body took over 60 s to arrive");
        let large = |_| {
            let message = format!("the body is cut short or larger than {} MiB; send less text", MAX_BYTES >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
        };
        let read = axum::body::to_bytes(request.into_body(), MAX_BYTES);
        let bytes = tokio::time::timeout(DEADLINE, read).await.map_err(late)?.map_err(large)?;
        let mut json = serde_json::Deserializer::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes));
        let invalid =
            |error: &dyn std::fmt::Display| ApiError::invalid(format!("the body is not a valid request: {error}"));
        let value = serde_path_to_error::deserialize(&mut json).map_err(|error| invalid(&error))?;
        json.end().map_err(|error| invalid(&error))?;
        Ok(Self(value))
    }
}
