//! Generated tokens to text, reasoning and tool calls. Everything is read a character at a time, so it does not matter
//! where tokens are cut.

mod call;
mod head;
mod json;
mod literals;
mod lookup;
mod object;
mod output;
mod pairs;

use std::cmp::Reverse;
use std::mem;
use std::sync::Arc;

use self::call::{Call, MAX_HEAD_BYTES};
use self::lookup::{Action, Lookup, Marker, Place};
use self::output::Output;
use crate::markup::{Letter, Markup, letters, spell};
use crate::schema::Tool;
use crate::stream::TextStream;
use crate::syntax::known::{CHANNEL, MESSAGE};
use crate::syntax::{Opening, is_name};

/// It starts the header of each Harmony message but the first.
const ROLE: &str = "assistant";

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
#[derive(Clone)]
pub struct Parser {
    /// None if everything is text.
    lookup: Option<Arc<Lookup>>,
    /// Without any, no calls are looked for.
    tools: Vec<Tool>,
    several_calls: bool,
    whole_calls: bool,
    /// Whether a response format governs all text, so that no markup stands within it.
    is_formatted: bool,
    characters: TextStream,
    state: State,
    /// The possible start of a marker.
    held: Vec<Letter>,
    output: Output,
    has_only_call: bool,
}

#[derive(Clone)]
enum State {
    /// Between calls and headers.
    In(Place),
    /// That of a Harmony message.
    Header(String),
    Call(Box<Call>),
}

impl Parser {
    /// Takes everything as text, as a raw completion needs.
    pub fn plain() -> Self {
        Self {
            lookup: None,
            tools: Vec::new(),
            several_calls: true,
            whole_calls: false,
            is_formatted: false,
            characters: TextStream::new(Vec::new()),
            state: State::In(Place::Text),
            held: Vec::new(),
            output: Output::new(),
            has_only_call: false,
        }
    }

    pub(crate) fn new(markup: Arc<Markup>, opening: Opening, tools: Vec<Tool>, several_calls: bool) -> Self {
        let state = match opening {
            Opening::Start if markup.syntax.turn.has_channels() => State::Header(String::new()),
            Opening::Start => State::In(Place::Start),
            Opening::Reasoning => State::In(Place::Reasoning),
            Opening::Text => State::In(Place::Text),
        };
        let follows_markup = match state {
            State::In(Place::Start) => markup.syntax.turn.messages.is_some(),
            State::In(place) => place == Place::Reasoning,
            _ => false,
        };
        let lookup = Some(Lookup::new(markup, !tools.is_empty()).into());
        let mut parser = Self { lookup, tools, several_calls, state, ..Self::plain() };
        if follows_markup {
            parser.output.markup();
        }
        parser
    }

    pub(crate) fn formatted(self, is_formatted: bool) -> Self {
        Self { is_formatted, ..self }
    }

    /// Ends the answer before the first of these strings in its text; reasoning and calls may contain them.
    /// Call this once. Text that came before is not searched.
    pub fn with_stop(mut self, stop: Vec<String>) -> Self {
        self.output.stop = TextStream::new(stop);
        self
    }

    /// Holds each call back until it is complete, so that one that is malformed is only text.
    pub fn with_whole_calls(self) -> Self {
        Self { whole_calls: true, ..self }
    }

    /// The text that ends reasoning. None if everything is text.
    pub fn reasoning_end(&self) -> Option<&str> {
        self.lookup.as_ref().map(|lookup| &*lookup.markup.syntax.turn.think[1])
    }

    /// Takes any token but the one that ends generation. Special tokens that are no markup are left out.
    pub fn push(&mut self, bytes: &[u8], special: bool) -> Vec<Delta> {
        if special {
            let is_markup = |text: &&str| self.lookup.as_ref().is_some_and(|lookup| lookup.markup.is_special(text));
            if let Some(text) = str::from_utf8(bytes).ok().filter(is_markup) {
                self.end_character();
                self.feed_text(text, true);
            }
        } else {
            let text = self.characters.push(bytes);
            self.feed_text(&text, false);
        }
        self.output.take()
    }

