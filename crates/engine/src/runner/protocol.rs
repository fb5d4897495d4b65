//! What a runner and its node say to each other: frames of a little-endian `u32` length and a postcard message.

use crate::{Event, Failure, Figures, GpuSetup, PackedTask, RankConfig, TokenTable};
use pyrosome_comm::{ClusterKey, Transport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;

const MAX_FRAME_BYTES: usize = 64 << 20;

/// The first frame, from the runner's own node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub path: PathBuf,
    pub quantize: Option<String>,
    pub threads: usize,
    pub gpu: Option<GpuSetup>,
    pub draft: Option<DraftSetup>,
    pub key: ClusterKey,
    pub listen: IpAddr,
    /// Those that need a listener of their own.
    pub interfaces: Vec<NonZeroU32>,
}

/// A small model that rank 0 runs whole, to draft tokens.
#[derive(Debug, Serialize, Deserialize)]
pub struct DraftSetup {
    pub path: PathBuf,
    pub quantize: Option<String>,
    pub config: RankConfig,
}

/// The second frame, once every rank of the instance listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    pub rank: usize,
    pub addresses: Vec<SocketAddr>,
    pub interfaces: Vec<Option<NonZeroU32>>,
    pub names: Vec<String>,
    pub epoch: u64,
    pub transport: Option<Transport>,
    /// The pairs of ranks that carry tensors, unless all do.
    pub neighbours: Option<Vec<[usize; 2]>>,
    /// Why RDMA is not to be tried.
    pub no_rdma: Option<String>,
    pub config: RankConfig,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRunner {
    Join(Box<Join>),
    /// Sent once, before the first request with a grammar.
    TokenTable(TokenTable),
    Submit(u64, PackedTask),
    Cancel(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loaded {
    pub weight_bytes: u64,
    /// Those of its weights that lie on its GPU.
    pub gpu_bytes: u64,
    pub read_bytes: u64,
    /// To each other rank: the transport, and why it is not a better one.
    pub links: Vec<(Transport, Option<String>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromRunner {
    Listening {
        port: u16,
        pid: u32,
    },
    Ready(Loaded),
    /// The grammars of these requests are usable.
    Compiled(Vec<u64>),
    Events(Vec<(u64, Result<Event, Failure>)>),
    /// Sent a few times a second while they change, and before `Ready` and the end of an answer.
    Figures(Figures),
    /// By layer and expert: how many tokens have chosen it since the last such message.
    ExpertLoad(Vec<Vec<u32>>),
    /// Sent every second by a thread of its own, so that a busy runner is not taken for a frozen one.
    Alive,
    /// The runner's last words. `secondary` means that it only saw another rank fail.
    Failed {
        message: String,
        secondary: bool,
    },
}

fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

/// A whole frame, with its length.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(invalid)?;
    let header = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX).to_le_bytes();
    body_length(header)?;
    frame[..4].copy_from_slice(&header);
    Ok(frame)
}

pub fn body_length(header: [u8; 4]) -> io::Result<usize> {
    match u32::from_le_bytes(header) as usize {
        length @ ..=MAX_FRAME_BYTES => Ok(length),
        length => Err(invalid(format!("a message of {length} bytes is past the limit of {MAX_FRAME_BYTES}"))),
    }
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body)
        .map_err(|_| invalid("a malformed message; run the same version of Pyrosome on every node"))
}

pub(super) fn read<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<T> {
    let mut header = [0; 4];
    input.read_exact(&mut header)?;
    let mut body = vec![0; body_length(header)?];
    input.read_exact(&mut body)?;
    decode(&body)
}
