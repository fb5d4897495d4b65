//! The system calls that `std` lacks, on Linux and macOS.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::time::Duration;

/// The flags of a send. On macOS, `std` and `socket2` have set SO_NOSIGPIPE on the socket.
#[cfg(not(target_os = "linux"))]
pub(crate) const NO_SIGPIPE: libc::c_int = 0;
#[cfg(target_os = "linux")]
pub(crate) const NO_SIGPIPE: libc::c_int = libc::MSG_NOSIGNAL;

/// Descriptors to sleep on, and how soon to look at what has none.
#[derive(Default)]
pub(crate) struct PollSet(Vec<libc::pollfd>, Option<Duration>);

impl PollSet {
    pub fn clear(&mut self) {
        self.0.clear();
        self.1 = None;
    }

    pub fn wake_within(&mut self, nap: Duration) {
        self.1 = Some(self.1.map_or(nap, |other| other.min(nap)));
    }

    pub fn add(&mut self, fd: RawFd, read: bool, write: bool) {
        let events = if read { libc::POLLIN } else { 0 } | if write { libc::POLLOUT } else { 0 };
        self.0.push(libc::pollfd { fd, events, revents: 0 });
    }

    /// Sleeps until a descriptor is ready, `limit` passes or a signal arrives. Callers look again in every case.
    pub fn wait(&mut self, limit: Duration) {
        let mut limit = self.1.map_or(limit, |nap| nap.min(limit));
        // `poll` counts in milliseconds.
        if self.1.is_some() && limit < Duration::from_millis(1) {
            std::thread::sleep(std::mem::take(&mut limit));
        }
        let milliseconds = limit.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(libc::c_int::MAX);
        // SAFETY: the pointer and the count describe the vector, which outlives the call.
        unsafe { libc::poll(self.0.as_mut_ptr(), self.0.len() as libc::nfds_t, milliseconds) };
    }

    /// For each descriptor in the order added, whether the last wait found it ready, closed or failed.
    pub fn ready(&self) -> impl Iterator<Item = bool> {
        self.0.iter().map(|entry| entry.revents != 0)
    }
}

/// Writes to a socket without raising SIGPIPE, whatever the program has done with that signal.
pub(crate) struct QuietWriter<'a>(pub &'a TcpStream);

impl Write for QuietWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: all zeros is a valid, empty `msghdr`.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = slices.as_ptr().cast_mut().cast();
        message.msg_iovlen = slices.len() as _;
        // SAFETY: `IoSlice` has the layout of `iovec`, and the kernel only reads the slices during the call.
        let sent = unsafe { libc::sendmsg(self.0.as_raw_fd(), &message, NO_SIGPIPE) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn user() -> libc::uid_t {
    // SAFETY: the call takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// Text that is the same for processes that share a loopback interface, and differs otherwise.
pub(crate) fn network_identity() -> String {
    // Names say less: cloned machines share one, and containers on their host's network do not.
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    if let (Ok(boot), Ok(namespace)) = (boot, std::fs::read_link("/proc/self/ns/net")) {
        return format!("{boot} {}", namespace.display());
    }
    let mut name = [0_u8; 256];
    #[cfg(target_os = "macos")]
    {
        let (key, place, mut bytes) = (c"kern.bootsessionuuid", name.as_mut_ptr().cast(), name.len());
        // SAFETY: the key is a C string, and the pointer and the length describe `name`.
        if unsafe { libc::sysctlbyname(key.as_ptr(), place, &mut bytes, ptr::null_mut(), 0) } == 0 {
            return String::from_utf8_lossy(&name[..bytes]).into();
        }
    }
    // SAFETY: the pointer and the length describe `name`.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into()
}

/// A page-aligned, writable mapping.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference yields only a raw pointer.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &File, bytes: usize) -> io::Result<Self> {
        if file.metadata()?.len() < bytes as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the segment is smaller than announced"));
        }
        Self::map(bytes, libc::MAP_SHARED, file.as_raw_fd())
    }

    /// Zeros that only this process sees.
    pub fn private(bytes: usize) -> io::Result<Self> {
        Self::map(bytes, libc::MAP_PRIVATE | libc::MAP_ANON, -1)
    }

    fn map(bytes: usize, flags: libc::c_int, fd: RawFd) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, fd, 0) };
        match NonNull::new(start.cast()) {
            Some(pointer) if start != libc::MAP_FAILED => Ok(Self { start: pointer, bytes }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and nothing borrows from it any more.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}
