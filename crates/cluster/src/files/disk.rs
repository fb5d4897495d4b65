//! Looking at disks that may never answer, as a network mount does that has lost its server.

use super::blocking;
use crate::{Error, Node, lock};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// Enough for a sleeping disk to spin up.
pub(super) const DISK_DEADLINE: Duration = Duration::from_secs(30);
/// While an earlier look is still past its deadline.
const SHORT_DEADLINE: Duration = Duration::from_secs(3);
/// So that such a disk cannot take all of the runtime's threads.
static THREADS: Semaphore = Semaphore::const_new(32);
/// Of the looks under way.
static STARTS: Mutex<Vec<Weak<Instant>>> = Mutex::new(Vec::new());

fn is_any_overdue() -> bool {
    let mut starts = lock(&STARTS);
    starts.retain(|start| start.strong_count() > 0);
    starts.iter().filter_map(Weak::upgrade).any(|start| start.elapsed() >= DISK_DEADLINE)
}

impl Node {
    pub(super) fn silent_disk(&self) -> Error {
        let cause = "a disk with models gives no answer; check its mount".to_owned();
        Error::DiskUnavailable { node: self.0.config.name.clone(), cause }
    }

    /// Runs a short look at model files, such as a listing or the reading of headers.
    pub(crate) async fn on_disk<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (node, start) = (self.clone(), Arc::new(Instant::now()));
        let deadline = if is_any_overdue() { SHORT_DEADLINE } else { DISK_DEADLINE };
        let look = async {
            let permit = THREADS.acquire().await;
            lock(&STARTS).push(Arc::downgrade(&start));
            blocking(move || {
                let _under_way = (permit, start);
                look(&node)
            })
            .await
        };
        timeout(deadline, look).await.unwrap_or_else(|_| Err(self.silent_disk()))
    }
}
