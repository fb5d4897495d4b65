//! A call written as tagged keys and values. Strings have no quotes, so the tool's schema tells their type.

use std::mem;

use serde_json::Value;

use super::call::{Found, MAX_HEAD_BYTES, Malformed};
use super::json::escape;
use crate::schema::{Budget, Parameter, Tool};
use crate::syntax::{Tags, is_name};

#[derive(Clone)]
pub(super) struct Pairs {
    tags: &'static Tags,
    closer: &'static str,
    phase: Phase,
    /// What has been read in this phase and not passed on.
    text: String,
    key: Option<String>,
    /// That of the key.
    parameter: Parameter,
    budget: Budget,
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
        Self { tags, closer, phase, text: String::new(), key: None, parameter: Parameter::any(), budget: Budget::new() }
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
                    self.feed_value(character, streams, found);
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

    fn start_value(&mut self, found: &mut Found, tools: &[Tool]) {
        let tool = tools.iter().find(|tool| Some(&tool.name) == found.name.as_ref());
        let parameter = tool.and_then(|tool| Parameter::read(tool, self.key.as_deref(), &self.budget).ok());
        self.parameter = parameter.unwrap_or_else(Parameter::any);
        let streams = self.parameter.is_string();
        found.arguments.extend(streams.then_some('"'));
        self.phase = Phase::Value { streams, at_start: true };
    }

    fn feed_value(&mut self, character: char, streams: bool, found: &mut Found) {
        let Tags { padding, value: [_, close], .. } = *self.tags;
        self.text.push(character);
        if let Some(value) = self.text.strip_suffix(close) {
            let value = value.strip_suffix(padding).unwrap_or(value);
            if streams {
                escape(value, &mut found.arguments);
                found.arguments.push('"');
            } else {
                let json = self.parameter.json(value).map_or_else(|| Value::from(value).to_string(), str::to_owned);
                found.arguments.push_str(&json);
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
