use crate::TextStream;

/// A piece of an answer. No text is empty.
#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    Text(String),
    Reasoning(String),
    /// A call starts. Indexes count from 0.
    Call {
        index: usize,
        name: String,
    },
    /// The pieces of a complete call add up to a JSON object.
    Arguments {
        index: usize,
        text: String,
    },
}

/// Turns generated tokens into the parts of an answer.
pub struct Parser {
    text: TextStream,
}

impl Parser {
    /// Takes everything as text, as a raw completion needs.
    pub fn plain() -> Self {
        Self { text: TextStream::new(Vec::new()) }
    }

    /// Ends the answer before the first of these strings. Call this before any `push`.
    pub fn with_stop(mut self, stop: Vec<String>) -> Self {
        self.text = TextStream::new(stop);
        self
    }

    /// Holds each call back until it is complete, so that one that is malformed or cut short is only text.
    pub fn with_whole_calls(self) -> Self {
        self
    }

    /// Takes any token but the one that ends generation.
    pub fn push(&mut self, bytes: &[u8], special: bool) -> Vec<Delta> {
        if special { Vec::new() } else { text(self.text.push(bytes)) }
    }

    /// Returns what was held back, once no more tokens follow.
    pub fn finish(&mut self) -> Vec<Delta> {
        text(self.text.finish())
    }

    /// Whether a stop string was met.
    pub fn stopped(&self) -> bool {
        self.text.stopped()
    }

    /// The stop string that was met.
    pub fn stop_string(&self) -> Option<&str> {
        self.text.stop_string()
    }

    /// Whether the model is reasoning, for counting its tokens.
    pub fn is_reasoning(&self) -> bool {
        false
    }
}

fn text(text: String) -> Vec<Delta> {
    if text.is_empty() { Vec::new() } else { vec![Delta::Text(text)] }
}