    /// Like [`Self::finish`], for an answer that was not allowed to end. What may be the start of a marker or of a call
    /// is left out, since it is no text.
    pub fn cut(&mut self) -> Vec<Delta> {
        let is_markup = match &self.state {
            // Only the name of a tool tells Llama's calls from JSON.
            State::Call(call) if call.found.name.is_none() && call.raw.trim_start().starts_with('{') => {
                self.lookup.as_ref().is_some_and(|lookup| !lookup.markup.syntax.calls.is_bare())
            }
            State::Call(call) => !call.found.complete,
            State::Header(header) => {
                let rest = header.strip_prefix(ROLE).unwrap_or(header);
                [ROLE, " to=", "<|"].iter().any(|start| start.starts_with(rest) || rest.starts_with(start))
            }
            _ => !self.held.is_empty(),
        };
        if is_markup || matches!(self.state, State::In(Place::AfterCall)) {
            self.characters.finish();
            self.held.clear();
            self.output.markup();
            self.state = State::In(Place::AfterCall);
        }
        self.finish()
    }

    /// Returns what was held back, once the model has ended its turn.
    pub fn finish(&mut self) -> Vec<Delta> {
        self.end_character();
        while !self.held.is_empty() {
            self.settle();
        }
        if !self.stopped() {
            match mem::replace(&mut self.state, State::In(Place::Text)) {
                State::Call(call) if call.found.complete => self.end_call(*call),
                State::Call(call) if !call.announced => self.output.text(&call.raw),
                State::Header(text) if !text.contains("<|") && text != ROLE => self.output.text(&text),
                State::In(Place::Start | Place::Text) => self.output.text(""),
                _ => {}
            }
            self.output.end_text();
        }
        self.output.take()
    }

    /// Whether the answer is over, because a stop string was met or the only call that it may make is complete.
    pub fn stopped(&self) -> bool {
        self.has_only_call || self.stop_string().is_some()
    }

    /// The stop string that was met.
    pub fn stop_string(&self) -> Option<&str> {
        self.output.stop.stop_string()
    }

