//! Spans joined into one text, so that their boundaries change no merge.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use serde::{Deserialize, Serialize};

use crate::Vocabulary;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub text: String,
    /// The user's text, in which special-token text stays text.
    pub literal: bool,
}

pub(crate) struct Prompt {
    pub text: String,
    /// A copy of `text` in which the literal bytes of special-token text are blanked out, if there are any.
    pub masked: Option<String>,
}

/// Finds special-token text.
pub(crate) struct SpecialFinder {
    every: AhoCorasick,
    longest: AhoCorasick,
}

/// One byte long, not a space, and in no special token.
const MASK: char = '\u{1}';

impl SpecialFinder {
    pub(crate) fn new(vocabulary: &Vocabulary) -> Result<Self, BuildError> {
        let build = |kind| AhoCorasick::builder().match_kind(kind).build(vocabulary.special_texts());
        Ok(Self { every: build(MatchKind::Standard)?, longest: build(MatchKind::LeftmostLongest)? })
    }

    pub(crate) fn join(&self, spans: &[Span]) -> Prompt {
        let text: String = spans.iter().map(|span| span.text.as_str()).collect();
        let mut is_special = vec![false; text.len()];
        for found in self.every.find_overlapping_iter(&text) {
            is_special[found.range()].fill(true);
        }
        let mut masked = String::with_capacity(text.len());
        for span in spans {
            for character in span.text.chars() {
                if span.literal && is_special[masked.len()] {
                    masked.extend(std::iter::repeat_n(MASK, character.len_utf8()));
                } else {
                    masked.push(character);
                }
            }
        }
        Prompt { masked: (masked != text).then_some(masked), text }
    }

    pub(crate) fn find(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.longest.find_iter(text).map(|found| found.range())
    }
}

/// A model's merges can build a special token from plain `text`. This spells such tokens out in single bytes.
pub(crate) fn without_special_tokens(tokens: Vec<u32>, text: &str, vocabulary: &Vocabulary) -> Vec<u32> {
    let mut spelled: BTreeSet<u32> = tokens.iter().copied().filter(|&token| vocabulary.is_special(token)).collect();
    // The unknown token is special too, but stands for other text than its own.
    spelled.retain(|&token| str::from_utf8(vocabulary.bytes(token)).is_ok_and(|own| text.contains(own)));
    if spelled.is_empty() {
        return tokens;
    }
    let mut byte_tokens = [None; 256];
    for (token, bytes) in (0..).zip(&vocabulary.tokens) {
        if let [byte] = bytes[..]
            && !vocabulary.is_special(token)
        {
            byte_tokens[usize::from(byte)] = Some(token);
        }
    }
    let spell = |token: u32| match spelled.contains(&token) {
        true => vocabulary.bytes(token).iter().filter_map(|&byte| byte_tokens[usize::from(byte)]).collect(),
        false => vec![token],
    };
    tokens.into_iter().flat_map(spell).collect()
}
