//! What nodes ask of each other. Each call has a stream of its own, and hanging up cancels it.
//!
//! A call to a node that is no neighbour is passed on by those in between.

use crate::mesh::{Handler, Mesh};
use crate::path::Path;
use crate::runtime::{lock, spawn};
use crate::wire::{Channel, HEARTBEAT, Reader, SILENCE, within};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io;
use std::pin::pin;
use std::sync::Arc;

/// Ends a loop among nodes whose views differ for a moment.
pub(crate) const MAX_HOPS: u8 = 64;

pub trait Message: Serialize + DeserializeOwned + Send + Sync + 'static {}
impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Message for T {}

/// A request, which names what comes back.
pub trait Call: Message {
    const NAME: &str;
    type Reply: Message;
    type Error: Message + From<Unreachable>;
    /// What the caller may send after the request.
    type Input: Message;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("node {node} cannot be reached: {cause}; check that it runs, and the network between the nodes")]
pub struct Unreachable {
    /// Its name.
    pub node: String,
    pub cause: String,
}

/// `None` says that the callee is still working.
pub type Reply<C> = Option<Result<<C as Call>::Reply, <C as Call>::Error>>;
pub type Callee<C> = Channel<<C as Call>::Input, Reply<C>>;

pub struct Caller<C: Call> {
    pub channel: Channel<Reply<C>, C::Input>,
    /// The callee's name.
    node: String,
}

/// The first message of a stream: the callee's id, the call's name, and how often it may still be passed on.
type Envelope = (String, String, u8);

impl<T: Message> Reader<Option<T>> {
    /// The next message that is no heartbeat.
    pub async fn reply(&mut self) -> io::Result<T> {
        loop {
            if let Some(reply) = self.receive().await? {
                return Ok(reply);
            }
        }
    }
}

impl<C: Call> Caller<C> {
    pub async fn reply(&mut self) -> Result<C::Reply, C::Error> {
        self.channel.reader.reply().await.map_err(|error| self.unreachable(error))?
    }

    pub fn unreachable(&self, cause: impl ToString) -> Unreachable {
        Unreachable { node: self.node.clone(), cause: cause.to_string() }
    }
}

impl<In: Message, T: Message> Channel<In, Option<T>> {
    /// Waits for `work` while sending heartbeats. Gives up if the caller hangs up.
    pub async fn keep_alive<R>(&mut self, work: impl Future<Output = R>) -> io::Result<R> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                result = &mut work => return Ok(result),
                () = self.reader.closed() => return Err(io::ErrorKind::ConnectionAborted.into()),
                () = tokio::time::sleep(HEARTBEAT) => self.writer.send(&None).await?,
            }
        }
    }

    pub async fn reply(&mut self, work: impl Future<Output = T>) -> io::Result<()> {
        let reply = self.keep_alive(work).await?;
        self.writer.send(&Some(reply)).await
    }
}

impl Mesh {
    /// Answers each call of this type once, for as long as `part` lives.
    pub fn serve<P: Send + Sync + 'static, C: Call, F: Future<Output = Result<C::Reply, C::Error>> + Send + 'static>(
        &self,
        part: &Arc<P>,
        answer: impl Fn(Arc<P>, C) -> F + Copy + Send + Sync + 'static,
    ) {
        self.serve_stream(part, move |part, call: C, mut caller| async move { caller.reply(answer(part, call)).await });
    }

    /// The same for a call with many messages. If the caller is gone there is nobody to tell of an error.
    pub fn serve_stream<P: Send + Sync + 'static, C: Call, F: Future<Output = io::Result<()>> + Send + 'static>(
        &self,
        part: &Arc<P>,
        answer: impl Fn(Arc<P>, C, Callee<C>) -> F + Copy + Send + Sync + 'static,
    ) {
        let part = Arc::downgrade(part);
        let handler: Handler = Box::new(move |channel| {
            let (part, mut channel) = (part.upgrade(), channel.cast::<C, ()>());
            spawn(async move {
                if let (Some(part), Ok(call)) = (part, channel.reader.receive().await) {
                    let _ = answer(part, call, channel.cast()).await;
                }
            });
        });
        assert!(lock(&self.handlers).insert(C::NAME, handler).is_none(), "two calls are named {}", C::NAME);
    }

    /// Sends a call to the node with this id, which may be this one.
    pub async fn call<C: Call>(&self, node: &str, call: &C) -> Result<Caller<C>, Unreachable> {
        self.call_over(self.path_towards(node).as_deref(), node, call).await
    }

    pub async fn call_over<C: Call>(&self, path: Option<&Path>, to: &str, call: &C) -> Result<Caller<C>, Unreachable> {
        let node = self.members().name(to);
        let open = async {
            let mut channel = self.open(path, to, C::NAME, MAX_HOPS).await?;
            channel.writer.send_first(call).await.map(|()| channel.cast())
        };
        match open.await {
            Ok(channel) => Ok(Caller { channel, node }),
            Err(error) => Err(Unreachable { node, cause: error.to_string() }),
        }
    }

    pub async fn ask<C: Call>(&self, node: &str, call: &C) -> Result<C::Reply, C::Error> {
        self.call(node, call).await?.reply().await
    }

    /// All at once. Each reply comes with its node.
    pub async fn ask_each<C: Call>(&self, nodes: Vec<String>, call: &C) -> Vec<(String, Result<C::Reply, C::Error>)> {
        let replies = join_all(nodes.iter().map(|node| self.ask(node, call)).collect::<Vec<_>>()).await;
        nodes.into_iter().zip(replies).collect()
    }

    /// The same of every node that is up.
    pub async fn ask_all<C: Call>(&self, call: &C) -> Vec<(String, Result<C::Reply, C::Error>)> {
        let nodes = self.members().up_ids();
        self.ask_each(nodes, call).await
    }

    pub(crate) fn path_towards(&self, node: &str) -> Option<Arc<Path>> {
        self.best_path(self.members().first_hop(node)?)
    }

    fn handle(&self, call: &str, channel: Channel) {
        if let Some(handler) = lock(&self.handlers).get(call) {
            handler(channel);
        }
    }

    pub(crate) async fn open(&self, path: Option<&Path>, to: &str, call: &str, hops: u8) -> io::Result<Channel> {
        if to == self.id() {
            let (near, far) = Channel::pair();
            self.handle(call, far);
            return Ok(near);
        }
        let mut channel = within(SILENCE, (path.ok_or_else(|| io::Error::other("it is down"))?.opener)()).await?;
        channel.writer.send_first(&(to, call, hops)).await.map(|()| channel)
    }

    /// Answers a stream that a neighbour opened, or passes it on.
    pub(crate) async fn answer(self: Arc<Self>, channel: Channel) {
        let mut channel = channel.cast::<Envelope, ()>();
        let Ok((to, call, hops)) = channel.reader.receive().await else { return };
        if to == self.id() {
            self.handle(&call, channel.cast());
        } else if let (path, Some(hops)) = (self.path_towards(&to), hops.checked_sub(1))
            && let Ok(onward) = self.open(path.as_deref(), &to, &call, hops).await
        {
            channel.splice(onward).await;
        }
    }
}
