//! Using an instance from any node. The node that took a request keeps its tokens, so when a run ends it sends prompt
//! and answer so far to the next one, and the stream goes on. It does so only on the files that it began on.

use crate::calls::{Call, RunCall, await_reply};
use crate::launch::Serving;
use crate::ledger::{Spec, key_of};
use crate::wire::Channel;
use crate::{Error, InstanceStatus, Node, Options, lock};
use pyrosome_engine::{Event, Failure, Request, Task, Token};
use pyrosome_store::ModelName;
use pyrosome_vocab::{Span, Vocabulary};
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::watch;

const CACHED_VOCABULARIES: usize = 8;
/// A request that sees this many runs end without a token may be what ends them.
const MAX_FRUITLESS_RUNS: usize = 4;
/// How long a request keeps trying a run that its steward says is ready.
const REACH_DEADLINE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Follows an instance from one run to the next.
#[derive(Clone)]
struct Pursuit {
    node: Node,
    /// For loading the model again if it has given way meanwhile.
    spec: Spec,
    /// A tombstone with a later stamp means that a user unloaded the model.
    stamp: u64,
    serving: Serving,
    /// The runs that have failed this request since its last progress, and when each first did.
    setbacks: Vec<(u64, Instant)>,
    closing: watch::Receiver<bool>,
    /// Why the last of those failed.
    cause: watch::Sender<String>,
}

/// A ready instance.
pub struct Session {
    pursuit: Pursuit,
    vocabulary: Arc<Vocabulary>,
}

/// The tokens of one request. Dropping it cancels the request.
pub struct Generation {
    pursuit: Pursuit,
    task: Task,
    channel: Option<Channel>,
    cached_tokens: Option<usize>,
}

impl Node {
    /// Finds the instance with this name, or loads a model that the cluster has. It never downloads.
    pub async fn open(&self, name: &str) -> Result<Session, Error> {
        if self.peek(|state| state.leaving) {
            return Err(self.stopping());
        }
        let closing = self.0.closing.subscribe();
        let known = self.peek(|state| {
            state.ledger.named(name).map(|record| (record.spec.model.clone(), record.spec.options.clone()))
        });
        let (model, options) = match known {
            Some(known) => known,
            None => (ModelName::parse(name).map_err(|_| Error::UnknownModel(format!("{name:?}")))?, Options::default()),
        };
        let spec = Spec { model, options, aliases: Vec::new(), pinned: false, download: false, id: None };
        let serving = self.serving(&spec, u64::MAX).await?;
        let stamp = self.stamp_of(&spec);
        let (node, cause) = (self.clone(), watch::Sender::default());
        let pursuit = Pursuit { node, spec, stamp, serving, setbacks: Vec::new(), closing, cause };

        let epoch = pursuit.serving.epoch;
        let cached =
            lock(&self.0.vocabularies).iter().find(|(known, _)| *known == epoch).map(|(_, known)| known.clone());
        let vocabulary = match cached {
            Some(vocabulary) => vocabulary,
            None => self.0.vocabulary_fetches.share(epoch, self.fetch_vocabulary(pursuit.clone())).await?,
        };
        Ok(Session { pursuit, vocabulary })
    }

    async fn fetch_vocabulary(&self, pursuit: Pursuit) -> Result<Arc<Vocabulary>, Error> {
        let epoch = pursuit.serving.epoch;
        let vocabulary = Arc::new(pursuit.ask(|| RunCall::Vocabulary).await?);
        let mut cache = lock(&self.0.vocabularies);
        cache.insert(0, (epoch, Arc::clone(&vocabulary)));
        cache.truncate(CACHED_VOCABULARIES);
        Ok(vocabulary)
    }

    fn stamp_of(&self, spec: &Spec) -> u64 {
        self.peek(|state| state.ledger.all().get(&key_of(&spec.model)).map_or(0, |record| record.version.stamp))
    }

    /// A ready run of the model, which is loaded if need be, unless a user has unloaded it since `stamp`.
    async fn serving(&self, spec: &Spec, stamp: u64) -> Result<Serving, Error> {
        for _ in 0..MAX_FRUITLESS_RUNS {
            if let Some(serving) = self.await_serving(&key_of(&spec.model)).await? {
                return Ok(serving);
            }
            if self.stamp_of(spec) > stamp {
                break;
            }
            self.want(spec).await?;
        }
        Err(Error::NotLoaded(spec.model.to_string()))
    }
}

