//! Accepting HTTP connections. `axum::serve` bounds neither their number nor the wait for a request.

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{Sleep, sleep};

/// Further ones wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 512;
/// For a request's headers, and so also for an idle connection. Clients give those up after 90 s or less.
const HEADER_DEADLINE: Duration = Duration::from_secs(120);
/// A client that stops reading would otherwise keep its place in an instance's queue for ever.
const WRITE_DEADLINE: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(crate) async fn accept(listener: TcpListener, router: Router) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        // Tokens are tiny writes, which Nagle's algorithm would hold back.
        let _ = socket.set_nodelay(true);
        let socket = Impatient { socket, deadline: WRITE_DEADLINE, stalled: None };
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(async move {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
            // A broken connection concerns only its client.
            let _ = http.serve_connection(TokioIo::new(socket), service).await;
            drop(permit);
        });
    }
}

/// Fails a write that makes no progress for `deadline`.
struct Impatient<S> {
    socket: S,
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

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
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
        let (mut socket, mut read) =
            (Impatient { socket, deadline: Duration::from_millis(20), stalled: None }, [0; 64]);
        tokio::try_join!(socket.write_all(&[1; 64]), client.read_exact(&mut read)).unwrap();
        assert_eq!(socket.write_all(&[1; 5]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
