//! What nodes ask of each other. Each call has a stream of its own, and hanging up cancels it.
//!
//! A call to a node that is no neighbour is passed on by those in between.

use crate::files::{FilesCall, Holding, Look};
use crate::host::Lodging;
use crate::ledger::Version;
use crate::measure::Probe;
use crate::mesh::{Gossip, Path, PathStream};
use crate::wire::{Channel, read_opening, write_frame};
use crate::{EngineChoice, Error, Node};
use futures_util::future::{BoxFuture, join_all};
use pyrosome_engine::PackedTask;
use pyrosome_engine::runner::HEARTBEAT;
use pyrosome_store::ModelName;
use pyrosome_vocab::Span;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

/// Ends a loop among nodes whose views differ for a moment.
const MAX_HOPS: u8 = 64;
/// A node that takes longer to trade is left to gossip.
const TRADE_DEADLINE: Duration = Duration::from_millis(500);

/// The first message of a stream.
#[derive(Serialize, Deserialize)]
struct Envelope {
    to: String,
    hops_left: u8,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    /// With the versions that the caller has. Gives `Gossip`.
    Trade(Box<Gossip>, BTreeMap<String, Version>),
    /// Gives `Vec<ModelCard>`.
    Cards,
    /// Gives `ModelCard`.
    Card(ModelName),
    /// Gives `Vocabulary`, from the model's files.
    Vocabulary(ModelName),
    /// Gives `Vec<u32>` for one window of a text, likewise.
    Encode(ModelName, Vec<Span>),
    /// Gives `Vec<String>`.
    Log,
    /// Gives `Holding`.
    Inspect(ModelName, Look, EngineChoice),
    Files(FilesCall),
    /// Gives the port of the callee's rank, or `None` if it is being measured already.
    Probe(Probe),
    /// Gives the port of the callee's rank, takes the others' ports, and gives `CommBench`.
    BenchComm,
    /// Turns the stream into a relay to a new runner, which lives as long as it does.
    Host(Box<Lodging>),
    /// To the steward of the run with this epoch.
    Run(u64, RunCall),
    /// To the steward of the instance with this key. Gives `()` once it is removed.
    Evict(String),
    /// Gives `Inventory`.
    Inventory,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum RunCall {
    /// Gives `Vocabulary`.
    Vocabulary,
    /// Gives `Vec<u32>` for one window of a text.
    Encode(Vec<Span>),
    /// Gives one `Token` after another.
    Submit(PackedTask),
}

/// `None` says that the callee is still working.
type Reply<T> = Option<Result<T, Error>>;

pub(crate) async fn await_reply<T: DeserializeOwned>(channel: &mut Channel) -> io::Result<Result<T, Error>> {
    loop {
        if let Some(result) = channel.reader.receive::<Reply<T>>().await? {
            return Ok(result);
        }
    }
}

/// Waits for `work` while sending `alive` every second. Gives up if the caller hangs up.
pub(crate) async fn keep_alive<T>(
    channel: &mut Channel,
    alive: &impl Serialize,
    work: impl Future<Output = T>,
) -> io::Result<T> {
    let mut work = pin!(work);
    loop {
        tokio::select! {
            biased;
            result = &mut work => return Ok(result),
            () = channel.reader.closed() => return Err(io::ErrorKind::ConnectionAborted.into()),
            () = tokio::time::sleep(HEARTBEAT) => channel.writer.send(alive).await?,
        }
    }
}

pub(crate) async fn reply<T: Serialize>(
    channel: &mut Channel,
    work: impl Future<Output = Result<T, Error>>,
) -> io::Result<()> {
    let result = keep_alive(channel, &Reply::<()>::None, work).await?;
    channel.writer.send(&Some(result)).await
}

async fn open(path: &Path, envelope: &Envelope) -> io::Result<PathStream> {
    let mut stream = path.open().await?;
    write_frame(&mut stream, envelope).await?;
    Ok(stream)
}

impl Node {
    pub(crate) fn unreachable(&self, node: &str, cause: impl ToString) -> Error {
        Error::Unreachable { node: self.peek(|state| state.members.name(node)), cause: cause.to_string() }
    }

    fn path_towards(&self, node: &str) -> io::Result<Arc<Path>> {
        let path = self.peek(|state| state.paths_by_merit(state.members.first_hop(node)?).first().copied().cloned());
        path.ok_or_else(|| io::Error::other("it is down"))
    }

