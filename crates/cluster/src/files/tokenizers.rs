//! Tokenizers opened from this node's files, and those that are kept for models that are not loaded.

use super::disk::{Disk, LONG_DEADLINE};
use crate::error::{Error, call};
use crate::in_flight::InFlight;
use crate::processes::Processes;
use pyrosome_engine::runner::Blame;
use pyrosome_mesh::{blocking, detached, lock, spawn};
use pyrosome_store::{ModelName, StoredModel};
use pyrosome_vocab::{self as vocab, Span, Tokenizer, Vocabulary};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::Instant;

const MAX_SPARE: usize = 4;
/// Spans the gaps between the windows of a text.
const LINGER: Duration = Duration::from_secs(5);

call!(pub(crate) struct ReadVocabulary(pub ModelName) => Vocabulary);

// One window of a text.
call!(pub(crate) struct Encode(pub ModelName, pub Vec<Span>) => Vec<u32>);

/// A tokenizer at which windows take turns, in order of arrival. That leaves the other cores to the runners.
#[derive(Clone)]
pub(crate) struct SharedTokenizer {
    tokenizer: Arc<Tokenizer>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl SharedTokenizer {
    pub fn vocabulary(&self) -> &Vocabulary {
        self.tokenizer.vocabulary()
    }

    pub async fn encode(self, model: &ModelName, window: Vec<Span>) -> Result<Vec<u32>, Error> {
        let turn = self.turn.lock_owned().await;
        blocking(move || (self.tokenizer.encode(&window), turn).0).await.map_err(|error| match error {
            vocab::Error::Spawn(_) | vocab::Error::Lost { .. } => {
                Error::instance(model, true, error.to_string(), Blame::Rank)
            }
            _ => Error::Prompt(error.to_string()),
        })
    }
}

pub(super) struct Tokenizers {
    disk: Arc<Disk>,
    processes: Arc<dyn Processes>,
    /// By stamp, the last used first. They take memory outside the node's budget, so only one stays when idle.
    spare: Mutex<Vec<(String, SharedTokenizer, Instant)>>,
    opening: InFlight<Result<SharedTokenizer, Error>>,
}

impl Tokenizers {
    pub fn start(disk: Arc<Disk>, processes: Arc<dyn Processes>) -> Arc<Self> {
        let own = Arc::new(Self { disk, processes, spare: Mutex::default(), opening: InFlight::default() });
        own.disk.mesh.serve(&own, async |own, ReadVocabulary(model)| {
            let tokenizer = own.spare(model).await?;
            Ok(blocking(move || tokenizer.vocabulary().clone()).await)
        });
        own.disk.mesh.serve(&own, async |own, Encode(model, window)| {
            own.spare(model.clone()).await?.encode(&model, window).await
        });
        spawn(own.clone().keep_dropping_idle());
        own
    }

    pub async fn open(&self, model: PathBuf) -> Result<SharedTokenizer, Error> {
        let processes = self.processes.clone();
        let open = move |disk: &Disk| processes.open_tokenizer(&model).map_err(|error| disk.error(error));
        Ok(SharedTokenizer { tokenizer: self.disk.within(LONG_DEADLINE, open).await?, turn: Arc::default() })
    }

    async fn spare(self: Arc<Self>, model: ModelName) -> Result<SharedTokenizer, Error> {
        let (own, name) = (self.clone(), model.to_string());
        let find = async move {
            let StoredModel { local, stamp, .. } = own.disk.find(model).await?;
            let kept = lock(&own.spare).extract_if(.., |(known, ..)| known == stamp.value()).next();
            let tokenizer = if let Some((_, kept, _)) = kept { kept } else { own.open(local.path).await? };
            let mut spare = lock(&own.spare);
            spare.insert(0, (stamp.value().to_owned(), tokenizer.clone(), Instant::now()));
            spare.truncate(MAX_SPARE);
            Ok(tokenizer)
        };
        // So that clients who leave meanwhile do not each start another tokenizer.
        detached(async move { self.opening.share(&name, find).await }).await
    }

    async fn keep_dropping_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LINGER).await;
            let mut spare = lock(&self.spare);
            let in_use = spare.partition_point(|(.., used)| used.elapsed() < LINGER);
            spare.truncate(in_use.max(1));
        }
    }
}
