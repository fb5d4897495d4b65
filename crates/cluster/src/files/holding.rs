//! What a node tells the planning node about its files of one model.

use super::blocking;
use super::jobs::{Job, Task};
use crate::expert_load::ExpertLoad;
use crate::ledger::key_of;
use crate::{EngineChoice, Error, Node};
use pyrosome_checkpoint::{Checkpoint, Disk, Model};
use pyrosome_store::{Content, LocalModel, ModelName, Shards, Whole};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Holding {
    pub whole: Option<WholeCopy>,
    pub shards: Option<Shards>,
    pub load: ExpertLoad,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WholeCopy {
    pub model: Model,
    /// False for a copy of a model in another node's folder.
    pub is_original: bool,
    /// Equal for nodes that read the very same files.
    pub stamp: String,
    /// `None` if the files have yet to be read for it.
    pub content: Option<Content>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Look {
    /// A `config.json` is enough, as for a preview of plans.
    Description,
    Weights,
    /// The content too, which takes reading every file once.
    Content,
}

impl Node {
    pub(super) fn can_download(&self, model: &ModelName) -> bool {
        matches!(model, ModelName::Hub { .. }) && !self.0.store.is_offline()
    }

    /// The store's stamps mean something on one host only.
    pub(super) fn stamp_here(&self, stamp: &str) -> String {
        format!("{} {stamp}", self.0.profile.host)
    }

    pub(super) async fn examine(&self, model: &ModelName, identify: bool) -> Result<Option<Whole>, Error> {
        let job = Job::begin(self, model, Task::Examine);
        let examined = self.0.store.examine(model, identify, &job.progress);
        job.watch(async { examined.await.map_err(|error| self.store_error(error)) }).await
    }

    pub(crate) async fn inspect(&self, model: &ModelName, look: Look, engine: EngineChoice) -> Result<Holding, Error> {
        let whole = if look == Look::Description {
            let (store, name) = (self.0.store.clone(), model.clone());
            let found = blocking(move || store.find(&name)).await.map_err(|error| self.store_error(error))?;
            found.map(|local| Whole { local, is_original: true, stamp: String::new(), content: None })
        } else {
            self.examine(model, look == Look::Content).await?
        };
        let (node, name, load) =
            (self.clone(), model.clone(), self.peek(|state| state.expert_loads.get(&key_of(model))));
        let for_libllama = engine == EngineChoice::Libllama;
        blocking(move || {
            let describe = |Whole { local: LocalModel { path, quantize }, is_original, stamp, content }| {
                let model = match look {
                    Look::Description => Model::describe(&path, quantize.as_deref()),
                    _ => Checkpoint::open(&path, quantize.as_deref()).map(|checkpoint| checkpoint.model().clone()),
                };
                let model = if for_libllama { model.and_then(|model| model.for_libllama(&Disk, &path)) } else { model };
                let model = model.map_err(|error| node.files_error(error))?;
                Ok::<_, Error>(WholeCopy { model, is_original, stamp: node.stamp_here(&stamp), content })
            };
            // libllama reads only whole files.
            let shards = node.0.store.shards(&name).filter(|_| !for_libllama);
            Ok(Holding { whole: whole.map(describe).transpose()?, shards, load })
        })
        .await
    }
}