    /// Whether the model is reasoning, for counting its tokens.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::In(Place::Reasoning))
    }

    fn feed_text(&mut self, text: &str, is_special: bool) {
        letters(text, is_special).for_each(|letter| self.feed(letter));
    }

    /// Nothing that follows can complete a character.
    fn end_character(&mut self) {
        let rest = self.characters.finish();
        self.feed_text(&rest, false);
    }

    fn feed(&mut self, letter: Letter) {
        if self.stopped() {
            return;
        }
        match mem::replace(&mut self.state, State::In(Place::Text)) {
            State::Call(call) => self.feed_call(call, letter),
            State::Header(header) => self.feed_header(header, letter.character),
            state => {
                self.state = state;
                self.held.push(letter);
                let may_grow =
                    |marker: &Marker| marker.letters.len() > self.held.len() && marker.letters.starts_with(&self.held);
                if !self.markers().any(may_grow) {
                    self.settle();
                }
            }
        }
    }

    /// Those that count in this state.
    fn markers(&self) -> impl Iterator<Item = &Marker> {
        let counts = |marker: &&Marker| match self.state {
            State::In(Place::Text) if self.is_formatted && marker.action != Action::Header => {
                marker.places.contains(&Place::Text) && marker.letters[0].is_special && marker.action != Action::Call
            }
            State::In(place) => marker.places.contains(&place),
            _ => false,
        };
        self.lookup.iter().flat_map(|lookup| &lookup.markers).filter(counts)
    }

    /// Acts on the longest marker that the held text starts with, or lets its first letter go. The rest is read again.
    fn settle(&mut self) {
        let held = mem::take(&mut self.held);
        let found = self.markers().filter(|marker| held.starts_with(&marker.letters));
        let longest = found.min_by_key(|marker| Reverse(marker.letters.len()));
        let (length, action) = longest.map_or((1, None), |marker| (marker.letters.len(), Some(marker.action)));
        match action {
            Some(action) => self.act(&spell(&held[..length]), action),
            None => self.release(held[0]),
        }
        held[length..].iter().for_each(|&letter| self.feed(letter));
    }

    fn act(&mut self, marker: &str, action: Action) {
        let Some(lookup) = &self.lookup else { return };
        let blank = self.output.markup();
        match action {
            Action::Enter(place) => self.state = State::In(place),
            Action::Header => self.state = State::Header(if marker == CHANNEL { marker.into() } else { String::new() }),
            Action::Call => self.state = State::Call(Call::new(lookup, blank, marker).into()),
            Action::Skip => {}
        }
    }

    /// Passes on a letter that is in no marker.
    fn release(&mut self, letter: Letter) {
        let (State::In(place), character) = (&self.state, letter.character) else { return };
        let in_plain_text = *place == Place::Text && self.tools.is_empty();
        let starts_call = |lookup: &Arc<Lookup>| !self.tools.is_empty() && lookup.may_start_call(*place, character);
        if character.is_whitespace() && (!in_plain_text || self.output.is_after_markup()) {
            self.output.blank(character);
        } else if self.is_reasoning() {
            self.output.reasoning(character.encode_utf8(&mut [0; 4]));
        } else if self.lookup.as_ref().is_some_and(starts_call) {
            self.act("", Action::Call);
            self.feed(letter);
        } else {
            self.state = State::In(Place::Text);
            self.output.text(character.encode_utf8(&mut [0; 4]));
        }
    }

    fn feed_header(&mut self, mut header: String, character: char) {
        header.push(character);
        let Some(fields) = header.strip_suffix(MESSAGE) else {
            match header.len() < MAX_HEAD_BYTES {
                true => self.state = State::Header(header),
                false => self.output.text(&header),
            }
            return;
        };
        let after = |label| fields.split_once(label).and_then(|(_, rest)| rest.trim_start().split([' ', '<']).next());
        let recipient = after("to=").map(|name| name.strip_prefix("functions.").unwrap_or(name));
        self.output.markup();
        self.state = match recipient.filter(|name| is_name(name) && !self.tools.is_empty()) {
            Some(name) => State::Call(Call::named(name, format!("{name} ")).into()),
            None if after(CHANNEL) == Some("analysis") => State::In(Place::Reasoning),
            None => State::In(Place::Text),
        };
    }

    fn feed_call(&mut self, mut call: Box<Call>, letter: Letter) {
        let Some(lookup) = &self.lookup else { return };
        match call.feed(letter, lookup, &self.tools) {
            Ok(false) => {
                // The first character after the brace shows most mistakes.
                if !self.whole_calls && (call.announced || has_begun(&call)) {
                    self.pass_on(&mut call);
                }
                self.state = State::Call(call);
            }
            Ok(true) => self.end_call(*call),
            Err(_) => {
                if call.found.complete {
                    self.end_call(*call)
                } else {
                    self.output.text(&call.raw)
                }
                self.feed(letter);
            }
        }
    }

    fn pass_on(&mut self, call: &mut Call) {
        if !mem::replace(&mut call.announced, true) {
            self.output.call(call.found.name.clone().unwrap_or_default());
        }
        self.output.arguments(mem::take(&mut call.found.arguments));
    }

    fn end_call(&mut self, mut call: Call) {
        self.pass_on(&mut call);
        self.has_only_call = !self.several_calls;
        self.state = State::In(Place::AfterCall);
    }
}

fn has_begun(call: &Call) -> bool {
    call.found.name.is_some() && call.found.arguments.ends_with(|last: char| !last.is_whitespace() && last != '{')
}
