//! Generated tokens to text, reasoning and tool calls. Everything is read a character at a time, so it does not matter
//! where tokens are cut.

mod call;
mod json;
mod object;
mod output;
mod pairs;

use std::mem;

use self::call::{Call, MAX_HEAD_BYTES};
use self::output::Output;
use crate::schema::Tool;
use crate::stream::TextStream;
use crate::syntax::{CHANNEL, Form, MESSAGE, Markup, Opening, is_name};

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
    markup: Option<Markup>,
    /// Without any, no calls are looked for.
    tools: Vec<Tool>,
    several_calls: bool,
    whole_calls: bool,
    /// Whether a response format governs all text, so that no markup stands within it.
    is_formatted: bool,
    characters: TextStream,
    state: State,
    /// The possible start of a marker.
    held: String,
    in_special: bool,
    output: Output,
    has_only_call: bool,
}

#[derive(Clone)]
enum State {
    /// Before any text.
    Start,
    Reasoning,
    Text,
    /// That of a Harmony message.
    Header(String),
    Call(Box<Call>),
    AfterCall,
}

/// What a marker does.
#[derive(Clone, Copy)]
enum Action {
    Reason,
    Answer,
    Header,
    Call,
    /// Starts a call of which it is itself a part.
    BareCall,
    Skip,
}

impl Parser {
    /// Takes everything as text, as a raw completion needs.
    pub fn plain() -> Self {
        Self {
            markup: None,
            tools: Vec::new(),
            several_calls: true,
            whole_calls: false,
            is_formatted: false,
            characters: TextStream::new(Vec::new()),
            state: State::Text,
            held: String::new(),
            in_special: false,
            output: Output::new(),
            has_only_call: false,
        }
    }

