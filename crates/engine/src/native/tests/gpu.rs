//! A GPU's paths, on a simulated one. `scripts/test-vulkan` runs the last two on a real back end.

use super::*;
use crate::native::program::Op;
use std::ops::Range;

type SeatOf = fn(usize) -> Seat;

fn gpu(lacks: &'static [&'static str], ram_expert_layers: Range<usize>) -> Seat {
    Seat::new(Device::simulated_gpu(lacks).unwrap(), ram_expert_layers)
}

#[test]
fn ranks_on_gpus_match_with_experts_anywhere_and_beside_cpus() {
    let seatings: [(&str, SeatOf); 3] = [
        ("all on the GPU", |_| gpu(&[], 0..0)),
        ("some experts in RAM", |rank| gpu(&[], 0..rank + 1)),
        ("beside a CPU", |rank| if rank == 0 { gpu(&[], 0..0) } else { Seat::open(None, 1).unwrap() }),
    ];
    let all_splits = [SPLITS[0], SPLITS[1], ("expert", Layout::expert)];
    for (model, splits) in [("llama-9x3", &all_splits[..2]), ("granite", &all_splits)] {
        let expected = reference(model);
        for (seating, seat) in seatings {
            for &(split, divide) in splits {
                let error = Trial { seat, ..Trial::new(tiny(model), None, divide, &[1, 1]) }.error(&expected);
                assert!(error < TOLERANCE, "{model}, {seating}, {split}: {error}");
            }
        }
    }
}

/// A model with F32 weights, from either folder of fixtures.
fn model(name: &str, divide: Divide, shares: &[u64]) -> Trial {
    let path = Some(fixture("families").join(name)).filter(|path| path.exists()).unwrap_or_else(|| tiny(name));
    Trial::new(path, Some("F32"), divide, shares)
}

#[test]
fn only_routed_experts_and_the_embedding_stay_in_ram() {
    for name in ["gpt-oss", "deepseek-v3"] {
        let trial = |seat: SeatOf| Trial { seat, ..model(name, Layout::tensor, &[1]) };
        let (whole, spilled) = (trial(|_| gpu(&[], 0..0)), trial(|_| gpu(&[], 0..usize::MAX)));
        let described = &whole.config.model;
        let slices = whole.config.layout.shard(described, 0).unwrap().slices(described);
        let routed = slices.iter().filter(|(weight, _)| weight.expert_layer(&described.config).is_some());
        let routed: usize = routed.map(|(_, slice)| 4 * slice.shape().iter().product::<usize>()).sum();
        let embedding = 4 * described.config.vocabulary * described.config.hidden;
        let in_ram =
            |trial: &Trial| trial.run(|leader| leader.rank.weight_bytes as i64 - leader.rank.gpu_bytes() as i64);
        assert_eq!(in_ram(&spilled) - in_ram(&whole), routed as i64, "{name}");
        assert!(routed > 0 && in_ram(&whole) <= embedding as i64, "{name}");
        assert!(spilled.error(&reference(name)) < TOLERANCE, "{name}");
    }
}

#[test]
fn a_gpu_follows_its_own_routing_in_one_graph_and_counts_it_as_a_cpu_does() {
    let trial = |seat: SeatOf| Trial { seat, ..Trial::new(tiny("granite"), None, Layout::tensor, &[1]) };
    let observe = |seat: SeatOf| {
        trial(seat).run(|mut engine| {
            feed(&mut engine, 0, &[1, 2, 3, 4, 5], Want::Top(1));
            let reads_back = |op: &&Op| matches!(op, Op::Route { .. });
            (engine.rank.programs[0].ops.iter().filter(reads_back).count(), engine.take_expert_load())
        })
    };
    let (layers, load) = observe(|_| Seat::open(None, 1).unwrap());
    assert_eq!(layers, 3);
    assert_eq!(observe(|_| gpu(&[], 0..0)), (0, load.clone()));
    assert_eq!(observe(|_| gpu(&[], 1..2)), (1, load));
    for name in ["gpt-oss", "deepseek-v3"] {
        for shares in [&[1][..], &[1, 1]] {
            let error =
                Trial { seat: |_| gpu(&[], 0..0), ..model(name, Layout::tensor, shares) }.error(&reference(name));
            assert!(error < TOLERANCE, "{name} on {shares:?}: {error}");
        }
    }
}

#[test]
fn operations_that_a_gpu_lacks_give_the_same_numbers() {
    let lacking: [SeatOf; 2] = [
        |_| gpu(&["FLASH_ATTN_EXT", "ARGSORT", "GLU"], 0..0),
        |_| gpu(&["SET_ROWS", "ROPE", "GET_ROWS", "MUL_MAT_ID", "ADD"], 0..0),
    ];
    for seat in lacking {
        let trial = Trial { seat, ..Trial::new(tiny("granite"), None, Layout::tensor, &[1]) };
        assert!(trial.error(&reference("granite")) < TOLERANCE);
    }
}

fn vulkan(ram_expert_layers: Range<usize>) -> Seat {
    Seat::new(Device::gpu("Vulkan0", 1).unwrap(), ram_expert_layers)
}

#[test]
#[ignore = "needs the vulkan feature and a driver; run scripts/test-vulkan"]
fn vulkan_matches_transformers_alone_with_experts_in_ram_and_beside_a_cpu() {
    let beside_a_cpu: SeatOf = |rank| if rank == 0 { vulkan(0..0) } else { Seat::open(None, 1).unwrap() };
    let seatings: [(&str, SeatOf, &[u64]); 3] = [
        ("alone", |_| vulkan(0..0), &[1]),
        ("with experts in RAM", |_| vulkan(0..usize::MAX), &[1]),
        ("beside a CPU", beside_a_cpu, &[1, 1]),
    ];
    let mut misses = Vec::new();
    for name in ["llama-9x3", "granite", "gpt-oss", "deepseek-v3"] {
        for (seating, seat, shares) in seatings {
            let trial = Trial { seat, ..model(name, Layout::tensor, shares) };
            if trial.config.model.config.experts.is_some() || !seating.contains("experts") {
                let error = trial.error(&reference(name));
                println!("{name} {seating}: {error:.1e}");
                misses.extend((error >= TOLERANCE).then_some((name, seating)));
            }
        }
    }
    assert_eq!(misses, []);
}

#[test]
#[ignore = "needs the vulkan feature and a driver; run scripts/test-vulkan"]
fn vulkan_chooses_the_tokens_of_a_q4_k_file_with_a_rounded_cache() {
    for kv_type in [KvType::F16, KvType::Q8_0] {
        let mut trial = Trial::new(tiny("llama-q4k.gguf"), None, Layout::tensor, &[1]);
        (trial.seat, trial.config.kv_type) = (|_| vulkan(0..0), kv_type);
        let (_, decisive) = quantized::check_choices(&trial, &reference::<Vec<_>>("llama-q4k"), &kv_type.to_string());
        assert!(decisive >= 20, "{decisive} choices prove too little");
    }
}
