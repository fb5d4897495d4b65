//! A GPU's paths, on the counting one. `scripts/test-vulkan` runs the last three on a real back end.

use super::serving::{greedy, ids, serve, text};
use super::*;
use crate::scheduler::Scheduler;
use crate::{Request, Sampling};
use pyrosome_counting::{Counter, Quirks};
use std::ops::Range;

pub(super) type DeviceOf = fn(usize) -> RankDevice;

pub(super) fn gpu(ram_expert_layers: Range<usize>) -> RankDevice {
    RankDevice::new(pyrosome_counting::gpu(Quirks::default()), ram_expert_layers)
}

pub(super) fn counting(counter: &'static Counter, ram_expert_layers: Range<usize>) -> RankDevice {
    RankDevice::new(counter.open(Quirks::default()), ram_expert_layers)
}

pub(super) fn like_metal(_: usize) -> RankDevice {
    RankDevice::new(pyrosome_counting::gpu(Quirks { is_like_metal: true, ..Quirks::default() }), 0..0)
}

fn cpu(_: usize) -> RankDevice {
    RankDevice::open(None, 1).unwrap()
}

#[test]
fn ranks_on_gpus_match_with_experts_anywhere_and_beside_cpus() {
    let setups: [(&str, DeviceOf); 4] = [
        ("all on the GPU", |_| gpu(0..0)),
        ("in shared memory", like_metal),
        ("some experts in RAM", |rank| gpu(0..rank + 1)),
        ("beside a CPU", |rank| if rank == 0 { gpu(0..0) } else { cpu(rank) }),
    ];
    let all_splits = [SPLITS[0], SPLITS[1], ("expert", Layout::expert)];
    for (model, splits) in [("llama-9x3", &all_splits[..2]), ("granite", &all_splits)] {
        let expected = reference(model);
        for (setup, device) in setups {
            for &(split, divide) in splits {
                for shares in [&[1, 1][..], &[0, 1]] {
                    let error = Trial { device, ..Trial::new(tiny(model), None, divide, shares) }.error(&expected);
                    assert!(error < TOLERANCE, "{model}, {setup}, {split} as {shares:?}: {error}");
                }
            }
        }
    }
}

/// A model with F32 weights, from either folder of fixtures.
pub(super) fn model(name: &str, divide: Divide, shares: &[u64]) -> Trial {
    let path = Some(fixture("families").join(name)).filter(|path| path.exists()).unwrap_or_else(|| tiny(name));
    Trial::new(path, Some("F32"), divide, shares)
}

