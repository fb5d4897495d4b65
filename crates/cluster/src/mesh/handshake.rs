//! Opening a connection between nodes: mutual TLS from the cluster key, and then a check of the protocol version.

use crate::wire::{read_opening, within, write_frame};
use pyrosome_comm::{ClusterKey, is_wrong_key, tls_server_name};
use serde::{Deserialize, Serialize};
use std::io;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

/// Raised whenever a message between nodes or ranks changes.
pub(super) const PROTOCOL: u32 = 4;
const DEADLINE: Duration = Duration::from_secs(5);

pub(super) const WRONG_KEY: &str = "it has a different cluster key; print the key with `pyrosome key` on one node, \
                                    store it with `pyrosome key --set KEY` on the other, and restart that one";

pub(super) fn wrong_protocol(other: u32) -> String {
    format!("it speaks protocol {other} and this node {PROTOCOL}; run the same version of Pyrosome on both")
}

/// What the dialer wants of the connection.
#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    Path,
    Files,
}

pub(crate) struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl Tls {
    pub fn new(key: &ClusterKey) -> Result<Self, pyrosome_comm::Error> {
        Ok(Self { connector: key.tls_client()?.into(), acceptor: key.tls_server()?.into() })
    }

    pub(super) async fn dial(&self, socket: TcpStream, purpose: Purpose) -> io::Result<TlsStream<TcpStream>> {
        socket.set_nodelay(true)?;
        let mut stream = agree(async { Ok(self.connector.connect(tls_server_name(), socket).await?.into()) }).await?;
        write_frame(&mut stream, &purpose).await.map(|()| stream)
    }

    pub(super) async fn accept(&self, socket: TcpStream) -> io::Result<(TlsStream<TcpStream>, Purpose)> {
        socket.set_nodelay(true)?;
        let mut stream = agree(async { Ok(self.acceptor.accept(socket).await?.into()) }).await?;
        read_opening(&mut stream).await.map(|purpose| (stream, purpose))
    }
}

async fn agree(secure: impl Future<Output = io::Result<TlsStream<TcpStream>>>) -> io::Result<TlsStream<TcpStream>> {
    let steps = async {
        let mut stream = secure.await?;
        write_frame(&mut stream, &PROTOCOL).await?;
        match read_opening(&mut stream).await? {
            PROTOCOL => Ok(stream),
            other => Err(io::Error::new(io::ErrorKind::Unsupported, wrong_protocol(other))),
        }
    };
    within(DEADLINE, steps).await.map_err(|error| {
        if is_wrong_key(&error) {
            io::Error::new(io::ErrorKind::PermissionDenied, WRONG_KEY)
        } else if error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) {
            io::Error::other(format!(
                "it does not answer like a node ({error}); --peer takes the other node's --listen port, not its --port"
            ))
        } else {
            error
        }
    })
}
