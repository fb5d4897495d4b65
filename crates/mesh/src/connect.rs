//! Dialing every known address again and again, and turning connections into paths.

use crate::addresses::FIRST_WAIT;
use crate::gossip::{Gossip, Sent};
use crate::members::Members;
use crate::mesh::{Mesh, Replica};
use crate::path::{Connection, Path, Target};
use crate::report::Profile;
use crate::runtime::{lock, spawn, spawn_scoped};
use crate::wire::{Channel, SILENCE, hung_up, within};
use futures_util::StreamExt;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const RESOLVE_DEADLINE: Duration = Duration::from_secs(10);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(2);
const INTERFACE_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Origin {
    Dialed { target: Target, is_seed: bool, handshake: Duration },
    Accepted { interface: Option<NonZeroU32> },
}

/// With whether the call is roundabout: it came in on one cable but asked for the address of another. Linux answers
/// such calls.
type Greeting = (Profile, bool);

/// A path's first gossip, or why the path is refused.
type Verdict = Result<Gossip, String>;

/// Refuses a second node with the id of one that is up.
fn check_identity(members: &Members, peer: &Profile) -> Result<(), String> {
    match members.get(&peer.id).map(|known| &known.profile) {
        Some(known) if known.incarnation != peer.incarnation && members.is_up(&peer.id) => Err(format!(
            "nodes {} and {} have the same id {}, so one's state folder is a copy; \
             stop the copy, delete `nodes` in its PYROSOME_HOME, and start it again",
            known.name, peer.name, peer.id
        )),
        _ => Ok(()),
    }
}

impl Mesh {
    /// Starts looking for other nodes, at `seeds` first.
    pub fn start(self: &Arc<Self>, seeds: &[String], replica: Weak<dyn Replica>) {
        self.replica.get_or_init(|| replica);
        self.rewire(|_| ());
        spawn(self.clone().keep_dialing());
        spawn(self.clone().watch_interfaces());
        seeds.iter().for_each(|seed| spawn(self.clone().keep_resolving(seed.clone())));
    }

    async fn keep_dialing(self: Arc<Self>) {
        let mut changes = self.path_changes();
        loop {
            let members = self.members();
            let due = lock(&self.state).addresses.take_due(&members);
            drop(members);
            due.into_iter().for_each(|(target, is_seed)| spawn(self.clone().dial(target, is_seed)));
            let _ = timeout(FIRST_WAIT, changes.changed()).await;
        }
    }

    /// Notices cables as they are plugged and pulled, sooner than silence would tell.
    async fn watch_interfaces(self: Arc<Self>) {
        loop {
            sleep(INTERFACE_POLL).await;
            self.look_at_interfaces();
            self.rewire(|_| ());
        }
    }

    /// Gives the time of their last change.
    pub(crate) fn look_at_interfaces(&self) -> Option<Instant> {
        let interfaces = self.transport.interfaces();
        if lock(&self.state).addresses.interfaces.0 != interfaces {
            self.rewire(|state| {
                for path in &state.paths {
                    if let Some(gone) = path.interface.as_ref().filter(|interface| !interfaces.contains(interface)) {
                        let _ = path.ending.set(format!("interface {} went down", gone.name));
                    }
                }
                (state.addresses.interfaces.0, state.addresses.recabled) = (interfaces, Some(Instant::now()));
                state.addresses.dials.values_mut().for_each(|dial| dial.hasten());
            });
        }
        lock(&self.state).addresses.recabled
    }

    /// The address behind a name may change.
    async fn keep_resolving(self: Arc<Self>, seed: String) {
        let mut addresses = Vec::new();
        loop {
            if !self.paths().iter().any(|path| addresses.contains(&path.address)) {
                let resolved = within(RESOLVE_DEADLINE, tokio::net::lookup_host(&seed)).await;
                let resolved = resolved.map(Vec::from_iter).map_err(|error| format!("{error}; check the name"));
                addresses = resolved.clone().unwrap_or_default();
                self.rewire(|state| _ = state.addresses.seeds.insert(seed.clone(), resolved));
            }
            sleep(RESOLVE_INTERVAL).await;
        }
    }

    /// Returns when the connection has failed or ended.
    async fn dial(self: Arc<Self>, target: Target, is_seed: bool) {
        let life = async {
            let (connection, handshake) = self.transport.dial(target).await?;
            self.run(connection, Origin::Dialed { target, is_seed, handshake }).await
        };
        let outcome = life.await.map(|()| self.id().to_owned()).map_err(|error| error.to_string());
        self.rewire(|state| state.addresses.dials.entry(target).or_default().end(outcome));
    }

