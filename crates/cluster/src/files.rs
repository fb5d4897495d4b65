//! A node's own model files.

use crate::expert_load::ExpertLoad;
use crate::ledger::key_of;
use crate::{Error, Node};
use pyrosome_checkpoint::{Checkpoint, Model};
use pyrosome_store::{LocalModel, ModelName};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) enum Holding {
    Has(Box<Model>, ExpertLoad),
    Lacks { can_download: bool },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Look {
    Weights,
    /// A `config.json` is enough, as for a preview of plans.
    Description,
}

/// Takes a download off the node's list when it ends or is cancelled.
struct Listed<'n>(&'n Node, String);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.downloads.remove(&self.1));
    }
}

/// Runs work that reads the disk or computes for long, so that it does not hold up tokens and heartbeats.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops this task next.
        Err(_) => std::future::pending().await,
    }
}

impl Node {
    pub(crate) fn files_error(&self, cause: impl ToString) -> Error {
        Error::Files { node: self.0.config.name.clone(), cause: cause.to_string() }
    }

    pub(crate) async fn local_models(&self) -> Vec<String> {
        let store = self.0.store.clone();
        blocking(move || store.list()).await
    }

    pub(crate) async fn locate(&self, model: &ModelName, download: bool) -> Result<Option<LocalModel>, Error> {
        let found = if download && matches!(model, ModelName::Hub { .. }) {
            let listed = Listed(self, model.to_string());
            let progress = |progress| {
                // The next report picks it up, so that progress does not flood the cluster.
                self.peek(|state| state.downloads.insert(listed.1.clone(), progress));
            };
            self.0.store.fetch(model, progress).await.map(Some)
        } else {
            let (store, model) = (self.0.store.clone(), model.clone());
            blocking(move || store.find(&model)).await
        };
        found.map_err(|error| self.files_error(error))
    }

    pub(crate) async fn inspect(&self, model: &ModelName, look: Look) -> Result<Holding, Error> {
        let Some(LocalModel { path, quantize }) = self.locate(model, false).await? else {
            return Ok(Holding::Lacks {
                can_download: matches!(model, ModelName::Hub { .. }) && !self.0.config.offline,
            });
        };
        let describe = move || match look {
            Look::Weights => Checkpoint::open(&path, quantize.as_deref()).map(|checkpoint| checkpoint.model().clone()),
            Look::Description => Model::describe(&path, quantize.as_deref()),
        };
        let description = blocking(describe).await.map_err(|error| self.files_error(error))?;
        Ok(Holding::Has(Box::new(description), self.peek(|state| state.expert_loads.get(&key_of(model)))))
    }
}
