//! Finding a path between two ranks, and proving it.
//!
//! The rank that dialled lists its addresses, and the other leads: it names one path after another, until a test message
//! has passed on one in both directions. After each step of a trial the two tell each other how it went.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::device::Device;
use super::link::RdmaLink;
use super::obstacle::Obstacle;
use super::ports::{self, Address, MAX_ADDRESSES};
use super::queue::Queue;
use super::rules::Mode;
use crate::GroupConfig;
use crate::control::Control;
use crate::error::violation;
use crate::key::random_bytes;
use crate::link::{Envelope, Link};
use crate::os::PollSet;

/// How long a test message may take, from the moment that TCP brings word of it. Every path gets the short wait, and
/// then the likeliest silent one the long.
const SHORT_WAIT: Duration = Duration::from_millis(150);
const LONG_WAIT: Duration = Duration::from_millis(1500);

/// No further path is tried after this.
const SEARCH_TIME: Duration = Duration::from_secs(4);

const MAX_TEXT_BYTES: usize = 400;

type Token = [u8; 16];

/// A proven link, or the reason for none in words.
pub(crate) type Outcome = Result<RdmaLink, String>;

/// What this rank has to offer.
pub(crate) struct Ports {
    mode: Mode,
    addresses: Result<Vec<(Arc<Device>, Address)>, Obstacle>,
}

impl Ports {
    pub fn scan(config: &GroupConfig) -> Self {
        Self { mode: Mode::of_this_host(), addresses: ports::scan(config.rdma_devices.as_deref()).map_err(shorten) }
    }

    pub fn declined(reason: String) -> Self {
        Self { mode: Mode::Reliable, addresses: Err(Obstacle::Declined(reason)) }
    }

    /// The first note to each peer. Whether to go on is known once theirs is [heard](Search::begin).
    pub fn announce(&self, control: &mut Control) -> io::Result<()> {
        control.send(&self.addresses.as_ref().map(|addresses| (self.mode, addresses.len())))
    }
}

/// Keeps what a user has typed from overflowing a control note.
fn shorten(mut obstacle: Obstacle) -> Obstacle {
    if let Obstacle::Other(text) = &mut obstacle {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    }
    obstacle
}

#[derive(Serialize, Deserialize)]
enum Order {
    Try {
        leader: Address,
        follower: usize,
        wait: Duration,
    },
    /// The trial to report; `None` if there was no path to try.
    GiveUp(Option<usize>),
}

/// Why a trial failed, and at which rank.
struct FailedTrial {
    rank: usize,
    obstacle: Obstacle,
    /// The devices of the lower and of the higher rank.
    devices: String,
}

enum Stop {
    Failed(usize, Obstacle),
    Broken(io::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

/// The search for a path to one peer that has RDMA too.
pub(crate) struct Search<'a> {
    control: &'a mut Control,
    config: &'a GroupConfig,
    peer: usize,
    deadline: Instant,
    mode: Mode,
    own: &'a [(Arc<Device>, Address)],
    peer_addresses: usize,
    failed_trials: Vec<FailedTrial>,
}

fn host(config: &GroupConfig, rank: usize) -> String {
    config.name(rank).node.unwrap_or_else(|| format!("the host of rank {rank}"))
}

impl<'a> Search<'a> {
    /// Hears the peer's announcement. Gives the reason if either rank has nothing to offer.
    pub fn begin(
        ports: &'a Ports,
        control: &'a mut Control,
        peer: usize,
        config: &'a GroupConfig,
        deadline: Instant,
    ) -> io::Result<Result<Self, String>> {
        let theirs: Result<(Mode, usize), Obstacle> = control.receive(deadline)?;
        if let (Ok(own), &Ok((mode, peer_addresses))) = (&ports.addresses, &theirs) {
            let (mode, failed_trials) = (mode.min(ports.mode), Vec::new());
            return Ok(Ok(Self { control, config, peer, deadline, mode, own, peer_addresses, failed_trials }));
        }
        let obstacles = [(config.rank, ports.addresses.as_ref().err()), (peer, theirs.as_ref().err())];
        let mut obstacles: Vec<_> = obstacles.into_iter().filter_map(|(rank, found)| Some((rank, found?))).collect();
        // A choice explains more than a lack, and a fault more than plain absence.
        obstacles
            .sort_by_key(|&(rank, found)| (!matches!(found, Obstacle::Declined(_)), *found == Obstacle::NoRdma, rank));
        Ok(Err(match obstacles[..] {
            [(_, Obstacle::NoRdma), _] => "neither host has RDMA".into(),
            _ => obstacles[0].1.explain(&host(config, obstacles[0].0)),
        }))
    }

