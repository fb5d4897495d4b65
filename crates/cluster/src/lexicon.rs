//! A model's tokenizer without its weights: that of its instance if one is ready, and otherwise one that a node with the
//! files opens.

use crate::calls::Call;
use crate::cards::Fingerprint;
use crate::encoding::{SharedTokenizer, encode_all};
use crate::files::blocking;
use crate::in_flight::InFlight;
use crate::{Error, Excess, InstanceState, Node, Session, TOKENIZER_COMMAND, lock};
use pyrosome_store::ModelName;
use pyrosome_vocab::{Span, Text, Tokenizer, Vocabulary};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MAX_SPARE_TOKENIZERS: usize = 4;
/// Spans the gaps between the windows of a text.
const SPARE_LINGER: Duration = Duration::from_secs(5);

pub struct Lexicon {
    vocabulary: Arc<Vocabulary>,
    source: Source,
}

enum Source {
    Instance(Box<Session>),
    Files { node: Node, holder: String, model: ModelName },
}

/// Tokenizers that were opened for no instance. They take memory outside the node's budget, so only the last one stays
/// once it is idle.
#[derive(Default)]
pub(crate) struct SpareTokenizers {
    /// The most recently used comes first.
    kept: Mutex<Vec<(Fingerprint, Arc<SharedTokenizer>, Instant)>>,
    finding: InFlight<String, Result<Arc<SharedTokenizer>, Error>>,
    fetching: InFlight<String, Result<HeldVocabulary, Error>>,
}

/// With the node that has its files.
type HeldVocabulary = (String, Arc<Vocabulary>);

impl SpareTokenizers {
    fn get(&self, files: &Fingerprint) -> Option<Arc<SharedTokenizer>> {
        lock(&self.kept).iter().find(|(known, ..)| known == files).map(|(_, tokenizer, _)| tokenizer.clone())
    }

    fn keep(&self, files: Fingerprint, tokenizer: Arc<SharedTokenizer>) {
        let mut kept = lock(&self.kept);
        kept.retain(|(known, ..)| *known != files);
        kept.insert(0, (files, tokenizer, Instant::now()));
        kept.truncate(MAX_SPARE_TOKENIZERS);
    }
}

impl Lexicon {
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// Every token, whatever the context holds.
    pub async fn encode(&self, spans: Vec<Span>) -> Result<Vec<u32>, Error> {
        match &self.source {
            Source::Instance(session) => session.encode(&Text::of(&spans), Excess::Keep).await,
            Source::Files { node, holder, model } => {
                encode_all(&Text::of(&spans), |window| node.ask(holder, Call::Encode(model.clone(), window))).await
            }
        }
    }
}

impl Node {
    pub async fn lexicon(&self, name: &str) -> Result<Lexicon, Error> {
        let state = self.peek(|state| state.ledger.named(name).map(|record| state.instance_status(record).state));
        if state == Some(InstanceState::Ready) {
            let session = self.open(name).await?;
            return Ok(Lexicon { vocabulary: session.vocabulary().clone(), source: Source::Instance(session.into()) });
        }
        let model = self.model_named(name)?;
        let fetch = async {
            let (holder, vocabulary) = self.ask_holder(&model, || Call::Vocabulary(model.clone())).await?;
            Ok((holder, Arc::new(vocabulary)))
        };
        let (holder, vocabulary) = self.0.spare_tokenizers.fetching.share(model.to_string(), fetch).await?;
        Ok(Lexicon { vocabulary, source: Source::Files { node: self.clone(), holder, model } })
    }

    /// Blocks while it reads.
    pub(crate) fn open_tokenizer(&self, model: &Path) -> Result<Tokenizer, Error> {
        let executable = self.0.config.executable.clone();
        let worker = move || {
            let mut command = Command::new(&executable);
            command.arg(TOKENIZER_COMMAND);
            command
        };
        Tokenizer::open(model, worker).map_err(|error| self.files_error(error))
    }

    async fn spare_tokenizer(&self, model: ModelName) -> Result<Arc<SharedTokenizer>, Error> {
        let (node, name) = (self.clone(), model.to_string());
        let find = blocking(move || {
            let found = node.0.store.find(&model).map_err(|error| node.files_error(error))?;
            let path = found.ok_or_else(|| Error::UnknownModel(model.to_string()))?.path;
            let (files, spare) = (Fingerprint::of(&path), &node.0.spare_tokenizers);
            let tokenizer =
                spare.get(&files).map_or_else(|| node.open_tokenizer(&path).map(SharedTokenizer::new), Ok)?;
            spare.keep(files, tokenizer.clone());
            Ok(tokenizer)
        });
        // In a task of its own, so that clients who leave meanwhile do not each start another tokenizer.
        let node = self.clone();
        let found = tokio::spawn(async move { node.0.spare_tokenizers.finding.share(name, find).await });
        found.await.unwrap_or_else(|error| Err(self.files_error(error)))
    }

    pub(crate) async fn drop_idle_tokenizers(self) {
        loop {
            tokio::time::sleep(SPARE_LINGER).await;
            let mut kept = lock(&self.0.spare_tokenizers.kept);
            let in_use = kept.partition_point(|(.., used)| used.elapsed() < SPARE_LINGER);
            kept.truncate(in_use.max(1));
        }
    }

    pub(crate) async fn own_vocabulary(&self, model: ModelName) -> Result<Vocabulary, Error> {
        let tokenizer = self.spare_tokenizer(model).await?;
        Ok(blocking(move || tokenizer.vocabulary().clone()).await)
    }

    pub(crate) async fn own_encoding(&self, model: ModelName, window: Vec<Span>) -> Result<Vec<u32>, Error> {
        self.spare_tokenizer(model.clone()).await?.encode(&model, window).await
    }
}
