//! Sharded tables.

use std::sync::Barrier;

use pyrosome_comm::engram::{Access, Engram};
use pyrosome_comm::ep::Layout;
use pyrosome_comm::{Error, ErrorKind, Group, Transport};

use crate::common::moe::{Layer, UNTOUCHED};
use crate::common::table::Table;
use crate::common::{on_each_transport, run_with, sized, transports};

#[test]
fn rows_come_from_every_kind_of_owner_in_any_order_of_layers() {
    for (hosts, row_bytes) in
        [(&[0][..], 1), (&[0, 0], 512), (&[0, 1, 2], 77), (&[0, 0, 1, 1, 2], 9000), (&[0, 1], sized(300_000, 130_000))]
    {
        let table = Table {
            rows: [[40, 3, 0, 17, 8], [0, 0, 5, 1, 2]].map(|rows| rows[..hosts.len()].to_vec()).into(),
            row_bytes,
        };
        run_with(
            hosts.len(),
            |config| config.hosts = hosts.to_vec(),
            |mut group| {
                let engram = table.create(&mut group);
                let mapped: Vec<_> = engram.access().iter().map(|access| *access == Access::Mapped).collect();
                assert_eq!(mapped, Vec::from_iter(hosts.iter().map(|&host| host == hosts[group.rank()])));

                let wanted = [0, 1].map(|layer| table.draw(layer, group.rank(), 60));
                let fetches = [0, 1].map(|layer| engram.fetch(&mut group, layer, &wanted[layer]).unwrap());
                drop(engram.fetch(&mut group, 0, &wanted[0]).unwrap());
                Layer::new(&vec![5; hosts.len()], Layout::Tokens).verify(&mut group, &[]);
                for (layer, fetch) in fetches.into_iter().enumerate().rev() {
                    let mut out = vec![UNTOUCHED; 60 * row_bytes];
                    fetch.wait(&mut group, &mut out).unwrap();
                    assert!(out == table.expected(layer, &wanted[layer]));
                }
                group.all().barrier().unwrap();
            },
        );
    }
}

#[test]
fn the_owner_makes_no_call_and_a_repeated_row_travels_once() {
    let (table, fetched) = (Table { rows: vec![vec![0, 5000]], row_bytes: sized(4096, 512) }, Barrier::new(2));
    on_each_transport(2, |mut group| {
        let engram = table.create(&mut group);
        let before = group.traffic().bytes;
        fetched.wait();
        let wanted: Vec<i64> = (0..15_000).map(|index| index * 7 % 5000).collect();
        let out = (group.rank() == 0).then(|| table.fetch(&engram, &mut group, &wanted));
        fetched.wait();
        match out {
            Some(out) => assert!(out.unwrap() == table.expected(0, &wanted)),
            None if group.links()[0].transport == Transport::Shm => assert_eq!(group.traffic().bytes, before),
            None => assert_eq!(group.traffic().bytes - before, 5000 * table.row_bytes as u64),
        }
    });
}

#[test]
fn an_owner_answers_between_its_own_long_messages() {
    let table = Table { rows: vec![vec![300, 300]], row_bytes: 2000 };
    on_each_transport(2, |mut group| {
        let engram = table.create(&mut group);
        for round in 0..sized(10, 2) {
            let wanted = table.draw(0, round, 500);
            let fetch = engram.fetch(&mut group, 0, &wanted).unwrap();
            let long = vec![round as u8; sized(9_000_000, 3_000_000)];
            assert!(group.all().all_gather(&long).unwrap().iter().all(|part| *part == long));
            let mut out = vec![UNTOUCHED; 500 * 2000];
            fetch.wait(&mut group, &mut out).unwrap();
            assert!(out == table.expected(0, &wanted));
        }
        group.all().barrier().unwrap();
    });
}

