//! A request's way from the node that took it to an instance, wherever that runs.

mod encoding;
mod failover;
mod session;

pub use encoding::Excess;
pub use session::{Generation, PixelSource, Session};

use crate::error::Error;
use crate::files::{Answer, Encode, ReadVocabulary, key_of};
use crate::in_flight::InFlight;
use crate::instances::{Abilities, Demand, InstanceState, Loader, Registry, Renew, RunVocabulary, Spec};
use failover::Failover;
use pyrosome_mesh::{Mesh, lock};
use pyrosome_store::ModelName;
use pyrosome_vocab::{Span, Text, Vocabulary};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::timeout;

const CACHED_VOCABULARIES: usize = 8;
/// How long requests have to send their error, once a stopping node has ended them.
const LAST_EVENTS: Duration = Duration::from_secs(1);

type Description = (Arc<Vocabulary>, Arc<Abilities>);

/// A model's tokenizer without its weights: that of its instance if one is ready, and otherwise one that a node with the
/// files opens.
pub struct ModelTokenizer(Arc<Vocabulary>, Source);

enum Source {
    Instance(Box<Session>),
    Files { mesh: Arc<Mesh>, holder: String, model: ModelName },
}

impl ModelTokenizer {
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.0
    }

    /// Every token, whatever the context holds.
    pub async fn encode(&self, spans: Vec<Span>) -> Result<Vec<u32>, Error> {
        match &self.1 {
            Source::Instance(session) => session.encode(&Text::of(&spans), Excess::Keep).await,
            Source::Files { mesh, holder, model } => {
                let encode = |window| async { mesh.ask(holder, &Encode(model.clone(), window)).await };
                encoding::encode_all(&Text::of(&spans), encode).await
            }
        }
    }
}

pub(crate) struct Requests {
    registry: Arc<Registry>,
    loader: Arc<Loader>,
    /// By model, with the epoch of the run that gave it. The most recent comes first.
    vocabularies: Mutex<Vec<(String, u64, Description)>>,
    from_runs: InFlight<Result<Description, Error>>,
    from_files: InFlight<Answer<Arc<Vocabulary>>>,
    closing: watch::Sender<bool>,
}

impl Requests {
    pub fn new(loader: Arc<Loader>) -> Self {
        let (vocabularies, from_runs, from_files, closing) = Default::default();
        Self { registry: loader.registry.clone(), loader, vocabularies, from_runs, from_files, closing }
    }

    /// Finds the instance with this name, or loads a model that the cluster has. It downloads only a named model.
    pub async fn open(&self, name: &str) -> Result<Session, Error> {
        self.open_for(name, Demand::default()).await
    }

    pub async fn open_for(&self, name: &str, demand: Demand) -> Result<Session, Error> {
        let closing = self.subscribe()?;
        let spec = self.loader.meet(name, demand).await?;
        // Whatever may load a model is a large future, and several of those in one would overflow a stack.
        let (key, keep_alive) = (key_of(&spec.model), spec.keep_alive);
        let session = Box::pin(self.begin(spec, closing)).await?;
        if let Some(keep_alive) = keep_alive.filter(|_| !session.status().pinned) {
            Box::pin(session.failover.clone().ask(|_| Renew(key.clone(), keep_alive))).await?;
        }
        Ok(session)
    }

    fn subscribe(&self) -> Result<watch::Receiver<bool>, Error> {
        let closing = self.closing.subscribe();
        if self.registry.mesh.members().own.leaving { Err(Error::stopping(&self.registry.mesh)) } else { Ok(closing) }
    }

    async fn begin(&self, spec: Spec, closing: watch::Receiver<bool>) -> Result<Session, Error> {
        let failover = Failover::begin(self.loader.clone(), spec, closing).await?;
        let (model, epoch) = (&failover.serving.status.model, failover.serving.epoch);
        let fetch = async {
            let cached = lock(&self.vocabularies).iter().find(|(_, known, _)| *known == epoch).cloned();
            if let Some((.., description)) = cached {
                return Ok(description);
            }
            let (vocabulary, abilities) = failover.clone().ask(RunVocabulary).await?;
            let (description, mut cache) = ((Arc::new(vocabulary), Arc::new(abilities)), lock(&self.vocabularies));
            cache.retain(|(other, ..)| other != model);
            cache.insert(0, (model.clone(), epoch, description.clone()));
            cache.truncate(CACHED_VOCABULARIES);
            Ok(description)
        };
        let (vocabulary, abilities) = self.from_runs.share(&epoch.to_string(), fetch).await?;
        Ok(Session { vocabulary, abilities, failover })
    }

    pub async fn tokenizer(&self, name: &str) -> Result<ModelTokenizer, Error> {
        let model = self.registry.model_named(name).await?;
        let cluster = self.registry.snapshot();
        let ready = cluster.record_named(name).filter(|one| cluster.state_of(&one.key()) == Some(InstanceState::Ready));
        if let Some(spec) = ready.map(|record| Spec::new(record.spec.model.clone(), record.spec.options.clone())) {
            let session = Box::pin(self.begin(spec, self.subscribe()?)).await?;
            return Ok(ModelTokenizer(session.vocabulary().clone(), Source::Instance(session.into())));
        }
        let fetch = async {
            let (holder, vocabulary) = self.loader.files.ask_holder(&model, &ReadVocabulary(model.clone())).await?;
            Ok((holder, Arc::new(vocabulary)))
        };
        let (holder, vocabulary) = self.from_files.share(&model.to_string(), fetch).await?;
        Ok(ModelTokenizer(vocabulary, Source::Files { mesh: self.registry.mesh.clone(), holder, model }))
    }

    /// Lets open requests finish for `patience`, and then ends them.
    pub async fn close(&self, patience: Duration) {
        let _ = timeout(patience, self.closing.closed()).await;
        self.closing.send_replace(true);
        let _ = timeout(LAST_EVENTS, self.closing.closed()).await;
    }
}
