//! One rank's end of all its links, and its knowledge of who is alive.
//!
//! Whichever thread holds the endpoint does all of its work: the caller during a call, the service thread between calls.

mod clock;
mod losses;
mod peer;
mod pool;
mod queues;
mod session;
mod tables;
mod transfer;
mod wait;

use std::sync::Arc;
use std::time::Duration;

use crate::control::Cause;
use crate::os::PollSet;
use crate::setup::Connection;
use crate::{GroupConfig, RankName};
use clock::AwakeClock;
use losses::Failure;
use peer::{Alarm, Peer, Presence, READ_AHEAD_BYTES};
use pool::Pool;
use session::Claim;
pub(crate) use session::{Attempt, CHUNK_BYTES, Lane, Next, Pace, Session, Space};
use tables::Tables;
pub(crate) use tables::{Request, Table};
pub(crate) use transfer::Call;
use wait::Interest;

/// What a rank has sent since it connected, without envelopes and heartbeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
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
    masking: bool,
    last_attended: Duration,
    interrupt: Option<Box<dyn Fn() -> bool + Send>>,
    claims: Vec<Arc<Claim>>,
    staging: Vec<u8>,
    tables: Tables,
}

impl Endpoint {
    /// Ranks without a connection count as lost.
    pub fn new(config: &GroupConfig, connections: Vec<Connection>) -> Self {
        let mut connections = connections.into_iter().peekable();
        let peer = |rank| connections.next_if(|next| next.info.peer == rank).map_or(Peer::absent(rank), Peer::new);
        let heartbeat = (config.silence / 10).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let mut endpoint = Self {
            rank: config.rank,
            names: (0..config.size()).map(|rank| config.name(rank)).collect(),
            deadlines: Deadlines { timeout: config.timeout, silence: config.silence, heartbeat },
            peers: (0..config.size()).filter(|&rank| rank != config.rank).map(peer).collect(),
            masking: config.masking,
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
            masking: false,
            last_attended: Duration::ZERO,
            interrupt: None,
            claims: Vec::new(),
            staging: Vec::new(),
            tables: Tables::default(),
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// What this rank has sent to each rank, in bytes.
    pub fn bytes_sent(&self) -> Vec<u64> {
        self.per_rank(|peer| peer.bytes_sent)
    }

    pub fn waited(&self) -> Vec<Duration> {
        self.per_rank(|peer| peer.waited)
    }

    /// For each rank, whether it is a peer in this one's network namespace.
    pub fn local_peers(&self) -> Vec<bool> {
        self.per_rank(Peer::is_local)
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.deadlines.timeout = timeout;
    }

    pub fn set_interrupt(&mut self, hook: Box<dyn Fn() -> bool + Send>) {
        self.interrupt = Some(hook);
    }

    pub fn name(&self, rank: usize) -> RankName {
        self.names[rank].clone()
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
        let is_unfinished = |peer: &Peer| peer.has_backlog() || peer.is_due(READ_AHEAD_BYTES);
        self.failure.is_none() && (self.peers.iter().any(is_unfinished) || self.can_answer())
    }

    fn per_rank<T: Default>(&self, look: impl Fn(&Peer) -> T) -> Vec<T> {
        let mut values: Vec<_> = self.peers.iter().map(look).collect();
        values.insert(self.rank, T::default());
        values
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
        self.last_attended = now;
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
        let (mut reported, mut seen) = (Vec::new(), Vec::new());
        let watched = self.peers.iter_mut().filter(|peer| peer.presence != Presence::Gone);
        for (peer, ready) in watched.zip(self.poll_set.ready()) {
            match peer.listen(ready, &mut self.pool) {
                None => {}
                // A rank that is ignored comes to think that the others are lost.
                Some(Alarm::Reported { rank, .. }) if peer.set_aside && rank != peer.rank => {}
                Some(Alarm::Reported { rank, cause }) if rank < self.names.len() => {
                    reported.push(Failure { rank, cause, witness: peer.rank });
                }
                Some(Alarm::Reported { .. }) => {
                    seen.push((peer.rank, Cause::LinkFailed("it named a rank that does not exist".into())));
                }
                Some(Alarm::Seen(cause)) => seen.push((peer.rank, cause)),
            }
        }
        // A report explains the closed connections of the ranks that left because of it.
        for failure in reported {
            self.suffer(failure);
        }
        for (rank, cause) in seen {
            self.lose(rank, cause);
        }
    }
}
