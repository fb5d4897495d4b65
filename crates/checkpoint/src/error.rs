use std::io;
use std::path::{Path, PathBuf};

/// A model file that cannot be used, and why.
#[derive(Debug, thiserror::Error)]
#[error("{} {problem}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("cannot be read: {0}; check the path and its permissions")]
    Unreadable(io::Error),
    #[error("is truncated: {0}; download or copy it again")]
    Truncated(String),
    #[error("is corrupt: {0}; download or copy it again")]
    Corrupt(String),
    #[error("is incomplete: {0}; put all its parts in one folder, under their own names")]
    Incomplete(String),
    #[error("does not hold {0}")]
    Absent(String),
    #[error("is not a model: {0}; give a .gguf file, or a folder with config.json and .safetensors files")]
    NotAModel(String),
    #[error("is not supported: {0}; docs/models.md lists what runs")]
    Unsupported(String),
}

impl Problem {
    /// Names the first few of a model's `missing` parts.
    pub(crate) fn missing(missing: &[&PathBuf], parts: usize) -> Self {
        let name = |path: &&PathBuf| path.file_name().unwrap_or_default().display().to_string();
        let names = missing.iter().take(3).map(name).collect::<Vec<_>>().join(", ");
        let others = if missing.len() > 3 { format!(" and {} more", missing.len() - 3) } else { String::new() };
        Self::Incomplete(format!("of its {parts} parts it lacks {names}{others}"))
    }

    pub(crate) fn malformed(error: serde_json::Error) -> Self {
        Self::Corrupt(format!("its header is malformed ({})", error.to_string().escape_debug()))
    }

    pub(crate) fn at(self, path: &Path) -> Error {
        Error { path: path.to_owned(), problem: self }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated("it ends sooner than its header says".into()),
            _ => Self::Unreadable(error),
        }
    }
}

/// Text from a file, made safe and short enough for a one-line message.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(100).collect::<String>())
}
