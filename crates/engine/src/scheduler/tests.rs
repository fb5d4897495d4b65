use super::*;
use crate::step::Want;
use crate::{Finish, Request, Sampling, Token};
use std::collections::BTreeMap;

const POISON: u32 = 200;

/// Predicts the sum of a sequence's cached tokens.
struct Summing {
    /// Whether a step ends at once, as where rank 0 is the slowest stage, and not only when it has to.
    is_quick: bool,
    limits: Limits,
    slots: usize,
    reserved: BTreeMap<SequenceId, usize>,
    cache: BTreeMap<SequenceId, Vec<u32>>,
    in_flight: VecDeque<Vec<Output>>,
    most_in_flight: usize,
    /// The sequences and token counts of each step.
    steps: Vec<Vec<(SequenceId, usize)>>,
    /// Whether it has seen `POISON`, after which all outputs are NaN.
    is_spoiled: bool,
}

fn scheduler(slots: usize, depth: usize) -> Scheduler<Summing> {
    let mut scheduler = Scheduler::new(Summing {
        is_quick: false,
        limits: Limits { vocabulary: 101, context: slots, step_tokens: 512, sequences: 32, depth, lanes: 1 },
        slots,
        reserved: BTreeMap::new(),
        cache: BTreeMap::new(),
        in_flight: VecDeque::new(),
        most_in_flight: 0,
        steps: Vec::new(),
        is_spoiled: false,
    });
    scheduler.pace = Pace::new(STEP_TIME, 512, 512);
    scheduler
}

fn next(tokens: &[u32]) -> u32 {
    tokens.iter().sum::<u32>() % 101
}

impl Engine for Summing {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn reserve(&mut self, sequence: SequenceId, tokens: usize) -> bool {
        let others: usize = self.reserved.iter().filter(|(id, _)| **id != sequence).map(|(_, tokens)| tokens).sum();
        (others + tokens <= self.slots).then(|| self.reserved.insert(sequence, tokens)).is_some()
    }

    fn release(&mut self, sequence: SequenceId) {
        self.reserved.remove(&sequence);
        self.cache.remove(&sequence);
    }

    fn clear(&mut self) -> Result<(), Error> {
        (self.reserved, self.cache, self.is_spoiled) = Default::default();
        Ok(())
    }

