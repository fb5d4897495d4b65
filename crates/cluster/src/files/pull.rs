//! Getting a whole model onto a node: from peers if any has it, and else from the hub, by one node at a time.

use super::jobs::{Job, Task};
use super::{Awaited, FilesCall};
use crate::calls::{Call, await_reply, keep_alive, reply};
use crate::ledger::{Spec, key_of};
use crate::state::State;
use crate::wire::Channel;
use crate::{Error, InstanceState, Node};
use futures_util::future::join_all;
use pyrosome_store::{self as store, ModelName};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::io;
use std::time::Duration;

/// How often a node that waits for another's download asks about it.
const POLL: Duration = Duration::from_millis(500);
const MAX_BACKGROUND: usize = 32;

/// What a node has of a model, and could do about the rest.
#[derive(Serialize, Deserialize)]
pub(super) struct Stock {
    /// Whether its whole copy is an original, if it has one.
    whole: Option<bool>,
    /// It is downloading from the model's repository.
    fetching: bool,
    begun_bytes: u64,
    can_download: bool,
    worker: bool,
    free_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Aim {
    /// A whole copy on the callee.
    Here,
    /// The same, but the call is answered at once.
    Background,
    /// A whole copy on any node, at this revision if the hub has it.
    Anywhere(Option<String>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Pulled {
    Done,
    /// Another node may have the room.
    NoRoom(Error),
}

impl Pulled {
    fn or_fail(self) -> Result<(), Error> {
        if let Self::NoRoom(error) = self { Err(error) } else { Ok(()) }
    }
}

impl Node {
    /// Gets the whole model onto the nodes with these names or ids, or onto this one if none is named.
    /// Dropping the future stops that and keeps what has arrived.
    pub async fn pull(&self, model: &ModelName, nodes: &[String]) -> Result<(), Error> {
        self.pull_to(model, nodes, Aim::Here).await
    }

    /// The same without waiting. `Status::downloads` lists it until it has succeeded or is cancelled.
    pub async fn start_pull(&self, model: &ModelName, nodes: &[String]) -> Result<(), Error> {
        self.pull_to(model, nodes, Aim::Background).await
    }

    async fn pull_to(&self, model: &ModelName, nodes: &[String], aim: Aim) -> Result<(), Error> {
        let nodes = if nodes.is_empty() { vec![self.id().to_owned()] } else { self.nodes_named(nodes)? };
        let model = self.spelling(model).await;
        let pulls = self.ask_each::<Pulled>(nodes, || FilesCall::Pull(model.clone(), aim.clone())).await;
        pulls.into_iter().try_for_each(|(_, pulled)| pulled?.or_fail())
    }

    /// Stops a model's downloads on the named nodes, or on all, and keeps what has arrived. An instance that waits for
    /// them is unloaded. Gives the names of the nodes that had one.
    pub async fn cancel_download(&self, model: &ModelName, nodes: &[String]) -> Result<Vec<String>, Error> {
        let (key, nodes) = (key_of(model), self.nodes_named(nodes)?);
        self.refresh(None).await;
        let waits = self.peek(|state| {
            let duty = state.ledger.get(&key).and_then(|record| state.duty_of(record));
            duty.is_some_and(|(_, duty)| !matches!(duty.state, InstanceState::Ready | InstanceState::Failed))
        });
        let names = self.cancel_on(model, nodes).await;
        if waits && !names.is_empty() {
            self.unload(&key).await?;
        }
        Ok(names)
    }

    /// Ends a `load` that has no instance yet because it is downloading. Says whether there was one of this name.
    pub(crate) async fn cancel_awaited(&self, name: &str) -> bool {
        let (name, key) = (name.trim(), ModelName::parse(name).ok().map(|model| key_of(&model)));
        let model = self.peek(|state| {
            let found = state.awaited().into_iter().find(|record| record.id() == name || Some(record.key()) == key);
            found.map(|record| record.spec.model.clone())
        });
        let Some(model) = model else { return false };
        self.cancel_on(&model, self.nodes_named(&[]).unwrap_or_default()).await;
        true
    }

    async fn cancel_on(&self, model: &ModelName, nodes: Vec<String>) -> Vec<String> {
        let cancelled = self.ask_each::<bool>(nodes, || FilesCall::Cancel(model.clone())).await;
        let had_one = cancelled.into_iter().filter(|(_, had_one)| *had_one == Ok(true));
        had_one.map(|(node, _)| self.peek(|state| state.members.name(&node))).collect()
    }

    /// Has one node download a model of which none has a whole copy. It is the one that has got furthest, or else
    /// this one, or else the one with the most room.
    pub(crate) async fn bring(&self, model: &ModelName, revision: Option<String>) -> Result<(), Error> {
        let (mut stocks, silence) = self.stocks(model).await;
        stocks.retain(|(_, stock)| stock.can_download);
        stocks.sort_by_key(|(node, stock)| {
            Reverse((stock.begun_bytes, stock.fetching, stock.worker, node == self.id(), stock.free_bytes))
        });
        let mut refusal = None;
        for (node, _) in stocks {
            let call = FilesCall::Pull(model.clone(), Aim::Anywhere(revision.clone()));
            match self.ask(&node, Call::Files(call)).await? {
                Pulled::Done => return Ok(()),
                Pulled::NoRoom(error) => _ = refusal.get_or_insert(error),
            }
        }
        Err(refusal.or(silence).unwrap_or_else(|| Error::UnknownModel(model.to_string())))
    }

    /// Downloads a model that a user has asked this node to load, and that no node has.
    pub(crate) async fn bring_for_user(&self, spec: &Spec) -> Result<(), Error> {
        if matches!(spec.model, ModelName::Hub { .. }) && self.0.store.is_offline() {
            return Err(self.store_error(store::Error::Offline { name: spec.model.to_string() }));
        }
        let _listed = Awaited::list(self, spec);
        self.bring(&spec.model, None).await
    }

    /// Downloads a model again whose last whole copy is gone, unless a node with one comes up first.
    pub(crate) async fn bring_back(&self, model: &ModelName, revision: Option<String>) -> Result<(), Error> {
        let key = key_of(model);
        let holders = |state: &State| -> Vec<String> {
            let holders = state.members.staying().filter(|report| report.whole.contains_key(&key));
            holders.map(|report| report.profile.id.clone()).collect()
        };
        // What these report is out of date, or the caller would have found their copies.
        let doubted = self.peek(|state| holders(state));
        let is_back = |state: &State| holders(state).iter().any(|node| !doubted.contains(node)).then_some(());
        tokio::select! {
            brought = self.bring(model, revision) => brought,
            () = async { while self.until(Duration::from_secs(3600), is_back).await.is_none() {} } => Ok(()),
        }
    }

    /// With the error of a node that could not look, and so may have the model.
    async fn stocks(&self, model: &ModelName) -> (Vec<(String, Stock)>, Option<Error>) {
        let nodes = self.peek(|state| state.members.staying_ids().into_iter().collect());
        let stocks = self.ask_each(nodes, || FilesCall::Stock(model.clone())).await;
        let mut errors = stocks.iter().filter_map(|(_, stock)| stock.as_ref().err());
        let silence = errors.find(|error| !matches!(error, Error::Stopping(_))).cloned();
        (stocks.into_iter().filter_map(|(node, stock)| Some((node, stock.ok()?))).collect(), silence)
    }

    pub(super) async fn stock(&self, model: &ModelName) -> Result<Stock, Error> {
        // Read first, so that a download that ends meanwhile is seen one way or the other.
        let fetching = self.peek(|state| state.files.jobs.is_fetching(&model.untagged()));
        let whole = self.examine(model, false).await?.map(|whole| whole.is_original);
        let name = model.clone();
        let (begun_bytes, space) =
            self.on_disk(move |node| Ok((node.0.store.bytes_begun(&name), node.0.store.space()))).await?;
        let (can_download, worker) = (self.can_download(model), self.0.profile.worker);
        Ok(Stock {
            whole,
            fetching,
            begun_bytes,
            can_download,
            worker,
            free_bytes: space.map_or(0, |space| space.free_bytes),
        })
    }

    pub(super) async fn answer_pull(&self, model: ModelName, aim: Aim) -> Result<Pulled, Error> {
        if !matches!(aim, Aim::Background) {
            let job = Job::begin(self, &model, Task::Whole);
            return job.watch(self.obtain(&job, aim)).await;
        }
        let running = self.peek(|state| {
            let keys = state.files.jobs.in_background();
            (!keys.contains(&key_of(&model).as_str())).then_some(keys.len())
        });
        match running {
            None => {}
            Some(MAX_BACKGROUND..) => {
                let cause = format!("{MAX_BACKGROUND} downloads are running, which is the limit; wait, or cancel one");
                return Err(self.files_error(cause));
            }
            Some(_) => {
                let (node, job) = (self.clone(), Job::begin(self, &model, Task::Background));
                tokio::spawn(async move {
                    if let Err(error) = job.watch(node.obtain(&job, aim)).await.and_then(Pulled::or_fail) {
                        job.keep_failure(&error);
                    }
                });
            }
        }
        Ok(Pulled::Done)
    }

    async fn obtain(&self, job: &Job, aim: Aim) -> Result<Pulled, Error> {
        let (model, store) = (&job.model, &self.0.store);
        let (mut turn, mut peers_failed) = (None, false);
        let outcome = loop {
            let own = self.stock(model).await?;
            let (stocks, silence) = self.stocks(model).await;
            // `None` sorts before a copy, and a copy before an original.
            let best = stocks.iter().filter(|_| !peers_failed).map(|(_, stock)| stock.whole).max().flatten();
            if own.whole.is_some() && own.whole >= best || best.is_some() && matches!(aim, Aim::Anywhere(_)) {
                return Ok(Pulled::Done);
            } else if best.is_some() {
                turn = None;
                let sources: Vec<_> =
                    stocks.into_iter().filter(|(_, stock)| stock.whole == best).map(|(node, _)| node).collect();
                if sources.iter().any(|node| node == self.id()) {
                    return Ok(Pulled::Done);
                }
                match store.copy(model, None, self.peers(&sources), &job.progress).await {
                    Err(error @ store::Error::Peer { .. }) if own.can_download => {
                        tracing::warn!("{error}; the hub is tried next");
                        peers_failed = true;
                    }
                    outcome => break outcome,
                }
            } else if stocks.iter().any(|(_, stock)| stock.fetching) {
                turn = None;
                tokio::time::sleep(POLL).await;
            } else if !matches!(model, ModelName::Hub { .. }) {
                return Err(silence.unwrap_or_else(|| Error::UnknownModel(model.to_string())));
            } else if turn.is_none() {
                turn = Some(self.take_turn().await);
            } else {
                job.mark_fetching(Some(model.untagged()));
                drop(turn);
                let revision = if let Aim::Anywhere(revision) = &aim { revision.as_deref() } else { None };
                store.check_remote(model, &job.progress).await.map_err(|error| self.store_error(error))?;
                break store.fetch(model, revision, &job.progress).await.map(drop);
            }
        };
        match outcome {
            Ok(()) => tracing::info!("{model} is whole on this node"),
            Err(error @ store::Error::NoRoom { .. }) => return Ok(Pulled::NoRoom(self.store_error(error))),
            Err(error) => return Err(self.store_error(error)),
        }
        self.note_whole_copies().await;
        Ok(Pulled::Done)
    }

    /// While the channel is open, no other node decides to download. The lowest id hands out the turns.
    /// If it cannot be asked, two nodes may download the same files, which beats none.
    async fn take_turn(&self) -> Option<Channel> {
        let keeper = self.peek(|state| state.members.staying_ids().pop_first())?;
        let mut channel = self.call(&keeper, &Call::Files(FilesCall::Turn)).await.ok()?;
        await_reply::<()>(&mut channel).await.ok()?.ok().map(|()| channel)
    }

    pub(super) async fn give_turn(&self, channel: &mut Channel) -> io::Result<()> {
        let turns = self.peek(|state| state.files.turns.clone());
        let _turn = keep_alive(channel, &None::<()>, turns.lock()).await?;
        reply(channel, async { Ok(()) }).await?;
        let _ = tokio::time::timeout(Duration::from_secs(30), channel.reader.closed()).await;
        Ok(())
    }

    /// The ids of the nodes with these names or ids, or of all that are up if none is named.
    pub(super) fn nodes_named(&self, names: &[String]) -> Result<Vec<String>, Error> {
        let mut ids: Vec<String> = self.peek(|state| match names {
            [] => Ok(state.members.up_ids()),
            names => names.iter().map(|name| state.node_named(name.trim())).collect::<Result<_, _>>(),
        })?;
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    pub(super) async fn ask_each<T: serde::de::DeserializeOwned>(
        &self,
        nodes: Vec<String>,
        call: impl Fn() -> FilesCall,
    ) -> Vec<(String, Result<T, Error>)> {
        let answers = join_all(nodes.iter().map(|node| self.ask(node, Call::Files(call()))).collect::<Vec<_>>()).await;
        nodes.into_iter().zip(answers).collect()
    }
}
