use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use pyrosome_comm::{ClusterKey, Error, Group, GroupConfig, Listener, Transport};

use crate::common::{LOOPBACK, launch, network, plan, run_with};

fn connect(config: GroupConfig) -> Result<Group, Error> {
    Group::connect(Listener::bind(LOOPBACK).unwrap(), config)
}

#[test]
fn each_pair_gets_its_best_transport_and_keeps_the_reason_for_less() {
    let configure = |config: &mut GroupConfig| config.transport = (config.rank == 1).then_some(network());
    let links = run_with(3, configure, |group| {
        group.links().into_iter().map(|link| (link.peer, link.transport, link.fallback_reason)).collect::<Vec<_>>()
    });
    let fallback = (1, network(), Some(format!("rank 1 is set to use {}", network())));
    assert_eq!(links[0], [fallback.clone(), (2, Transport::Shm, None)]);
    assert_eq!(links[1], [(0, network(), None), (2, network(), None)]);
    assert_eq!(links[2], [(0, Transport::Shm, None), fallback]);
}

#[test]
fn a_demanded_transport_that_cannot_be_had_is_refused_on_every_rank() {
    let mut ranks = plan(3);
    ranks[1].1.transport = Some(Transport::Shm);
    ranks[2].1.transport = Some(Transport::Tcp);
    for error in launch(ranks, |group| group.unwrap_err().to_string()) {
        assert!(error.starts_with("rank 1 and rank 2 cannot use shm: rank 2 is set to use tcp"), "{error}");
    }
}

#[test]
fn strangers_at_the_listener_neither_break_nor_stall_set_up() {
    let mut ranks = plan(2);
    let (second, first) = (ranks.pop().unwrap(), ranks.pop().unwrap());
    let address = first.1.addresses[0];
    let host = thread::spawn(|| Group::connect(first.0, first.1)?.all().barrier());

    let mut stalled: Vec<_> = (0..140).map(|_| TcpStream::connect(address).unwrap()).collect();
    stalled[139].write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    stalled[138].write_all(&[0x16, 3, 1, 2]).unwrap();
    drop(TcpStream::connect(address).unwrap());

    let stranger = |change: fn(&mut GroupConfig)| {
        let mut config = second.1.clone();
        change(&mut config);
        connect(config).unwrap_err()
    };
    let error = stranger(|config| config.key = ClusterKey::generate().unwrap());
    assert!(matches!(&error, Error::WrongKey { peer } if peer.rank == 0), "{error}");
    let error = stranger(|config| config.epoch = 8);
    assert!(matches!(error, Error::WrongGroup { .. }) && error.to_string().contains("epoch is 7, not 8"), "{error}");
    let error = stranger(|config| config.addresses.push(config.addresses[1]));
    assert!(error.to_string().contains("counts 2 ranks, not 3"), "{error}");

    Group::connect(second.0, second.1).unwrap().all().barrier().unwrap();
    host.join().unwrap().unwrap();
}

#[test]
fn a_rank_that_never_comes_is_named() {
    for absent in [0, 1] {
        let mut ranks = plan(2);
        let _still_listening = ranks.remove(absent);
        ranks[0].1.connect_timeout = Duration::from_millis(200);
        assert_eq!(launch(ranks, |group| group.unwrap_err().peer()), [Some(absent)]);
    }
}

#[test]
fn impossible_configurations_are_refused() {
    let (_listener, config) = plan(1).remove(0);
    let with = |rank, size| GroupConfig::new(rank, vec![config.addresses[0]; size], config.key.clone(), 0);
    assert!(matches!(connect(with(0, 0)), Err(Error::GroupSize { size: 0 })));
    assert!(matches!(connect(with(0, 65)), Err(Error::GroupSize { size: 65 })));
    assert!(matches!(connect(with(2, 2)), Err(Error::NoSuchRank { rank: 2, size: 2 })));
    let mut hasty = with(0, 2);
    hasty.silence = Duration::ZERO;
    assert!(matches!(connect(hasty), Err(Error::ZeroDeadline { setting: "silence" })));
}

#[test]
fn endless_deadlines_are_accepted() {
    let configure = |config: &mut GroupConfig| {
        (config.connect_timeout, config.timeout, config.silence) = (Duration::MAX, Duration::MAX, Duration::MAX);
    };
    assert_eq!(run_with(2, configure, |mut group| group.all().all_gather(b"x").unwrap().len()), [2, 2]);
}
