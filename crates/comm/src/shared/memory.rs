//! Making and sizing shared memory objects.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};

use crate::os;

/// On Linux the memory counts against this file system, whose size is the limit that a container was given.
pub(super) const FOLDER: &str = "/dev/shm";

const NAME_ATTEMPTS: usize = 1000;

/// A new, empty object that only holders of its descriptor can reach.
pub(crate) fn create() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    {
        use std::os::unix::fs::OpenOptionsExt;
        let flags = libc::O_TMPFILE | libc::O_EXCL;
        match File::options().read(true).write(true).mode(0o600).custom_flags(flags).open(FOLDER) {
            // Sandboxes that stand in for the kernel may lack it.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EISDIR)) => {}
            created => return created,
        }
    }
    create_and_unlink(&format!("/pyrosome-{}", os::user()))
}

/// macOS makes no object without a name, so the name goes before there are any pages. It is always the same name: a
/// kill between the two calls then leaves one empty object at most, which the next call removes.
fn create_and_unlink(name: &str) -> io::Result<File> {
    let name = CString::new(name)?;
    for _ in 0..NAME_ATTEMPTS {
        // SAFETY: `name` is a C string that outlives the call.
        let fd = unsafe { libc::shm_open(name.as_ptr(), libc::O_RDWR | libc::O_CREAT | libc::O_EXCL, 0o600) };
        let error = io::Error::last_os_error();
        // Another rank that holds the name at this moment has its descriptor already, and loses nothing.
        // SAFETY: as above.
        unsafe { libc::shm_unlink(name.as_ptr()) };
        if fd >= 0 {
            // SAFETY: the descriptor is new, so nothing else owns it.
            return Ok(unsafe { File::from_raw_fd(fd) });
        } else if error.kind() != ErrorKind::AlreadyExists {
            return Err(error);
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

/// Equal for processes whose memory counts against the same limit. Containers with separate ones are kept apart.
pub(super) fn pool() -> u64 {
    use std::os::unix::fs::MetadataExt;
    std::fs::metadata(FOLDER).map_or(0, |folder| folder.dev())
}

/// Sizes a shared memory object and claims its pages, since touching a page that a full tmpfs lacks is a SIGBUS.
#[cfg(target_os = "linux")]
pub(crate) fn reserve(file: &File, bytes: usize) -> io::Result<()> {
    loop {
        // SAFETY: the call takes no pointers, and `file` keeps the descriptor open.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes as libc::off_t) } {
            0 => return Ok(()),
            libc::EINTR => {}
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
}

/// Sizes a shared memory object. macOS backs it with ordinary memory, so there is no file system to run out of.
#[cfg(not(target_os = "linux"))]
pub(crate) fn reserve(file: &File, bytes: usize) -> io::Result<()> {
    file.set_len(bytes as u64)
}

/// The size of the file system that holds shared memory, if it has one.
pub(crate) fn capacity(file: &File) -> Option<usize> {
    if !cfg!(target_os = "linux") {
        return None;
    }
    // SAFETY: all zeros is a valid `statvfs`.
    let mut facts: libc::statvfs = unsafe { std::mem::zeroed() };
    // SAFETY: `facts` outlives the call, and `file` keeps the descriptor open.
    let known = unsafe { libc::fstatvfs(file.as_raw_fd(), &mut facts) } == 0 && facts.f_blocks > 0;
    known.then(|| (facts.f_blocks as usize).saturating_mul(facts.f_frsize as usize))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn new_memory_is_private_nameless_and_fully_backed() {
        let file = create().unwrap();
        reserve(&file, 1 << 20).unwrap();
        let facts = file.metadata().unwrap();
        assert_eq!((facts.mode() & 0o777, facts.nlink(), facts.dev()), (0o600, 0, pool()));
        assert!(facts.blocks() * 512 >= 1 << 20);
    }

    #[test]
    fn ranks_that_race_for_the_one_name_get_objects_of_their_own_and_remove_a_leftover() {
        let name = format!("/pyrosome-test-{}", std::process::id());
        let path = format!("{FOLDER}{name}");
        std::fs::write(&path, "left by a kill").unwrap();
        let create_some = || Vec::from_iter((0..20).map(|_| create_and_unlink(&name).unwrap()));
        let files =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(create_some)).map(|one| one.join().unwrap()));
        let facts: Vec<_> = files.iter().flatten().map(|file| file.metadata().unwrap()).collect();
        assert!(facts.iter().all(|facts| facts.len() == 0 && facts.nlink() == 0));
        assert_eq!(std::collections::BTreeSet::from_iter(facts.iter().map(MetadataExt::ino)).len(), 80);
        assert!(!std::path::Path::new(&path).exists());
    }
}
