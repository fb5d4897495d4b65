//! Borrowed spans as one text, of which any part can be copied.

use std::ops::Range;

use crate::Span;

/// Made of texts, each with whether it is [literal](Span::literal).
pub struct Text<'t> {
    /// With the byte at which each starts.
    spans: Vec<(usize, &'t str, bool)>,
    bytes: usize,
}

impl<'t> FromIterator<(&'t str, bool)> for Text<'t> {
    fn from_iter<I: IntoIterator<Item = (&'t str, bool)>>(texts: I) -> Self {
        let mut whole = Self { spans: Vec::new(), bytes: 0 };
        for (text, literal) in texts {
            whole.spans.push((whole.bytes, text, literal));
            whole.bytes += text.len();
        }
        whole
    }
}

impl<'t> Text<'t> {
    pub fn of(spans: &'t [Span]) -> Self {
        spans.iter().map(|span| (span.text.as_str(), span.literal)).collect()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// An end that lies inside a character moves to that character's start.
    pub(crate) fn copy(&self, range: Range<usize>) -> Vec<Span> {
        self.parts(range).map(|(_, text, literal)| Span { text: text.to_owned(), literal }).collect()
    }

    /// The places in `range` where a word ends. Text without spaces has them before punctuation.
    pub(crate) fn word_ends(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let characters = self
            .parts(range)
            .flat_map(|(start, text, _)| text.char_indices().map(move |(at, character)| (start + at, character)));
        let mut last = ' ';
        characters.filter_map(move |(at, next)| ends_word(std::mem::replace(&mut last, next), next).then_some(at))
    }

    fn parts(&self, Range { start: from, end: to }: Range<usize>) -> impl Iterator<Item = (usize, &'t str, bool)> {
        let first = self.spans.partition_point(|(start, text, _)| start + text.len() <= from);
        self.spans[first..].iter().take_while(move |(start, ..)| *start < to).map(move |&(start, text, literal)| {
            let [from, to] = [from, to].map(|at| text.floor_char_boundary(at.saturating_sub(start)));
            (start + from, &text[from..to], literal)
        })
    }
}

/// Tokenizers split runs of letters, digits or blanks by their whole length, and no such run goes across these places.
fn ends_word(last: char, next: char) -> bool {
    let is_break = || next.is_whitespace() || next.is_ascii_punctuation() || "，。、".contains(next);
    (next == ' ' && !last.is_whitespace()) || (is_break() && last.is_alphanumeric())
}
