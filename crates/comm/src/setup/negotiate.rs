//! Choosing each pair's transport.
//!
//! The rank that was dialled offers a segment. Each side then writes a random token through it and tells the other, over TLS,
//! what it should find. Either side may decline at its turn, with a reason that both keep. Every step is taken for all
//! peers before the next, so no rank waits for one that is waiting for it. Neighbours that cannot share memory then try
//! RDMA.

use std::io;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::meet::Pair;
use super::{Connection, rdma};
use crate::error::violation;
use crate::key::random_bytes;
use crate::link::{Envelope, Link, Segment, SegmentOffer, ShmLink, TcpLink};
use crate::shared::{self, Lender};
use crate::verbs::Outcome;
use crate::wiring::Wiring;
use crate::{Error, GroupConfig, LinkInfo, Transport, ranks};

const APART: &str = "the ranks are on different hosts";

type Token = [u8; 16];

/// A step's result, or the reason for giving up on shared memory.
type Negotiated<T> = Result<T, String>;

/// The best that works for a pair.
struct Choice {
    /// `None` stands for TCP.
    link: Option<Box<dyn Link>>,
    transport: Transport,
    /// Why it is not a better one, or not the one that was asked for.
    reason: Option<String>,
}

/// Two ranks that were told to use a transport and cannot.
#[derive(Serialize, Deserialize)]
struct Refusal {
    ranks: [usize; 2],
    transport: Transport,
    reason: String,
}

