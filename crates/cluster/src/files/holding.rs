//! What a node tells the planning node about its files of one model.

use super::disk::DISK_DEADLINE;
use super::jobs::{Job, Task};
use crate::expert_load::ExpertLoad;
use crate::identity::Signature;
use crate::ledger::key_of;
use crate::{EngineChoice, Error, Node};
use pyrosome_checkpoint::{Checkpoint, Disk, Model};
use pyrosome_store::{LocalModel, ModelName, Shards, Stamp, Whole};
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
    pub signature: Signature,
    /// Its path and node, for messages.
    pub place: String,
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
    pub(super) fn stamp_here(&self, stamp: &Stamp) -> String {
        format!("{} {}", self.0.profile.host, stamp.value())
    }

    /// It may read for long, and ends with an error once nothing more is read.
    pub(super) async fn examine(&self, model: &ModelName, identify: bool) -> Result<Option<Whole>, Error> {
        // A disk that hangs must not get a thread for every request.
        let name = model.clone();
        if self.on_disk(move |node| node.0.store.find(&name).map_err(|error| node.store_error(error))).await?.is_none()
        {
            return Ok(None);
        }
        let job = Job::begin(self, model, Task::Examine);
        let stalled = async {
            let mut read = None;
            while read.replace(job.progress.moved()) != read {
                tokio::time::sleep(DISK_DEADLINE).await;
            }
        };
        let examined = async {
            tokio::select! {
                biased;
                whole = self.0.store.examine(model, identify, &job.progress) => whole.map_err(|error| self.store_error(error)),
                () = stalled => Err(self.silent_disk()),
            }
        };
        job.watch(examined).await
    }

    pub(crate) async fn inspect(&self, model: &ModelName, look: Look, engine: EngineChoice) -> Result<Holding, Error> {
        let whole = if look == Look::Description {
            let name = model.clone();
            let found =
                self.on_disk(move |node| node.0.store.model(&name).map_err(|error| node.store_error(error))).await?;
            found.map(|found| Whole { local: found.local, is_original: true, stamp: found.stamp, content: None })
        } else {
            self.examine(model, look == Look::Content).await?
        };
        let (name, load) = (model.clone(), self.peek(|state| state.expert_loads.get(&key_of(model))));
        let for_libllama = engine == EngineChoice::Libllama;
        self.on_disk(move |node| {
            let describe = |Whole { local: LocalModel { path, quantize }, is_original, stamp, content }| {
                let model = match look {
                    Look::Description => Model::describe(&path, quantize.as_deref()),
                    _ => Checkpoint::open(&path, quantize.as_deref()).map(|checkpoint| checkpoint.model().clone()),
                };
                let model = if for_libllama { model.and_then(|model| model.for_libllama(&Disk, &path)) } else { model };
                let model = model.map_err(|error| node.files_error(error))?;
                let signature = Signature { stamp: node.stamp_here(&stamp), content };
                let place = format!("{} on node {}", path.display(), node.0.profile.name);
                Ok::<_, Error>(WholeCopy { model, is_original, signature, place })
            };
            // libllama reads only whole files.
            let shards = if for_libllama {
                None
            } else {
                node.0.store.shards(&name).map_err(|error| node.store_error(error))?
            };
            Ok(Holding { whole: whole.map(describe).transpose()?, shards, load })
        })
        .await
    }
}
