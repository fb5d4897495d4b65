//! Choosing each pair's transport.
//!
//! The rank that was dialled offers a segment. Each side then writes a random token through it and tells the other, over TLS,
//! what it should find. Either side may decline at its turn, with a reason that both keep. Every step is taken for all
//! peers before the next, so no rank waits for one that is waiting for it. Neighbours that cannot share memory then try
//! RDMA.

use std::io;
use std::time::Instant;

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
type Step<T> = Result<T, String>;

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
    let talk = |pair: Pair| Talk { are_neighbours: wiring.joins(config.rank, pair.peer), pair, config, deadline };
    let mut talks: Vec<_> = pairs.into_iter().map(talk).collect();
    let (below, above) = talks.split_at_mut(dialled);

    let mut lender = Lender::new(above.iter().all(|talk| talk.willing().is_err() || talk.pair.control.is_local()));
    let offered = step(above, std::iter::repeat(()), |talk, ()| talk.offer(&mut lender))?;
    let opened = step(below, std::iter::repeat(()), |talk, ()| talk.open())?;
    let answered = step(above, offered, Talk::answer)?;
    drop(lender);
    let mut outcomes = step(below, opened, Talk::confirm)?;
    outcomes.extend(step(above, answered, Talk::conclude)?);

    let sharing = talks.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
    let own_neighbours = ranks::set(sharing.map(|(talk, _)| talk.pair.peer));
    step(&mut talks, std::iter::repeat(()), |talk, ()| talk.pair.control.send(&own_neighbours))?;
    let neighbours = step(&mut talks, std::iter::repeat(()), |talk, ()| talk.pair.control.receive(talk.deadline))?;

    let tries_rdma = |talk: &Talk<'_>, outcome: &Step<ShmLink>| talk.are_neighbours && outcome.is_err();
    let remaining = talks.iter_mut().zip(&outcomes).enumerate().filter(|(_, (talk, shm))| tries_rdma(talk, shm));
    let remaining = remaining.map(|(index, (talk, _))| (&mut talk.pair, index >= dialled)).collect();
    let mut attempts = rdma::links(remaining, config, deadline)?.into_iter();
    let choose = |(talk, shm): (&Talk<'_>, Step<ShmLink>)| {
        let rdma = if tries_rdma(talk, &shm) { attempts.next() } else { None };
        talk.choose(shm, rdma)
    };
    let choices: Vec<_> = talks.iter().zip(outcomes).map(choose).collect();

    agree(&mut talks, &choices, config)?;
    let finish = |((talk, choice), neighbours): ((Talk<'_>, _), _)| talk.finish(choice, neighbours);
    talks.into_iter().zip(choices).zip(neighbours).map(finish).collect()
}

fn step<'a, S, T>(
    talks: &mut [Talk<'a>],
    states: impl IntoIterator<Item = S>,
    mut take: impl FnMut(&mut Talk<'a>, S) -> io::Result<T>,
) -> Result<Vec<T>, Error> {
    let one = |(talk, state): (&mut Talk<'a>, S)| {
        take(talk, state).map_err(|cause| Error::SetupInterrupted { peer: talk.config.name(talk.pair.peer), cause })
    };
    talks.iter_mut().zip(states).map(one).collect()
}

/// Gives every rank the same verdict. It is also a barrier, so that nobody expects heartbeats from a rank still busy
/// with set-up.
fn agree(talks: &mut [Talk<'_>], choices: &[Choice], config: &GroupConfig) -> Result<(), Error> {
    let own = talks.iter().zip(choices).find_map(|(talk, choice)| {
        let transport = config.transport.filter(|&wanted| talk.are_neighbours && wanted != choice.transport)?;
        let ranks = [talk.pair.peer.min(config.rank), talk.pair.peer.max(config.rank)];
        Some(Refusal { ranks, transport, reason: choice.reason.clone().unwrap_or_default() })
    });
    step(talks, std::iter::repeat(()), |talk, ()| talk.pair.control.send(&own))?;
    let theirs = step(talks, std::iter::repeat(()), |talk, ()| talk.pair.control.receive(talk.deadline))?;
    match theirs.into_iter().chain([own]).flatten().min_by_key(|refusal| refusal.ranks) {
        None => Ok(()),
        Some(Refusal { ranks, transport, reason }) => {
            let [first, second] = ranks.map(|rank| config.name(rank));
            Err(Error::TransportRefused { first, second, transport, reason })
        }
    }
}

/// The negotiation with one peer.
struct Talk<'a> {
    pair: Pair,
    are_neighbours: bool,
    config: &'a GroupConfig,
    deadline: Instant,
}

impl Talk<'_> {
    fn offer(&mut self, lender: &mut Lender) -> io::Result<Step<ShmLink>> {
        let created = self.willing().and_then(|()| {
            let (segment, offer) = Segment::create(self.config.size(), lender).map_err(|error| self.reason(&error))?;
            Ok((ShmLink::new(segment, true), offer))
        });
        self.tell(created)
    }

    fn open(&mut self) -> io::Result<Step<ShmLink>> {
        self.respond(Ok(()), |talk, (), offer: SegmentOffer| {
            talk.willing()?;
            let patience = talk.deadline.saturating_duration_since(Instant::now());
            let segment = Segment::open(offer, patience).map_err(|error| talk.reason(&error))?;
            talk.write_token(ShmLink::new(segment, false))
        })
    }

    fn answer(&mut self, link: Step<ShmLink>) -> io::Result<Step<ShmLink>> {
        self.respond(link, |talk, link, token| talk.write_token(talk.expect_token(link, token)?))
    }

    fn confirm(&mut self, link: Step<ShmLink>) -> io::Result<Step<ShmLink>> {
        self.respond(link, |talk, link, token| Ok((talk.expect_token(link, token)?, ())))
    }

    fn conclude(&mut self, link: Step<ShmLink>) -> io::Result<Step<ShmLink>> {
        let Ok(link) = link else { return Ok(link) };
        Ok(self.pair.control.receive::<Step<()>>(self.deadline)?.map(|()| link))
    }

    /// Unless either side has declined, takes the peer's note, acts on it and replies.
    fn respond<S, Heard: serde::de::DeserializeOwned, Said: Serialize>(
        &mut self,
        state: Step<S>,
        act: impl FnOnce(&Self, S, Heard) -> Step<(ShmLink, Said)>,
    ) -> io::Result<Step<ShmLink>> {
        let heard = match state {
            Ok(state) => self.pair.control.receive::<Step<Heard>>(self.deadline)?.map(|note| (state, note)),
            Err(reason) => Err(reason),
        };
        match heard {
            Ok((state, note)) => self.tell(act(self, state, note)),
            Err(reason) => Ok(Err(reason)),
        }
    }

    fn tell(&mut self, outcome: Step<(ShmLink, impl Serialize)>) -> io::Result<Step<ShmLink>> {
        self.pair.control.send(&outcome.as_ref().map(|(_, note)| note))?;
        Ok(outcome.map(|(link, _)| link))
    }

    fn willing(&self) -> Step<()> {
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

    fn write_token(&self, mut link: ShmLink) -> Step<(ShmLink, Token)> {
        let token: Token = random_bytes().map_err(|error| error.to_string())?;
        link.post(self.token_envelope(), &token).map_err(|error| self.reason(&error))?;
        Ok((link, token))
    }

    fn expect_token(&self, mut link: ShmLink, token: Token) -> Step<ShmLink> {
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

    fn choose(&self, shm: Step<ShmLink>, rdma: Option<Outcome>) -> Choice {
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
