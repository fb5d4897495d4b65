//! Connections between nodes: mutual TLS from the cluster key, and then a check of the protocol version.

use crate::wire::{Channel, timed_out};
use pyrosome_comm::{ClusterKey, is_wrong_key, tls_server_name};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// Raised whenever a message between nodes or ranks changes.
const PROTOCOL: u32 = 1;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) struct Network {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

pub(crate) struct Dialed {
    pub channel: Channel,
    pub address: SocketAddr,
    /// How long TCP took to connect.
    pub round_trip: Duration,
}

impl Network {
    pub fn new(key: &ClusterKey) -> Result<Self, pyrosome_comm::Error> {
        Ok(Self { connector: key.tls_client()?.into(), acceptor: key.tls_server()?.into() })
    }

    pub async fn dial(&self, target: impl ToSocketAddrs) -> io::Result<Dialed> {
        handshake(async {
            let start = Instant::now();
            let socket = TcpStream::connect(target).await?;
            let (round_trip, address) = (start.elapsed(), socket.peer_addr()?);
            socket.set_nodelay(true)?;
            let channel = agree(Channel::new(self.connector.connect(tls_server_name(), socket).await?)).await?;
            Ok(Dialed { channel, address, round_trip })
        })
        .await
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Channel> {
        socket.set_nodelay(true)?;
        handshake(async { agree(Channel::new(self.acceptor.accept(socket).await?)).await }).await
    }
}

async fn handshake<T>(steps: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    match timeout(HANDSHAKE_DEADLINE, steps).await.map_err(|_| timed_out(HANDSHAKE_DEADLINE))? {
        Err(error) if is_wrong_key(&error) => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "it has a different cluster key; print the key with `pyrosome key` on one node, \
             store it with `pyrosome key --set KEY` on the other, and restart that one",
        )),
        Err(error) if error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) => {
            Err(io::Error::other(format!(
                "it does not answer like a node ({error}); --peer takes the other node's --listen port, not its --port"
            )))
        }
        result => result,
    }
}

async fn agree(mut channel: Channel) -> io::Result<Channel> {
    channel.writer.send(&PROTOCOL).await?;
    match channel.reader.receive::<u32>().await? {
        PROTOCOL => Ok(channel),
        other => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("it speaks protocol {other} and this node {PROTOCOL}; run the same version of Pyrosome on both"),
        )),
    }
}
