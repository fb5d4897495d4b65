//! Checks one JSON object as its characters come.

use serde_json::Value;

use super::call::Malformed;

/// Below the depth that common JSON libraries refuse.
pub(super) const MAX_DEPTH: usize = 100;

#[derive(Clone, Default)]
pub(super) struct Json {
    /// The closing bracket of each open array and object.
    closers: Vec<char>,
    next: Next,
    /// A number, word or escape that has begun.
    partial: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Next {
    #[default]
    Object,
    Value {
        or_close: bool,
    },
    Key {
        or_close: bool,
    },
    Colon,
    Comma,
    String {
        is_key: bool,
    },
    Scalar,
}

impl Json {
    pub(super) fn depth(&self) -> usize {
        self.closers.len()
    }

    pub(super) fn wants_key(&self) -> bool {
        matches!(self.next, Next::Key { .. })
    }

    pub(super) fn in_string(&self) -> bool {
        matches!(self.next, Next::String { .. })
    }

    /// Adds the character to `text`. Models put bare line ends and tabs in strings, and these are escaped.
    pub(super) fn feed(&mut self, character: char, text: &mut String) -> Result<(), Malformed> {
        if let Next::String { is_key } = self.next {
            return self.feed_string(character, is_key, text);
        }
        let is_scalar = character.is_ascii_alphanumeric() || "+-.".contains(character);
        if self.next == Next::Scalar && !is_scalar {
            serde_json::from_str::<Value>(&self.partial).map_err(|_| Malformed)?;
            self.partial.clear();
            self.next = Next::Comma;
        }
        self.next = match (self.next, character) {
            (next, ' ' | '\n' | '\r' | '\t') => next,
            (Next::Object | Next::Value { .. }, '{') => self.open('}', Next::Key { or_close: true })?,
            (Next::Value { .. }, '[') => self.open(']', Next::Value { or_close: true })?,
            (Next::Value { .. }, '"') => Next::String { is_key: false },
            (Next::Key { .. }, '"') => Next::String { is_key: true },
            (Next::Value { .. } | Next::Scalar, _) if is_scalar => {
                self.partial.push(character);
                Next::Scalar
            }
            (Next::Colon, ':') => Next::Value { or_close: false },
            (Next::Comma, ',') if self.closers.last() == Some(&'}') => Next::Key { or_close: false },
            (Next::Comma, ',') => Next::Value { or_close: false },
            (Next::Comma | Next::Key { or_close: true } | Next::Value { or_close: true }, _)
                if self.closers.last() == Some(&character) =>
            {
                self.closers.pop();
                Next::Comma
            }
            _ => return Err(Malformed),
        };
        text.push(character);
        Ok(())
    }

    fn open(&mut self, closer: char, next: Next) -> Result<Next, Malformed> {
        self.closers.push(closer);
        if self.depth() > MAX_DEPTH { Err(Malformed) } else { Ok(next) }
    }

    fn feed_string(&mut self, character: char, is_key: bool, text: &mut String) -> Result<(), Malformed> {
        if character == '\\' || !self.partial.is_empty() {
            self.partial.push(character);
            let length = match self.partial.as_bytes() {
                [_, b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
                [_, b'u', ..] => 6,
                _ => 2,
            };
            if self.partial.len() >= length {
                serde_json::from_str::<String>(&format!("\"{}\"", self.partial)).map_err(|_| Malformed)?;
                text.extend(self.partial.drain(..));
            }
        } else if character < ' ' {
            escape(character.encode_utf8(&mut [0; 4]), text);
        } else {
            text.push(character);
            if character == '"' {
                self.next = if is_key { Next::Colon } else { Next::Comma };
            }
        }
        Ok(())
    }
}

/// Adds `plain` to `text` as the inside of a JSON string.
pub(super) fn escape(plain: &str, text: &mut String) {
    let quoted = Value::from(plain).to_string();
    text.push_str(&quoted[1..quoted.len() - 1]);
}
