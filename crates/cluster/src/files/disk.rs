//! This node's model store, on disks that may never answer, as a network mount does that has lost its server.

use crate::devices::{CPU, Hardware, offered_bytes, workers};
use crate::error::{Error, is_transient};
use pyrosome_mesh::{Mesh, blocking, lock};
use pyrosome_store::{self as store, ModelName, Stamp, Store, StoredModel};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

/// Enough for a sleeping disk to spin up.
pub(super) const DISK_DEADLINE: Duration = Duration::from_secs(30);
/// While an earlier look is still past its deadline.
const SHORT_DEADLINE: Duration = Duration::from_secs(3);
/// For work that takes a while on a sound disk too, such as deleting a large model.
pub(super) const LONG_DEADLINE: Duration = Duration::from_secs(120);
/// So that such a disk cannot take all of the runtime's threads.
const MAX_THREADS: usize = 32;

pub(crate) struct Disk {
    pub store: Store,
    pub(super) mesh: Arc<Mesh>,
    threads: Arc<Semaphore>,
    /// Of the looks under way.
    starts: Mutex<Vec<Weak<Instant>>>,
}

impl Disk {
    pub fn new(store: Store, mesh: Arc<Mesh>) -> Arc<Self> {
        Arc::new(Self { store, mesh, threads: Arc::new(Semaphore::new(MAX_THREADS)), starts: Mutex::default() })
    }

    pub fn error(&self, cause: impl ToString) -> Error {
        let (node, cause) = (self.mesh.profile.name.clone(), cause.to_string());
        if is_transient(&cause) { Error::DiskUnavailable { node, cause } } else { Error::Files { node, cause } }
    }

    /// A list of variants then says which of them the cluster can hold.
    pub fn store_error(&self, error: store::Error) -> Error {
        let members = self.mesh.members();
        let memory = workers(&members).map(|(node, _)| offered_bytes(&members, node, CPU)).fold(0, u64::saturating_add);
        match error {
            store::Error::InUse { model } => Error::FilesInUse(model),
            error => self.error(error.with_memory(memory)),
        }
    }

    /// All that the nodes offer, on every device. Unified memory counts twice, so no model that fits is larger.
    pub fn cluster_memory(&self) -> u64 {
        let members = self.mesh.members();
        let of_node = |(node, hardware): (_, &Hardware)| {
            let gpus = hardware.devices.offered().map(|gpu| gpu.listed.name.as_str());
            gpus.chain([CPU]).map(|device| offered_bytes(&members, node, device)).fold(0, u64::saturating_add)
        };
        workers(&members).map(of_node).fold(0, u64::saturating_add)
    }

    pub(super) fn silent(&self) -> Error {
        let cause = "a disk with models gives no answer; check its mount".to_owned();
        Error::DiskUnavailable { node: self.mesh.profile.name.clone(), cause }
    }

    /// The store's stamps mean something on one host only.
    pub(super) fn stamp(&self, stamp: &Stamp) -> String {
        format!("{} {}", self.mesh.profile.host, stamp.value())
    }

    fn is_any_overdue(&self) -> bool {
        let mut starts = lock(&self.starts);
        starts.retain(|start| start.strong_count() > 0);
        starts.iter().filter_map(Weak::upgrade).any(|start| start.elapsed() >= DISK_DEADLINE)
    }

    /// Runs a short look at model files, such as a listing or the reading of headers.
    pub(super) async fn look<T: Send + 'static>(
        self: &Arc<Self>,
        look: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.within(if self.is_any_overdue() { SHORT_DEADLINE } else { DISK_DEADLINE }, look).await
    }

    pub(super) async fn within<T: Send + 'static>(
        self: &Arc<Self>,
        deadline: Duration,
        look: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (disk, start) = (self.clone(), Arc::new(Instant::now()));
        let look = async {
            let permit = self.threads.clone().acquire_owned().await;
            lock(&self.starts).push(Arc::downgrade(&start));
            blocking(move || (look(&disk), permit, start).0).await
        };
        timeout(deadline, look).await.unwrap_or_else(|_| Err(self.silent()))
    }

    pub(super) async fn find(self: &Arc<Self>, model: ModelName) -> Result<StoredModel, Error> {
        let unknown = Error::UnknownModel(model.to_string());
        self.look(move |disk| disk.store.model(&model).map_err(|error| disk.error(error))?.ok_or(unknown)).await
    }

    /// `look` for one call of the store.
    pub(super) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Store) -> Result<T, store::Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.look(|disk| read(&disk.store).map_err(|error| disk.store_error(error))).await
    }
}
