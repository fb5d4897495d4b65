//! Regular expressions in llguidance's dialect, each for a text as it is and as it stands in a JSON string.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use serde_json::Value;

const NO_MATCH: &str = "[a&&b]";

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Regex {
    pub raw: String,
    /// Every character has one spelling, so that different spellings are different strings.
    pub escaped: String,
    pub matches_empty: bool,
}

pub(crate) fn class(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

impl Regex {
    /// From a source that matches no empty text. If it can match what JSON escapes, it serves only raw text.
    pub(crate) fn new(source: &str) -> Self {
        let source = format!("(?:{})", source.replace('/', r"\x2F"));
        Self { raw: source.clone(), escaped: source, matches_empty: false }
    }

    pub(crate) fn nothing() -> Self {
        Self { raw: NO_MATCH.into(), escaped: NO_MATCH.into(), matches_empty: false }
    }

    pub(crate) fn is_nothing(&self) -> bool {
        self.raw == NO_MATCH
    }

    pub(crate) fn literal(text: &str) -> Self {
        let quoted = Value::from(text).to_string();
        Self { raw: spell(text), escaped: spell(&quoted[1..quoted.len() - 1]), matches_empty: text.is_empty() }
    }

    pub(crate) fn any_character() -> Self {
        let escaped = r#"(?:[^"\\\x00-\x1F]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))"#.into();
        Self { raw: "(?s:.)".into(), escaped, matches_empty: false }
    }

    pub(crate) fn one_of(characters: &ClassUnicode) -> Self {
        let (mut plain, mut special) = (characters.clone(), class(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]));
        plain.difference(&special);
        special.intersect(characters);
        let special = special.iter().flat_map(|range| range.start()..=range.end());
        let escapes: String = special.map(|one| format!("|{}", Self::literal(&one.to_string()).escaped)).collect();
        let escaped = if escapes.is_empty() { brackets(&plain) } else { format!("(?:{}{escapes})", brackets(&plain)) };
        Self { raw: brackets(characters), escaped, matches_empty: false }
    }

    pub(crate) fn sequence(parts: &[Self]) -> Self {
        match parts.iter().any(Self::is_nothing) {
            true => Self::nothing(),
            false => Self::joined(parts, "", parts.iter().all(|part| part.matches_empty)),
        }
    }

    pub(crate) fn either(options: impl IntoIterator<Item = Self>) -> Self {
        let options: Vec<_> = options.into_iter().filter(|option| !option.is_nothing()).collect();
        let joined = Self::joined(&options, "|", options.iter().any(|option| option.matches_empty));
        match options.len() {
            0 => Self::nothing(),
            1 => joined,
            _ => joined.grouped(""),
        }
    }

    pub(crate) fn repeat(self, least: usize, most: Option<usize>) -> Self {
        if self.is_nothing() {
            return if least == 0 { Self::literal("") } else { self };
        }
        let count = format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default());
        Self { matches_empty: self.matches_empty || least == 0, ..self.grouped(&count) }
    }

    fn grouped(&self, suffix: &str) -> Self {
        let [raw, escaped] = [&self.raw, &self.escaped].map(|source| format!("(?:{source}){suffix}"));
        Self { raw, escaped, matches_empty: self.matches_empty }
    }

    fn joined(parts: &[Self], separator: &str, matches_empty: bool) -> Self {
        let join = |source: fn(&Self) -> &str| parts.iter().map(source).collect::<Vec<_>>().join(separator);
        Self { raw: join(|part| &part.raw), escaped: join(|part| &part.escaped), matches_empty }
    }
}

fn spell(text: &str) -> String {
    let mut source = String::new();
    text.chars().for_each(|character| push(character, &mut source));
    source
}

fn push(character: char, source: &mut String) {
    if character == '/' || character.is_control() {
        source.push_str(&format!(r"\x{:02X}", u32::from(character)));
    } else {
        source.extend(regex_syntax::is_meta_character(character).then_some('\\').into_iter().chain([character]));
    }
}

fn brackets(characters: &ClassUnicode) -> String {
    if characters.ranges().is_empty() {
        return NO_MATCH.into();
    }
    let mut source = String::from('[');
    for range in characters.iter() {
        push(range.start(), &mut source);
        if range.end() > range.start() {
            source.push('-');
            push(range.end(), &mut source);
        }
    }
    source + "]"
}
