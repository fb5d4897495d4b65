//! Typed messages over any byte stream, with a deadline on every read. A frame is a little-endian `u32`
//! length and a postcard message, as a runner writes it too.

use futures_util::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::marker::PhantomData;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::bytes::{Bytes, BytesMut};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

/// Whoever is waited for sends something this often.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// So this much silence means a freeze or a cut cable.
pub const SILENCE: Duration = Duration::from_secs(6);
const MAX_FRAME_BYTES: usize = 64 << 20;

fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().little_endian().max_frame_length(MAX_FRAME_BYTES).new_codec()
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(message).map_err(io::Error::other)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let malformed = "a malformed message; run the same version of Pyrosome on every node";
    postcard::from_bytes(bytes).map_err(|_| io::Error::new(io::ErrorKind::InvalidData, malformed))
}

fn timed_out(after: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer for {} s", after.as_secs()))
}

pub(crate) fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")
}

pub async fn within<T>(deadline: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(deadline, work).await.map_err(|_| timed_out(deadline))?
}

pub struct Reader<T> {
    frames: FramedRead<Box<dyn AsyncRead + Send + Unpin>, LengthDelimitedCodec>,
    /// Counted a heartbeat at a time, so that a process that was suspended does not blame the other side for it.
    silence: Duration,
    counted: Instant,
    message: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Reader<T> {
    /// Loses nothing if it is cancelled.
    pub async fn receive(&mut self) -> io::Result<T> {
        loop {
            let buffered = self.frames.read_buffer().len();
            let frame = timeout_at(self.counted + HEARTBEAT, self.frames.next()).await;
            // A long message may take its time.
            let is_silent = frame.is_err() && self.frames.read_buffer().len() == buffered;
            (self.silence, self.counted) =
                (if is_silent { self.silence + HEARTBEAT } else { Duration::ZERO }, Instant::now());
            match frame {
                Ok(Some(Ok(frame))) => return decode(&frame),
                Ok(Some(Err(error))) if error.kind() == io::ErrorKind::InvalidData => return Err(error),
                Ok(_) => return Err(hung_up()),
                Err(_) if self.silence >= SILENCE => return Err(timed_out(SILENCE)),
                Err(_) => {}
            }
        }
    }

    /// Starts counting silence afresh, after a time in which the other side had no reason to speak.
    pub fn expect_heartbeats(&mut self) {
        (self.silence, self.counted) = (Duration::ZERO, Instant::now());
    }

    /// Ends when the other side, which has nothing more to say, hangs up.
    pub async fn closed(&mut self) {
        self.frames.next().await;
    }
}

pub struct Writer<T>(FramedWrite<Box<dyn AsyncWrite + Send + Unpin>, LengthDelimitedCodec>, PhantomData<fn(T)>);

impl<T: Serialize> Writer<T> {
    /// It waits for a slow reader. One that is lost falls silent, which ends the path or the runner that it is behind.
    pub async fn send(&mut self, message: &T) -> io::Result<()> {
        self.send_first(message).await
    }

    /// For a message of another type, which opens the exchange.
    pub async fn send_first(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(Bytes::from(encode(message)?)).await
    }

    pub async fn close(&mut self) {
        let _ = timeout(HEARTBEAT, self.0.get_mut().shutdown()).await;
    }
}

pub struct Channel<In = (), Out = ()> {
    pub reader: Reader<In>,
    pub writer: Writer<Out>,
}

impl<In, Out> Channel<In, Out> {
    pub fn new(from: impl AsyncRead + Send + Unpin + 'static, to: impl AsyncWrite + Send + Unpin + 'static) -> Self {
        let frames = FramedRead::new(Box::new(from) as Box<_>, codec());
        let reader = Reader { frames, silence: Duration::ZERO, counted: Instant::now(), message: PhantomData };
        Self { reader, writer: Writer(FramedWrite::new(Box::new(to), codec()), PhantomData) }
    }

    pub fn over(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (from, to) = tokio::io::split(stream);
        Self::new(from, to)
    }

    /// Two ends within this process.
    pub fn pair() -> (Self, Channel<Out, In>) {
        let (near, far) = tokio::io::duplex(64 << 10);
        (Self::over(near), Channel::over(far))
    }

    /// For the next stage of an exchange, which has other messages.
    pub fn cast<A, B>(self) -> Channel<A, B> {
        let Self { reader: Reader { frames, silence, counted, .. }, writer } = self;
        Channel {
            reader: Reader { frames, silence, counted, message: PhantomData },
            writer: Writer(writer.0, PhantomData),
        }
    }

    /// Passes the rest of each channel to the other as it is. The far ends have the deadlines.
    pub(crate) async fn splice(self, other: Channel) {
        async fn pass<A, B>(mut from: Reader<A>, mut to: Writer<B>) {
            let ahead: BytesMut = from.frames.read_buffer_mut().split();
            let _ = tokio::io::copy(&mut (&ahead[..]).chain(from.frames.get_mut()), to.0.get_mut()).await;
            let _ = to.0.get_mut().shutdown().await;
        }
        futures_util::future::join(pass(self.reader, other.writer), pass(other.reader, self.writer)).await;
    }
}
