//! This process's use of files and memory, where the system's defaults do not suit a server.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Far more than a node needs, and the most that every version of macOS grants.
const WANTED_FILES: u64 = 10_240;

pub fn open_file_limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// A shell on macOS starts programs with a limit of 256, and many on Linux with 1,024.
pub fn raise_open_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(WANTED_FILES, |maximum| maximum.min(WANTED_FILES));
    if current.is_some_and(|current| current < wanted) {
        // If this fails, the node takes fewer connections.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// Once glibc has freed a large block, it keeps up to twice that size for each thread. This makes it give them back.
#[allow(unsafe_code)]
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes two numbers, and changes the allocator's settings under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// glibc keeps the free pages between blocks that are in use, and every reload and link test leaves more of them.
#[allow(unsafe_code)]
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes a number, and gives up only free pages, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