#[test]
fn only_routed_experts_and_the_embedding_stay_in_ram() {
    for name in ["gpt-oss", "deepseek-v3"] {
        let trial = |device: DeviceOf| Trial { device, ..model(name, Layout::tensor, &[1]) };
        let (whole, spilled) = (trial(|_| gpu(0..0)), trial(|_| gpu(0..usize::MAX)));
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
fn experts_in_ram_read_prompts_on_the_gpu_and_decode_on_the_cpu() {
    static COUNTER: Counter = Counter::new();
    let tokens = text(1, 200);
    for (path, quantize) in
        [(fixture("families/gpt-oss"), "F32"), (fixture("families/deepseek-v3"), "F32"), (tiny("granite"), "Q8_0")]
    {
        let run = |device: DeviceOf| {
            Trial { device, ..Trial::new(path.clone(), Some(quantize), Layout::tensor, &[1]) }.run(|mut engine| {
                [0..199, 199..200].map(|range| {
                    let before = COUNTER.counts();
                    (feed(&mut engine, range.start, &tokens[range], Want::Hidden), COUNTER.counts() - before)
                })
            })
        };
        let [(Output::Hidden(expected), _), _] = run(|_| gpu(0..0)) else { panic!() };
        let [(output, prompt), (_, decoding)] = run(|_| counting(&COUNTER, 0..usize::MAX));
        // The last layer has one token, so the CPU runs it, and rounds quantized products in its own way.
        assert!(relative_error(&output, &expected) < if quantize == "F32" { 1e-5 } else { 0.02 }, "{quantize}");
        assert_eq!((decoding.expert_products, prompt.allocations), (0, 0));
        assert!(prompt.expert_products >= 2 * 3, "the experts must pass through a room more than once: {prompt:?}");
    }
}

#[test]
fn a_gpu_follows_its_own_routing_with_one_wait_and_counts_it_as_a_cpu_does() {
    static COUNTER: Counter = Counter::new();
    let observe = |device: DeviceOf| {
        Trial { device, ..Trial::new(tiny("granite"), None, Layout::tensor, &[1]) }.run(|mut engine| {
            let before = COUNTER.counts();
            feed(&mut engine, 0, &[1, 2, 3, 4, 5], Want::Top(1));
            ((COUNTER.counts() - before).waits, engine.take_expert_load())
        })
    };
    let (_, load) = observe(cpu);
    assert_eq!(observe(|_| counting(&COUNTER, 0..0)), (1, load.clone()));
    assert_eq!(observe(|_| counting(&COUNTER, 1..2)), (2, load));
}

#[test]
fn unlike_gpus_each_follow_their_own_routing_and_a_cpu_makes_them_agree() {
    static COUNTER: Counter = Counter::new();
    let waits = |device: DeviceOf, mixed_kernels| {
        let trial = Trial { device, mixed_kernels, ..model("mixtral", Layout::tensor, &[1, 1]) };
        assert!(trial.error(&reference("mixtral")) < TOLERANCE);
        trial.run(|mut engine| {
            let before = COUNTER.counts();
            feed(&mut engine, 0, &[1], Want::Top(1));
            (COUNTER.counts() - before).waits
        })
    };
    let gpus: DeviceOf = |rank| if rank == 0 { counting(&COUNTER, 0..0) } else { gpu(0..0) };
    let beside_a_cpu: DeviceOf = |rank| if rank == 0 { counting(&COUNTER, 0..0) } else { cpu(rank) };
    let alike = waits(gpus, false);
    assert!(waits(gpus, true) == alike && waits(beside_a_cpu, false) > alike);
}

#[test]
fn operations_that_a_gpu_lacks_give_the_same_numbers() {
    fn lacking(lacks: &'static str) -> RankDevice {
        RankDevice::new(pyrosome_counting::gpu(Quirks { lacks, ..Quirks::default() }), 0..0)
    }
    let devices: [DeviceOf; 2] =
        [|_| lacking("FLASH_ATTN_EXT,ARGSORT,GLU"), |_| lacking("SET_ROWS,ROPE,GET_ROWS,MUL_MAT_ID,ADD")];
    for device in devices {
        let trial = Trial { device, ..Trial::new(tiny("granite"), None, Layout::tensor, &[1]) };
        assert!(trial.error(&reference("granite")) < TOLERANCE);
    }
}

#[test]
fn a_lone_latent_head_stays_on_the_gpu() {
    let mut trial = Trial { device: |_| gpu(0..0), ..model("deepseek-v3", Layout::tensor, &[1]) };
    let RankConfig { model, layout, .. } = &mut trial.config;
    *layout = Layout::tensor(model, &[1, model.config.layers[0].mixer.heads() as u64 - 1]);
    assert_eq!(layout.shard(model, 0).unwrap().layers[0].heads, 0..1);
    assert!(trial.error(&reference("deepseek-v3")) < TOLERANCE);
    assert_eq!(trial.run(|leader| leader.rank.device.fallbacks()), [""; 0]);
}

/// Requests of many lengths with every kind of sampling, which start and end at different times.
fn crowd(count: usize, longest: usize) -> Vec<Request> {
    let request = |index: usize| {
        let plain = Sampling { seed: index as u64, ..Sampling::default() };
        let sampling = match index % 6 {
            0 => Sampling { temperature: 0.0, ..plain },
            1 => Sampling { temperature: 0.7, top_p: 0.6, logprobs: Some(3), ..plain },
            2 => Sampling { top_k: 20, ..plain },
            3 => Sampling { repetition_penalty: 1.3, min_p: 0.05, logit_bias: vec![(7, 3.0)], ..plain },
            4 => Sampling { temperature: 2.0, top_p: 0.95, ..plain },
            _ => plain,
        };
        let prompt = text(index as u64 % 3, 1 + crate::sampling::mix(index as u64) as usize % longest);
        Request { sampling, ..greedy(&prompt, 10 + index * 7 % 30) }
    };
    (0..count).map(request).collect()
}

/// The tokens of each answer, and the log-probabilities that it reports.
fn answers(mut trial: Trial, requests: &[Request], sequences: usize) -> (Vec<Vec<u32>>, Vec<f32>) {
    trial.config.capacity = Capacity { pool_tokens: 1 << 17, step_tokens: 200, sequences, ..trial.config.capacity };
    let answers = trial.run(|engine| serve(&mut Scheduler::new(engine), requests));
    let reports = answers.iter().flatten().filter_map(|token| token.logprobs.as_ref());
    let logprobs = reports.flat_map(|report| report.top.iter().map(|top| top.1).chain([report.chosen]));
    (answers.iter().map(|answer| ids(answer)).collect(), logprobs.collect())
}

fn assert_answers_as_alone(name: &str, requests: &[Request], setups: &[(Divide, &[u64], DeviceOf)]) {
    let (tokens, logprobs) = answers(model(name, Layout::tensor, &[1]), requests, 1);
    for (index, &(divide, shares, device)) in setups.iter().enumerate() {
        let found = answers(Trial { device, ..model(name, divide, shares) }, requests, 128);
        assert_eq!((&found.0, found.1.len()), (&tokens, logprobs.len()), "{name}, set-up {index}");
        assert!(
            !logprobs.is_empty() && found.1.iter().zip(&logprobs).all(|(a, b)| (a - b).abs() < TOLERANCE),
            "{name}, set-up {index}"
        );
    }
}

#[test]
fn a_crowd_on_gpus_gets_the_answers_that_each_request_gets_alone_on_a_cpu() {
    let beside_a_cpu: DeviceOf = |rank| if rank == 0 { cpu(rank) } else { gpu(0..0) };
    let setups: [(Divide, &[u64], DeviceOf); 5] = [
        (Layout::tensor, &[1], like_metal),
        (Layout::tensor, &[1, 2], |_| gpu(0..0)),
        (Layout::tensor, &[1, 1], beside_a_cpu),
        (Layout::pipeline, &[1, 1], |_| gpu(0..1)),
        (Layout::expert, &[1, 1], |_| gpu(0..0)),
    ];
    assert_answers_as_alone("gpt-oss", &crowd(45, 900), &setups);
    assert_answers_as_alone("deepseek-v3", &crowd(21, 600), &setups[..2]);
    assert_answers_as_alone("llama-9x3", &crowd(150, 300), &setups[1..2]);
}

fn real_gpu(ram_expert_layers: Range<usize>) -> RankDevice {
    RankDevice::new(Device::gpu(&pyrosome_ggml::gpus()[0].name, 1).unwrap(), ram_expert_layers)
}

#[test]
#[ignore = "needs a GPU's module and driver; run scripts/test-vulkan"]
fn a_real_gpu_matches_transformers_alone_with_experts_in_ram_and_beside_a_cpu() {
    let beside_a_cpu: DeviceOf = |rank| if rank == 0 { real_gpu(0..0) } else { cpu(rank) };
    let setups: [(&str, DeviceOf, &[u64]); 3] = [
        ("alone", |_| real_gpu(0..0), &[1]),
        ("with experts in RAM", |_| real_gpu(0..usize::MAX), &[1]),
        ("beside a CPU", beside_a_cpu, &[1, 1]),
    ];
    let mut misses = Vec::new();
    for name in ["llama-9x3", "granite", "gpt-oss", "deepseek-v3"] {
        for (setup, device, shares) in setups {
            let trial = Trial { device, ..model(name, Layout::tensor, shares) };
            if trial.config.model.config.experts().is_some() || !setup.contains("experts") {
                let error = trial.error(&reference(name));
                println!("{name} {setup}: {error:.1e}");
                misses.extend((error >= TOLERANCE).then_some((name, setup)));
            }
        }
    }
    assert_eq!(misses, []);
}

#[test]
#[ignore = "needs a GPU's module and driver; run scripts/test-vulkan"]
fn a_real_gpu_chooses_the_tokens_of_a_q4_k_file_with_a_rounded_cache() {
    for kv_type in [KvType::F16, KvType::Q8_0] {
        let mut trial = Trial::new(tiny("llama-q4k.gguf"), None, Layout::tensor, &[1]);
        (trial.device, trial.config.kv_type) = (|_| real_gpu(0..0), kv_type);
        let (_, decisive) = quantized::check_choices(&trial, &reference::<Vec<_>>("llama-q4k"), &kv_type.to_string());
        assert!(decisive >= 20, "{decisive} choices prove too little");
    }
}

#[test]
#[ignore = "needs a GPU's module and driver; run scripts/test-vulkan"]
fn a_real_gpu_gives_a_crowd_the_answers_that_each_request_gets_alone_on_a_cpu() {
    let beside_a_cpu: DeviceOf = |rank| if rank == 0 { real_gpu(0..1) } else { cpu(rank) };
    let setups: [(Divide, &[u64], DeviceOf); 2] =
        [(Layout::tensor, &[1], |_| real_gpu(0..0)), (Layout::tensor, &[1, 1], beside_a_cpu)];
    assert_answers_as_alone("gpt-oss", &crowd(14, 600), &setups);
}
