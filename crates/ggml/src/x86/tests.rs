//! Our kernels against ggml's, which get the same values as F32.

use super::width::{UNDER_TEST, Width};
use crate::{Builder, Cached, Cells, Device, Indices, Kind, Node, Pairs, Span, Tensor, Usage};
use bytemuck::cast_slice;
use llama_cpp_sys_2 as sys;

const KINDS: [Kind; 16] = [
    Kind::F32,
    Kind::F16,
    Kind(sys::GGML_TYPE_BF16),
    Kind::Q8_0,
    Kind(sys::GGML_TYPE_Q2_K),
    Kind(sys::GGML_TYPE_Q3_K),
    Kind(sys::GGML_TYPE_Q4_K),
    Kind(sys::GGML_TYPE_Q5_K),
    Kind(sys::GGML_TYPE_Q6_K),
    Kind(sys::GGML_TYPE_Q4_0),
    Kind(sys::GGML_TYPE_Q4_1),
    Kind(sys::GGML_TYPE_Q5_0),
    Kind(sys::GGML_TYPE_Q5_1),
    Kind(sys::GGML_TYPE_MXFP4),
    Kind(sys::GGML_TYPE_IQ4_NL),
    Kind(sys::GGML_TYPE_IQ4_XS),
];

fn noise(count: usize, seed: u32) -> Vec<f32> {
    let mut state = seed.wrapping_mul(2_654_435_761) | 1;
    let next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 23) as f32 - 1.0
    };
    std::iter::repeat_with(next).take(count).collect()
}

/// The same values as `kind` and as F32.
fn twins(device: &Device, kind: Kind, shape: [usize; 3], usage: Usage, mut values: Vec<f32>) -> [Tensor; 2] {
    let mut bytes = Vec::new();
    kind.encode(&values, shape[0], &mut bytes);
    kind.decode(&bytes, &mut values);
    [(kind, usage, &bytes[..]), (Kind::F32, Usage::Plain, cast_slice(&values))].map(|(kind, usage, bytes)| {
        let tensor = device.weight(kind, shape, usage).unwrap();
        let mut upload = tensor.upload();
        upload.push(bytes);
        upload.finish();
        tensor
    })
}

fn plain(device: &Device, shape: [usize; 3], values: Vec<f32>) -> Tensor {
    twins(device, Kind::F32, shape, Usage::Plain, values)[0].clone()
}

fn compute(device: &Device, experts: &[i32], make: impl for<'g> Fn(&'g Builder, Indices<'g>) -> Node<'g>) -> Vec<f32> {
    let (builder, list) = (Builder::new(device), device.field(Kind::I32, [1, experts.len(), 1]).unwrap());
    list.host(device).copy_from_slice(experts);
    let result = make(&builder, builder.indices(&list, 3));
    let output = device.field(Kind::F32, result.shape()).unwrap();
    builder.store(result, builder.node(&output));
    let (segment, graph) = (builder.cut(), builder.finish());
    // The second run finds what the first has left in the memory.
    (0..2).for_each(|_| graph.run(device, segment).unwrap());
    output.host(device).to_vec()
}

fn assert_close([ours, theirs]: [Vec<f32>; 2], bound: f32, case: impl std::fmt::Debug) {
    let largest = theirs.iter().fold(0f32, |most, value| most.max(value.abs()));
    assert!(largest > 0.0 && ours.len() == theirs.len(), "{case:?}");
    assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= bound * largest), "{case:?}: {ours:?} {theirs:?}");
}

/// Each sets the width for the graphs that are built while it is the latest.
fn devices_of(widths: Vec<(Width, usize)>) -> impl Iterator<Item = Device> + Clone {
    widths.into_iter().filter(|_| super::is_usable()).map(|(width, threads)| {
        UNDER_TEST.set(Some(width));
        Device::cpu(threads).unwrap()
    })
}

/// In AVX2.
fn devices() -> impl Iterator<Item = Device> + Clone {
    devices_of(vec![(Width::Avx2, 1), (Width::Avx2, 3)])
}

fn widths_of_this_cpu() -> impl Iterator<Item = Width> {
    Width::candidates().into_iter().filter_map(|(width, _, is_on_cpu)| is_on_cpu.then_some(width))
}

/// In every width that can run here.
fn all_devices() -> impl Iterator<Item = Device> + Clone {
    devices().chain(devices_of(widths_of_this_cpu().chain([Width::Plain]).map(|width| (width, 2)).collect()))
}

