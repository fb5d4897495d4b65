//! The real transport: TCP, mutual TLS from the cluster key, a check of the protocol version, and yamux for streams.

use crate::bulk::detach;
use crate::path::{BulkStream, Connection, Target, Transport};
use crate::wire::{Channel, SILENCE, hung_up, within};
use futures_util::future::BoxFuture;
use pyrosome_comm::{ClusterKey, is_wrong_key, tls_server_name};
use pyrosome_probe::Interface;
use std::io;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use yamux::Mode;

/// Raised whenever a message between nodes or ranks changes.
pub(crate) const PROTOCOL: u8 = 7;
/// The frame that holds it. Every version opens so, and can therefore name any other.
const OPENING: [u8; 5] = [1, 0, 0, 0, PROTOCOL];
const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
/// Far more than the requests that two nodes accept together. yamux ends a connection that passes it.
const MAX_STREAMS: usize = 4096;
const QUEUED_OPENINGS: usize = 64;

pub(crate) const WRONG_KEY: &str = "it has a different cluster key; print the key with `pyrosome key` on one node, \
                                    store it with `pyrosome key --set KEY` on the other, and restart that one";

pub(crate) fn wrong_protocol(other: u8) -> String {
    format!("it speaks protocol {other} and this node {PROTOCOL}; run the same version of Pyrosome on both")
}

type Secure = TlsStream<TcpStream>;

pub struct Tcp {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl Tcp {
    pub fn new(key: &ClusterKey) -> Result<Self, pyrosome_comm::Error> {
        Ok(Self { connector: key.tls_client()?.into(), acceptor: key.tls_server()?.into() })
    }

    async fn connect(&self, target: Target, is_bulk: bool) -> io::Result<(Secure, Duration)> {
        let socket = if target.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        target.interface.map_or(Ok(()), |interface| pyrosome_comm::bind_to_interface(&socket, interface))?;
        let (start, socket) = (Instant::now(), within(CONNECT_DEADLINE, socket.connect(target.address)).await?);
        let time = start.elapsed();
        socket.set_nodelay(true)?;
        let mut stream = agree(async { Ok(self.connector.connect(tls_server_name(), socket).await?.into()) }).await?;
        stream.write_u8(is_bulk.into()).await?;
        stream.flush().await.map(|()| (stream, time))
    }

    /// With whether the caller wants a bulk stream.
    pub(crate) async fn admit(&self, socket: TcpStream) -> io::Result<(Secure, bool)> {
        socket.set_nodelay(true)?;
        let mut stream = agree(async { Ok(self.acceptor.accept(socket).await?.into()) }).await?;
        within(SILENCE, stream.read_u8()).await.map(|is_bulk| (stream, is_bulk != 0))
    }
}

impl Transport for Tcp {
    fn interfaces(&self) -> Vec<Interface> {
        pyrosome_probe::interfaces()
    }

    fn dial(&self, target: Target) -> BoxFuture<'_, io::Result<(Connection, Duration)>> {
        Box::pin(async move {
            let (stream, time) = self.connect(target, false).await?;
            Ok((multiplex(stream, Mode::Client)?, time))
        })
    }

    fn dial_bulk(&self, target: Target) -> BoxFuture<'_, io::Result<Box<dyn BulkStream>>> {
        Box::pin(async move { detach(self.connect(target, true).await?.0, SILENCE) })
    }
}

async fn agree(secure: impl Future<Output = io::Result<Secure>>) -> io::Result<Secure> {
    let steps = async {
        let (mut stream, mut theirs) = (secure.await?, [0; OPENING.len()]);
        stream.write_all(&OPENING).await?;
        stream.flush().await?;
        stream.read_exact(&mut theirs).await?;
        match theirs {
            OPENING => Ok(stream),
            [.., other] => Err(io::Error::new(io::ErrorKind::Unsupported, wrong_protocol(other))),
        }
    };
    within(HANDSHAKE_DEADLINE, steps).await.map_err(|error| {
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

pub(crate) fn multiplex(stream: Secure, mode: Mode) -> io::Result<Connection> {
    let socket = stream.get_ref().0;
    let (near, mut far): (_, SocketAddr) = (socket.local_addr()?.ip().to_canonical(), socket.peer_addr()?);
    far.set_ip(far.ip().to_canonical());
    let mut config = yamux::Config::default();
    config.set_max_num_streams(MAX_STREAMS);
    let (mut connection, mut waiting) = (yamux::Connection::new(stream.compat(), config, mode), None);
    let (opener, mut requests) = mpsc::channel::<oneshot::Sender<Channel>>(QUEUED_OPENINGS);
    let incoming = futures_util::stream::poll_fn(move |context| {
        loop {
            if waiting.is_none()
                && let Poll::Ready(request) = requests.poll_recv(context)
            {
                waiting = request;
            }
            let Some(Poll::Ready(stream)) = waiting.as_ref().map(|_| connection.poll_new_outbound(context)) else {
                return connection.poll_next_inbound(context).map(|stream| Some(Channel::over(stream?.ok()?.compat())));
            };
            let (Ok(stream), Some(request)) = (stream, waiting.take()) else { return Poll::Ready(None) };
            let _ = request.send(Channel::over(stream.compat()));
        }
    });
    let open = move || -> BoxFuture<'static, _> {
        let (opener, (sender, stream)) = (opener.clone(), oneshot::channel());
        Box::pin(async move {
            opener.send(sender).await.map_err(|_| hung_up())?;
            stream.await.map_err(|_| hung_up())
        })
    };
    Ok(Connection { near, far, open: Box::new(open), incoming: Box::pin(incoming) })
}
