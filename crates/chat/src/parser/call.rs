//! Reads one tool call, a character at a time.

use std::mem;

use super::head::Head;
use super::json::Json;
use super::literals::Translator;
use super::lookup::Lookup;
use super::object::Object;
use super::pairs::Pairs;
use crate::markup::{Letter, letters, spell};
use crate::schema::Tool;
use crate::syntax::{Arguments, is_name};

/// The most that stands between the start of a call and its arguments.
pub(super) const MAX_HEAD_BYTES: usize = 512;

pub(super) struct Malformed;

/// What is known of a call so far.
#[derive(Clone, Default)]
pub(super) struct Found {
    pub name: Option<String>,
    /// The JSON text that has not been passed on.
    pub arguments: String,
    /// Whether the name and all arguments are known.
    pub complete: bool,
}

#[derive(Clone)]
pub(super) struct Call {
    /// All its text, in case it proves to be no call.
    pub raw: String,
    pub found: Found,
    /// Whether it has been passed on as a call.
    pub announced: bool,
    reader: Reader,
}

#[derive(Clone)]
enum Reader {
    Head(Vec<Letter>),
    Object(Object),
    /// With the start of what may end a call that has no arguments.
    BeforeJson(String),
    Json(Json),
    Literals(Translator),
    Pairs(Box<Pairs>),
}

impl Call {
    /// `blank` is the white space before it.
    pub(super) fn new(lookup: &Lookup, blank: String, opener: &str) -> Self {
        let calls = &lookup.markup.syntax.calls;
        let is_in_head = [&calls.section[0], &calls.call[0], &calls.head].iter().any(|part| part.contains(opener));
        let head = letters(opener, false).filter(|_| is_in_head).collect();
        Self { raw: blank + opener, found: Found::default(), announced: false, reader: Reader::Head(head) }
    }

    /// One of which only the arguments follow, in JSON.
    pub(super) fn named(name: &str, raw: String) -> Self {
        let found = Found { name: Some(name.to_owned()), ..Found::default() };
        Self { raw, found, announced: false, reader: Reader::BeforeJson(String::new()) }
    }

    /// Whether the letter ends the call. One that gives an error is not taken.
    pub(super) fn feed(&mut self, letter: Letter, lookup: &Lookup, tools: &[Tool]) -> Result<bool, Malformed> {
        let ended = self.read(letter, lookup, tools)?;
        self.raw.push(letter.character);
        Ok(ended)
    }

    fn read(&mut self, letter: Letter, lookup: &Lookup, tools: &[Tool]) -> Result<bool, Malformed> {
        let (found, calls, character) = (&mut self.found, &lookup.markup.syntax.calls, letter.character);
        match &mut self.reader {
            Reader::Head(head) if head.len() >= MAX_HEAD_BYTES => return Err(Malformed),
            Reader::Head(head) => {
                head.push(letter);
                let text = spell(head);
                if let Head::Whole { name, rest } = lookup.head.read(&text, tools)? {
                    let rest = mem::take(head).split_off(text.chars().count() - rest.chars().count());
                    self.start_arguments(name, lookup);
                    return rest
                        .into_iter()
                        .try_fold(false, |ended, letter| Ok(ended || self.read(letter, lookup, tools)?));
                }
            }
            Reader::Object(object) => {
                let accepts = |name: &str| {
                    if calls.is_bare() { tools.iter().any(|tool| tool.name == name) } else { is_name(name) }
                };
                return object.feed(character, found, accepts);
            }
            Reader::BeforeJson(_) if character.is_whitespace() => {}
            Reader::BeforeJson(text) if text.is_empty() && character == '{' => {
                self.reader = Reader::Json(Json::default());
                return self.read(letter, lookup, tools);
            }
            Reader::BeforeJson(text) => {
                text.push(character);
                lookup.closers.iter().find(|closer| closer.starts_with(&**text)).ok_or(Malformed)?;
                found.complete = lookup.closers.contains(text);
                found.arguments.extend(found.complete.then_some("{}"));
            }
            Reader::Json(json) => {
                json.feed(character, &mut found.arguments)?;
                found.complete = json.depth() == 0;
            }
            Reader::Literals(translator) => found.complete = translator.feed(letter, &mut found.arguments)?,
            Reader::Pairs(pairs) => {
                let Arguments::Tags(tags) = &calls.arguments else { return Err(Malformed) };
                pairs.feed(letter, found, tags, lookup, tools)?;
            }
        }
        Ok(found.complete)
    }

    fn start_arguments(&mut self, name: Option<&str>, lookup: &Lookup) {
        let calls = &lookup.markup.syntax.calls;
        self.found.name = name.filter(|_| calls.envelope.is_none()).map(str::to_owned);
        self.reader = match (&calls.envelope, &calls.arguments) {
            (Some(envelope), _) => Reader::Object(Object::new(envelope)),
            (_, Arguments::Json | Arguments::IndentedJson) => Reader::BeforeJson(String::new()),
            (_, Arguments::Literals(literals)) => Reader::Literals(Translator::new(literals, &lookup.markup)),
            (_, Arguments::Tags(_)) => Reader::Pairs(Pairs::new().into()),
        };
    }
}