    fn submit(&mut self, step: Vec<Feed>) -> Result<(), Error> {
        self.steps.push(step.iter().map(|feed| (feed.sequence, feed.tokens.len())).collect());
        assert!(step.iter().map(|feed| feed.tokens.len()).sum::<usize>() <= self.limits.step_tokens);
        let run = |feed: Feed| {
            let cached = self.cache.entry(feed.sequence).or_default();
            assert_eq!(cached.len(), feed.position);
            self.is_spoiled |= feed.tokens.contains(&POISON);
            let logit = if self.is_spoiled { f32::NAN } else { 0.0 };
            cached.extend(feed.tokens);
            assert!(cached.len() <= self.reserved[&feed.sequence]);
            match feed.want {
                Want::Nothing => Output::Nothing,
                Want::Hidden => Output::Hidden(vec![next(cached) as f32, logit]),
                _ => Output::Top(vec![(next(cached), logit)]),
            }
        };
        let outputs = step.into_iter().map(run).collect();
        self.in_flight.push_back(outputs);
        self.most_in_flight = self.most_in_flight.max(self.in_flight.len());
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Vec<Output>>, Error> {
        Ok(if wait.is_zero() && !self.is_quick { None } else { self.in_flight.pop_front() })
    }
}

fn request(length: usize, max_tokens: usize) -> Request {
    Request::new((1..=length as u32).map(|token| token % 100).collect(), max_tokens, Vec::new(), Sampling::default())
}

fn drain(scheduler: &mut Scheduler<Summing>) -> BTreeMap<SequenceId, Vec<Token>> {
    let mut answers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for _ in 0..100_000 {
        for (id, event) in scheduler.advance(Duration::MAX).unwrap() {
            answers.entry(id).or_default().push(event.unwrap().into_token().unwrap());
        }
        if scheduler.is_idle() {
            assert!(scheduler.engine.reserved.is_empty());
            return answers;
        }
    }
    panic!("the scheduler is stuck");
}

#[test]
fn every_request_gets_its_own_answer_however_tight_the_cache() {
    for seed in 0..60 {
        let random = |salt: u64| crate::sampling::mix(seed * 1000 + salt) as usize;
        let mut scheduler = scheduler(300 + random(0) % 3000, 1 + random(1) % 4);
        let requests: Vec<_> =
            (0..40).map(|id| request(1 + random(id + 10) % 200, 1 + random(id + 100) % 90)).collect();
        (0..).zip(&requests).for_each(|(id, request)| scheduler.add(id, request.clone()).unwrap());
        let answers = drain(&mut scheduler);
        assert_eq!(answers.len(), requests.len());
        for (answer, mut request) in answers.into_values().zip(requests) {
            assert_eq!(answer.len(), request.max_tokens);
            for (index, token) in answer.into_iter().enumerate() {
                let finish = (index + 1 == request.max_tokens).then_some(Finish::Length);
                assert_eq!(
                    (token.id, token.position, token.finish),
                    (next(&request.tokens), request.tokens.len(), finish)
                );
                request.tokens.push(token.id);
            }
        }
    }
}

#[test]
fn a_token_that_is_not_finite_fails_only_its_own_request_even_if_that_has_left() {
    for seed in 0..60 {
        let random = |salt: u64| crate::sampling::mix(seed * 1000 + salt) as usize;
        let mut scheduler = scheduler(1000 + random(0) % 3000, 1 + random(1) % 3);
        scheduler.limits.vocabulary = 256;
        let (mut expected, mut answers, mut failed) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let (poisoned, leaving) = ([3, 7, 8], 7);
        for round in 0..20_000 {
            if round < 12 {
                let mut request = request(1 + random(round + 10) % 900, 1 + random(round + 100) % 20);
                if poisoned.contains(&round) {
                    request.tokens[0] = POISON;
                } else {
                    let mut tokens = request.tokens.clone();
                    (0..request.max_tokens).for_each(|_| tokens.push(next(&tokens)));
                    expected.insert(round, tokens.split_off(request.prompt_length));
                }
                scheduler.add(round, request).unwrap();
            }
            if round == leaving + 1 + seed % 20 {
                scheduler.cancel(leaving);
            }
            for (id, event) in scheduler.advance(Duration::MAX).unwrap() {
                match event {
                    Ok(event) => answers.entry(id).or_default().push(event.into_token().unwrap().id),
                    Err(failure) => failed.extend((id != leaving).then_some((id, failure))),
                }
            }
            if round > 40 && scheduler.is_idle() {
                break;
            }
        }
        failed.sort_by_key(|&(id, _)| id);
        assert_eq!((answers, failed), (expected, vec![(3, Failure::NotFinite), (8, Failure::NotFinite)]), "{seed}");
    }
}

#[test]
fn a_long_prompt_is_chunked_and_does_not_stall_decoding() {
    let mut scheduler = scheduler(9000, 1);
    scheduler.add(1, request(1, 50)).unwrap();
    scheduler.add(2, request(1000, 1)).unwrap();
    drain(&mut scheduler);
    assert!(scheduler.engine.steps[..7].iter().all(|step| *step == [(1, 1), (2, SHARED_CHUNK)]));
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one_and_neither_starves() {
    let mut scheduler = scheduler(9000, 1);
    scheduler.add(1, request(5000, 1)).unwrap();
    scheduler.add(2, request(300, 1)).unwrap();
    drain(&mut scheduler);
    assert_eq!(scheduler.engine.steps[..2], [[(1, 256), (2, 256)], [(1, 468), (2, 44)]]);
}

#[test]
fn one_prompt_keeps_every_stage_of_a_pipeline_busy() {
    let mut scheduler = scheduler(9000, 3);
    scheduler.add(1, request(128, 1)).unwrap();
    drain(&mut scheduler);
    assert_eq!((scheduler.engine.most_in_flight, scheduler.engine.steps.len()), (3, 4));
}

#[test]
fn answers_share_the_stages_of_a_pipeline_and_none_falls_behind() {
    for (depth, step_tokens, is_quick) in [(2, 512, false), (3, 512, false), (3, 512, true), (1, 3, false)] {
        let mut scheduler = scheduler(9000, depth);
        (scheduler.limits.step_tokens, scheduler.engine.is_quick) = (step_tokens, is_quick);
        (0..8).for_each(|id| scheduler.add(id, request(1, 100)).unwrap());
        let mut lengths = [0; 8];
        for _ in 0..60 {
            scheduler.advance(Duration::MAX).unwrap().iter().for_each(|&(id, _)| lengths[id as usize] += 1);
        }
        lengths.sort();
        assert!(lengths[0] > 5 && lengths[7] - lengths[0] <= 1, "{lengths:?} in {depth} stages");
        assert_eq!(scheduler.engine.most_in_flight, if is_quick { 1 } else { depth });
    }
}

#[test]
fn an_end_token_or_the_context_ends_an_answer() {
    let mut scheduler = scheduler(10, 1);
    scheduler.add(1, request(7, usize::MAX)).unwrap();
    scheduler.add(2, Request { end_tokens: vec![6], ..request(2, 5) }).unwrap();
    let finishes = drain(&mut scheduler).into_values().map(|answer| (answer.len(), answer.last().unwrap().finish));
    assert_eq!(finishes.collect::<Vec<_>>(), [(3, Some(Finish::Length)), (2, Some(Finish::End))]);
}

#[test]
fn a_request_cancelled_in_flight_frees_its_room_and_says_nothing() {
    let mut scheduler = scheduler(100, 2);
    scheduler.add(1, request(5, 50)).unwrap();
    scheduler.advance(Duration::MAX).unwrap();
    assert_eq!(scheduler.in_flight.len(), 1);
    scheduler.cancel(1);
    assert!(drain(&mut scheduler).is_empty());
}

#[test]
fn an_embedding_may_fill_the_context_and_ends_its_task() {
    let mut scheduler = scheduler(10, 1);
    assert_eq!(scheduler.add(0, Task::Embed(vec![7; 11])), Err(Failure::PastContext { prompt: 11, context: 10 }));
    scheduler.add(0, Task::Embed(vec![7; 10]).pack().unpack().unwrap()).unwrap();
    let events: Vec<_> = (0..4).flat_map(|_| scheduler.advance(Duration::MAX).unwrap()).collect();
    assert_eq!(events, [(0, Ok(Event::Embedding(vec![70.0, 0.0])))]);
    assert!(scheduler.is_idle() && scheduler.engine.reserved.is_empty());
}

#[test]
fn bad_requests_are_refused_one_by_one() {
    let mut scheduler = scheduler(10, 1);
    assert_eq!(scheduler.add(0, request(10, 1)), Err(Failure::PastContext { prompt: 10, context: 10 }));
    assert_eq!(scheduler.add(0, request(0, 1)), Err(Failure::Empty));
    assert_eq!(scheduler.add(0, request(1, 0)), Err(Failure::Empty));
    let unknown = Request { tokens: vec![101], ..request(1, 1) };
    assert_eq!(scheduler.add(0, unknown), Err(Failure::UnknownToken { token: 101, vocabulary: 101 }));
    for (token, bias) in [(101, 1.0), (5, f32::NAN)] {
        let sampling = Sampling { logit_bias: vec![(token, bias)], ..Sampling::default() };
        assert_eq!(
            scheduler.add(0, Request { sampling, ..request(1, 1) }),
            Err(Failure::Bias { token, vocabulary: 101 })
        );
    }
    (0..MAX_REQUESTS as u64).for_each(|id| scheduler.add(id, request(1, 1)).unwrap());
    assert_eq!(scheduler.add(999, request(1, 1)), Err(Failure::Overloaded(MAX_REQUESTS)));
    assert_eq!(drain(&mut scheduler).len(), MAX_REQUESTS);
}

#[test]
fn answers_that_resume_go_in_their_order_ahead_of_requests_that_have_not_started() {
    let mut scheduler = scheduler(100, 1);
    scheduler.limits.sequences = 1;
    scheduler.add(0, request(3, 4)).unwrap();
    scheduler.advance(Duration::MAX).unwrap();
    for (id, prompt_length) in [(1, 3), (2, 2), (3, 3), (4, 2)] {
        scheduler.add(id, Request { prompt_length, ..request(3, 4) }).unwrap();
    }
    drain(&mut scheduler);
    let mut order: Vec<_> = scheduler.engine.steps.iter().flatten().map(|&(id, _)| id).collect();
    order.dedup();
    assert_eq!(order, [0, 2, 4, 1, 3]);
}
