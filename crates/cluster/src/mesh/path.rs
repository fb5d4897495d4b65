//! A path: one lasting connection to a neighbour. Its first stream carries gossip, and each further one a call.

use super::gossip::{Gossip, Told};
use super::targets::Target;
use crate::Node;
use crate::report::Profile;
use crate::state::State;
use crate::wire::{Channel, SILENCE, within};
use pyrosome_probe::Interface;
use serde::{Deserialize, Serialize};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_rustls::TlsStream;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use yamux::{Connection, Mode};

/// Far more than the requests that two nodes accept together. yamux ends a connection that passes it.
const MAX_STREAMS: usize = 4096;
const QUEUED_OPENINGS: usize = 64;

pub(crate) type PathStream = Compat<yamux::Stream>;
type Opener = mpsc::Sender<oneshot::Sender<PathStream>>;

#[derive(Clone, Copy)]
pub(super) enum Origin {
    Dialed { target: Target, is_seed: bool, handshake: Duration },
    Accepted { interface: Option<NonZeroU32> },
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    profile: Profile,
    /// The call came in on one cable but asked for the address of another. Linux answers such calls.
    roundabout: bool,
}

pub(crate) struct Path {
    pub peer: Profile,
    /// The far end.
    pub address: SocketAddr,
    /// The near end, unless that is loopback.
    pub interface: Option<Interface>,
    /// If this node dialed: the interface that it had to bind to, and how long TCP took to connect.
    pub dialed: Option<(Option<NonZeroU32>, Duration)>,
    opener: Opener,
    /// Why it ended.
    ending: watch::Sender<Option<String>>,
}

impl Path {
    pub async fn open(&self) -> io::Result<PathStream> {
        open(&self.opener).await
    }

    pub fn close(&self, cause: String) {
        self.ending.send_modify(|ending| _ = ending.get_or_insert(cause));
    }

    /// Waits until it ends, and gives the cause.
    pub async fn closed(&self) -> String {
        self.ending.subscribe().wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }
}

fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")
}

async fn open(opener: &Opener) -> io::Result<PathStream> {
    let (sender, stream) = oneshot::channel();
    let open = async {
        opener.send(sender).await.map_err(|_| hung_up())?;
        stream.await.map_err(|_| hung_up())
    };
    within(SILENCE, open).await
}

/// Moves the connection's bytes until it ends, opening streams on request and giving away those that the peer opens.
async fn drive(
    mut connection: Connection<Compat<TlsStream<TcpStream>>>,
    mut requests: mpsc::Receiver<oneshot::Sender<PathStream>>,
    mut on_stream: impl FnMut(PathStream),
) {
    let mut waiting = None;
    poll_fn(|context| {
        loop {
            if waiting.is_none()
                && let Poll::Ready(request) = requests.poll_recv(context)
            {
                waiting = request;
            }
            if waiting.is_some()
                && let Poll::Ready(stream) = connection.poll_new_outbound(context)
            {
                let (Ok(stream), Some(request)) = (stream, waiting.take()) else { return Poll::Ready(()) };
                let _ = request.send(stream.compat());
                continue;
            }
            match connection.poll_next_inbound(context) {
                Poll::Ready(Some(Ok(stream))) => on_stream(stream.compat()),
                Poll::Ready(_) => return Poll::Ready(()),
                Poll::Pending => return Poll::Pending,
            }
        }
    })
    .await;
}

impl State {
    /// Refuses a second node with the id of one that is up.
    fn check_identity(&self, peer: &Profile) -> Result<(), String> {
        match self.members.get(&peer.id).map(|known| &known.profile) {
            Some(known) if known.incarnation != peer.incarnation && self.members.is_up(&peer.id) => Err(format!(
                "nodes {} and {} have the same id {}, so one's state folder is a copy; \
                 stop the copy, delete `nodes` in its PYROSOME_HOME, and start it again",
                known.name, peer.name, peer.id
            )),
            _ => Ok(()),
        }
    }
}

