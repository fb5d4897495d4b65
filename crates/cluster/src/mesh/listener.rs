//! Accepting other nodes' connections.

use super::handshake::Purpose;
use super::path::Origin;
use crate::Node;
use pyrosome_comm::listen_on_interface;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

const MAX_CONNECTIONS: usize = 768;
const RETRY_AFTER: Duration = Duration::from_millis(100);

impl Node {
    /// The interfaces on which a listener needs a twin, so that callers are answered on the cable that they used.
    pub(crate) fn twin_interfaces(&self) -> Vec<NonZeroU32> {
        let listen = self.listen_address().ip();
        self.peek(|state| {
            let served =
                state.mesh.ambiguous_interfaces().filter(|one| listen.is_unspecified() || listen == one.address);
            let mut indices: Vec<_> = served.map(|interface| interface.index).collect();
            indices.dedup();
            indices
        })
    }

    pub(crate) async fn keep_listening(self, listener: TcpListener) {
        let (listener, permits) = (Arc::new(listener), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        tokio::spawn(self.clone().accept(listener.clone(), None, permits.clone()));
        let mut twins: BTreeMap<NonZeroU32, Option<AbortHandle>> = BTreeMap::new();
        let mut changes = self.changes();
        loop {
            let wanted = self.twin_interfaces();
            twins
                .extract_if(.., |index, _| !wanted.contains(index))
                .filter_map(|(_, task)| task)
                .for_each(|task| task.abort());
            for index in wanted {
                twins.entry(index).or_insert_with(|| {
                    let twin = listen_on_interface(&listener, index)
                        .and_then(|twin| twin.map(TcpListener::from_std).transpose());
                    let twin = twin
                        .inspect_err(|error| tracing::warn!("cannot listen on interface {index}: {error}"))
                        .ok()??;
                    Some(tokio::spawn(self.clone().accept(Arc::new(twin), Some(index), permits.clone())).abort_handle())
                });
            }
            let _ = changes.changed().await;
        }
    }

    async fn accept(self, listener: Arc<TcpListener>, interface: Option<NonZeroU32>, permits: Arc<Semaphore>) {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((socket, source)) = listener.accept().await else {
                // Out of descriptors, most likely. Connections that end will free some.
                tokio::time::sleep(RETRY_AFTER).await;
                continue;
            };
            let node = self.clone();
            tokio::spawn(async move {
                let life = async {
                    match node.0.tls.accept(socket).await? {
                        (stream, Purpose::Path) => node.run_path(stream, Origin::Accepted { interface }).await,
                        (stream, Purpose::Files) => node.supply_directly(stream),
                    }
                };
                let refusals = [ErrorKind::PermissionDenied, ErrorKind::Unsupported, ErrorKind::AlreadyExists];
                if let Some(error) = life.await.err().filter(|error| refusals.contains(&error.kind())) {
                    node.update(|state| state.mesh.refuse(source.ip().to_canonical(), error.to_string()));
                }
                drop(permit);
            });
        }
    }
}
