//! Reads a call from its opener to its arguments. Models put white space anywhere in it, and leave parts out.

use super::call::Malformed;
use crate::schema::Tool;
use crate::syntax::lexemes::units;
use crate::syntax::{CallSyntax, ID, INDEX, NAME, is_name, is_name_character};

pub(super) enum Head<'t> {
    Partial,
    /// `rest` belongs to the arguments.
    Whole {
        name: Option<&'t str>,
        rest: &'t str,
    },
}

/// What a head has, from the start of the section on.
pub(super) struct Pattern {
    units: Vec<String>,
    /// Where a call may begin: with the section, with its own opener, or after both.
    entries: [usize; 3],
    has_envelope: bool,
}

#[derive(Clone, Copy)]
struct Attempt<'a, 't> {
    tools: &'a [Tool],
    name: Option<&'t str>,
    /// Whether markup before the name may be missing.
    is_lenient: bool,
    /// With too little markup, only an offered tool's name makes it a call.
    needs_offered: bool,
}

impl Pattern {
    pub(super) fn new(calls: &CallSyntax) -> Self {
        let parts = [&calls.section[0], &calls.call[0], &calls.head].map(|part| units(part));
        Self {
            entries: [0, parts[0].len(), parts[0].len() + parts[1].len()],
            units: parts.concat().into_iter().map(str::to_owned).collect(),
            has_envelope: calls.envelope.is_some(),
        }
    }

    pub(super) fn read<'t>(&self, text: &'t str, tools: &[Tool]) -> Result<Head<'t>, Malformed> {
        let attempt = |units: &[String], is_lenient: bool| {
            let starts_with_name = units.first().is_some_and(|unit| unit.starts_with(NAME));
            let needs_offered = !self.has_envelope && (is_lenient || starts_with_name);
            Attempt { tools, name: None, is_lenient, needs_offered }.read(units, text)
        };
        let entries = self.entries.iter().map(|&entry| &self.units[entry..]).filter(|units| !units.is_empty());
        let exact = entries.filter_map(|units| attempt(units, false)).next();
        exact.or_else(|| attempt(&self.units, true)).ok_or(Malformed)
    }
}

impl<'t> Attempt<'_, 't> {
    fn read(self, units: &[String], text: &'t str) -> Option<Head<'t>> {
        let Some((unit, later)) = units.split_first() else { return Some(Head::Whole { name: self.name, rest: text }) };
        let text = text.trim_start();
        let after_word = text.trim_start_matches(is_name_character);
        let rest = match unit.chars().next() {
            Some(NAME | ID | INDEX) if after_word.is_empty() => return Some(Head::Partial),
            Some(NAME) => return self.read_name(later, text, &text[..text.len() - after_word.len()]),
            Some(ID | INDEX) => Some(after_word),
            _ => match after_markup(text, unit) {
                Some(None) => return Some(Head::Partial),
                Some(rest) => rest,
                // Another word in place of the template's, as for the type of DeepSeek's calls.
                None if self.is_lenient && unit.chars().all(char::is_alphabetic) => Some(after_word),
                None => None,
            },
        };
        let may_skip = self.is_lenient || self.name.is_some();
        rest.and_then(|rest| self.read(later, rest)).or_else(|| may_skip.then(|| self.read(later, text))?)
    }

    fn read_name(self, later: &[String], text: &'t str, word: &'t str) -> Option<Head<'t>> {
        // What follows may look like a part of the name, as in `f:0`.
        let next = later.first().and_then(|unit| unit.chars().next()).filter(|next| !next.is_alphanumeric());
        let name = next.and_then(|next| word.rsplit_once(next)).map_or(word, |(name, _)| name);
        let is_known = !self.needs_offered || self.tools.iter().any(|tool| tool.name == name);
        (is_name(name) && is_known).then(|| Self { name: Some(name), ..self }.read(later, &text[name.len()..]))?
    }
}

/// None if the text does not start with the markup, and `Some(None)` if it ends too soon to tell.
fn after_markup<'t>(mut text: &'t str, markup: &str) -> Option<Option<&'t str>> {
    for expected in markup.chars().filter(|expected| !expected.is_whitespace()) {
        text = text.trim_start();
        if text.is_empty() {
            return Some(None);
        }
        text = text.strip_prefix(expected)?;
    }
    Some(Some(text))
}
