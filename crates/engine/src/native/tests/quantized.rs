//! Rounded weights and caches. These follow the reference's tokens, and must make the same choice wherever
//! its best two logits are further apart than `MARGIN`.

use super::*;
use pyrosome_ggml::Kind;

const MARGIN: f32 = 0.2;

#[derive(Deserialize)]
pub(super) struct Chat {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    margins: Vec<f32>,
}

/// Gives every choice, and how many of them the margin rule covered.
pub(super) fn check_choices(trial: &Trial, chats: &[Chat], label: &str) -> (Vec<u32>, usize) {
    trial.run(|mut engine| {
        let (mut choices, mut decisive) = (Vec::new(), 0);
        for chat in chats {
            let (mut position, mut next) = (0, &chat.prompt[..]);
            for (index, &margin) in chat.margins.iter().enumerate() {
                let Output::Top(top) = feed(&mut engine, position, next, Want::Top(1)) else { panic!() };
                if margin > MARGIN {
                    assert_eq!(top[0].0, chat.tokens[index], "{label}: token {index}, whose margin is {margin}");
                    decisive += 1;
                }
                choices.push(top[0].0);
                (position, next) = (position + next.len(), &chat.tokens[index..=index]);
            }
        }
        (choices, decisive)
    })
}

#[test]
fn a_q4_k_file_chooses_the_tokens_of_its_dequantized_weights() {
    let chats: Vec<Chat> = reference("llama-q4k");
    for kv_type in [KvType::F16, KvType::Q8_0] {
        for ranks in 1..=3 {
            for (split, divide) in SPLITS {
                let mut trial = Trial::new(tiny("llama-q4k.gguf"), None, divide, &vec![1; ranks]);
                trial.config.kv_type = kv_type;
                let (_, decisive) = check_choices(&trial, &chats, &format!("{split} on {ranks}, {kv_type}"));
                assert!(decisive >= 20, "{decisive} choices prove too little");
            }
        }
    }
}

#[test]
fn sixteen_bit_files_and_quantizing_on_load_stay_close() {
    let expected = reference("llama-9x3");
    for (name, data_type, bound) in [("F16", DataType::F16, 0.01), ("BF16", DataType::BF16, 0.05)] {
        let folder = tempfile::tempdir().unwrap();
        rewrite(&tiny("llama-9x3"), folder.path(), |_, values| {
            let mut bytes = Vec::new();
            loader::kind(data_type).encode(values, values.len(), &mut bytes);
            (name, bytes)
        });
        let error = Trial::new(folder.path().into(), None, Layout::tensor, &[1, 1]).error(&expected);
        assert!(error < bound, "{name}: {error}");
    }
    let held = |quantize| Trial::new(tiny("llama-8x2"), quantize, Layout::tensor, &[1]).measure(drop).1[0].1;
    assert!(held(Some("q8_0")) < held(None) / 3);
    for ranks in 1..=3 {
        let error =
            Trial::new(tiny("llama-8x2"), Some("Q8_0"), Layout::tensor, &vec![1; ranks]).error(&reference("llama-8x2"));
        assert!(error < 0.05, "Q8_0 on {ranks}: {error}");
    }
}

#[test]
fn the_checkpoint_crate_knows_every_type_of_weight_as_ggml_does() {
    // Integers, F64, and the two types that only activations have.
    let not_weights = [9, 15, 24, 25, 26, 27, 28];
    for id in (0..256).filter(|id| !not_weights.contains(id)) {
        let ours = DataType::from_id(id).map(|data_type| (data_type.block_values(), data_type.bytes(256)));
        assert_eq!(ours, Kind::from_id(id).map(|kind| (kind.block_values(), kind.bytes(256))), "type {id}");
    }
}

fn check_real_model(name: &str, placements: &[(usize, usize)]) {
    let Some(peers) = std::env::var_os("PYROSOME_PEERS") else {
        return eprintln!("skipped: PYROSOME_PEERS is not set; run scripts/test");
    };
    if !trained::is_trained(&Path::new(&peers).join("models").join(name)) {
        return;
    }
    let chats: Vec<Chat> = reference(name);
    let expected: Vec<u32> = chats.iter().flat_map(|chat| chat.tokens.clone()).collect();
    for file in [name.to_owned(), format!("{name}-F16.gguf")] {
        for &(split, ranks) in placements {
            let (split, divide) = SPLITS[split];
            let mut trial = Trial::new(Path::new(&peers).join("models").join(&file), None, divide, &vec![1; ranks]);
            (trial.config.kv_type, trial.transport) = (KvType::F16, Transport::Tcp);
            let label = format!("{file}, {split} on {ranks}");
            let (choices, decisive) = check_choices(&trial, &chats, &label);
            let same = choices.iter().zip(&expected).filter(|(a, b)| a == b).count();
            println!("{label}: {same} of {} the same, {decisive} decisive", expected.len());
            assert!(decisive > expected.len() * 3 / 4);
        }
    }
}

#[test]
fn smollm2_chooses_the_tokens_of_transformers() {
    check_real_model("SmolLM2-135M-Instruct", &[(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 2), (1, 5)]);
}

#[test]
fn granite_chooses_the_tokens_of_transformers() {
    check_real_model("granite-3.1-1b-a400m-instruct", &[(0, 1), (0, 2), (1, 2)]);
}
