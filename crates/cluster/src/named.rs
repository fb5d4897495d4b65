//! Named models: a model with its owner's settings, under a name that every node knows.

use crate::keep_alive::KeepAlive;
use pyrosome_mesh::{Members, PeerProblem, Report, section};
use pyrosome_planner::Options;
use pyrosome_store::ModelName;
use pyrosome_vocab::SamplingFields;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedModel {
    pub name: String,
    pub model: ModelName,
    pub options: Options,
    pub keep_alive: Option<KeepAlive>,
    pub defaults: RequestDefaults,
}

/// What a request gets if it has none of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestDefaults {
    pub system: Option<String>,
    pub sampling: SamplingFields,
    pub seed: Option<u64>,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
}

/// A name from some node's `config.toml`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NameStatus {
    pub name: String,
    pub model: String,
}

// Those of a node's own settings.
section!(pub(crate) struct NamedModels(Vec<NamedModel>));

impl NamedModel {
    /// Ollama's clients add a tag to a name that has none.
    pub fn is_called(&self, name: &str) -> bool {
        let name = name.trim().to_lowercase();
        name.strip_suffix(":latest").unwrap_or(&name) == self.name.to_lowercase()
    }
}

/// Of two with one name, the first counts. The order is the same on every node, and names outlast their node's absence.
fn definitions(members: &Members) -> impl Iterator<Item = (&Report, &NamedModel)> {
    let all = members.others().chain([&members.own]);
    let mut nodes = Vec::from_iter(all.filter(|node| !node.section::<NamedModels>().0.is_empty()));
    nodes.sort_by_key(|Report { profile, .. }| (!members.is_up(&profile.id), &profile.name, &profile.id));
    nodes.into_iter().flat_map(|node| node.section::<NamedModels>().0.iter().map(move |named| (node, named)))
}

pub(crate) fn named_model<'m>(members: &'m Members, name: &str) -> Option<&'m NamedModel> {
    definitions(members).map(|(_, named)| named).find(|named| named.is_called(name))
}

/// By name.
pub(crate) fn named_models(members: &Members) -> Vec<&NamedModel> {
    let mut first = BTreeMap::new();
    for (_, named) in definitions(members) {
        first.entry(named.name.to_lowercase()).or_insert(named);
    }
    first.into_values().collect()
}

pub(crate) fn name_statuses(members: &Members) -> Vec<NameStatus> {
    let status = |named: &NamedModel| NameStatus { name: named.name.clone(), model: named.model.to_string() };
    named_models(members).into_iter().map(status).collect()
}

/// One for each definition that another overrules.
pub(crate) fn name_conflicts(members: &Members) -> Vec<PeerProblem> {
    let mut first = BTreeMap::new();
    let conflict = |(node, named): (&'_ Report, &'_ NamedModel)| {
        let unnamed = NamedModel { name: String::new(), ..named.clone() };
        let (winner, used) =
            first.entry(named.name.to_lowercase()).or_insert_with(|| (node.profile.name.clone(), unnamed.clone()));
        let error = format!("node {winner} has another, which counts; make them the same, or remove one");
        let subject = format!("its [models.{}]", named.name);
        (unnamed != *used).then(|| PeerProblem::new(node.profile.name.clone(), subject, error))
    };
    definitions(members).filter(|(node, _)| members.is_up(&node.profile.id)).filter_map(conflict).collect()
}
