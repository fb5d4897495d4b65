//! The instances that this node owns. The owner is the node of rank 0, and also holds the tokenizer.

mod ranks;
mod supervisor;

use crate::calls::{InstanceCall, reply};
use crate::files::blocking;
use crate::placement::Plan;
use crate::wire::Channel;
use crate::{Error, InstanceState, InstanceStatus, Node, Options, RankStatus, lock};
use pyrosome_engine::{Failure, Request, Token};
use pyrosome_store::ModelName;
use pyrosome_vocab::Tokenizer;
use serde::{Deserialize, Serialize};
use std::io;
use std::sync::Arc;
use tokio::sync::{mpsc, watch};

const QUEUED_REQUESTS: usize = 256;

/// What was asked for. A failed instance is started again from this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub model: ModelName,
    pub options: Options,
    pub aliases: Vec<String>,
    /// Whether nodes that lack the files may download them.
    pub download: bool,
}

/// An instance as its owner reports it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub owner: String,
    pub model: ModelName,
    pub options: Options,
    pub nodes: Vec<String>,
    pub status: InstanceStatus,
}

struct State {
    record: Record,
    /// Present while the instance is ready.
    tokenizer: Option<Arc<Tokenizer>>,
    failure: Option<Error>,
    unloading: bool,
    /// Set once every runner is gone.
    ended: bool,
}

type Job = (Request, mpsc::Sender<Result<Token, Failure>>);

pub(crate) struct Instance {
    state: watch::Sender<State>,
    jobs: mpsc::Sender<Job>,
}

impl Instance {
    pub fn record(&self) -> Record {
        self.state.borrow().record.clone()
    }

    /// Waits until `look` finds something. The supervisor's deadlines bound this.
    async fn until<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // It cannot fail, since `self` holds the sender.
            let _ = changes.changed().await;
        }
    }

    async fn ready(&self) -> Result<Arc<Tokenizer>, Error> {
        self.until(|state| state.failure.clone().map(Err).or(state.tokenizer.clone().map(Ok))).await
    }

    async fn generate(&self, channel: &mut Channel, request: Request) -> io::Result<()> {
        // With room for the whole answer, a slow client never holds up the others.
        let room = request.max_tokens.min(self.state.borrow().record.status.context) + 1;
        let (sender, mut events) = mpsc::channel(room);
        if let Err(mpsc::error::TrySendError::Full(_)) = self.jobs.try_send((request, sender)) {
            return reply::<Token>(channel, async { Err(Failure::Overloaded(QUEUED_REQUESTS).into()) }).await;
        }
        let mut more = true;
        while more {
            let next = async {
                let event = match events.recv().await {
                    Some(event) => event.map_err(Error::from),
                    None => Err(self.until(|state| state.failure.clone()).await),
                };
                more = matches!(event, Ok(Token { finish: None, .. }));
                event
            };
            reply(channel, next).await?;
        }
        Ok(())
    }
}

impl Node {
    /// Starts an instance, unless one of that model already runs here. Gives its id.
    pub(crate) fn start_instance(&self, spec: Spec, plan: Plan) -> Result<String, Error> {
        let mut instances = lock(&self.0.instances);
        let running = |record: &Record| record.model == spec.model && record.status.state != InstanceState::Failed;
        if let Some(record) = instances.values().map(|instance| instance.record()).find(running) {
            return Ok(record.status.id);
        }
        let epoch = crate::node::random()?;
        let id = format!("{epoch:016x}");
        let rank = |node: &str| RankStatus {
            node: node.to_owned(),
            pid: None,
            bytes: 0,
            read_bytes: 0,
            transports: Vec::new(),
            fallbacks: Vec::new(),
        };
        let complete = plan.ranks.iter().all(|(node, _)| node.has_files);
        let status = InstanceStatus {
            id: id.clone(),
            model: spec.model.to_string(),
            aliases: spec.aliases,
            split: plan.split,
            degraded: false,
            error: None,
            state: if complete { InstanceState::Loading } else { InstanceState::Downloading },
            context: plan.config.context,
            kv_type: plan.config.kv_type,
            ranks: plan.ranks.iter().map(|(node, _)| rank(&node.name)).collect(),
        };
        let nodes = plan.ranks.iter().map(|(node, _)| node.id.clone()).collect();
        let record = Record { owner: self.0.id.clone(), model: spec.model, options: spec.options, nodes, status };
        let state =
            watch::Sender::new(State { record, tokenizer: None, failure: None, unloading: false, ended: false });
        let (jobs, queue) = mpsc::channel(QUEUED_REQUESTS);
        let instance = Arc::new(Instance { state, jobs });
        instances.insert(id.clone(), instance.clone());
        tokio::spawn(supervisor::run(self.clone(), instance, plan, epoch, spec.download, queue));
        Ok(id)
    }

    pub(crate) async fn answer_for_instance(
        &self,
        channel: &mut Channel,
        id: String,
        call: InstanceCall,
    ) -> io::Result<()> {
        let Some(instance) = lock(&self.0.instances).get(&id).cloned() else {
            return reply::<()>(channel, async { Err(Error::NotLoaded(format!("instance {id}"))) }).await;
        };
        match call {
            InstanceCall::AwaitReady { aliases } => {
                instance.state.send_modify(|state| {
                    let known = &mut state.record.status.aliases;
                    known.extend(aliases);
                    known.sort();
                    known.dedup();
                });
                reply(channel, async { instance.ready().await.map(|_| instance.record().status) }).await
            }
            InstanceCall::Vocabulary => {
                reply(channel, async { Ok(instance.ready().await?.vocabulary().clone()) }).await
            }
            InstanceCall::Encode(spans) => {
                let encode = async {
                    let tokenizer = instance.ready().await?;
                    blocking(move || tokenizer.encode(&spans).map_err(|error| Error::Prompt(error.to_string()))).await
                };
                reply(channel, encode).await
            }
            InstanceCall::Generate(request) => instance.generate(channel, request).await,
            InstanceCall::Unload => {
                lock(&self.0.instances).remove(&id);
                instance.state.send_modify(|state| state.unloading = true);
                reply(channel, instance.until(|state| state.ended.then_some(Ok(())))).await
            }
        }
    }
}
