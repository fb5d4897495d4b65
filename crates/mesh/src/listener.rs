//! Accepting other nodes' connections.

use crate::bulk::{SENDER_PATIENCE, detach};
use crate::mesh::Mesh;
use crate::runtime::{lock, spawn, spawn_scoped};
use crate::tcp::{Tcp, multiplex};
use pyrosome_comm::listen_on_interface;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};

/// Of callers that have proved the key, and of those that have yet to.
const MAX_CONNECTIONS: usize = 768;
const MAX_HANDSHAKES: usize = 256;
const RETRY_AFTER: Duration = Duration::from_millis(100);

struct Port {
    tcp: Arc<Tcp>,
    mesh: Arc<Mesh>,
    connections: Semaphore,
    /// The oldest first. Dropping one hangs up.
    handshakes: Mutex<Vec<(IpAddr, oneshot::Sender<()>)>>,
}

impl Tcp {
    /// Every cable has its twin listener when this returns, so the node may then be announced.
    pub fn listen(self: Arc<Self>, listener: TcpListener, mesh: Arc<Mesh>) {
        let (connections, mut changes) = (Semaphore::new(MAX_CONNECTIONS), mesh.path_changes());
        let port = Arc::new(Port { tcp: self, mesh, connections, handshakes: Mutex::default() });
        let (listener, mut twins) = (Arc::new(listener), BTreeMap::new());
        spawn(port.clone().accept(listener.clone(), None));
        let mut update_twins = move || {
            let wanted = port.mesh.twin_interfaces();
            twins.retain(|index, _| wanted.contains(index));
            for index in wanted {
                twins.entry(index).or_insert_with(|| {
                    let twin = listen_on_interface(&listener, index);
                    let twin = twin.and_then(|twin| twin.map(TcpListener::from_std).transpose());
                    let twin = twin.inspect_err(|error| tracing::warn!("cannot listen on interface {index}: {error}"));
                    Some(spawn_scoped(port.clone().accept(Arc::new(twin.ok()??), Some(index))))
                });
            }
        };
        update_twins();
        spawn(async move {
            while changes.changed().await.is_ok() {
                update_twins();
            }
        });
    }
}

impl Port {
    async fn accept(self: Arc<Self>, listener: Arc<TcpListener>, interface: Option<NonZeroU32>) {
        loop {
            match listener.accept().await {
                // Until a new cable has its twin, a caller's cable cannot be told. It dials again.
                Ok(_)
                    if interface.is_none()
                        && self.mesh.look_at_interfaces().is_some_and(|time| time.elapsed() < RETRY_AFTER) => {}
                Ok((socket, caller)) => spawn(self.clone().serve(socket, caller.ip().to_canonical(), interface)),
                // Out of descriptors, most likely. Connections that end will free some.
                Err(_) => tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    /// A new caller always gets its chance: the address with the most handshakes loses its oldest.
    fn begin_handshake(&self, caller: IpAddr) -> oneshot::Receiver<()> {
        let (mut handshakes, (sender, displaced)) = (lock(&self.handshakes), oneshot::channel());
        handshakes.retain(|(_, sender)| !sender.is_closed());
        if handshakes.len() >= MAX_HANDSHAKES {
            let mut counts: BTreeMap<IpAddr, usize> = BTreeMap::new();
            handshakes.iter().for_each(|(address, _)| *counts.entry(*address).or_default() += 1);
            let oldest = (0..handshakes.len()).rev().max_by_key(|&index| counts[&handshakes[index].0]);
            handshakes.remove(oldest.unwrap_or(0));
        }
        handshakes.push((caller, sender));
        displaced
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, caller: IpAddr, interface: Option<NonZeroU32>) {
        let admitted = tokio::select! {
            biased;
            admitted = self.tcp.admit(socket) => admitted,
            _ = self.begin_handshake(caller) => return,
        };
        match admitted {
            Ok((stream, true)) => {
                _ = self.mesh.bulk_handler.get().map(|serve| detach(stream, SENDER_PATIENCE).map(serve))
            }
            Ok((stream, false)) => {
                if let (Ok(_permit), Ok(path)) =
                    (self.connections.try_acquire(), multiplex(stream, yamux::Mode::Server))
                {
                    self.mesh.clone().accept(path, interface).await;
                }
            }
            Err(error) => self.mesh.note_refusal(caller, &error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::members::tests::report;
    use crate::path::{Target, Transport};

    #[tokio::test(start_paused = true)]
    async fn a_node_gets_in_while_silent_callers_fill_the_port() {
        pyrosome_probe::raise_open_file_limit();
        // The paused clock stands still while this thread runs, so no caller's deadline passes.
        let (_running, ended) = std::sync::mpsc::channel::<()>();
        let gave_up = tokio::task::spawn_blocking(move || ended.recv_timeout(Duration::from_secs(30)));
        let tcp = Arc::new(Tcp::new(&pyrosome_comm::ClusterKey::generate().unwrap()).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, mut silent) = (listener.local_addr().unwrap(), Vec::new());
        tcp.clone().listen(listener, Mesh::new(report("a", 1, &[]).profile, tcp.clone()));
        for _ in 0..MAX_CONNECTIONS + 8 {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(tcp.dial(Target { address, interface: None }).await.is_ok() && !gave_up.is_finished());
    }
}
