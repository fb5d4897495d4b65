//! Unix sockets that carry descriptors, at addresses that do not outlive their process.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::memory;
use crate::error::violation;
use crate::key::{hex, random_bytes};
use crate::os;

/// Not `TMPDIR`, which differs between sessions, and may be too long for a socket's path.
const FOLDER: &str = if cfg!(target_os = "linux") { memory::FOLDER } else { "/tmp" };

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Address {
    id: [u8; 10],
    /// Such an address is no file. Only Linux has them, and each network namespace has its own.
    is_abstract: bool,
}

impl Address {
    pub fn new(is_for_this_network: bool) -> io::Result<Self> {
        let is_abstract = is_for_this_network && cfg!(target_os = "linux");
        Ok(Self { id: random_bytes().map_err(io::Error::other)?, is_abstract })
    }

    fn path(self) -> PathBuf {
        let start = if self.is_abstract { "\0" } else { FOLDER };
        format!("{start}/pyrosome-{}", hex(&self.id)).into()
    }

    /// The listener does not block. A file that it needs lasts as long as the sweeper.
    pub fn listen(self) -> io::Result<(UnixListener, Option<Sweeper>)> {
        let sweeper = (!self.is_abstract).then(|| Sweeper::start(self.path()));
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(self.path())?)?;
        socket.listen(libc::SOMAXCONN)?;
        socket.set_nonblocking(true)?;
        Ok((socket.into(), sweeper))
    }

    /// Each step on the stream waits for `patience` at most.
    pub fn connect(self, patience: Duration) -> io::Result<UnixStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        match socket.connect(&SockAddr::unix(self.path())?) {
            // That is how an abstract address is absent.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Err(ErrorKind::NotFound.into()),
            outcome => outcome.map(|()| socket.into()),
        }
    }
}

/// Removes a file when it is dropped, or when this process dies: a shell waits for the end of a pipe that only it holds.
pub(super) struct Sweeper {
    path: PathBuf,
    shell: Option<Child>,
}

impl Sweeper {
    /// Call it before making the file. In a container without a shell, only dropping removes that.
    fn start(path: PathBuf) -> Self {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r line; exec /bin/rm -f -- "$0""#]).arg(&path).env_clear();
        // A signal to this process's group must not reach it.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { path, shell: shell.spawn().ok() }
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        if let Some(shell) = &mut self.shell {
            let _ = shell.kill();
            let _ = shell.wait();
        }
    }
}

pub(super) fn expect_own_user(stream: &UnixStream) -> io::Result<()> {
    if peer_user(stream)? == os::user() { Ok(()) } else { Err(ErrorKind::PermissionDenied.into()) }
}

#[cfg(target_os = "linux")]
fn peer_user(stream: &UnixStream) -> io::Result<libc::uid_t> {
    let (mut peer, mut bytes) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    let (fd, place) = (stream.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the pointer and the length describe `peer`, which outlives the call.
    let code = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut bytes) };
    if code == 0 { Ok(peer.uid) } else { Err(io::Error::last_os_error()) }
}

#[cfg(not(target_os = "linux"))]
fn peer_user(stream: &UnixStream) -> io::Result<libc::uid_t> {
    let (mut user, mut group) = (0, 0);
    // SAFETY: both numbers outlive the call.
    let code = unsafe { libc::getpeereid(stream.as_raw_fd(), &mut user, &mut group) };
    if code == 0 { Ok(user) } else { Err(io::Error::last_os_error()) }
}

/// A control message with one descriptor. On both systems its data follows the header without a gap.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fd: RawFd,
}

// SAFETY: it only adds and rounds.
const RIGHTS_BYTES: usize = unsafe { libc::CMSG_LEN(size_of::<RawFd>() as u32) } as usize;
const _: () = assert!(RIGHTS_BYTES == mem::offset_of!(Rights, fd) + size_of::<RawFd>());

impl Rights {
    fn empty() -> Self {
        // SAFETY: all zeros is a valid `cmsghdr`.
        Self { header: unsafe { mem::zeroed() }, fd: -1 }
    }

    /// Gives `transfer` a message of one byte and this, again if a signal interrupts it. Returns the bytes moved.
    fn pass(&mut self, transfer: impl Fn(&mut libc::msghdr) -> isize) -> io::Result<usize> {
        let mut byte = 0_u8;
        let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        loop {
            // SAFETY: all zeros is a valid, empty `msghdr`.
            let mut message: libc::msghdr = unsafe { mem::zeroed() };
            (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
            (message.msg_control, message.msg_controllen) = ((&raw mut *self).cast(), RIGHTS_BYTES as _);
            match usize::try_from(transfer(&mut message)).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
    }
}

pub(super) fn send_file(stream: &UnixStream, file: &File) -> io::Result<()> {
    let mut rights = Rights { fd: file.as_raw_fd(), ..Rights::empty() };
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.header.cmsg_len = RIGHTS_BYTES as _;
    // SAFETY: the message points to memory that outlives the call, and the kernel only reads it.
    rights.pass(|message| unsafe { libc::sendmsg(stream.as_raw_fd(), message, os::NO_SIGPIPE) }).map(drop)
}

pub(super) fn receive_file(stream: &UnixStream) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    const FLAGS: libc::c_int = libc::MSG_CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: libc::c_int = 0;

    let mut rights = Rights::empty();
    // SAFETY: the message points to memory that outlives the call, and gives its true lengths.
    rights.pass(|message| unsafe { libc::recvmsg(stream.as_raw_fd(), message, FLAGS) })?;
    if (rights.header.cmsg_level, rights.header.cmsg_type) != (libc::SOL_SOCKET, libc::SCM_RIGHTS) || rights.fd < 0 {
        return Err(violation("no descriptor came; its owner has left, or this process has too many (ulimit -n)"));
    }
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(rights.fd) })
}
