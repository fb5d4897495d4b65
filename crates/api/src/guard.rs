//! Who may use the API. A web page can send requests to a local port, and these checks keep it out.

use crate::{ApiError, App};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use ring::digest::{SHA256, digest};
use std::net::IpAddr;

#[derive(Default)]
#[non_exhaustive]
pub struct Access {
    pub api_key: Option<String>,
    /// Names besides `localhost` under which clients reach this node.
    pub host_names: Vec<String>,
    /// What a client shows to load a model by its path.
    pub owner_proof: Option<String>,
}

/// Compares digests, so that the time taken says nothing about the secret.
pub(crate) fn is_secret(offered: &[u8], secret: &str) -> bool {
    digest(&SHA256, offered).as_ref() == digest(&SHA256, secret.as_bytes()).as_ref()
}

impl Access {
    /// A page can point a name of its own at this machine, but not an address or a name that we know.
    fn knows(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name == "localhost"
            || name.ends_with(".localhost")
            || self.host_names.iter().any(|known| known.eq_ignore_ascii_case(&name))
    }

    fn admit(&self, headers: &HeaderMap, needs_key: bool) -> Result<(), ApiError> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?").trim());
        let host = text(header::HOST);
        if let Some(host) = host.filter(|host| self.api_key.is_none() && !self.knows(host)) {
            let message =
                format!("this node does not answer to the host {host:?}; use its address, or pass --allow-host");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "unknown_host", message));
        }
        let same_origin =
            |origin: &str| origin.split_once("://").zip(host).is_some_and(|((_, a), b)| a.eq_ignore_ascii_case(b));
        if let Some(origin) = text(header::ORIGIN).filter(|origin| !same_origin(origin)) {
            let message = format!("a page from {origin:?} may not use this node; call it from a server instead");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "cross_origin", message));
        }
        let Some(key) = self.api_key.as_ref().filter(|_| needs_key) else { return Ok(()) };
        let bearer = text(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let mut offered = bearer.into_iter().chain(text(header::HeaderName::from_static("x-api-key")));
        if offered.any(|offered| is_secret(offered.as_bytes(), key)) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as a bearer token, or set PYROSOME_API_KEY";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }
}

pub(crate) async fn check(State(app): State<App>, request: Request, next: Next) -> Result<Response, ApiError> {
    app.access.admit(request.headers(), request.uri().path() != "/health")?;
    Ok(next.run(request).await)
}
