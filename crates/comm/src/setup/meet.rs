//! Opening two authenticated connections to every peer. A rank dials the ranks below it and accepts those above.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};
use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::os::PollSet;
use crate::stream::TlsStream;
use crate::wiring::Wiring;
use crate::{Error, GroupConfig, MAX_RANKS, interface, is_wrong_key, tls_server_name};

const PROTOCOL_VERSION: u32 = 4;

/// Unfinished handshakes kept at once. Beyond this the oldest is dropped; if it was a rank's, that rank dials again.
const MAX_HANDSHAKES: usize = 2 * MAX_RANKS;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// The two connections to one peer.
pub(super) struct Pair {
    pub peer: usize,
    pub control: Control,
    pub data: Control,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Purpose {
    Control,
    Data,
}

/// The first note in each direction of each connection.
#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    epoch: u64,
    size: usize,
    masking: bool,
    wiring: u64,
    from: usize,
    to: usize,
    purpose: Purpose,
}

impl Hello {
    fn new(config: &GroupConfig, to: usize, purpose: Purpose) -> Self {
        let GroupConfig { epoch, masking, rank: from, .. } = *config;
        let wiring = Wiring::new(config).digest();
        Self { version: PROTOCOL_VERSION, epoch, size: config.size(), masking, wiring, from, to, purpose }
    }

    /// How the sender's idea of the group differs from ours, given the ranks that it may be.
    fn difference(&self, config: &GroupConfig, senders: Range<usize>) -> Option<String> {
        Some(if self.version != PROTOCOL_VERSION {
            format!("it speaks protocol {}, not {PROTOCOL_VERSION}", self.version)
        } else if self.epoch != config.epoch {
            format!("its epoch is {}, not {}", self.epoch, config.epoch)
        } else if self.size != config.size() {
            format!("it counts {} ranks, not {}", self.size, config.size())
        } else if self.masking != config.masking {
            format!("it has masking {}", if self.masking { "on" } else { "off" })
        } else if self.wiring != Wiring::new(config).digest() {
            "it takes other pairs of ranks for neighbours".into()
        } else if self.to != config.rank || !senders.contains(&self.from) {
            format!("it calls itself rank {} and this one rank {}", self.from, self.to)
        } else {
            return None;
        })
    }
}

/// The connections to all peers, in rank order.
pub(super) fn everyone(listeners: &[TcpListener], config: &GroupConfig, deadline: Instant) -> Result<Vec<Pair>, Error> {
    let dial_failed = AtomicBool::new(false);
    thread::scope(|scope| {
        let dial_all = || {
            let pairs = dial_each(0..config.rank, config, deadline);
            dial_failed.store(pairs.is_err(), Ordering::Relaxed);
            pairs
        };
        let dialer = thread::Builder::new().spawn_scoped(scope, dial_all).map_err(Error::system("start a thread"))?;
        let above = accept_each(config.rank + 1..config.size(), listeners, config, deadline, &dial_failed);
        // A rank that cannot be dialled also holds up the ranks above, so its error comes first.
        let mut pairs = dialer.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        pairs.extend(above?);
        Ok(pairs)
    })
}

pub(super) fn dial_each(
    peers: impl Iterator<Item = usize>,
    config: &GroupConfig,
    deadline: Instant,
) -> Result<Vec<Pair>, Error> {
    let client = config.key.tls_client()?;
    let pair = |peer| {
        let dial = |purpose| dial(config, &client, peer, purpose, deadline);
        Ok(Pair { peer, control: dial(Purpose::Control)?, data: dial(Purpose::Data)? })
    };
    peers.map(pair).collect()
}

pub(super) fn accept_each(
    peers: Range<usize>,
    listeners: &[TcpListener],
    config: &GroupConfig,
    deadline: Instant,
    give_up: &AtomicBool,
) -> Result<Vec<Pair>, Error> {
    Reception::new(config, peers, config.key.tls_server()?).run(listeners, deadline, give_up)
}

fn dial(
    config: &GroupConfig,
    tls: &Arc<ClientConfig>,
    peer: usize,
    purpose: Purpose,
    deadline: Instant,
) -> Result<Control, Error> {
    let address = config.addresses[peer];
    loop {
        let cause = match greet(config, tls, &Hello::new(config, peer, purpose), deadline) {
            Ok((control, answer)) => {
                return match answer.difference(config, peer..peer + 1) {
                    None => Ok(control),
                    Some(difference) => Err(Error::WrongGroup { peer: config.name(peer), difference }),
                };
            }
            Err(cause) if is_wrong_key(&cause) => return Err(Error::WrongKey { peer: config.name(peer) }),
            Err(cause) => cause,
        };
        // A port is known only once it is bound, so a refusal means that the rank is gone, not that it is late.
        let is_final = matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData);
        if is_final || Instant::now() + RETRY_PAUSE >= deadline {
            return Err(Error::Unreachable { peer: config.name(peer), address, cause });
        }
        thread::sleep(RETRY_PAUSE);
    }
}

