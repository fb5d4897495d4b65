//! Gathers the parts of an answer. White space next to markup is left out, and any other is kept.

use std::mem;

use super::Delta;
use crate::stream::TextStream;

#[derive(Clone)]
pub(super) struct Output {
    deltas: Vec<Delta>,
    pub stop: TextStream,
    /// White space that markup may follow.
    blank: String,
    after_markup: bool,
    calls: usize,
}

impl Output {
    pub(super) fn new() -> Self {
        let stop = TextStream::new(Vec::new());
        Self { deltas: Vec::new(), stop, blank: String::new(), after_markup: false, calls: 0 }
    }

    pub(super) fn take(&mut self) -> Vec<Delta> {
        mem::take(&mut self.deltas)
    }

    pub(super) fn blank(&mut self, character: char) {
        if !self.after_markup {
            self.blank.push(character);
        }
    }

    /// Returns the white space before the markup.
    pub(super) fn markup(&mut self) -> String {
        self.after_markup = true;
        mem::take(&mut self.blank)
    }

    pub(super) fn is_after_markup(&self) -> bool {
        self.after_markup
    }

    pub(super) fn text(&mut self, text: &str) {
        let text = self.after_blank(text);
        let text = self.stop.push(text.as_bytes());
        self.add(Delta::Text(text));
    }

    /// Lets out text that was held as the possible start of a stop string.
    pub(super) fn end_text(&mut self) {
        let text = self.stop.finish();
        self.add(Delta::Text(text));
    }

    pub(super) fn reasoning(&mut self, text: &str) {
        let text = self.after_blank(text);
        self.add(Delta::Reasoning(text));
    }

    pub(super) fn call(&mut self, name: String) {
        self.end_text();
        self.deltas.push(Delta::Call { index: self.calls, name });
        self.calls += 1;
    }

    /// They belong to the latest call.
    pub(super) fn arguments(&mut self, text: String) {
        self.add(Delta::Arguments { index: self.calls - 1, text });
    }

    fn after_blank(&mut self, text: &str) -> String {
        self.after_markup = false;
        mem::take(&mut self.blank) + text
    }

    fn add(&mut self, delta: Delta) {
        match (self.deltas.last_mut(), delta) {
            (_, Delta::Text(text) | Delta::Reasoning(text) | Delta::Arguments { text, .. }) if text.is_empty() => {}
            (Some(Delta::Text(last)), Delta::Text(text))
            | (Some(Delta::Reasoning(last)), Delta::Reasoning(text))
            | (Some(Delta::Arguments { text: last, .. }), Delta::Arguments { text, .. }) => last.push_str(&text),
            (_, delta) => self.deltas.push(delta),
        }
    }
}
