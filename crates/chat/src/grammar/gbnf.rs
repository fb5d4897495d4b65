//! Reads GBNF, the notation for grammars of llama.cpp and xgrammar.
//!
//! GBNF has no lexer, and llguidance's never steps back. So a short grammar without recursion becomes one terminal,
//! and in any other each character is a terminal.

use std::collections::HashMap;

use regex_syntax::hir::ClassUnicode;

use super::lark::{Definition, Lark, Spelling, literal};
use crate::regular::{Regex, class};
use crate::schema::Count;

const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 100;
const MAX_COUNT: usize = 1 << 20;
const TOO_LARGE: &str = "it is too large";

enum Item<'a> {
    Text(String),
    OneOf(ClassUnicode),
    Rule(&'a str),
    Options(Vec<Vec<Item<'a>>>),
    Repeat(Box<Item<'a>>, Count),
}

struct Reader<'a> {
    rest: &'a str,
    /// The rules that the one being read mentions, each with the text after it.
    mentions: Vec<(&'a str, &'a str)>,
}

/// Returns the name of its root, or what is wrong.
pub(super) fn write(lark: &mut Lark, source: &str) -> Result<String, String> {
    if source.len() > MAX_BYTES {
        return Err(TOO_LARGE.into());
    }
    let at = |rest: &str, cause: &str| {
        format!("in line {}, {cause}", source[..source.len() - rest.len()].matches('\n').count() + 1)
    };
    let (mut reader, mut rules) =
        (Reader { rest: source.trim_start_matches('\u{feff}'), mentions: Vec::new() }, Vec::new());
    while !reader.skip_blanks().is_empty() {
        let start = reader.rest.len();
        let (name, item) = reader.rule().map_err(|cause| at(reader.rest, &cause))?;
        rules.push((name, item, std::mem::take(&mut reader.mentions), start - reader.rest.len()));
    }
    // As in llama.cpp, the last rule of a name stands.
    let positions: HashMap<&str, usize> = rules.iter().enumerate().map(|(position, rule)| (rule.0, position)).collect();
    let find = |&(name, rest): &(&str, &str)| {
        positions.get(name).copied().ok_or_else(|| at(rest, &format!("there is no rule `{name:.80}`")))
    };
    let uses = rules.iter().map(|rule| rule.2.iter().map(find).collect()).collect::<Result<Vec<Vec<_>>, _>>()?;
    let root = *positions.get("root").ok_or("it has no rule `root`")?;

    let kind = if fits_one_terminal(&uses, |rule| rules[rule].3) { Definition::Terminal } else { Definition::Rule };
    let indexes: Vec<_> = rules.iter().map(|_| lark.reserve()).collect();
    let name_of = |name: &str| kind.name(indexes[positions[name]]);
    for ((_, item, ..), &index) in rules.iter().zip(&indexes) {
        let body = translate(lark, item, kind, &name_of);
        lark.fill(index, &kind.name(index), &body);
    }
    if lark.is_full() { Err(TOO_LARGE.into()) } else { Ok(kind.name(indexes[root])) }
}

/// Whether no rule uses itself, and none grows long when the rules that it uses are written out in it.
fn fits_one_terminal(uses: &[Vec<usize>], lengths: impl Fn(usize) -> usize) -> bool {
    // A rule is taken once all its users are, and then it is known how often it is written out.
    let (mut users, mut copies, mut length) = (vec![0; uses.len()], vec![1_usize; uses.len()], 0_usize);
    uses.iter().flatten().for_each(|&used| users[used] += 1);
    let mut ready: Vec<_> = (0..uses.len()).filter(|&rule| users[rule] == 0).collect();
    while let Some(rule) = ready.pop() {
        length = length.saturating_add(copies[rule].saturating_mul(lengths(rule)));
        for &used in &uses[rule] {
            (users[used], copies[used]) = (users[used] - 1, copies[used].saturating_add(copies[rule]));
            ready.extend((users[used] == 0).then_some(used));
        }
    }
    users.iter().all(|&count| count == 0) && length <= 2 * MAX_BYTES
}

fn translate(lark: &mut Lark, item: &Item, kind: Definition, name_of: &impl Fn(&str) -> String) -> String {
    match item {
        _ if lark.is_full() => String::new(),
        Item::Text(text) if kind == Definition::Terminal || text.is_empty() => literal(text),
        Item::Text(text) => text.chars().map(|one| lark.rule(&literal(&one.to_string()))).collect::<Vec<_>>().join(" "),
        Item::OneOf(characters) => {
            let terminal = lark.texts(&Regex::one_of(characters).into(), Spelling::Raw);
            lark.define(kind, &terminal)
        }
        Item::Rule(name) => name_of(name),
        Item::Options(options) => {
            let sequence = |items: &Vec<Item>| match &items[..] {
                [] => literal(""),
                _ => items.iter().map(|item| translate(lark, item, kind, name_of)).collect::<Vec<_>>().join(" "),
            };
            let body = options.iter().map(sequence).collect::<Vec<_>>().join(" | ");
            lark.define(kind, &body)
        }
        Item::Repeat(inner, count) => {
            let inner = translate(lark, inner, kind, name_of);
            lark.repeat(kind, &inner, *count)
        }
    }
}

impl<'a> Reader<'a> {
    /// With comments. Returns the rest.
    fn skip_blanks(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|next| next != '\n' && next != '\r').trim_start();
        }
        self.rest
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take_after_blanks(&mut self, text: &str) -> bool {
        self.skip_blanks();
        self.take(text)
    }

    fn word(&mut self) -> &'a str {
        let start = self.skip_blanks();
        self.rest = start.trim_start_matches(|next: char| next.is_ascii_alphanumeric() || "-_".contains(next));
        &start[..start.len() - self.rest.len()]
    }

    fn rule(&mut self) -> Result<(&'a str, Item<'a>), String> {
        let name = self.word();
        if name.is_empty() || !self.take_after_blanks("::=") {
            return Err(format!("a rule such as `name ::= ...` must stand before `{:.20}`", self.rest));
        }
        Ok((name, self.options(0)?))
    }

    fn options(&mut self, depth: usize) -> Result<Item<'a>, String> {
        let mut options = Vec::new();
        while options.is_empty() || self.take_after_blanks("|") {
            let mut items = Vec::new();
            while let Some(mut item) = self.item(depth)? {
                let mut depth = depth;
                while let Some(count) = self.count()? {
                    (item, depth) = (Item::Repeat(item.into(), count), deeper(depth)?);
                }
                items.push(item);
            }
            options.push(items);
        }
        Ok(Item::Options(options))
    }

    /// None at the end of a sequence.
    fn item(&mut self, depth: usize) -> Result<Option<Item<'a>>, String> {
        let (start, name) = (self.skip_blanks(), self.word());
        if !name.is_empty() {
            let after = self.rest;
            if self.take_after_blanks("::=") {
                self.rest = start;
                return Ok(None);
            }
            self.mentions.push((name, after));
            return Ok(Some(Item::Rule(name)));
        }
        Ok(Some(if self.take("\"") {
            let mut text = String::new();
            while !self.take("\"") {
                text.push(self.character()?);
            }
            Item::Text(text)
        } else if self.take("[") {
            Item::OneOf(self.brackets()?)
        } else if self.take(".") {
            Item::OneOf(class(&[('\0', char::MAX)]))
        } else if self.take("(") {
            let inner = self.options(deeper(depth)?)?;
            self.take_after_blanks(")").then_some(inner).ok_or("a `(` is never closed")?
        } else if start.starts_with(['<', '!']) {
            return Err("a token such as <[5]> is not supported; write its text in quotes".into());
        } else {
            return Ok(None);
        }))
    }

    fn brackets(&mut self) -> Result<ClassUnicode, String> {
        let (is_negated, mut ranges) = (self.take("^"), Vec::new());
        while !self.take("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.take("-");
            ranges.push((first, if is_range { self.character()? } else { first }));
        }
        let mut characters = class(&ranges);
        if is_negated {
            characters.negate();
        }
        if characters.ranges().is_empty() { Err("no character fits the brackets".into()) } else { Ok(characters) }
    }

    fn count(&mut self) -> Result<Option<Count>, String> {
        let signs = [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))];
        if let Some((_, least, most)) = signs.into_iter().find(|(sign, ..)| self.take_after_blanks(sign)) {
            return Ok(Some(Count { least, most }));
        }
        if !self.take("{") {
            return Ok(None);
        }
        let first = self.word();
        let last = if self.take_after_blanks(",") { self.word() } else { first };
        let number = |digits: &str| digits.parse().ok().filter(|count| *count <= MAX_COUNT);
        let most = if last.is_empty() { Some(None) } else { number(last).map(Some) };
        let count = number(first).zip(most).map(|(least, most)| Count { least, most });
        let count = count.filter(|count| count.is_possible() && self.take_after_blanks("}"));
        count.map(Some).ok_or_else(|| format!("a count must be {{2}}, {{2,}} or {{2,5}}, and at most {MAX_COUNT}"))
    }

    fn character(&mut self) -> Result<char, String> {
        let is_escaped = self.take("\\");
        let mut characters = self.rest.chars();
        let first = characters.next().ok_or("a quote or a `[` is never closed")?;
        self.rest = characters.as_str();
        let digits = match first {
            _ if !is_escaped => return Ok(first),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ if first.is_ascii_punctuation() => return Ok(first),
            _ => return Err(format!("the escape \\{first} is not known")),
        };
        let (code, rest) = self.rest.split_at_checked(digits).unwrap_or_default();
        let character = u32::from_str_radix(code, 16).ok().and_then(char::from_u32);
        let character =
            character.ok_or_else(|| format!("\\{first} needs {digits} hexadecimal digits of a character"))?;
        self.rest = rest;
        Ok(character)
    }
}

fn deeper(depth: usize) -> Result<usize, String> {
    if depth < MAX_DEPTH { Ok(depth + 1) } else { Err(format!("it nests more than {MAX_DEPTH} deep")) }
}
