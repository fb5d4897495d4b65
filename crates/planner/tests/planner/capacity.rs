//! The context, pool, step and sequences that a plan gets.

use super::gpus::host;
use super::*;
use pyrosome_checkpoint::Weight;
use pyrosome_checkpoint::capacity::MAX_CACHE_TENSOR_BYTES;

const LONG: usize = 128 << 10;
const BESIDE_WEIGHTS: u64 = 6_500_000_000;

fn with_room(model: &Model, bytes: u64, choices: Value) -> Plan {
    let topology = mesh([machine("a", weight_bytes(model) + bytes)], 0.0);
    let plan = best(model, &topology, choices);
    assert_within_budgets(&plan, &topology);
    plan
}

#[test]
fn gpt_oss_120b_takes_under_six_and_a_half_gigabytes_beside_its_weights_at_128k() {
    let model = published("gpt-oss-120b", None);
    let embedding = model.whole(Weight::Embedding).bytes(model.tensors[&Weight::Embedding].held) as u64;
    let (weights, long) = (weight_bytes(&model), json!({"context": LONG}));
    for (room, choices) in [(BESIDE_WEIGHTS, long), (400 * GIB, json!({"context": LONG, "pool": LONG}))] {
        let on_cpu = with_room(&model, room, choices.clone());
        assert!(on_cpu.ranks[0].bytes - weights < BESIDE_WEIGHTS, "{on_cpu:?}");

        // The embedding stays in RAM, and its room on the GPU must not count as a gain.
        let on_gpu = best(&model, &mesh([host("a", 8 * GIB, &[weights - embedding + room])], 0.0), choices);
        let [rank] = &on_gpu.ranks[..] else { panic!("{on_gpu:?}") };
        assert!(rank.gpu_bytes() - (weights - embedding) < BESIDE_WEIGHTS && rank.ram_expert_layers().is_empty());
        for plan in [on_cpu, on_gpu] {
            assert_eq!((plan.context, plan.sequences, plan.step_tokens), (LONG, 32, 384));
        }
    }
}

#[test]
fn the_default_pool_takes_half_of_the_room_up_to_what_its_sequences_and_one_tensor_can_hold() {
    let model = llama();
    let roomy = with_room(&model, 64 * GIB, json!({}));
    assert!((31 * GIB..33 * GIB).contains(&(roomy.pool_tokens as u64 * (128 << 10))), "{roomy:?}");
    assert_eq!((roomy.context, roomy.sequences), (LONG, 128));
    assert_eq!(with_room(&model, 64 * GIB, json!({"context": 500})).pool_tokens, 128 * 512);
    let keys = 8 * 128 * 2 * (with_room(&model, 1024 * GIB, json!({})).pool_tokens + 1);
    assert!((MAX_CACHE_TENSOR_BYTES - (1 << 20)..=MAX_CACHE_TENSOR_BYTES).contains(&keys), "{keys}");
}

#[test]
fn a_chosen_pool_is_obeyed_in_whole_granules_and_bounds_the_default_context() {
    let shape = |choices| {
        let plan = with_room(&llama(), 64 * GIB, choices);
        (plan.context, plan.pool_tokens, plan.sequences)
    };
    assert_eq!(shape(json!({"pool": 1000})), (1024, 1024, 4));
    assert_eq!(shape(json!({"pool": 480 << 10})), (LONG, 480 << 10, 128));
    assert_eq!(shape(json!({"pool": LONG, "context": 100})), (100, LONG, 128));
}

#[test]
fn with_a_window_sequences_grow_with_the_pool_and_give_way_before_the_context() {
    let model = published("gpt-oss-120b", None);
    let sequences = |pool: usize| with_room(&model, 400 * GIB, json!({"pool": pool << 10})).sequences;
    assert_eq!([4, 64, 384, 1024].map(sequences), [16, 32, 64, 128]);
    let tight = with_room(&model, 5_900_000_000, json!({"context": LONG}));
    assert!(tight.context == LONG && (1..32).contains(&tight.sequences), "{tight:?}");
}

#[test]
fn every_budget_is_kept_around_where_rings_begin() {
    let model = published("gpt-oss-120b", None);
    for room in (1100..4000).step_by(37).map(|mebibytes| mebibytes * MIB) {
        let plan = with_room(&model, room, json!({}));
        assert!(plan.capacity().is_valid() && plan.sequences == plan.capacity().running(), "{plan:?}");
        assert!(plan.context >= 8192 || room < 1400 * MIB, "{plan:?}");
    }
}

#[test]
fn libllama_gets_128_sequences_and_a_modest_pool_unless_one_is_chosen() {
    let (path, topology) = (tiny("granite-f32.gguf"), mesh([machine("a", 64 * GIB)], 0.0));
    let model = Model::describe(&path, None).unwrap().for_libllama(&pyrosome_checkpoint::Disk, &path).unwrap();
    let shape = |model: &Model, choices| {
        let plan = best(model, &topology, choices);
        (plan.engine, plan.pool_tokens, plan.sequences)
    };
    assert_eq!(shape(&model, json!({})), (EngineKind::Libllama, 32 << 10, 128));
    assert_eq!(shape(&model, json!({"pool": LONG})), (EngineKind::Libllama, LONG, 128));
    let path = tiny("../libllama/qwen35.gguf");
    let recurrent = Model::describe(&path, None).unwrap().for_libllama(&pyrosome_checkpoint::Disk, &path).unwrap();
    assert_eq!(shape(&recurrent, json!({"pool": LONG})).2, 8);
}