#[test]
fn rows_out_of_range_are_errors_and_the_table_still_works() {
    let table = Table { rows: vec![vec![256, 256]], row_bytes: 512 };
    on_each_transport(2, |mut group| {
        let engram = table.create(&mut group);
        assert_eq!(engram.total_rows(0).unwrap(), 512);
        for row in [512, -2, i64::MAX, i64::MIN] {
            assert!(matches!(table.fetch(&engram, &mut group, &[0, row]), Err(Error::NoSuchRow { rows: 512, .. })));
        }
        assert!(matches!(engram.fetch(&mut group, 1, &[0]), Err(Error::NoSuchLayer { .. })));
        assert!(matches!(engram.fetch(&mut Group::solo(), 0, &[0]), Err(Error::OtherGroup { .. })));
        assert!(engram.fetch(&mut group, 0, &[0, 511]).unwrap().wait(&mut group, &mut [0; 3]).is_err());
        assert_eq!(table.fetch(&engram, &mut group, &[-1]).unwrap(), [0; 512]);

        let wrong = vec![0; 256 * 512 - group.rank()];
        let kind = engram.write(&mut group, &[&wrong]).unwrap_err().kind();
        assert_eq!(kind, [ErrorKind::Refused, ErrorKind::Input][group.rank()]);
        assert!(
            table.fetch(&engram, &mut group, &[511, 0, 255, 256]).unwrap() == table.expected(0, &[511, 0, 255, 256])
        );
        group.all().barrier().unwrap();
    });
}

#[test]
fn a_table_that_one_rank_cannot_make_is_an_error_on_all() {
    on_each_transport(2, |mut group| {
        for (rows, row_bytes) in [(&[1][..], 0), (&[usize::MAX], 8), (&[1 << 50], 8), (&[1], 9), (&[1, 1], 8)] {
            let (rows, row_bytes) = if group.rank() == 0 { (rows, row_bytes) } else { (&[1][..], 8) };
            assert!(Engram::create(&mut group, rows, row_bytes).is_err());
        }
        Engram::create(&mut group, &[1], 8).unwrap();
    });
}

#[test]
#[allow(unsafe_code)]
fn a_shard_is_written_in_place_and_outlives_its_group() {
    on_each_transport(2, |mut group| {
        let (rank, engram) = (group.rank(), Engram::create(&mut group, &[3, 2], 5).unwrap());
        let shard = engram.shard(1).unwrap();
        // SAFETY: these are the shard's bytes, and no rank fetches before the barrier.
        unsafe { shard.as_ptr().write_bytes(rank as u8 + 1, shard.bytes()) };
        group.all().barrier().unwrap();
        let mut out = [0; 10];
        engram.fetch(&mut group, 1, &[3, 0]).unwrap().wait(&mut group, &mut out).unwrap();
        assert_eq!(out, [2, 2, 2, 2, 2, 1, 1, 1, 1, 1]);
        group.all().barrier().unwrap();
        drop((group, engram));
        // SAFETY: the shard is 10 bytes long and keeps them mapped.
        assert_eq!(unsafe { shard.as_ptr().add(9).read() }, rank as u8 + 1);
    });
}

#[test]
fn an_owner_that_is_gone_gives_an_error_or_zeros_and_never_a_crash() {
    let table = Table { rows: vec![vec![2, 2]], row_bytes: 8 };
    for (transport, masking) in transports().into_iter().flat_map(|transport| [(transport, false), (transport, true)]) {
        run_with(
            2,
            |config| (config.transport, config.masking) = (Some(transport), masking),
            |mut group| {
                let engram = Some(table.create(&mut group)).filter(|_| group.rank() == 0);
                group.all().barrier().unwrap();
                let Some(engram) = engram else { return drop(group.receive(0, 0)) };
                let without_table = table.fetch(&engram, &mut group, &[3]);
                group.send(1, 0, &[]).unwrap();
                assert!(matches!(group.receive(1, 0), Err(Error::Left { .. })));
                let without_rank = table.fetch(&engram, &mut group, &[3]);
                match transport {
                    Transport::Shm => assert_eq!(without_table.unwrap(), table.expected(0, &[3])),
                    _ => assert!(matches!(without_table, Err(Error::Refused { .. }))),
                }
                match (transport, masking) {
                    (_, true) => assert_eq!(without_rank.unwrap(), [0; 8]),
                    (Transport::Shm, _) => assert_eq!(without_rank.unwrap(), table.expected(0, &[3])),
                    _ => assert!(matches!(without_rank, Err(Error::Left { .. }))),
                }
            },
        );
    }
}
