//! A path is one lasting connection to a neighbour. Its first stream carries gossip, and each further one a call.

use crate::report::Profile;
use crate::runtime::lock;
use crate::wire::Channel;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use pyrosome_probe::Interface;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::Duration;
use tokio::sync::SetOnce;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub address: SocketAddr,
    /// Set where the routing table cannot be left to choose.
    pub interface: Option<NonZeroU32>,
}

type Opener = Box<dyn Fn() -> BoxFuture<'static, io::Result<Channel>> + Send + Sync>;

/// Many streams to a node that has proved the cluster key.
pub struct Connection {
    pub near: IpAddr,
    pub far: SocketAddr,
    pub open: Opener,
    /// The streams that the other side opens. Bytes move while it is polled, and dropping it hangs up.
    pub incoming: BoxStream<'static, Channel>,
}

/// Bytes for a thread to read and write.
pub trait BulkStream: Read + Write + Send {}
impl<T: Read + Write + Send> BulkStream for T {}

/// The network as a node dials it. Whatever listens gives its callers to `Mesh::accept`.
pub trait Transport: Send + Sync {
    fn interfaces(&self) -> Vec<Interface>;
    /// With the time that it took to get an answer.
    fn dial(&self, target: Target) -> BoxFuture<'_, io::Result<(Connection, Duration)>>;
    fn dial_bulk(&self, target: Target) -> BoxFuture<'_, io::Result<Box<dyn BulkStream>>>;
}

/// What measuring a path has found.
#[derive(Clone, Default, PartialEq)]
pub struct Quality {
    /// The time that a typical message takes.
    pub message_s: Option<f64>,
    /// Of a bulk transfer.
    pub bytes_per_s: f64,
    /// Why it is good only for calls.
    pub fault: Option<String>,
}

pub struct Path {
    pub peer: Profile,
    /// The far end.
    pub address: SocketAddr,
    /// The near end, unless that is loopback.
    pub interface: Option<Interface>,
    /// If this node dialed: how, and how long it took to get an answer.
    pub dialed: Option<(Target, Duration)>,
    pub(crate) quality: Mutex<Quality>,
    pub(crate) opener: Opener,
    /// Why it has ended. Setting that ends it.
    pub ending: SetOnce<String>,
}

impl Path {
    /// Lower is better: measured paths by speed, then others that this node dialed, then the rest.
    pub fn rank(&self) -> (u8, Duration) {
        match (self.dialed, lock(&self.quality).message_s) {
            (Some(_), Some(seconds)) => (0, Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
            (Some((_, handshake)), None) => (1, handshake),
            (None, _) => (2, Duration::ZERO),
        }
    }
}
