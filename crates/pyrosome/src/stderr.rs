//! A node's standard error. A pipe that nobody reads, or a terminal that is paused, must not stop the node, so a thread
//! does the writing, and lines are left out when it falls far behind.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const MAX_QUEUED_BYTES: usize = 1 << 20;
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

struct Queue {
    has_thread: bool,
    bytes: Vec<u8>,
    left_out: usize,
    is_writing: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { has_thread: false, bytes: Vec::new(), left_out: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Plain standard error until `detach` is called. Each write must be whole lines.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if !queue.has_thread {
            drop(queue);
            return io::stderr().write(lines);
        }
        if queue.bytes.len() < MAX_QUEUED_BYTES {
            queue.bytes.extend_from_slice(lines);
        } else {
            queue.left_out += 1;
        }
        CHANGED.notify_all();
        Ok(lines.len())
    }

    /// Gives up after a moment.
    fn flush(&mut self) -> io::Result<()> {
        drop(CHANGED.wait_timeout_while(queue(), FLUSH_DEADLINE, |queue| queue.is_writing || !queue.bytes.is_empty()));
        Ok(())
    }
}

/// From now on no write to `Stderr` waits, and neither does a panic's message.
pub fn detach() -> io::Result<()> {
    std::thread::Builder::new().name("stderr".into()).spawn(|| {
        loop {
            let _ = io::stderr().write_all(&next_lines());
            queue().is_writing = false;
            CHANGED.notify_all();
        }
    })?;
    queue().has_thread = true;
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = std::backtrace::Backtrace::capture();
        let is_captured = backtrace.status() == std::backtrace::BacktraceStatus::Captured;
        crate::commands::note(if is_captured { format!("{panic}\n{backtrace}") } else { panic.to_string() });
        // It may be about to end the process.
        let _ = Stderr.flush();
    }));
    Ok(())
}

fn next_lines() -> Vec<u8> {
    let mut queue = CHANGED.wait_while(queue(), |queue| queue.bytes.is_empty()).unwrap_or_else(PoisonError::into_inner);
    queue.is_writing = true;
    let mut lines = std::mem::take(&mut queue.bytes);
    if let count @ 1.. = std::mem::take(&mut queue.left_out) {
        let _ = writeln!(lines, "warning: {count} lines were not read in time; `pyrosome logs` has the latest");
    }
    lines
}
