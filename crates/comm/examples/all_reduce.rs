//! Times an all-reduce between two ranks over each transport, beside a bare socket exchange of the same bytes.
//!
//! `cargo run --release -p pyrosome-comm --example all_reduce`, on a machine with two idle cores.

use std::error::Error;
use std::hint::black_box;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use pyrosome_comm::{ClusterKey, Group, GroupConfig, Listener, Transport};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn main() -> Outcome<()> {
    println!("Median time of one operation, and its ratio to the bare exchange (non-blocking, spinning, unencrypted)");
    println!("{:>10} {:>12} {:>20} {:>20}", "bytes", "bare socket", "all-reduce, tcp", "all-reduce, shm");
    for (bytes, repeats) in [(4 << 10, 20_000), (8 << 10, 20_000), (256 << 10, 1000), (16 << 20, 30)] {
        let bare = bare_exchange(bytes, repeats)?;
        let beside_bare = |time: Duration| format!("{time:.1?} ({:.2}x)", time.div_duration_f64(bare));
        let tcp = beside_bare(all_reduce(Transport::Tcp, bytes, repeats)?);
        let shm = beside_bare(all_reduce(Transport::Shm, bytes, repeats)?);
        println!("{bytes:>10} {bare:>12.1?} {tcp:>20} {shm:>20}");
    }
    Ok(())
}

fn all_reduce(transport: Transport, bytes: usize, repeats: usize) -> Outcome<Duration> {
    let key = ClusterKey::generate()?;
    let (first, second) = (Listener::bind(LOOPBACK)?, Listener::bind(LOOPBACK)?);
    let addresses = [&first, &second].map(|listener| SocketAddr::new(LOOPBACK, listener.port()));
    on_two_threads([(0, first), (1, second)], |(rank, listener)| {
        let mut config = GroupConfig::new(rank, addresses.into(), key.clone(), 0);
        config.transport = Some(transport);
        let mut group = Group::connect(listener, config)?;
        let mut values = vec![0.0; bytes / size_of::<f32>()];
        median_time(repeats, || Ok(group.all().all_reduce(black_box(&mut values))?))
    })
}

fn bare_exchange(bytes: usize, repeats: usize) -> Outcome<Duration> {
    let listener = TcpListener::bind((LOOPBACK, 0))?;
    on_two_threads([TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0], |mut socket| {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let (outgoing, mut incoming) = (vec![1; bytes], vec![0; bytes]);
        median_time(repeats, || {
            let (mut sent, mut received) = (0, 0);
            while sent < bytes || received < bytes {
                if sent < bytes {
                    sent += moved(socket.write(&outgoing[sent..]))?;
                }
                if received < bytes {
                    received += moved(socket.read(&mut incoming[received..]))?;
                }
            }
            Ok(())
        })
    })
}

fn moved(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            // Without this, two threads that start on one core would take a whole time slice per exchange.
            thread::yield_now();
            Ok(0)
        }
        other => other,
    }
}

fn on_two_threads<T: Send>([a, b]: [T; 2], work: impl Fn(T) -> Outcome<Duration> + Sync) -> Outcome<Duration> {
    thread::scope(|scope| {
        let other = scope.spawn(|| work(b));
        Ok(work(a)?.max(other.join().map_err(|_| "the second rank panicked")??))
    })
}

/// Ranks take turns at being early, so single operations alternate between short and long: each sample is a pair.
fn median_time(repeats: usize, mut operation: impl FnMut() -> Outcome<()>) -> Outcome<Duration> {
    let mut times = Vec::with_capacity(repeats / 2);
    for _ in 0..repeats / 2 {
        let start = Instant::now();
        operation()?;
        operation()?;
        times.push(start.elapsed() / 2);
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}
