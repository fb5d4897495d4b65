use super::*;
use crate::scheduler::Scheduler;
use crate::{Request, Sampling};
use std::time::Duration;

#[test]
fn sequences_that_share_steps_and_move_in_the_pool_keep_their_logits() {
    for model in ["llama-9x3", "granite"] {
        let expected: Logits = reference(model);
        for (split, divide) in SPLITS {
            Trial::new(tiny(model), None, divide, &[1; 4]).run(|mut engine| {
                // Sequence 1 has other tokens and sits between the two, so that both must move to pass 256.
                let ends = |sequence: usize| expected.logits.iter().skip(sequence).map(|row| row.0 + 1);
                let (mut fed, mut ends, mut checked) = ([0, 0], [ends(0), ends(2)], 0);
                for round in 0..expected.logits.len() {
                    let mut feeds = Vec::new();
                    for index in 0..2 {
                        let Some(end) = ends[index].next() else { continue };
                        let (position, tokens) = (fed[index], expected.tokens[fed[index]..end].to_vec());
                        feeds.push(Feed::new(2 * index as u64, position, tokens, Want::Logits));
                        fed[index] = end;
                    }
                    if round < 4 {
                        feeds.insert(1, Feed::new(1, 3 * round, vec![7; 3], Want::Nothing));
                    } else if round == 7 {
                        engine.release(1);
                    }
                    if round == 0 {
                        feeds.swap(0, 2);
                    }
                    for (feed, output) in feeds.clone().iter().zip(step(&mut engine, feeds)) {
                        let last = feed.position + feed.tokens.len() - 1;
                        if let Some((_, logits)) = expected.logits.iter().find(|row| row.0 == last) {
                            assert!(relative_error(&output, logits) < TOLERANCE, "{model}, {split}, position {last}");
                            checked += 1;
                        }
                    }
                }
                assert_eq!(checked, 18);
            });
        }
    }
}

pub(super) fn generate(engine: Leader, requests: &[Request], together: bool) -> Vec<Vec<u32>> {
    let (mut scheduler, mut answers) = (Scheduler::new(engine), vec![Vec::new(); requests.len()]);
    for (id, request) in requests.iter().enumerate() {
        scheduler.add(id as u64, request.clone()).unwrap();
        while !scheduler.is_idle() && (!together || id + 1 == requests.len()) {
            for (id, event) in scheduler.advance(Duration::from_secs(1)).unwrap() {
                answers[id as usize].push(event.unwrap().into_token().unwrap().id);
            }
        }
    }
    answers
}

#[test]
fn answers_are_the_same_alone_and_in_a_crowd_that_overflows_the_pool() {
    let tokens = reference::<Logits>("llama-9x3").tokens.repeat(3);
    let request = |(index, length): (usize, usize)| {
        let sampling = Sampling { temperature: (index % 2) as f32, seed: index as u64, ..Sampling::default() };
        Request::new(tokens[index..][..length].to_vec(), 30, Vec::new(), sampling)
    };
    let requests: Vec<_> = [250, 240, 245, 1, 700, 3, 500, 40].into_iter().enumerate().map(request).collect();
    let alone =
        Trial::new(tiny("llama-9x3"), None, Layout::tensor, &[1]).run(|engine| generate(engine, &requests, false));
    assert!(alone.iter().all(|answer| answer.len() == 30));
    for ((split, divide), step_tokens) in SPLITS.into_iter().flat_map(|split| [(split, 512), (split, 16)]) {
        let mut trial = Trial::new(tiny("llama-9x3"), None, divide, &[1; 3]);
        trial.config.capacity.step_tokens = step_tokens;
        assert_eq!(trial.run(|engine| generate(engine, &requests, true)), alone, "{split}, steps of {step_tokens}");
    }
}
