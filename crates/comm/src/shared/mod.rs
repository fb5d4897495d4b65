//! Shared memory without a name, which the kernel frees however its processes end.
//!
//! Its owner [lends](Lender) the descriptor to peers over a Unix socket.

mod lender;
mod memory;
mod socket;

use std::io::{self, ErrorKind};

pub(crate) use lender::{Lender, SharedId};
pub(crate) use memory::{capacity, create, reserve};

/// Why `rank` could not create or open shared memory, with the fix.
pub(crate) fn explain(error: &io::Error, rank: usize) -> String {
    match error.kind() {
        ErrorKind::NotFound => "the ranks are on different hosts, or in containers with separate /dev/shm".into(),
        ErrorKind::StorageFull => format!("/dev/shm is full at rank {rank} (in Docker, raise --shm-size)"),
        ErrorKind::PermissionDenied => format!("rank {rank} is denied shared memory (run the ranks as one user)"),
        _ => format!("shared memory failed at rank {rank}: {error}"),
    }
}
