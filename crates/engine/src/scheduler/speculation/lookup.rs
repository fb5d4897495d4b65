//! Draft tokens from the context itself: what followed the answer's last tokens where they stood before.

use super::blend;
use std::collections::VecDeque;

const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 16;
/// For matches of 2, 4, 8 and 16 tokens, until an answer shows otherwise.
const FIRST_CHANCES: [f64; 4] = [0.25, 0.5, 0.75, 0.9];
const LEARNING_RATE: f64 = 0.1;

/// It learns from every proposal, taken or not, since the answer shows for free whether it was right.
pub(in crate::scheduler) struct Lookup {
    chances: [f64; 4],
    expected: VecDeque<u32>,
    matched: usize,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { chances: FIRST_CHANCES, expected: VecDeque::new(), matched: 0 }
    }
}

fn class(matched: usize) -> usize {
    matched.clamp(SHORTEST_MATCH, LONGEST_MATCH).ilog2() as usize - 1
}

/// Where the latest of the longest earlier copies of the end of `tokens` ends, and its length.
fn best_match(tokens: &[u32]) -> (usize, usize) {
    let mut best = (0, 0);
    for end in (1..tokens.len()).rev().filter(|&end| tokens.last() == Some(&tokens[end - 1])) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
        if length > best.1 {
            best = (end, length);
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    best
}

impl Lookup {
    /// Up to `most` draft tokens, and each one's chance of being accepted if those before it are.
    pub fn propose(&mut self, tokens: &[u32], most: usize) -> (Vec<u32>, Vec<f64>) {
        let (end, matched) = best_match(tokens);
        let count = if matched < SHORTEST_MATCH { 0 } else { most };
        // A copy that runs into the present repeats itself.
        let draft_tokens: Vec<u32> = tokens[end..].iter().copied().cycle().take(count).collect();
        (self.expected, self.matched) = (draft_tokens.clone().into(), matched);
        (draft_tokens, (matched..matched + count).map(|length| self.chances[class(length)]).collect())
    }

    /// Takes the answer's next token.
    pub fn note(&mut self, token: u32) {
        let Some(expected) = self.expected.pop_front() else { return };
        blend(&mut self.chances[class(self.matched)], f64::from(expected == token), LEARNING_RATE);
        self.matched += 1;
        if expected != token {
            self.expected.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_continues_the_longest_and_then_the_latest_copy_and_learns_from_misses() {
        let propose = |tokens: &[u32]| Lookup::default().propose(tokens, 3).0;
        assert_eq!(propose(&[1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3]), [4, 5, 6]);
        assert_eq!(propose(&[1, 2, 3, 1, 2, 4, 5, 6, 1, 2]), [4, 5, 6]);
        assert_eq!(propose(&[7, 8, 7, 8]), [7, 8, 7]);
        assert!([&[][..], &[1], &[1, 2, 1]].into_iter().all(|tokens| propose(tokens).is_empty()));

        let (mut lookup, tokens) = (Lookup::default(), [1, 2, 3, 1, 2]);
        let chances = [9, 3, 3].map(|next| {
            let chance = lookup.propose(&tokens, 1).1[0];
            lookup.note(next);
            chance
        });
        assert!(chances[1] < chances[0] && chances[2] > chances[1], "{chances:?}");
    }
}