fn greet(
    config: &GroupConfig,
    tls: &Arc<ClientConfig>,
    hello: &Hello,
    deadline: Instant,
) -> io::Result<(Control, Hello)> {
    let patience = deadline.saturating_duration_since(Instant::now()).max(RETRY_PAUSE);
    let socket =
        interface::connect(config.addresses[hello.to], config.interfaces.get(hello.to).copied().flatten(), patience)?;
    let session = ClientConnection::new(tls.clone(), tls_server_name()).map_err(io::Error::other)?;
    let mut control = Control::new(TlsStream::new(socket, session)?);
    control.send(hello)?;
    let answer = control.receive(deadline)?;
    Ok((control, answer))
}

/// Runs all incoming handshakes side by side, so that none can hold up another.
struct Reception<'a> {
    config: &'a GroupConfig,
    peers: Range<usize>,
    tls: Arc<ServerConfig>,
    handshakes: VecDeque<Control>,
    /// By rank and purpose.
    admitted: Vec<[Option<Control>; 2]>,
    turned_away: Option<String>,
}

impl<'a> Reception<'a> {
    fn new(config: &'a GroupConfig, peers: Range<usize>, tls: Arc<ServerConfig>) -> Self {
        let admitted = (0..config.size()).map(|_| [None, None]).collect();
        Self { config, peers, tls, handshakes: VecDeque::new(), admitted, turned_away: None }
    }

    fn run(mut self, listeners: &[TcpListener], deadline: Instant, give_up: &AtomicBool) -> Result<Vec<Pair>, Error> {
        let mut set = PollSet::default();
        while let Some(missing) = self.first_missing() {
            if Instant::now() >= deadline || give_up.load(Ordering::Relaxed) {
                let (peer, waited) = (self.config.name(missing), self.config.connect_timeout);
                return Err(Error::NeverConnected { peer, waited, turned_away: self.turned_away });
            }
            set.clear();
            self.handshakes.iter().for_each(|control| control.watch(&mut set));
            listeners.iter().for_each(|listener| set.add(listener.as_raw_fd(), true, false));
            set.wait(RETRY_PAUSE);
            for (control, ready) in std::mem::take(&mut self.handshakes).into_iter().zip(set.ready()) {
                if ready { self.advance(control) } else { self.handshakes.push_back(control) }
            }
            listeners.iter().try_for_each(|listener| self.accept(listener))?;
        }
        let pair = |(peer, [control, data]): (_, [_; 2])| Some(Pair { peer, control: control?, data: data? });
        Ok(self.admitted.into_iter().enumerate().filter_map(pair).collect())
    }

    fn first_missing(&self) -> Option<usize> {
        self.peers.clone().find(|&peer| self.admitted[peer].iter().any(Option::is_none))
    }

    fn accept(&mut self, listener: &TcpListener) -> Result<(), Error> {
        match listener.accept() {
            Ok((socket, _)) => {
                if self.handshakes.len() == MAX_HANDSHAKES {
                    self.handshakes.pop_front();
                }
                // This fails only for a connection that is already closed.
                let stream = TlsStream::new(socket, ServerConnection::new(self.tls.clone())?);
                self.handshakes.extend(stream.map(Control::new));
            }
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                self.handshakes.pop_front().ok_or(Error::System { action: "accept a connection", cause })?;
            }
            // Nobody is waiting, or the error belongs to that one connection.
            Err(_) => {}
        }
        Ok(())
    }

    fn advance(&mut self, mut control: Control) {
        match control.poll::<Hello>() {
            Ok(None) => self.handshakes.push_back(control),
            Ok(Some(hello)) => {
                // A rank of another group is answered too, so that it can say what differs.
                let answered = control.send(&Hello::new(self.config, hello.from, hello.purpose));
                match hello.difference(self.config, self.peers.clone()) {
                    None if answered.is_ok() => self.admitted[hello.from][hello.purpose as usize] = Some(control),
                    None => {}
                    difference => self.turned_away = difference,
                }
            }
            Err(error) if is_wrong_key(&error) => self.turned_away = Some("it has a different cluster key".into()),
            Err(_) => {}
        }
    }
}
