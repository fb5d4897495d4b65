//! A network in memory. As under TCP, what is sent over a cut link is held, and arrives if the link heals in time.

use super::executor::Process;
use futures_util::future::BoxFuture;
use pyrosome_mesh::{BulkStream, Channel, Connection, Mesh, Simulation, Target, Transport, lock};
use pyrosome_probe::Interface;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
/// A stream takes this many writes that nobody has read, and then makes its writer wait.
const WINDOW: usize = 64;

/// From one node to another, by their indices.
pub type Link = (usize, usize);

type Listener = (Weak<Mesh>, Arc<Process>);

pub fn address(node: usize) -> SocketAddr {
    (Ipv4Addr::new(10, 0, 0, node as u8 + 1), 7000).into()
}

fn latency((from, to): Link) -> Duration {
    Duration::from_millis(1 + (from + to) as u64 % 3)
}

#[derive(Default)]
pub struct Network {
    /// No packet passes.
    pub cut: Mutex<BTreeSet<Link>>,
    /// No new connection passes, as behind a firewall.
    pub walled: Mutex<BTreeSet<Link>>,
    held: Mutex<Vec<Waker>>,
    pub listeners: Mutex<BTreeMap<usize, Listener>>,
}

impl Network {
    pub fn heal(&self) {
        lock(&self.cut).clear();
        lock(&self.walled).clear();
        lock(&self.held).drain(..).for_each(Waker::wake);
    }

    pub fn passes(&self, (one, other): Link) -> bool {
        let cut = lock(&self.cut);
        !cut.contains(&(one, other)) && !cut.contains(&(other, one))
    }

    pub fn admits(&self, link: Link) -> bool {
        self.passes(link) && !lock(&self.walled).contains(&link)
    }
}

enum Packet {
    Bytes(Vec<u8>),
    Stream(Box<Channel>),
    End,
}

/// One direction of a stream.
#[derive(Default)]
struct Pipe {
    packets: VecDeque<(Instant, Packet)>,
    reader: Option<Waker>,
    writer: Option<Waker>,
    is_closed: bool,
    /// The reader's own end of the connection is gone.
    is_aborted: bool,
}

impl Pipe {
    fn push(&mut self, link: Link, packet: Packet) -> io::Result<()> {
        if self.is_closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        self.is_closed = matches!(packet, Packet::End);
        self.packets.push_back((Instant::now() + latency(link), packet));
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
        Ok(())
    }
}

struct Sender(Link, Arc<Mutex<Pipe>>);

struct Receiver {
    network: Arc<Network>,
    link: Link,
    pipe: Arc<Mutex<Pipe>>,
    timer: Pin<Box<Sleep>>,
}

impl Receiver {
    fn poll_packet(&mut self, context: &mut Context<'_>) -> Poll<Packet> {
        let mut pipe = lock(&self.pipe);
        pipe.reader = Some(context.waker().clone());
        if pipe.is_aborted || pipe.is_closed && pipe.packets.is_empty() {
            return Poll::Ready(Packet::End);
        }
        let Some(&(arrival, _)) = pipe.packets.front() else { return Poll::Pending };
        if arrival > Instant::now() {
            self.timer.as_mut().reset(arrival);
            ready!(self.timer.as_mut().poll(context));
        }
        if lock(&self.network.cut).contains(&self.link) {
            lock(&self.network.held).push(context.waker().clone());
            return Poll::Pending;
        }
        pipe.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(pipe.packets.pop_front().unwrap().1)
    }
}

