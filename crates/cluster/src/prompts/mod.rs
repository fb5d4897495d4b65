//! Prompts that need not be read again: their caches on the nodes' disks, and on their way from the nodes that prefill.
//!
//! Each rank 0 gets a `Keeper` on its node. Nothing here can fail a request: what does not come is computed.

mod disks;
mod entry;
mod folder;
mod keeper;
mod line;
mod restore;
mod writer;

pub use folder::remove_saved_prompts;
pub(crate) use keeper::{Post, Subject};

use crate::error::Error;
use crate::files::{Files, RankSource, Removal};
use disks::{Disk, RemovePrompts};
use keeper::Keeper;
use pyrosome_engine::runner::ToRunner;
use pyrosome_mesh::{Mesh, lock, spawn};
use pyrosome_store::ModelName;
use restore::PrefillPrompt;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

/// How long a stopping node goes on writing, and how long a runner takes to hand it the next piece.
const FLUSH_DEADLINE: Duration = Duration::from_secs(3);
const NEXT_PIECE: Duration = Duration::from_millis(50);

pub(crate) struct Prompts {
    mesh: Arc<Mesh>,
    files: Arc<Files>,
    disk: Arc<Disk>,
    /// By the epoch of the run that they prefill for.
    readers: Mutex<BTreeMap<u64, Arc<Keeper>>>,
    /// It has a receiver for each piece that has yet to be written.
    writes: watch::Sender<()>,
}

impl Prompts {
    pub fn start(mesh: Arc<Mesh>, files: Arc<Files>, home: PathBuf, limit: Option<u64>) -> Arc<Self> {
        let (disk, (readers, writes)) = (Disk::start(mesh.clone(), home, limit), Default::default());
        spawn(files.clone().keep_finishing_removals(RemovePrompts));
        let own = Arc::new(Self { mesh, files, disk, readers, writes });
        own.mesh.serve_stream(&own, async |own, PrefillPrompt(epoch, task, from), mut caller| {
            let keeper = lock(&own.readers).get(&epoch).cloned();
            match keeper {
                Some(keeper) => keeper.export(task, from, caller).await,
                None => caller.writer.send(&Some(Err(Error::Moving("their part of the model".to_owned())))).await,
            }
        });
        own
    }

    /// For a rank 0 that reads its weights from `source`.
    pub fn open(&self, subject: Subject, source: &RankSource) -> (Post, mpsc::Receiver<ToRunner>) {
        let (files, name, source) = (self.files.clone(), subject.name.clone(), source.clone());
        let weights = async move { files.await_weights(&name, &source).await };
        Post::open(self.disk.clone(), subject, weights, self.writes.clone())
    }

    /// Lets the run with this epoch have its prompts read there, until the result is dropped.
    pub fn offer<'p>(&'p self, post: &Post, epoch: u64) -> impl Drop + use<'p> {
        lock(&self.readers).insert(epoch, post.keeper.clone());
        scopeguard::guard(post.keeper.clone(), move |keeper| {
            lock(&self.readers).retain(|_, other| !Arc::ptr_eq(other, &keeper))
        })
    }

    /// Waits a little for what is being saved.
    pub async fn flush(&self) {
        let flushed = async {
            while self.writes.receiver_count() > 0 {
                self.writes.closed().await;
                sleep(NEXT_PIECE).await;
            }
        };
        let _ = timeout(FLUSH_DEADLINE, flushed).await;
    }

    /// Removes a model's downloaded files and its saved prompts from the named nodes, or from all.
    pub async fn remove_model(&self, model: &ModelName, nodes: &[String]) -> Result<Removal, Error> {
        let (mut removal, up) = self.files.remove_model(model, nodes).await?;
        for (node, bytes) in self.mesh.ask_each(up, &RemovePrompts(model.clone())).await {
            removal
                .prompt_bytes
                .extend(Some((self.mesh.members().name(&node), bytes?)).filter(|&(_, bytes)| bytes > 0));
        }
        removal.unless_empty(model)
    }
}
