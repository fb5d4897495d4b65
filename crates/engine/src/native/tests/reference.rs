use super::*;
use pyrosome_checkpoint::Stage;

/// Each file, and the reference that it must match.
const MODELS: [(&str, &str); 5] = [
    ("llama-9x3", "llama-9x3"),
    ("llama-8x2", "llama-8x2"),
    ("llama-8x2-f32.gguf", "llama-8x2"),
    ("granite", "granite"),
    ("granite-f32.gguf", "granite"),
];

#[test]
fn logits_match_transformers_on_one_to_five_ranks_in_both_splits_over_both_transports() {
    let mut worst = 0f32;
    for (model, name) in MODELS {
        let expected = reference(name);
        for ranks in 1..=5 {
            for (split, divide) in SPLITS {
                for transport in [Transport::Shm, Transport::Tcp] {
                    let error =
                        Trial { transport, ..Trial::new(tiny(model), None, divide, &vec![1; ranks]) }.error(&expected);
                    assert!(error < TOLERANCE, "{model}, {split} on {ranks} over {transport}: {error}");
                    worst = worst.max(error);
                }
            }
        }
    }
    println!("worst relative error: {worst:e}");
}

#[test]
fn without_the_all_reduce_they_do_not_match() {
    for (model, name) in MODELS {
        let trial = Trial { skip_all_reduce: true, ..Trial::new(tiny(model), None, Layout::tensor, &[1, 1]) };
        let error = trial.error(&reference(name));
        assert!(error > 100.0 * TOLERANCE, "{model}: {error}");
    }
}

#[test]
fn more_ranks_than_kv_heads_and_very_unequal_shares_match() {
    for (model, name) in MODELS {
        for shares in [&[1; 6][..], &[1; 8], &[1; 11], &[9, 1], &[1, 20, 3], &[0, 1]] {
            for (split, divide) in SPLITS {
                let error = Trial::new(tiny(model), None, divide, shares).error(&reference(name));
                assert!(error < TOLERANCE, "{model}, {split} as {shares:?}: {error}");
            }
        }
    }
}

#[test]
fn a_pipeline_of_tensor_groups_matches() {
    let divide: Divide = |model, _| {
        let stages = [(0..1, vec![1, 1]), (1..2, vec![1, 2, 1]), (2..model.config.layers.len(), vec![3, 1])];
        Layout::new(stages.map(|(layers, shares)| Stage { layers, shares }).into())
    };
    for (model, name) in MODELS {
        let error = Trial::new(tiny(model), None, divide, &[]).error(&reference(name));
        assert!(error < TOLERANCE, "{model}: {error}");
    }
}

#[test]
fn ranks_with_different_kernels_follow_the_first_ones_routing() {
    for ranks in [2, 4] {
        let trial = |mixed_kernels| Trial {
            mixed_kernels,
            ..Trial::new(tiny("granite"), None, Layout::tensor, &vec![1; ranks])
        };
        assert!(trial(true).error(&reference("granite")) < TOLERANCE);

        // With another router on disk for the other ranks, only the broadcast keeps the result right.
        let folder = tempfile::tempdir().unwrap();
        rewrite(&tiny("granite"), folder.path(), |name, values| {
            let sign = if name.contains("router") { -1.0 } else { 1.0 };
            ("F32", values.iter().flat_map(|value| (sign * value).to_le_bytes()).collect())
        });
        let error =
            |mixed| Trial { followers_path: Some(folder.path().into()), ..trial(mixed) }.error(&reference("granite"));
        assert!(error(true) < TOLERANCE && error(false) > 10.0 * TOLERANCE);
    }
}

#[test]
fn each_rank_reads_and_holds_only_its_share() {
    for model in ["llama-9x3", "granite", "llama-q4k.gguf"] {
        let (_, whole) = Trial::new(tiny(model), None, Layout::tensor, &[1]).measure(drop);
        for (split, divide) in SPLITS {
            let trial = Trial::new(tiny(model), None, divide, &[1, 1]);
            for (rank, (read, held)) in trial.measure(drop).1.into_iter().enumerate() {
                let RankConfig { layout, model: description, .. } = &trial.config;
                let planned = layout.shard(description, rank).unwrap().weight_bytes(description);
                assert_eq!((read, held), (planned, planned), "{model}, {split}, rank {rank}");
                assert!(held < whole[0].1 * 7 / 10, "{model}, {split}, rank {rank}: {held} of {}", whole[0].1);
            }
        }
    }
}

#[test]
fn top_candidates_and_hidden_states_are_the_same_in_every_split() {
    let expected: Logits = reference("llama-9x3");
    let (position, logits) = &expected.logits[0];
    let prompt = &expected.tokens[..=*position];
    let mut best: Vec<u32> = (0..logits.len() as u32).collect();
    best.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let outputs = |divide, ranks| {
        // The second feed starts from position 0 again, which truncates the sequence.
        Trial::new(tiny("llama-9x3"), None, divide, &vec![1; ranks])
            .run(|mut engine| [Want::Top(5), Want::Hidden].map(|want| feed(&mut engine, 0, prompt, want)))
    };
    let [_, Output::Hidden(alone)] = outputs(Layout::tensor, 1) else { panic!() };
    for (_, divide) in SPLITS {
        let [Output::Top(top), hidden] = outputs(divide, 3) else { panic!() };
        assert_eq!(top.iter().map(|candidate| candidate.0).collect::<Vec<_>>(), best[..5]);
        assert!(relative_error(&hidden, &alone) < TOLERANCE);
    }
}

#[test]
fn weights_that_are_not_numbers_fail_the_warm_up() {
    for model in ["llama-9x3", "granite"] {
        let folder = tempfile::tempdir().unwrap();
        rewrite(&tiny(model), folder.path(), |name, values| {
            let poison = if name.contains("layers.1.self_attn.o_proj") { f32::NAN } else { 0.0 };
            ("F32", values.iter().flat_map(|value| (value + poison).to_le_bytes()).collect())
        });
        let result = Trial::new(folder.path().into(), None, Layout::tensor, &[1, 1]).run(|mut engine| engine.warm_up());
        assert!(matches!(result, Err(crate::Error::NotFinite)), "{model}: {result:?}");
    }
}
