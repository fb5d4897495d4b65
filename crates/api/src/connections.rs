//! Accepting HTTP connections. `axum::serve` bounds neither their number nor the wait for a request.

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// Further ones wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 512;
/// For a request's headers, and so also for an idle connection. Clients give those up after 90 s or less.
const HEADER_DEADLINE: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(crate) async fn accept(listener: TcpListener, router: Router) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(RETRY_AFTER).await;
            continue;
        };
        // Tokens are tiny writes, which Nagle's algorithm would hold back.
        let _ = socket.set_nodelay(true);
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