impl AsyncRead for Receiver {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Packet::Bytes(mut bytes) = ready!(self.poll_packet(context)) {
            if bytes.len() > into.remaining() {
                lock(&self.pipe).packets.push_front((Instant::now(), Packet::Bytes(bytes.split_off(into.remaining()))));
            }
            into.put_slice(&bytes);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Sender {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut pipe = lock(&self.1);
        if pipe.packets.len() >= WINDOW && !pipe.is_closed {
            pipe.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(pipe.push(self.0, Packet::Bytes(bytes.to_vec())).map(|()| bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(lock(&self.1).push(self.0, Packet::End))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = lock(&self.1).push(self.0, Packet::End);
    }
}

/// The pipes of one connection.
struct Wire {
    network: Arc<Network>,
    pipes: Mutex<Vec<(Link, Weak<Mutex<Pipe>>)>>,
}

/// Hangs up all streams of a connection when it is dropped.
struct End(Arc<Wire>, Link, Receiver);

impl Wire {
    fn pipe(&self, link: Link) -> (Sender, Receiver) {
        let (pipe, mut pipes) = (Arc::<Mutex<Pipe>>::default(), lock(&self.pipes));
        pipes.retain(|(_, pipe)| pipe.strong_count() > 0);
        pipes.push((link, Arc::downgrade(&pipe)));
        let timer = Box::pin(sleep(Duration::ZERO));
        (Sender(link, pipe.clone()), Receiver { network: self.network.clone(), link, pipe, timer })
    }

    /// The end that sends over `link`. New streams go out through `opener`, and come in through `opened`.
    fn end(self: &Arc<Self>, link @ (near, far): Link, opener: Sender, opened: Receiver) -> Connection {
        let (wire, mut end) = (self.clone(), End(self.clone(), link, opened));
        let open = move || -> BoxFuture<'static, _> {
            let ((send, far_receive), (far_send, receive)) = (wire.pipe(link), wire.pipe((far, near)));
            let (opener, far_end) = (&opener, Packet::Stream(Box::new(Channel::new(far_receive, far_send))));
            let sent = lock(&opener.1).push(link, far_end);
            Box::pin(std::future::ready(sent.map(|()| Channel::new(receive, send))))
        };
        let incoming = futures_util::stream::poll_fn(move |context| end.poll_stream(context));
        Connection { near: address(near).ip(), far: address(far), open: Box::new(open), incoming: Box::pin(incoming) }
    }
}

impl End {
    fn poll_stream(&mut self, context: &mut Context<'_>) -> Poll<Option<Channel>> {
        self.2.poll_packet(context).map(|packet| if let Packet::Stream(stream) = packet { Some(*stream) } else { None })
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let pipes = lock(&self.0.pipes).clone();
        for (link, pipe) in pipes.into_iter().filter_map(|(link, pipe)| Some((link, pipe.upgrade()?))) {
            let mut pipe = lock(&pipe);
            if link == self.1 {
                let _ = pipe.push(link, Packet::End);
            } else {
                pipe.is_aborted = true;
                pipe.reader.take().into_iter().for_each(Waker::wake);
            }
        }
    }
}

/// One node's way into the network.
pub struct Nic(pub Arc<Network>, pub usize);

impl Transport for Nic {
    fn interfaces(&self) -> Vec<Interface> {
        let (address, netmask) = (Ipv4Addr::new(10, 0, 0, self.1 as u8 + 1), Ipv4Addr::new(255, 255, 255, 0));
        vec![Interface { name: "eth0".to_owned(), index: NonZeroU32::MIN, address, netmask }]
    }

    fn dial(&self, target: Target) -> BoxFuture<'_, io::Result<(Connection, Duration)>> {
        Box::pin(async move {
            let IpAddr::V4(ip) = target.address.ip() else { unreachable!() };
            let (near, far) = (self.1, usize::from(ip.octets()[3]) - 1);
            let (there, back) = ((near, far), (far, near));
            sleep(2 * latency(there)).await;
            if !self.0.admits(there) {
                sleep(CONNECT_DEADLINE).await;
                return Err(ErrorKind::TimedOut.into());
            }
            let listener = lock(&self.0.listeners).get(&far).filter(|(_, process)| !process.is_dead()).cloned();
            let listener = listener.and_then(|(mesh, process)| Some((mesh.upgrade()?, process)));
            let (mesh, process) = listener.ok_or(ErrorKind::ConnectionRefused)?;
            let wire = Arc::new(Wire { network: self.0.clone(), pipes: Mutex::default() });
            let ((opener, far_opened), (far_opener, opened)) = (wire.pipe(there), wire.pipe(back));
            process.spawn(Box::pin(mesh.accept(wire.end(back, far_opener, far_opened), None)));
            Ok((wire.end(there, opener, opened), 2 * latency(there)))
        })
    }

    /// Every node has the models.
    fn dial_bulk(&self, _: Target) -> BoxFuture<'_, io::Result<Box<dyn BulkStream>>> {
        panic!("files were to be sent")
    }
}