    pub fn run(mut self, leads: bool) -> io::Result<Outcome> {
        if leads { self.lead() } else { self.follow() }
    }

    fn lead(&mut self) -> io::Result<Outcome> {
        if self.peer_addresses > MAX_ADDRESSES {
            return Err(violation("it lists too many RDMA addresses"));
        }
        let far: Vec<Address> = (0..self.peer_addresses).map(|_| self.hear()).collect::<io::Result<_>>()?;
        let near: Vec<_> = self.own.iter().map(|(_, address)| address).collect();
        let proven = [self.control.local_ip()?, self.control.peer_ip()?].map(|ip| ip.to_canonical());
        let paths = ports::paths(&near, &far, &proven);

        let (start, left) = (Instant::now(), self.deadline.saturating_duration_since(Instant::now()));
        for &[own, theirs] in &paths {
            if !self.failed_trials.is_empty() && start.elapsed() > SEARCH_TIME.min(left / 4) {
                break;
            }
            if let Some(link) = self.order(own, theirs, &far, SHORT_WAIT)? {
                return Ok(Ok(link));
            }
        }
        if let Some(silent) = self.failed_trials.iter().position(|failure| failure.obstacle == Obstacle::Silence)
            && start.elapsed() + LONG_WAIT < left / 2
            && let Some(link) = self.order(paths[silent][0], paths[silent][1], &far, LONG_WAIT)?
        {
            return Ok(Ok(link));
        }
        // Silence is expected of all but one of several cables, so any other failure says more.
        let telling = self.failed_trials.iter().position(|failure| failure.obstacle != Obstacle::Silence);
        let reported = telling.or((!self.failed_trials.is_empty()).then_some(0));
        self.control.send(&Order::GiveUp(reported))?;
        Ok(Err(self.explain(reported)))
    }

    fn order(&mut self, own: usize, theirs: usize, far: &[Address], wait: Duration) -> io::Result<Option<RdmaLink>> {
        self.control.send(&Order::Try { leader: self.own[own].1.clone(), follower: theirs, wait })?;
        self.attempt(own, &far[theirs], wait)
    }

    fn follow(&mut self) -> io::Result<Outcome> {
        self.own.iter().try_for_each(|(_, address)| self.control.send(address))?;
        loop {
            match self.hear()? {
                Order::GiveUp(reported) => return Ok(Err(self.explain(reported))),
                Order::Try { leader, follower, wait } if follower < self.own.len() => {
                    if let Some(link) = self.attempt(follower, &leader, wait.min(LONG_WAIT))? {
                        return Ok(Ok(link));
                    }
                }
                Order::Try { .. } => return Err(violation("it names an RDMA address that does not exist")),
            }
        }
    }

    fn explain(&self, trial: Option<usize>) -> String {
        match trial.and_then(|trial| self.failed_trials.get(trial)) {
            None => "no RDMA ports of the two hosts share a subnet; cable them, and give each cable a subnet".into(),
            Some(FailedTrial { obstacle: Obstacle::Silence, devices, .. }) => format!(
                "the RDMA ports are up, but no test message passed between {devices}; check the cable and the addresses"
            ),
            Some(FailedTrial { rank, obstacle, .. }) => obstacle.explain(&host(self.config, *rank)),
        }
    }

