//! One worker process, seen from its parent. Threads do the blocking I/O, so that every wait can have a deadline.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use crate::{ChildError, protocol};

/// Without a heartbeat for this long it is frozen, as a runner would be.
const SILENCE: Duration = Duration::from_secs(6);
/// SIGHUP, SIGINT, SIGKILL and SIGTERM, which no process gets for its own fault.
const OUTSIDE_SIGNALS: [i32; 4] = [1, 2, 9, 15];
const KEPT_ERROR_BYTES: usize = 16 << 10;
const LAST_WORDS_CHARACTERS: usize = 300;
const LAST_WORDS_DEADLINE: Duration = Duration::from_secs(2);

pub(crate) struct Process {
    child: Reaped,
    requests: SyncSender<Arc<Vec<u8>>>,
    /// `None` is a heartbeat.
    replies: Receiver<Option<Vec<u8>>>,
    /// The end of its error output, sent when that closes.
    errors: Receiver<Vec<u8>>,
}

struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Process {
    pub(crate) fn spawn(mut command: Command) -> io::Result<Self> {
        // In its own group, it is spared the Ctrl-C that a terminal sends to interrupt one answer.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // A backtrace would bury the cause, and ggml starts a debugger to get one.
        command.env("GGML_NO_BACKTRACE", "1").env("RUST_BACKTRACE", "0").env("RUST_LIB_BACKTRACE", "0");
        let mut child = Reaped(command.spawn()?);
        let pipes = child.0.stdin.take().zip(child.0.stdout.take()).zip(child.0.stderr.take());
        let ((stdin, stdout), stderr) = pipes.ok_or(ErrorKind::BrokenPipe)?;
        let (requests, pending) = mpsc::sync_channel(1);
        let (answered, replies) = mpsc::sync_channel(1);
        let (closed, errors) = mpsc::sync_channel(1);
        thread::Builder::new().name("worker".into()).spawn(move || relay(stdin, stdout, &pending, &answered))?;
        thread::Builder::new().name("worker log".into()).spawn(move || closed.send(tail(stderr)))?;
        Ok(Self { child, requests, replies, errors })
    }

    pub(crate) fn is_running(&mut self) -> bool {
        matches!(self.child.0.try_wait(), Ok(None))
    }

    /// A failure to send shows in the next `receive`.
    pub(crate) fn send(&self, frame: Arc<Vec<u8>>) {
        let _ = self.requests.try_send(frame);
    }

    /// After an error, which says what happened, the process is dead.
    pub(crate) fn receive(&mut self, deadline: Duration) -> Result<Vec<u8>, ChildError> {
        let end = Instant::now() + deadline;
        let (failure, patience) = loop {
            let patience = SILENCE.min(end.saturating_duration_since(Instant::now()));
            match self.replies.recv_timeout(patience) {
                Ok(Some(frame)) => return Ok(frame),
                Ok(None) => {}
                Err(failure) => break (failure, patience),
            }
        };
        // A process that closed its output is given the time to say why.
        let ended = failure == RecvTimeoutError::Disconnected;
        let errors = ended.then(|| self.errors.recv_timeout(LAST_WORDS_DEADLINE).ok()).flatten();
        let _ = self.child.0.kill();
        let status = self.child.0.wait();
        let errors = errors.or_else(|| self.errors.recv_timeout(LAST_WORDS_DEADLINE).ok()).unwrap_or_default();
        let (event, is_lost) = match status {
            _ if !ended && patience == SILENCE => (format!("its process froze for {} s", SILENCE.as_secs()), true),
            _ if !ended => (format!("its process gave no answer in {} s", deadline.as_secs()), false),
            Ok(status) => {
                let was_killed = status.signal().is_some_and(|signal| OUTSIDE_SIGNALS.contains(&signal));
                (format!("its process ended ({status})"), was_killed)
            }
            Err(error) => (format!("its process ended ({error})"), true),
        };
        let reason = match last_words(&String::from_utf8_lossy(&errors)) {
            Some(words) => format!("{event} after saying \"{words}\""),
            None => event,
        };
        Err(if is_lost { ChildError::Lost(reason) } else { ChildError::Ended(reason) })
    }
}

/// Ends when the process or its `Process` is gone.
fn relay(
    mut stdin: impl Write,
    stdout: impl Read,
    requests: &Receiver<Arc<Vec<u8>>>,
    replies: &SyncSender<Option<Vec<u8>>>,
) -> Option<()> {
    let mut stdout = BufReader::new(stdout);
    protocol::read_greeting(&mut stdout).ok()?;
    loop {
        let reply = protocol::read_frame(&mut stdout).ok()?;
        let is_answer = reply.is_some();
        replies.send(reply).ok()?;
        if is_answer {
            protocol::write_frame(&mut stdin, &requests.recv().ok()?).ok()?;
        }
    }
}

fn tail(mut stream: impl Read) -> Vec<u8> {
    let (mut kept, mut block) = (Vec::new(), [0; 4096]);
    while let Ok(count @ 1..) = stream.read(&mut block) {
        kept.extend_from_slice(&block[..count]);
        kept.drain(..kept.len().saturating_sub(KEPT_ERROR_BYTES));
    }
    kept
}

/// Only errors are logged, and the first is the cause of the others. C++ gives an exception's text on a second line.
fn last_words(errors: &str) -> Option<String> {
    let mut lines = errors.lines().map(str::trim).filter(|line| !line.is_empty());
    let line = lines.clone().find(|line| line.starts_with("what():")).or_else(|| lines.next())?;
    Some(line.chars().filter(|character| !character.is_control()).take(LAST_WORDS_CHARACTERS).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_process_is_killed_at_the_deadline() {
        let mut silent = Command::new("sleep");
        silent.arg("600");
        let mut process = Process::spawn(silent).unwrap();
        assert_eq!(process.receive(Duration::ZERO).unwrap_err().to_string(), "its process gave no answer in 0 s");
        assert!(!process.is_running());
    }
}
