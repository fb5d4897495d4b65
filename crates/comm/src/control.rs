//! The TLS connection that each pair keeps beside its link, for set-up and signs of life.
//!
//! No payload travels here, so a heartbeat or the news of a death never waits behind a full queue.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::violation;
use crate::os::PollSet;
use crate::stream::TlsStream;

const MAX_NOTE_BYTES: usize = 1024;

/// What ranks tell each other once they are connected.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// A heartbeat. It is also the doorbell of links that have no descriptor to sleep on.
    Alive,
    /// Read the link until this many messages have come in all, even if nobody has asked for them yet.
    Expect { messages: u64 },
    /// The sender is leaving, having posted this many messages in all.
    Goodbye { messages: u64 },
    /// The answer to a goodbye: everything has arrived.
    Released,
    /// This rank is lost, which fails the group unless it masks its losses.
    Lost { rank: usize, cause: Cause },
    /// How much the sender has put on a link that may lose it.
    Sent { count: u64 },
}

/// Why a rank counts as lost.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Cause {
    Dead,
    Silent(Duration),
    Timeout(Duration),
    LinkFailed(String),
    Interrupted,
}

/// Carries small serialized notes, each behind a two-byte length.
pub(crate) struct Control {
    stream: TlsStream,
    received: Vec<u8>,
}

impl Control {
    pub fn new(stream: TlsStream) -> Self {
        Self { stream, received: Vec::new() }
    }

    /// Gives up the framing. Nothing may have arrived beyond the last note read.
    pub fn into_stream(self) -> io::Result<TlsStream> {
        if self.received.is_empty() { Ok(self.stream) } else { Err(violation("data came before set-up ended")) }
    }

    pub fn is_local(&self) -> bool {
        self.stream.is_local()
    }

    pub fn local_ip(&self) -> io::Result<IpAddr> {
        self.stream.local_ip()
    }

    pub fn peer_ip(&self) -> io::Result<IpAddr> {
        self.stream.peer_ip()
    }

    pub fn has_unsent(&self) -> bool {
        self.stream.has_unsent()
    }

    /// Whether the last read took a whole note from the socket beyond those returned so far.
    pub fn has_unread(&self) -> bool {
        let length = |bytes: &[u8; 2]| usize::from(u16::from_le_bytes(*bytes));
        self.received.split_first_chunk().is_some_and(|(head, rest)| rest.len() >= length(head))
    }

    pub fn watch(&self, set: &mut PollSet) {
        set.add(self.stream.fd(), true, self.has_unsent());
    }

    pub fn send(&mut self, note: &impl Serialize) -> io::Result<()> {
        let mut buffer = [0; MAX_NOTE_BYTES];
        let body = postcard::to_slice(note, &mut buffer).map_err(|_| violation("a control note is too long"))?;
        self.stream.write(&(body.len() as u16).to_le_bytes(), body)
    }

    /// The next note, if it has arrived. Also moves the handshake and unsent notes along.
    pub fn poll<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            if let Some(note) = self.take_note()? {
                return Ok(Some(note));
            }
            let progressed = self.stream.read(&mut [0; 2048], |bytes| {
                self.received.extend_from_slice(bytes);
                Ok(())
            })?;
            // A broken connection shows on the reading side too, and only after the peer's last words.
            let _ = self.stream.flush();
            if !progressed {
                return Ok(None);
            }
        }
    }

    pub fn receive<T: DeserializeOwned>(&mut self, deadline: Instant) -> io::Result<T> {
        loop {
            if let Some(note) = self.poll()? {
                return Ok(note);
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "no answer before the set-up deadline"));
            };
            let mut set = PollSet::default();
            self.watch(&mut set);
            set.wait(left);
        }
    }

    fn take_note<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((length, rest)) = self.received.split_first_chunk() else { return Ok(None) };
        let length = usize::from(u16::from_le_bytes(*length));
        if length > MAX_NOTE_BYTES {
            return Err(violation("a control note is too long"));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let note = postcard::from_bytes(body).map_err(|_| violation("a control note is malformed"))?;
        self.received.drain(..2 + length);
        Ok(Some(note))
    }
}
