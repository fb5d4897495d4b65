use std::time::Duration;
use std::{fs, thread};

use pyrosome_comm::{Group, RdmaLinkLayer, Transport, rdma_survey};

use super::{hosts, is_uc, run, sum_is_right};
use crate::collectives::check_every_collective;
use crate::common::{bytes, launch};
use crate::rings::{edges, ranks_reached};

const LENGTHS: [usize; 3] = [0, 7, 40_001];

/// The bytes that each device has put on its cable.
fn wire() -> Vec<u64> {
    let read = |device| fs::read_to_string(format!("/sys/class/net/veth{device}/statistics/tx_bytes")).unwrap();
    (0..12).map(|device| read(device).trim().parse().unwrap()).collect()
}

/// The devices that carry more than test messages and neighbour discovery during `work`.
pub fn busy_devices(work: impl FnOnce()) -> Vec<usize> {
    let before = wire();
    work();
    wire()
        .into_iter()
        .enumerate()
        .filter(|&(device, bytes)| bytes > before[device] + 75_000)
        .map(|(at, _)| at)
        .collect()
}

fn transports(group: &Group) -> Vec<Transport> {
    group.links().iter().map(|link| link.transport).collect()
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn the_survey_lists_what_the_kernel_has() {
    let survey = rdma_survey();
    assert_eq!(survey.devices.len(), 12);
    let device = survey.devices.iter().find(|device| device.name == "rxe3").unwrap();
    assert_eq!((device.open_errno, device.domain_errno, device.register_errno), (None, None, None));
    let [port] = &device.ports[..] else { panic!("{device:?}") };
    assert_eq!((port.number, &port.state[..], port.link_layer), (1, "active", RdmaLinkLayer::Ethernet));
    let gid = port.gids.iter().find(|gid| gid.address.to_string() == "10.77.1.2").unwrap();
    let kernels = fs::read_to_string(format!("/sys/class/infiniband/rxe3/ports/1/gids/{}", gid.index)).unwrap();
    assert!(kernels.trim().ends_with("ffff:0a4d:0102"));
    assert!(is_uc() || gid.netdev.as_deref() == Some("veth3"));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn messages_of_every_size_wait_for_a_receiver_that_is_late() {
    // Far more than there are receives, and then lengths around the ends of slots.
    let around = |slot: usize| [slot - 65, slot - 64, slot - 63, 2 * slot - 128];
    let lengths = [&Vec::from_iter(0..300)[..], &around(16 << 10), &around(32 << 10), &[3_000_000, 0]].concat();
    launch(hosts(&[&[0], &[1]], None), |group| {
        let mut group = group.unwrap();
        let other = 1 - group.rank();
        if other == 0 {
            let pairs = run("rdma resource show qp");
            assert_eq!(pairs.matches(if is_uc() { "type UC state RTS" } else { "type RC state RTS" }).count(), 2);
            thread::sleep(Duration::from_millis(200));
        }
        lengths.iter().for_each(|&length| group.send(other, 0, &bytes(length, length)).unwrap());
        lengths.iter().for_each(|&length| assert!(group.receive(other, 0).unwrap() == bytes(length, length)));
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_full_mesh_of_four_finds_its_six_cables() {
    let ranks = hosts(&[&[0, 2, 4], &[1, 6, 8], &[3, 7, 10], &[5, 9, 11]], None);
    let busy = busy_devices(|| {
        launch(ranks, |group| {
            let mut group = group.unwrap();
            assert_eq!(transports(&group), [Transport::Rdma; 3]);
            assert!(group.links().iter().all(|link| link.fallback_reason.is_none()));
            check_every_collective(&mut group, &[0, 1, 2, 3], &LENGTHS);
        });
    });
    assert_eq!(busy, Vec::from_iter(0..12));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_ring_of_four_needs_four_cables_and_a_chain_three() {
    for closed in [true, false] {
        let mut ranks = hosts(&[&[7, 0], &[1, 2], &[3, 4], &[5, 6]], Some(Transport::Rdma));
        ranks.iter_mut().for_each(|(_, config)| config.neighbours = Some(edges(&[0, 1, 2, 3], closed)));
        let busy = busy_devices(|| {
            launch(ranks, |group| {
                let mut group = group.unwrap();
                let cabled = group.links().into_iter().filter(|link| link.transport == Transport::Rdma);
                assert_eq!(Vec::from_iter(cabled.map(|link| link.peer)), ranks_reached(&mut group, 3000));
                check_every_collective(&mut group, &[0, 1, 2, 3], &LENGTHS);
            });
        });
        assert_eq!(busy, Vec::from_iter(0..if closed { 8 } else { 6 }));
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn two_ranks_of_one_host_can_share_a_port() {
    launch(hosts(&[&[0], &[0]], Some(Transport::Rdma)), |group| sum_is_right(&mut group.unwrap()));
}
