//! Sequences that share a small cache, against the same tokens in an empty one.

use super::*;
use crate::prefix::Prompt;
use crate::step::{Engine, Feed, Output, Want};
use pyrosome_checkpoint::{Capacity, Disk, KvType, LIBLLAMA_ARCHITECTURES, Layout, Model};

/// Room for three sequences of a model that attends, and for two of a recurrent one.
fn decoder(name: &str) -> Decoder {
    Decoder::new(load(name, 256))
}

fn load(name: &str, step_tokens: usize) -> Llama {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/fixtures/libllama/{name}.gguf"));
    let pool_tokens = if name == "gemma2" { 768 } else { 2048 };
    load_file(&path, Capacity { context: 256, pool_tokens, step_tokens, sequences: 32 })
}

pub(crate) fn load_file(path: &Path, capacity: Capacity) -> Llama {
    let model = Model::describe(path, None).unwrap().for_libllama(&Disk, path).unwrap();
    let config = RankConfig {
        layout: Layout::pipeline(&model, &[1]),
        model,
        kv_type: KvType::F32,
        capacity,
        overlaps_sums: false,
    };
    let device = Device::cpu(1).unwrap();
    let share = Share::agree(&config, Group::solo(), &device, Meter::default()).unwrap();
    share.lead(path, &device, 1, Box::new(drop)).unwrap()
}

fn finish(engine: &mut Decoder, sequence: u64, tokens: &[u32], position: usize) -> Vec<f32> {
    engine.submit(vec![Feed::new(sequence, position, tokens[position..].to_vec(), Want::Logits)]).unwrap();
    engine.release(sequence);
    let Some(Output::Logits(logits)) = engine.poll(Duration::ZERO).unwrap().unwrap().pop() else { panic!() };
    logits
}

#[test]
fn cached_prefixes_give_the_logits_of_an_empty_cache_with_sliding_windows_and_recurrent_states() {
    for name in ["gemma2", "qwen35"] {
        let (mut shared, mut fresh, mut state) = (decoder(name), decoder(name), 1u64);
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % bound
        };
        let (mut texts, mut hits) = ([Vec::<u32>::new(), Vec::new()], 0);
        for sequence in 0..40 {
            // Two conversations, which go on or are edited somewhere.
            let text = &mut texts[below(2)];
            if text.len() > 80 || below(2) == 0 {
                text.truncate(below(text.len() + 1));
            }
            let added = 1 + below(48);
            text.extend((0..added).map(|_| below(200) as u32));

            let cached = shared.admit(sequence, Prompt::shared(text)).unwrap();
            hits += usize::from(cached > 0);
            assert!(fresh.reserve(sequence, text.len()));
            let (ours, whole) = (finish(&mut shared, sequence, text, cached), finish(&mut fresh, sequence, text, 0));
            let error: f32 = ours.iter().zip(&whole).map(|(ours, whole)| (ours - whole).powi(2)).sum();
            let error = (error / whole.iter().map(|logit| logit * logit).sum::<f32>()).sqrt();
            assert!(error < 2e-3, "{name}, round {sequence}: off by {error} with {cached} tokens cached");
        }
        assert!(hits >= 8, "{name} found only {hits} prefixes");
    }
}

#[test]
fn an_encoder_gets_patience_for_the_whole_text_that_its_last_step_computes() {
    let mut scheduler = crate::scheduler::Scheduler::new(crate::pooled::Pooled::new(load("bert", 16)));
    scheduler.watchdog.note_step(1, Duration::from_secs(1));
    scheduler.add(1, crate::Task::Embed(vec![5; 60])).unwrap();
    while !scheduler.is_idle() {
        scheduler.advance(Duration::ZERO).unwrap();
    }
    assert!(scheduler.watchdog.patience() >= Duration::from_secs(60 * 20), "{:?}", scheduler.watchdog.patience());
}

#[test]
fn a_file_that_could_not_be_read_is_not_blamed() {
    let blame = |cause: &str| Error::Llama(pyrosome_ggml::LlamaError::Load(cause.to_owned())).blame();
    assert_eq!(blame("error loading model: read error: Input/output error"), crate::runner::Blame::Rank);
    assert_eq!(blame("error loading model: missing tensor 'output_norm.weight'"), crate::runner::Blame::Model);
}

#[test]
fn the_listed_architectures_are_those_of_the_library() {
    let mut known = LlamaModel::architectures();
    known.retain(|name| name != "(unknown)");
    known.sort();
    assert_eq!(known.join(" "), LIBLLAMA_ARCHITECTURES);
}
