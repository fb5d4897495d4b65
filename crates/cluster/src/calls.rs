//! What nodes ask of each other. Each call has a connection of its own, and hanging up cancels it.

use crate::files::Holding;
use crate::instance::Spec;
use crate::membership::Report;
use crate::placement::Plan;
use crate::wire::Channel;
use crate::{Error, Node, lock};
use pyrosome_engine::Request;
use pyrosome_engine::runner::HEARTBEAT;
use pyrosome_store::ModelName;
use pyrosome_vocab::Span;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 768;

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    /// Gives `Report`.
    Hello(Box<Report>),
    /// Gives `Vec<String>`.
    ListModels,
    /// Gives `Holding`.
    Inspect { model: ModelName, download: bool },
    /// Makes the callee the owner of an instance, unless it has one of that model. Gives its id.
    Start(Box<(Spec, Plan)>),
    /// Turns the connection into a relay to a new runner, which lives as long as it does.
    Host { model: ModelName, download: bool, reserve_bytes: u64 },
    /// To an instance's owner.
    Instance(String, InstanceCall),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum InstanceCall {
    /// Adds the aliases and waits until the instance is ready. Gives `InstanceStatus`.
    AwaitReady { aliases: Vec<String> },
    /// Gives `Vocabulary`.
    Vocabulary,
    /// Gives `Vec<u32>`.
    Encode(Vec<Span>),
    /// Gives one `Token` after another.
    Generate(Request),
    /// Gives `()` once the runners are gone.
    Unload,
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

impl Node {
    pub(crate) fn unreachable(&self, node: &str, cause: impl ToString) -> Error {
        let name = lock(&self.0.membership).members.get(node).map(|member| member.report.node.name.clone());
        Error::Unreachable { node: name.unwrap_or_else(|| node.to_owned()), cause: cause.to_string() }
    }

    /// Sends a call to the node with this id, which may be this one.
    pub(crate) async fn call(&self, node: &str, call: &Call) -> Result<Channel, Error> {
        let open = async {
            let mut channel = if node == self.0.id {
                let (near, far) = Channel::pair();
                tokio::spawn(self.clone().answer(far, self.0.listen));
                near
            } else {
                let address = self.address_of(node).ok_or_else(|| io::Error::other("it is not a member"))?;
                self.0.network.dial(address).await?.channel
            };
            channel.writer.send(call).await?;
            Ok(channel)
        };
        open.await.map_err(|error: io::Error| self.unreachable(node, error))
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, node: &str, call: Call) -> Result<T, Error> {
        let mut channel = self.call(node, &call).await?;
        await_reply(&mut channel).await.map_err(|error| self.unreachable(node, error))?
    }

    pub(crate) async fn accept_calls(self, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((socket, source)) = listener.accept().await else {
                // Out of descriptors, most likely. Calls that end will free some.
                tokio::time::sleep(HEARTBEAT / 10).await;
                continue;
            };
            let node = self.clone();
            tokio::spawn(async move {
                match node.0.network.accept(socket).await {
                    Ok(channel) => node.answer(channel, source).await,
                    Err(error)
                        if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported) =>
                    {
                        lock(&node.0.membership).refuse(source.ip(), &error);
                    }
                    Err(_) => {}
                }
                drop(permit);
            });
        }
    }

    /// Boxed, because answering a call can make further calls.
    fn answer(self, mut channel: Channel, source: SocketAddr) -> futures_util::future::BoxFuture<'static, ()> {
        Box::pin(async move {
            let Ok(call) = channel.reader.receive().await else { return };
            // If the caller is gone there is nobody to tell.
            let _ = match call {
                Call::Hello(report) => {
                    self.greet(*report, source);
                    reply(&mut channel, async { Ok(self.report()) }).await
                }
                Call::ListModels => reply(&mut channel, async { Ok(self.local_models().await) }).await,
                Call::Inspect { model, download } => {
                    reply::<Holding>(&mut channel, self.inspect(&model, download)).await
                }
                Call::Start(start) => reply(&mut channel, async { self.start_instance(start.0, start.1) }).await,
                Call::Host { model, download, reserve_bytes } => {
                    self.host(&mut channel, &model, download, reserve_bytes).await
                }
                Call::Instance(id, call) => self.answer_for_instance(&mut channel, id, call).await,
            };
            channel.writer.close().await;
        })
    }
}
