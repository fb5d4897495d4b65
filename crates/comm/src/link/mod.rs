//! The seam between transports and everything that is written once above them.

mod segment;
mod shm;
mod tcp;

use std::str::FromStr;
use std::time::Duration;
use std::{env, fmt, io};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::os::PollSet;
pub(crate) use segment::{Segment, SegmentOffer};
pub(crate) use shm::ShmLink;
pub(crate) use tcp::TcpLink;

/// A way for two ranks to exchange messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Rings in shared memory, between ranks on one host.
    Shm,
    /// TLS over TCP.
    Tcp,
    /// Verbs on InfiniBand, RoCE or Thunderbolt.
    Rdma,
}

impl Transport {
    /// The transport that `PYROSOME_TRANSPORT` forces, if it forces one.
    pub fn from_env() -> Result<Option<Self>, Error> {
        const VARIABLE: &str = "PYROSOME_TRANSPORT";
        let value = env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().into_owned();
        if value.trim().is_empty() || value.trim().eq_ignore_ascii_case("auto") {
            return Ok(None);
        }
        value.parse().map(Some).map_err(|_| Error::UnknownTransport { source_name: VARIABLE, value })
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        [Self::Shm, Self::Tcp, Self::Rdma]
            .into_iter()
            .find(|transport| transport.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| Error::UnknownTransport { source_name: "the settings", value: text.into() })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        })
    }
}

/// How this rank reaches one peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkInfo {
    pub peer: usize,
    pub transport: Transport,
    /// Why a better transport was tried and not taken.
    pub fallback_reason: Option<String>,
}

/// What travels with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// The channel. Callers own the tags that fit in 16 bits.
    pub tag: u32,
    /// The length of the whole message.
    pub length: u32,
    /// Free for the channel's own use: collectives put a digest of their arguments here.
    pub label: u64,
}

impl Envelope {
    const BYTES: usize = 16;

    pub fn encode(self) -> [u8; Self::BYTES] {
        (u128::from(self.tag) | u128::from(self.length) << 32 | u128::from(self.label) << 64).to_le_bytes()
    }

    pub fn decode(bytes: [u8; Self::BYTES]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        Self { tag: bits as u32, length: (bits >> 32) as u32, label: (bits >> 64) as u64 }
    }
}

/// Takes the pieces of incoming messages, in order. An empty message is one empty piece.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Envelope, &[u8]) -> io::Result<()>;

/// An ordered, reliable stream of tagged messages between two ranks. No method blocks.
///
/// A link is made for one epoch of one group and ends with it, so it never carries a stale message.
/// It need not notice that the peer is gone: the control connection does.
pub(crate) trait Link: Send {
    /// Takes a prefix of `rest`, the part of a message not taken yet, and returns its length; `None` if there is no
    /// room. A message must be posted to its end before the next begins.
    fn post(&mut self, envelope: Envelope, rest: &[u8]) -> io::Result<Option<usize>>;

    /// Posts a whole message that `fill` writes straight into the link, if the link can take it so at once.
    fn post_in_place(&mut self, _envelope: Envelope, _fill: &mut dyn FnMut(&mut [u8])) -> io::Result<bool> {
        Ok(false)
    }

    /// Whether a fair amount could be posted now.
    fn has_room(&mut self) -> io::Result<bool> {
        Ok(!self.has_unsent())
    }

    /// Passes a bounded amount of what has arrived to `sink`, and says whether anything had.
    fn poll(&mut self, sink: Sink<'_>) -> io::Result<bool>;

    /// Prepares to sleep until there is something to read or room to write, through `set` or the doorbell.
    /// Returns true if that is already so.
    fn watch(&mut self, read: bool, write: bool, set: &mut PollSet) -> bool;

    /// Whether bytes that `post` took still need `flush` to leave this process.
    fn has_unsent(&self) -> bool {
        false
    }

    /// Moves such bytes along, and says whether any moved.
    fn flush(&mut self) -> io::Result<bool> {
        Ok(false)
    }

    /// Called at each heartbeat, for a link that can lose what it sends. Fails once something that the peer has sent
    /// is overdue by `patience`. Returns a count for the peer's [`expect`](Self::expect) if more has been sent.
    fn audit(&mut self, _elapsed: Duration, _patience: Duration) -> io::Result<Option<u64>> {
        Ok(None)
    }

    fn expect(&mut self, _count: u64) {}

    /// Whether the peer sleeps on something that has now happened, and must be woken over the control connection.
    fn take_doorbell(&mut self) -> bool {
        false
    }
}

/// Stands in for the link to a rank that was lost before this one joined.
pub(crate) struct NoLink;

impl Link for NoLink {
    fn post(&mut self, _: Envelope, _: &[u8]) -> io::Result<Option<usize>> {
        Ok(None)
    }

    fn poll(&mut self, _: Sink<'_>) -> io::Result<bool> {
        Ok(false)
    }

    fn watch(&mut self, _: bool, _: bool, _: &mut PollSet) -> bool {
        false
    }
}
