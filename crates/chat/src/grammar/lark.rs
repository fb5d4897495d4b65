//! Writes the rules of a grammar in llguidance's Lark syntax.

use serde_json::{Value, json};

use crate::Error;
use crate::syntax::Markup;

/// Any text.
pub(super) const ANYTHING: &str = "/(?s:.*)/";
/// More than the engine takes.
const MAX_BYTES: usize = 8 << 20;

pub(super) struct Lark<'a> {
    pub markup: &'a Markup,
    definitions: Vec<String>,
    bytes: usize,
}

impl<'a> Lark<'a> {
    pub(super) fn new(markup: &'a Markup) -> Self {
        Self { markup, definitions: Vec::new(), bytes: 0 }
    }

    /// Rules that each repeat a schema can grow with the square of its size.
    pub(super) fn check_size(&self) -> Result<(), Error> {
        if self.bytes <= MAX_BYTES {
            return Ok(());
        }
        Err(Error::Invalid { reason: "the tools' schemas make too large a grammar; send smaller ones".into() })
    }

    /// White space is bounded everywhere, or a model could write it for ever.
    pub(super) fn finish(self, start: &str) -> String {
        format!("start: {start}\ngap: /[ \\n]{{1,2}}/?\n{}\n", self.definitions.join("\n"))
    }

    /// Returns its name.
    pub(super) fn rule(&mut self, body: &str) -> String {
        self.define("rule", body)
    }

    fn define(&mut self, kind: &str, body: &str) -> String {
        let name = format!("{kind}_{}", self.definitions.len());
        self.bytes += body.len();
        self.definitions.push(format!("{name}: {body}"));
        name
    }

    /// Markup, in which a newline stands for a little white space or none.
    pub(super) fn loose(&self, text: &str) -> String {
        text.split('\n').map(|part| self.exact(part)).collect::<Vec<_>>().join(" gap ")
    }

    /// Markup, with its special tokens by id.
    pub(super) fn exact(&self, text: &str) -> String {
        let specials = self.markup.specials.iter().filter_map(|(special, id)| Some((text.find(special)?, special, id)));
        match specials.min() {
            Some((start, special, id)) => {
                format!("{} <[{id}]> {}", literal(&text[..start]), self.exact(&text[start + special.len()..]))
            }
            None => literal(text),
        }
    }

    /// A terminal for text that matches `pattern` and spells none of the markers.
    pub(super) fn text(&mut self, pattern: &str, markers: &[&str]) -> String {
        let spelled = markers.iter().filter(|marker| !self.markup.is_special(marker));
        let excluded = spelled.map(|marker| format!(" & ~({ANYTHING} {} {ANYTHING})", literal(marker)));
        let body = format!("{pattern}{}", excluded.collect::<String>());
        self.define("TEXT", &body)
    }

    /// A terminal's text, `padding` and then `marker`. The lexer never steps back, so they are one terminal.
    pub(super) fn until(&mut self, text: &str, padding: &str, marker: &str) -> String {
        match self.markup.is_special(marker) {
            true => format!("{} {}", self.define("TEXT", &format!("{text} {}", literal(padding))), self.exact(marker)),
            false => self.define("TEXT", &format!("{text} {}", literal(&[padding, marker].concat()))),
        }
    }

    pub(super) fn json(&mut self, mut schema: Value, style: Json) -> String {
        let mut options = match style {
            Json::Answer => json!({"whitespace_pattern": r" |\n[ \t]{0,24}"}),
            Json::Arguments => json!({
                "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
                // Agents' tools use keywords that no grammar can express, and must still be callable.
                "lenient": true, "coerce_one_of": true,
            }),
        };
        options["json_allow_general_unicode_escapes"] = true.into();
        if !schema.is_object() {
            schema = json!({"allOf": [schema]});
        }
        schema["x-guidance"] = options;
        self.rule(&format!("%json {schema}"))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Json {
    Answer,
    Arguments,
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub(super) fn any_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}
