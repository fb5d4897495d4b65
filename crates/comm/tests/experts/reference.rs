//! Whole layers against the dense reference.

use pyrosome_comm::ep::{self, Element, Layout, Placement, Sum, Weights};
use pyrosome_comm::{Group, GroupConfig, Transport, bench};

use crate::common::moe::{Layer, UNTOUCHED, decode};
use crate::common::{network, on_each_transport, random, run_with, sized};

fn random_layer(seed: usize, size: usize) -> Layer {
    let mut draws = random(seed).map(|bits| (bits >> 8) as usize);
    let mut pick = |choices: &[usize]| choices[draws.next().unwrap() % choices.len()];
    let tokens: Vec<_> = (0..size).map(|_| pick(&[0, 0, 1, 2, 7, 33])).collect();
    let ranks: Vec<_> = (0..size).collect();
    let layouts = [
        Layout::Tokens,
        Layout::Expanded { alignment: pick(&[1, 3, 8]) },
        Layout::Slots { max_tokens: tokens.iter().max().unwrap() + pick(&[0, 1]) },
    ];
    Layer {
        seed,
        owners: (0..pick(&[1, 3, 10, 21])).map(|_| pick(&ranks)).collect(),
        hidden: pick(&[1, 7, 64, 129, 1000, sized(4099, 300)]),
        top_k: pick(&[1, 2, 5, 8]),
        element: [Element::F32, Element::Bf16][pick(&[0, 1])],
        layout: layouts[pick(&[0, 1, 2])],
        blanks: pick(&[0, 0, 2, 6, 8]) as u64,
        popular: pick(&[1, 99, 99, 99]),
        tokens,
    }
}

/// Runs a layer with options that all ranks draw alike, detaching on some ranks only.
fn run_in_some_way(group: &mut Group, layer: &Layer) -> Vec<u8> {
    let (shared, own) = (random(layer.seed + 1).next().unwrap(), random(layer.seed + group.rank()).nth(9).unwrap());
    let batch = layer.batch(group.rank());
    let mut dispatch = layer.start(group, &batch).unwrap();
    if own & 1 == 0 {
        dispatch = dispatch.detach(group).unwrap();
    }
    let (handle, mut rows) = layer.finish(group, dispatch).unwrap();
    layer.compute(group.rank(), &handle, &mut rows);

    let weights = match layer.layout {
        Layout::Tokens => Weights::None,
        _ if shared & 1 == 0 => Weights::Dispatched,
        _ => Weights::Given(&batch.weights),
    };
    let sum = Sum { weights, single_reduction: shared & 6 == 0, ..layer.sum(&batch) };
    let mut combine = ep::combine(group, &handle, sum, &rows).unwrap();
    if own & 2 == 0 {
        combine = combine.detach(group).unwrap();
    }
    let bias = vec![&batch.rows[..]; (own >> 8) as usize % 3];
    let mut out = vec![UNTOUCHED; batch.rows.len()];
    combine.receive(group, &bias, &mut out).unwrap();
    layer.check(&batch, &out, &[], &bias);
    out
}

fn random_layers(size: usize, adjust: impl Fn(&mut GroupConfig)) -> Vec<Vec<Vec<u8>>> {
    run_with(size, adjust, |mut group| {
        (0..sized(40, 6)).map(|round| run_in_some_way(&mut group, &random_layer(100 * size + round, size))).collect()
    })
}

#[test]
fn random_layers_match_the_reference_and_all_transports_give_the_same_bits() {
    for size in 1..=sized(8, 4) {
        let [shared, sent] = [Transport::Shm, network()]
            .map(|transport| random_layers(size, |config| config.transport = Some(transport)));
        assert!(shared == sent, "{size} ranks");
    }
}

#[test]
fn random_layers_match_the_reference_across_hosts() {
    for hosts in &[&[0, 1, 1][..], &[0, 0, 1, 1], &[0, 1, 2, 1, 0, 1], &[0, 0, 0, 0, 1, 1, 1, 1]][..sized(4, 3)] {
        random_layers(hosts.len(), |config| config.hosts = hosts.to_vec());
    }
}

#[test]
fn ranks_without_tokens_take_part() {
    on_each_transport(4, |mut group| {
        for layer in [[0, 5, 0, 1], [0; 4]].iter().flat_map(|tokens| Layer::in_every_layout(tokens)) {
            assert_eq!(layer.verify(&mut group, &[]).len(), layer.tokens[group.rank()] * layer.row_bytes());
        }
    });
}