    /// Runs a connection that another node has dialed, until it ends. `interface` is the one that it came in on.
    pub async fn accept(self: Arc<Self>, connection: Connection, interface: Option<NonZeroU32>) {
        let caller = connection.far.ip();
        if let Err(error) = self.run(connection, Origin::Accepted { interface }).await {
            self.note_refusal(caller, &error);
        }
    }

    pub(crate) fn note_refusal(&self, caller: IpAddr, error: &io::Error) {
        if [ErrorKind::PermissionDenied, ErrorKind::Unsupported, ErrorKind::AlreadyExists].contains(&error.kind()) {
            self.rewire(|state| state.addresses.refuse(caller, error.to_string()));
        }
    }

    /// `Ok` means that the connection leads back to this node.
    async fn run(self: &Arc<Self>, connection: Connection, origin: Origin) -> io::Result<()> {
        let Connection { near, far: address, open: opener, mut incoming } = connection;
        let interface = lock(&self.state).addresses.interfaces.0.iter().find(|one| near == one.address).cloned();
        let (first, dialed, arrival) = match origin {
            Origin::Dialed { target, handshake, .. } => (None, Some((target, handshake)), None),
            Origin::Accepted { interface } => {
                (Some(within(SILENCE, async { incoming.next().await.ok_or_else(hung_up) }).await?), None, interface)
            }
        };
        let mesh = self.clone();
        let _driver = spawn_scoped(incoming.map(move |stream| spawn(mesh.clone().answer(stream))).collect());
        let mut channel: Channel<Greeting, Greeting> = match first {
            Some(first) => first.cast(),
            None => within(SILENCE, opener()).await?.cast(),
        };
        // An address that is on no known interface is on a cable whose carrier has yet to show.
        let asked = interface.as_ref().map(|interface| interface.index);
        let roundabout = near.is_ipv4() && arrival.is_some() && arrival != asked;
        channel.writer.send(&(self.profile.clone(), roundabout)).await?;
        let (peer, roundabout) = channel.reader.receive().await?;
        let ending = if (&peer.id, peer.incarnation) == (&self.profile.id, self.profile.incarnation) {
            Ok(())
        } else if roundabout && matches!(origin, Origin::Dialed { is_seed: false, .. }) {
            Err(io::Error::other("that address is on another of its cables"))
        } else {
            let (quality, ending) = Default::default();
            let path = Path { peer, address, interface, dialed, quality, opener, ending };
            self.keep(Arc::new(path), channel.cast()).await
        };
        if ending.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::AlreadyExists) {
            // The other side has yet to read why.
            sleep(Duration::from_millis(200)).await;
        }
        ending
    }

    async fn keep(&self, path: Arc<Path>, mut channel: Channel<Verdict, Verdict>) -> io::Result<()> {
        let (duplicate, mut sent) = (|cause: String| io::Error::new(ErrorKind::AlreadyExists, cause), Sent::default());
        let verdict = check_identity(&self.members(), &path.peer).map(|()| self.news(&mut sent, &path.peer.id));
        channel.writer.send(&verdict).await?;
        verdict.map_err(duplicate)?;
        let Gossip { reports, changes } = channel.reader.receive().await?.map_err(duplicate)?;
        let mut verdict = Ok(());
        self.rewire(|state| {
            verdict = check_identity(&state.members, &path.peer);
            if verdict.is_ok() {
                state.paths.push(path.clone());
                if let Some((target, _)) = path.dialed {
                    state.addresses.dials.entry(target).or_default().connected(path.peer.id.clone());
                }
                reports.into_iter().for_each(|report| _ = state.hear(report));
            }
        });
        verdict.map_err(duplicate)?;
        self.merge(&changes);
        let Channel { reader, writer } = channel.cast();
        let cause = tokio::select! {
            biased;
            cause = path.ending.wait() => cause.clone(),
            Err(error) = self.listen(reader) => error.to_string(),
            Err(error) = self.speak(writer, sent, &path.peer.id) => error.to_string(),
        };
        let _ = path.ending.set(cause.clone());
        self.rewire(|state| state.paths.retain(|other| !Arc::ptr_eq(other, &path)));
        Err(io::Error::other(cause))
    }
}
