//! Names of shared memory objects, and what to tell a user when one cannot be had.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

use crate::key::{hex, random_bytes};
use crate::os;

/// Random, and told to peers only over TLS or shared memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SharedId([u8; 10]);

impl SharedId {
    pub fn name(self) -> CString {
        // macOS allows 31 characters.
        CString::new(format!("/pyrosome-{}", hex(&self.0))).expect("hexadecimal digits hold no NUL")
    }

    pub fn open(self) -> io::Result<File> {
        os::open_shared(&self.name())
    }
}

/// Removes the name of an object when it is dropped. The memory lives on while it is mapped.
pub(crate) struct Name(SharedId);

impl Name {
    /// A new, empty object.
    pub fn create() -> io::Result<(SharedId, Self, File)> {
        let id = SharedId(random_bytes().map_err(io::Error::other)?);
        let file = os::create_shared(&id.name())?;
        Ok((id, Self(id), file))
    }
}

impl From<SharedId> for Name {
    fn from(id: SharedId) -> Self {
        Self(id)
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        os::unlink_shared(&self.0.name());
    }
}

/// Why `rank` could not create or open shared memory, with the fix.
pub(crate) fn explain(error: &io::Error, rank: usize) -> String {
    match error.kind() {
        ErrorKind::NotFound => "the ranks are on different hosts, or in containers with separate /dev/shm".into(),
        ErrorKind::StorageFull => format!("/dev/shm is full at rank {rank} (in Docker, raise --shm-size)"),
        ErrorKind::PermissionDenied => format!("rank {rank} is denied shared memory (run the ranks as one user)"),
        _ => format!("shared memory failed at rank {rank}: {error}"),
    }
}
