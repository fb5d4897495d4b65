//! Teams in which only some pairs are neighbours.

use std::sync::atomic::{AtomicUsize, Ordering};

use pyrosome_comm::{Error, Group, GroupConfig, Transport};

use crate::collectives::check_every_collective;
use crate::common::{launch, plan, run_with, sized, transports};

/// Each member and the next, and if `closed` the last and the first.
pub fn edges(members: &[usize], closed: bool) -> Vec<[usize; 2]> {
    let count = members.len() - usize::from(!closed);
    (0..count).map(|index| [members[index], members[(index + 1) % members.len()]]).collect()
}

fn on_line(size: usize, closed: bool, work: impl Fn(Group) + Sync) {
    run_with(size, |config| config.neighbours = Some(edges(&Vec::from_iter(0..size), closed)), work);
}

/// Runs the collectives that keep to neighbours, and returns the ranks that were sent anything.
pub fn ranks_reached(group: &mut Group, length: usize) -> Vec<usize> {
    let (size, before) = (group.size(), group.bytes_sent());
    let mut team = group.all();
    team.all_reduce(&mut vec![1.0; length]).unwrap();
    team.reduce_scatter(&vec![1.0; size * length], &vec![length; size]).unwrap();
    team.all_gather(&vec![1; length]).unwrap();
    (0..size).for_each(|root| team.broadcast(root, &mut vec![1; length]).unwrap());
    (0..size).filter(|&rank| group.bytes_sent()[rank] > before[rank]).collect()
}

#[test]
fn chains_and_rings_give_the_bits_of_a_mesh() {
    for (members, closed) in
        [(&[0, 1, 2][..], false), (&[2, 0, 3, 1], false), (&[0, 1, 2, 3], true), (&[4, 1, 0, 2, 3], true)]
    {
        for transport in transports() {
            let configure = |config: &mut GroupConfig| {
                (config.transport, config.neighbours) = (Some(transport), Some(edges(members, closed)));
            };
            // Around the end of a piece, and longer than the links hold.
            let lengths = [0, 1, 2, 3, 4, 8193, 61_439, 61_440, 61_441, 122_880, 600_001];
            let lengths = sized(&lengths[..], &[0, 3, 61_441]);
            run_with(members.len(), configure, |mut group| check_every_collective(&mut group, members, lengths));
        }
    }
}

#[test]
fn parts_of_a_ring_and_teams_that_skip_a_member_work_too() {
    on_line(6, true, |mut group| {
        for members in [&[4, 5, 0, 1][..], &[0, 2, 4], &[3, 2], &[5, 4, 3, 2, 1, 0]] {
            if members.contains(&group.rank()) {
                check_every_collective(&mut group, members, &[5, 40_000]);
            }
        }
    });
}

#[test]
fn only_neighbours_are_sent_anything() {
    for closed in [false, true] {
        on_line(5, closed, |mut group| {
            let rank = group.rank();
            let is_next = |other: &usize| other.abs_diff(rank) == 1 || (closed && other.abs_diff(rank) == 4);
            for length in [1, sized(100_000, 10_000)] {
                assert_eq!(ranks_reached(&mut group, length), Vec::from_iter((0..5).filter(is_next)));
            }
        });
    }
}

#[test]
fn a_small_sum_takes_as_few_messages_as_on_a_mesh_and_a_large_one_crosses_a_cable_once_each_way() {
    on_line(4, true, |mut group| {
        group.all().all_reduce(&mut [1.0; 2048]).unwrap();
        assert_eq!((group.traffic().messages, group.traffic().bytes), (3, 3 * 8192));
        let before = group.bytes_sent();
        group.all().all_reduce(&mut vec![1.0; 1 << 20]).unwrap();
        assert_eq!(group.bytes_sent().iter().zip(before).map(|(now, before)| now - before).max(), Some(4 << 20));
    });
}

#[test]
fn a_relayed_barrier_holds_until_all_have_come() {
    for closed in [false, true] {
        let arrivals = AtomicUsize::new(0);
        on_line(6, closed, |mut group| {
            for round in 1..=sized(50, 10) {
                arrivals.fetch_add(1, Ordering::SeqCst);
                group.all().barrier().unwrap();
                assert!(arrivals.load(Ordering::SeqCst) >= 6 * round);
            }
        });
    }
}

#[test]
fn a_disagreement_reaches_the_farthest_member_and_the_group_carries_on() {
    for closed in [false, true] {
        on_line(5, closed, |mut group| {
            let rank = group.rank();
            for (odd_one, usual, odd) in [(0, 4, 5), (4, 10, 500_000), (2, 500_000, 900_000)] {
                let error = group.all().all_reduce(&mut vec![0.0; if rank == odd_one { odd } else { usual }]);
                assert!(error.unwrap_err().to_string().contains("did not match this rank's all-reduce"));
            }
            let mut values = [1.0];
            group.all().all_reduce(&mut values).unwrap();
            assert_eq!(values, [5.0]);
        });
    }
}

#[test]
fn a_member_that_has_left_is_named_to_all() {
    on_line(5, false, |mut group| {
        if group.rank() > 0 {
            let error = group.all().all_reduce(&mut [1.0]).unwrap_err().to_string();
            assert!(error.contains("rank 0 has left"), "{error}");
            group.among(&[1, 2, 3, 4]).unwrap().barrier().unwrap();
        }
    });
}

#[test]
fn a_forced_transport_binds_only_neighbours() {
    let configure = |config: &mut GroupConfig| {
        (config.transport, config.hosts) = (Some(Transport::Shm), vec![0, 0, 1]);
        config.neighbours = Some(vec![[0, 1]]);
    };
    let links = run_with(3, configure, |group| Vec::from_iter(group.links().iter().map(|link| link.transport)));
    assert_eq!(links[0], [Transport::Shm, Transport::Tcp]);
}

#[test]
fn impossible_or_differing_neighbours_are_refused() {
    let errors = |pairs: [Vec<[usize; 2]>; 2]| {
        let mut ranks = plan(2);
        for ((_, config), pairs) in ranks.iter_mut().zip(pairs) {
            config.neighbours = Some(pairs);
        }
        ranks[0].1.connect_timeout = std::time::Duration::from_secs(3);
        launch(ranks, Result::unwrap_err)
    };
    let found = errors([vec![[0, 2]], vec![[1, 1]]]);
    assert!(matches!(found[..], [Error::NoSuchRank { rank: 2, .. }, Error::OwnRank { rank: 1 }]), "{found:?}");
    assert!(errors([vec![], vec![[0, 1]]])[1].to_string().contains("other pairs of ranks for neighbours"));
}
