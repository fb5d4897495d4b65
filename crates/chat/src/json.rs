//! The `tojson` filter of transformers, which is Python's `json.dumps`. Models are trained on its exact spacing.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use crate::literal::MARK;
use crate::python;

const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
}

pub(crate) fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(MAX_INDENT)));
    let [item_separator, key_separator] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(separators) => separators.try_into().map_err(|_| invalid("separators must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style = Style { indent, item_separator, key_separator, ensure_ascii: flag("ensure_ascii")? };
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if flag("sort_keys")? {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut text = String::new();
    style.write(&json, 0, &mut text);
    Ok(text)
}

/// With the default options.
pub(crate) fn dumps(json: &Json) -> String {
    let style = Style { indent: None, item_separator: ", ".into(), key_separator: ": ".into(), ensure_ascii: false };
    let mut text = String::new();
    style.write(json, 0, &mut text);
    text
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

impl Style {
    fn write(&self, json: &Json, depth: usize, text: &mut String) {
        match json {
            Json::Array(items) => self.write_items(['[', ']'], items.iter().map(|item| (None, item)), depth, text),
            Json::Object(fields) => {
                self.write_items(['{', '}'], fields.iter().map(|(key, field)| (Some(key), field)), depth, text);
            }
            Json::String(string) => self.write_string(string, text),
            Json::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
                Some(float) => text.push_str(&python::float(float)),
                None => text.push_str(&number.to_string()),
            },
            Json::Null | Json::Bool(_) => text.push_str(&json.to_string()),
        }
    }

    fn write_items<'a>(
        &self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
        text: &mut String,
    ) {
        let count = items.len();
        text.push(open);
        for (index, (key, item)) in items.enumerate() {
            self.new_line(depth + 1, text);
            if let Some(key) = key {
                self.write_string(key, text);
                text.push_str(&self.key_separator);
            }
            self.write(item, depth + 1, text);
            if index + 1 < count { text.push_str(&self.item_separator) } else { self.new_line(depth, text) }
        }
        text.push(close);
    }

    fn new_line(&self, depth: usize, text: &mut String) {
        if let Some(indent) = &self.indent {
            text.push('\n');
            text.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, string: &str, text: &mut String) {
        for character in Json::from(string).to_string().chars() {
            if self.ensure_ascii && character > '~' && character != MARK {
                text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                text.push(character);
            }
        }
    }
}
