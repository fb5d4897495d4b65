//! Values as Python prints them.

use minijinja::Value;
use minijinja::value::ValueKind;

pub(crate) fn str(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            format!("[{}]", items().map(|item| repr(&item)).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Map => {
            let member = |key: Value| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", items().map(member).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Number if !value.is_integer() => value.clone().try_into().map_or_else(|_| value.to_string(), float),
        _ => value.to_string(),
    }
}

fn repr(value: &Value) -> String {
    let Some(text) = value.as_str() else { return str(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |character: char| match character {
        '\n' | '\r' | '\t' | '\\' => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        _ if character.is_control() => format!("\\x{:02x}", u32::from(character)),
        _ => character.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
pub(crate) fn float(float: f64) -> String {
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// How Python spells a value that is a word in JSON.
pub(crate) fn word(value: &serde_json::Value) -> Option<&'static str> {
    match value {
        serde_json::Value::Null => Some("None"),
        serde_json::Value::Bool(is_true) => Some(if *is_true { "True" } else { "False" }),
        _ => None,
    }
}

/// The other way round. Any other text stays as it is.
pub(crate) fn word_in_json(text: &str) -> &str {
    match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
}