    pub(crate) fn new(markup: Markup, opening: Opening, tools: Vec<Tool>, several_calls: bool) -> Self {
        let state = match opening {
            Opening::Start if markup.syntax.form == Form::Harmony => State::Header(String::new()),
            Opening::Start => State::Start,
            Opening::Reasoning => State::Reasoning,
            Opening::Text => State::Text,
        };
        let mut parser = Self { markup: Some(markup), tools, several_calls, state, ..Self::plain() };
        if opening == Opening::Reasoning {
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
        self.markup.as_ref().map(|markup| if markup.syntax.form == Form::Harmony { "<|end|>" } else { markup.think[1] })
    }

    /// Takes any token but the one that ends generation. Special tokens that are no markup are left out.
    pub fn push(&mut self, bytes: &[u8], special: bool) -> Vec<Delta> {
        if special {
            let is_markup = |text: &&str| self.markup.as_ref().is_some_and(|markup| markup.is_special(text));
            if let Some(text) = str::from_utf8(bytes).ok().filter(is_markup) {
                self.release_all();
                self.in_special = true;
                self.feed_text(text);
                self.in_special = false;
            }
        } else {
            let text = self.characters.push(bytes);
            self.feed_text(&text);
        }
        self.output.take()
    }

    /// Like [`Self::finish`], for an answer that was not allowed to end. What may be the start of a marker or of a call
    /// is left out, since it is no text.
    pub fn cut(&mut self) -> Vec<Delta> {
        let is_markup = match &self.state {
            // Only the name of a tool tells Llama's calls from JSON.
            State::Call(call) if call.found.name.is_none() && call.raw.trim_start().starts_with('{') => {
                self.markup.as_ref().is_some_and(|markup| markup.syntax.form != Form::Bare)
            }
            State::Call(call) => !call.found.complete,
            State::Header(header) => {
                let rest = header.strip_prefix(ROLE).unwrap_or(header);
                [ROLE, " to=", "<|"].iter().any(|start| start.starts_with(rest) || rest.starts_with(start))
            }
            _ => !self.held.is_empty(),
        };
        if is_markup || matches!(self.state, State::AfterCall) {
            self.characters.finish();
            self.held.clear();
            self.output.markup();
            self.state = State::AfterCall;
        }
        self.finish()
    }

    /// Returns what was held back, once the model has ended its turn.
    pub fn finish(&mut self) -> Vec<Delta> {
        self.release_all();
        if !self.stopped() {
            match mem::replace(&mut self.state, State::Text) {
                State::Call(call) if call.found.complete => self.end_call(*call),
                State::Call(call) if !call.announced => self.output.text(&call.raw),
                State::Header(text) if !text.contains("<|") && text != ROLE => self.output.text(&text),
                State::Start | State::Text => self.output.text(""),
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
        matches!(self.state, State::Reasoning)
    }

    fn feed_text(&mut self, text: &str) {
        text.chars().for_each(|character| self.feed(character));
    }

    fn feed(&mut self, character: char) {
        if self.stopped() {
            return;
        }
        match mem::replace(&mut self.state, State::Text) {
            State::Call(call) => self.feed_call(call, character),
            State::Header(header) => self.feed_header(header, character),
            state => {
                self.state = state;
                self.held.push(character);
                self.scan();
            }
        }
    }

    /// Acts on the held text if it is a marker, and lets it go if it cannot become one.
    fn scan(&mut self) {
        let Some(markup) = &self.markup else { return self.release() };
        match self.marker(markup) {
            Some((marker, _)) if marker.len() > self.held.len() => {}
            Some((marker, action)) => {
                self.held.clear();
                self.act(marker, action);
            }
            None => self.release(),
        }
    }

    /// The marker that counts in this state and starts with the held text.
    fn marker(&self, markup: &Markup) -> Option<(&'static str, Action)> {
        // A model that spells out a special token is quoting it.
        let fits = |marker: &&str| marker.starts_with(&self.held) && (self.in_special || !markup.is_special(marker));
        let among = |markers: &[&'static str], action| markers.iter().copied().find(fits).map(|text| (text, action));
        let syntax = markup.syntax;
        if syntax.form == Form::Harmony {
            return among(syntax.fillers, Action::Header).or_else(|| among(&[CHANNEL], Action::Header));
        }
        let own = match (&self.state, syntax.form) {
            (State::Reasoning, _) => return among(&markup.think[1..], Action::Answer),
            (State::Text, _) if self.is_formatted => return None,
            (State::Start, _) => among(&markup.think[..1], Action::Reason),
            (State::AfterCall, _) => among(syntax.fillers, Action::Skip),
            _ => None,
        };
        let call = || match (&self.state, syntax.form) {
            _ if self.tools.is_empty() => None,
            (State::Start | State::AfterCall, Form::Bare) | (State::AfterCall, Form::List) if self.held == "{" => {
                Some(("{", Action::BareCall))
            }
            (_, Form::Pairs(tags)) => among(syntax.openers, Action::Call)
                .map(|(text, action)| (text, if text == tags.name[0] { Action::BareCall } else { action })),
            _ => among(syntax.openers, Action::Call),
        };
        own.or_else(call).or_else(|| among(markup.wrappers, Action::Skip))
    }

    fn act(&mut self, marker: &str, action: Action) {
        let Some(syntax) = self.markup.as_ref().map(|markup| markup.syntax) else { return };
        let blank = self.output.markup();
        match action {
            Action::Reason => self.state = State::Reasoning,
            Action::Answer => self.state = State::Start,
            Action::Header => self.state = State::Header(if marker == CHANNEL { marker.into() } else { String::new() }),
            Action::Call => self.state = State::Call(Call::new(syntax, blank + marker).into()),
            Action::BareCall => {
                self.state = State::Call(Call::new(syntax, blank).into());
                self.feed_text(marker);
            }
            Action::Skip => {}
        }
    }

    /// Passes on the first held character, and reads the others again.
    fn release(&mut self) {
        let held = mem::take(&mut self.held);
        let Some(first) = held.chars().next() else { return };
        let (text, rest) = held.split_at(first.len_utf8());
        let in_plain_text = matches!(self.state, State::Text) && self.tools.is_empty();
        if first.is_whitespace() && (!in_plain_text || self.output.is_after_markup()) {
            self.output.blank(first);
        } else if self.is_reasoning() {
            self.output.reasoning(text);
        } else {
            self.state = State::Text;
            self.output.text(text);
        }
        self.feed_text(rest);
    }

    /// Nothing that follows can complete a character or a marker.
    fn release_all(&mut self) {
        let rest = self.characters.finish();
        self.feed_text(&rest);
        while !self.held.is_empty() {
            self.release();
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
        let after = |label| fields.split_once(label).and_then(|(_, rest)| rest.split([' ', '<']).next());
        let recipient = after("to=").map(|name| name.strip_prefix("functions.").unwrap_or(name));
        self.output.markup();
        self.state = match recipient.filter(|name| is_name(name) && !self.tools.is_empty()) {
            Some(name) => State::Call(Call::named(name, format!("{name} ")).into()),
            None if after(CHANNEL) == Some("analysis") => State::Reasoning,
            None => State::Text,
        };
    }

    fn feed_call(&mut self, mut call: Box<Call>, character: char) {
        let Some(markup) = &self.markup else { return };
        match call.feed(character, markup.syntax, &self.tools) {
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
                self.feed(character);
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
        self.state = State::AfterCall;
    }
}

fn has_begun(call: &Call) -> bool {
    call.found.name.is_some() && call.found.arguments.ends_with(|last: char| !last.is_whitespace() && last != '{')
}
