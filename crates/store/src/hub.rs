//! The HTTP interface of one repository on a Hugging Face hub.

use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderValue, LINK, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::text_variable;
use crate::hash::{FileHash, is_hex};
use crate::retry::{Failure, Retries, root_cause};
use crate::{Error, StoreConfig};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const DEFAULT_STALL_SECONDS: u32 = 30;
const MAX_ANSWER_BYTES: usize = 16 << 20;
const MAX_PAGES: usize = 100;
const MAX_REDIRECTS: usize = 10;

pub(crate) struct Repository {
    client: Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    repo: String,
}

/// A file whose path and hash are safe to use as paths in the store.
pub(crate) struct RemoteFile {
    pub path: String,
    pub size: u64,
    pub hash: FileHash,
}

/// An entry of the file list, not yet checked.
#[derive(Deserialize)]
pub(crate) struct Entry {
    pub path: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

/// How long the hub may send nothing.
pub(crate) fn stall_timeout() -> Duration {
    let seconds = text_variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_STALL_SECONDS).into())
}

impl Repository {
    pub(crate) fn new(config: &StoreConfig, repo: &str) -> Result<Self, Error> {
        let endpoint = Url::parse(&config.endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.ok_or_else(|| Error::InvalidEndpoint { endpoint: config.endpoint.clone() })?;
        let authorization = config.token.as_deref().map(bearer).transpose()?;
        // This fails only where the process has a provider already.
        #[allow(deprecated, reason = "rustls marks ring for its lack of post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .user_agent(concat!("pyrosome/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(stall_timeout())
            .build()
            .map_err(|error| Error::Network { what: repo.to_owned(), cause: root_cause(&error) })?;
        Ok(Self { client, endpoint, authorization, repo: repo.to_owned() })
    }

    /// The commit at the head of the main branch.
    pub(crate) async fn revision(&self) -> Result<String, Error> {
        let url = self.url(&format!("api/models/{}/revision/main", self.repo));
        let (Revision { sha }, _) = self.page(&url).await?;
        if is_hex(&sha, 40) { Ok(sha) } else { Err(self.bad_answer("its revision is not a commit id")) }
    }

    pub(crate) async fn files(&self, revision: &str) -> Result<Vec<Entry>, Error> {
        let mut url = self.url(&format!("api/models/{}/tree/{revision}", self.repo));
        url.set_query(Some("recursive=true&expand=false"));
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (entries, next) = self.page::<Vec<Entry>>(&url).await?;
            files.extend(entries.into_iter().filter(|entry| entry.kind == "file"));
            match next {
                Some(next) => url = next,
                None => return Ok(files),
            }
        }
        Err(self.bad_answer("its file list does not end"))
    }

    pub(crate) async fn config(&self) -> Result<serde_json::Value, Error> {
        let revision = self.revision().await?;
        Ok(self.page(&self.url(&format!("{}/resolve/{revision}/config.json", self.repo))).await?.0)
    }

    pub(crate) fn check(&self, entry: &Entry) -> Result<RemoteFile, Error> {
        let is_plain =
            |part: &str| !matches!(part, "" | "." | "..") && !part.contains(|c: char| c == '\\' || c.is_control());
        if !entry.path.split('/').all(is_plain) {
            return Err(self.bad_answer(format!("the file name {:?} leads outside the repository", entry.path)));
        }
        let hash = match &entry.lfs {
            Some(large) => FileHash::Sha256(large.oid.clone()),
            None => FileHash::GitBlob(entry.oid.clone()),
        };
        // The hub lists a gated repository's files to anyone, with their hashes starred out.
        if hash.hex().starts_with('*') {
            return Err(Error::Gated { repo: self.repo.clone() });
        }
        if !hash.is_well_formed() {
            return Err(self.bad_answer(format!("it gives no hash for {}", entry.path)));
        }
        Ok(RemoteFile { path: entry.path.clone(), size: entry.size, hash })
    }

    /// Asks for a file from byte `offset` on. The answer may also be the whole file, or status 416.
    pub(crate) async fn read(&self, revision: &str, file: &RemoteFile, offset: u64) -> Result<Response, Failure> {
        let url = self.url(&format!("{}/resolve/{revision}/{}", self.repo, file.path));
        let response = self.send(&url, offset).await?;
        if response.status().is_success() || response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(response);
        }
        Err(self.failure(&response, &self.describe(file)))
    }

    pub(crate) fn describe(&self, file: &RemoteFile) -> String {
        format!("{}/{}", self.repo, file.path)
    }

    /// A JSON answer and the address of its next page.
    async fn page<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Error> {
        let mut retries = Retries::default();
        loop {
            match self.try_page(url).await {
                Ok(page) => return Ok(page),
                Err(failure) => retries.pause(&self.repo, failure).await?,
            }
        }
    }

    async fn try_page<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Failure> {
        let mut response = self.send(url, 0).await?;
        if !response.status().is_success() {
            return Err(self.failure(&response, &self.repo));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(self.bad_answer("it is too long").into());
            }
        }
        let value = serde_json::from_slice(&body).map_err(|error| self.bad_answer(error.to_string()))?;
        Ok((value, next_page(&response)))
    }

    /// Follows redirects itself: reqwest puts the token back when another host redirects to itself.
    async fn send(&self, url: &Url, offset: u64) -> Result<Response, Failure> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.client.get(url.clone());
            if let Some(authorization) = &self.authorization
                && url.origin() == self.endpoint.origin()
            {
                request = request.header(AUTHORIZATION, authorization);
            }
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            let response = request.send().await?;
            match redirect_target(&response) {
                Some(target) => url = target,
                None => return Ok(response),
            }
        }
        Err(self.bad_answer("its redirects do not end").into())
    }

    fn failure(&self, response: &Response, what: &str) -> Failure {
        let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let repo = self.repo.clone();
        match (response.status().as_u16(), header("x-error-code")) {
            (_, Some("GatedRepo")) => Error::Gated { repo }.into(),
            // To keep private names secret, the hub answers a stranger with 401 for any that it lacks.
            (401, _) if what == repo && self.authorization.is_none() => Error::UnknownRepository { repo }.into(),
            (404, _) if what == repo => Error::UnknownRepository { repo }.into(),
            (status @ (408 | 429 | 500..), _) => Failure::Passing {
                cause: format!("it answers with HTTP status {status}"),
                retry_after: header(RETRY_AFTER.as_str()).and_then(|text| text.parse().ok()).map(Duration::from_secs),
            },
            (status, _) => Error::Refused { what: what.to_owned(), status }.into(),
        }
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        url
    }

    fn bad_answer(&self, reason: impl Into<String>) -> Error {
        Error::BadAnswer { repo: self.repo.clone(), reason: reason.into() }
    }
}

fn bearer(token: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| Error::InvalidToken)?;
    value.set_sensitive(true);
    Ok(value)
}

fn redirect_target(response: &Response) -> Option<Url> {
    let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection())?;
    response.url().join(location.to_str().ok()?).ok()
}

/// Reads `Link: <address>; rel="next"`.
fn next_page(response: &Response) -> Option<Url> {
    let headers = response.headers().get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let mut links = headers.flat_map(|header| header.split('<')).filter_map(|link| link.split_once('>'));
    let (address, _) = links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"))?;
    response.url().join(address).ok()
}
