//! The last lines of a node's log, kept in memory for `logs`.

use crate::error::call;
use pyrosome_mesh::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const MAX_LINES: usize = 2000;
const MAX_LINE_CHARACTERS: usize = 2000;

/// Clones share their lines.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<VecDeque<String>>>);

call!(pub(crate) struct ReadLog => Vec<String>);

impl Log {
    pub(crate) fn lines(&self) -> Vec<String> {
        lock(&self.0).iter().cloned().collect()
    }
}

/// Each write must be whole lines.
impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let (mut lines, text) = (lock(&self.0), String::from_utf8_lossy(bytes));
        lines.extend(text.lines().map(|line| line.chars().take(MAX_LINE_CHARACTERS).collect()));
        let excess = lines.len().saturating_sub(MAX_LINES);
        lines.drain(..excess);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
