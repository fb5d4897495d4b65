//! Which files a model runs on, whatever they are called.
//!
//! A stamp costs nothing and recognises the very same files on one host. The content recognises any copy, but takes
//! reading the files once, which their node does while the instance loads.

use pyrosome_mesh::section;
use pyrosome_store::{Content, ModelName};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

const KEPT_STAMPS: usize = 16;
const SHOWN_DIGITS: usize = 8;

/// What identifies a model by name. Paths differ by case on most file systems, and other names do not.
pub(crate) fn key_of(model: &ModelName) -> String {
    match model {
        ModelName::Path { .. } => model.to_string(),
        _ => model.to_string().to_lowercase(),
    }
}

// By key: a node's whole copies of the models in use.
section!(pub(crate) struct Copies(BTreeMap<String, Signature>));

/// What is known of a node's whole copy of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// Equal for nodes that read the very same files.
    pub stamp: String,
    /// `None` if the files have yet to be read for it.
    pub content: Option<Content>,
}

/// Weights, tokenizer and templates. It is part of the format of `state.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub content: Option<Content>,
    /// Of copies that it has run on, the oldest first.
    stamps: Vec<String>,
    /// The ids of the nodes whose own files these are or were. Other files in their place were put there on purpose.
    pub holders: BTreeSet<String>,
    /// The path and node of one copy, for messages.
    place: String,
}

impl Identity {
    /// Notes a copy that has this identity.
    pub fn with_copy(mut self, copy: &Signature, place: &str) -> Self {
        if !self.stamps.contains(&copy.stamp) {
            // The first stays: answers that began before the content was known have nothing else.
            if self.stamps.len() >= KEPT_STAMPS {
                self.stamps.remove(1);
            }
            self.stamps.push(copy.stamp.clone());
        }
        Self { content: copy.content.clone().or(self.content), place: place.to_owned(), ..self }
    }

    pub fn has_content(&self, content: Option<&Content>) -> bool {
        self.content.as_ref().zip(content).is_some_and(|(own, other)| own.is_same(other))
    }

    /// False also where that cannot be told.
    pub fn matches(&self, copy: &Signature) -> bool {
        self.stamps.contains(&copy.stamp) || self.has_content(copy.content.as_ref())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.stamps.iter().any(|stamp| other.stamps.contains(stamp)) || self.has_content(other.content.as_ref())
    }

    /// Takes the content from a copy with one of its stamps that has been read since.
    pub fn learn<'c>(&mut self, mut copies: impl Iterator<Item = &'c Signature>) {
        if self.content.is_none() {
            self.content = copies.find_map(|copy| copy.content.clone().filter(|_| self.stamps.contains(&copy.stamp)));
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.place)?;
        self.content.as_ref().map_or(Ok(()), |Content { weights, settings, .. }| {
            write!(formatter, " (weights {weights:.SHOWN_DIGITS$}, tokenizer and settings {settings:.SHOWN_DIGITS$})")
        })
    }
}