/// The products of a matrix and of a stack of three.
fn assert_products_match(
    devices: impl Iterator<Item = Device>,
    kind: Kind,
    [columns, rows, inputs]: [usize; 3],
    weights: &[f32],
    input: &[f32],
) {
    for device in devices {
        let case = (Width::in_use(), kind, columns, rows, inputs);
        let experts: Vec<i32> = (0..inputs as i32).map(|input| (2 + input / 5 * 2 + input / 12) % 3).collect();
        let input = plain(&device, [columns, 1, inputs], input.to_vec());
        let one = twins(&device, kind, [columns, rows, 1], Usage::Table, weights[..columns * rows].to_vec());
        let stack = twins(&device, kind, [columns, rows, 3], Usage::Experts, weights.to_vec());
        assert!(stack[0].interleaved && (one[0].interleaved || kind.block_values() == 1));
        let by_one = |matrix| compute(&device, &experts, |graph, _| graph.node(&input).project(matrix));
        assert_close(one.each_ref().map(by_one), 1e-4, case);
        let by_stack =
            |matrices| compute(&device, &experts, |graph, chosen| graph.node(&input).project_experts(matrices, chosen));
        assert_close(stack.each_ref().map(by_stack), 1e-4, case);
    }
}

#[test]
fn products_match_for_any_rows_inputs_and_experts() {
    for shape @ [columns, rows, inputs] in
        [[32, 5, 1], [64, 16, 2], [96, 35, 7], [256, 600, 13], [1024, 48, 1], [2048, 1700, 6]]
    {
        let mut input = noise(columns * inputs, 1);
        input[..32].iter_mut().filter(|_| columns > 32).for_each(|value| *value = 0.0);
        for kind in [Kind::Q8_0, Kind::F16, Kind(sys::GGML_TYPE_BF16), Kind::F32] {
            assert_products_match(devices(), kind, shape, &noise(columns * rows * 3, 2), &input);
        }
    }
}

#[test]
fn both_kinds_of_gelu_match_and_keep_what_is_no_number() {
    let mut values = Vec::from_iter(noise(21 * 9, 1).into_iter().map(|value| 20.0 * value.powi(3)));
    values[5] = f32::NAN;
    for device in devices() {
        let input = plain(&device, [21, 3, 3], values.clone());
        let by_erf = compute(&device, &[0], |graph, _| {
            crate::ops::op!(graph.node(&input), ggml_gelu_erf(graph.node(&input).raw))
        });
        let by_tanh = values.iter().map(|x| x / 2.0 * (1.0 + (0.797_884_6 * (x + 0.044715 * x.powi(3))).tanh()));
        for (is_by_erf, expected) in [(true, by_erf), (false, by_tanh.collect())] {
            let ours = compute(&device, &[0], |graph, _| graph.node(&input).gelu(is_by_erf, false));
            assert!(ours.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 2e-6 || (a.is_nan() && b.is_nan())));
        }
    }
}

#[test]
fn every_type_matches_in_every_width_where_rounding_an_input_loses_nothing() {
    for kind in KINDS {
        for shape @ [columns, rows, inputs] in
            [[256, 5, 1], [512, 16, 2], [768, 83, 7], [256, 200, 13], [256, 35, 32], [2048, 80, 20]]
        {
            let whole = |(at, value): (usize, f32)| if at % 32 == 9 { 127.0 } else { (127.0 * value).round() };
            let mut input: Vec<_> = noise(columns * inputs, 1).into_iter().enumerate().map(whole).collect();
            input[..256].iter_mut().filter(|_| columns > 256).for_each(|value| *value = 0.0);
            // Each run gets a scale of its own.
            let (mut weights, scales) = (noise(columns * rows * 3, 2), noise(columns * rows, 3));
            weights.iter_mut().enumerate().for_each(|(at, weight)| *weight *= scales[at / 32]);
            assert_products_match(all_devices(), kind, shape, &weights, &input);
        }
    }
}

#[test]
fn every_width_of_this_cpu_gives_the_known_answers_and_another_format_does_not() {
    use super::wide::{formats::Bytes, plain::Plain};
    use super::{iq4::Iq4Nl, nibbles::Linear, width::agree};
    type Q4 = Bytes<Plain, Linear<4, false>, 1>;
    for width in widths_of_this_cpu() {
        // SAFETY: this CPU has it.
        assert!(unsafe { width.gives_known_answers() }, "{width:?}");
        println!("{width:?} gives the known answers");
    }
    if super::is_usable() {
        // SAFETY: plain lanes need no more than that.
        assert!(unsafe {
            agree::<Q4, Q4>(sys::GGML_TYPE_Q4_0) && !agree::<Q4, Bytes<Plain, Iq4Nl, 1>>(sys::GGML_TYPE_Q4_0)
        });
    }
}

