//! Exactly which row lands where.

use pyrosome_comm::ep::{self, Counts, Element, Handle, Layout, Placement, Routing, Rows, RowsMut, Sum, fp8};
use pyrosome_comm::{Group, GroupConfig};

use crate::common::moe::{Layer, UNTOUCHED, decode, encode};
use crate::common::{bytes, on_each_transport, run_with};

const X: u8 = UNTOUCHED;

/// Four experts on two ranks. Each token's row is one byte, 10 × its rank + its index, and it has two packs of scales.
fn small_dispatch(
    group: &mut Group,
    layout: Layout,
    zero_padding: bool,
    scale_block: Option<usize>,
) -> (Handle, Vec<u8>, Vec<u8>) {
    let (experts, weights, data): (&[i32], &[f32], &[u8]) = match group.rank() {
        0 => (&[3, 2, 0, -1, 1, 3], &[0.1, 0.2, 0.3, 0.4, 0.5, 0.6], &[1, 2, 3]),
        _ => (&[0, 1, 3, 0], &[1.1, 1.2, 1.3, 1.4], &[11, 12]),
    };
    let scales: Vec<_> = data.iter().flat_map(|&row| [[row; 4], [row + 100; 4]]).flatten().collect();
    let routing =
        Routing { placement: &Placement::even(4, 2).unwrap(), experts, weights: Some(weights), top_k: 2, layout };
    let mut dispatch =
        ep::dispatch(group, &routing, Rows { data, row_bytes: 1, scales: &scales, scale_bytes: 8 }).unwrap();
    let rows = dispatch.handle(group).unwrap().rows();
    let (mut data, mut scales) = (vec![X; rows], vec![X; 8 * rows]);
    let handle =
        dispatch.receive(group, RowsMut { data: &mut data, scales: &mut scales, zero_padding, scale_block }).unwrap();
    (handle, data, scales.into_iter().step_by(4).collect())
}

fn on_rank_1(
    check: impl Fn(Handle, Vec<u8>, Vec<u8>) + Sync,
    layout: Layout,
    zero_padding: bool,
    block: Option<usize>,
) {
    on_each_transport(2, |mut group| {
        let (handle, data, scales) = small_dispatch(&mut group, layout, zero_padding, block);
        if group.rank() == 1 {
            check(handle, data, scales);
        }
    });
}

#[test]
fn tokens_come_once_each_by_source_with_local_experts() {
    let check = |handle: Handle, data: Vec<u8>, scales: Vec<u8>| {
        assert_eq!((&data[..], &scales[..]), (&[1, 3, 12][..], &[1, 101, 3, 103, 12, 112][..]));
        assert_eq!((handle.tokens_per_source(), handle.source_tokens()), (&[2, 1][..], &[0, 2, 1][..]));
        assert_eq!(handle.local_experts(), [1, 0, -1, 1, 1, -1]);
        assert_eq!(handle.weights(), [0.1, 0.2, 0.0, 0.6, 1.3, 0.0]);
        assert_eq!(handle.expert_counts(), [1, 3]);
    };
    on_rank_1(check, Layout::Tokens, false, None);
}

#[test]
fn expanded_groups_start_on_the_alignment() {
    for (zero_padding, gap) in [(false, X), (true, 0)] {
        let check = |handle: Handle, data: Vec<u8>, scales: Vec<u8>| {
            assert_eq!(data, [1, gap, 1, 3, 12, gap]);
            assert_eq!(scales[..6], [1, 101, gap, gap, 1, 101]);
            assert_eq!((handle.expert_starts(), handle.slot_rows()), (&[0, 2][..], &[2, 0, -1, 3, 4, -1][..]));
            let mut weights = [f32::NAN; 6];
            handle.row_weights(&mut weights).unwrap();
            assert_eq!(weights, [0.2, 0.0, 0.1, 0.6, 1.3, 0.0]);
        };
        on_rank_1(check, Layout::Expanded { alignment: 2 }, zero_padding, None);
    }
}

