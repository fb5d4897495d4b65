use std::mem;

/// Turns the bytes of generated tokens into text that can be sent at once, up to the first stop string.
///
/// However the bytes are split, the text is the same: it ends before the stop string that is complete first,
/// and before the longest of those if several are complete at once.
#[derive(Clone)]
pub struct TextStream {
    stop: Vec<String>,
    /// The first bytes of a character.
    incomplete: Vec<u8>,
    /// Text that may be the start of a stop string.
    held: String,
    /// Which stop string was met.
    met: Option<usize>,
}

impl TextStream {
    /// Empty stop strings are ignored.
    pub fn new(mut stop: Vec<String>) -> Self {
        stop.retain(|text| !text.is_empty());
        Self { stop, incomplete: Vec::new(), held: String::new(), met: None }
    }

    /// Returns no part of a character and no possible start of a stop string. Invalid bytes become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        if self.stopped() {
            return String::new();
        }
        self.decode(bytes);
        self.cut_at_stop();
        let rest = self.held.split_off(if self.stopped() { self.held.len() } else { self.possible_stop() });
        mem::replace(&mut self.held, rest)
    }

    /// Whether a stop string was met. It is not part of the text.
    pub fn stopped(&self) -> bool {
        self.met.is_some()
    }

    pub(crate) fn stop_string(&self) -> Option<&str> {
        self.met.map(|index| self.stop[index].as_str())
    }

    /// Returns what was held back, once no more bytes follow.
    pub fn finish(&mut self) -> String {
        if !mem::take(&mut self.incomplete).is_empty() {
            self.held.push(char::REPLACEMENT_CHARACTER);
            self.cut_at_stop();
        }
        mem::take(&mut self.held)
    }

    fn decode(&mut self, bytes: &[u8]) {
        let mut pending = mem::take(&mut self.incomplete);
        pending.extend_from_slice(bytes);
        let mut chunks = pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.incomplete = chunk.invalid().to_vec();
                }
                Err(_) => self.held.push(char::REPLACEMENT_CHARACTER),
            }
        }
    }

    fn cut_at_stop(&mut self) {
        let find =
            |(index, stop): (usize, &String)| self.held.find(stop).map(|start| (start + stop.len(), start, index));
        if let Some((_, start, index)) = self.stop.iter().enumerate().filter_map(find).min() {
            self.held.truncate(start);
            self.incomplete.clear();
            self.met = Some(index);
        }
    }

    /// Where the longest end of the held text starts that more text could make a stop string.
    fn possible_stop(&self) -> usize {
        let starts_stop = |start: &usize| self.stop.iter().any(|stop| stop.starts_with(&self.held[*start..]));
        self.held.char_indices().map(|(start, _)| start).find(starts_stop).unwrap_or(self.held.len())
    }
}