#[test]
fn any_hidden_size_and_top_k_will_do() {
    on_each_transport(2, |mut group| {
        for (hidden, top_k) in [96, 2880, 3584].into_iter().flat_map(|hidden| [1, 12, 16].map(|top_k| (hidden, top_k)))
        {
            for layer in Layer::in_every_layout(&[9, 4]) {
                Layer { hidden, top_k, owners: [0, 1].repeat(16), ..layer }.verify(&mut group, &[]);
            }
        }
    });
}

#[test]
fn rows_larger_than_a_ring_pass() {
    for hosts in &[[0, 1, 1], [0, 0, 0]][..sized(2, 1)] {
        run_with(
            3,
            |config| config.hosts = hosts.to_vec(),
            |mut group| {
                for layer in Layer::in_every_layout(&sized([2, 1, 0], [1, 0, 0])) {
                    Layer { hidden: 600_001, ..layer }.verify(&mut group, &[]);
                }
            },
        );
    }
}

#[test]
fn ten_experts_go_on_three_ranks() {
    let placement = Placement::even(10, 3).unwrap();
    assert_eq!([0, 1, 2].map(|rank| placement.experts_of(rank)), [vec![0, 1, 2, 3], vec![4, 5, 6], vec![7, 8, 9]]);
    on_each_transport(3, |mut group| {
        for layer in Layer::in_every_layout(&[20, 3, 11]) {
            Layer { owners: vec![0, 0, 0, 0, 1, 1, 1, 2, 2, 2], ..layer }.verify(&mut group, &[]);
        }
    });
}

#[test]
fn blank_slots_add_nothing_and_a_repeated_expert_counts_twice() {
    on_each_transport(2, |mut group| {
        for layer in Layer::in_every_layout(&[3, 3]) {
            let layer = Layer { top_k: 2, hidden: 1, element: Element::F32, ..layer };
            let mut batch = layer.batch(0);
            (batch.experts, batch.weights) = (vec![-1, -1, -1, 4, 3, 3], vec![1.0; 6]);
            batch.rows = 8_f32.to_ne_bytes().repeat(3);
            let received = layer.dispatch(&mut group, &batch).unwrap();
            let out = layer.combine(&mut group, &batch, received).unwrap();
            assert_eq!(decode(Element::F32, &out), [0.0, 16.0, 28.0]);
        }
        // More repeats than the expert has slots.
        Layer { popular: 1, blanks: 0, ..Layer::new(&[1, 1], Layout::Slots { max_tokens: 1 }) }.verify(&mut group, &[]);
    });
}

#[test]
fn layers_share_the_group_with_messages_and_collectives() {
    on_each_transport(2, |mut group| {
        let (peer, layer) = (1 - group.rank(), Layer { hidden: 5000, ..Layer::new(&[150, 90], Layout::Tokens) });
        let batch = layer.batch(group.rank());
        group.send(peer, 3, &batch.rows).unwrap();
        let dispatch = layer.start(&mut group, &batch).unwrap();
        let mut values = vec![1.0; 500_000];
        group.all().all_reduce(&mut values).unwrap();
        let received = layer.finish(&mut group, dispatch).unwrap();
        layer.check(&batch, &layer.combine(&mut group, &batch, received).unwrap(), &[], &[]);
        assert!(values.iter().all(|&value| value == 2.0) && group.receive(peer, 3).unwrap() == layer.batch(peer).rows);
    });
}

#[test]
fn a_small_call_is_one_message_to_each_rank() {
    on_each_transport(3, |mut group| {
        for layer in Layer::in_every_layout(&[1, 1, 1]) {
            let before = group.traffic().messages;
            Layer { hidden: 7168, top_k: 8, ..layer }.verify(&mut group, &[]);
            assert_eq!(group.traffic().messages - before, 2 * 2);
        }
    });
}

#[test]
fn the_benchmark_gives_every_rank_the_same_rows() {
    let settings = bench::Settings {
        collective_bytes: vec![1000],
        tokens: vec![2, 300],
        hidden: 64,
        time_per_row: std::time::Duration::ZERO,
        ..Default::default()
    };
    let rows = run_with(
        3,
        |config| config.transport = Some(Transport::Shm),
        |mut group| bench::run(&mut group, &settings).unwrap(),
    );
    assert!(rows[0] == rows[1] && rows[0] == rows[2]);
    assert_eq!(rows[0].iter().filter_map(|row| row.tokens).collect::<Vec<_>>(), [2, 2, 300]);
    assert!(rows[0][1..].iter().all(|row| row.gigabytes_per_second > 0.0 && row.memcpy_gigabytes_per_second > 0.0));
}
