use std::io;
use std::path::{Path, PathBuf};

use pyrosome_planner::size;

use crate::suggestion;
use crate::variant::{Choices, parts};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "{text:?} is not a model name: {reason}; write a short name such as qwen3:8b, org/repo, org/repo:TAG or a name that `pyrosome list` shows"
    )]
    InvalidName { text: String, reason: &'static str },
    #[error("{} does not exist; give the path of a .gguf file or of a checkpoint folder", .path.display())]
    MissingPath { path: PathBuf },
    #[error("no model folder holds {name}; add its folder with --models-dir, or name a repository as org/repo{}", suggestion(.name, &[]))]
    NotInFolders { name: String },
    #[error("{name} could mean {}; write it in the same letter case as one of them", .candidates.join(" or "))]
    AmbiguousName { name: String, candidates: Vec<String> },
    #[error("{model} holds no model that can run: {reason}; choose a GGUF file or a safetensors checkpoint")]
    NotAModel { model: String, reason: &'static str },
    #[error("{model} holds several variants; choose one as {model}:TAG, from {choices}")]
    TagNeeded { model: String, choices: Choices },
    #[error("{model} has no variant {tag}; choose from {choices}")]
    UnknownTag { model: String, tag: String, choices: Choices },
    #[error("{} is a GGUF file and runs as stored; leave out :{tag}", .path.display())]
    TagOnGguf { path: PathBuf, tag: String },
    #[error(
        "{name} is not on this machine and offline mode forbids a download; run without --offline or HF_HUB_OFFLINE"
    )]
    Offline { name: String },
    #[error("{endpoint:?} is not a hub address; set HF_ENDPOINT to an http or https URL")]
    InvalidEndpoint { endpoint: String },
    #[error("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}; set it to a whole number of seconds, such as 60")]
    InvalidTimeout { text: String },
    #[error("the hub token holds characters that no token has; check HF_TOKEN")]
    InvalidToken,
    #[error("the hub does not accept the token; set HF_TOKEN to a current one, or unset it for a public model")]
    RejectedToken,
    #[error(
        "the hub asks to wait {minutes} minutes; run again then, which resumes the download, or set HF_TOKEN for a higher limit"
    )]
    RateLimited { minutes: u64 },
    #[error("the hub has no repository {repo}; check the spelling, or set HF_TOKEN if it is private{}", suggestion(.repo, &[]))]
    UnknownRepository { repo: String },
    #[error("{repo} is gated; accept its terms on its hub page and set HF_TOKEN to a token of that account")]
    Gated { repo: String },
    #[error("the hub refused {what} with HTTP status {status}; check the name, HF_TOKEN and HF_ENDPOINT")]
    Refused { what: String, status: u16 },
    #[error("cannot get {what} from the hub: {cause}; check the network and run again, which resumes the download")]
    Network { what: String, cause: String },
    #[error("the hub's answer about {repo} is unusable: {reason}; check HF_ENDPOINT")]
    BadAnswer { repo: String, reason: String },
    #[error("{file} arrived twice with other contents than the hub lists; check any proxy or mirror and run again")]
    Corrupt { file: String },
    #[error("another process has locked {} and makes no progress; stop that process and run again", .path.display())]
    StuckDownload { path: PathBuf },
    #[error("cannot get {model} from another node: {cause}; run again, which resumes the transfer")]
    Peer { model: String, cause: String },
    #[error("the files of {model} were removed as they arrived; run again")]
    Vanished { model: String },
    #[error("the transfer was cancelled")]
    Cancelled,
    #[error("a thread for the transfer failed: {0}")]
    Thread(io::Error),
    #[error(transparent)]
    Checkpoint(#[from] pyrosome_checkpoint::Error),
    #[error("{cause}. Nothing was downloaded; {}", advice(.instead.as_deref()))]
    CannotRun { cause: String, instead: Option<String> },
    #[error("{model} is in use; unload it first, or cancel its download")]
    InUse { model: String },
    #[error("{model} needs {} more on the disk of {}, which has {} free; make space there, for example with `pyrosome rm`, or set PYROSOME_HOME to a larger disk", size(*.needed), .path.display(), size(*.free))]
    NoRoom { model: String, path: PathBuf, needed: u64, free: u64 },
    #[error("the disk is full: no space is left for {}; what has arrived is kept, so make space and run again", .path.display())]
    DiskFull { path: PathBuf },
    #[error("{} has format {found:?}, and this version reads format {known}; upgrade Pyrosome or set another PYROSOME_HOME", .path.display())]
    UnknownFormat { path: PathBuf, found: String, known: u32 },
    #[error("cannot use {}: {cause}; check its permissions and the free disk space", .path.display())]
    Disk { path: PathBuf, cause: io::Error },
}

fn advice(instead: Option<&str>) -> String {
    match instead {
        Some(model) => format!("{model} is a form of it that runs"),
        None => "no form of it that runs was found, and a GGUF conversion is the likeliest".to_owned(),
    }
}

impl Error {
    pub(crate) fn disk(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull { path: path.to_owned() },
            _ => Self::Disk { path: path.to_owned(), cause },
        }
    }

    pub(crate) fn is_forbidden(&self) -> bool {
        matches!(self, Self::Disk { cause, .. } if cause.kind() == io::ErrorKind::PermissionDenied)
    }

    /// Adds their sizes to the variants that the message lists.
    pub(crate) fn with_sizes(mut self, size_of: impl Fn(&str) -> Option<u64>) -> Self {
        if let Self::TagNeeded { choices, .. } | Self::UnknownTag { choices, .. } = &mut self {
            for choice in &mut choices.variants {
                choice.bytes = parts(&choice.file).iter().try_fold(0, |sum, part| size_of(part)?.checked_add(sum));
            }
            choices.variants.sort_by_key(|choice| choice.bytes);
        }
        self
    }

    /// Makes a list of variants say which of them fit in this much memory.
    pub fn with_memory(mut self, bytes: u64) -> Self {
        if let Self::TagNeeded { choices, .. } | Self::UnknownTag { choices, .. } = &mut self {
            choices.memory_bytes = Some(bytes);
        }
        self
    }
}
