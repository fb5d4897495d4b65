//! One HTTP connection: its deadlines, and whether it waits for its client or its client for it.

use crate::{ApiError, lock};
use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::{HeaderValue, Request, StatusCode, header};
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep};

/// For a request's headers, and so also for an idle connection. Clients give those up after 90 s or less.
const HEADER_DEADLINE: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: usize = 128 << 10;
/// A client that stops reading would otherwise keep its place in an instance's queue for ever.
const WRITE_DEADLINE: Duration = Duration::from_secs(120);

/// What a node's connections have in common.
pub(crate) struct Crowd {
    /// One for each POST request that may be open.
    pub places: Arc<Semaphore>,
    /// Whether a new connection waits for another to close.
    pub is_full: AtomicBool,
}

pub(crate) struct Connection {
    crowd: Arc<Crowd>,
    phase: Mutex<Phase>,
}

enum Phase {
    Waiting(Wait),
    Answering {
        _place: Option<OwnedSemaphorePermit>,
    },
    /// The end of an answer has yet to reach the socket.
    Flushing,
}

/// A wait for the client. The least is the first to give way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Wait {
    /// Rather than for a request's headers.
    is_for_body: bool,
    pub since: Instant,
}

impl Phase {
    fn waiting(is_for_body: bool) -> Self {
        Self::Waiting(Wait { is_for_body, since: Instant::now() })
    }
}

impl Connection {
    pub fn new(crowd: Arc<Crowd>) -> Arc<Self> {
        Arc::new(Self { crowd, phase: Mutex::new(Phase::waiting(false)) })
    }

    pub fn wait(&self) -> Option<Wait> {
        if let Phase::Waiting(wait) = *lock(&self.phase) { Some(wait) } else { None }
    }

    /// The whole request has arrived, so the connection no longer gives way.
    pub fn begin_answer(&self, needs_place: bool) -> Result<(), ApiError> {
        let place = needs_place.then(|| self.crowd.places.clone().try_acquire_owned()).transpose().map_err(|_| {
            let message = "this node has as many open requests as it can hold; try again shortly";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message)
        })?;
        *lock(&self.phase) = Phase::Answering { _place: place };
        Ok(())
    }

    pub async fn serve(self: Arc<Self>, socket: TcpStream, router: Router) {
        // Tokens are tiny writes, which Nagle's algorithm would hold back.
        let _ = socket.set_nodelay(true);
        let socket = Impatient { socket, connection: self.clone(), deadline: WRITE_DEADLINE, stalled: None };
        let router = TowerToHyperService::new(router);
        let answer = move |mut request: Request<Incoming>| {
            *lock(&self.phase) = Phase::waiting(true);
            request.extensions_mut().insert(self.clone());
            let (response, connection) = (router.call(request), self.clone());
            async move {
                let mut response = response.await?;
                if connection.crowd.is_full.load(Ordering::Relaxed) {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response.map(|body| Answer { body, connection }))
            }
        };
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE).max_buf_size(MAX_HEADER_BYTES);
        // A broken connection concerns only its client.
        let _ = http.serve_connection(TokioIo::new(socket), service_fn(answer)).await;
    }
}

/// A response's body, which tells its connection when it has ended.
struct Answer {
    body: Body,
    connection: Arc<Connection>,
}

impl HttpBody for Answer {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        *lock(&self.connection.phase) = Phase::Flushing;
    }
}

/// Fails a write that makes no progress for `deadline`.
struct Impatient<S> {
    socket: S,
    connection: Arc<Connection>,
    deadline: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Impatient<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Impatient<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let (written, deadline) = (Pin::new(&mut self.socket).poll_write(context, bytes), self.deadline);
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(deadline))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    /// hyper calls this once it has written all that it holds.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(&mut self.socket).poll_flush(context));
        let mut phase = lock(&self.connection.phase);
        if matches!(*phase, Phase::Flushing) {
            *phase = Phase::waiting(false);
        }
        Poll::Ready(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    #[tokio::test]
    async fn a_write_fails_once_the_client_stops_reading() {
        let (socket, mut client) = tokio::io::duplex(4);
        let connection = Connection::new(Crowd { places: Semaphore::new(0).into(), is_full: false.into() }.into());
        let (mut socket, mut read) =
            (Impatient { socket, connection, deadline: Duration::from_millis(20), stalled: None }, [0; 64]);
        tokio::try_join!(socket.write_all(&[1; 64]), client.read_exact(&mut read)).unwrap();
        assert_eq!(socket.write_all(&[1; 5]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