#[test]
fn slots_fill_from_the_front_and_their_scales_can_be_column_major() {
    let check = |handle: Handle, data: Vec<u8>, scales: Vec<u8>| {
        assert_eq!(data, [1, X, X, X, X, X, 1, 3, 12, X, X, X]);
        assert_eq!(
            scales,
            [[1, X, X, X, X, X], [101, X, X, X, X, X], [1, 3, 12, X, X, X], [101, 103, 112, X, X, X]].concat()
        );
        let (mut tokens, mut ranges) = ([-1; 12], [-1; 4]);
        handle.slot_sources(&mut tokens, &mut ranges).unwrap();
        assert_eq!((tokens[0], &tokens[6..9]), (0, &[0, 2, 1][..]));
        assert_eq!(ranges, [1, 0, 2, 2 << 32 | 1]);
    };
    on_rank_1(check, Layout::Slots { max_tokens: 3 }, false, Some(6));
}

#[test]
fn a_routing_is_counted_once_per_rank_and_host() {
    let counts = Placement::even(6, 3).unwrap().count(&[0, 1, 5, 2, -1, -1, 4, 4], 2).unwrap();
    let expected = Counts {
        tokens_per_rank: vec![1, 1, 2],
        tokens_per_expert: vec![1, 1, 1, 0, 2, 1],
        ranks_of_token: vec![0b001, 0b110, 0, 0b100],
    };
    assert_eq!((counts.tokens_per_host(&[0, 1, 1]), counts), (vec![1, 2], expected));
}

fn on_two_hosts(work: impl Fn(Group) + Sync) {
    run_with(4, |config: &mut GroupConfig| config.hosts = vec![0, 0, 1, 1], work);
}

/// The source rank and token of each filled row.
fn sources(handle: &Handle) -> Vec<(usize, usize, usize)> {
    let ranks = handle.tokens_per_source().iter().enumerate().flat_map(|(rank, &count)| vec![rank; count as usize]);
    let rows = |received: usize| match handle.layout() {
        Layout::Tokens => vec![received],
        _ => handle
            .slot_rows()
            .chunks(handle.top_k())
            .nth(received)
            .unwrap()
            .iter()
            .filter_map(|&row| row.try_into().ok())
            .collect(),
    };
    let tokens = ranks.zip(handle.source_tokens()).enumerate();
    tokens
        .flat_map(|(received, (rank, &token))| rows(received).into_iter().map(move |row| (row, rank, token as usize)))
        .collect()
}

#[test]
fn a_handle_takes_rows_of_another_size_the_same_way_after_other_calls() {
    on_two_hosts(|mut group| {
        for layer in Layer::in_every_layout(&[30, 0, 17, 9]) {
            let batch = layer.batch(group.rank());
            let (handle, _) = layer.dispatch(&mut group, &batch).unwrap();
            Layer { seed: 2, ..layer.clone() }.verify(&mut group, &[]);
            for width in [3, 20_000] {
                let inputs: Vec<_> = (0..4).map(|rank| bytes(rank, layer.tokens[rank] * width)).collect();
                let mut out = vec![X; handle.rows() * width];
                let rows = Rows::plain(&inputs[group.rank()], width);
                ep::redispatch(&mut group, &handle, rows)
                    .unwrap()
                    .receive(&mut group, RowsMut::plain(&mut out))
                    .unwrap();
                for (row, rank, token) in sources(&handle) {
                    assert!(out[row * width..][..width] == inputs[rank][token * width..][..width]);
                }
            }
        }
    });
}

