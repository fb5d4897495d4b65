//! The models that a request may name, described from their headers.

use crate::calls::Call;
use crate::files::blocking;
use crate::ledger::key_of;
use crate::{Error, InstanceState, InstanceStatus, Node, lock};
use futures_util::future::join_all;
use pyrosome_checkpoint::{Checkpoint, Model};
use pyrosome_store::{LocalModel, ModelName};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

const CACHED_HEADERS: usize = 1024;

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
}

impl ModelCard {
    pub fn architecture(&self) -> String {
        let native = || format!("{:?}", self.model.config.family).to_lowercase();
        self.model.foreign.as_ref().map_or_else(native, |foreign| foreign.architecture.clone())
    }

    /// What its weights take in memory. GGUF is held as it is stored.
    pub fn held_bytes(&self) -> u64 {
        if self.is_gguf { self.bytes } else { self.model.held_bytes() }
    }

    /// That of its instance, and otherwise the model's own limit.
    pub fn context(&self) -> usize {
        let planned = self.instance.as_ref().map(|instance| instance.context).filter(|&context| context > 0);
        planned.unwrap_or(self.model.config.context)
    }
}

/// Tells whether a model's file, or any file in its folder, has changed.
#[derive(Clone, PartialEq)]
pub(crate) struct Fingerprint {
    path: PathBuf,
    bytes: u64,
    modified: SystemTime,
}

impl Fingerprint {
    pub fn of(path: &Path) -> Self {
        let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let files =
            inside.chain([path.to_owned()]).filter_map(|path| path.metadata().ok()).filter(fs::Metadata::is_file);
        let (bytes, modified) = files.fold((0, UNIX_EPOCH), |(bytes, modified), file| {
            (bytes + file.len(), modified.max(file.modified().unwrap_or(UNIX_EPOCH)))
        });
        Self { path: path.to_owned(), bytes, modified }
    }
}

/// Clients ask for the list often, and a header can take a tenth of a second to read.
#[derive(Default)]
pub(crate) struct Headers(Mutex<BTreeMap<String, Header>>);

type Header = (Fingerprint, Result<Model, Error>);

impl Node {
    pub(crate) fn read_card(&self, name: &ModelName) -> Result<Option<ModelCard>, Error> {
        let found = self.0.store.find(name).map_err(|error| self.files_error(error))?;
        let Some(LocalModel { path, quantize }) = found else { return Ok(None) };
        let (name, files, mut headers) = (name.to_string(), Fingerprint::of(&path), lock(&self.0.headers.0));
        let model = match headers.get(&name).filter(|(known, _)| *known == files) {
            Some((_, model)) => model.clone(),
            None => {
                let opened = Checkpoint::open(&path, quantize.as_deref()).map_err(|error| self.files_error(error));
                let model = opened.map(|checkpoint| checkpoint.model().clone());
                if headers.len() >= CACHED_HEADERS {
                    headers.clear();
                }
                headers.insert(name.clone(), (files.clone(), model.clone()));
                model
            }
        }?;
        let modified = files.modified.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs());
        Ok(Some(ModelCard { name, model, bytes: files.bytes, modified, is_gguf: !path.is_dir(), instance: None }))
    }

    pub(crate) async fn own_card(&self, name: ModelName) -> Result<ModelCard, Error> {
        let node = self.clone();
        blocking(move || node.read_card(&name)?.ok_or_else(|| Error::UnknownModel(name.to_string()))).await
    }

    /// Of the files here that can be used, and of this node's copies of the instances' models.
    pub(crate) async fn own_cards(&self) -> Vec<ModelCard> {
        let loaded: Vec<_> = self.peek(|state| state.ledger.live().map(|(_, one)| one.spec.model.clone()).collect());
        let (node, listed) = (self.clone(), self.local_models().await);
        blocking(move || {
            let listed = listed.into_iter().filter_map(|name| ModelName::parse(&name).ok());
            listed.chain(loaded).filter_map(|name| node.read_card(&name).ok().flatten()).collect()
        })
        .await
    }

    /// The model that a request means by this name, alias or instance id.
    pub(crate) fn model_named(&self, name: &str) -> Result<ModelName, Error> {
        let known = self.peek(|state| state.ledger.named(name).map(|record| record.spec.model.clone()));
        known.or_else(|| ModelName::parse(name).ok()).ok_or_else(|| Error::UnknownModel(format!("{name:?}")))
    }

    /// The first node that has the model answers, this one if it can. Gives that node's id too.
    pub(crate) async fn ask_holder<T: serde::de::DeserializeOwned>(
        &self,
        model: &ModelName,
        call: impl Fn() -> Call,
    ) -> Result<(String, T), Error> {
        let mut nodes = self.peek(|state| state.members.up_ids());
        nodes.sort_by_key(|node| node != self.id());
        let mut failure = Error::UnknownModel(model.to_string());
        for node in nodes {
            match self.ask(&node, call()).await {
                Ok(answer) => return Ok((node, answer)),
                Err(damage @ Error::Files { .. }) => failure = damage,
                // That node may well have the model.
                Err(silence @ Error::Unreachable { .. }) if matches!(failure, Error::UnknownModel(_)) => {
                    failure = silence
                }
                Err(_) => {}
            }
        }
        Err(failure)
    }

    fn instance_of(&self, name: &str) -> Option<InstanceStatus> {
        self.peek(|state| state.ledger.named(name).map(|record| state.instance_status(record)))
    }

    /// Describes any model that a node has, whether or not it can run.
    pub async fn card(&self, name: &str) -> Result<ModelCard, Error> {
        let model = self.model_named(name)?;
        let (_, card) = self.ask_holder::<ModelCard>(&model, || Call::Card(model.clone())).await?;
        Ok(ModelCard { instance: self.instance_of(name), ..card })
    }

    /// By name, aliases included, the models that answer a request: those that are loaded and have not failed, and
    /// those that would fit if idle instances gave way.
    pub async fn cards(&self) -> Vec<ModelCard> {
        let nodes = self.peek(|state| state.members.up_ids());
        let lists = join_all(nodes.iter().map(|node| self.ask::<Vec<ModelCard>>(node, Call::Cards))).await;
        let keyed =
            |card: ModelCard| (ModelName::parse(&card.name).map_or(card.name.clone(), |name| key_of(&name)), card);
        let found: BTreeMap<_, _> = lists.into_iter().flatten().flatten().map(keyed).collect();
        let mut cards = Vec::new();
        for mut card in found.into_values().filter(|card| card.model.is_valid()) {
            card.instance = self.instance_of(&card.name);
            let answers = match &card.instance {
                Some(instance) => instance.state != InstanceState::Failed,
                None => self.could_place(&card.model).await,
            };
            if answers {
                let aliases = card.instance.iter().flat_map(|instance| &instance.aliases);
                cards.extend(aliases.map(|alias| ModelCard { name: alias.clone(), ..card.clone() }));
                cards.push(card);
            }
        }
        cards.sort_by(|a, b| a.name.cmp(&b.name));
        cards.dedup_by(|a, b| a.name == b.name);
        cards
    }
}
