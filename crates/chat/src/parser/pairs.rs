//! Arguments as tagged keys and values. Strings have no quotes, so the tool's schema tells their type.

use std::mem;

use serde_json::Value;

use super::call::{Found, MAX_HEAD_BYTES, Malformed};
use super::json::{MAX_DEPTH, escape};
use super::literals::Translator;
use super::lookup::Lookup;
use crate::markup::{Letter, Markup, spell};
use crate::schema::{Budget, Kind, Parameter, Step, Tool};
use crate::syntax::lexemes::{self, without_blanks};
use crate::syntax::{Quotes, Tags};

#[derive(Clone)]
pub(super) struct Pairs {
    phase: Phase,
    /// The markup or key that has been read in this phase.
    text: String,
    /// To the latest value.
    path: Vec<Step>,
    /// How many lists and objects are open within the arguments.
    depth: usize,
    /// That of the latest value.
    parameter: Parameter,
    budget: Budget,
}

#[derive(Clone)]
enum Phase {
    BeforeKey,
    Key,
    BeforeValue,
    Value(Text),
    /// In a closing tag that repeats the key.
    KeyAgain,
}

/// A value that is being read.
#[derive(Clone)]
struct Text {
    /// What has not been passed on.
    letters: Vec<Letter>,
    /// What may yet stand before it.
    padding: String,
    /// With the padding, and without.
    closes: [Vec<Letter>; 2],
    /// A value that can only be a string is passed on as it comes.
    streams: bool,
    /// Whether it may yet prove to be an escaped string, a list or an object.
    is_at_start: bool,
}

impl Pairs {
    pub(super) fn new() -> Self {
        let (parameter, budget) = (Parameter::any(), Budget::new());
        Self { phase: Phase::BeforeKey, text: String::new(), path: Vec::new(), depth: 0, parameter, budget }
    }

    pub(super) fn feed(
        &mut self,
        letter: Letter,
        found: &mut Found,
        tags: &Tags,
        lookup: &Lookup,
        tools: &[Tool],
    ) -> Result<(), Malformed> {
        let (character, markup) = (letter.character, &*lookup.markup);
        match self.phase {
            Phase::Value(_) => return self.feed_value(letter, found, tags, markup),
            Phase::BeforeKey | Phase::BeforeValue if character.is_whitespace() => return Ok(()),
            _ if self.text.len() >= MAX_HEAD_BYTES => return Err(Malformed),
            _ => self.text.push(character),
        }
        match self.phase {
            Phase::BeforeKey => self.before_key(found, tags, lookup)?,
            Phase::Key if self.text.ends_with(tags.key_close()) => {
                self.end_key(found, tags, tools);
                self.before_value(found, tags, markup)?;
            }
            Phase::BeforeValue => self.before_value(found, tags, markup)?,
            Phase::KeyAgain if tags.after_key.as_ref().is_some_and(|end| self.text.ends_with(end)) => {
                self.enter(Phase::BeforeKey);
            }
            _ => {}
        }
        Ok(())
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.text.clear();
    }

    fn before_key(&mut self, found: &mut Found, tags: &Tags, lookup: &Lookup) -> Result<(), Malformed> {
        let ends = if self.depth == 0 { &lookup.closers } else { std::slice::from_ref(&tags.close) };
        let [key_open, separator] = [&tags.key_open, &tags.separator].map(|text| without_blanks(text));
        if ends.contains(&self.text) {
            found.arguments.push_str(match self.path.get(self.depth) {
                None => "{}",
                Some(Step::Item(_)) => "]",
                Some(_) => "}",
            });
            found.complete = self.depth == 0;
            self.depth = self.depth.saturating_sub(1);
            self.enter(Phase::KeyAgain);
        } else if ends.iter().any(|end| end.starts_with(&self.text)) {
            // An end may begin as a key's tag does.
        } else if let Some(key) = self.text.strip_prefix(&key_open) {
            (self.text, self.phase) = (key.to_owned(), Phase::Key);
        } else if self.text == separator {
            self.text.clear();
        } else if !key_open.starts_with(&self.text) && !separator.starts_with(&self.text) {
            return Err(Malformed);
        }
        Ok(())
    }

    fn end_key(&mut self, found: &mut Found, tags: &Tags, tools: &[Tool]) {
        let key = self.text[..self.text.len() - tags.key_close().len()].trim();
        let previous = self.path.get(self.depth);
        let starts_list = || self.depth > 0 && tags.item.as_deref() == Some(key) && self.parameter.may_be(Kind::Array);
        let is_item = previous.map_or_else(starts_list, |step| matches!(step, Step::Item(_)));
        found.arguments.push_str(match (previous, is_item) {
            (Some(_), _) => ", ",
            (None, true) => "[",
            (None, false) => "{",
        });
        found.arguments.extend((!is_item).then(|| format!("{}: ", Value::from(key))));
        let step = match previous {
            Some(Step::Item(index)) => Step::Item(index + 1),
            _ if is_item => Step::Item(0),
            _ => Step::Key(key.to_owned()),
        };
        self.path.truncate(self.depth);
        self.path.push(step);
        let tool = tools.iter().find(|tool| Some(&tool.name) == found.name.as_ref());
        let parameter = tool.and_then(|tool| Parameter::read(tool, &self.path, &self.budget).ok());
        self.parameter = parameter.unwrap_or_else(Parameter::any);
        (self.text, self.phase) = (tags.key_close().to_owned(), Phase::BeforeValue);
    }

