//! Framed messages over any byte stream, with a deadline on every read and write.

use pyrosome_engine::runner::{body_length, decode, encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

/// Whoever is waited for sends something every second, so this much silence means a freeze or a cut cable.
pub(crate) const SILENCE: Duration = Duration::from_secs(6);
/// Long enough for a client that pauses in reading its answer.
const WRITE_DEADLINE: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 16 << 10;
const MAX_OPENING_BYTES: usize = 256;

fn timed_out(after: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer for {} s", after.as_secs()))
}

/// Reads one short message and not a byte more, so that the rest of the stream can be passed on as it is.
pub(crate) async fn read_opening<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let read = async {
        let length = stream.read_u32_le().await? as usize;
        let mut body = vec![0; length.min(MAX_OPENING_BYTES)];
        stream.read_exact(&mut body).await?;
        decode(&body)
    };
    within(SILENCE, read).await
}

pub(crate) async fn write_frame(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let frame = encode(message)?;
    let write = async {
        stream.write_all(&frame).await?;
        stream.flush().await
    };
    within(WRITE_DEADLINE, write).await
}

pub(crate) async fn within<T>(deadline: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(deadline, work).await.map_err(|_| timed_out(deadline))?
}

pub(crate) struct Reader {
    stream: Box<dyn AsyncRead + Send + Unpin>,
    buffer: Vec<u8>,
    heard: Instant,
}

impl Reader {
    pub fn new(stream: impl AsyncRead + Send + Unpin + 'static) -> Self {
        Self { stream: Box::new(stream), buffer: Vec::new(), heard: Instant::now() }
    }

    /// Loses nothing if it is cancelled.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            if let Some((&header, rest)) = self.buffer.split_first_chunk()
                && let Some(body) = rest.get(..body_length(header)?)
            {
                let (message, used) = (decode(body), header.len() + body.len());
                self.buffer.drain(..used);
                return message;
            }
            self.buffer.reserve(READ_BYTES);
            let read = timeout_at(self.heard + SILENCE, self.stream.read_buf(&mut self.buffer)).await;
            match read.map_err(|_| timed_out(SILENCE))? {
                Ok(1..) => self.heard = Instant::now(),
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
                _ => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")),
            }
        }
    }

    /// Starts counting silence afresh, after a time in which the other side had no reason to speak.
    pub fn expect_heartbeats(&mut self) {
        self.heard = Instant::now();
    }

    /// Ends when the other side, which has nothing more to say, hangs up.
    pub async fn closed(&mut self) {
        let _ = self.stream.read_u8().await;
    }
}

pub(crate) struct Writer(Box<dyn AsyncWrite + Send + Unpin>);

impl Writer {
    pub fn new(stream: impl AsyncWrite + Send + Unpin + 'static) -> Self {
        Self(Box::new(stream))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        write_frame(&mut self.0, message).await
    }

    pub async fn close(&mut self) {
        let _ = timeout(Duration::from_secs(1), self.0.shutdown()).await;
    }
}

pub(crate) struct Channel {
    pub reader: Reader,
    pub writer: Writer,
}

impl Channel {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self { reader: Reader::new(reader), writer: Writer::new(writer) }
    }

    /// Passes the rest of the channel to and from `other` as it is, until one of them ends. `other` has the deadlines.
    pub async fn join(&mut self, other: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(other);
        let mut rest = self.reader.buffer.as_slice().chain(&mut self.reader.stream);
        tokio::select! {
            copied = tokio::io::copy(&mut rest, &mut writer) => copied.map(drop),
            copied = tokio::io::copy(&mut reader, &mut self.writer.0) => copied.map(drop),
        }
    }

    /// Two ends of a channel within this process.
    pub fn pair() -> (Self, Self) {
        let (near, far) = tokio::io::duplex(4 * READ_BYTES);
        (Self::new(near), Self::new(far))
    }
}
