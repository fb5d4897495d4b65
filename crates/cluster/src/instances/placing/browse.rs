//! What `list`, `search` and `show` say of models: what they are, whether they fit, and how fast they would run.

use super::Placer;
use super::cards::architecture_of;
use super::fit::Fit;
use crate::error::Error;
use crate::files::{CatalogModel, ListHeaders, ModelCopy, ReadHeader, key_of};
use crate::named::{NameStatus, name_statuses};
use futures_util::{StreamExt, stream};
use pyrosome_checkpoint::Model;
use pyrosome_planner::Options;
use pyrosome_store::{Extent, HubVariant, ModelName, Shorthand, short_names_with};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::timeout;

/// Each result takes a few requests to the hub.
const RESULTS_AT_ONCE: usize = 8;
const RESULT_DEADLINE: Duration = Duration::from_secs(45);
/// Most of what the hub finds may be of other kinds.
const HUB_LISTINGS: usize = 100;

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelList {
    pub models: Vec<ListedModel>,
    /// Whether or not their models are downloaded.
    pub named_models: Vec<NameStatus>,
    /// As in `Catalog`.
    pub absent: Vec<String>,
    pub unreadable: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct ListedModel {
    #[serde(flatten)]
    pub files: CatalogModel,
    pub fit: Fit,
}

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct SearchResults {
    pub results: Vec<SearchResult>,
    /// Why the hub's results are missing, if they are.
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct SearchResult {
    /// What to type.
    pub name: String,
    /// What that means.
    pub model: String,
    pub bytes: Option<u64>,
    pub is_downloaded: bool,
    pub fit: Fit,
}

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelDetails {
    pub model: String,
    pub architecture: String,
    /// `None` for an architecture that only libllama knows.
    pub parameters: Option<u64>,
    /// Those of its weights in memory, the commonest first.
    pub types: Vec<String>,
    /// Its own limit.
    pub context: usize,
    pub layers: usize,
    pub embedding_length: usize,
    pub sees_images: bool,
    pub only_embeds: bool,
    /// Of its files.
    pub bytes: u64,
    pub is_downloaded: bool,
    pub fit: Fit,
    pub copies: Vec<ModelCopy>,
    /// Those of its repository, if it is not downloaded.
    pub variants: Vec<HubVariant>,
    pub notes: Vec<String>,
}

struct Assessment {
    name: ModelName,
    /// `None` if the size of a hub's model rules it out.
    model: Option<Model>,
    bytes: u64,
    is_downloaded: bool,
    fit: Fit,
}

fn failed(error: Error) -> Fit {
    match error {
        Error::Files { cause, .. } => Fit::Unusable { reason: cause },
        error => Fit::Unknown { reason: error.to_string() },
    }
}

/// How many values it has, and their types.
fn weights_of(model: &Model) -> (Option<u64>, Vec<String>) {
    if let Some(libllama) = &model.libllama {
        return (None, libllama.types.iter().map(ToString::to_string).collect());
    }
    let mut counts = BTreeMap::<String, u64>::new();
    for (weight, tensor) in &model.tensors {
        let values = model.whole(*weight).shape().iter().fold(1, |all: u64, &size| all.saturating_mul(size as u64));
        let count = counts.entry(tensor.held.to_string()).or_default();
        *count = count.saturating_add(values);
    }
    let mut types = Vec::from_iter(counts.keys().cloned());
    types.sort_by_key(|name| std::cmp::Reverse(counts[name]));
    (Some(counts.into_values().fold(0, u64::saturating_add)), types)
}

impl Placer {
    async fn fit_of(&self, name: &ModelName, model: Model, options: &Options) -> Fit {
        if !model.is_valid() {
            return Fit::Unusable { reason: "its description is out of range".to_owned() };
        }
        self.await_measurements().await;
        self.best_plan(key_of(name), model, options).await.into()
    }

    /// Every model of which some node has files.
    pub async fn list_models(&self) -> ModelList {
        let (files, options) = (&self.registry.files, Options::default());
        let key = |name: &str| ModelName::as_listed(name).map_or(name.to_owned(), |name| key_of(&name));
        let headers = self.mesh.ask_all(&ListHeaders).await.into_iter().flat_map(|(_, list)| list).flatten();
        let mut headers = BTreeMap::from_iter(headers.map(|header| (key(&header.name), header)));
        let (catalog, mut models) = (files.catalog().await, Vec::new());
        for one in catalog.models {
            let Ok(name) = ModelName::as_listed(&one.name) else { continue };
            let fit = match headers.remove(&key_of(&name)) {
                Some(header) => self.fit_of(&name, header.model, &options).await,
                None if one.copies.iter().all(|copy| copy.extent != Extent::Whole) => {
                    Fit::Unknown { reason: "no node has all of it; `pyrosome pull` gets the rest".to_owned() }
                }
                None => match files.ask_holder(&name, &ReadHeader(name.clone())).await {
                    Ok((_, header)) => self.fit_of(&name, header.model, &options).await,
                    Err(error) => failed(error),
                },
            };
            models.push(ListedModel { files: one, fit });
        }
        let named_models = name_statuses(&self.mesh.members());
        ModelList { models, named_models, absent: catalog.absent, unreadable: catalog.unreadable }
    }

    /// From a node's files, or else from the hub. It makes no short name mean anything.
    async fn assess(&self, name: &ModelName, options: &Options) -> Result<Assessment, Error> {
        let files = &self.registry.files;
        let meant = files.recall(name, false).await?.model;
        if let Some(meant) = &meant {
            match files.ask_holder(meant, &ReadHeader(meant.clone())).await {
                Ok((_, header)) => {
                    let fit = self.fit_of(meant, header.model.clone(), options).await;
                    let name = files.spelling(meant).await;
                    return Ok(Assessment {
                        name,
                        model: Some(header.model),
                        bytes: header.bytes,
                        is_downloaded: true,
                        fit,
                    });
                }
                Err(Error::UnknownModel(_)) if matches!(meant, ModelName::Hub { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        let chosen = self.choose_variant(meant.as_ref().unwrap_or(name), options).await?;
        let HubVariant { name, bytes, .. } = chosen.variant;
        Ok(Assessment { name, model: chosen.model, bytes, is_downloaded: false, fit: chosen.plan.into() })
    }

    async fn search_result(&self, name: ModelName) -> SearchResult {
        let (repo, is_short) = (Shorthand::of(&name).map(|short| short.repo), matches!(name, ModelName::Named { .. }));
        let (model, bytes, is_downloaded, fit) =
            match timeout(RESULT_DEADLINE, self.assess(&name, &Options::default())).await {
                Ok(Ok(found)) => (found.name.to_string(), Some(found.bytes), found.is_downloaded, found.fit),
                // The hub's failures and its models' flaws both come as text.
                Ok(Err(Error::Files { cause, .. })) => {
                    (repo.unwrap_or_default(), None, false, Fit::Unknown { reason: cause })
                }
                Ok(Err(error)) => (repo.unwrap_or_default(), None, false, failed(error)),
                Err(_) => {
                    (repo.unwrap_or_default(), None, false, Fit::Unknown { reason: "the hub is too slow".to_owned() })
                }
            };
        SearchResult { name: if is_short { name.to_string() } else { model.clone() }, model, bytes, is_downloaded, fit }
    }

    /// Up to `limit` short names that have these words, and as many of the hub's most downloaded language models.
    pub async fn search_models(&self, words: &str, limit: usize) -> SearchResults {
        let short = short_names_with(words).into_iter().take(limit).filter_map(|name| ModelName::parse(name).ok());
        let (mut names, mut notes) = (Vec::from_iter(short), Vec::new());
        let covered = Vec::from_iter(names.iter().filter_map(Shorthand::of).map(|short| short.repo.to_lowercase()));
        match self.registry.files.search_hub(words, HUB_LISTINGS).await {
            Ok(listings) => {
                let others = listings.iter().filter(|one| one.may_run() && !covered.contains(&one.id.to_lowercase()));
                names.extend(others.filter_map(|one| ModelName::parse(&format!("{}:auto", one.id)).ok()).take(limit));
            }
            Err(_) if self.registry.files.disk.store.is_offline() => {
                notes.push("the hub was not searched, because of --offline or HF_HUB_OFFLINE".to_owned());
            }
            Err(error) => notes.push(format!("the hub was not searched: {error}")),
        }
        let results = stream::iter(names).map(|name| self.search_result(name)).buffered(RESULTS_AT_ONCE);
        SearchResults { results: results.collect().await, notes }
    }

    pub async fn show_model(&self, name: &ModelName, options: &Options) -> Result<ModelDetails, Error> {
        let (files, disk) = (&self.registry.files, &self.registry.files.disk);
        let Assessment { name, model, bytes, is_downloaded, fit } = self.assess(name, options).await?;
        let from_hub = |error| disk.store_error(error);
        let model =
            if let Some(model) = model { model } else { disk.store.describe_remote(&name).await.map_err(from_hub)? };
        let variants =
            if is_downloaded { Vec::new() } else { disk.store.hub_variants(&name).await.map_err(from_hub)?.0 };
        let is_it = |one: &CatalogModel| ModelName::as_listed(&one.name).is_ok_and(|one| key_of(&one) == key_of(&name));
        let (parameters, types) = weights_of(&model);
        Ok(ModelDetails {
            copies: files.catalog().await.models.into_iter().filter(is_it).flat_map(|one| one.copies).collect(),
            model: name.to_string(),
            architecture: architecture_of(&model),
            context: model.config.context,
            layers: model.config.depth(),
            embedding_length: model.config.hidden,
            sees_images: crate::instances::abilities::Abilities::of(&name.to_string(), &model, true).tower.is_some(),
            only_embeds: model.only_embeds(),
            notes: model.notes,
            parameters,
            types,
            bytes,
            is_downloaded,
            fit,
            variants,
        })
    }
}
