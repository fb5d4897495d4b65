//! Markup as tags, words and single characters, so that two texts are never compared to the middle of a tag.

use super::SLOTS;

const MAX_TAG_CHARACTERS: usize = 80;

/// The tag such as `<|end|>` or `[ARGS]` with which the text starts.
fn tag(text: &str) -> Option<&str> {
    let (close, fits): (char, fn(char) -> bool) = match text.chars().next()? {
        '<' => ('>', |inner| !inner.is_whitespace() && !"<>[]".contains(inner) && !SLOTS.contains(&inner)),
        '[' => (']', |inner| inner.is_ascii_uppercase() || "_/".contains(inner)),
        _ => return None,
    };
    let (end, last) = text.char_indices().skip(1).take(MAX_TAG_CHARACTERS).find(|(_, inner)| !fits(*inner))?;
    (last == close && end > 1).then(|| &text[..=end])
}

fn word(text: &str) -> &str {
    &text[..text.find(|next: char| !next.is_alphanumeric() && next != '_').unwrap_or(text.len())]
}

/// Whether a lexeme is a tag.
pub(crate) fn is_tag(lexeme: &str) -> bool {
    tag(lexeme).is_some()
}

/// A word between two tags makes one tag with them, as in `<|open|>think<|sep|>`.
pub(crate) fn split(mut text: &str) -> Vec<&str> {
    let mut lexemes = Vec::new();
    while let Some(first) = text.chars().next() {
        let length = match tag(text).map(str::len) {
            Some(open) => {
                let end = open + word(&text[open..]).len();
                tag(&text[end..]).filter(|_| end > open).map_or(open, |close| end + close.len())
            }
            None => word(text).len().max(first.len_utf8()),
        };
        lexemes.push(&text[..length]);
        text = &text[length..];
    }
    lexemes
}

/// Each single tag, with its offset.
pub(crate) fn tags(text: &str) -> impl DoubleEndedIterator<Item = (usize, &str)> {
    text.match_indices(['<', '[']).filter_map(|(start, _)| Some((start, tag(&text[start..])?)))
}

/// Single tags, slots, and what stands between them, with no white space around.
pub(crate) fn units(text: &str) -> Vec<&str> {
    let parts = tags(text).chain(text.match_indices(SLOTS));
    let mut cuts: Vec<_> = parts.flat_map(|(start, part)| [start, start + part.len()]).chain([0, text.len()]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|cut| text[cut[0]..cut[1]].trim()).filter(|unit| !unit.is_empty()).collect()
}

pub(crate) fn common_prefix<'t>(text: &'t str, other: &str) -> &'t str {
    &text[..shared_bytes(split(text).into_iter().zip(split(other)))]
}

pub(crate) fn common_suffix<'t>(text: &'t str, other: &str) -> &'t str {
    &text[text.len() - shared_bytes(split(text).into_iter().rev().zip(split(other).into_iter().rev()))..]
}

fn shared_bytes<'a, 'b>(pairs: impl Iterator<Item = (&'a str, &'b str)>) -> usize {
    pairs.take_while(|(one, other)| one == other).map(|(one, _)| one.len()).sum()
}

/// The text before the first tag for which `is_past` holds.
pub(crate) fn before_tag(text: &str, is_past: impl Fn(&str) -> bool) -> &str {
    &text[..split(text).into_iter().take_while(|lexeme| !(is_tag(lexeme) && is_past(lexeme))).map(str::len).sum()]
}

/// All of the text if it has no tag.
pub(crate) fn through_first_tag(text: &str) -> &str {
    let start = before_tag(text, |_| true).len();
    &text[..start + split(&text[start..]).first().map_or(0, |tag| tag.len())]
}

/// All of the text if it has no tag.
pub(crate) fn through_last_tag(text: &str) -> &str {
    tags(text).next_back().map_or(text, |(start, tag)| &text[..start + tag.len()])
}

pub(crate) fn without_blanks(text: &str) -> String {
    text.split_whitespace().collect()
}
