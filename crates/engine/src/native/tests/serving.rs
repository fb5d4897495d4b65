//! Many requests and the prefix cache, in every split.

use super::*;
use crate::prefix::Prompt;
use crate::scheduler::Scheduler;
use crate::{Failure, Request, Sampling, Token};
use std::time::Duration;

pub(super) fn every_split() -> impl Iterator<Item = (&'static str, Trial)> {
    let splits = SPLITS.into_iter().chain([("expert", Layout::expert as Divide)]);
    splits.map(|(split, divide)| (split, Trial::new(tiny("granite"), None, divide, &[1, 1])))
}

pub(super) fn greedy(prompt: &[u32], max_tokens: usize) -> Request {
    Request::new(prompt.to_vec(), max_tokens, Vec::new(), Sampling { temperature: 0.0, ..Sampling::default() })
}

pub(super) fn text(seed: u64, length: usize) -> Vec<u32> {
    (0..length as u64).map(|index| (crate::sampling::mix(seed << 32 | index) % 300) as u32).collect()
}

/// Runs requests side by side, to their ends.
pub(super) fn serve(scheduler: &mut Scheduler<Leader>, requests: &[Request]) -> Vec<Vec<Token>> {
    static IDS: AtomicU64 = AtomicU64::new(0);
    let (first, mut answers) = (IDS.fetch_add(requests.len() as u64, Ordering::Relaxed), vec![vec![]; requests.len()]);
    (first..).zip(requests).for_each(|(id, request)| scheduler.add(id, request.clone()).unwrap());
    while !scheduler.is_idle() {
        for (id, event) in scheduler.advance(Duration::from_secs(1)).unwrap() {
            answers[(id - first) as usize].push(event.unwrap().into_token().unwrap());
        }
    }
    assert_eq!(scheduler.engine().pool_use().used, 0);
    answers
}

pub(super) fn ids(answer: &[Token]) -> Vec<u32> {
    answer.iter().map(|token| token.id).collect()
}

/// The greedy answers on one rank, with neither the scheduler nor a cached token.
pub(super) fn alone(mut trial: Trial, requests: &[Request]) -> Vec<Vec<u32>> {
    trial.config.layout = Layout::tensor(&trial.config.model, &[1]);
    trial.run(|mut engine| {
        let answer = |request: &Request| {
            let (mut tokens, mut fed) = (request.tokens.clone(), 0);
            while tokens.len() - fed > 512 {
                feed(&mut engine, fed, &tokens[fed..fed + 512], Want::Nothing);
                fed += 512;
            }
            for _ in 0..request.max_tokens {
                let Output::Top(best) = feed(&mut engine, fed, &tokens[fed..], Want::Top(1)) else { panic!() };
                fed = tokens.len();
                tokens.push(best[0].0);
            }
            tokens.split_off(request.prompt_length)
        };
        requests.iter().map(answer).collect()
    })
}

fn granite() -> Trial {
    Trial::new(tiny("granite"), None, Layout::tensor, &[1])
}

#[test]
fn a_greedy_answer_is_the_same_alone_and_among_fifteen_others() {
    // They share prefixes of every length, and half of them pass a granule while they decode.
    let prompt =
        |index: usize| [text(0, index * 13), text(1 + index as u64, [250 - index * 13, 3][index % 2])].concat();
    let requests: Vec<_> = (0..16).map(|index| greedy(&prompt(index), 12)).collect();
    let expected = alone(granite(), &requests);
    for pool_tokens in [1024, 8192] {
        for (split, mut trial) in every_split() {
            trial.config.capacity.pool_tokens = pool_tokens;
            let answers = trial.run(|engine| serve(&mut Scheduler::new(engine), &requests));
            assert_eq!(Vec::from_iter(answers.iter().map(|answer| ids(answer))), expected, "{split}, {pool_tokens}");
        }
    }
}

#[test]
fn a_cached_prefix_changes_no_answer() {
    let first = greedy(&text(1, 300), 10);
    let reply = alone(granite(), std::slice::from_ref(&first)).remove(0);
    let next_turn = [text(1, 300), reply, text(2, 40)].concat();
    let branch = [text(1, 130), text(3, 20)].concat();
    // The branch must leave the conversation in the cache.
    let (next_turn, branch) = (greedy(&next_turn, 10), greedy(&branch, 10));
    let uncached = Request { cache_prompt: false, ..branch.clone() };
    let requests = [first.clone(), first, next_turn.clone(), branch, next_turn, uncached];
    let expected = alone(granite(), &requests);
    for (split, trial) in every_split() {
        trial.run(|engine| {
            let mut scheduler = Scheduler::new(engine);
            for ((request, expected), cached) in requests.iter().zip(&expected).zip([0, 299, 309, 128, 349, 0]) {
                let answer = serve(&mut scheduler, std::slice::from_ref(request)).remove(0);
                assert_eq!((&ids(&answer), answer[0].cached), (expected, cached), "{split}");
            }
        });
    }
}

