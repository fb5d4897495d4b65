//! Dialing every address that this node knows of, again and again, and remembering why one fails.

use super::Mesh;
use super::handshake::Purpose;
use super::path::{Origin, Path};
use super::targets::Target;
use crate::Node;
use crate::membership::Membership;
use crate::report::{Profile, Report};
use crate::wire::within;
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio_rustls::TlsStream;

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const RESOLVE_DEADLINE: Duration = Duration::from_secs(10);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(2);
/// The wait doubles from the first to the longest. A `--peer` is always retried within a second.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
const LONGEST_SEED_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Dial {
    /// Being dialed, or connected.
    active: bool,
    failures: u32,
    ended: Option<Instant>,
    /// Why the last try failed or the last connection ended.
    error: Option<String>,
    /// The id of the node that has answered.
    pub answered: Option<String>,
}

impl Dial {
    pub fn hasten(&mut self) {
        (self.failures, self.ended) = (0, None);
    }

    pub fn connected(&mut self, node: String) {
        *self = Self { active: true, answered: Some(node), ..Self::default() };
    }

    fn is_due(&self, is_seed: bool) -> bool {
        let longest = if is_seed { LONGEST_SEED_WAIT } else { LONGEST_WAIT };
        let wait = longest.min(FIRST_WAIT * (1 << self.failures.saturating_sub(1).min(8)));
        !self.active && self.ended.is_none_or(|ended| ended.elapsed() >= wait)
    }
}

impl Mesh {
    /// An address and its error, once all these targets have failed to lead to `node`, or to any if that is `None`.
    pub(super) fn failure(&self, targets: &[Target], node: Option<&str>) -> Option<(SocketAddr, String)> {
        let failure = |target: &Target| {
            let dial = self.dials.get(target)?;
            let is_other = node.zip(dial.answered.as_deref()).is_some_and(|(wanted, found)| wanted != found);
            let error = dial.error.clone().or_else(|| is_other.then(|| "another node answers there".to_owned()))?;
            Some((target.address, error))
        };
        targets.iter().map(failure).collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    /// Why this node cannot dial a member, once that is certain.
    pub fn cannot_dial(&self, member: &Report, own: &Profile) -> Option<String> {
        let id = &member.profile.id;
        if self.paths_to(id).any(|path| path.dialed.is_some()) {
            return None;
        }
        let targets = self.member_targets(member, own);
        if targets.is_empty() {
            return Some("it has no address that this node may dial; check --listen on both".to_owned());
        }
        self.failure(&targets, Some(id)).map(|(address, error)| format!("{address}: {error}"))
    }

    /// Forgets the failures of a member that has just come up.
    pub fn welcome(&mut self, member: &Report, own: &Profile) {
        for target in self.member_targets(member, own) {
            if let Some(dial) = self.dials.get_mut(&target) {
                dial.hasten();
                dial.error = None;
            }
        }
    }

    /// Marks the targets that are due as active, and gives each with whether the user named it.
    fn take_due(&mut self, members: &Membership) -> Vec<(Target, bool)> {
        let own = &members.own.profile;
        // A member's own report says more than its announcement, unless this is a second node with its id.
        let is_up = |id: &str, incarnation| {
            members.is_up(id) && members.get(id).is_some_and(|member| member.profile.incarnation == incarnation)
        };
        let strangers =
            self.sightings.values().filter(|seen| seen.mismatch.is_none() && !is_up(&seen.id, seen.incarnation));
        let learned = strangers.flat_map(|sighting| self.sighted_targets(sighting, own));
        let learned = learned.chain(members.others().flat_map(|member| self.member_targets(member, own)));
        let seeds = self.seeds.values().flatten().flat_map(|addresses| self.seed_targets(addresses));
        let wanted: BTreeMap<_, _> =
            learned.map(|target| (target, false)).chain(seeds.map(|target| (target, true))).collect();

        self.dials.retain(|target, dial| dial.active || wanted.contains_key(target));
        let take = |&(target, is_seed): &(Target, bool)| {
            let dial = self.dials.entry(target).or_default();
            let due = dial.is_due(is_seed);
            dial.active |= due;
            due
        };
        wanted.into_iter().filter(take).collect()
    }
}

async fn connect(target: Target) -> io::Result<TcpStream> {
    let socket = if target.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    target.interface.map_or(Ok(()), |interface| pyrosome_comm::bind_to_interface(&socket, interface))?;
    within(CONNECT_DEADLINE, socket.connect(target.address)).await
}

impl Node {
    pub(crate) async fn keep_dialing(self) {
        let mut changes = self.changes();
        loop {
            for (target, is_seed) in self.peek(|state| state.mesh.take_due(&state.members)) {
                tokio::spawn(self.clone().dial(target, is_seed));
            }
            let _ = tokio::time::timeout(FIRST_WAIT, changes.changed()).await;
        }
    }

    /// Returns when the connection has failed or ended.
    async fn dial(self, target: Target, is_seed: bool) {
        let life = async {
            let start = Instant::now();
            let socket = connect(target).await?;
            let origin = Origin::Dialed { target, is_seed, handshake: start.elapsed() };
            self.run_path(self.0.tls.dial(socket, Purpose::Path).await?, origin).await
        };
        let error = life.await.err();
        self.update(|state| {
            let dial = state.mesh.dials.entry(target).or_default();
            (dial.active, dial.ended, dial.failures) = (false, Some(Instant::now()), dial.failures.saturating_add(1));
            dial.answered = error.is_none().then(|| self.id().to_owned());
            dial.error = error.map(|error| error.to_string());
        });
    }

    /// A further connection over the cable of a path that this node has dialed.
    pub(crate) async fn dial_for_files(&self, path: &Path) -> io::Result<TlsStream<TcpStream>> {
        let target = Target { address: path.address, interface: path.dialed.and_then(|(interface, _)| interface) };
        self.0.tls.dial(connect(target).await?, Purpose::Files).await
    }

    /// Keeps a `--peer` resolved, since the address behind a name may change.
    pub(crate) async fn resolve_seed(self, seed: String) {
        loop {
            let connected = self.peek(|state| {
                let addresses = state.mesh.seeds.get(&seed).into_iter().flatten().flatten();
                addresses.into_iter().any(|address| state.mesh.paths.iter().any(|path| path.address == *address))
            });
            if !connected {
                let resolved = within(RESOLVE_DEADLINE, lookup_host(&seed)).await;
                let resolved = resolved.map(Iterator::collect).map_err(|error| format!("{error}; check the name"));
                self.update(|state| state.mesh.seeds.insert(seed.clone(), resolved));
            }
            tokio::time::sleep(RESOLVE_INTERVAL).await;
        }
    }
}
