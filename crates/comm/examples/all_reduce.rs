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
/// The machine's speed drifts, so the three take turns, and a ratio is the median of each round's.
const ROUNDS: usize = 41;

fn main() -> Outcome<()> {
    println!("Median time of one operation, and its ratio to the bare exchange (non-blocking, spinning, unencrypted)");
    println!("{:>10} {:>12} {:>20} {:>20}", "bytes", "bare socket", "all-reduce, tcp", "all-reduce, shm");
    for (bytes, repeats) in [(4 << 10, 1000), (8 << 10, 1000), (256 << 10, 50), (16 << 20, 2)] {
        let rounds = measure(bytes, repeats)?;
        let time = |index: usize| Duration::from_secs_f64(median(rounds.iter().map(|times| times[index])));
        let [tcp, shm] = [1, 2].map(|index| {
            format!("{:.1?} ({:.2}x)", time(index), median(rounds.iter().map(|times| times[index] / times[0])))
        });
        println!("{bytes:>10} {:>12.1?} {tcp:>20} {shm:>20}", time(0));
    }
    Ok(())
}

/// For each round: the seconds of a bare exchange, and of an all-reduce over TCP and over shared memory.
fn measure(bytes: usize, repeats: usize) -> Outcome<Vec<[f64; 3]>> {
    let (key, listener) = (ClusterKey::generate()?, TcpListener::bind((LOOPBACK, 0))?);
    let (near, far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    let listeners = || Outcome::Ok([Listener::bind(LOOPBACK)?, Listener::bind(LOOPBACK)?]);
    let (first, second) = (listeners()?, listeners()?);
    let rank = |rank: usize, mut socket: TcpStream, listeners: [Listener; 2], ports: [[u16; 2]; 2]| {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let mut groups = Vec::new();
        for ((listener, ports), transport) in listeners.into_iter().zip(ports).zip([Transport::Tcp, Transport::Shm]) {
            let mut config =
                GroupConfig::new(rank, ports.map(|port| SocketAddr::new(LOOPBACK, port)).into(), key.clone(), 0);
            config.transport = Some(transport);
            groups.push(Group::connect(listener, config)?);
        }
        let (outgoing, mut incoming, mut values) =
            (vec![1; bytes], vec![0; bytes], vec![0.0; bytes / size_of::<f32>()]);
        let round = |_| {
            let bare = median_seconds(repeats, || exchange(&mut socket, &outgoing, &mut incoming))?;
            let mut time =
                |group: &mut Group| median_seconds(repeats, || Ok(group.all().all_reduce(black_box(&mut values))?));
            Ok([bare, time(&mut groups[0])?, time(&mut groups[1])?])
        };
        (0..ROUNDS).map(round).collect::<Outcome<Vec<_>>>()
    };
    let ports = [0, 1].map(|index| [first[index].port(), second[index].port()]);
    thread::scope(|scope| {
        let other = scope.spawn(|| rank(1, far, second, ports));
        let rounds = rank(0, near, first, ports)?;
        other.join().map_err(|_| "the second rank panicked")??;
        Ok(rounds)
    })
}

fn exchange(socket: &mut TcpStream, outgoing: &[u8], incoming: &mut [u8]) -> Outcome<()> {
    let (mut sent, mut received) = (0, 0);
    while sent < outgoing.len() || received < incoming.len() {
        if sent < outgoing.len() {
            sent += moved(socket.write(&outgoing[sent..]))?;
        }
        if received < incoming.len() {
            received += moved(socket.read(&mut incoming[received..]))?;
        }
    }
    Ok(())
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

/// Ranks take turns at being early, so single operations alternate between short and long: each sample is a pair.
fn median_seconds(repeats: usize, mut operation: impl FnMut() -> Outcome<()>) -> Outcome<f64> {
    let mut times = Vec::with_capacity(repeats / 2);
    for _ in 0..repeats / 2 {
        let start = Instant::now();
        operation()?;
        operation()?;
        times.push(start.elapsed().as_secs_f64() / 2.0);
    }
    Ok(median(times.into_iter()))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
