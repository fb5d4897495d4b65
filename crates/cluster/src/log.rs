//! The last lines of a node's log, kept in memory for `logs`.

use crate::error::call;
use pyrosome_mesh::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const MAX_LINES: usize = 2000;
/// Of those. A busy node's requests must not push out why a runner failed.
const MAX_REQUEST_LINES: usize = 1000;
const MAX_LINE_CHARACTERS: usize = 2000;

/// Clones share their lines.
#[derive(Clone, Default)]
pub struct Log {
    /// Each with whether it is a request's.
    lines: Arc<Mutex<VecDeque<(bool, String)>>>,
    is_for_requests: bool,
}

call!(pub(crate) struct ReadLog => Vec<String>);

impl Log {
    /// The same log, for writing the lines of requests.
    pub fn for_requests(&self) -> Self {
        Self { is_for_requests: true, ..self.clone() }
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        lock(&self.lines).iter().map(|(_, line)| line.clone()).collect()
    }
}

/// Each write must be whole lines.
impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let (mut lines, text) = (lock(&self.lines), String::from_utf8_lossy(bytes));
        lines.extend(text.lines().map(|line| (self.is_for_requests, line.chars().take(MAX_LINE_CHARACTERS).collect())));
        while lines.iter().filter(|(is_request, _)| *is_request).count() > MAX_REQUEST_LINES
            && let Some(oldest) = lines.iter().position(|(is_request, _)| *is_request)
        {
            lines.remove(oldest);
        }
        let excess = lines.len().saturating_sub(MAX_LINES);
        lines.drain(..excess);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn requests_push_out_only_older_requests() {
        let mut log = Log::default();
        log.write_all(b"a runner failed\n").unwrap();
        (0..2500).for_each(|index| log.for_requests().write_all(format!("{index}\n").as_bytes()).unwrap());
        let lines = log.lines();
        assert_eq!((lines.len(), &lines[0][..], &lines[1][..]), (1001, "a runner failed", "1500"));
    }
}