#[test]
fn a_prefix_that_was_evicted_in_part_or_whole_changes_no_answer() {
    let request = greedy(&text(1, 600), 10);
    let expected = alone(granite(), std::slice::from_ref(&request)).remove(0);
    for (split, trial) in every_split() {
        trial.run(|engine| {
            let lanes = engine.limits().lanes as u64;
            let mut scheduler = Scheduler::new(engine);
            // Each lane has four granules, and the request takes three.
            for (round, (others, cached)) in (1..).zip([(0, 0), (100, 599), (300, 512), (800, 0)]) {
                let other = |lane| greedy(&[&[round as u32][..], &text(10 * round + lane, others)].concat(), 1);
                serve(&mut scheduler, &Vec::from_iter((0..lanes).map(other)));
                let answer = serve(&mut scheduler, std::slice::from_ref(&request)).remove(0);
                assert_eq!((&ids(&answer), answer[0].cached), (&expected, cached), "{split}");
            }
        });
    }
}

#[test]
fn a_pool_of_a_thousand_tokens_refuses_a_longer_prompt_and_takes_eight_shorter_ones_in_turn() {
    let requests = Vec::from_iter((0..8).map(|seed| greedy(&[text(1, 700), text(2 + seed, 200)].concat(), 3)));
    let expected = alone(granite(), &requests);
    for (split, trial) in every_split() {
        trial.run(|engine| {
            let lanes = engine.limits().lanes;
            let (mut scheduler, mut answers) = (Scheduler::new(engine), vec![Vec::new(); requests.len()]);
            let refusal = scheduler.add(99, greedy(&text(0, 4000), 1));
            assert_eq!(refusal, Err(Failure::PastContext { prompt: 4000, context: 1024 }));
            (0..).zip(&requests).for_each(|(id, request)| scheduler.add(id, request.clone()).unwrap());
            while !scheduler.is_idle() {
                for (id, event) in scheduler.advance(Duration::from_secs(1)).unwrap() {
                    answers[id as usize].push(event.unwrap().into_token().unwrap().id);
                }
                let pool = scheduler.engine().pool_use();
                assert!(scheduler.running() <= lanes && pool.used + pool.cached <= 1024 * lanes, "{split}: {pool:?}");
            }
            assert_eq!(answers, expected, "{split}");
        });
    }
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    let requests = [2, 3].map(|seed| greedy(&[text(1, 400), text(seed, 20)].concat(), 10));
    let expected = alone(granite(), &requests);
    for (split, trial) in every_split() {
        let answers = trial.run(|engine| serve(&mut Scheduler::new(engine), &requests));
        assert_eq!([ids(&answers[0]), ids(&answers[1])], expected[..], "{split}");
        assert!(answers[0][0].cached == 0 && answers[1][0].cached > 400 - 64, "{split}: {:?}", answers[1][0]);
    }
}

#[test]
fn a_q8_0_cache_is_copied_and_shared_like_any_other() {
    let requests = [2, 3, 4].map(|seed| greedy(&[text(1, 100), text(seed, 20)].concat(), 1));
    for (split, divide) in SPLITS {
        let mut trial = Trial::new(tiny("llama-q4k.gguf"), None, divide, &[1, 1]);
        trial.config.kv_type = KvType::Q8_0;
        trial.run(|mut engine| {
            let prompt = &requests[0].tokens;
            assert_eq!(engine.admit(1, Prompt::shared(&prompt[..100])), Some(0));
            feed(&mut engine, 0, &prompt[..100], Want::Nothing);
            for (sequence, Request { tokens, .. }) in (2..).zip(&requests) {
                assert_eq!(engine.admit(sequence, Prompt::shared(tokens)), Some(100), "{split}");
                let rest = |sequence| vec![Feed::new(sequence, 100, tokens[100..].to_vec(), Want::Logits)];
                assert!(step(&mut engine, rest(sequence)) == step(&mut engine, rest(1)), "{split}");
            }
        });
    }
}

#[test]
fn q8_0_experts_give_the_same_logits_for_many_tokens_as_for_one_at_a_time() {
    let tokens = text(1, 40);
    Trial::new(tiny("granite"), Some("Q8_0"), Layout::tensor, &[1]).run(|mut engine| {
        let singly = (0..tokens.len()).map(|index| feed(&mut engine, index, &tokens[index..=index], Want::Logits));
        let Some(Output::Logits(expected)) = singly.collect::<Vec<_>>().pop() else { panic!() };
        let error = relative_error(&feed(&mut engine, 0, &tokens, Want::Logits), &expected);
        assert!(error < TOLERANCE, "{error}");
    });
}

#[test]
fn every_slot_is_free_after_many_cancellations_and_what_they_leave_in_the_cache_is_sound() {
    let request = |seed: u64| greedy(&[text(seed % 3, 40 + seed as usize % 7 * 35), text(9 + seed, 5)].concat(), 20);
    let probes = [103, 104, 111].map(request);
    let expected = alone(granite(), &probes);
    for (split, mut trial) in every_split() {
        trial.config.capacity.step_tokens = 48;
        trial.run(|engine| {
            let (mut scheduler, base) = (Scheduler::new(engine), 1 << 32);
            for round in 0..60 {
                scheduler.add(base + round, request(round)).unwrap();
                scheduler.advance(Duration::from_secs(1)).unwrap();
                scheduler.cancel(base + round.saturating_sub(crate::sampling::mix(round) % 6));
            }
            (0..60).for_each(|round| scheduler.cancel(base + round));
            assert_eq!((scheduler.running(), scheduler.engine().pool_use().used), (0, 0), "{split}");
            let answers = serve(&mut scheduler, &probes);
            assert_eq!(Vec::from_iter(answers.iter().map(|answer| ids(answer))), expected, "{split}");
            assert!(answers.iter().any(|answer| answer[0].cached >= 40), "{split}");
        });
    }
}
