//! Bad input, late ranks and interruptions.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use pyrosome_comm::ep::{self, Element, Layout, Placement, Routing, Rows, RowsMut, Sum, Weights};
use pyrosome_comm::{Error, ErrorKind, Group};

use crate::common::moe::{Batch, Layer};
use crate::common::{on_each_transport, run_with, sized, transports};

/// A way to spoil a call, and what the error must then say.
type Fault<T> = (fn(&mut T), &'static str);

/// Long enough streams that some are cut off midway.
fn layers() -> [Layer; 3] {
    Layer::in_every_layout(&[128, 128, 100]).map(|layer| Layer { hidden: sized(6000, 600), ..layer })
}

fn still_works(group: &mut Group) {
    Layer::new(&vec![3; group.size()], Layout::Tokens).verify(group, &[]);
}

#[track_caller]
fn expect_fault_of_rank_1(group: &Group, error: Error, text: &str) {
    let expected = if group.rank() == 1 { (ErrorKind::Input, None) } else { (ErrorKind::Refused, Some(1)) };
    assert_eq!((error.kind(), error.peer()), expected, "{error}");
    assert!(error.to_string().contains(text), "{error}");
}

#[test]
fn one_ranks_bad_dispatch_is_an_error_on_all_and_the_next_call_works() {
    let faults: [Fault<Batch>; 5] = [
        (|batch| batch.experts[9] = 12, "token 2 names expert 12, but the experts are 0 to 11"),
        (|batch| batch.experts[0] = -2, "expert -2"),
        (|batch| batch.experts[0] = 1 << 32, "expert 4294967296"),
        (|batch| batch.weights.push(1.0), "the weights is 513 where 512"),
        (|batch| batch.rows.truncate(5), "the input in bytes is 5"),
    ];
    let scenario = |mut group: Group| {
        for (layer, (spoil, text)) in layers().iter().cycle().zip(faults) {
            let mut batch = layer.batch(group.rank());
            if group.rank() == 1 {
                spoil(&mut batch);
            }
            let error = layer.dispatch(&mut group, &batch).unwrap_err();
            expect_fault_of_rank_1(&group, error, text);
            still_works(&mut group);
        }
    };
    on_each_transport(3, scenario);
    run_with(3, |config| config.hosts = vec![0, 1, 1], scenario);
}

#[test]
fn a_batch_over_the_cap_is_an_error_on_all_and_the_next_call_works() {
    on_each_transport(3, |mut group| {
        let layout = Layout::Slots { max_tokens: 128 };
        let layer = Layer::new(&[128, 129, 0], layout);
        let batch = layer.batch(group.rank());
        let error = layer.dispatch(&mut group, &batch).unwrap_err();
        expect_fault_of_rank_1(&group, error, "129 tokens are more than the 128");
        Layer::new(&[128, 128, 0], layout).verify(&mut group, &[]);
    });
}

#[test]
fn a_bad_combine_or_a_refusal_is_an_error_on_all_and_the_handle_still_works() {
    on_each_transport(3, |mut group| {
        for layer in layers() {
            let batch = layer.batch(group.rank());
            let (handle, rows) = layer.dispatch(&mut group, &batch).unwrap();
            let mut out = batch.rows.clone();
            let mut attempt = |group: &mut Group, rows: &[u8]| {
                ep::combine(group, &handle, layer.sum(&batch), rows)?.receive(group, &[], &mut out)
            };
            let given = if group.rank() == 1 { &rows[1..] } else { &rows };
            let error = attempt(&mut group, given).unwrap_err();
            expect_fault_of_rank_1(&group, error, "the input in bytes");
            if group.rank() == 1 {
                ep::refuse(&mut group, &"é".repeat(5000));
            } else {
                let error = attempt(&mut group, &rows).unwrap_err();
                expect_fault_of_rank_1(&group, error, "rank 1 gave up this call: ééé");
            }
            layer.check(&batch, &layer.combine(&mut group, &batch, (handle, rows)).unwrap(), &[], &[]);
        }
    });
}

#[test]
fn ranks_that_disagree_all_learn_in_what() {
    let changes: [Fault<Layer>; 5] = [
        (|layer| layer.hidden += 1, "the bytes of a row ("),
        (|layer| layer.top_k = 5, "top-k ("),
        (|layer| layer.owners.swap(0, 5), "the placement"),
        (|layer| layer.owners.push(0), "the number of experts ("),
        (|layer| layer.layout = Layout::Expanded { alignment: 1 }, "the layout"),
    ];
    on_each_transport(3, |mut group| {
        for (change, text) in changes {
            let mut layer = Layer::new(&[4; 3], Layout::Tokens);
            if group.rank() == 2 {
                change(&mut layer);
            }
            let batch = layer.batch(group.rank());
            let error = layer.dispatch(&mut group, &batch).unwrap_err();
            assert!(matches!(error, Error::Disagreement { .. }) && error.to_string().contains(text), "{error}");
        }
        let layer = Layer::new(&[4; 3], Layout::Tokens);
        let batch = layer.batch(group.rank());
        let mut received = [0, 1].map(|_| layer.dispatch(&mut group, &batch).ok());
        let chosen = received[group.rank() % 2].take().unwrap();
        assert!(layer.combine(&mut group, &batch, chosen.clone()).unwrap_err().to_string().contains("their handles"));
        let error = if group.rank() == 0 {
            layer.dispatch(&mut group, &batch).err()
        } else {
            layer.combine(&mut group, &batch, chosen).err()
        };
        assert!(matches!(error, Some(Error::Disagreement { .. })));
        still_works(&mut group);
    });
}

#[test]
fn a_call_that_is_dropped_or_has_too_small_an_output_strands_nobody() {
    // Rank 1 has far more to send than its link takes, so rank 0 cannot finish.
    let layer = Layer { hidden: 20_000, owners: vec![0, 1], ..Layer::new(&[400, 400], Layout::Tokens) };
    on_each_transport(2, |mut group| {
        let batch = layer.batch(group.rank());
        for text in ["dropped the call", "the output in bytes"] {
            if group.rank() == 0 {
                // A rank that waits for the other's word reads nothing of this call yet.
                let dispatch = layer.start(&mut group, &batch).unwrap();
                group.receive(1, 0).unwrap();
                let error = layer.finish(&mut group, dispatch).unwrap_err();
                expect_fault_of_rank_1(&group, error, text);
            } else {
                let dispatch = layer.start(&mut group, &batch).unwrap();
                if text.contains("output") {
                    let error = dispatch.receive(&mut group, RowsMut::plain(&mut [])).unwrap_err();
                    expect_fault_of_rank_1(&group, error, text);
                }
                group.send(0, 0, &[]).unwrap();
            }
            still_works(&mut group);
        }
    });
}

#[test]
fn absurd_arguments_are_errors() {
    assert!(
        Placement::even(0, 1).is_err() && Placement::even(usize::MAX, 1).is_err() && Placement::even(4, 0).is_err()
    );
    assert!(matches!(Placement::new(&[0, 2], 2), Err(Error::NoSuchRank { rank: 2, .. })));
    let (group, placement) = (&mut Group::solo(), &Placement::even(2, 1).unwrap());
    let good = Routing { placement, experts: &[0, 1], weights: None, top_k: 2, layout: Layout::Tokens };
    let row = Rows::plain(&[0; 4], 4);
    let for_two = &Placement::even(2, 2).unwrap();
    let mut routings = vec![Routing { placement: for_two, ..good }, Routing { top_k: 3, ..good }];
    let mut rows = vec![Rows { scales: &[0; 2], scale_bytes: 2, ..row }];
    for absurd in [0, usize::MAX] {
        routings.push(Routing { top_k: absurd, ..good });
        routings.push(Routing { layout: Layout::Expanded { alignment: absurd }, ..good });
        routings.push(Routing { layout: Layout::Slots { max_tokens: absurd }, ..good });
        rows.push(Rows { row_bytes: absurd, ..row });
    }
    for (routing, rows) in
        routings.iter().map(|routing| (routing, row)).chain(rows.into_iter().map(|rows| (&good, rows)))
    {
        assert_eq!(ep::dispatch(group, routing, rows).err().unwrap().kind(), ErrorKind::Input, "{routing:?} {rows:?}");
    }

    let pending = ep::dispatch(group, &good, row).unwrap();
    assert!(matches!(pending.receive(&mut Group::solo(), RowsMut::plain(&mut [0; 4])), Err(Error::OtherGroup { .. })));
    let handle = ep::dispatch(group, &good, row).unwrap().receive(group, RowsMut::plain(&mut [0; 4])).unwrap();
    let sum = Sum::new(Element::F32, 1);
    for sum in [
        Sum { hidden: 0, ..sum },
        Sum { hidden: usize::MAX, ..sum },
        Sum { weights: Weights::Dispatched, ..sum },
        Sum { weights: Weights::Given(&[1.0; 2]), ..sum },
    ] {
        assert_eq!(ep::combine(group, &handle, sum, &[0; 4]).err().unwrap().kind(), ErrorKind::Input, "{sum:?}");
    }
    assert!(ep::combine(group, &handle, sum, &[0; 4]).unwrap().receive(group, &[&[0; 3]], &mut [0; 4]).is_err());
    assert!(ep::combine(group, &handle, sum, &[0; 4]).unwrap().receive(group, &[], &mut [0; 5]).is_err());
}

#[test]
fn a_late_rank_is_waited_for_within_the_timeout() {
    let layer = Layer::new(&[8; 4], Layout::Tokens);
    run_with(
        4,
        |config| config.timeout = Duration::from_secs(10),
        |mut group| {
            if group.rank() == 2 {
                thread::sleep(Duration::from_secs(3));
            }
            layer.verify(&mut group, &[]);
            let waited = group.waited();
            assert!(group.rank() == 2 || (0..4).all(|rank| waited[rank] <= waited[2]), "{waited:?}");
        },
    );
}

#[test]
fn a_rank_later_than_the_timeout_is_named_by_all_and_all_can_leave() {
    for (layer, hosts) in Layer::in_every_layout(&[8; 4]).iter().zip([[0, 0, 1, 1], [0, 1, 2, 3], [0; 4]]) {
        let (started, failed) = (Barrier::new(4), Barrier::new(4));
        run_with(
            4,
            |config| config.hosts = hosts.to_vec(),
            |mut group| {
                let batch = layer.batch(group.rank());
                let dispatch = (group.rank() != 2).then(|| layer.start(&mut group, &batch).unwrap());
                started.wait();
                group.set_timeout(Duration::from_secs(1)).unwrap();
                let error = dispatch.and_then(|dispatch| layer.finish(&mut group, dispatch).err());
                failed.wait();
                if group.rank() == 2 {
                    let error = layer
                        .dispatch(&mut group, &batch)
                        .and_then(|received| layer.combine(&mut group, &batch, received));
                    assert!(matches!(error, Err(Error::Expelled { .. })), "{error:?}");
                } else {
                    assert!(error.unwrap().to_string().starts_with("rank 2 is alive but did not answer within 1s"));
                }
            },
        );
    }
}

#[test]
fn a_rank_that_leaves_while_the_others_wait_is_named() {
    on_each_transport(3, |mut group| {
        if group.rank() != 1 {
            let layer = Layer::new(&[4; 3], Layout::Tokens);
            let batch = layer.batch(group.rank());
            let error = layer.dispatch(&mut group, &batch).unwrap_err();
            assert!(matches!(error, Error::Left { .. }) && error.peer() == Some(1), "{error}");
        }
    });
}

#[test]
fn an_interrupt_ends_a_wait_and_the_others_hear_of_it() {
    for transport in transports() {
        run_with(
            2,
            |config| config.transport = Some(transport),
            |mut group| {
                if group.rank() == 1 {
                    let error = group.receive(0, 0).unwrap_err();
                    return assert!(matches!(error, Error::PeerInterrupted { .. }), "{error}");
                }
                let (asked, caller) = (Arc::new(AtomicBool::new(false)), thread::current().id());
                group.set_interrupt(move || thread::current().id() == caller && asked.swap(true, Ordering::Relaxed));
                let layer = Layer::new(&[4; 2], Layout::Tokens);
                assert!(matches!(layer.dispatch(&mut group, &layer.batch(0)), Err(Error::Interrupted)));
            },
        );
    }
}
