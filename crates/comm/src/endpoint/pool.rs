//! Spare buffers, so that steady traffic allocates nothing.

use std::collections::VecDeque;
use std::io;

use crate::MAX_RANKS;

const MAX_BUFFERS: usize = 8 * MAX_RANKS;
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Pool {
    spare: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Pool {
    /// An empty buffer with room for `length` bytes and not much more, since it may be given away for good.
    pub fn take(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let fitting = self.spare.iter().rposition(|buffer| (length..=2 * length).contains(&buffer.capacity()));
        let mut buffer = fitting.and_then(|index| self.spare.remove(index)).unwrap_or_default();
        self.bytes -= buffer.capacity();
        buffer.try_reserve_exact(length)?;
        Ok(buffer)
    }

    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if !(1..=MAX_BYTES).contains(&buffer.capacity()) {
            return;
        }
        buffer.clear();
        self.bytes += buffer.capacity();
        self.spare.push_back(buffer);
        while self.spare.len() > MAX_BUFFERS || self.bytes > MAX_BYTES {
            self.bytes -= self.spare.pop_front().map_or(0, |oldest| oldest.capacity());
        }
    }
}
