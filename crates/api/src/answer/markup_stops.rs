//! Stop strings that hold a special token or a tag of reasoning. The parser takes those out of the text in which it
//! looks for stop strings, so these are looked for before it.

/// A token's bytes or the first of them, and whether it is special.
pub(super) type RawToken = (Vec<u8>, bool);

#[derive(Default)]
pub(super) struct MarkupStops {
    stops: Vec<String>,
    /// Tokens in which one of them may start.
    held: Vec<RawToken>,
    met: Option<String>,
}

impl MarkupStops {
    /// No stop string is empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, ..Self::default() }
    }

    pub fn met(&self) -> Option<&str> {
        self.met.as_deref()
    }

    /// Gives what is now known to come before any stop string.
    pub fn push(&mut self, token: RawToken) -> Vec<RawToken> {
        self.held.push(token);
        let text: Vec<u8> = self.held.iter().flat_map(|(bytes, _)| bytes).copied().collect();
        let find = |stop: &String| {
            let start = text.windows(stop.len()).position(|window| window == stop.as_bytes())?;
            Some((start + stop.len(), start, stop.clone()))
        };
        if let Some((_, start, stop)) = self.stops.iter().filter_map(find).min() {
            self.met = Some(stop);
            let mut before = self.release(start);
            let rest = start - before.iter().map(|(bytes, _)| bytes.len()).sum::<usize>();
            let cut = self.finish().into_iter().next().filter(|(_, is_special)| !is_special);
            before.extend(cut.map(|(bytes, _)| (bytes[..rest].to_vec(), false)));
            return before;
        }
        let starts_stop = |&start: &usize| self.stops.iter().any(|stop| stop.as_bytes().starts_with(&text[start..]));
        self.release((0..text.len()).find(starts_stop).unwrap_or(text.len()))
    }

    /// Gives what was held back, once no more tokens follow.
    pub fn finish(&mut self) -> Vec<RawToken> {
        std::mem::take(&mut self.held)
    }

    /// The tokens that lie wholly within so many bytes.
    fn release(&mut self, bytes: usize) -> Vec<RawToken> {
        let mut end = 0;
        let is_within = |token: &&RawToken| {
            end += token.0.len();
            end <= bytes
        };
        let count = self.held.iter().take_while(is_within).count();
        self.held.drain(..count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_ends_before_a_stop_string_however_its_tokens_are_cut() {
        let (text, stop) = (b"aa<s>aa<s>ab<s>c", "a<s>ab");
        for cuts in 0..1_u32 << (text.len() - 1) {
            let (mut stops, mut passed, mut start) = (MarkupStops::new(vec![stop.into()]), Vec::new(), 0);
            for end in (1..=text.len()).filter(|end| (cuts >> (end - 1)) & 1 == 1 || *end == text.len()) {
                if stops.met().is_none() {
                    passed.extend(stops.push((text[start..end].to_vec(), false)).into_iter().flat_map(|token| token.0));
                }
                start = end;
            }
            assert_eq!((passed.as_slice(), stops.met()), (&b"aa<s>a"[..], Some(stop)), "{cuts:b}");
        }
    }
}
