//! Masked ranks, and their way back into a running group.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::endpoint::Endpoint;
use crate::error::known_rank;
use crate::hosts::Hosts;
use crate::ranks::{self, bit, has};
use crate::{ClusterKey, Error, Group, GroupConfig, Listener, Transport, setup};

/// How a group was connected.
pub(crate) struct Origin {
    pub config: GroupConfig,
    pub listen_ip: IpAddr,
}

/// One survivor's readiness to take a rank back.
pub struct Invitation {
    rank: usize,
    survivors: u64,
    last_session: u64,
    listener: Listener,
    bytes: Vec<u8>,
}

impl Invitation {
    /// What the invited rank passes to [`Group::rejoin`]. It holds the cluster key.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invitation").field("rank", &self.rank).finish_non_exhaustive()
    }
}

/// What each survivor adds to an invitation.
#[derive(Serialize, Deserialize)]
struct Offer {
    invited: usize,
    address: SocketAddr,
    last_session: u64,
}

/// All that a process needs to take a rank's place.
#[derive(Serialize, Deserialize)]
struct Ticket {
    rank: usize,
    survivors: u64,
    last_session: u64,
    addresses: Vec<SocketAddr>,
    neighbours: Vec<u64>,
    pairs: Option<Vec<[usize; 2]>>,
    key: ClusterKey,
    epoch: u64,
    transport: Option<Transport>,
    names: Vec<String>,
    hosts: Vec<usize>,
    deadlines: [Duration; 3],
}

impl Group {
    /// Which ranks dispatches, combines and fetches leave out. None, unless the group masks its losses.
    pub fn masked(&self) -> Vec<bool> {
        let masked = self.service.inspect(Endpoint::masked);
        (0..self.size()).map(|rank| has(masked, rank)).collect()
    }

    /// The ranks that are not masked, to run collectives [`among`](Self::among).
    pub fn survivors(&self) -> Vec<usize> {
        let masked = self.service.inspect(Endpoint::masked);
        (0..self.size()).filter(|&rank| !has(masked, rank)).collect()
    }

    /// Why `rank` is masked, if it is.
    pub fn mask_reason(&self, rank: usize) -> Option<String> {
        self.service.inspect(|endpoint| {
            (rank < self.size() && has(endpoint.masked(), rank)).then(|| {
                if has(endpoint.gone(), rank) {
                    endpoint.absence(rank).to_string()
                } else {
                    format!("{} was masked on request", endpoint.name(rank))
                }
            })
        })
    }

    /// Masks a rank or takes such a mask back, on this rank only. The link stays up. A rank never masks itself.
    pub fn set_masked(&mut self, rank: usize, masked: bool) -> Result<(), Error> {
        if rank == self.rank {
            return Ok(());
        }
        self.origin_for(rank)?;
        let mut endpoint = self.service.turn();
        if !masked && has(endpoint.gone(), rank) {
            return Err(Error::MustRejoin { peer: endpoint.name(rank) });
        }
        endpoint.set_aside(rank, masked);
        Ok(())
    }

    /// Takes back every [`set_masked`](Self::set_masked). Lost ranks stay masked.
    pub fn clear_masks(&mut self) {
        let mut endpoint = self.service.turn();
        (0..self.size()).filter(|&rank| rank != self.rank).for_each(|rank| endpoint.set_aside(rank, false));
    }

