use super::*;
use crate::native::pool::tests::{hashes, text};
use crate::sampling::mix;
use pyrosome_checkpoint::capacity::GRANULE;
use std::collections::BTreeMap;

/// A pool whose slots each hold a hash of their token and all before it, as keys and values depend on those.
struct Pool {
    extents: Extents,
    slots: Vec<u64>,
    moved: usize,
}

impl Pool {
    fn new(granules: usize) -> Self {
        Self { extents: Extents::new(granules * GRANULE), slots: vec![0; granules * GRANULE], moved: 0 }
    }

    fn feed(&mut self, sequence: SequenceId, tokens: &[u32], position: usize) {
        for step in self.extents.take_moves() {
            self.slots.copy_within(step.from..step.from + step.count, step.to);
            self.moved += step.count;
        }
        let offset = self.extents.store(sequence, position, &tokens[position..]).unwrap();
        self.slots[offset + position..offset + tokens.len()].copy_from_slice(&hashes(tokens)[position..]);
    }

    /// Runs a request to its end, and gives how much of its prompt was cached.
    fn serve(&mut self, prompt: &[u32], answer: &[u32]) -> usize {
        let (cached, whole) = (self.extents.admit(1, Prompt::shared(prompt)).unwrap(), [prompt, answer].concat());
        assert!(self.extents.reserve(1, whole.len()));
        self.feed(1, &whole, cached);
        self.extents.release(1);
        cached
    }

    fn check(&self) {
        let mut end = 0;
        for extent in &self.extents.extents {
            assert!(extent.offset >= end && extent.offset.is_multiple_of(GRANULE) && extent.capacity > 0);
            assert!(extent.tokens.len() <= extent.capacity && extent.capacity.is_multiple_of(GRANULE));
            assert!(self.slots[extent.offset..][..extent.tokens.len()] == hashes(&extent.tokens));
            end = extent.end();
        }
        assert!(end <= self.slots.len());
    }
}

#[test]
fn repeats_that_start_in_one_step_all_reuse_the_whole_prompt() {
    let (mut pool, prompt) = (Pool::new(8), text(0, 100));
    pool.serve(&prompt, &[7]);
    let cached = [2, 3, 4].map(|sequence| pool.extents.admit(sequence, Prompt::shared(&prompt)));
    assert_eq!(cached, [Some(99); 3]);
    let guess = [&prompt[..98], &[u32::MAX; 2]].concat();
    assert_eq!(pool.extents.cached(Prompt::shared(&guess)), 64);
}

#[test]
fn every_extent_keeps_its_tokens_the_longest_prefix_is_reused_and_only_running_sequences_fill_the_pool() {
    let (mut reused, mut refused) = (0, 0);
    for (seed, size) in [(0, 3), (1, 8), (2, 16), (3, 80)] {
        let mut pool = Pool::new(size);
        let (mut running, mut history) = (BTreeMap::<u64, Vec<u32>>::new(), vec![Vec::new()]);
        for round in seed * 1000..seed * 1000 + 800 {
            let random = |salt: u64| mix(round * 8 + salt) as usize;
            let (sequence, more) = (random(0) as u64 % 8, text(round, random(1) % 400));
            let others = running.iter().filter(|(id, _)| **id != sequence);
            let room = size * GRANULE - others.map(|(_, tokens)| granules(tokens.len())).sum::<usize>();
            let (tokens, position) = match running.get(&sequence) {
                Some(_) if random(2) % 2 == 0 => {
                    pool.extents.release(sequence);
                    history.extend(running.remove(&sequence));
                    continue;
                }
                Some(old) => {
                    let tokens = [&old[..], &more].concat();
                    let position = pool.extents.reserve(sequence, tokens.len()).then_some(old.len());
                    (tokens, position)
                }
                None => {
                    let earlier: Vec<_> = history.iter().rev().take(20).chain(running.values()).collect();
                    let old = earlier[random(3) % earlier.len()];
                    let kept = if random(4) % 3 == 0 { old.len() } else { random(5) % (old.len() + 1) };
                    let tokens = [&old[..kept], &more, &[7]].concat();
                    let shared = |extent: &Extent| extent.origin.offer(&extent.tokens, Prompt::shared(&tokens));
                    let longest = pool.extents.extents.iter().map(shared).max().unwrap_or(0);
                    let position = pool
                        .extents
                        .admit(sequence, Prompt::shared(&tokens))
                        .inspect(|&cached| assert_eq!(cached, longest));
                    reused += usize::from(position > Some(0));
                    (tokens, position)
                }
            };
            assert_eq!(position.is_some(), tokens.len() <= room, "round {round}");
            let Some(position) = position else {
                refused += 1;
                continue;
            };
            pool.feed(sequence, &tokens, position);
            running.insert(sequence, tokens);
            pool.check();
            for (&id, tokens) in &running {
                assert!(pool.extents.extents[pool.extents.index(id).unwrap()].tokens == *tokens, "round {round}");
            }
        }
        running.keys().for_each(|&sequence| pool.extents.release(sequence));
        assert_eq!(pool.extents.usage().used, 0);
    }
    assert!(reused > 300 && refused > 100, "{reused} prefixes and {refused} refusals prove too little");
}

