use std::fmt;
use std::path::{self, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::variant::is_gguf;
use crate::{Error, address};

/// The tag that leaves the quantization to Pyrosome.
pub(crate) const AUTO: &str = "AUTO";
const MAX_WORD_BYTES: usize = 200;
/// What browsers and file managers put into names, beside letters and digits.
const PUNCTUATION: &str = "-_.+ ()[],@=";

/// A model as a user names it. A tag picks a GGUF file, or the type that safetensors are quantized to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ModelName {
    Hub { repo: String, tag: Option<String> },
    Named { name: String, tag: Option<String> },
    Path { path: PathBuf, tag: Option<String> },
}

impl ModelName {
    /// Reads a name or a hub's address from an untrusted source. The result is never a path.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut name = Self::as_spelled(text)?;
        let (Self::Hub { tag, .. } | Self::Named { tag, .. } | Self::Path { tag, .. }) = &mut name;
        match tag {
            // Such as `8b`.
            Some(size) if size.starts_with(|first: char| first.is_ascii_digit()) => size.make_ascii_lowercase(),
            Some(tag) => tag.make_ascii_uppercase(),
            None => {}
        }
        Ok(name)
    }

    /// The same with the tag in the letter case that it has.
    pub(crate) fn as_spelled(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let invalid = |reason| Error::InvalidName { text: text.chars().take(MAX_WORD_BYTES).collect(), reason };
        let addressed = address::name_in(text).transpose().map_err(invalid)?;
        let text = addressed.as_deref().unwrap_or(text);
        let (body, tag) = match text.split_once(':') {
            Some((body, tag)) => (body, Some(tag)),
            None => (text, None),
        };
        if body.starts_with(['/', '~', '.']) {
            return Err(invalid("paths are accepted on the command line only"));
        }
        body.split('/').chain(tag).try_for_each(check_word).map_err(invalid)?;
        // Ollama's clients add this tag to a name that has none.
        let tag = tag.filter(|tag| !tag.eq_ignore_ascii_case("latest")).map(str::to_owned);
        match body.matches('/').count() {
            0 => Ok(Self::Named { name: body.to_owned(), tag }),
            1 => Ok(Self::Hub { repo: body.to_owned(), tag }),
            _ => Err(invalid("it has more than one slash")),
        }
    }

    /// Reads a name that may also be the path of a file or folder.
    pub fn from_command_line(text: &str) -> Result<Self, Error> {
        let (body, tag) = match text.trim().rsplit_once(':') {
            Some((body, tag)) if check_word(tag).is_ok() => (body, Some(tag.to_ascii_uppercase())),
            _ => (text.trim(), None),
        };
        for (path, tag) in [(Path::new(text), None), (Path::new(body), tag)] {
            if path.exists() {
                // Links stay unresolved: in a Hugging Face cache they lead to files named by a hash.
                let path = path::absolute(path).map_err(Error::disk(path))?;
                return Ok(Self::Path { path: path.components().collect(), tag });
            }
        }
        if looks_like_path(body) && address::name_in(text.trim()).is_none() {
            return Err(Error::MissingPath { path: body.into() });
        }
        Self::parse(text)
    }

    pub fn tag(&self) -> Option<&str> {
        let (Self::Hub { tag, .. } | Self::Named { tag, .. } | Self::Path { tag, .. }) = self;
        tag.as_deref()
    }

    /// The repository, name or path alone.
    pub fn untagged(&self) -> String {
        match self {
            Self::Hub { repo: body, .. } | Self::Named { name: body, .. } => body.clone(),
            Self::Path { path, .. } => path.to_string_lossy().into_owned(),
        }
    }

    /// Reads a name as the store lists it. A path need not exist on this machine.
    pub fn as_listed(text: &str) -> Result<Self, Error> {
        if !text.starts_with('/') {
            return Self::parse(text);
        }
        Ok(match text.rsplit_once(':').filter(|(_, tag)| check_word(tag).is_ok() && !is_gguf(tag)) {
            Some((path, tag)) => Self::Path { path: path.into(), tag: Some(tag.to_ascii_uppercase()) },
            None => Self::Path { path: text.into(), tag: None },
        })
    }

    /// Names also arrive deserialized, without passing through `parse`.
    pub(crate) fn check(&self) -> Result<(), Error> {
        match (self, Self::parse(&self.to_string())) {
            (Self::Path { .. }, _)
            | (Self::Hub { .. }, Ok(Self::Hub { .. }))
            | (Self::Named { .. }, Ok(Self::Named { .. })) => Ok(()),
            (_, Err(error)) => Err(error),
            (_, Ok(_)) => Err(Error::InvalidName { text: self.to_string(), reason: "only a repository has a slash" }),
        }
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = self.untagged();
        match self.tag() {
            Some(tag) => formatter.pad(&format!("{body}:{tag}")),
            None => formatter.pad(&body),
        }
    }
}

fn check_word(word: &str) -> Result<(), &'static str> {
    if word.is_empty() {
        Err("a part of it is empty")
    } else if word.len() > MAX_WORD_BYTES {
        Err("it is too long")
    } else if word.starts_with('.') || word.contains("..") {
        Err("it has a leading or a double dot")
    } else if word.trim() != word {
        Err("a part of it starts or ends with a space")
    } else if !word.chars().all(is_allowed) {
        Err("only letters, digits, spaces and - _ . + ( ) [ ] , @ = are allowed")
    } else {
        Ok(())
    }
}

/// macOS writes an accent as a character of its own, which is no letter.
fn is_allowed(character: char) -> bool {
    match character.is_ascii() {
        true => character.is_ascii_alphanumeric() || PUNCTUATION.contains(character),
        false => !character.is_control() && !character.is_whitespace(),
    }
}

/// A file's or folder's name as a part of a model's name, with `_` for what that cannot hold.
pub(crate) fn as_word(name: &str) -> String {
    name.trim().replace(|character| !is_allowed(character), "_").replace("..", "__")
}

fn looks_like_path(text: &str) -> bool {
    let lowercase = text.to_ascii_lowercase();
    text.starts_with(['/', '.', '~'])
        || text.matches('/').count() > 1
        || ["/", ".gguf", ".safetensors"].iter().any(|ending| lowercase.ends_with(ending))
}
