//! Using an instance from any node. The node that took a request keeps its tokens and turns them into text.

use crate::calls::{Call, InstanceCall, await_reply};
use crate::instance::Spec;
use crate::wire::Channel;
use crate::{Error, InstanceState, InstanceStatus, Node, Options, lock};
use pyrosome_engine::{Request, Token};
use pyrosome_store::ModelName;
use pyrosome_vocab::{Span, Vocabulary};
use std::sync::Arc;

const CACHED_VOCABULARIES: usize = 8;

/// A ready instance.
pub struct Session {
    node: Node,
    owner: String,
    status: InstanceStatus,
    vocabulary: Arc<Vocabulary>,
}

/// The tokens of one request. Dropping it cancels the request.
pub struct Generation {
    node: Node,
    owner: String,
    channel: Channel,
}

impl Node {
    /// Finds the instance with this name, or loads a model that the cluster has. It never downloads.
    pub async fn open(&self, name: &str) -> Result<Session, Error> {
        let (owner, status) = self.find_or_launch(name).await?;
        let cached = lock(&self.0.vocabularies).iter().find(|(id, _)| *id == status.id).map(|(_, known)| known.clone());
        let vocabulary = match cached {
            Some(vocabulary) => vocabulary,
            None => {
                let vocabulary =
                    Arc::new(self.ask(&owner, Call::Instance(status.id.clone(), InstanceCall::Vocabulary)).await?);
                let mut cache = lock(&self.0.vocabularies);
                cache.insert(0, (status.id.clone(), Arc::clone(&vocabulary)));
                cache.truncate(CACHED_VOCABULARIES);
                vocabulary
            }
        };
        Ok(Session { node: self.clone(), owner, status, vocabulary })
    }

    async fn find_or_launch(&self, name: &str) -> Result<(String, InstanceStatus), Error> {
        // The last report is nearly always right, and saves asking every node.
        let known = self.records_named(name).into_iter().find(|record| record.status.state == InstanceState::Ready);
        if let Some(record) = known
            && let Ok(status) = self.await_ready(&record.owner, &record.status.id, Vec::new()).await
        {
            return Ok((record.owner, status));
        }
        self.refresh().await;
        let (model, options, aliases) = match self.records_named(name).into_iter().next() {
            Some(record) => (record.model, record.options, record.status.aliases),
            None => {
                let model = ModelName::parse(name).map_err(|_| Error::UnknownModel(format!("{name:?}")))?;
                (model, Options::default(), Vec::new())
            }
        };
        self.launch(Spec { model, options, aliases, download: false }).await
    }
}

impl Session {
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    pub fn status(&self) -> &InstanceStatus {
        &self.status
    }

    pub async fn encode(&self, spans: Vec<Span>) -> Result<Vec<u32>, Error> {
        self.node.ask(&self.owner, Call::Instance(self.status.id.clone(), InstanceCall::Encode(spans))).await
    }

    pub async fn generate(&self, request: Request) -> Result<Generation, Error> {
        request.check(self.status.context)?;
        let call = Call::Instance(self.status.id.clone(), InstanceCall::Generate(request));
        Ok(Generation {
            channel: self.node.call(&self.owner, &call).await?,
            node: self.node.clone(),
            owner: self.owner.clone(),
        })
    }
}

impl Generation {
    /// The next token. The last one carries `finish`.
    pub async fn next(&mut self) -> Result<Token, Error> {
        await_reply(&mut self.channel).await.map_err(|error| self.node.unreachable(&self.owner, error))?
    }
}