#[test]
fn the_next_turn_and_a_repeat_adopt_their_extent() {
    let (mut pool, prompt, answer) = (Pool::new(16), text(1, 1000), text(2, 100));
    assert_eq!([pool.serve(&prompt, &text(3, 50)), pool.serve(&prompt, &answer)], [0, 999]);
    assert_eq!(pool.serve(&[prompt, answer, text(4, 500)].concat(), &[]), 1100);
    assert_eq!((pool.moved, pool.extents.usage().cached), (0, 1600));
}

#[test]
fn a_shared_prefix_costs_a_long_conversation_no_more_than_the_room_that_is_lacking() {
    for (size, kept) in [(16, 2000), (8, 7 * GRANULE)] {
        let (mut pool, long) = (Pool::new(size), text(1, 2001));
        pool.serve(&long[..80], &long[80..2000]);
        assert_eq!(pool.serve(&[&long[..70], &text(2, 100)].concat(), &[]), 64);
        assert_eq!(pool.extents.cached(Prompt::shared(&long)), kept);
    }
}

#[test]
fn the_least_recently_used_is_evicted() {
    let (mut pool, prompts) = (Pool::new(3), [1, 2, 3, 4].map(|seed| text(seed, 200)));
    for index in [0, 1, 2, 0, 3] {
        pool.serve(&prompts[index], &[]);
    }
    assert_eq!(prompts.map(|prompt| pool.extents.cached(Prompt::shared(&prompt))), [199, 0, 199, 199]);
}

#[test]
fn a_large_pool_that_is_full_of_old_requests_is_not_shuffled_for_each_new_one() {
    let mut pool = Pool::new(256);
    let served: usize = (0..400)
        .map(|seed| {
            let (prompt, answer) = (text(seed, 1 + mix(seed) as usize % 2000), text(!seed, mix(!seed) as usize % 600));
            pool.serve(&prompt, &answer);
            prompt.len() + answer.len()
        })
        .sum();
    assert!(pool.moved < 2 * served, "{} tokens were moved for {served}", pool.moved);
    assert!(pool.extents.usage().cached > 256 * GRANULE * 2 / 3);
}

#[test]
fn a_huge_pool_keeps_only_the_latest_of_very_many_requests() {
    let (mut pool, prompts) =
        (Pool::new(2 * MAX_IDLE), Vec::from_iter((0..=MAX_IDLE as u64).map(|seed| text(seed, 9))));
    prompts.iter().for_each(|prompt| _ = pool.serve(prompt, &[]));
    assert_eq!([&prompts[0], &prompts[1]].map(|prompt| pool.extents.cached(Prompt::shared(prompt))), [0, 8]);
}
