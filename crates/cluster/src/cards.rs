//! The models that a request may name, described from their headers.

use crate::calls::Call;
use crate::ledger::key_of;
use crate::{Error, InstanceState, InstanceStatus, Node, lock};
use futures_util::future::join_all;
use pyrosome_checkpoint::{Checkpoint, Model, Problem};
use pyrosome_store::{Holdings, LocalModel, ModelName, StoredModel};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

const CACHED_HEADERS: usize = 4096;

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
        self.model.libllama.as_ref().map_or_else(native, |libllama| libllama.architecture.clone())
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
    /// No program can set it back.
    changed: (i64, i64),
}

impl Fingerprint {
    pub fn of(path: &Path) -> Self {
        let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let files =
            inside.chain([path.to_owned()]).filter_map(|path| path.metadata().ok()).filter(fs::Metadata::is_file);
        let none = Self { path: path.to_owned(), bytes: 0, modified: UNIX_EPOCH, changed: (0, 0) };
        files.fold(none, |all, file| Self {
            bytes: all.bytes + file.len(),
            modified: all.modified.max(file.modified().unwrap_or(UNIX_EPOCH)),
            changed: all.changed.max((file.ctime(), file.ctime_nsec())),
            ..all
        })
    }
}

/// Clients ask for the list often, and a header can take a tenth of a second to read.
#[derive(Default)]
pub(crate) struct Headers(Mutex<BTreeMap<String, Header>>);

#[derive(Default)]
struct Header {
    read: Option<(Fingerprint, Result<ModelCard, Error>)>,
    /// Held while it is read, so that requests for it share the work and those for others do not wait.
    turn: Arc<Mutex<()>>,
}

impl Headers {
    fn with<T>(&self, name: &str, look: impl FnOnce(&mut Header) -> T) -> T {
        let mut headers = lock(&self.0);
        if headers.len() >= CACHED_HEADERS && !headers.contains_key(name) {
            headers.clear();
        }
        look(headers.entry(name.to_owned()).or_default())
    }

    fn last_cards(&self) -> Vec<ModelCard> {
        lock(&self.0).values().filter_map(|header| header.read.as_ref()?.1.clone().ok()).collect()
    }
}

impl Node {
    /// Blocks while it reads.
    pub(crate) fn card_of(
        &self,
        StoredModel { name, local: LocalModel { path, quantize }, .. }: StoredModel,
    ) -> Result<ModelCard, Error> {
        let (name, headers) = (name.to_string(), &self.0.headers);
        let turn = headers.with(&name, |header| header.turn.clone());
        let (_turn, files) = (lock(&turn), Fingerprint::of(&path));
        if let Some((_, card)) = headers.with(&name, |header| header.read.clone()).filter(|(known, _)| *known == files)
        {
            return card;
        }
        let modified = files.modified.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs());
        let card = match Checkpoint::open(&path, quantize.as_deref()) {
            Ok(checkpoint) => {
                let (name, model) = (name.clone(), checkpoint.model().clone());
                Ok(ModelCard { name, model, bytes: files.bytes, modified, is_gguf: !path.is_dir(), instance: None })
            }
            // That says nothing of what is in the files, so it is not kept.
            Err(error) if matches!(error.problem, Problem::Unreadable(_)) => return Err(self.files_error(error)),
            Err(error) => Err(self.files_error(error)),
        };
        headers.with(&name, |header| header.read = Some((files, card.clone())));
        card
    }

    pub(crate) async fn own_card(&self, name: ModelName) -> Result<ModelCard, Error> {
        self.on_disk(move |node| {
            let found = node.0.store.model(&name).map_err(|error| node.files_error(error))?;
            node.card_of(found.ok_or_else(|| Error::UnknownModel(name.to_string()))?)
        })
        .await
    }

    /// Of the files here that can be used, and of this node's copies of the instances' models. While a disk cannot be
    /// read, those that were seen before stay listed.
    pub(crate) async fn own_cards(&self) -> Vec<ModelCard> {
        let loaded = self.peek(|state| state.loaded_models());
        let list = move |node: &Self| {
            let Holdings { found, unreadable } = node.0.store.models();
            let loaded = loaded.iter().filter_map(|name| node.0.store.model(name).ok()?);
            let is_complete = !unreadable.iter().any(|error| node.files_error(error).is_transient());
            Ok((Vec::from_iter(loaded.chain(found)), is_complete))
        };
        let ((models, mut is_complete), mut cards) = (self.on_disk(list).await.unwrap_or_default(), Vec::new());
        for model in models {
            match self.on_disk(move |node| node.card_of(model)).await {
                Ok(card) => cards.push(card),
                Err(Error::DiskUnavailable { .. }) => {
                    is_complete = false;
                    break;
                }
                Err(_) => {}
            }
        }
        // Of two cards with one name, the later counts.
        if is_complete { cards } else { [self.0.headers.last_cards(), cards].concat() }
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
                Err(damage @ (Error::Files { .. } | Error::DiskUnavailable { .. })) => failure = damage,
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
