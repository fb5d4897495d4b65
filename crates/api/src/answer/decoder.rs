//! Tokens to text, reasoning and calls, as far as a request's rules let them through.

use super::markup_stops::{MarkupStops, RawToken};
use crate::request::OutputRules;
use pyrosome_chat::{Delta, Parser};
use pyrosome_engine::Finish;
use pyrosome_vocab::Vocabulary;
use std::mem;
use std::sync::Arc;

pub(super) struct Decoder {
    pub vocabulary: Arc<Vocabulary>,
    parser: Parser,
    /// The tags of reasoning and the special tokens that the parser acts on.
    markers: Vec<String>,
    markup_stops: MarkupStops,
    rules: OutputRules,
    /// How many more tokens pass before stop strings count, until they do.
    unstoppable: Option<usize>,
    was_reasoning: bool,
}

impl Decoder {
    pub fn new(
        vocabulary: Arc<Vocabulary>,
        parser: Parser,
        markers: Vec<String>,
        rules: OutputRules,
        min_tokens: usize,
    ) -> Self {
        Self {
            vocabulary,
            parser,
            markers,
            markup_stops: MarkupStops::default(),
            rules,
            unstoppable: Some(min_tokens),
            was_reasoning: false,
        }
    }

    /// Takes no more once it has `stopped`.
    pub fn push(&mut self, token: u32, finish: Option<Finish>) -> Vec<Delta> {
        if self.unstoppable == Some(0) {
            self.watch_for_stops();
        }
        self.unstoppable = self.unstoppable.and_then(|count| count.checked_sub(1));
        let is_shown_stop = self.rules.shows_stop && !self.vocabulary.end_tokens.contains(&token);
        let mut tokens = Vec::new();
        if finish != Some(Finish::End) || is_shown_stop {
            tokens = self.markup_stops.push((self.vocabulary.bytes(token).to_vec(), self.vocabulary.is_special(token)));
        }
        let is_last = finish.is_some() || self.markup_stops.met().is_some();
        if is_last {
            tokens.extend(self.markup_stops.finish());
        }
        let mut deltas: Vec<Delta> = tokens.into_iter().flat_map(|token| self.parse(token)).collect();
        self.was_reasoning = self.parser.is_reasoning();
        if is_last && !self.parser.stopped() {
            let has_ended = finish == Some(Finish::End) && self.vocabulary.end_tokens.contains(&token);
            deltas.extend(if has_ended { self.parser.finish() } else { self.parser.cut() });
        }
        deltas.extend(self.stop_string().filter(|_| self.rules.shows_stop).map(|stop| Delta::Text(stop.to_owned())));
        deltas.retain(|delta| self.rules.shows_reasoning || !matches!(delta, Delta::Reasoning(_)));
        deltas
    }

    /// Whether a stop string was met, or the only call that the answer may make is complete.
    pub fn stopped(&self) -> bool {
        self.parser.stopped() || self.markup_stops.met().is_some()
    }

    pub fn stop_string(&self) -> Option<&str> {
        if self.parser.stopped() { self.parser.stop_string() } else { self.markup_stops.met() }
    }

    /// Whether the last token left the model reasoning.
    pub fn was_reasoning(&self) -> bool {
        self.was_reasoning
    }

    fn watch_for_stops(&mut self) {
        let has_markup = |stop: &String| {
            let mut markup = self.markers.iter().map(String::as_str).chain(self.vocabulary.special_texts());
            markup.any(|text| stop.contains(text))
        };
        let (in_markup, in_text) = mem::take(&mut self.rules.stop_strings).into_iter().partition(has_markup);
        self.markup_stops = MarkupStops::new(in_markup);
        self.parser = mem::replace(&mut self.parser, Parser::plain()).with_stop(in_text);
    }

    fn parse(&mut self, (bytes, is_special): RawToken) -> Vec<Delta> {
        let is_marker = || self.markers.iter().any(|marker| marker.as_bytes() == bytes);
        self.parser.push(&bytes, is_special && (!self.rules.shows_special_tokens || is_marker()))
    }
}
