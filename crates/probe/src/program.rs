//! Starting this very program again, even after an upgrade has put another file in its place.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

/// A program's file, held open.
struct Image {
    path: PathBuf,
    file: Mutex<File>,
}

static IMAGE: LazyLock<Option<Image>> = LazyLock::new(|| Image::open(std::env::current_exe().ok()?).ok());
static VARIABLE: OnceLock<(&str, OsString)> = OnceLock::new();

impl Image {
    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file: File::open(&path)?.into(), path })
    }

    /// Its path while that leads to it, and then a copy in `folder`. Firewalls know a program by its path.
    fn runnable(&self, folder: &Path) -> io::Result<PathBuf> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = |file: Metadata| (file.dev(), file.ino());
        let own = identity(file.metadata()?);
        if fs::metadata(&self.path).is_ok_and(|found| identity(found) == own) {
            return Ok(self.path.clone());
        }
        let copy = folder.join(format!("pyrosome-{}-{}", std::process::id(), own.1));
        if !copy.exists() {
            let mut written = File::options().write(true).create_new(true).mode(0o700).open(&copy)?;
            file.rewind()
                .and_then(|()| io::copy(&mut *file, &mut written))
                .inspect_err(|_| drop(fs::remove_file(&copy)))?;
        }
        Ok(copy)
    }
}

/// For a process that lasts: call it at the start. Every `own_command` then gets `variable`.
pub fn hold_own_program(variable: (&'static str, OsString)) {
    LazyLock::force(&IMAGE);
    let _ = VARIABLE.set(variable);
}

/// A path that leads to the running program. It leads nowhere if that is gone and cannot be brought back.
pub fn own_program() -> PathBuf {
    if cfg!(target_os = "linux") {
        return "/proc/self/exe".into();
    }
    IMAGE.as_ref().and_then(|image| image.runnable(&std::env::temp_dir()).ok()).unwrap_or_default()
}

pub fn own_command() -> Command {
    let mut command = Command::new(own_program());
    command.arg0("pyrosome").envs(VARIABLE.get().cloned());
    command
}

/// Linux names a process after the file that it was started through, which for `own_command` is `exe`.
pub fn restore_own_name() {
    #[cfg(target_os = "linux")]
    if rustix::thread::name().is_ok_and(|name| name.as_c_str() == c"exe") {
        let _ = rustix::thread::set_name(c"pyrosome");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_is_replaced_is_run_from_a_copy_of_what_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let [path, new] = ["program", "new"].map(|name| folder.path().join(name));
        fs::write(&path, "old").and(fs::write(&new, "new")).unwrap();
        let image = Image::open(path.clone()).unwrap();
        assert_eq!(image.runnable(folder.path()).unwrap(), path);
        fs::rename(new, &path).unwrap();
        for _ in 0..2 {
            let copy = image.runnable(folder.path()).unwrap();
            assert_eq!(
                (fs::read_to_string(&copy).unwrap(), copy.metadata().unwrap().mode() & 0o700),
                ("old".into(), 0o700)
            );
        }
    }
}
