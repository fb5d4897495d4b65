//! The command line's side of a node's HTTP interface.

use crate::args::NodeUrl;
use crate::{config, environment, progress, units};
use anyhow::{Context, Result, anyhow, bail};
use pyrosome_api::{LoadRequest, ModelRequest, OWNER_HEADER, PlanRequest, Preview, Resolved};
use pyrosome_cluster::{Catalog, InstanceStatus, Inventories, ModelDetails, Options, Status, owner_proof, stored_key};
use pyrosome_comm::ClusterKey;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::time::Duration;
use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_EVENT_BYTES: usize = 16 << 20;

pub struct Client {
    http: reqwest::Client,
    url: Url,
    api_key: Option<String>,
    /// The key of private nodes. Otherwise it is read when a path is loaded.
    cluster_key: Option<ClusterKey>,
}

/// An error that a node answered with.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

impl NodeUrl {
    /// The URL that the user gave, by flag or by variable.
    pub fn given(&self) -> Result<Option<Url>> {
        self.url.clone().map_or_else(|| environment::variable("PYROSOME_URL", units::url), |url| Ok(Some(url)))
    }

    pub fn client(&self) -> Result<Client> {
        let config = config::read()?;
        let url = self.given()?.map_or_else(|| config.url(), Ok)?;
        let api_key = environment::api_key()?.or_else(|| config.api_key_for(&url));
        Client::new(url, api_key, None)
    }
}

impl Client {
    pub fn new(url: Url, api_key: Option<String>, cluster_key: Option<ClusterKey>) -> Result<Self> {
        #[allow(deprecated, reason = "rustls marks ring for its lack of post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // Proxy variables are meant for the hub. Nodes are on the local network.
        let builder = reqwest::Client::builder().no_proxy().connect_timeout(Duration::from_secs(5));
        let builder = if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
        Ok(Self { http: builder.redirect(reqwest::redirect::Policy::none()).build()?, url, api_key, cluster_key })
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{route}", self.url));
        self.api_key.iter().fold(request, RequestBuilder::bearer_auth)
    }

    fn lost(&self, error: reqwest::Error) -> anyhow::Error {
        let cause = anyhow::Error::from(error).root_cause().to_string();
        anyhow!("no node answers at {} ({cause}); start one with `pyrosome serve`, or pass --url", self.url)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.lost(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body: Value = timeout(DEADLINE, response.json()).await.ok().and_then(Result::ok).unwrap_or_default();
        match body["error"]["message"].as_str() {
            Some(message) => bail!(Refusal { status, message: message.to_owned() }),
            None => bail!("{} answered {status}, which a node would not; check --url", self.url),
        }
    }

    async fn parse<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let strange = |_| anyhow!("{} does not answer like a node of this version; check --url", self.url);
        self.send(request).await?.json().await.map_err(strange)
    }

    pub async fn is_alive(&self) -> bool {
        self.send(self.request(Method::GET, "health").timeout(Duration::from_secs(2))).await.is_ok()
    }

    pub async fn status<T: DeserializeOwned>(&self) -> Result<T> {
        self.parse(self.request(Method::GET, "v1/cluster").timeout(DEADLINE)).await
    }

    pub async fn inventories(&self) -> Result<Inventories> {
        self.parse(self.request(Method::GET, "v1/cluster/inventory").timeout(DEADLINE)).await
    }

