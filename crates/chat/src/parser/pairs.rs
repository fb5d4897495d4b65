//! A call written as tagged keys and values. Strings have no quotes, so the tool's schema tells their type.

use std::mem;

use serde_json::Value;

use super::call::{Found, MAX_HEAD_BYTES, Malformed};
use super::json::escape;
use crate::schema::{Branch, Tool};
use crate::syntax::{Tags, is_name};

pub(super) struct Pairs {
    tags: &'static Tags,
    closer: &'static str,
    phase: Phase,
    /// What has been read in this phase and not passed on.
    text: String,
    key: Option<String>,
}

#[derive(Clone, Copy)]
enum Phase {
    BeforeName,
    Name,
    BeforeKey,
    Key,
    BeforeValue,
    /// A value that can only be a string is passed on as it comes.
    Value {
        streams: bool,
        at_start: bool,
    },
}

impl Pairs {
    pub(super) fn new(tags: &'static Tags, closer: &'static str) -> Self {
        let phase = if tags.name[0].is_empty() { Phase::Name } else { Phase::BeforeName };
        Self { tags, closer, phase, text: String::new(), key: None }
    }

    /// Whether the character ends the call.
    pub(super) fn feed(&mut self, character: char, found: &mut Found, tools: &[Tool]) -> Result<bool, Malformed> {
        let tags = self.tags;
        match self.phase {
            Phase::BeforeName => {
                if self.expect(character, &[tags.name[0]])?.is_some() {
                    self.phase = Phase::Name;
                }
            }
            Phase::Name if character.is_whitespace() && self.text.is_empty() => {}
            Phase::Name if character.is_whitespace() || "<>".contains(character) => {
                found.name = Some(Some(mem::take(&mut self.text)).filter(|name| is_name(name)).ok_or(Malformed)?);
                self.phase = Phase::BeforeKey;
                self.text.extend((character == '<').then_some('<'));
            }
            Phase::Name | Phase::Key if self.text.len() >= MAX_HEAD_BYTES => return Err(Malformed),
            Phase::Name => self.text.push(character),
            Phase::BeforeKey => match self.expect(character, &[tags.key[0], tags.end, self.closer])? {
                Some(0) => self.phase = Phase::Key,
                Some(_) => {
                    found.arguments.push_str(if self.key.is_some() { "}" } else { "{}" });
                    found.complete = true;
                }
                None => {}
            },
            Phase::Key => {
                self.text.push(character);
                if let Some(key) = self.text.strip_suffix(tags.key[1]).map(str::trim) {
                    found.arguments.push_str(if self.key.is_some() { ", " } else { "{" });
                    found.arguments.push_str(&format!("{}: ", Value::from(key)));
                    self.key = Some(key.to_owned());
                    self.text.clear();
                    self.phase = Phase::BeforeValue;
                    if tags.value[0].is_empty() {
                        self.start_value(found, tools);
                    }
                }
            }
            Phase::BeforeValue => {
                if self.expect(character, &[tags.value[0]])?.is_some() {
                    self.start_value(found, tools);
                }
            }
            Phase::Value { streams, at_start } => {
                self.phase = Phase::Value { streams, at_start: false };
                if !(at_start && tags.padding.contains(character)) {
                    self.feed_value(character, streams, found, tools);
                }
            }
        }
        Ok(found.complete)
    }

    /// Which of the tags the character completes. White space may come before it.
    fn expect(&mut self, character: char, tags: &[&str]) -> Result<Option<usize>, Malformed> {
        if self.text.is_empty() && character.is_whitespace() {
            return Ok(None);
        }
        self.text.push(character);
        let index = tags.iter().position(|tag| tag.starts_with(&self.text)).ok_or(Malformed)?;
        Ok((tags[index] == self.text).then(|| self.text.clear()).map(|()| index))
    }

    fn branches<'a>(&self, found: &Found, tools: &'a [Tool]) -> Vec<Branch<'a>> {
        let tool = tools.iter().find(|tool| Some(&tool.name) == found.name.as_ref());
        tool.zip(self.key.as_ref()).map_or_else(|| vec![Branch::Any], |(tool, key)| tool.parameter(key))
    }

    fn start_value(&mut self, found: &mut Found, tools: &[Tool]) {
        let streams = self.branches(found, tools).iter().all(is_string);
        found.arguments.extend(streams.then_some('"'));
        self.phase = Phase::Value { streams, at_start: true };
    }

    fn feed_value(&mut self, character: char, streams: bool, found: &mut Found, tools: &[Tool]) {
        let Tags { padding, value: [_, close], .. } = *self.tags;
        self.text.push(character);
        if let Some(value) = self.text.strip_suffix(close) {
            let value = value.strip_suffix(padding).unwrap_or(value);
            if streams {
                escape(value, &mut found.arguments);
                found.arguments.push('"');
            } else {
                let typed = typed(value, &self.branches(found, tools));
                found.arguments.push_str(&typed);
            }
            self.text.clear();
            self.phase = Phase::BeforeKey;
        } else if streams {
            let may_close = |rest: &str| close.starts_with(rest.strip_prefix(padding).unwrap_or(rest));
            let starts = self.text.char_indices().map(|(start, _)| start);
            let held = starts.into_iter().find(|&start| may_close(&self.text[start..])).unwrap_or(self.text.len());
            escape(self.text.drain(..held).as_str(), &mut found.arguments);
        }
    }
}

fn is_string(branch: &Branch) -> bool {
    matches!(branch, Branch::Typed("string", _) | Branch::Literal(Value::String(_)))
}

/// The JSON for a value's text.
fn typed(text: &str, branches: &[Branch]) -> String {
    // Templates print these with Python's `str`, and the models have learned that.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let fits = |value: &Value, branch: &Branch| match branch {
        Branch::Literal(literal) => *literal == value,
        Branch::Typed("integer" | "number", _) => value.is_number(),
        Branch::Typed("boolean", _) => value.is_boolean(),
        Branch::Typed("null", _) => value.is_null(),
        Branch::Typed("array", _) => value.is_array(),
        Branch::Typed("object", _) => value.is_object(),
        Branch::Typed(..) => false,
        Branch::Any => !value.is_string(),
    };
    let is_json = serde_json::from_str(json).is_ok_and(|value: Value| {
        branches.iter().any(|branch| fits(&value, branch)) || !branches.iter().any(is_string)
    });
    if is_json { json.to_owned() } else { Value::from(text).to_string() }
}
