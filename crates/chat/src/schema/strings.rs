//! The strings that a shape allows.

use serde_json::Value;

use super::reader::Reader;
use super::{BYTES_PER_STEP, Flaw, Form, formats};
use crate::regular::Regular;

const TOO_INTRICATE: &str = "it is too intricate, together with the string's other limits";
/// A short pattern may grow large before it fails.
const FAILED_PATTERN_STEPS: usize = 1000;

impl<'a> Reader<'a> {
    /// None if it cannot be enforced and the schema is not strict.
    pub(super) fn pattern(&self, source: &str, place: &Value) -> Result<Option<Regular>, Flaw> {
        self.budget.spend(source.len())?;
        let texts = Regular::containing(source);
        self.budget.spend(texts.as_ref().map_or(FAILED_PATTERN_STEPS, |texts| texts.bytes() / BYTES_PER_STEP))?;
        texts.map(Some).or_else(|cause| self.flaw(place, &cause).map(|()| None))
    }

    /// What all patterns allow, with the place of the last.
    fn patterns(&self, parts: &[&'a Value]) -> Result<Option<(Regular, &'a Value)>, Flaw> {
        let mut all: Option<(Regular, _)> = None;
        for &part in parts {
            let Some(source) = self.get(part, "pattern", "a string", Value::as_str)? else { continue };
            let Some(texts) = self.pattern(source, &part["pattern"])? else { continue };
            let texts = all.map_or(texts.clone(), |(earlier, _)| earlier.and(&texts));
            if texts.is_too_large() {
                return self.flaw(&part["pattern"], TOO_INTRICATE).map(|()| None);
            }
            all = Some((texts, &part["pattern"]));
        }
        Ok(all)
    }

    /// None if there are none.
    pub(super) fn strings(&self, parts: &[&'a Value]) -> Result<Option<Form<'a>>, Flaw> {
        let length = self.count(parts, "minLength", "maxLength")?;
        let mut limited = self.patterns(parts)?;
        let (has_pattern, mut applied) = (limited.is_some(), Vec::new());
        for (&part, keyword) in parts.iter().flat_map(|part| [(part, "format"), (part, "contentEncoding")]) {
            let Some(name) = self.get(part, keyword, "a string", Value::as_str)? else { continue };
            match formats::strings(name) {
                // zod names a format of its own beside the pattern that defines it.
                None if has_pattern || keyword == "contentEncoding" => {}
                None => {
                    self.flaw(&part[keyword], "no grammar is known for this format, and no pattern describes it")?
                }
                Some(texts) if texts.is_anything() || applied.contains(&name) => {}
                Some(texts) => {
                    let both = limited.as_ref().map_or(texts.clone(), |(earlier, _)| earlier.and(&texts));
                    // It also calls a time without a zone `time`, which is no such thing.
                    if !has_pattern || self.budget.has_any(&both)? == Some(true) {
                        limited = Some((both, &part[keyword]));
                    }
                    applied.push(name);
                }
            }
        }
        let Some((texts, place)) = limited.filter(|_| length.is_possible()) else {
            return Ok(length.is_possible().then_some(Form::Text(length)));
        };
        let texts = texts.and(&Regular::of_length(length.least, length.most));
        match self.budget.has_any(&texts)? {
            Some(has_any) => Ok(has_any.then_some(Form::Matching(texts))),
            None => self.flaw(place, TOO_INTRICATE).map(|()| Some(Form::Text(length))),
        }
    }

    /// The values, but for strings that break the shape's lengths or patterns.
    pub(super) fn fitting_strings(&self, parts: &[&'a Value], values: Vec<&'a Value>) -> Result<Vec<&'a Value>, Flaw> {
        let (length, mut automaton) = (self.count(parts, "minLength", "maxLength")?, None);
        if let Some((texts, place)) = self.patterns(parts)? {
            automaton = self.budget.automaton(&texts)?;
            if automaton.is_none() {
                self.flaw(place, TOO_INTRICATE)?;
            }
        }
        let mut fitting = Vec::new();
        for value in values {
            if let Some(text) = value.as_str() {
                let characters = text.chars().count();
                self.budget.spend(characters / (8 * BYTES_PER_STEP))?;
                let matches = automaton.as_mut().map_or(Ok(true), |automaton| self.budget.matches(automaton, text))?;
                if !matches || characters < length.least || !length.allows(characters) {
                    continue;
                }
            }
            fitting.push(value);
        }
        Ok(fitting)
    }
}
