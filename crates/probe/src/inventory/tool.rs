//! Running a system tool with a deadline and a bound on what it prints.

use super::Cause;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

pub(super) const MAX_READING_BYTES: u64 = 4 << 20;
const EXIT_POLL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub(crate) struct Tools {
    pub folders: Vec<PathBuf>,
    pub patience: Duration,
}

impl Tools {
    /// A service's `PATH` often lacks the system's folders.
    pub fn of_system() -> Self {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let system = ["/usr/bin", "/bin", "/usr/sbin", "/sbin", "/usr/libexec/ApplicationFirewall"].map(PathBuf::from);
        let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute()).chain(system).collect();
        Self { folders, patience: Duration::from_secs(15) }
    }

    pub fn find(&self, tool: &str) -> Option<PathBuf> {
        self.folders.iter().map(|folder| folder.join(tool)).find(|path| path.is_file())
    }

    pub fn timed_out(&self) -> Cause {
        Cause::TimedOut { seconds: self.patience.as_secs() }
    }

    /// `command` is a tool and its arguments, with a space between them.
    pub fn run(&self, command: &str) -> Result<String, Cause> {
        let mut words = command.split(' ');
        let mut tool = Command::new(words.next().and_then(|name| self.find(name)).ok_or(Cause::Missing)?);
        tool.args(words).env("LC_ALL", "C").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = tool.spawn().map_err(|error| match error.kind() {
            ErrorKind::NotFound => Cause::Missing,
            _ => Cause::Failed(error.to_string()),
        })?;
        let deadline = Instant::now() + self.patience;
        let (output, errors) = (drain(child.stdout.take()), drain(child.stderr.take()));
        let await_text = |text: Receiver<String>| {
            text.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|_| self.timed_out())
        };
        let result = await_text(output).and_then(|output| {
            if output.len() as u64 > MAX_READING_BYTES {
                return Err(Cause::Failed(format!("it printed more than {} MiB", MAX_READING_BYTES >> 20)));
            }
            let status = loop {
                match child.try_wait().map_err(|error| Cause::Failed(error.to_string()))? {
                    Some(status) => break status,
                    None if Instant::now() >= deadline => return Err(self.timed_out()),
                    None => std::thread::sleep(EXIT_POLL),
                }
            };
            if status.success() {
                return Ok(output);
            }
            let errors = await_text(errors).unwrap_or_default();
            let said = errors.lines().chain(output.lines()).map(str::trim).find(|line| !line.is_empty());
            let said: String = said.unwrap_or("it printed nothing").chars().take(300).collect();
            Err(Cause::Failed(format!("{said} ({status})")))
        });
        let _ = child.kill();
        // One that is stuck in a driver may outlast the signal.
        std::thread::spawn(move || child.wait());
        result
    }
}

fn drain(pipe: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.map(|pipe| pipe.take(MAX_READING_BYTES + 1).read_to_end(&mut bytes));
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    receiver
}
