use super::batching::generate;
use super::*;
use crate::{Request, Sampling};

/// No rank holds a run of experts, and each layer has another order.
fn scattered(model: &Model, shares: &[u64]) -> Layout {
    let mut layout = Layout::expert(model, shares);
    for (layer, ranks) in layout.expert_ranks.iter_mut().flatten().enumerate() {
        for expert in 1..ranks.len() {
            ranks.swap(expert, crate::sampling::mix((layer * 100 + expert) as u64) as usize % (expert + 1));
        }
    }
    layout
}

#[test]
fn logits_match_transformers_with_any_placement_even_where_a_rank_has_no_experts() {
    for model in ["granite", "granite-f32.gguf"] {
        for shares in [&[1][..], &[1, 1], &[1, 1, 1], &[1; 5], &[0, 1], &[5, 0, 1]] {
            for (divide, transport) in [(Layout::expert as Divide, Transport::Shm), (scattered, Transport::Tcp)] {
                let error =
                    Trial { transport, ..Trial::new(tiny(model), None, divide, shares) }.error(&reference("granite"));
                assert!(error < TOLERANCE, "{model} as {shares:?} over {transport}: {error}");
            }
        }
    }
}

#[test]
fn each_rank_reads_all_of_attention_and_only_its_own_experts() {
    let (_, whole) = Trial::new(tiny("granite"), None, Layout::tensor, &[1]).measure(drop);
    let trial = Trial::new(tiny("granite"), None, scattered, &[1, 4]);
    let RankConfig { layout, model, .. } = &trial.config;
    let planned = [0, 1].map(|rank| layout.shard(model, rank).unwrap().weight_bytes(model));
    assert_eq!(trial.measure(drop).1, planned.map(|bytes| (bytes, bytes)));
    let config = &model.config;
    let experts =
        (4 * 3 * config.hidden * config.experts().unwrap().ffn * config.experts().unwrap().count * config.layers.len())
            as u64;
    assert_eq!(planned, [whole[0].1 - experts * 4 / 5, whole[0].1 - experts / 5]);
}

#[test]
fn sequences_spread_over_the_ranks_pools_and_answer_as_they_do_alone() {
    let tokens = reference::<Logits>("granite").tokens.repeat(3);
    let request = |(index, length): (usize, usize)| {
        let sampling = Sampling { temperature: (index % 2) as f32, seed: index as u64, ..Sampling::default() };
        Request::new(tokens[index..][..length].to_vec(), 30, Vec::new(), sampling)
    };
    let requests: Vec<_> = [250, 240, 745, 1, 700, 3, 500, 40, 760, 255].into_iter().enumerate().map(request).collect();
    let alone =
        Trial::new(tiny("granite"), None, Layout::tensor, &[1]).run(|engine| generate(engine, &requests, false));
    for ranks in [2, 3] {
        let trial = Trial::new(tiny("granite"), None, scattered, &vec![1; ranks]);
        assert_eq!(trial.run(|engine| generate(engine, &requests, true)), alone, "{ranks} ranks");
        // Each rank's pool holds one context.
        assert_eq!(trial.run(|mut engine| (0..5).filter(|&sequence| engine.reserve(sequence, 1024)).count()), ranks);
    }
}

#[test]
fn the_load_counts_every_choice_once() {
    let trial = Trial::new(tiny("granite"), None, Layout::expert, &[1, 1]);
    let [first, second] = trial.run(|mut engine| {
        feed(&mut engine, 0, &[1, 2, 3, 4, 5], Want::Top(1));
        [engine.take_expert_load(), engine.take_expert_load()]
    });
    let per_token = trial.config.model.config.experts().unwrap().per_token as u32;
    // The last layer runs only the token whose output is wanted.
    assert_eq!(first.iter().map(|layer| layer.iter().sum::<u32>() / per_token).collect::<Vec<_>>(), [5, 5, 1]);
    assert!(second.concat().iter().all(|&count| count == 0));
}
