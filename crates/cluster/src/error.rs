use pyrosome_engine::Failure;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::path::PathBuf;

/// Errors travel between nodes, so causes from other crates are kept as their messages.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    #[error("no node has the model {0}; get it with `pyrosome load`, or put it in a --models-dir")]
    UnknownModel(String),
    #[error("{0} is not loaded; `pyrosome status` lists what is")]
    NotLoaded(String),
    #[error("on node {node}, {cause}")]
    Files { node: String, cause: String },
    #[error("{model} cannot be placed: {reason}")]
    Placement { model: String, reason: String },
    #[error("{0} is already loaded with other options; run `pyrosome unload` on it first")]
    Conflict(String),
    #[error("{model} failed while {phase}: {cause}")]
    Instance { model: String, phase: String, cause: String },
    #[error("the prompt cannot be tokenized: {0}")]
    Prompt(String),
    #[error(transparent)]
    Request(#[from] Failure),
    #[error("node {node} cannot be reached: {cause}; check that it runs, and the network between the nodes")]
    Unreachable { node: String, cause: String },
    #[error("cannot listen for nodes on {address}: {cause}; stop what uses it, or pass another --listen")]
    Listen { address: SocketAddr, cause: String },
    #[error("the cluster key in {} cannot be used: {cause}; store one with `pyrosome key --set KEY`", path.display())]
    Key { path: PathBuf, cause: String },
    #[error("the node cannot start: {0}")]
    Start(String),
}