/// This rank dialled the first `dialled` of `pairs`.
pub(super) fn links(
    pairs: Vec<Pair>,
    dialled: usize,
    config: &GroupConfig,
    deadline: Instant,
) -> Result<Vec<Connection>, Error> {
    let wiring = Wiring::new(config);
    let begin =
        |pair: Pair| Negotiation { are_neighbours: wiring.joins(config.rank, pair.peer), pair, config, deadline };
    let mut sides: Vec<_> = pairs.into_iter().map(begin).collect();
    let (below, above) = sides.split_at_mut(dialled);

    let mut lender = Lender::new(above.iter().all(|side| side.willing().is_err() || side.pair.control.is_local()));
    let offered = step(above, std::iter::repeat(()), |side, ()| side.offer(&mut lender))?;
    let opened = step(below, std::iter::repeat(()), |side, ()| side.open())?;
    let answered = step(above, offered, Negotiation::answer)?;
    drop(lender);
    let mut outcomes = step(below, opened, Negotiation::confirm)?;
    outcomes.extend(step(above, answered, Negotiation::conclude)?);

    let sharing = sides.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
    let own_neighbours = ranks::set(sharing.map(|(side, _)| side.pair.peer));
    let neighbours = exchange(&mut sides, &own_neighbours)?;

    let tries_rdma = |side: &Negotiation<'_>, outcome: &Negotiated<ShmLink>| side.are_neighbours && outcome.is_err();
    let remaining = sides.iter_mut().zip(&outcomes).enumerate().filter(|(_, (side, shm))| tries_rdma(side, shm));
    let remaining = remaining.map(|(index, (side, _))| (&mut side.pair, index >= dialled)).collect();
    let mut attempts = rdma::links(remaining, config, deadline)?.into_iter();
    let choose = |(side, shm): (&Negotiation<'_>, Negotiated<ShmLink>)| {
        let rdma = if tries_rdma(side, &shm) { attempts.next() } else { None };
        side.choose(shm, rdma)
    };
    let choices: Vec<_> = sides.iter().zip(outcomes).map(choose).collect();

    agree(&mut sides, &choices, config)?;
    let finish = |((side, choice), neighbours): ((Negotiation<'_>, _), _)| side.finish(choice, neighbours);
    sides.into_iter().zip(choices).zip(neighbours).map(finish).collect()
}

fn step<'a, S, T>(
    sides: &mut [Negotiation<'a>],
    states: impl IntoIterator<Item = S>,
    mut take: impl FnMut(&mut Negotiation<'a>, S) -> io::Result<T>,
) -> Result<Vec<T>, Error> {
    let one = |(side, state): (&mut Negotiation<'a>, S)| {
        take(side, state).map_err(|cause| Error::SetupInterrupted { peer: side.config.name(side.pair.peer), cause })
    };
    sides.iter_mut().zip(states).map(one).collect()
}

fn exchange<T: Serialize + DeserializeOwned>(sides: &mut [Negotiation<'_>], own: &T) -> Result<Vec<T>, Error> {
    step(sides, std::iter::repeat(()), |side, ()| side.pair.control.send(own))?;
    step(sides, std::iter::repeat(()), |side, ()| side.pair.control.receive(side.deadline))
}

/// Gives every rank the same verdict. It is also a barrier, so that nobody expects heartbeats from a rank still busy
/// with set-up.
fn agree(sides: &mut [Negotiation<'_>], choices: &[Choice], config: &GroupConfig) -> Result<(), Error> {
    let own = sides.iter().zip(choices).find_map(|(side, choice)| {
        let transport = config.transport.filter(|&wanted| side.are_neighbours && wanted != choice.transport)?;
        let ranks = [side.pair.peer.min(config.rank), side.pair.peer.max(config.rank)];
        Some(Refusal { ranks, transport, reason: choice.reason.clone().unwrap_or_default() })
    });
    match exchange(sides, &own)?.into_iter().chain([own]).flatten().min_by_key(|refusal| refusal.ranks) {
        None => Ok(()),
        Some(Refusal { ranks, transport, reason }) => {
            let [first, second] = ranks.map(|rank| config.name(rank));
            Err(Error::TransportRefused { first, second, transport, reason })
        }
    }
}

/// The negotiation with one peer.
struct Negotiation<'a> {
    pair: Pair,
    are_neighbours: bool,
    config: &'a GroupConfig,
    deadline: Instant,
}

impl Negotiation<'_> {
    fn offer(&mut self, lender: &mut Lender) -> io::Result<Negotiated<ShmLink>> {
        let created = self.willing().and_then(|()| {
            let (segment, offer) = Segment::create(self.config.size(), lender).map_err(|error| self.reason(&error))?;
            Ok((ShmLink::new(segment, true), offer))
        });
        self.tell(created)
    }

    fn open(&mut self) -> io::Result<Negotiated<ShmLink>> {
        self.respond(Ok(()), |side, (), offer: SegmentOffer| {
            side.willing()?;
            let patience = side.deadline.saturating_duration_since(Instant::now());
            let segment = Segment::open(offer, patience).map_err(|error| side.reason(&error))?;
            side.write_token(ShmLink::new(segment, false))
        })
    }

    fn answer(&mut self, link: Negotiated<ShmLink>) -> io::Result<Negotiated<ShmLink>> {
        self.respond(link, |side, link, token| side.write_token(side.expect_token(link, token)?))
    }

    fn confirm(&mut self, link: Negotiated<ShmLink>) -> io::Result<Negotiated<ShmLink>> {
        self.respond(link, |side, link, token| Ok((side.expect_token(link, token)?, ())))
    }

    fn conclude(&mut self, link: Negotiated<ShmLink>) -> io::Result<Negotiated<ShmLink>> {
        let Ok(link) = link else { return Ok(link) };
        Ok(self.pair.control.receive::<Negotiated<()>>(self.deadline)?.map(|()| link))
    }

    /// Unless either side has declined, takes the peer's note, acts on it and replies.
    fn respond<S, Heard: DeserializeOwned, Said: Serialize>(
        &mut self,
        state: Negotiated<S>,
        act: impl FnOnce(&Self, S, Heard) -> Negotiated<(ShmLink, Said)>,
    ) -> io::Result<Negotiated<ShmLink>> {
        let heard = match state {
            Ok(state) => self.pair.control.receive::<Negotiated<Heard>>(self.deadline)?.map(|note| (state, note)),
            Err(reason) => Err(reason),
        };
        match heard {
            Ok((state, note)) => self.tell(act(self, state, note)),
            Err(reason) => Ok(Err(reason)),
        }
    }

    fn tell(&mut self, outcome: Negotiated<(ShmLink, impl Serialize)>) -> io::Result<Negotiated<ShmLink>> {
        self.pair.control.send(&outcome.as_ref().map(|(_, note)| note))?;
        Ok(outcome.map(|(link, _)| link))
    }

    fn willing(&self) -> Negotiated<()> {
        let host = |rank| self.config.hosts.get(rank);
        match self.config.transport {
            Some(other) if other != Transport::Shm => Err(format!("rank {} is set to use {other}", self.config.rank)),
            _ if host(self.config.rank) != host(self.pair.peer) => Err(APART.into()),
            Some(_) if self.are_neighbours => Ok(()),
            _ if !self.pair.control.is_local() => Err(APART.into()),
            _ => Ok(()),
        }
    }

    fn reason(&self, error: &io::Error) -> String {
        shared::explain(error, self.config.rank)
    }

    fn token_envelope(&self) -> Envelope {
        Envelope { tag: 0, length: size_of::<Token>() as u32, label: self.config.epoch }
    }

    fn write_token(&self, mut link: ShmLink) -> Negotiated<(ShmLink, Token)> {
        let token: Token = random_bytes().map_err(|error| error.to_string())?;
        link.post(self.token_envelope(), &token).map_err(|error| self.reason(&error))?;
        Ok((link, token))
    }

    fn expect_token(&self, mut link: ShmLink, token: Token) -> Negotiated<ShmLink> {
        let mut found = false;
        let polled = link.poll(&mut |envelope, piece| {
            found = envelope == self.token_envelope() && piece == token;
            Ok(())
        });
        match polled {
            Ok(_) if found => Ok(link),
            Ok(_) => Err(self.reason(&violation("the test message did not arrive"))),
            Err(error) => Err(self.reason(&error)),
        }
    }

    fn choose(&self, shm: Negotiated<ShmLink>, rdma: Option<Outcome>) -> Choice {
        let (link, transport, reason): (Option<Box<dyn Link>>, _, _) = match (shm, rdma) {
            (Ok(link), _) => (Some(Box::new(link)), Transport::Shm, None),
            (Err(shm), Some(Ok(link))) => (Some(Box::new(link)), Transport::Rdma, (shm != APART).then_some(shm)),
            (Err(_), None) => (None, Transport::Tcp, None),
            (Err(shm), Some(Err(rdma))) => {
                let reason = match self.config.transport {
                    Some(Transport::Shm) => shm,
                    None if shm != APART && shm != rdma => format!("{shm}; {rdma}"),
                    _ => rdma,
                };
                (None, Transport::Tcp, Some(reason))
            }
        };
        Choice { link, transport, reason }
    }

    fn finish(self, Choice { link, transport, reason }: Choice, neighbours: u64) -> Result<Connection, Error> {
        let Pair { peer, control, data } = self.pair;
        let link = match link {
            Some(link) => link,
            // The hellos on this connection were its test exchange.
            None => Box::new(TcpLink::new(
                data.into_stream().map_err(|cause| Error::SetupInterrupted { peer: self.config.name(peer), cause })?,
            )),
        };
        let fallback_reason = reason.filter(|_| self.config.transport.is_none());
        Ok(Connection { control, link, info: LinkInfo { peer, transport, fallback_reason }, neighbours })
    }
}