    /// Waits for `work`, which may take any time, for as long as the node still answers.
    async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let watch = async {
            loop {
                sleep(DEADLINE).await;
                self.send(self.request(Method::GET, "health").timeout(DEADLINE)).await?;
            }
        };
        tokio::select! {
            result = work => result,
            lost = watch => lost,
        }
    }

    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.while_alive(self.parse(self.request(Method::POST, route).json(body))).await
    }

    /// A request about a model. One that names a path carries the proof that this user may have it read.
    fn about_model(
        &self,
        route: &str,
        model: &str,
        draft: Option<&str>,
        body: &impl Serialize,
    ) -> Result<RequestBuilder> {
        let request = self.request(Method::POST, route).json(body);
        if !draft.into_iter().chain([model]).any(|name| name.starts_with('/')) {
            return Ok(request);
        }
        let given = self.cluster_key.clone().map_or_else(environment::key_from_variable, |key| Ok(Some(key)))?;
        let key = given.map_or_else(|| anyhow::Ok(stored_key(&environment::home()?)?), |key| Ok(Some(key)))?;
        Ok(key.iter().fold(request, |request, key| request.header(OWNER_HEADER, owner_proof(key))))
    }

    pub async fn plan(&self, body: &PlanRequest) -> Result<Preview> {
        let request = self.about_model("v1/cluster/plan", &body.model, body.options.draft.as_deref(), body)?;
        self.while_alive(self.parse(request)).await
    }

    pub async fn logs(&self, node: Option<&str>) -> Result<Value> {
        let mut url = self.url.join("v1/cluster/logs")?;
        url.query_pairs_mut().extend_pairs(node.map(|node| ("node", node)));
        self.parse(
            self.request(Method::GET, &format!("v1/cluster/logs?{}", url.query().unwrap_or_default()))
                .timeout(DEADLINE),
        )
        .await
    }

    pub async fn catalog(&self) -> Result<Catalog> {
        self.while_alive(self.parse(self.request(Method::GET, "v1/cluster/files"))).await
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str, query: &[(&str, &str)]) -> Result<T> {
        let mut url = self.url.join(route)?;
        url.query_pairs_mut().extend_pairs(query);
        self.while_alive(self.parse(self.request(Method::GET, &format!("{route}?{}", url.query().unwrap_or_default()))))
            .await
    }

    pub async fn show(&self, model: &str) -> Result<ModelDetails> {
        let body = ModelRequest { model: model.to_owned(), options: Options::default() };
        self.while_alive(self.parse(self.about_model("v1/cluster/show", model, None, &body)?)).await
    }

    /// The name to load or pull. It tells the user what a short name means.
    pub async fn resolve(&self, model: &str, options: &Options) -> Result<String> {
        let body = ModelRequest { model: model.to_owned(), options: options.clone() };
        let Resolved { model, note, .. } =
            self.while_alive(self.parse(self.about_model("v1/cluster/resolve", model, None, &body)?)).await?;
        note.into_iter().for_each(crate::commands::note);
        Ok(model)
    }

    pub async fn load(&self, body: &LoadRequest) -> Result<InstanceStatus> {
        let (model, mut resolved) = (self.resolve(&body.model, &body.options).await?, serde_json::to_value(body)?);
        resolved["model"] = model.as_str().into();
        let request = self.about_model("v1/cluster/load", &model, body.options.draft.as_deref(), &resolved)?;
        self.with_progress("Loading", &model, request).await
    }

    pub async fn pull(&self, model: &str, body: &Value) -> Result<Value> {
        self.with_progress("Pulling", model, self.about_model("v1/cluster/pull", model, None, body)?).await
    }

    /// Shows the model's downloads on standard error until the answer comes.
    async fn with_progress<T: DeserializeOwned>(&self, doing: &str, model: &str, request: RequestBuilder) -> Result<T> {
        let answer = self.parse(request);
        progress::show(doing, model, answer, async || Ok(self.status::<Status>().await?.downloads)).await
    }

    /// Streams the deltas of a chat completion to `sink`, and gives its last chunk.
    pub async fn chat(&self, body: &Value, mut sink: impl FnMut(&Value) -> Result<()>) -> Result<Value> {
        let mut response =
            self.while_alive(self.send(self.request(Method::POST, "v1/chat/completions").json(body))).await?;
        let mut pending = Vec::new();
        loop {
            let silent = || format!("the node at {} went silent in mid-answer", self.url);
            let chunk = timeout(DEADLINE, response.chunk()).await.ok().with_context(silent)?;
            pending.extend(
                chunk.ok().flatten().with_context(|| format!("the node at {} hung up in mid-answer", self.url))?,
            );
            if pending.len() > MAX_EVENT_BYTES {
                bail!("{} sent a line too long for a node; check --url", self.url);
            }
            while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = pending.drain(..=end).collect();
                let Some(data) = line.strip_prefix(b"data:") else { continue };
                let event: Value = serde_json::from_slice(data)?;
                if let Some(message) = event["error"]["message"].as_str() {
                    bail!("{message}");
                }
                let choice = &event["choices"][0];
                sink(&choice["delta"])?;
                if choice["finish_reason"].is_string() {
                    return Ok(event);
                }
            }
        }
    }
}