#[test]
fn the_largest_sums_of_quants_do_not_overflow() {
    // Every run of 16 is at one end of its range, but for one weight at the other.
    let weight = |at: usize| if at.is_multiple_of(16) == (at / 256).is_multiple_of(2) { -1.0 } else { 1.0 };
    let weights: Vec<_> = (0..256 * 16 * 3).map(weight).collect();
    let inputs = [127.0, -127.0, -127.0, 127.0].map(|value| [value; 256]);
    for kind in KINDS {
        assert_products_match(all_devices(), kind, [256, 16, 4], &weights, inputs.as_flattened());
        assert_products_match(all_devices(), kind, [256, 16, 4], &[-1.5; 256 * 16 * 3], inputs.as_flattened());
    }
}

#[test]
fn pairs_gather_their_tokens_and_sum_into_them() {
    // Token 1 has no expert, and token 3 has one twice.
    let (tokens, experts) = ([0, 2, 3, 3, 4, 0, 4], [0, 0, 0, 0, 0, 2, 2]);
    for device in devices() {
        let input = plain(&device, [64, 5, 1], noise(64 * 5, 1));
        let up = twins(&device, Kind::Q8_0, [64, 96, 3], Usage::Experts, noise(64 * 96 * 3, 2));
        let down = twins(&device, Kind::Q8_0, [96, 37, 3], Usage::Experts, noise(96 * 37 * 3, 3));
        let weights = plain(&device, [1, 1, 7], noise(7, 4));
        let list = device.tensor(Kind::I32, [7, 1, 1]).unwrap();
        list.write(0, cast_slice(&tokens));
        let ours = compute(&device, &experts, |graph, experts| {
            let pairs = Pairs { tokens: Indices { node: graph.node(&list).reshape([1, 7, 1]), bound: 5 }, experts };
            graph.node(&input).project_to_pairs(&up[0], pairs).project_from_pairs(&down[0], pairs, graph.node(&weights))
        });
        let by_pair = compute(&device, &experts, |graph, experts| {
            let rows = graph.node(&input).rows(graph.node(&list)).reshape([64, 1, 7]);
            rows.project_experts(&up[1], experts).project_experts(&down[1], experts) * graph.node(&weights)
        });
        let mut sums = vec![0.0; 37 * 5];
        by_pair.iter().enumerate().for_each(|(at, value)| sums[tokens[at / 37] as usize * 37 + at % 37] += value);
        assert_close([ours, sums], 1e-4, "pairs");
    }
}

#[test]
fn an_expert_with_many_pairs_sums_into_their_tokens_in_every_width() {
    let (experts, tokens) = ([[0; 23], [2; 23]].concat(), Vec::from_iter((0..46).map(|pair| pair * 5 % 11)));
    for device in all_devices() {
        let input = plain(&device, [64, 1, 46], noise(64 * 46, 1));
        let [down, _] = twins(&device, Kind::Q8_0, [64, 83, 3], Usage::Experts, noise(64 * 83 * 3, 2));
        let (weights, list) = (plain(&device, [1, 1, 46], noise(46, 3)), device.tensor(Kind::I32, [1, 46, 1]).unwrap());
        list.write(0, cast_slice::<i32, _>(&tokens));
        let ours = compute(&device, &experts, |graph, experts| {
            let pairs = Pairs { tokens: Indices { node: graph.node(&list), bound: 11 }, experts };
            graph.node(&input).project_from_pairs(&down, pairs, graph.node(&weights))
        });
        let by_pair = compute(&device, &experts, |graph, experts| {
            graph.node(&input).project_experts(&down, experts) * graph.node(&weights)
        });
        let mut sums = vec![0.0; 83 * 11];
        by_pair.iter().enumerate().for_each(|(at, value)| sums[tokens[at / 83] as usize * 83 + at % 83] += value);
        assert_close([ours, sums], 1e-5, Width::in_use());
    }
}

