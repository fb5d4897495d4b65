//! Who has a model's files.

use crate::error::{Error, call};
use crate::files::{Depth, Holding, Identity, WholeCopy};
use crate::instances::draft::Draft;
use crate::instances::expert_load::{self, ExpertLoad};
use pyrosome_checkpoint::Model;
use pyrosome_mesh::Mesh;
use pyrosome_planner::EngineChoice;
use pyrosome_store::{Content, ModelName, Shards};
use std::collections::{BTreeMap, BTreeSet};

// Asks for a node's copy of a model, as this engine would run it.
call!(pub(super) struct Inspect(pub ModelName, pub Depth, pub EngineChoice) => (Holding, ExpertLoad));

pub(super) struct Survey {
    pub model: Model,
    /// By node. `None` takes every node to have the files.
    holdings: Option<BTreeMap<String, Result<Holding, Error>>>,
    /// What all ranks are to read, once that had to be settled.
    pub content: Option<Content>,
    /// A hub's model may lie on one node at an older revision. Under any other name it would be another model.
    pub has_revisions: bool,
    /// The files that the instance must run on. `None` leaves the choice to its plan.
    pub bound: Option<Identity>,
    /// Whether those are others than it has run on so far.
    pub is_replaced: bool,
    pub draft: Option<Draft>,
    pub expert_load: ExpertLoad,
}

impl Survey {
    pub fn imagined(model: Model) -> Self {
        let (holdings, content, bound, draft, expert_load) = Default::default();
        Self { model, holdings, content, has_revisions: false, bound, is_replaced: false, draft, expert_load }
    }

    /// Why one of these nodes could not say what it has.
    pub fn failure_among(&self, nodes: &BTreeSet<String>) -> Option<&Error> {
        let mut errors = nodes.iter().filter_map(|node| self.holdings.as_ref()?.get(node)?.as_ref().err());
        errors.find(|error| matches!(error, Error::Files { .. } | Error::DiskUnavailable { .. }))
    }

    pub fn all_wholes(&self) -> impl Iterator<Item = (&String, &WholeCopy)> {
        self.holdings.iter().flatten().filter_map(|(node, holding)| Some((node, holding.as_ref().ok()?.0.as_ref()?)))
    }

    pub fn all_shard_sets(&self) -> impl Iterator<Item = (&String, &Shards)> {
        self.holdings.iter().flatten().filter_map(|(node, holding)| Some((node, holding.as_ref().ok()?.1.as_ref()?)))
    }

    /// The whole copies that match the description.
    pub fn wholes(&self) -> impl Iterator<Item = (&String, &WholeCopy)> {
        self.all_wholes().filter(|(_, whole)| whole.model == self.model)
    }

    pub fn whole(&self, node: &str) -> Option<&WholeCopy> {
        self.holdings.as_ref()?.get(node)?.as_ref().ok()?.0.as_ref().filter(|whole| whole.model == self.model)
    }

    pub fn shard_sets(&self) -> impl Iterator<Item = (&String, &Shards)> {
        self.all_shard_sets().filter(|(_, shards)| shards.model == self.model)
    }

    pub fn has_only_shards(&self) -> bool {
        self.holdings.is_some() && self.wholes().next().is_none()
    }

    pub fn has_files(&self, node: &str) -> bool {
        self.holdings.is_none() || self.whole(node).is_some()
    }

    pub fn objection(&self, node: &str, download: bool) -> Option<String> {
        let whole = match self.holdings.as_ref()?.get(node) {
            Some(Ok(holding)) => holding.0.as_ref(),
            Some(Err(error)) => return Some(format!("cannot use it ({error})")),
            None => return Some("has only just joined".to_owned()),
        };
        let is_other = whole.is_some_and(|whole| whole.is_original && whole.model != self.model) || self.dissents(node);
        if is_other && !self.has_revisions {
            return Some("has different files under that name".to_owned());
        }
        let has_some = self.has_files(node) || self.shard_sets().any(|(id, _)| id == node);
        let can_get = self.model.libllama.is_some() || download && self.wholes().next().is_some();
        (!has_some && !can_get).then(|| "does not have its files".to_owned())
    }

    /// Asks every node.
    pub async fn take(mesh: &Mesh, name: &ModelName, depth: Depth, engine: EngineChoice) -> Result<Self, Error> {
        let (nodes, mut expert_load) = (Vec::from_iter(mesh.members().staying_ids()), ExpertLoad::new());
        let mut holdings = BTreeMap::new();
        for (node, reply) in mesh.ask_each(nodes, &Inspect(name.clone(), depth, engine)).await {
            reply.iter().for_each(|(_, load)| expert_load::add(&mut expert_load, load));
            let valid = |((whole, shards), _): (Holding, _)| {
                (whole.filter(|whole| whole.model.is_valid()), shards.filter(|shards| shards.model.is_valid()))
            };
            holdings.insert(node, reply.map(valid));
        }
        // An original outranks a copy, and that a shard.
        let described = holdings.values().flatten().filter_map(|(whole, shards)| {
            let whole = whole.as_ref().map(|whole| (1 + u8::from(whole.is_original), &whole.model));
            whole.or(shards.as_ref().map(|shards| (0, &shards.model)))
        });
        let described: Vec<_> = described.collect();
        let errors = || holdings.values().filter_map(|holding| holding.as_ref().err());
        let damage = errors().filter(|error| matches!(error, Error::Files { .. } | Error::DiskUnavailable { .. }));
        let damage = damage.min_by_key(ToString::to_string);
        // Every node must pick the same one, so it is the commonest, and not its own.
        let best = described.iter().max_by_key(|one| (one.0, described.iter().filter(|other| other == one).count()));
        match (best, damage) {
            (None | Some((0, _)), Some(damage)) => Err(damage.clone()),
            (None, None) => {
                // A node that is up and silent may well have it.
                let silence = holdings.iter().find_map(|(node, holding)| match holding {
                    Err(silence @ Error::Unreachable { .. }) if mesh.members().is_up(node) => Some(silence.clone()),
                    _ => None,
                });
                Err(silence.unwrap_or_else(|| Error::UnknownModel(name.to_string())))
            }
            (Some(&(_, model)), _) => {
                let (model, has_revisions) = (model.clone(), matches!(name, ModelName::Hub { .. }));
                Ok(Survey { holdings: Some(holdings), has_revisions, expert_load, ..Survey::imagined(model) })
            }
        }
    }
}
