//! Everything that can go wrong, each with its cause and its fix.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fmt, io};

use crate::{MAX_MESSAGE_BYTES, MAX_RANKS, Transport};

/// A rank as errors show it: `rank 1 (node b)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankName {
    pub rank: usize,
    pub node: Option<String>,
}

impl fmt::Display for RankName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.node {
            Some(node) => write!(f, "rank {} (node {node})", self.rank),
            None => write!(f, "rank {}", self.rank),
        }
    }
}

/// A failure of a key, of set-up or of an operation on a group.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("a cluster key is 64 hexadecimal digits, but this one has {found} characters; copy the whole key")]
    KeyLength { found: usize },
    #[error("character {position} of the cluster key is not a hexadecimal digit; copy the key again")]
    KeyDigit { position: usize },
    #[error("the operating system gave no random numbers; check that the process may call getrandom")]
    NoRandomness,
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("cannot derive a certificate from the cluster key: {0}")]
    Certificate(#[from] rcgen::Error),

    #[error("a group has 1 to {MAX_RANKS} ranks, not {size}")]
    GroupSize { size: usize },
    #[error("{setting} is zero; give it a positive duration")]
    ZeroDeadline { setting: &'static str },
    #[error("cannot listen on {ip}: {cause}; use an address of this host")]
    Bind { ip: IpAddr, cause: io::Error },
    #[error("cannot {action}: {cause}; check this process's limits (ulimit -a)")]
    System { action: &'static str, cause: io::Error },
    #[error("cannot reach {peer} at {address}: {cause}; check that it runs and that no firewall blocks the port")]
    Unreachable { peer: RankName, address: SocketAddr, cause: io::Error },
    #[error(
        "{peer} did not connect within {waited:?}{}; check that it runs and can reach this host",
        turned_away.as_ref().map(|reason| format!(" (a connection was turned away: {reason})")).unwrap_or_default()
    )]
    NeverConnected { peer: RankName, waited: Duration, turned_away: Option<String> },
    #[error("{peer} has a different cluster key; give every node the same key")]
    WrongKey { peer: RankName },
    #[error("{peer} belongs to another group: {difference}; start all ranks with the same epoch, addresses and build")]
    WrongGroup { peer: RankName, difference: String },
    #[error("set-up with {peer} broke off: {cause}; see that rank's log")]
    SetupInterrupted { peer: RankName, cause: io::Error },
    #[error("{first} and {second} cannot use {transport}: {reason}; let the transport be chosen automatically")]
    TransportRefused { first: RankName, second: RankName, transport: Transport, reason: String },

    #[error("{value:?} in {source_name} is not a transport; use auto, shm, tcp or rdma")]
    UnknownTransport { source_name: &'static str, value: String },
    #[error("{variable}={value} matches no interface that is up; this host has {available}")]
    NoSuchInterface { variable: &'static str, value: String, available: String },
    #[error("some ranks are on another host, but no network interface but loopback is up; connect this host")]
    NoNetwork,
    #[error("the ranks could not find each other: {detail}")]
    Bootstrap { detail: String },
    #[error("these bytes are no invitation of this build; pass on exactly what a surviving rank was given")]
    BadInvitation,
    #[error("the group has changed since rank {rank} was invited; invite it again")]
    StaleInvitation { rank: usize },

    #[error("this rank was interrupted while it waited; connect a new group")]
    Interrupted,
    #[error("{peer} was interrupted while it waited; connect a new group")]
    PeerInterrupted { peer: RankName },
    #[error("{peer} died or was cut off: its connection closed without a goodbye; see that rank's log")]
    Dead { peer: RankName },
    #[error("{peer} gave no sign of life for {silence:?}; check whether it is suspended, asleep or unplugged")]
    Silent { peer: RankName, silence: Duration },
    #[error("{peer} is alive but did not answer within {timeout:?}; see what it is doing, or raise the timeout")]
    Timeout { peer: RankName, timeout: Duration },
    #[error("the link with {peer} failed: {detail}; check the network and that both ranks run the same build")]
    LinkFailed { peer: RankName, detail: String },
    #[error("{peer} reports that the group gave up on this rank, which {reason}; connect a new group")]
    Expelled { peer: RankName, reason: String },
    #[error("{peer} has left the group while this rank still needs it; see that rank's log")]
    Left { peer: RankName },
    #[error("{bytes} bytes from {peer} lie unread under other tags, so nothing more can arrive; receive those first")]
    InboxFull { peer: RankName, bytes: usize },

    #[error("there is no rank {rank} in a group of {size}")]
    NoSuchRank { rank: usize, size: usize },
    #[error("rank {rank} cannot send to or receive from itself")]
    OwnRank { rank: usize },
    #[error("a team lists rank {rank} twice")]
    RepeatedRank { rank: usize },
    #[error("rank {rank} is not in the team; a team must include its caller and the root of a broadcast")]
    NotInTeam { rank: usize },
    #[error("a team of {members} ranks needs one part for each, not {parts}")]
    PartCount { parts: usize, members: usize },
    #[error("the counts must add up to the {values} values given")]
    CountsSum { values: usize },
    #[error("a message of {bytes} bytes is over the limit of {MAX_MESSAGE_BYTES}; send it in pieces")]
    TooLarge { bytes: usize },
    #[error("{peer} sent {found} bytes where {expected} were expected; both ranks must agree on the length")]
    LengthMismatch { peer: RankName, expected: usize, found: usize },
    #[error("{peer} did not match this rank's {operation}; all members need the same collective, team and lengths")]
    CollectiveMismatch { peer: RankName, operation: &'static str },

    #[error("{peer} gave up this call: {reason}")]
    Refused { peer: RankName, reason: String },
    #[error("{peer} and this rank differ in {difference}; every rank must make the same call")]
    Disagreement { peer: RankName, difference: String },
    #[error("token {token} names expert {expert}, but the experts are 0 to {}; use -1 for none", experts - 1)]
    NoSuchExpert { token: usize, expert: i64, experts: usize },
    #[error("{tokens} tokens are more than the {max_tokens} that a rank has slots for; send fewer, or raise the cap")]
    TooManyTokens { tokens: usize, max_tokens: usize },
    #[error("there is no row {row} among the {rows} of layer {layer}; use -1 for none")]
    NoSuchRow { layer: usize, row: i64, rows: usize },
    #[error("there is no layer {layer} among {layers}")]
    NoSuchLayer { layer: usize, layers: usize },
    #[error("{setting} is {value}; it must be from {least} to {most}")]
    OutOfRange { setting: &'static str, value: usize, least: usize, most: usize },
    #[error("the length of {buffer} is {found} where {needed} is needed")]
    WrongLength { buffer: &'static str, found: usize, needed: usize },
    #[error("{what} is {found}, which is no multiple of {unit}")]
    NotMultiple { what: &'static str, found: usize, unit: usize },
    #[error("{wanted} needs a dispatch with {needs}")]
    WrongDispatch { wanted: &'static str, needs: &'static str },
    #[error("this {what} belongs to another group; make a new one on this group")]
    OtherGroup { what: &'static str },
    #[error("this call has failed already; start a new one")]
    CallOver,
    #[error("this group fails when it loses a rank; connect it with masking on")]
    MaskingOff,
    #[error("{peer} is lost, so its mask stays until it rejoins; invite it")]
    MustRejoin { peer: RankName },
    #[error("{peer} is still in the group; only a masked rank can be invited")]
    NotMasked { peer: RankName },
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// This rank's arguments or settings are wrong. The group still works.
    Input,
    /// Another rank's arguments are wrong, or differ from this one's. The group still works.
    Refused,
    Timeout,
    PeerLost,
    Interrupted,
    /// The ranks could not be connected.
    Setup,
    /// The operating system denied something.
    System,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::KeyLength { .. }
            | Self::KeyDigit { .. }
            | Self::GroupSize { .. }
            | Self::ZeroDeadline { .. }
            | Self::UnknownTransport { .. }
            | Self::NoSuchInterface { .. }
            | Self::BadInvitation
            | Self::StaleInvitation { .. }
            | Self::NoSuchRank { .. }
            | Self::OwnRank { .. }
            | Self::RepeatedRank { .. }
            | Self::NotInTeam { .. }
            | Self::PartCount { .. }
            | Self::CountsSum { .. }
            | Self::TooLarge { .. }
            | Self::InboxFull { .. }
            | Self::NoSuchExpert { .. }
            | Self::TooManyTokens { .. }
            | Self::NoSuchRow { .. }
            | Self::NoSuchLayer { .. }
            | Self::OutOfRange { .. }
            | Self::WrongLength { .. }
            | Self::NotMultiple { .. }
            | Self::WrongDispatch { .. }
            | Self::OtherGroup { .. }
            | Self::CallOver
            | Self::MaskingOff
            | Self::MustRejoin { .. }
            | Self::NotMasked { .. } => ErrorKind::Input,
            Self::LengthMismatch { .. }
            | Self::CollectiveMismatch { .. }
            | Self::Refused { .. }
            | Self::Disagreement { .. } => ErrorKind::Refused,
            Self::Timeout { .. } => ErrorKind::Timeout,
            Self::Dead { .. }
            | Self::Silent { .. }
            | Self::LinkFailed { .. }
            | Self::Expelled { .. }
            | Self::Left { .. }
            | Self::PeerInterrupted { .. } => ErrorKind::PeerLost,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::Tls(_)
            | Self::Certificate(_)
            | Self::Bind { .. }
            | Self::Unreachable { .. }
            | Self::NeverConnected { .. }
            | Self::WrongKey { .. }
            | Self::WrongGroup { .. }
            | Self::SetupInterrupted { .. }
            | Self::TransportRefused { .. }
            | Self::NoNetwork
            | Self::Bootstrap { .. } => ErrorKind::Setup,
            Self::NoRandomness | Self::System { .. } => ErrorKind::System,
        }
    }

    /// The other rank that this error is about, if it is about one.
    pub fn peer(&self) -> Option<usize> {
        match self {
            Self::Unreachable { peer, .. }
            | Self::NeverConnected { peer, .. }
            | Self::WrongKey { peer }
            | Self::WrongGroup { peer, .. }
            | Self::SetupInterrupted { peer, .. }
            | Self::Dead { peer }
            | Self::Silent { peer, .. }
            | Self::Timeout { peer, .. }
            | Self::LinkFailed { peer, .. }
            | Self::Expelled { peer, .. }
            | Self::Left { peer }
            | Self::PeerInterrupted { peer }
            | Self::Refused { peer, .. }
            | Self::Disagreement { peer, .. }
            | Self::MustRejoin { peer }
            | Self::NotMasked { peer }
            | Self::InboxFull { peer, .. }
            | Self::LengthMismatch { peer, .. }
            | Self::CollectiveMismatch { peer, .. } => Some(peer.rank),
            _ => None,
        }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}

pub(crate) fn in_range(setting: &'static str, value: usize, least: usize, most: usize) -> Result<(), Error> {
    if (least..=most).contains(&value) { Ok(()) } else { Err(Error::OutOfRange { setting, value, least, most }) }
}

pub(crate) fn known_rank(rank: usize, size: usize) -> Result<(), Error> {
    if rank < size { Ok(()) } else { Err(Error::NoSuchRank { rank, size }) }
}

pub(crate) fn fits_message(bytes: &[u8]) -> Result<(), Error> {
    if bytes.len() <= MAX_MESSAGE_BYTES { Ok(()) } else { Err(Error::TooLarge { bytes: bytes.len() }) }
}

pub(crate) fn exact_length(buffer: &'static str, found: usize, needed: usize) -> Result<(), Error> {
    if found == needed { Ok(()) } else { Err(Error::WrongLength { buffer, found, needed }) }
}

pub(crate) fn least_length(buffer: &'static str, found: usize, needed: usize) -> Result<(), Error> {
    exact_length(buffer, found.min(needed), needed)
}

/// How many times a positive `unit` goes into `found`.
pub(crate) fn whole_units(what: &'static str, found: usize, unit: usize) -> Result<usize, Error> {
    if found.is_multiple_of(unit) { Ok(found / unit) } else { Err(Error::NotMultiple { what, found, unit }) }
}

/// The error for bytes from a peer that break the protocol.
pub(crate) fn violation(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}
