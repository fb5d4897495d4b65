use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}; check that the model is whole and readable", .path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot load the tokenizer in {}: {reason}; download or convert the model again", .path.display())]
    Invalid { path: PathBuf, reason: String },
    #[error("the prompt has {bytes} bytes and the limit is {limit}; shorten it")]
    TooLong { bytes: usize, limit: usize },
    #[error("the tokenizer failed on this text: {reason}; change the text and try again")]
    Encode { reason: String },
    #[error("the tokenizer was lost: {reason}; try again, or load the model again")]
    Lost { reason: String },
    #[error("cannot start the tokenizer's process: {0}; check this machine's free memory and process limit")]
    Spawn(#[source] io::Error),
    #[error("the tokenizer's process lost its parent: {0}; it is not meant to be run directly")]
    Parent(#[source] io::Error),
}

impl Error {
    pub(crate) fn invalid(path: &Path, reason: impl ToString) -> Self {
        Self::Invalid { path: path.to_owned(), reason: reason.to_string() }
    }
}