    pub(crate) async fn call_over(&self, path: &Path, node: &str, call: &Call) -> io::Result<Channel> {
        let mut channel = Channel::new(open(path, &Envelope { to: node.to_owned(), hops_left: MAX_HOPS }).await?);
        channel.writer.send(call).await?;
        Ok(channel)
    }

    /// Sends a call to the node with this id, which may be this one.
    pub(crate) async fn call(&self, node: &str, call: &Call) -> Result<Channel, Error> {
        let open = async {
            if node != self.id() {
                return self.call_over(&*self.path_towards(node)?, node, call).await;
            }
            let (mut near, far) = Channel::pair();
            tokio::spawn(self.clone().answer(far));
            near.writer.send(call).await?;
            Ok(near)
        };
        open.await.map_err(|error| self.unreachable(node, error))
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, node: &str, call: Call) -> Result<T, Error> {
        let mut channel = self.call(node, &call).await?;
        await_reply(&mut channel).await.map_err(|error| self.unreachable(node, error))?
    }

    fn sample_runs(&self) {
        self.update(|state| state.runs.values().for_each(|run| run.take_sample()));
    }

    /// Trades news with every node that is up, so that what follows does not race with gossip. `changed` is the key of
    /// a record that this node has just written.
    pub(crate) async fn refresh(&self, changed: Option<&str>) {
        self.sample_runs();
        let others = self.peek(|state| state.members.up_ids());
        let trade = async |node: &String| {
            let call = self.peek(|state| {
                let records = changed.and_then(|key| state.ledger.all().get(key)).cloned().into_iter().collect();
                Call::Trade(
                    Box::new(Gossip { reports: vec![state.members.own.clone()], records }),
                    state.ledger.versions(),
                )
            });
            if let Ok(Ok(news)) = tokio::time::timeout(TRADE_DEADLINE, self.ask(node, call)).await {
                self.update(|state| state.take_in(news));
            }
        };
        join_all(others.iter().filter(|node| *node != self.id()).map(trade).collect::<Vec<_>>()).await;
    }

    /// Answers a stream that a neighbour opened, or passes it on. If the caller is gone there is nobody to tell.
    pub(crate) async fn take_stream(self, mut stream: PathStream) {
        let Ok(Envelope { to, hops_left }) = read_opening(&mut stream).await else { return };
        if to == self.id() {
            self.answer(Channel::new(stream)).await;
        } else if let (Ok(path), Some(hops_left)) = (self.path_towards(&to), hops_left.checked_sub(1))
            && let Ok(mut onward) = open(&path, &Envelope { to, hops_left }).await
        {
            let _ = tokio::io::copy_bidirectional(&mut stream, &mut onward).await;
        }
    }

    /// Boxed, because answering a call can make further calls.
    fn answer(self, mut channel: Channel) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let Ok(call) = channel.reader.receive().await else { return };
            let _ = match call {
                Call::Trade(news, known) => {
                    self.update(|state| state.take_in(*news));
                    self.sample_runs();
                    let news = self.peek(|state| Gossip {
                        reports: vec![state.members.own.clone()],
                        records: state.ledger.newer_than(&known),
                    });
                    reply(&mut channel, async { Ok(news) }).await
                }
                Call::Cards => reply(&mut channel, async { Ok(self.own_cards().await) }).await,
                Call::Card(model) => reply(&mut channel, self.own_card(model)).await,
                Call::Vocabulary(model) => reply(&mut channel, self.own_vocabulary(model)).await,
                Call::Encode(model, spans) => reply(&mut channel, self.own_encoding(model, spans)).await,
                Call::Log => reply(&mut channel, async { Ok(self.0.config.log.lines()) }).await,
                Call::Inspect(model, look, engine) => {
                    reply::<Holding>(&mut channel, self.inspect(&model, look, engine)).await
                }
                Call::Files(call) => self.answer_files(&mut channel, call).await,
                Call::Probe(probe) => self.answer_probe(&mut channel, probe).await,
                Call::BenchComm => self.answer_bench(&mut channel).await,
                Call::Host(lodging) => self.host(&mut channel, &lodging).await,
                Call::Run(epoch, call) => self.answer_for_run(&mut channel, epoch, call).await,
                Call::Evict(key) => reply(&mut channel, self.give_way(&key)).await,
                Call::Inventory => reply(&mut channel, async { Ok(self.own_inventory().await) }).await,
            };
            channel.writer.close().await;
        })
    }
}