    fn attempt(&mut self, own: usize, far: &Address, wait: Duration) -> io::Result<Option<RdmaLink>> {
        let (device, near) = &self.own[own];
        match self.trial(device, near, far, wait) {
            Ok(link) => Ok(Some(link)),
            Err(Stop::Broken(error)) => Err(error),
            Err(Stop::Failed(rank, obstacle)) => {
                let mut ends = [(self.config.rank, near), (self.peer, far)];
                ends.sort_by_key(|&(rank, _)| rank);
                let devices = ends.map(|(_, end)| format!("{} ({})", end.device, end.gid)).join(" and ");
                self.failed_trials.push(FailedTrial { rank, obstacle, devices });
                Ok(None)
            }
        }
    }

    fn trial(&mut self, device: &Arc<Device>, near: &Address, far: &Address, wait: Duration) -> Result<RdmaLink, Stop> {
        let nonce = u32::from_le_bytes(random_bytes().map_err(io::Error::other)?);
        let token: Token = random_bytes().map_err(io::Error::other)?;
        let failed = |action: &'static str| {
            move |error: io::Error| match error.kind() {
                ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Obstacle::Silence,
                _ => Obstacle::failed(&near.device, action, &error),
            }
        };
        let (mut queue, card) = self.compare(Queue::new(device, self.mode, nonce).map(|queue| (queue.card, queue)))?;
        self.compare(queue.connect(near, far, card).map(|()| ((), ())).map_err(failed("connect")))?;

        let mut link = RdmaLink::new(queue, card);
        let (envelope, message) = self.test_message(&link, token);
        let posted = link.post(envelope, &message).map_err(failed("send"));
        let ((), their_token) = self.compare(posted.map(|_| (token, ())))?;
        let expected = self.test_message(&link, their_token);
        self.compare(await_test(&mut link, expected, wait).map(|()| ((), ())).map_err(failed("pass a test message")))?;
        Ok(link)
    }

    /// It fills a slot, so that a path that drops large packets fails.
    fn test_message(&self, link: &RdmaLink, token: Token) -> (Envelope, Vec<u8>) {
        let bytes: Vec<_> = token.into_iter().cycle().take(link.piece_bytes()).collect();
        (Envelope { tag: 0, length: bytes.len() as u32, label: self.config.epoch }, bytes)
    }

    /// Tells the peer the first half of a step's result, and returns the second half with what the peer told.
    fn compare<Told: Serialize + DeserializeOwned, Kept>(
        &mut self,
        step: Result<(Told, Kept), Obstacle>,
    ) -> Result<(Kept, Told), Stop> {
        self.control.send(&step.as_ref().map(|(told, _)| told))?;
        match (step, self.hear::<Result<Told, Obstacle>>()?) {
            (Ok((_, kept)), Ok(told)) => Ok((kept, told)),
            (Err(own), Ok(_)) => Err(Stop::Failed(self.config.rank, own)),
            (Ok(_), Err(theirs)) => Err(Stop::Failed(self.peer, theirs)),
            (Err(own), Err(theirs)) => {
                let order = |rank, obstacle: &Obstacle| (*obstacle == Obstacle::Silence, rank);
                let is_own = order(self.config.rank, &own) < order(self.peer, &theirs);
                Err(if is_own { Stop::Failed(self.config.rank, own) } else { Stop::Failed(self.peer, theirs) })
            }
        }
    }

    fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.control.receive(self.deadline)
    }
}

fn await_test(link: &mut RdmaLink, expected: (Envelope, Vec<u8>), wait: Duration) -> io::Result<()> {
    let (deadline, mut set) = (Instant::now() + wait, PollSet::default());
    let mut check = |envelope, piece: &[u8]| {
        if (envelope, piece) == (expected.0, &expected.1[..]) { Ok(()) } else { Err(violation("it arrived changed")) }
    };
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if link.poll(&mut check)? {
            return Ok(());
        }
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        set.clear();
        if !link.watch(true, false, &mut set) {
            set.wait(left);
        }
    }
}
