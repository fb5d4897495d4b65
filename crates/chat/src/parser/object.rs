//! A call written as `{"name": "f", "arguments": {}}`, with its members in any order.

use std::mem;

use serde_json::{Map, Value};

use super::call::{Found, Malformed};
use super::json::Json;
use crate::syntax::Envelope;

#[derive(Clone, Default)]
pub(super) struct Object {
    name_key: String,
    arguments_key: String,
    json: Json,
    key: String,
    /// The key or value being read.
    text: String,
    in_arguments: bool,
    has_arguments: bool,
    /// Whether it has a member that no call has.
    has_others: bool,
}

impl Object {
    pub(super) fn new(envelope: &Envelope) -> Self {
        Self { name_key: envelope.name_key.clone(), arguments_key: envelope.arguments_key.clone(), ..Self::default() }
    }

    /// Whether the character ends the object.
    pub(super) fn feed(
        &mut self,
        character: char,
        found: &mut Found,
        accepts: impl Fn(&str) -> bool,
    ) -> Result<bool, Malformed> {
        if self.json.depth() == 0 {
            if !character.is_whitespace() && character != '[' {
                self.json.feed(character, &mut String::new())?;
            }
            return Ok(false);
        }
        let at_top = self.json.depth() == 1 && !self.json.in_string();
        self.in_arguments |= at_top && character == '{' && self.wants_arguments();
        if self.in_arguments {
            self.json.feed(character, &mut found.arguments)?;
            self.in_arguments = self.json.depth() > 1;
            self.has_arguments = !self.in_arguments;
        } else if at_top && matches!(character, ':' | ',' | '}') {
            self.json.feed(character, &mut String::new())?;
            let text = mem::take(&mut self.text);
            match character {
                ':' => self.key = serde_json::from_str(&text).map_err(|_| Malformed)?,
                _ => self.end_member(&text, found, accepts)?,
            }
        } else {
            self.json.feed(character, &mut self.text)?;
        }
        let ended = self.json.depth() == 0;
        if ended && !self.has_arguments && !self.has_others {
            found.arguments.push_str("{}");
            self.has_arguments = true;
        }
        found.complete = self.has_arguments && found.name.is_some();
        if ended && !found.complete { Err(Malformed) } else { Ok(ended) }
    }

    fn wants_arguments(&self) -> bool {
        !self.has_arguments && [&self.arguments_key, "arguments", "parameters"].contains(&&*self.key)
    }

    fn end_member(&mut self, text: &str, found: &mut Found, accepts: impl Fn(&str) -> bool) -> Result<(), Malformed> {
        let string = || serde_json::from_str::<Option<String>>(text).map_err(|_| Malformed);
        if (self.key == self.name_key || self.key == "name") && found.name.is_none() {
            found.name = Some(string()?.filter(|name| accepts(name)).ok_or(Malformed)?);
        } else if self.wants_arguments() {
            // Some models write the arguments as a string of JSON, as OpenAI's API does.
            let arguments = string()?.filter(|text| !text.is_empty()).unwrap_or_else(|| "{}".into());
            serde_json::from_str::<Map<String, Value>>(&arguments).map_err(|_| Malformed)?;
            found.arguments.push_str(&arguments);
            self.has_arguments = true;
        } else {
            self.has_others |= !matches!(self.key.as_str(), "id" | "tool_call_id" | "type");
        }
        Ok(())
    }
}
