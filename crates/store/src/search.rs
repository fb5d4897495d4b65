//! Searching the hub.

use crate::hub::Repository;
use crate::{Error, Store};
use serde::Deserialize;

const TASKS: [&str; 6] = [
    "text-generation",
    "conversational",
    "image-text-to-text",
    "feature-extraction",
    "sentence-similarity",
    "text-ranking",
];
const SUBJECT: &str = "the hub's search";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Listing {
    pub id: String,
    pub downloads: u64,
    pub likes: u64,
    pub last_modified: String,
    pub tags: Vec<String>,
}

impl Listing {
    /// Whether its tags show a language model in a format that is read. Only its headers can say for certain.
    pub fn may_run(&self) -> bool {
        let has_any = |wanted: &[&str]| self.tags.iter().any(|tag| wanted.contains(&tag.as_str()));
        has_any(&["gguf", "safetensors"]) && has_any(&TASKS)
    }
}

impl Store {
    /// The most downloaded models that match `query`.
    pub async fn search(&self, query: &str, limit: usize) -> Result<Vec<Listing>, Error> {
        if self.is_offline() {
            return Err(Error::Offline { name: SUBJECT.to_owned() });
        }
        let hub = Repository::new(&self.0.config, SUBJECT)?;
        let mut url = hub.url("api/models");
        url.query_pairs_mut().extend_pairs([("search", query), ("sort", "downloads"), ("limit", &limit.to_string())]);
        let (mut found, _) = hub.page::<Vec<Listing>>(&url).await?;
        found.truncate(limit);
        Ok(found)
    }
}
