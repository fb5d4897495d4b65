use pyrosome_engine::Failure;
use pyrosome_engine::runner::Blame;
use pyrosome_mesh::{Mesh, Unreachable};
use pyrosome_store::ModelName;
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::PathBuf;

/// Errors travel between nodes, so causes from other crates are kept as their messages.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    #[error("no node has the model {0}; get it with `pyrosome pull` or `pyrosome load`, or put it in a --models-dir")]
    UnknownModel(String),
    #[error("{0} is not loaded; `pyrosome ps` lists what is")]
    NotLoaded(String),
    #[error("on node {node}, {cause}")]
    Files { node: String, cause: String },
    /// The files may well be there and sound.
    #[error("on node {node}, {cause}")]
    DiskUnavailable { node: String, cause: String },
    #[error("this answer began on {began}, and {model} now runs on other files, {now}; send the request again")]
    OtherFiles { model: String, began: String, now: String },
    #[error("{model} cannot be placed: {reason}")]
    Placement { model: String, reason: String },
    #[error("{0} is already loaded with other options; run `pyrosome unload` on it first")]
    Conflict(String),
    #[error("{model} failed while {phase}: {cause}")]
    Instance { model: String, phase: String, cause: String, blame: Blame },
    #[error("the prompt cannot be tokenized: {0}")]
    Prompt(String),
    #[error(
        "the prompt has about {prompt} tokens, but the context holds {context} including the answer; \
         shorten the prompt, or load the model with a larger --context"
    )]
    FarPastContext { prompt: usize, context: usize },
    #[error("{0}")]
    Image(String),
    #[error(transparent)]
    Request(#[from] Failure),
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    #[error("cannot listen for nodes on {address}: {cause}; stop what uses it, or pass another --listen")]
    Listen { address: SocketAddr, cause: String },
    #[error("the cluster key in {} cannot be used: {cause}; store one with `pyrosome key --set KEY`", path.display())]
    Key { path: PathBuf, cause: String },
    #[error("the node cannot start: {0}")]
    Start(String),
    #[error("{failure}. The remaining nodes cannot hold it, and it returns when they can: {refusal}")]
    Stranded { failure: Box<Error>, refusal: Box<Error> },
    #[error("{last} (tried {tries} times; the next request or `pyrosome load` tries again)")]
    GaveUp { tries: usize, last: Box<Error> },
    #[error("{0} (it is tried again when its files or the nodes change, or by `pyrosome load`)")]
    Permanent(Box<Error>),
    #[error("{0} is being placed again; try again shortly")]
    Moving(String),
    #[error("{0} holds the memory that is needed, and is in use; try again when it is idle, or unload it")]
    InUse(String),
    #[error("{0} is loaded with less context or other options than this request needs, and is in use; try again")]
    BusyAsLoaded(String),
    #[error("node {0} is stopping; send the request to another node")]
    Stopping(String),
    #[error("{0}; `pyrosome status` lists the nodes")]
    UnknownNode(String),
    #[error("the links cannot be timed: {0}")]
    Bench(String),
    #[error("the node's state in {} {cause}", path.display())]
    State { path: PathBuf, cause: String },
    #[error("the download of {0} was cancelled; what has arrived is kept for the next one")]
    Cancelled(String),
    #[error("{0} is in use; unload it first, or cancel its download")]
    FilesInUse(String),
    #[error(
        "Pyrosome has downloaded nothing of {0}, and leaves model folders, other programs' models and the Hugging Face cache alone"
    )]
    NotDownloaded(String),
}

/// Declares a call between nodes: its request, its reply, and what the caller may send after the request.
macro_rules! call {
    ($visibility:vis struct $request:ident $(($($fields:tt)*))? => $($rest:ty),*) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        $visibility struct $request $(($($fields)*))?;
        $crate::error::call!($request => $($rest),*);
    };
    ($request:ty => $reply:ty) => {
        $crate::error::call!($request => $reply, ());
    };
    ($request:ty => $reply:ty, $input:ty) => {
        impl pyrosome_mesh::Call for $request {
            const NAME: &str = stringify!($request);
            type Reply = $reply;
            type Error = $crate::error::Error;
            type Input = $input;
        }
    };
}
pub(crate) use call;

/// Whether a message tells of a system that was short of something, or of a disk that failed to answer. Causes come as
/// text from other processes and nodes, so this is all that is left of their kind.
pub(crate) fn is_transient(message: &str) -> bool {
    // EIO, ENFILE and EMFILE have no kind, and the same numbers on every system.
    let is_transient = |code: i32| {
        let kind = io::Error::from_raw_os_error(code).kind();
        matches!(code, 5 | 23 | 24)
            || matches!(kind, ErrorKind::OutOfMemory | ErrorKind::WouldBlock | ErrorKind::StaleNetworkFileHandle)
    };
    let mut codes = message.split("(os error ").skip(1).filter_map(|rest| rest.split_once(')')?.0.parse().ok());
    // libllama gives no number.
    codes.any(is_transient) || message.contains("Too many open files")
}

impl Error {
    /// Whether the same attempt may work later, with nothing changed by anyone.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::DiskUnavailable { .. }) || is_transient(&self.to_string())
    }

    pub(crate) fn stopping(mesh: &Mesh) -> Self {
        Self::Stopping(mesh.profile.name.clone())
    }

    pub(crate) fn instance(model: &ModelName, was_ready: bool, cause: String, blame: Blame) -> Self {
        let phase = if was_ready { "running" } else { "loading" };
        Self::Instance { model: model.to_string(), phase: phase.to_owned(), cause, blame }
    }
}