#[test]
fn a_gated_product_is_the_swiglu_of_its_halves() {
    let experts = Vec::from_iter((0..45).map(|pair| [0, 2, 2, 1][pair / 14]));
    for (device, kind) in [Kind::Q8_0, Kind::F32].into_iter().flat_map(|kind| all_devices().map(move |one| (one, kind)))
    {
        for [half, tokens] in [[16, 1], [48, 5], [16 * 37, 20]] {
            let input =
                plain(&device, [64, tokens, 1], noise(64 * tokens, 1).iter().map(|x| 30.0 * x.powi(9)).collect());
            let [one, stack] = [1, 3].map(|count| {
                twins(&device, kind, [64, 2 * half, count], Usage::Experts, noise(128 * half * count, 2))[0].clone()
            });
            let list = device.tensor(Kind::I32, [1, experts.len(), 1]).unwrap();
            list.write(0, cast_slice(&Vec::from_iter((0..experts.len()).map(|pair| (7 * pair % tokens) as i32))));
            for by_pairs in [false, true] {
                let both = [true, false].map(|is_fused| {
                    compute(&device, &experts, |graph, experts| {
                        let pairs = Pairs { tokens: Indices { node: graph.node(&list), bound: tokens }, experts };
                        let (input, matrices) = (graph.node(&input), if by_pairs { &stack } else { &one });
                        if is_fused {
                            return input.project_gated(matrices, by_pairs.then_some(pairs)).unwrap();
                        }
                        let all =
                            if by_pairs { input.project_to_pairs(matrices, pairs) } else { input.project(matrices) };
                        all.slice(0, 0..half).swiglu(all.slice(0, half..2 * half))
                    })
                });
                assert_close(both, 1e-6, (Width::in_use(), kind, half, tokens, by_pairs));
            }
        }
    }
}

#[test]
fn an_inputs_products_have_the_same_bits_among_few_inputs_and_among_many() {
    for (device, kind) in KINDS.into_iter().flat_map(|kind| all_devices().map(move |device| (device, kind))) {
        let [matrix, _] = twins(&device, kind, [256, 51, 1], Usage::Experts, noise(256 * 51, 1));
        let [few, many] = [7, 21].map(|count| {
            let input = plain(&device, [256, count, 1], noise(256 * count, 2));
            compute(&device, &[0], |graph, _| graph.node(&input).project(&matrix))
        });
        assert_eq!(few, many[..few.len()], "{kind:?} in {:?}", Width::in_use());
    }
}

#[test]
fn weighted_norms_match_for_any_width_and_for_heads_that_lie_apart() {
    for (device, size) in [1, 7, 32, 100].into_iter().flat_map(|size| devices().map(move |device| (device, size))) {
        let mut values = noise(3 * size * 5, 1);
        values[..size].fill(0.0);
        let (input, weight) = (plain(&device, [3 * size, 5, 1], values), plain(&device, [size, 1, 1], noise(size, 2)));
        let both = [true, false].map(|is_ours| {
            compute(&device, &[0], |graph, _| {
                let (heads, weight) = (graph.node(&input).slice(0, 0..2 * size).split_heads(size), graph.node(&weight));
                if is_ours { super::weighted_norm(heads, weight, 0.01).unwrap() } else { heads.rms_norm(0.01) * weight }
            })
        });
        assert_close(both, 1e-6, size);
    }
}