    fn before_value(&mut self, found: &mut Found, tags: &Tags, markup: &Markup) -> Result<(), Malformed> {
        let opens = tags.opens.each_ref().map(|open| without_blanks(open));
        // A model may leave the type out.
        let untyped = [tags.key_close(), lexemes::split(&opens[0]).last().copied().unwrap_or_default()].concat();
        if !opens.contains(&self.text) && self.text != untyped {
            return opens.iter().chain([&untyped]).find(|open| open.starts_with(&self.text)).map(drop).ok_or(Malformed);
        }
        let is_marked = tags.marks_strings() && self.text == opens[0];
        let streams = self.parameter.is_string() || (is_marked && self.parameter.may_be(Kind::String));
        found.arguments.extend(streams.then_some('"'));
        let (padding, closes) = (tags.padding[0].clone(), closes("", tags, markup));
        self.enter(Phase::Value(Text { letters: Vec::new(), padding, closes, streams, is_at_start: true }));
        Ok(())
    }

    fn feed_value(&mut self, letter: Letter, found: &mut Found, tags: &Tags, markup: &Markup) -> Result<(), Malformed> {
        let Phase::Value(value) = &mut self.phase else { return Ok(()) };
        if let Some(rest) = mem::take(&mut value.padding).strip_prefix(letter.character) {
            value.padding = rest.to_owned();
            return Ok(());
        }
        value.letters.push(letter);
        if let Some(letters) = value.closes.iter().find_map(|close| value.letters.strip_suffix(&close[..])) {
            let text = spell(letters);
            if value.streams {
                escape(&text, &mut found.arguments);
                found.arguments.push('"');
            } else {
                found.arguments.push_str(&json(&text, &self.parameter, tags, markup));
            }
            self.enter(if tags.after_key.is_some() { Phase::KeyAgain } else { Phase::BeforeKey });
            return Ok(());
        }
        if value.is_at_start {
            let (start, may_nest) = (spell(&value.letters), tags.item.is_some() && !value.streams);
            let escape = tags.escape.as_ref().filter(|[open, _]| open.starts_with(&start));
            value.is_at_start = escape.is_some() || (may_nest && tags.key_open.starts_with(&start));
            if let Some([_, end]) = escape.filter(|[open, _]| *open == start) {
                let streams = self.parameter.may_be(Kind::String);
                found.arguments.extend((streams && !value.streams).then_some('"'));
                let closes = closes(end, tags, markup);
                *value = Text { letters: Vec::new(), padding: String::new(), closes, streams, is_at_start: false };
            } else if let Some(key) = start.strip_prefix(&tags.key_open).filter(|key| may_nest && !key.is_empty()) {
                (self.text, self.phase, self.depth) = (key.to_owned(), Phase::Key, self.depth + 1);
                return if self.depth < MAX_DEPTH { Ok(()) } else { Err(Malformed) };
            }
        }
        if value.streams && !value.is_at_start {
            let may_close =
                |start: &usize| value.closes.iter().any(|close| close.starts_with(&value.letters[*start..]));
            let held = (0..value.letters.len()).find(may_close).unwrap_or(value.letters.len());
            escape(&spell(value.letters.drain(..held).as_slice()), &mut found.arguments);
        }
        Ok(())
    }
}

/// What ends a value that ends with `end`.
fn closes(end: &str, tags: &Tags, markup: &Markup) -> [Vec<Letter>; 2] {
    [&*tags.padding[1], ""].map(|padding| markup.letters(&[end, padding, &tags.close].concat()))
}

fn json(text: &str, parameter: &Parameter, tags: &Tags, markup: &Markup) -> String {
    let from_python = || {
        let is_python = tags.quotes == Quotes::Python && text.trim_start().starts_with(['[', '{']);
        parameter.json(&is_python.then(|| Translator::python(text, markup))??).map(str::to_owned)
    };
    match parameter.without_tags().filter(|_| text.is_empty() && tags.item.is_some()) {
        Some(Kind::Array) => "[]".into(),
        Some(_) => "{}".into(),
        None => parameter
            .json(text)
            .map(str::to_owned)
            .or_else(from_python)
            .unwrap_or_else(|| Value::from(text).to_string()),
    }
}
