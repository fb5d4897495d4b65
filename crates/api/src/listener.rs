//! Accepting HTTP connections. Their number is bounded, and those that wait for their clients give way to new ones.

use crate::connection::{Connection, Crowd};
use axum::Router;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::sleep;

const MAX_CONNECTIONS: usize = 640;
/// Further ones wait in the kernel.
const BACKLOG: u32 = 1024;
/// A connection that has waited less than this is likely about to be used.
const GRACE: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(20);

type Open = Vec<(Arc<Connection>, JoinHandle<()>)>;

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub(crate) async fn accept(listener: TcpListener, router: Router) {
    // Half of the files that may be open are left for models, runners and other nodes.
    let most = (pyrosome_probe::open_file_limit() / 2).clamp(2, MAX_CONNECTIONS);
    // However many requests wait for their answers, there is room to ask for the node's health and status.
    let crowd = Arc::new(Crowd { places: Semaphore::new(most * 4 / 5).into(), is_full: false.into() });
    let mut open = Open::new();
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => continue,
            // Out of files, most likely.
            Err(_) => {
                make_room(&mut open).await;
                continue;
            }
        };
        loop {
            open.retain(|(_, task)| !task.is_finished());
            crowd.is_full.store(open.len() >= most, Ordering::Relaxed);
            if open.len() < most {
                break;
            }
            make_room(&mut open).await;
        }
        let connection = Connection::new(crowd.clone());
        open.push((connection.clone(), tokio::spawn(connection.serve(socket, router.clone()))));
    }
}

/// Closes one connection that waits for its client, or else lets a moment pass.
async fn make_room(open: &mut Open) {
    let waits = open.iter().enumerate().filter_map(|(index, (connection, _))| Some((connection.wait()?, index)));
    let Some((_, index)) = waits.filter(|(wait, _)| wait.since.elapsed() > GRACE).min() else {
        return sleep(RETRY_AFTER).await;
    };
    let (_, task) = open.swap_remove(index);
    task.abort();
    let _ = task.await;
}
