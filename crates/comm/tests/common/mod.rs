//! Groups whose ranks are threads, on the loopback interface.
#![allow(dead_code, reason = "each test program uses its own part")]

pub mod moe;
pub mod table;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use pyrosome_comm::{ClusterKey, Error, Group, GroupConfig, Listener, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Far longer than anything takes on a loaded machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// A group of 64 in one process holds two sockets at each end of 2016 pairs, and during set-up each pair's memory.
const DESCRIPTORS: u64 = 11_000;

/// The listener and configuration of each rank of a new group.
pub fn plan(size: usize) -> Vec<(Listener, GroupConfig)> {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.map_or(DESCRIPTORS, |maximum| maximum.min(DESCRIPTORS));
    if limit.current.is_some_and(|current| current < wanted) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit }).unwrap();
    }
    let key = ClusterKey::generate().unwrap();
    let listeners: Vec<_> = (0..size).map(|_| Listener::bind(LOOPBACK).unwrap()).collect();
    let addresses: Vec<_> = listeners.iter().map(|listener| SocketAddr::new(LOOPBACK, listener.port())).collect();
    let config = |rank| {
        let mut config = GroupConfig::new(rank, addresses.clone(), key.clone(), 7);
        (config.connect_timeout, config.timeout, config.silence) = (PATIENCE, PATIENCE, PATIENCE);
        config
    };
    listeners.into_iter().enumerate().map(|(rank, listener)| (listener, config(rank))).collect()
}

/// Connects each planned rank in a thread of its own, and gives the outcome to `work`.
pub fn launch<T: Send>(ranks: Vec<(Listener, GroupConfig)>, work: impl Fn(Result<Group, Error>) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let start = |(listener, config)| scope.spawn(|| work(Group::connect(listener, config)));
        let threads: Vec<_> = ranks.into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Whether `scripts/test-rdma` runs this.
pub fn has_soft_roce() -> bool {
    std::env::var_os("PYROSOME_TEST_RDMA").is_some()
}

/// The transport between hosts.
pub fn network() -> Transport {
    if has_soft_roce() { Transport::Rdma } else { Transport::Tcp }
}

pub fn transports() -> Vec<Transport> {
    if has_soft_roce() { vec![Transport::Rdma] } else { vec![Transport::Shm, Transport::Tcp] }
}

/// Soft-RoCE's emulated guest computes and copies about a hundred times more slowly, so it gets less data.
pub fn sized<T>(usual: T, emulated: T) -> T {
    if has_soft_roce() { emulated } else { usual }
}

pub fn run_with<T: Send>(size: usize, adjust: impl Fn(&mut GroupConfig), work: impl Fn(Group) -> T + Sync) -> Vec<T> {
    let mut ranks = plan(size);
    ranks.iter_mut().for_each(|(_, config)| adjust(config));
    let neighbours = ranks[0].1.neighbours.clone();
    let are_neighbours =
        |a, b| neighbours.as_ref().is_none_or(|pairs| pairs.contains(&[a, b]) || pairs.contains(&[b, a]));
    launch(ranks, |group| {
        let group = group.unwrap();
        // A fallback would pass any test without RDMA.
        for link in group.links().iter().filter(|link| are_neighbours(group.rank(), link.peer)) {
            assert!([Transport::Shm, network()].contains(&link.transport), "{group:?}");
        }
        work(group)
    })
}

/// Runs `work` on every rank, once over each transport.
pub fn on_each_transport(size: usize, work: impl Fn(Group) + Sync) {
    for transport in transports() {
        run_with(size, |config| config.transport = Some(transport), &work);
    }
}

/// SplitMix64.
pub fn random(seed: usize) -> impl Iterator<Item = u64> {
    (1_u64..).map(move |step| {
        let mut bits = ((seed as u64) << 32).wrapping_add(step).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    })
}

pub fn bytes(seed: usize, length: usize) -> Vec<u8> {
    let mut words = random(seed).take(length.div_ceil(8)).map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened();
    words.truncate(length);
    words
}

/// Values of very different sizes, so that the order of additions shows in the bits.
pub fn floats(seed: usize, length: usize) -> Vec<f32> {
    random(seed).take(length).map(|bits| bits as i32 as f32 / (1_u64 << (bits >> 59)) as f32).collect()
}
