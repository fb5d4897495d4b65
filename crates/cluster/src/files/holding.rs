//! What a node tells the planning node about its files of one model.

use super::Files;
use super::disk::DISK_DEADLINE;
use super::identity::Signature;
use super::jobs::Task;
use crate::error::Error;
use futures_util::FutureExt;
use pyrosome_checkpoint::{Checkpoint, Disk, Model};
use pyrosome_mesh::blocking;
use pyrosome_planner::EngineChoice;
use pyrosome_store::{LocalModel, ModelName, Shards, Whole};
use serde::{Deserialize, Serialize};

pub(crate) type Holding = (Option<WholeCopy>, Option<Shards>);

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
pub(crate) enum Depth {
    /// A `config.json` is enough, as for a preview of plans.
    Description,
    Weights,
    /// The content too, which takes reading every file once.
    Content,
}

impl Files {
    /// It may read for long, and ends with an error once nothing more is read.
    pub(super) async fn examine(&self, model: &ModelName, identify: bool) -> Result<Option<Whole>, Error> {
        // A disk that hangs must not get a thread for every request.
        let name = model.clone();
        if self.disk.read(move |store| store.find(&name)).await?.is_none() {
            return Ok(None);
        }
        let job = self.jobs.begin(model, Task::Examine);
        let stalled = async {
            let mut read = None;
            while read.replace(job.progress.moved()) != read {
                tokio::time::sleep(DISK_DEADLINE).await;
            }
        };
        let (store, name, progress) = (self.disk.store.clone(), model.clone(), job.progress.clone());
        tokio::select! {
            biased;
            whole = job.watch(blocking(move || store.examine(&name, identify, &progress)).map(Ok)) => {
                whole?.map_err(|error| self.disk.store_error(error))
            }
            () = stalled => Err(self.disk.silent()),
        }
    }

    pub async fn inspect(&self, model: &ModelName, depth: Depth, engine: EngineChoice) -> Result<Holding, Error> {
        let whole = if depth == Depth::Description {
            let name = model.clone();
            let found = self.disk.read(move |store| store.model(&name)).await?;
            found.map(|found| Whole { local: found.local, is_original: true, stamp: found.stamp, content: None })
        } else {
            self.examine(model, depth == Depth::Content).await?
        };
        let (name, for_libllama) = (model.clone(), engine == EngineChoice::Libllama);
        let look = self.disk.look(move |disk| {
            let describe = |Whole { local: LocalModel { path, quantize }, is_original, stamp, content }| {
                let model = match depth {
                    Depth::Description => Model::describe(&path, quantize.as_deref()),
                    _ => Checkpoint::open(&path, quantize.as_deref()).map(|checkpoint| checkpoint.model().clone()),
                };
                let model = if for_libllama { model.and_then(|model| model.for_libllama(&Disk, &path)) } else { model };
                let signature = Signature { stamp: disk.stamp(&stamp), content };
                let place = format!("{} on node {}", path.display(), disk.mesh.profile.name);
                model.map(|model| WholeCopy { model, is_original, signature, place }).map_err(|error| disk.error(error))
            };
            // libllama reads only whole files.
            let shards = if for_libllama { Ok(None) } else { disk.store.shards(&name) };
            Ok((whole.map(describe).transpose()?, shards.map_err(|error| disk.store_error(error))?))
        });
        look.await
    }
}
