//! The store's peer source: connections for model files, which threads of their own read and write.
//!
//! A transfer dials a connection of its own, so that it shares no queue with tokens and heartbeats and no thread with
//! the node. Only a node that cannot be dialed is reached through a call.

use super::FilesCall;
use crate::Node;
use crate::calls::Call;
use crate::mesh::Path;
use crate::state::State;
use crate::wire::{Channel, SILENCE};
use pyrosome_comm::Transport;
use pyrosome_store::{Peer, Stream};
use rustls::StreamOwned;
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio_rustls::TlsStream;

/// How long a sender waits for a receiver, whose disk may be slow.
const SENDER_PATIENCE: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 256 << 10;
/// Two for each rank of the largest instance.
static SENDERS: Semaphore = Semaphore::const_new(128);

/// rustls asks for a record at a time, which would take a system call for every 16 KiB.
struct Buffered(BufReader<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(records)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Takes a connection off the node's runtime.
fn detach(stream: TlsStream<tokio::net::TcpStream>, patience: Duration) -> io::Result<Box<dyn Stream>> {
    let blocking = |socket: tokio::net::TcpStream| {
        let socket = socket.into_std()?;
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        io::Result::Ok(Buffered(BufReader::with_capacity(BUFFER_BYTES, socket)))
    };
    Ok(match stream {
        TlsStream::Client(stream) => {
            let (socket, tls) = stream.into_inner();
            Box::new(StreamOwned::new(tls, blocking(socket)?))
        }
        TlsStream::Server(stream) => {
            let (socket, mut tls) = stream.into_inner();
            tls.set_buffer_limit(Some(BUFFER_BYTES));
            Box::new(StreamOwned::new(tls, blocking(socket)?))
        }
    })
}

/// One end for a thread, and one for the runtime to join to a call.
fn socket_pair(patience: Duration) -> io::Result<(Box<dyn Stream>, tokio::net::UnixStream)> {
    let (near, far) = UnixStream::pair()?;
    near.set_read_timeout(Some(patience))?;
    near.set_write_timeout(Some(patience))?;
    far.set_nonblocking(true)?;
    Ok((Box::new(near), tokio::net::UnixStream::from_std(far)?))
}

impl State {
    /// The dialed path to a node over which TCP carries the most, with that rate.
    fn widest_path(&self, node: &str) -> Option<(f64, Arc<Path>)> {
        let rate = |path: &Path| {
            let tcp = self.links.rates(path).iter().find(|rate| rate.kind == Transport::Tcp);
            tcp.map_or(0.0, |rate| rate.bandwidth())
        };
        let dialed = self.paths_by_merit(node).into_iter().filter(|path| path.dialed.is_some());
        dialed.rev().map(|path| (rate(path), path.clone())).max_by(|one, other| one.0.total_cmp(&other.0))
    }
}

impl Node {
    /// The nodes with these ids as sources of files, the one with the fastest link first.
    pub(super) fn peers(&self, nodes: &[String]) -> Vec<Peer> {
        let rated =
            |node: &String| self.peek(|state| (state.widest_path(node).map_or(-1.0, |(rate, _)| rate), node.clone()));
        let mut nodes: Vec<(f64, String)> = nodes.iter().map(rated).collect();
        nodes.sort_by(|one, other| other.0.total_cmp(&one.0));
        let peer = |(_, id): (f64, String)| {
            let (name, node) = (self.peek(|state| state.members.name(&id)), self.clone());
            let runtime = tokio::runtime::Handle::current();
            let connect = move || {
                let ((sender, connection), node, id) = (mpsc::channel(), node.clone(), id.clone());
                runtime.spawn(async move { _ = sender.send(node.connect_for_files(&id).await) });
                connection.recv().unwrap_or_else(|_| Err(io::Error::other("this node is stopping")))
            };
            Peer { name, connect: Box::new(connect) }
        };
        nodes.into_iter().map(peer).collect()
    }

    async fn connect_for_files(&self, node: &str) -> io::Result<Box<dyn Stream>> {
        if let Some((_, path)) = self.peek(|state| state.widest_path(node))
            && let Ok(stream) = self.dial_for_files(&path).await
        {
            return detach(stream, SILENCE);
        }
        let mut channel = self.call(node, &Call::Files(FilesCall::Supply)).await.map_err(io::Error::other)?;
        let (near, far) = socket_pair(SILENCE)?;
        tokio::spawn(async move { channel.join(far).await });
        Ok(near)
    }

    /// Serves a connection that another node has dialed for files.
    pub(crate) fn supply_directly(&self, stream: TlsStream<tokio::net::TcpStream>) -> io::Result<()> {
        self.supply(detach(stream, SENDER_PATIENCE)?)
    }

    pub(super) async fn supply_through(&self, channel: &mut Channel) -> io::Result<()> {
        let (near, far) = socket_pair(SENDER_PATIENCE)?;
        self.supply(near)?;
        channel.join(far).await
    }

    /// The receiver reports any failure.
    fn supply(&self, mut stream: Box<dyn Stream>) -> io::Result<()> {
        let (permit, store) = (SENDERS.try_acquire().map_err(io::Error::other)?, self.0.store.clone());
        std::thread::Builder::new().spawn(move || drop((store.supply(&mut stream), permit))).map(drop)
    }
}
