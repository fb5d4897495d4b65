//! The parts of a message as text, in any dialect. What a model cannot read becomes a note to it, since an agent
//! resends its whole history and could never get past a refusal.

use crate::ApiError;
use crate::fields::Field;
use serde_json::{Map, Value};

/// They tie an item to others or to a vendor's servers, and tell a model nothing.
const BOOKKEEPING: [&str; 6] = ["type", "id", "call_id", "cache_control", "signature", "fingerprint"];
/// The shortest of OpenAI's encrypted texts has this many characters.
const MIN_BLOB_BYTES: usize = 100;

#[derive(Default)]
pub(crate) struct Content {
    lines: Vec<String>,
    /// Why the first part that became a note could not be read.
    pub unread: Option<ApiError>,
}

impl Content {
    /// A string, or a list of parts.
    pub fn read(field: &Field) -> Self {
        let mut content = Self::default();
        content.add_all(field);
        content
    }

    /// Each part is on a line of its own.
    pub fn text(&self) -> String {
        self.lines.join("\n")
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn push(&mut self, text: impl Into<String>) {
        self.lines.push(text.into());
    }

    pub fn omit(&mut self, what: &str, reason: impl FnOnce() -> ApiError) {
        self.push(omitted(what));
        self.unread.get_or_insert_with(|| reason().about_medium(what));
    }

    fn add_all(&mut self, parts: &Field) {
        parts.one_or_more().iter().for_each(|part| self.add(part));
    }

    pub fn add(&mut self, part: &Field) {
        let (kind, source) = (part.kind(), &part.value["source"]);
        let texts = [part.value, &part.value["text"], &part.value["refusal"]];
        if let Some(text) = texts.into_iter().find_map(Value::as_str) {
            return self.push(text);
        }
        let unsupported = || part.unsupported_kind("text");
        match (kind, source["type"].as_str().unwrap_or_default()) {
            _ if !part.is_set() => {}
            // Codex labels what one agent tells another so, also where nobody has encrypted it.
            ("encrypted_content", _) => match part.value[kind].as_str().filter(|text| !is_blob(text)) {
                Some(text) => self.push(text),
                None => self.omit("encrypted text", unsupported),
            },
            ("document", "text" | "content") | ("search_result", _) => {
                let headings = [&part.value["title"], source, &part.value["context"]];
                headings.into_iter().filter_map(Value::as_str).for_each(|heading| self.push(heading));
                let source = part.get("source");
                self.add_all(&part.get("content").or(source.get("content")).or(source.get("data")));
            }
            ("document", _) => {
                self.omit("document", || part.get("source").unsupported_kind("a document of plain text"))
            }
            ("", _) => {
                self.push(part.value.to_string());
                self.unread.get_or_insert_with(|| part.invalid("must be a string, or a part with a type"));
            }
            _ => match ["image", "screenshot", "audio", "video", "file"].into_iter().find(|word| kind.contains(word)) {
                Some(medium) => self.omit(medium, unsupported),
                None => {
                    self.push(describe(part));
                    self.unread.get_or_insert_with(unsupported);
                }
            },
        }
    }
}

fn omitted(what: &str) -> String {
    format!("[{what} omitted: this model reads only plain text]")
}

/// An item or part of a type that no template knows.
pub(crate) fn describe(item: &Field) -> String {
    match readable_fields(item) {
        fields if fields.is_empty() => omitted(item.kind()),
        fields => format!("[{}: {}]", item.kind(), Value::from(fields)),
    }
}

pub(crate) fn readable_fields(item: &Field) -> Map<String, Value> {
    let fields = item.value.as_object().into_iter().flatten();
    fields.filter(|(name, _)| !BOOKKEEPING.contains(&name.as_str())).filter_map(readable_field).collect()
}

fn readable_field((name, value): (&String, &Value)) -> Option<(String, Value)> {
    readable(value).filter(|_| !name.starts_with("encrypted_")).map(|value| (name.clone(), value))
}

fn readable(value: &Value) -> Option<Value> {
    match value {
        Value::Null => None,
        Value::String(text) if is_blob(text) => None,
        Value::Array(items) => Some(items.iter().filter_map(readable).collect()),
        Value::Object(fields) => Some(fields.iter().filter_map(readable_field).collect()),
        _ => Some(value.clone()),
    }
}

/// Base64, which would fill the context and mean nothing.
fn is_blob(text: &str) -> bool {
    let data = text.strip_prefix("data:").and_then(|url| url.split_once(";base64,")).map_or(text, |(_, data)| data);
    data.len() >= MIN_BLOB_BYTES && data.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_=".contains(&byte))
}