impl Pursuit {
    /// Finds the run to try next after `error`, or gives up with the error to show.
    async fn recover(&mut self, error: Error) -> Result<(), Error> {
        let (epoch, key) = (self.serving.epoch, key_of(&self.spec.model));
        let is_new = self.setbacks.last().is_none_or(|&(last, _)| last != epoch);
        if is_new {
            self.setbacks.push((epoch, Instant::now()));
        }
        let is_stuck = self.setbacks.last().is_some_and(|(_, since)| since.elapsed() > REACH_DEADLINE);
        if matches!(error, Error::Request(_) | Error::Prompt(_))
            || is_stuck
            || self.setbacks.len() >= MAX_FRUITLESS_RUNS
        {
            return Err(error);
        }
        if is_new {
            self.cause.send_replace(error.to_string());
        }
        // News of the run's end may be a moment behind, or only the way to it may have broken.
        let has_ended = |state: &crate::state::State| {
            let run = state.ledger.get(&key).and_then(|record| state.duty_of(record)?.1.run.as_ref());
            run.is_none_or(|run| run.epoch != epoch).then_some(())
        };
        self.node.until(RETRY_PAUSE, has_ended).await;
        let (began, next) = (&self.serving.identity, self.node.serving(&self.spec, self.stamp).await?);
        if !began.is_same(&next.identity) {
            let (model, began, now) = (self.spec.model.to_string(), began.to_string(), next.identity.to_string());
            return Err(Error::OtherFiles { model, began, now });
        }
        self.serving = next;
        Ok(())
    }

    async fn ask<T: DeserializeOwned>(mut self, call: impl Fn() -> RunCall) -> Result<T, Error> {
        loop {
            match self.node.ask(&self.serving.steward, Call::Run(self.serving.epoch, call())).await {
                Ok(answer) => return Ok(answer),
                Err(error) => self.recover(error).await?,
            }
        }
    }
}

impl Session {
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    pub fn status(&self) -> &InstanceStatus {
        &self.pursuit.serving.status
    }

    /// Changes to the cause whenever a run fails a request of this session, which then waits for the next run.
    pub fn setbacks(&self) -> watch::Receiver<String> {
        self.pursuit.cause.subscribe()
    }

    pub(crate) async fn encode_window(&self, spans: Vec<Span>) -> Result<Vec<u32>, Error> {
        self.pursuit.clone().ask(|| RunCall::Encode(spans.clone())).await
    }

    /// The request is sent by `start`, or when its first token is asked for.
    pub fn generate(&self, request: Request) -> Result<Generation, Error> {
        self.check_generates()?;
        self.submit(Task::Generate(request))
    }

    pub(crate) fn submit(&self, task: Task) -> Result<Generation, Error> {
        task.check(self.status().context, self.vocabulary.size())?;
        Ok(Generation { pursuit: self.pursuit.clone(), task, channel: None, cached_tokens: None })
    }
}

impl Generation {
    /// Returns once the request is running or queued, without waiting for a token. A full queue and an unusable grammar
    /// are errors here.
    pub async fn start(&mut self) -> Result<(), Error> {
        let mut closing = self.pursuit.closing.clone();
        let stopping = self.pursuit.node.clone();
        tokio::select! {
            biased;
            _ = closing.wait_for(|&closing| closing) => Err(stopping.stopping()),
            channel = self.connect() => channel.map(|channel| self.channel = Some(channel)),
        }
    }

    /// The next token. The last one carries `finish`.
    pub async fn next(&mut self) -> Result<Token, Error> {
        self.next_event().await?.into_token().ok_or_else(|| Failure::EmbeddingsOnly.into())
    }

    pub(crate) async fn next_event(&mut self) -> Result<Event, Error> {
        let (mut closing, stopping) = (self.pursuit.closing.clone(), self.pursuit.node.clone());
        let pursue = async {
            loop {
                let channel = self.connect().await?;
                match self.receive(channel).await {
                    Ok(event) => return Ok(event),
                    Err(error) => self.pursuit.recover(error).await?,
                }
            }
        };
        tokio::select! {
            biased;
            _ = closing.wait_for(|&closing| closing) => Err(stopping.stopping()),
            event = pursue => event,
        }
    }

    /// How many tokens of the prompt came from the prefix cache. It is 0 until the first token.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens.unwrap_or(0)
    }

    /// The stream on which a run has accepted the request.
    async fn connect(&mut self) -> Result<Channel, Error> {
        if let Some(channel) = self.channel.take() {
            return Ok(channel);
        }
        loop {
            let Pursuit { node, serving: Serving { steward, epoch, .. }, .. } = &self.pursuit;
            let call = Call::Run(*epoch, RunCall::Submit(self.task.pack()));
            let offer = async {
                let mut channel = node.call(steward, &call).await?;
                await_reply::<()>(&mut channel).await.map_err(|error| node.unreachable(steward, error))??;
                Ok(channel)
            };
            match offer.await {
                Ok(channel) => return Ok(channel),
                Err(error) => self.pursuit.recover(error).await?,
            }
        }
    }

    /// A stream that fails is dropped, so no token of an earlier run can follow those of a later one.
    async fn receive(&mut self, mut channel: Channel) -> Result<Event, Error> {
        let Pursuit { node, serving: Serving { steward, .. }, .. } = &self.pursuit;
        let event: Event = await_reply(&mut channel).await.map_err(|error| node.unreachable(steward, error))??;
        match (&event, &mut self.task) {
            (Event::Token(token), Task::Generate(request)) if token.position == request.tokens.len() => {
                request.tokens.push(token.id);
                self.cached_tokens.get_or_insert(token.cached);
            }
            (Event::Embedding(_), Task::Embed(_)) => {}
            _ => return Err(node.unreachable(steward, "its tokens came out of order")),
        }
        self.pursuit.setbacks.clear();
        self.channel = Some(channel);
        Ok(event)
    }
}
