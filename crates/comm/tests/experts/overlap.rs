//! Calls that are under way while the caller does something else.

use std::sync::Barrier;

use pyrosome_comm::ep::{self, Layout};

use crate::common::moe::{Layer, UNTOUCHED};
use crate::common::{on_each_transport, sized};

#[test]
fn detached_rows_travel_while_their_sender_makes_no_call() {
    // Far more than a ring or a socket holds.
    let layer = Layer { hidden: sized(20_000, 3000), owners: vec![1], ..Layer::new(&[400, 0], Layout::Tokens) };
    let received = Barrier::new(2);
    on_each_transport(2, |mut group| {
        let batch = layer.batch(group.rank());
        let dispatch = layer.start(&mut group, &batch).unwrap().detach(&mut group).unwrap();
        if group.rank() == 0 {
            received.wait();
        }
        let outcome = layer.finish(&mut group, dispatch);
        if group.rank() == 1 {
            received.wait();
        }
        layer.check(&batch, &layer.combine(&mut group, &batch, outcome.unwrap()).unwrap(), &[], &[]);
    });
}

#[test]
fn detached_rows_arrive_while_their_receiver_makes_no_call() {
    let layout = Layout::Slots { max_tokens: 400 };
    let layer = Layer { hidden: sized(20_000, 3000), owners: vec![1], blanks: 0, ..Layer::new(&[400, 0], layout) };
    let sender_has_left = Barrier::new(2);
    on_each_transport(2, |mut group| {
        let batch = layer.batch(group.rank());
        let dispatch = layer.start(&mut group, &batch).unwrap().detach(&mut group).unwrap();
        if group.rank() == 0 {
            // Leaving waits until the peer has everything, and takes this rank's queue with it.
            drop((dispatch, group));
            sender_has_left.wait();
        } else {
            sender_has_left.wait();
            assert!(layer.finish(&mut group, dispatch).unwrap().1.starts_with(&layer.batch(0).rows));
        }
    });
}

#[test]
fn micro_batches_are_received_in_any_order_with_other_calls_between() {
    on_each_transport(3, |mut group| {
        let slots = Layer { hidden: sized(3000, 300), ..Layer::new(&[40, 25, 3], Layout::Slots { max_tokens: 40 }) };
        let layers = [1, 2, 3].map(|seed| Layer { seed, ..slots.clone() });
        let batches = layers.each_ref().map(|layer| layer.batch(group.rank()));
        let order = [0, 1, 2].map(|index| (index + group.rank()) % 3);

        // The input is a temporary, which is free once the call is detached.
        let mut dispatches =
            [0, 1, 2].map(|i| layers[i].start(&mut group, &batches[i].clone()).unwrap().detach(&mut group).ok());
        Layer::new(&[5, 6, 7], Layout::Tokens).verify(&mut group, &[]);
        let mut received = order.map(|i| (i, layers[i].finish(&mut group, dispatches[i].take().unwrap()).unwrap()));
        received.sort_by_key(|(i, _)| *i);

        let mut combines = received.map(|(i, (handle, mut rows))| {
            layers[i].compute(group.rank(), &handle, &mut rows);
            ep::combine(&mut group, &handle, layers[i].sum(&batches[i]), &rows).unwrap().detach(&mut group).ok()
        });
        for i in order {
            let mut out = vec![UNTOUCHED; batches[i].rows.len()];
            combines[i].take().unwrap().receive(&mut group, &[], &mut out).unwrap();
            layers[i].check(&batches[i], &out, &[], &[]);
        }
    });
}

#[test]
fn both_ranks_may_detach_more_than_the_queues_hold() {
    let layer = Layer { hidden: 1 << 17, blanks: 0, ..Layer::new(&[1, 1], Layout::Tokens) };
    on_each_transport(2, |mut group| {
        let (mut batch, tokens) = (layer.batch(0), sized(420, 140));
        (batch.rows, batch.weights) = (batch.rows.repeat(tokens), batch.weights.repeat(tokens));
        batch.experts = vec![4 * (1 - group.rank() as i64); batch.weights.len()];
        let dispatch = layer.start(&mut group, &batch).unwrap().detach(&mut group).unwrap();
        assert!(layer.finish(&mut group, dispatch).unwrap().1 == batch.rows);
    });
}
