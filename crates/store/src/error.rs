use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{text:?} is not a model name: {reason}; write org/repo, org/repo:TAG or a name from a model folder")]
    InvalidName { text: String, reason: &'static str },
    #[error("{} does not exist; give the path of a .gguf file or of a checkpoint folder", .path.display())]
    MissingPath { path: PathBuf },
    #[error("no model folder holds {name}; add its folder with --models-dir, or name a repository as org/repo")]
    NotInFolders { name: String },
    #[error("{name} could mean {}; write it in the same letter case as one of them", .candidates.join(" or "))]
    AmbiguousName { name: String, candidates: Vec<String> },
    #[error("{model} holds no model that can run: {reason}; choose a GGUF file or a safetensors checkpoint")]
    NotAModel { model: String, reason: &'static str },
    #[error("{model} holds several variants; choose one as {model}:TAG, from {}", .variants.join(", "))]
    TagNeeded { model: String, variants: Vec<String> },
    #[error("{model} has no variant {tag}; choose from {}", .variants.join(", "))]
    UnknownTag { model: String, tag: String, variants: Vec<String> },
    #[error("{file} is one part of a GGUF in several files, which is not supported; choose a variant in one file")]
    SplitGguf { file: String },
    #[error("{} is a GGUF file and runs as stored; leave out :{tag}", .path.display())]
    TagOnGguf { path: PathBuf, tag: String },
    #[error("{name} is not on this machine and offline mode forbids a download; run without --offline")]
    Offline { name: String },
    #[error("{endpoint:?} is not a hub address; set HF_ENDPOINT to an http or https URL")]
    InvalidEndpoint { endpoint: String },
    #[error("the hub token holds characters that no token has; check HF_TOKEN")]
    InvalidToken,
    #[error("the hub has no repository {repo}; check the spelling, or set HF_TOKEN if it is private")]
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
    #[error("another process is downloading {repo} and makes no progress; stop that process and run again")]
    StuckDownload { repo: String },
    #[error("{} has format {found:?}, and this version reads format {known}; upgrade Pyrosome or set another PYROSOME_HOME", .path.display())]
    UnknownFormat { path: PathBuf, found: String, known: u32 },
    #[error("cannot use {}: {cause}; check its permissions and the free disk space", .path.display())]
    Disk { path: PathBuf, cause: io::Error },
}

impl Error {
    pub(crate) fn disk(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Disk { path: path.to_owned(), cause }
    }
}
