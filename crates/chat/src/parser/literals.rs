//! Turns values as Python or Gemma write them into JSON, as their characters come.

use std::mem;

use serde_json::Value;

use super::call::{MAX_HEAD_BYTES, Malformed};
use super::json::Json;
use crate::markup::{Letter, Markup, letters};
use crate::python;
use crate::syntax::{Literals, Quotes};

#[derive(Clone)]
pub(super) struct Translator {
    brackets: [char; 2],
    assign: char,
    /// Empty if strings have only quotes.
    marker: Vec<Letter>,
    json: Json,
    state: State,
    /// The possible start of the marker.
    held: Vec<Letter>,
}

#[derive(Clone)]
enum State {
    /// Outside strings, with the bare key, number or word that has begun.
    Word(String),
    /// In a string between two markers.
    Marked,
    Quoted(Quoted),
    AfterBackslash(Quoted),
    /// With the white space since. Templates do not escape quotes, so only what follows tells if the string has ended.
    AfterQuote(Quoted, String),
}

#[derive(Clone, Copy)]
struct Quoted {
    quote: char,
    is_key: bool,
}

impl Translator {
    pub(super) fn new(literals: &Literals, markup: &Markup) -> Self {
        let Literals { brackets, assign, quotes } = literals;
        let marker = if let Quotes::Marker(marker) = quotes { markup.letters(marker) } else { Vec::new() };
        let state = State::Word(String::new());
        Self { brackets: *brackets, assign: *assign, marker, json: Json::default(), state, held: Vec::new() }
    }

    /// The JSON of one whole value in Python.
    pub(super) fn python(value: &str, markup: &Markup) -> Option<String> {
        let literals = Literals { brackets: ['(', ')'], assign: '=', quotes: Quotes::Python };
        let (mut translator, mut json) = (Self::new(&literals, markup), String::new());
        let call = format!("(v={value})");
        letters(&call, false).try_for_each(|letter| translator.feed(letter, &mut json).map(drop)).ok()?;
        Some(json.strip_prefix(r#"{"v":"#)?.strip_suffix('}')?.to_owned())
    }

    /// Adds to `text`. Returns whether the letter ends the arguments.
    pub(super) fn feed(&mut self, letter: Letter, text: &mut String) -> Result<bool, Malformed> {
        let character = letter.character;
        match mem::replace(&mut self.state, State::Word(String::new())) {
            State::Word(word) => return self.feed_outside(word, letter, text),
            State::Marked => {
                self.held.push(letter);
                while !self.marker.starts_with(&self.held) {
                    let first = self.held.remove(0);
                    self.write_in_string(first.character, text)?;
                }
                if self.held == self.marker {
                    self.held.clear();
                    self.write("\"", text)?;
                } else {
                    self.state = State::Marked;
                }
            }
            State::Quoted(quoted) if character == '\\' => self.state = State::AfterBackslash(quoted),
            State::Quoted(quoted) if character == quoted.quote => self.state = State::AfterQuote(quoted, String::new()),
            State::Quoted(quoted) => {
                self.state = State::Quoted(quoted);
                self.write_in_string(character, text)?;
            }
            State::AfterBackslash(quoted) => {
                self.state = State::Quoted(quoted);
                let escape = match character {
                    '\'' => "'".into(),
                    'x' => r"\u00".into(),
                    '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u' => format!(r"\{character}"),
                    _ => format!(r"\\{character}"),
                };
                self.write(&escape, text)?;
            }
            State::AfterQuote(quoted, mut blank) if character.is_whitespace() => {
                blank.push(character);
                self.state = State::AfterQuote(quoted, blank);
            }
            State::AfterQuote(quoted, blank) => {
                let ends = match (quoted.is_key, self.json.depth()) {
                    (true, _) => [':', self.assign].contains(&character),
                    (false, 1) => [',', self.brackets[1]].contains(&character),
                    (false, _) => ",]}".contains(character),
                };
                if ends {
                    self.write("\"", text)?;
                } else {
                    self.state = State::Quoted(quoted);
                    [quoted.quote]
                        .into_iter()
                        .chain(blank.chars())
                        .try_for_each(|held| self.write_in_string(held, text))?;
                }
                return self.feed(letter, text);
            }
        }
        Ok(false)
    }

    fn feed_outside(&mut self, mut word: String, letter: Letter, text: &mut String) -> Result<bool, Malformed> {
        let (character, depth) = (letter.character, self.json.depth());
        if word.is_empty() && (!self.held.is_empty() || self.marker.first() == Some(&letter)) {
            self.held.push(letter);
            if self.held == self.marker {
                self.held.clear();
                self.state = State::Marked;
                self.write("\"", text)?;
            }
            return if self.marker.starts_with(&self.held) { Ok(false) } else { Err(Malformed) };
        }
        let punctuation = match character {
            _ if character.is_whitespace() && word.is_empty() => return Ok(false),
            _ if depth == 0 => (character == self.brackets[0]).then_some('{').ok_or(Malformed)?,
            _ if depth == 1 && character == self.brackets[1] => '}',
            _ if depth == 1 && character == self.assign => ':',
            '{' | '}' | '[' | ']' | ',' | ':' => character,
            '\'' | '"' if word.is_empty() => {
                self.state = State::Quoted(Quoted { quote: character, is_key: self.json.wants_key() });
                '"'
            }
            _ if word.len() >= MAX_HEAD_BYTES => return Err(Malformed),
            _ => {
                word.push(character);
                self.state = State::Word(word);
                return Ok(false);
            }
        };
        match word.trim_end() {
            key if !key.is_empty() && self.json.wants_key() => self.write(&Value::from(key).to_string(), text)?,
            word => self.write(python::word_in_json(word), text)?,
        }
        self.json.feed(punctuation, text)?;
        Ok(self.json.depth() == 0)
    }

    fn write(&mut self, json: &str, text: &mut String) -> Result<(), Malformed> {
        json.chars().try_for_each(|character| self.json.feed(character, text))
    }

    fn write_in_string(&mut self, character: char, text: &mut String) -> Result<(), Malformed> {
        if "\"\\".contains(character) {
            self.json.feed('\\', text)?;
        }
        self.json.feed(character, text)
    }
}
