//! Shares a device's few queue pairs among all processes of a host.
//!
//! Each queue pair is a lock on a file, which the kernel releases however its process ends.

use std::fs::{File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use super::rules::APPLE_QUEUE_PAIRS;

/// Not `TMPDIR`, which differs between users and sessions.
const FOLDER: &str = "/tmp";

/// The right to one queue pair. Where no lock can be had, it is left to the driver to refuse.
pub(super) struct Permit {
    _lock: Option<File>,
}

impl Permit {
    /// `None` if all are taken.
    pub fn take(device: &str) -> Option<Self> {
        Self::take_in(Path::new(FOLDER), device)
    }

    fn take_in(folder: &Path, device: &str) -> Option<Self> {
        (0..APPLE_QUEUE_PAIRS).find_map(|number| {
            let file = open(&folder.join(format!("pyrosome-{device}-{number}.lock")));
            match file.as_ref().map(File::try_lock) {
                Ok(Err(TryLockError::WouldBlock)) => None,
                _ => Some(Self { _lock: file.ok() }),
            }
        })
    }
}

fn open(path: &Path) -> io::Result<File> {
    match File::create_new(path) {
        Ok(file) => file.set_permissions(Permissions::from_mode(0o444)).map(|()| file),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_device_has_ten_permits_and_a_missing_folder_limits_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let take = |device| Permit::take_in(folder.path(), device);
        let permits: Vec<_> = std::iter::from_fn(|| take("rdma_en2")).take(20).collect();
        assert_eq!(permits.len(), 10);
        assert!(take("rdma_en3").is_some());
        let missing = folder.path().join("missing");
        assert_eq!(Vec::from_iter((0..20).filter_map(|_| Permit::take_in(&missing, "rdma_en2"))).len(), 20);
    }
}