    /// Prepares for a new process in the place of a masked rank. All survivors call it, and may then work on.
    pub fn invite(&mut self, rank: usize) -> Result<Invitation, Error> {
        let Origin { config, listen_ip } = self.origin_for(rank)?;
        let (mut config, survivors) = (config.clone(), self.survivors());
        if survivors.contains(&rank) {
            return Err(Error::NotMasked { peer: config.name(rank) });
        }
        let listener = Listener::bind(*listen_ip)?;
        let address = SocketAddr::new(config.addresses[self.rank].ip(), listener.port());
        let mut last_session = self.service.inspect(|endpoint| endpoint.last_session(rank));
        let offer = postcard::to_stdvec(&Offer { invited: rank, address, last_session }).expect("plain data");
        for (&survivor, offer) in survivors.iter().zip(self.among(&survivors)?.all_gather(&offer)?) {
            let offer = postcard::from_bytes::<Offer>(&offer).ok().filter(|offer| offer.invited == rank);
            let offer = offer.ok_or(Error::CollectiveMismatch { peer: config.name(survivor), operation: "invite" })?;
            config.addresses[survivor] = offer.address;
            last_session = last_session.max(offer.last_session);
        }
        let survivors = ranks::set(survivors);
        let GroupConfig { addresses, key, epoch, transport, names, hosts, neighbours: pairs, .. } = config;
        let (neighbours, deadlines) =
            (self.hosts.neighbours(), [config.connect_timeout, config.timeout, config.silence]);
        let ticket = Ticket {
            rank,
            survivors,
            last_session,
            addresses,
            neighbours,
            pairs,
            key,
            epoch,
            transport,
            names,
            hosts,
            deadlines,
        };
        let bytes = postcard::to_stdvec(&ticket).expect("plain data");
        Ok(Invitation { rank, survivors, last_session, listener, bytes })
    }

    /// Waits for the invited rank and unmasks it. All survivors call it at the same point among their other calls.
    ///
    /// If the rank does not come within `connect_timeout`, it stays masked and the group still works.
    pub fn admit(&mut self, invitation: Invitation) -> Result<(), Error> {
        let Invitation { rank, survivors, last_session, listener, .. } = invitation;
        self.check()?;
        let config = &self.origin_for(rank)?.config;
        if ranks::set(self.survivors()) != survivors
            || self.service.inspect(|endpoint| endpoint.last_session(rank)) > last_session
        {
            return Err(Error::StaleInvitation { rank });
        }
        for connection in setup::admit(listener, rank, config)? {
            self.links.retain(|link| link.peer != rank);
            self.links.insert(self.links.partition_point(|link| link.peer < rank), connection.info.clone());
            self.service.turn().admit(connection, last_session);
        }
        self.service.wake();
        Ok(())
    }

    /// Takes the place that an [`Invitation`] names. The survivors must call `admit` within `connect_timeout`.
    pub fn rejoin(invitation: &[u8]) -> Result<Self, Error> {
        let ticket: Ticket = postcard::from_bytes(invitation).map_err(|_| Error::BadInvitation)?;
        let mut config = GroupConfig::new(ticket.rank, ticket.addresses, ticket.key, ticket.epoch);
        (config.transport, config.names, config.hosts) = (ticket.transport, ticket.names, ticket.hosts);
        [config.connect_timeout, config.timeout, config.silence] = ticket.deadlines;
        (config.masking, config.neighbours) = (true, ticket.pairs);
        config.validate().map_err(|_| Error::BadInvitation)?;
        let others = ranks::set(0..config.size()) & !bit(config.rank);
        if ticket.neighbours.len() != config.size() || ticket.survivors == 0 || ticket.survivors & !others != 0 {
            return Err(Error::BadInvitation);
        }

        let connections = setup::rejoin(ticket.survivors, &config)?;
        let listen_ip = connections[0].control.local_ip().map_err(Error::system("read a socket's address"))?;
        config.addresses[config.rank].set_ip(listen_ip);
        let links = connections.iter().map(|connection| connection.info.clone()).collect();
        let mut endpoint = Endpoint::new(&config, connections);
        endpoint.number_after(ticket.last_session);
        Self::start(Origin { config, listen_ip }, links, Hosts::from_neighbours(&ticket.neighbours), endpoint)
    }

    fn origin_for(&self, rank: usize) -> Result<&Origin, Error> {
        known_rank(rank, self.size())?;
        self.origin.as_ref().ok_or(Error::MaskingOff)
    }
}