#[test]
fn weights_travel_back_to_their_slots() {
    on_two_hosts(|mut group| {
        for layer in &Layer::in_every_layout(&[30, 0, 17, 9])[..2] {
            let batch = layer.batch(group.rank());
            let (handle, _) = layer.dispatch(&mut group, &batch).unwrap();
            let mut weights = handle.weights().to_vec();
            if layer.layout != Layout::Tokens {
                weights.resize(handle.rows(), f32::NAN);
                handle.row_weights(&mut weights).unwrap();
            }
            let mut out = vec![f32::NAN; batch.weights.len()];
            ep::return_weights(&mut group, &handle, &weights, &mut out).unwrap();
            let routed = batch
                .weights
                .iter()
                .zip(&batch.experts)
                .map(|(&weight, &expert)| if expert < 0 { 0.0 } else { weight });
            assert_eq!(out, routed.collect::<Vec<_>>());
        }
    });
}

#[test]
fn fp8_rows_keep_their_scales_on_ranks_with_and_without_tokens() {
    on_two_hosts(|mut group| {
        let layers = [[0, 5, 0, 1], [0; 4]].into_iter().flat_map(|tokens| Layer::in_every_layout(&tokens));
        for (layer, scale) in
            layers.flat_map(|layer| [fp8::Scale::Exact, fp8::Scale::Ue8m0].map(|scale| (layer.clone(), scale)))
        {
            let (hidden, scale_bytes) = (layer.hidden, scale.row_bytes(layer.hidden));
            let mut batch = layer.batch(group.rank());
            let tokens = layer.tokens[group.rank()];
            let (mut data, mut scales) = (vec![0; tokens * hidden], vec![0; tokens * scale_bytes]);
            fp8::quantize(&batch.rows, Element::Bf16, hidden, scale, &mut data, &mut scales).unwrap();
            fp8::dequantize(&data, &scales, scale, hidden, Element::Bf16, &mut batch.rows).unwrap();

            let (placement, weights) = (&layer.placement(), Some(&batch.weights[..]));
            let routing =
                Routing { placement, experts: &batch.experts, weights, top_k: layer.top_k, layout: layer.layout };
            let rows = Rows { data: &data, row_bytes: hidden, scales: &scales, scale_bytes };
            let mut dispatch = ep::dispatch(&mut group, &routing, rows).unwrap().detach(&mut group).unwrap();
            let count = dispatch.handle(&mut group).unwrap().rows();
            let (mut data, mut scales, mut wide) =
                (vec![X; count * hidden], vec![0; count * scale_bytes], vec![0; count * hidden * 2]);
            let handle =
                dispatch.receive(&mut group, RowsMut { scales: &mut scales, ..RowsMut::plain(&mut data) }).unwrap();
            fp8::dequantize(&data, &scales, scale, hidden, Element::Bf16, &mut wide).unwrap();
            layer.check(&batch, &layer.combine(&mut group, &batch, (handle, wide)).unwrap(), &[], &[]);
        }
    });
}

#[test]
fn a_single_reduction_rounds_only_at_the_end() {
    // In BF16, 256 + 1 is 256 again. Ranks 2 and 3 share a host, and rank 3 holds two of the experts.
    on_two_hosts(|mut group| {
        let placement = &Placement::new(&[3, 3, 2, 0], 4).unwrap();
        let experts: &[i32] = if group.rank() == 0 { &[0, 1, 2, 3] } else { &[] };
        let routing =
            Routing { placement, experts, weights: None, top_k: 4, layout: Layout::Expanded { alignment: 1 } };
        let input = vec![0; experts.len() / 2];
        let dispatch = ep::dispatch(&mut group, &routing, Rows::plain(&input, 2)).unwrap();
        let handle = dispatch.receive(&mut group, RowsMut::plain(&mut [0; 4])).unwrap();
        let rows = encode(Element::Bf16, [&[-256.0][..], &[], &[1.0], &[256.0, 1.0]][group.rank()]);
        for (single_reduction, expected) in [(false, 0.0), (true, 2.0)] {
            let (sum, mut out) = (Sum { single_reduction, ..Sum::new(Element::Bf16, 1) }, input.clone());
            ep::combine(&mut group, &handle, sum, &rows).unwrap().receive(&mut group, &[], &mut out).unwrap();
            assert_eq!(decode(Element::Bf16, &out), vec![expected; out.len() / 2]);
        }
    });
}