#[test]
fn the_top_columns_come_in_order_and_are_distinct_whatever_the_values() {
    let unusual = [1.0, f32::NEG_INFINITY, f32::NAN, 1.0, -f32::NAN, 0.0, f32::INFINITY, f32::NEG_INFINITY, -0.0];
    for (device, count) in [1, 4, 9].into_iter().flat_map(|count| devices().map(move |device| (device, count))) {
        let values = [&noise(9 * 5, 1)[..], &unusual].concat();
        let input = plain(&device, [9, 3, 2], values.clone());
        let ours = compute(&device, &[0], |graph, _| graph.node(&input).top_k(count).node().cast(Kind::F32));
        for (row, ours) in values.chunks(9).zip(ours.chunks(count)) {
            let mut sorted = Vec::from_iter(0..9);
            sorted.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
            assert_eq!(Vec::from_iter(ours.iter().map(|&column| column as usize)), sorted[..count]);
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_products_only() {
    for (device, kind) in KINDS.into_iter().flat_map(|kind| all_devices().map(move |device| (device, kind))) {
        let [matrix, _] = twins(&device, kind, [512, 19, 1], Usage::Table, noise(512 * 19, 1));
        let mut values = noise(3 * 512, 2);
        (values[300], values[512]) = (f32::NAN, f32::INFINITY);
        let input = plain(&device, [512, 3, 1], values);
        let products = compute(&device, &[0], |graph, _| graph.node(&input).project(&matrix));
        assert!(products.iter().enumerate().all(|(index, product)| product.is_finite() == (index >= 2 * 19)));
    }
}

#[test]
fn interleaved_rows_read_back() {
    for device in devices() {
        let tables =
            [Usage::Table, Usage::Plain].map(|usage| twins(&device, Kind::Q8_0, [96, 37, 1], usage, noise(96 * 37, 1)));
        for row in 0..37 {
            let [ours, plain] = tables.each_ref().map(|[table, _]| {
                let mut bytes = vec![0; table.row_bytes()];
                table.read_row(row, &mut bytes);
                bytes
            });
            assert_eq!(ours, plain);
        }
        for shape @ [columns, rows, _] in [[96, 37, 3], [512, 1000, 3]] {
            let stacks = [Usage::LentExperts, Usage::Plain]
                .map(|usage| twins(&device, Kind::Q8_0, shape, usage, noise(columns * rows * 3, 1)));
            let [ours, plain] = stacks.each_ref().map(|[stack, _]| {
                let mut bytes = vec![0; 2 * stack.matrix_bytes()];
                stack.read_matrices(&[2, 0], &mut bytes, 3);
                bytes
            });
            let mut last = vec![0; stacks[1][0].matrix_bytes()];
            stacks[1][0].read(2 * last.len(), &mut last);
            assert!(stacks[0][0].interleaved && ours == plain && plain.starts_with(&last));
        }
    }
}

#[test]
fn attention_matches_for_any_groups_windows_and_sinks() {
    let wide = Vec::from_iter(widths_of_this_cpu().filter(|&width| width == Width::Avx512).map(|width| (width, 2)));
    for (device, kind) in [Kind::F16, Kind::Q8_0]
        .into_iter()
        .flat_map(|kind| devices().chain(devices_of(wide.clone())).map(move |one| (one, kind)))
    {
        for case @ ([size, value_size], [heads, kv_heads], tokens, [first, end], has_sinks) in [
            ([64, 64], [4, 2], 1, [0, 1], false),
            ([64, 64], [15, 5], 1, [0, 700], true),
            ([64, 32], [9, 3], 2, [600, 1000], true),
            ([64, 64], [2, 2], 4, [0, 1024], false),
            ([72, 32], [3, 1], 5, [0, 130], false),
            ([128, 128], [2, 2], 3, [94, 225], true),
            ([32, 32], [6, 2], 63, [30, 256], false),
            ([96, 64], [128, 1], 2, [0, 300], false),
            ([64, 64], [1, 1], 72, [0, 72], false),
            ([72, 32], [3, 3], 64, [0, 700], true),
            ([64, 96], [15, 5], 130, [101, 520], true),
        ] {
            if !usize::is_multiple_of(size, kind.block_values()) {
                continue;
            }
            // Two such sequences, the first of which lies behind the second.
            let (length, slots) = (usize::next_multiple_of(end, 256), 2048 + 32);
            let offsets = [1024 + 32, 32];
            let queries = plain(&device, [size, heads, 2 * tokens], noise(size * heads * 2 * tokens, 1));
            let cache = |size: usize, seed| {
                twins(&device, kind, [size, kv_heads, slots], Usage::Plain, noise(size * kv_heads * slots, seed))
            };
            let (keys, values, sinks) =
                (cache(size, 2), cache(value_size, 3), plain(&device, [heads, 1, 1], noise(heads, 4)));
            let is_seen = |at: usize| (first + at / length..=end - tokens + at / length).contains(&(at % length));
            let mask = (0..length * tokens).map(|at| if is_seen(at) { 0.0 } else { f32::NEG_INFINITY }).collect();
            let [mask, _] = twins(&device, Kind::F16, [length * tokens, 1, 1], Usage::Plain, mask);
            let table = device.field(Kind::I32, [Span::WORDS, 3, 1]).unwrap();
            let span = |at: usize| {
                Span { first_token: at * tokens, tokens, offset: offsets[at], length, mask: 0, shares_mask: false }
                    .words()
            };
            table.host(&device).copy_from_slice(&[span(0), span(1), [0; Span::WORDS]]);
            let attended = [0, 1].map(|twin| {
                compute(&device, &[0], |graph, _| {
                    let [queries, keys, values, mask] =
                        [&queries, &keys[twin], &values[twin], &mask].map(|one| graph.node(one));
                    let cached = Cached {
                        most_seen: None,
                        keys,
                        values,
                        sinks: has_sinks.then(|| graph.node(&sinks)),
                        scale: 1.5,
                    };
                    let by_ggml = |at: usize| {
                        let cells = Cells { offset: offsets[at], length, stride: length, count: 1 };
                        queries.slice(2, at * tokens..(at + 1) * tokens).attend(
                            cached,
                            cells,
                            mask.reshape([length, tokens, 1]),
                        )
                    };
                    if twin == 0 {
                        queries.attend_spans(cached, graph.node(&table), mask)
                    } else {
                        by_ggml(0).concat(by_ggml(1), 2)
                    }
                })
            });
            // ggml's own F16 kernel is a hundred times further off.
            assert_close(attended, 1e-5, case);
        }
    }
}
