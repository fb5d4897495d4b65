//! The models that a request may name.

use super::Placer;
use super::room::Room;
use super::survey::Survey;
use super::topology::{MEASURING, topology};
use crate::devices::is_measured;
use crate::error::Error;
use crate::files::{Header, ListHeaders, ReadHeader, key_of, short_names_of};
use crate::instances::abilities::Abilities;
use crate::instances::status::{InstanceState, InstanceStatus};
use crate::named::{NamedModel, named_model, named_models};
use pyrosome_checkpoint::Model;
use pyrosome_mesh::blocking;
use pyrosome_planner::{EngineChoice, Options, Topology, rank};
use pyrosome_store::ModelName;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelCard {
    pub name: String,
    pub model: Model,
    /// Of its files.
    pub bytes: u64,
    /// Seconds since 1970.
    pub modified: u64,
    pub is_gguf: bool,
    pub instance: Option<InstanceStatus>,
    /// Present if `name` is that of a named model.
    pub named: Option<NamedModel>,
    /// That of its instance, or the one that it would get. `None` if it does not fit.
    planned_context: Option<usize>,
}

pub(super) fn architecture_of(model: &Model) -> String {
    let native = || format!("{:?}", model.config.family).to_lowercase();
    model.libllama.as_ref().map_or_else(native, |libllama| libllama.architecture.clone())
}

impl ModelCard {
    pub fn architecture(&self) -> String {
        architecture_of(&self.model)
    }

    pub fn abilities(&self) -> Abilities {
        let planned = self.instance.as_ref().filter(|instance| instance.engine.is_some());
        let own = self.named.as_ref().map_or_else(|| self.name.clone(), |named| named.model.to_string());
        let name = planned.map_or(&own, |instance| &instance.model);
        Abilities::of(name, &self.model, planned.is_none_or(|instance| instance.sees_images))
    }

    /// What its weights take in memory. GGUF is held as it is stored.
    pub fn held_bytes(&self) -> u64 {
        if self.is_gguf { self.bytes } else { self.model.held_bytes() }
    }

    /// What a request can count on. For a model that does not fit, its own limit.
    pub fn context(&self) -> usize {
        self.planned_context.unwrap_or(self.model.config.context)
    }
}

impl Placer {
    async fn card_of(&self, Header { name, model, bytes, modified, is_gguf }: Header, asked: &str) -> ModelCard {
        let cluster = self.registry.snapshot();
        let (named, record) = (named_model(&cluster.members, asked).cloned(), cluster.record_named(asked));
        let (name, options) = named.clone().map_or((name, Options::default()), |named| (named.name, named.options));
        let instance = record.map(|record| cluster.status(record));
        let suits = record.is_some_and(|record| record.suits(&options, None));
        let planned_context = match instance.as_ref().filter(|_| suits).map(|instance| instance.context) {
            None | Some(0) if options.context.is_some() => options.context,
            None | Some(0) => {
                self.context_if_loaded(&model, &record.map(|record| record.key()).unwrap_or_default(), &options).await
            }
            context => context,
        };
        ModelCard { name, model, bytes, modified, is_gguf, instance, named, planned_context }
    }

    /// Describes any model that a node has, whether or not it can run.
    pub async fn card(&self, name: &str) -> Result<ModelCard, Error> {
        let model = self.registry.model_named(name).await?;
        Ok(self.card_of(self.registry.files.ask_holder(&model, &ReadHeader(model.clone())).await?.1, name).await)
    }

    /// By name, aliases and short names included, the models that answer a request: those that are loaded and have not failed, and
    /// those that would fit if idle instances gave way. A named model is among them if a node has its files.
    pub async fn cards(&self) -> Vec<ModelCard> {
        let key = |name: &String| ModelName::parse(name).map_or(name.clone(), |name| key_of(&name));
        let headers = self.mesh.ask_all(&ListHeaders).await.into_iter().flat_map(|(_, list)| list).flatten();
        let (found, mut cards) = (BTreeMap::from_iter(headers.map(|header| (key(&header.name), header))), Vec::new());
        let members = self.mesh.members();
        for named in named_models(&members) {
            match found.get(&key_of(&named.model)) {
                Some(header) => cards.push(self.card_of(header.clone(), &named.name).await),
                // Its files may be listed under another name, or not at all.
                None => cards.extend(self.card(&named.name).await),
            }
        }
        cards.retain(|card| card.model.is_valid());
        let mut short_names = short_names_of(&self.registry.files.bindings().await, |key| found.contains_key(key));
        short_names.retain(|name, _| {
            named_model(&members, name).is_none() && self.registry.snapshot().ledger.named(name).is_none()
        });
        let is_hidden = |name: &String| named_model(&members, name).is_some() || short_names.contains_key(&key(name));
        let is_listed = |header: &Header| header.model.is_valid() && !is_hidden(&header.name);
        for header in found.into_values().filter(is_listed) {
            let name = header.name.clone();
            let card = self.card_of(header, &name).await;
            let answers = match &card.instance {
                Some(instance) => instance.state != InstanceState::Failed,
                None => card.planned_context.is_some(),
            };
            if answers {
                let aliases = card.instance.iter().flat_map(|instance| &instance.aliases);
                let aliases =
                    aliases.chain(short_names.iter().filter(|(_, own)| **own == key(&name)).map(|(short, _)| short));
                cards.extend(aliases.map(|alias| ModelCard { name: alias.clone(), ..card.clone() }));
                cards.push(card);
            }
        }
        cards.sort_by(|a, b| a.name.cmp(&b.name));
        cards.dedup_by(|a, b| a.name == b.name);
        cards
    }

    /// The context that a request would load it with, or `None` if it does not fit. It waits for nothing, and so is
    /// hopeful while nodes are still being measured. `key` is that of the instance that it would replace.
    pub(in crate::instances) async fn context_if_loaded(
        &self,
        model: &Model,
        key: &str,
        options: &Options,
    ) -> Option<usize> {
        let (survey, cluster) = (Survey::imagined(model.clone()), self.registry.snapshot());
        let (key, mut options) = (key.to_owned(), options.clone());
        // A header describes the model for the engine that it would get by itself.
        options.engine = EngineChoice::Auto;
        let find = move || {
            let without = |apart: &[String]| {
                let mut topology = topology(&cluster.members, &survey, apart, true, &[]);
                topology
                    .machines
                    .iter_mut()
                    .for_each(|machine| _ = machine.unfit.take_if(|reason| reason == MEASURING));
                topology
            };
            let best = |topology: &Topology| {
                rank(&survey.model, topology, &options).plans.into_iter().next().ok_or_else(String::new)
            };
            let (limit, room) = (survey.model.config.context, Room::around(&cluster, &key));
            let found = room.find(limit, without, best, |plan| Some(plan)).ok();
            found.map(|(plan, ..)| plan.context).or((!is_measured(&cluster.members)).then_some(limit))
        };
        blocking(find).await
    }
}
