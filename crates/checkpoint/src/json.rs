//! JSON as Python writes it, which is how a checkpoint's settings are saved.

use serde_json::Value;

/// Python's names for numbers that JSON lacks.
const NOT_FINITE: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];

pub(crate) fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text)
}

/// `NaN` and `Infinity` become text, so that they harm only a reader who wants a number under their key.
pub fn parse_python_json(text: &[u8]) -> serde_json::Result<Value> {
    let (mut rest, mut is_in_string) = (without_byte_order_mark(text), false);
    let mut json = Vec::with_capacity(rest.len());
    while let [first, ..] = *rest {
        let may_be_word = !is_in_string && matches!(first, b'N' | b'I' | b'-');
        if may_be_word && let Some(word) = NOT_FINITE.into_iter().find(|word| rest.starts_with(word)) {
            json.extend([&b"\""[..], word, b"\""].concat());
            rest = &rest[word.len()..];
            continue;
        }
        is_in_string ^= first == b'"';
        let taken;
        (taken, rest) = rest.split_at(if first == b'\\' { rest.len().min(2) } else { 1 });
        json.extend_from_slice(taken);
    }
    serde_json::from_slice(&json)
}
