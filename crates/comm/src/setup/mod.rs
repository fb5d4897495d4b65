//! From a list of addresses to a proven link with every peer.

mod meet;
mod negotiate;
mod rdma;

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::num::NonZeroU32;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use crate::control::Control;
use crate::link::Link;
use crate::{Error, GroupConfig, LinkInfo, listen_on_interface, ranks};

/// Where a rank accepts its peers. Bind it first, so that its port can be told to them.
#[derive(Debug)]
pub struct Listener {
    /// One for every interface, then any for single ones.
    sockets: Vec<TcpListener>,
    address: SocketAddr,
}

impl Listener {
    /// Listens on a free port of `ip`.
    pub fn bind(ip: IpAddr) -> Result<Self, Error> {
        let bind = || {
            let socket = TcpListener::bind((ip, 0))?;
            socket.set_nonblocking(true)?;
            Ok(Self { address: socket.local_addr()?, sockets: vec![socket] })
        };
        bind().map_err(|cause| Error::Bind { ip, cause })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    pub(crate) fn ip(&self) -> IpAddr {
        self.address.ip()
    }

    /// Answers callers on this interface through it, even where the routing table prefers another.
    pub fn add_interface(&mut self, interface: NonZeroU32) -> Result<(), Error> {
        let twin = listen_on_interface(&self.sockets[0], interface);
        self.sockets.extend(twin.map_err(|cause| Error::Bind { ip: self.address.ip(), cause })?);
        Ok(())
    }
}

/// Everything that joins this rank to one peer.
pub(crate) struct Connection {
    pub control: Control,
    pub link: Box<dyn Link>,
    pub info: LinkInfo,
    /// The ranks that the peer shares memory with, one bit each.
    pub neighbours: u64,
}

/// Connects to every peer, and returns them in rank order once each of them has all of its own links.
pub(crate) fn connect(listener: Listener, config: &GroupConfig) -> Result<Vec<Connection>, Error> {
    let deadline = deadline(config);
    let pairs = meet::everyone(&listener.sockets, config, deadline)?;
    drop(listener);
    negotiate::links(pairs, config.rank, config, deadline)
}

/// Connects to `peers`, which belong to a running group and each call [`admit`].
pub(crate) fn rejoin(peers: u64, config: &GroupConfig) -> Result<Vec<Connection>, Error> {
    let deadline = deadline(config);
    let pairs = meet::dial_each(ranks::each(peers), config, deadline)?;
    negotiate::links(pairs, peers.count_ones() as usize, config, deadline)
}

/// Connects to the one rank that calls [`rejoin`].
pub(crate) fn admit(listener: Listener, rank: usize, config: &GroupConfig) -> Result<Vec<Connection>, Error> {
    let deadline = deadline(config);
    let pairs = meet::accept_each(rank..rank + 1, &listener.sockets, config, deadline, &AtomicBool::new(false))?;
    drop(listener);
    negotiate::links(pairs, 0, config, deadline)
}

fn deadline(config: &GroupConfig) -> Instant {
    // `Instant` cannot hold `Duration::MAX`.
    Instant::now() + config.connect_timeout.min(Duration::from_secs(u32::MAX.into()))
}
