//! What a rank must know to join a group.

use std::env;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use crate::error::known_rank;
use crate::{ClusterKey, Error, RankName, Transport};

/// The most ranks in one group.
pub const MAX_RANKS: usize = 64;

/// The largest single message, and the largest part that one rank gives another in a collective.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const TIMEOUT: Duration = Duration::from_secs(600);
pub(crate) const SILENCE: Duration = Duration::from_secs(10);

/// One rank's view of the group that it is about to join.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupConfig {
    /// This rank's index in `addresses`.
    pub rank: usize,
    /// Every rank's listener, as this rank reaches it.
    pub addresses: Vec<SocketAddr>,
    /// For each rank, the index of the interface to dial it through, if routes do not say. May be empty.
    pub interfaces: Vec<Option<NonZeroU32>>,
    /// The secret that all ranks share.
    pub key: ClusterKey,
    /// Tells this group from earlier and later ones with the same key. Ranks of different epochs never link.
    pub epoch: u64,
    /// `None` gives each pair the best transport that passes a test exchange. `Some` is obeyed or refused.
    pub transport: Option<Transport>,
    /// The pairs of ranks that carry tensors; `None` is all. Only they try RDMA or are held to `transport`, and teams
    /// that form a chain or a ring of them use no other pair. Use the same value on every rank.
    pub neighbours: Option<Vec<[usize; 2]>>,
    /// The RDMA devices that this rank may use; `None` is all. The default is the list in `PYROSOME_RDMA_DEVICES`.
    pub rdma_devices: Option<Vec<String>>,
    /// The node of each rank, for error messages. May be empty.
    pub names: Vec<String>,
    /// A number for each rank's host, to keep ranks that could share memory from doing so. May be empty.
    pub hosts: Vec<usize>,
    /// Whether a lost rank is masked, where it would otherwise fail the group. Use the same value on every rank.
    pub masking: bool,
    /// The deadline of the whole set-up.
    pub connect_timeout: Duration,
    /// The deadline of one wait on a live peer.
    pub timeout: Duration,
    /// A peer that gives no sign of life for this long is lost. Use the same value on every rank.
    pub silence: Duration,
}

impl GroupConfig {
    /// A configuration with automatic transports and the default deadlines.
    pub fn new(rank: usize, addresses: Vec<SocketAddr>, key: ClusterKey, epoch: u64) -> Self {
        Self {
            rank,
            addresses,
            interfaces: Vec::new(),
            key,
            epoch,
            transport: None,
            neighbours: None,
            rdma_devices: env::var("PYROSOME_RDMA_DEVICES").ok().and_then(|list| device_names(&list)),
            names: Vec::new(),
            hosts: Vec::new(),
            masking: false,
            connect_timeout: CONNECT_TIMEOUT,
            timeout: TIMEOUT,
            silence: SILENCE,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.addresses.len()
    }

    pub(crate) fn name(&self, rank: usize) -> RankName {
        RankName { rank, node: self.names.get(rank).filter(|name| !name.is_empty()).cloned() }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let size = self.size();
        check_place(self.rank, size)?;
        for &[first, second] in self.neighbours.iter().flatten() {
            known_rank(first.max(second), size)?;
            if first == second {
                return Err(Error::OwnRank { rank: first });
            }
        }
        [("connect_timeout", self.connect_timeout), ("timeout", self.timeout), ("silence", self.silence)]
            .into_iter()
            .find(|(_, duration)| duration.is_zero())
            .map_or(Ok(()), |(setting, _)| Err(Error::ZeroDeadline { setting }))
    }
}

pub(crate) fn check_place(rank: usize, size: usize) -> Result<(), Error> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::GroupSize { size });
    }
    known_rank(rank, size)
}

fn device_names(list: &str) -> Option<Vec<String>> {
    let names: Vec<_> = list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect();
    (!names.is_empty()).then_some(names)
}
