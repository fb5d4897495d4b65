//! What passes between a worker process and its parent.
//!
//! The worker writes [`GREETING`] and a first frame, and then answers each frame with another. A frame is a 32-bit
//! length and that many bytes of postcard. While it works it sends heartbeats, which are a length that no frame has.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) const GREETING: &[u8] = b"pyrosome worker 2\n";
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);
const HEARTBEAT_LENGTH: u32 = u32::MAX;
const MAX_NOISE_BYTES: u64 = 64 << 10;
const MAX_FRAME_BYTES: u32 = 256 << 20;

/// A text for libllama's tokenizer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Piece {
    pub text: String,
    pub parse_special: bool,
}

/// Skips whatever the worker's program and its libraries print while they start.
pub(crate) fn read_greeting(input: &mut impl BufRead) -> io::Result<()> {
    let mut input = input.take(MAX_NOISE_BYTES);
    let mut seen = Vec::new();
    while !seen.ends_with(GREETING) {
        if input.read_until(b'\n', &mut seen)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

pub(crate) fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

pub(crate) fn write_frame(output: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    output.write_all(&u32::try_from(frame.len()).map_err(io::Error::other)?.to_le_bytes())?;
    output.write_all(frame)?;
    output.flush()
}

pub(crate) fn write_heartbeat(output: &mut impl Write) -> io::Result<()> {
    output.write_all(&HEARTBEAT_LENGTH.to_le_bytes())?;
    output.flush()
}

/// `None` is a heartbeat.
pub(crate) fn read_frame(input: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length == HEARTBEAT_LENGTH {
        return Ok(None);
    }
    if length > MAX_FRAME_BYTES {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut frame = vec![0; length as usize];
    input.read_exact(&mut frame)?;
    Ok(Some(frame))
}