impl Node {
    /// Runs a connection until it ends. `Ok` means that it leads back to this node.
    pub(super) async fn run_path(&self, stream: TlsStream<TcpStream>, origin: Origin) -> io::Result<()> {
        let socket = stream.get_ref().0;
        let (near, mut address) = (socket.local_addr()?.ip().to_canonical(), socket.peer_addr()?);
        address.set_ip(address.ip().to_canonical());
        let interface = self.peek(|state| state.mesh.interfaces.iter().find(|one| near == one.address).cloned());

        let mut config = yamux::Config::default();
        config.set_max_num_streams(MAX_STREAMS);
        let accepted = matches!(origin, Origin::Accepted { .. });
        let connection = Connection::new(stream.compat(), config, if accepted { Mode::Server } else { Mode::Client });
        let (opener, requests) = mpsc::channel(QUEUED_OPENINGS);
        let (first_sender, first) = oneshot::channel();
        let (node, mut first_sender) = (self.clone(), accepted.then_some(first_sender));
        let driver = tokio::spawn(drive(connection, requests, move |stream| match first_sender.take() {
            Some(sender) => _ = sender.send(stream),
            None => _ = tokio::spawn(node.clone().take_stream(stream)),
        }));

        let life = async {
            let (stream, dialed, arrival) = match origin {
                Origin::Dialed { target, handshake, .. } => {
                    (open(&opener).await?, Some((target.interface, handshake)), None)
                }
                Origin::Accepted { interface } => {
                    (within(SILENCE, async { first.await.map_err(|_| hung_up()) }).await?, None, interface)
                }
            };
            let mut channel = Channel::new(stream);
            let roundabout = arrival.zip(interface.as_ref()).is_some_and(|(arrival, asked)| arrival != asked.index);
            channel.writer.send(&Greeting { profile: self.0.profile.clone(), roundabout }).await?;
            let Greeting { profile: peer, roundabout } = channel.reader.receive().await?;
            if (&peer.id, peer.incarnation) == (&self.0.profile.id, self.0.profile.incarnation) {
                return Ok(());
            }
            if roundabout && matches!(origin, Origin::Dialed { is_seed: false, .. }) {
                return Err(io::Error::other("that address is on another of its cables"));
            }
            let ending = watch::Sender::new(None);
            self.keep_path(Arc::new(Path { peer, address, interface, dialed, opener, ending }), channel, origin).await
        };
        let ending = life.await;
        if ending.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::AlreadyExists) {
            // The other side has yet to read why.
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        driver.abort();
        ending
    }

    async fn keep_path(&self, path: Arc<Path>, mut channel: Channel, origin: Origin) -> io::Result<()> {
        let duplicate = |cause: String| io::Error::new(io::ErrorKind::AlreadyExists, cause);
        let mut told = Told::default();
        let verdict = self.peek(|state| state.check_identity(&path.peer).map(|()| told.news(state, &path.peer.id)));
        channel.writer.send(&verdict).await?;
        verdict.map_err(duplicate)?;
        let first = channel.reader.receive::<Result<Gossip, String>>().await?.map_err(duplicate)?;
        self.update(|state| {
            state.check_identity(&path.peer).map_err(duplicate)?;
            state.mesh.paths.push(path.clone());
            if let Origin::Dialed { target, .. } = origin {
                state.mesh.dials.entry(target).or_default().connected(path.peer.id.clone());
            }
            state.take_in(first);
            io::Result::Ok(())
        })?;

        let cause = tokio::select! {
            cause = path.closed() => cause,
            error = self.gossip(&mut channel, told, &path.peer.id) => error.to_string(),
        };
        path.close(cause.clone());
        self.update(|state| state.mesh.paths.retain(|other| !Arc::ptr_eq(other, &path)));
        Err(io::Error::other(cause))
    }
}
