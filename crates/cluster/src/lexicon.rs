//! A model's tokenizer without its weights: that of its instance if one is ready, and otherwise one that a node with the
//! files opens.

use crate::calls::Call;
use crate::cards::Fingerprint;
use crate::files::blocking;
use crate::{Error, InstanceState, Node, Session, TOKENIZER_COMMAND, lock};
use pyrosome_store::ModelName;
use pyrosome_vocab::{Span, Tokenizer, Vocabulary};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

pub struct Lexicon {
    vocabulary: Arc<Vocabulary>,
    source: Source,
}

enum Source {
    Instance(Box<Session>),
    Files { node: Node, holder: String, model: ModelName },
}

/// The last tokenizer that was opened for no instance. It takes memory outside the node's budget, so there is one.
#[derive(Default)]
pub(crate) struct SpareTokenizer(Mutex<Option<(Fingerprint, Arc<Tokenizer>)>>);

impl Lexicon {
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    pub async fn encode(&self, spans: Vec<Span>) -> Result<Vec<u32>, Error> {
        match &self.source {
            Source::Instance(session) => session.encode(spans).await,
            Source::Files { node, holder, model } => node.ask(holder, Call::Encode(model.clone(), spans)).await,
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
        let (holder, vocabulary) = self.ask_holder(&model, || Call::Vocabulary(model.clone())).await?;
        Ok(Lexicon { vocabulary: Arc::new(vocabulary), source: Source::Files { node: self.clone(), holder, model } })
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

    async fn spare_tokenizer(&self, model: ModelName) -> Result<Arc<Tokenizer>, Error> {
        let node = self.clone();
        blocking(move || {
            let found = node.0.store.find(&model).map_err(|error| node.files_error(error))?;
            let path = found.ok_or_else(|| Error::UnknownModel(model.to_string()))?.path;
            let (files, mut spare) = (Fingerprint::of(&path), lock(&node.0.spare_tokenizer.0));
            let kept = spare.take().filter(|(known, _)| *known == files);
            let tokenizer = kept.map_or_else(|| node.open_tokenizer(&path).map(Arc::new), |(_, kept)| Ok(kept))?;
            *spare = Some((files, tokenizer.clone()));
            Ok(tokenizer)
        })
        .await
    }

    pub(crate) async fn own_vocabulary(&self, model: ModelName) -> Result<Vocabulary, Error> {
        Ok(self.spare_tokenizer(model).await?.vocabulary().clone())
    }

    pub(crate) async fn own_encoding(&self, model: ModelName, spans: Vec<Span>) -> Result<Vec<u32>, Error> {
        let tokenizer = self.spare_tokenizer(model).await?;
        blocking(move || tokenizer.encode(&spans).map_err(|error| Error::Prompt(error.to_string()))).await
    }
}
