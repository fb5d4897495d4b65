//! One rank's end of all its links, and its knowledge of who is alive.
//!
//! Whichever thread holds the endpoint does all of its work: the caller during a call, the service thread between calls.

mod clock;
mod peer;
mod pool;
mod queues;
mod transfer;
mod wait;

use std::time::Duration;

use crate::control::{Cause, Notice};
use crate::os::PollSet;
use crate::setup::Connection;
use crate::{Error, GroupConfig, RankName};
use clock::AwakeClock;
use peer::{Alarm, Peer, Presence, READ_AHEAD_BYTES};
use pool::Pool;
pub(crate) use transfer::Call;
use wait::Interest;

/// What a rank has sent since it connected, without envelopes and heartbeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

/// The first loss that this rank learned of. It is final.
struct Failure {
    rank: usize,
    cause: Cause,
    witness: usize,
}

#[derive(Default)]
struct Deadlines {
    timeout: Duration,
    silence: Duration,
    heartbeat: Duration,
}

pub(crate) struct Endpoint {
    rank: usize,
    names: Vec<RankName>,
    deadlines: Deadlines,
    /// In rank order, without this rank.
    peers: Vec<Peer>,
    pool: Pool,
    spare_parts: Vec<Vec<u8>>,
    poll_set: PollSet,
    clock: AwakeClock,
    last_heartbeat: Duration,
    failure: Option<Failure>,
    leaving: bool,
    traffic: Traffic,
}

impl Endpoint {
    pub fn new(config: &GroupConfig, connections: Vec<Connection>) -> Self {
        let heartbeat = (config.silence / 10).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let mut endpoint = Self {
            rank: config.rank,
            names: (0..config.size()).map(|rank| config.name(rank)).collect(),
            deadlines: Deadlines { timeout: config.timeout, silence: config.silence, heartbeat },
            peers: connections.into_iter().map(Peer::new).collect(),
            clock: AwakeClock::new(heartbeat),
            ..Self::solo()
        };
        // Notices that were read along with the end of set-up would not wake a sleeper.
        endpoint.attend();
        endpoint
    }

    pub fn solo() -> Self {
        Self {
            rank: 0,
            names: vec![RankName { rank: 0, node: None }],
            deadlines: Deadlines::default(),
            peers: Vec::new(),
            pool: Pool::default(),
            spare_parts: Vec::new(),
            poll_set: PollSet::default(),
            clock: AwakeClock::new(Duration::ZERO),
            last_heartbeat: Duration::ZERO,
            failure: None,
            leaving: false,
            traffic: Traffic::default(),
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    pub fn name(&self, rank: usize) -> RankName {
        self.names[rank].clone()
    }

    /// The group's failure, as far as it is known already.
    pub fn health(&self) -> Result<(), Error> {
        let Some(Failure { rank, cause, witness }) = &self.failure else { return Ok(()) };
        if *rank == self.rank {
            let reason = match cause {
                Cause::Dead => "seemed to have died".into(),
                Cause::Silent(silence) => format!("gave no sign of life for {silence:?}"),
                Cause::Timeout(timeout) => format!("did not answer within {timeout:?}"),
                Cause::LinkFailed(detail) => format!("had a failed link ({detail})"),
            };
            return Err(Error::Expelled { peer: self.name(*witness), reason });
        }
        let peer = self.name(*rank);
        Err(match cause.clone() {
            Cause::Dead => Error::Dead { peer },
            Cause::Silent(silence) => Error::Silent { peer, silence },
            Cause::Timeout(timeout) => Error::Timeout { peer, timeout },
            Cause::LinkFailed(detail) => Error::LinkFailed { peer, detail },
        })
    }

    /// One round of the service thread. Fills `set` and returns how long to sleep on it; `None` once all is over.
    pub fn serve(&mut self, set: &mut PollSet) -> Option<Duration> {
        if self.leaving || self.failure.is_some() {
            return None;
        }
        self.attend();
        self.advance_transfers(Interest::NONE, READ_AHEAD_BYTES);
        Some(self.prepare_sleep(Interest::NONE, READ_AHEAD_BYTES, set))
    }

    /// Whether a transfer is unfinished, so that the service thread must take over from the caller.
    pub fn needs_service(&self) -> bool {
        self.failure.is_none() && self.peers.iter().any(|peer| peer.has_backlog() || peer.is_due(READ_AHEAD_BYTES))
    }

    fn index_of(&self, rank: usize) -> usize {
        rank - usize::from(rank > self.rank)
    }

    fn next_heartbeat(&self) -> Duration {
        self.last_heartbeat + self.deadlines.heartbeat
    }

    /// Reads the control connections, and sends and checks heartbeats if they are due.
    fn attend(&mut self) {
        if self.failure.is_some() {
            return;
        }
        self.listen();
        let now = self.clock.now();
        if now < self.next_heartbeat() {
            return;
        }
        let elapsed = now - std::mem::replace(&mut self.last_heartbeat, now);
        for index in 0..self.peers.len() {
            let peer = &mut self.peers[index];
            peer.show_life();
            if let Some(cause) = peer.age(elapsed, self.deadlines.silence) {
                let rank = peer.rank;
                self.lose(rank, cause);
            }
        }
    }

    fn listen(&mut self) {
        self.poll_set.clear();
        self.peers.iter().for_each(|peer| peer.watch_control(&mut self.poll_set));
        self.poll_set.wait(Duration::ZERO);
        let (mut reported, mut seen) = (None, Vec::new());
        let watched = self.peers.iter_mut().filter(|peer| peer.presence != Presence::Gone);
        for (peer, ready) in watched.zip(self.poll_set.ready()) {
            match peer.listen(ready, &mut self.pool) {
                None => {}
                Some(Alarm::Reported { rank, cause }) if rank < self.names.len() => {
                    reported.get_or_insert(Failure { rank, cause, witness: peer.rank });
                }
                Some(Alarm::Reported { .. }) => {
                    seen.push((peer.rank, Cause::LinkFailed("it named a rank that does not exist".into())));
                }
                Some(Alarm::Seen(cause)) => seen.push((peer.rank, cause)),
            }
        }
        // A report explains the closed connections of the ranks that left because of it.
        if let Some(failure) = reported {
            self.fail(failure);
        }
        for (rank, cause) in seen {
            self.lose(rank, cause);
        }
    }

    fn lose(&mut self, rank: usize, cause: Cause) {
        if self.leaving {
            let index = self.index_of(rank);
            self.peers[index].presence = Presence::Gone;
        } else {
            self.fail(Failure { rank, cause, witness: self.rank });
        }
    }

    /// Every rank passes the news on before its caller hears it, so that it precedes that rank's own exit.
    fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            let notice = Notice::Lost { rank: failure.rank, cause: failure.cause.clone() };
            self.peers.iter_mut().for_each(|peer| peer.notify(&notice));
            self.failure = Some(failure);
        }
    }
}
