//! Model files between two nodes, over any connection that the cluster provides.
//!
//! The receiver sends a request, and the sender answers with the item's size, the chunks that were asked for, and an
//! end or a refusal. Each frame has a 16-byte header: its kind and length as `u32`s, and a `u64`, all little-endian.

mod copy;
mod receive;
mod send;
mod verified;

pub(crate) use receive::Receiver;

use std::io::{self, Read, Write};
use std::ops::Range;

use pyrosome_checkpoint::{Slice, Weight};
use serde::{Deserialize, Serialize};

use crate::ModelName;

const HEADER_BYTES: usize = 16;
/// A request for a shard lists its slices.
const MAX_FRAME_BYTES: usize = 64 << 20;
/// Chunks between the thread at the disk and the one at the network.
const QUEUED_CHUNKS: usize = 4;

/// An authenticated connection whose reads and writes have deadlines. A sender speaks at least once a second.
pub trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

/// A node that holds the whole model.
pub struct Peer {
    pub name: String,
    /// Gives a connection whose other end is served by `Store::supply`.
    pub connect: Box<dyn Fn() -> io::Result<Box<dyn Stream>> + Send>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Item {
    /// In JSON.
    Index,
    File(String),
    Shard {
        slices: Vec<(Weight, Slice)>,
        key: String,
    },
    /// A GGUF file's header without its tensors.
    Vocabulary,
}

#[derive(Serialize, Deserialize)]
struct Request {
    model: ModelName,
    /// The sender refuses if its weights are others.
    weights: Option<String>,
    item: Item,
    /// Numbers of chunks. Those past the end are left out.
    chunks: Vec<Range<u64>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Request,
    /// The sender is still at work.
    Wait,
    /// With the item's size as its number.
    Size,
    /// With the chunk's hash as its number.
    Chunk,
    End,
    /// With the cause as its text.
    Refusal,
}

const KINDS: [Kind; 6] = [Kind::Request, Kind::Wait, Kind::Size, Kind::Chunk, Kind::End, Kind::Refusal];

struct Frame {
    kind: Kind,
    number: u64,
    bytes: Vec<u8>,
}

impl Frame {
    fn bare(kind: Kind, number: u64) -> Self {
        Self { kind, number, bytes: Vec::new() }
    }

    fn write(&self, stream: &mut dyn Stream) -> io::Result<()> {
        let header = u128::from(self.number) << 64 | (self.bytes.len() as u128) << 32 | self.kind as u128;
        stream.write_all(&header.to_le_bytes())?;
        stream.write_all(&self.bytes)?;
        if self.kind == Kind::Chunk { Ok(()) } else { stream.flush() }
    }

    /// `bytes` is a buffer to use again.
    fn read(stream: &mut dyn Stream, mut bytes: Vec<u8>) -> io::Result<Self> {
        let mut header = [0; HEADER_BYTES];
        stream.read_exact(&mut header)?;
        let header = u128::from_le_bytes(header);
        let (kind, length) = (KINDS.get(header as u32 as usize), (header >> 32) as u32 as usize);
        let &kind = kind.filter(|_| length <= MAX_FRAME_BYTES).ok_or_else(malformed)?;
        bytes.resize(length, 0);
        stream.read_exact(&mut bytes)?;
        Ok(Self { kind, number: (header >> 64) as u64, bytes })
    }
}

fn malformed() -> io::Error {
    io::Error::other("a message is malformed")
}
