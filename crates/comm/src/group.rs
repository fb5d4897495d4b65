//! A rank's handle on its group.

use std::fmt;
use std::time::Duration;

use crate::endpoint::Endpoint;
use crate::error::known_rank;
use crate::hosts::Hosts;
use crate::membership::Origin;
use crate::service::Service;
use crate::wiring::Wiring;
use crate::{Error, GroupConfig, LinkInfo, Listener, MAX_RANKS, RankName, Team, Traffic, setup};

static ALL_RANKS: [usize; MAX_RANKS] = {
    let mut ranks = [0; MAX_RANKS];
    let mut rank = 0;
    while rank < MAX_RANKS {
        ranks[rank] = rank;
        rank += 1;
    }
    ranks
};

/// One rank's links to all the others.
///
/// A lost rank or a passed deadline fails the whole group for good, unless the group masks its losses. Dropping a
/// group is an orderly exit: it delivers what was sent, and is an error only for ranks that then need this one.
pub struct Group {
    pub(crate) rank: usize,
    pub(crate) links: Vec<LinkInfo>,
    pub(crate) hosts: Hosts,
    pub(crate) wiring: Wiring,
    /// Kept by a group that masks its losses, to let ranks back in.
    pub(crate) origin: Option<Origin>,
    pub(crate) service: Service,
}

impl Group {
    /// Links this rank to every other. All ranks must call it within `connect_timeout` of each other.
    pub fn connect(listener: Listener, config: GroupConfig) -> Result<Self, Error> {
        config.validate()?;
        if config.size() == 1 {
            return Ok(Self::solo());
        }
        let listen_ip = listener.ip();
        let connections = setup::connect(listener, &config)?;
        let links = connections.iter().map(|connection| connection.info.clone()).collect();
        let hosts = Hosts::found_by(config.rank, &connections);
        let endpoint = Endpoint::new(&config, connections);
        Self::start(Origin { config, listen_ip }, links, hosts, endpoint)
    }

    pub(crate) fn start(origin: Origin, links: Vec<LinkInfo>, hosts: Hosts, endpoint: Endpoint) -> Result<Self, Error> {
        Ok(Self {
            rank: origin.config.rank,
            links,
            hosts,
            wiring: Wiring::new(&origin.config),
            service: Service::start(endpoint)?,
            origin: origin.config.masking.then_some(origin),
        })
    }

    /// A group of one rank, with no sockets and no thread.
    pub fn solo() -> Self {
        Self {
            rank: 0,
            links: Vec::new(),
            hosts: Hosts::apart(1),
            wiring: Wiring::default(),
            origin: None,
            service: Service::solo(),
        }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.hosts.ranks()
    }

    /// The transport to each peer, in rank order.
    pub fn links(&self) -> Vec<LinkInfo> {
        self.links.clone()
    }

    /// What this rank has sent so far.
    pub fn traffic(&self) -> Traffic {
        self.service.inspect(Endpoint::traffic)
    }

    /// The bytes of [`traffic`](Self::traffic) by the rank that they went to.
    pub fn bytes_sent(&self) -> Vec<u64> {
        self.service.inspect(Endpoint::bytes_sent)
    }

    /// How long dispatches, combines and fetches have waited for each rank so far.
    pub fn waited(&self) -> Vec<Duration> {
        self.service.inspect(Endpoint::waited)
    }

    /// The host of each rank, counted from 0. A host is a set of ranks that all share memory with each other.
    pub fn hosts(&self) -> Vec<usize> {
        self.hosts.numbers()
    }

    /// Replaces the deadline of one wait on a live peer.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        if timeout.is_zero() {
            return Err(Error::ZeroDeadline { setting: "timeout" });
        }
        self.service.turn().set_timeout(timeout);
        if let Some(origin) = &mut self.origin {
            origin.config.timeout = timeout;
        }
        Ok(())
    }

    /// Asks `wants_to_stop` every 50 ms of a wait, on the waiting thread. If it does, this rank fails with
    /// [`Error::Interrupted`] and is lost to the others. Heartbeats pause while it runs.
    pub fn set_interrupt(&mut self, wants_to_stop: impl Fn() -> bool + Send + 'static) {
        self.service.turn().set_interrupt(Box::new(wants_to_stop));
    }

    /// Fails if the group has failed. An orderly exit is no failure. Makes no system call.
    pub fn check(&self) -> Result<(), Error> {
        self.service.inspect(Endpoint::health)
    }

    /// Returns once the message is handed over or queued; the queue drains while the caller does other things.
    /// Messages to one rank with one tag arrive in order.
    pub fn send(&mut self, to: usize, tag: u16, bytes: &[u8]) -> Result<(), Error> {
        self.service.turn().send(to, tag, bytes)
    }

    /// The next message from `from` with `tag`, waiting up to the group's timeout.
    pub fn receive(&mut self, from: usize, tag: u16) -> Result<Vec<u8>, Error> {
        self.service.turn().receive(from, tag)
    }

    /// The next message, or `None` if none comes within `wait`, which does the group no harm. Zero only polls.
    pub fn receive_within(&mut self, from: usize, tag: u16, wait: Duration) -> Result<Option<Vec<u8>>, Error> {
        self.service.turn().receive_within(from, tag, wait)
    }

    /// Receives without allocating. A message of another length than `out` is consumed and reported.
    pub fn receive_into(&mut self, from: usize, tag: u16, out: &mut [u8]) -> Result<(), Error> {
        self.service.turn().receive_into(from, tag, out)
    }

    /// The team of all ranks.
    pub fn all(&mut self) -> Team<'_> {
        Team::new(&self.service, &self.wiring, &ALL_RANKS[..self.size()], self.rank)
    }

    /// The team of `ranks`, which must include this one. Every member must list them in the same order.
    pub fn among<'a>(&'a mut self, ranks: &'a [usize]) -> Result<Team<'a>, Error> {
        let mut listed = [false; MAX_RANKS];
        for &rank in ranks {
            known_rank(rank, self.size())?;
            if std::mem::replace(&mut listed[rank], true) {
                return Err(Error::RepeatedRank { rank });
            }
        }
        let position = ranks.iter().position(|&rank| rank == self.rank).ok_or(Error::NotInTeam { rank: self.rank })?;
        Ok(Team::new(&self.service, &self.wiring, ranks, position))
    }

    pub(crate) fn name(&self, rank: usize) -> RankName {
        self.service.inspect(|endpoint| endpoint.name(rank))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank).field("links", &self.links).finish_non_exhaustive()
    }
}
