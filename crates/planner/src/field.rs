//! JSON that people write, read one level at a time so that each fault has its path.
//!
//! A tree of values would drop a repeated key, and take many times the file's size before any limit is checked.

use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use std::fmt;

/// More than any object has, comments included.
const MAX_FIELDS: usize = 64;
const SHOWN_CHARACTERS: usize = 60;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}{path} {problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct DescriptionError {
    /// The field at fault, such as `nodes[2].memory`, or "the description" for the whole.
    pub path: String,
    pub problem: String,
    /// Of the field, or of the object that lacks it.
    pub line: Option<usize>,
}

pub(crate) fn error(path: &str, problem: impl Into<String>) -> DescriptionError {
    let path = if path.is_empty() { "the description" } else { path };
    DescriptionError { path: path.to_owned(), problem: problem.into(), line: None }
}

/// The start of it, on one line.
fn shortened(text: &str) -> String {
    text.split_whitespace()
        .flat_map(|word| [' '].into_iter().chain(word.chars()))
        .skip(1)
        .take(SHOWN_CHARACTERS)
        .collect()
}

/// Keeps the first so many entries of a list or an object, and counts them all. A list's keys are empty.
struct Entries(usize);

impl<'a> Visitor<'a> for Entries {
    type Value = (Vec<(String, &'a RawValue)>, usize);

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut kept, mut count) = (Vec::new(), 0);
        while let Some(value) = list.next_element()? {
            count += 1;
            kept.extend((count <= self.0).then(|| (String::new(), value)));
        }
        Ok((kept, count))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let (mut kept, mut count) = (Vec::new(), 0);
        while let Some(entry) = object.next_entry()? {
            count += 1;
            kept.extend((count <= self.0).then_some(entry));
        }
        Ok((kept, count))
    }
}

/// The text of a value, with its path. An absent one is null.
pub(crate) struct Field<'a> {
    path: String,
    json: &'a str,
    file: &'a str,
    /// The byte of `file` at which it starts, or the object that lacks it.
    start: usize,
}

impl<'a> Field<'a> {
    pub fn root(text: &'a str) -> Result<Self, DescriptionError> {
        serde_json::from_str::<IgnoredAny>(text).map_err(|cause| error("", format!("is not JSON: {cause}")))?;
        Ok(Self { path: String::new(), json: "null", file: text, start: 0 }.holding(text.trim()))
    }

    /// `json` is a part of the file.
    fn holding(self, json: &'a str) -> Self {
        Self { json, start: json.as_ptr().addr() - self.file.as_ptr().addr(), ..self }
    }

    fn absent(&self, path: String) -> Self {
        Self { path, json: "null", ..*self }
    }

    fn fault(&self, problem: impl Into<String>) -> DescriptionError {
        DescriptionError { line: Some(1 + self.file[..self.start].matches('\n').count()), ..error(&self.path, problem) }
    }

    pub fn is_absent(&self) -> bool {
        self.json == "null"
    }

    pub fn wrong(&self, fix: &str) -> DescriptionError {
        let found = if self.is_absent() { "missing".to_owned() } else { shortened(self.json) };
        self.fault(format!("is {found}; {fix}"))
    }

    fn entries(&self, opening: char, most: usize, fix: &str) -> Result<Vec<(String, &'a RawValue)>, DescriptionError> {
        let read = || serde_json::Deserializer::from_str(self.json).deserialize_any(Entries(most)).ok();
        match self.json.starts_with(opening).then(read).flatten() {
            Some((entries, count)) if count <= most => Ok(entries),
            Some((_, count)) => Err(self.fault(format!("has {count} entries; give {most} at most"))),
            None => Err(self.wrong(fix)),
        }
    }

    /// An object's fields, named in any case. Others are refused, since they are likely misspelt.
    pub fn fields<const N: usize>(&self, names: [&str; N]) -> Result<[Self; N], DescriptionError> {
        let known = names.join(", ");
        let path = |name: &str| if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) };
        let mut fields = names.map(|name| self.absent(path(name)));
        for (key, value) in self.entries('{', MAX_FIELDS, &format!("give an object with {known}"))? {
            match names.iter().position(|name| name.eq_ignore_ascii_case(key.trim())) {
                Some(index) if fields[index].is_absent() => {
                    fields[index] = self.absent(path(names[index])).holding(value.get())
                }
                Some(index) => {
                    return Err(self
                        .absent(path(names[index]))
                        .holding(value.get())
                        .fault("is given twice; remove one"));
                }
                None if key.trim().eq_ignore_ascii_case("comment") => {}
                None => {
                    let problem = format!("has the unknown field {:?}; use {known}", shortened(&key));
                    return Err(self.absent(self.path.clone()).holding(value.get()).fault(problem));
                }
            }
        }
        Ok(fields)
    }

    /// An absent list is empty.
    pub fn items(&self, most: usize) -> Result<Vec<Self>, DescriptionError> {
        let entries = if self.is_absent() { Vec::new() } else { self.entries('[', most, "give a list")? };
        let item = |(index, (_, value)): (usize, (_, &'a RawValue))| {
            self.absent(format!("{}[{index}]", self.path)).holding(value.get())
        };
        Ok(entries.into_iter().enumerate().map(item).collect())
    }

    /// Gives `parse` a string, or a number as it was written.
    pub fn read<T>(&self, parse: impl FnOnce(&str) -> Result<T, &'static str>) -> Result<T, DescriptionError> {
        let is_number = self.json.starts_with(|first: char| first == '-' || first.is_ascii_digit());
        let text = if is_number { self.json.to_owned() } else { self.parsed().unwrap_or_default() };
        parse(text.trim()).map_err(|fix| self.wrong(fix))
    }

    /// An absent one is false.
    pub fn flag(&self) -> Result<bool, DescriptionError> {
        self.parsed().map(Option::unwrap_or_default).ok_or_else(|| self.wrong("give true or false"))
    }

    fn parsed<T: Deserialize<'a>>(&self) -> Option<T> {
        serde_json::from_str(self.json).ok()
    }
}
