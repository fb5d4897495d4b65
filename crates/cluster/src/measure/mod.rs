//! Measuring this node's device and its links, at times when that disturbs nobody.

mod device;
mod exchange;
mod links;

pub(crate) use device::{ASSUMED_SPEED, Devices as StoredDevices};
pub use device::{measure_device, measure_gpu};
pub(crate) use exchange::Probe;
pub(crate) use links::Links;

use crate::Node;
use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

const TURN_DEADLINE: Duration = Duration::from_secs(5);
const TURN_POLL: Duration = Duration::from_millis(5);

impl Node {
    /// Waits until no other node on this host is measuring, and keeps them out until the file is dropped.
    /// The program itself is the one file that they surely share.
    pub(crate) async fn measuring_turn(&self) -> Option<File> {
        let (program, start) = (File::open(&self.0.config.executable).ok()?, Instant::now());
        while matches!(program.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < TURN_DEADLINE {
            tokio::time::sleep(TURN_POLL).await;
        }
        Some(program)
    }
}
