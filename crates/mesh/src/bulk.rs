//! Streams for many bytes, which threads of their own read and write.
//!
//! Each has a connection of its own, so that it shares no queue with calls and heartbeats and no thread with the node.
//! Only a node that cannot be dialed is reached through a call.

use crate::calls::MAX_HOPS;
use crate::mesh::Mesh;
use crate::path::{BulkStream, Target};
use crate::runtime::{lock, spawn};
use crate::wire::{Channel, SILENCE};
use rustls::StreamOwned;
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use tokio_rustls::TlsStream;

/// How long a sender waits for a receiver, whose disk may be slow.
pub(crate) const SENDER_PATIENCE: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 256 << 10;
/// The name of the call whose stream is plain bytes.
const BULK: &str = "Bulk";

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
pub(crate) fn detach(stream: TlsStream<tokio::net::TcpStream>, patience: Duration) -> io::Result<Box<dyn BulkStream>> {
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

/// Lets a thread read and write the stream of a call.
fn bridge(call: Channel, patience: Duration) -> io::Result<Box<dyn BulkStream>> {
    let (near, far) = UnixStream::pair()?;
    near.set_read_timeout(Some(patience))?;
    near.set_write_timeout(Some(patience))?;
    far.set_nonblocking(true)?;
    spawn(call.splice(Channel::over(tokio::net::UnixStream::from_std(far)?)));
    Ok(Box::new(near))
}

impl Mesh {
    /// `serve` gets each stream that another node opens, and must not block.
    pub fn serve_bulk(&self, serve: impl Fn(Box<dyn BulkStream>) + Clone + Send + Sync + 'static) {
        self.bulk_handler.get_or_init(|| Box::new(serve.clone()));
        lock(&self.handlers).insert(BULK, Box::new(move |call| _ = bridge(call, SENDER_PATIENCE).map(&serve)));
    }

    /// The dialed path to a node that carries the most, with that rate.
    pub fn widest_path(&self, node: &str) -> Option<(f64, Target)> {
        let paths = self.paths().into_iter().rev().filter(|path| path.peer.id == node);
        let rated = paths.filter_map(|path| Some((lock(&path.quality).bytes_per_s, path.dialed?.0)));
        rated.max_by(|one, other| one.0.total_cmp(&other.0))
    }

    pub async fn open_bulk(&self, node: &str) -> io::Result<Box<dyn BulkStream>> {
        if let Some((_, target)) = self.widest_path(node)
            && let Ok(stream) = self.transport.dial_bulk(target).await
        {
            return Ok(stream);
        }
        bridge(self.open(self.path_towards(node).as_deref(), node, BULK, MAX_HOPS).await?, SILENCE)
    }
}
