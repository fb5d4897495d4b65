//! Tokenizing a long text a window at a time, to the same tokens as in one piece.
//!
//! A tokenizer takes hundreds of bytes of memory for each byte of text, and cannot be interrupted. Between windows its
//! caller can give up, and others get their turn.
//!
//! Texts are cut where a word ends. Each window begins with an overlap, the last words before its cut, so that nothing
//! treats the cut as the start of a text. A cut stands only if the overlap alone has the tokens with which the next
//! window begins, and ends in the token in which the last one did. Then no token goes across it.

use std::ops::Range;

use crate::{Span, Text};

const WINDOW_BYTES: usize = 16 << 10;
/// Longer than any token.
const OVERLAP_BYTES: usize = 256;
/// Some ends of words lie inside a token, as in `<|im_start|>`.
const TRIED_CUTS: usize = 8;
/// A stretch without a cut has to be tokenized in one piece.
pub const MAX_WORD_BYTES: usize = 1 << 20;
/// More tokens than a cut at any place adds.
const CUT_ERROR: usize = 16;
const SAMPLES: usize = 8;
const SAMPLE_BYTES: usize = 1 << 10;

#[derive(Debug, PartialEq)]
pub enum Encoded {
    /// They may be past the limit, if little was left to do by then.
    Whole(Vec<u32>),
    /// The text is past the limit. `first` are the tokens of its start, and `estimate` is for all of it.
    Cut { first: Vec<u32>, estimate: usize },
    /// It has more than [`MAX_WORD_BYTES`] in which no word ends.
    LongWord,
}

#[derive(Default)]
struct Cut {
    overlap: Range<usize>,
    overlap_tokens: Vec<u32>,
    tokens_before: usize,
}

/// Stops soon after `limit` tokens. `encode` is [`Tokenizer::encode`](crate::Tokenizer::encode), wherever that runs.
pub async fn encode_in_windows<E, F: Future<Output = Result<Vec<u32>, E>>>(
    text: &Text<'_>,
    limit: Option<usize>,
    encode: impl Fn(Vec<Span>) -> F,
) -> Result<Encoded, E> {
    let windows = Windows { text, encode };
    let is_past = |count: usize, error: usize| limit.is_some_and(|limit| count > limit.saturating_add(error));
    let (mut tokens, mut cuts, mut done) = (Vec::new(), vec![Cut::default()], 0);
    // How many of the last windows ended at no cut. Their tokens serve for counting, until a cut replaces them.
    let mut uncut = 0;
    while done < text.bytes() {
        let last = cuts.last().map_or(0..0, |cut| cut.overlap.clone());
        let is_long_word = done - last.end > MAX_WORD_BYTES;
        let is_far_past = is_past(tokens.len(), (uncut + 1) * CUT_ERROR) && text.bytes() - done > 2 * WINDOW_BYTES;
        if is_far_past || is_long_word {
            let estimate = tokens.len() + windows.estimate(done..text.bytes()).await?;
            return Ok(if is_past(estimate, 0) { Encoded::Cut { first: tokens, estimate } } else { Encoded::LongWord });
        }
        let Some(mut next) = windows.find_cut(last.start, done + WINDOW_BYTES).await? else {
            if limit.is_some() {
                tokens.extend(windows.encode(done..done + WINDOW_BYTES).await?);
            }
            (done, uncut) = (done + WINDOW_BYTES, uncut + 1);
            continue;
        };
        (done, uncut) = (next.overlap.end, 0);
        // The start of the text has no overlap, and so always stands.
        while let Some(cut) = cuts.last() {
            let window = windows.encode(cut.overlap.start..done).await?;
            if let Some(new) = window.strip_prefix(cut.overlap_tokens.as_slice()) {
                tokens.truncate(cut.tokens_before);
                tokens.extend(new);
                break;
            }
            cuts.pop();
        }
        if tokens.last() == next.overlap_tokens.last() {
            next.tokens_before = tokens.len();
            cuts.push(next);
        }
    }
    Ok(Encoded::Whole(tokens))
}

/// Roughly how many tokens a text has, for a few kilobytes of work.
pub async fn estimate_tokens<E, F: Future<Output = Result<Vec<u32>, E>>>(
    text: &Text<'_>,
    encode: impl Fn(Vec<Span>) -> F,
) -> Result<usize, E> {
    Windows { text, encode }.estimate(0..text.bytes()).await
}

struct Windows<'t, Encode> {
    text: &'t Text<'t>,
    encode: Encode,
}

impl<E, F: Future<Output = Result<Vec<u32>, E>>, Encode: Fn(Vec<Span>) -> F> Windows<'_, Encode> {
    fn encode(&self, range: Range<usize>) -> F {
        (self.encode)(self.text.copy(range))
    }

    /// A cut within a window's length after `from`, or the end of the text. Its overlap starts at or after `earliest`.
    async fn find_cut(&self, earliest: usize, from: usize) -> Result<Option<Cut>, E> {
        let (end, reach) = (self.text.bytes(), from + WINDOW_BYTES);
        if end <= reach {
            return Ok(Some(Cut { overlap: end..end, ..Cut::default() }));
        }
        let places: Vec<usize> = self.text.word_ends(from..reach).take(TRIED_CUTS).collect();
        let Some(first) = places.first() else { return Ok(None) };
        let start = self.text.word_ends(earliest..first - OVERLAP_BYTES).last().unwrap_or(earliest);
        let across = self.encode(start..places[places.len() - 1] + OVERLAP_BYTES).await?;
        for place in places {
            let overlap_tokens = self.encode(start..place).await?;
            if across.starts_with(&overlap_tokens) {
                return Ok(Some(Cut { overlap: start..place, overlap_tokens, tokens_before: 0 }));
            }
        }
        Ok(None)
    }

    /// The number of tokens, from evenly spaced samples.
    async fn estimate(&self, range: Range<usize>) -> Result<usize, E> {
        let (stride, mut count) = (range.len() / SAMPLES, 0);
        let bytes = SAMPLE_BYTES.min(stride).max(1);
        for sample in 0..SAMPLES {
            let start = range.start + sample * stride + stride.saturating_sub(bytes) / 2;
            count += self.encode(start..start + bytes).await?.len();
        }
        Ok(count * range.len() / (SAMPLES * bytes))
    }
}
