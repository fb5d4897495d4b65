//! Reads a pattern as JavaScript does, which is what JSON Schema prescribes. The flags, named groups and anchors of
//! Python and Rust are understood too, since pydantic passes them on.

use regex_syntax::hir::{Class, ClassUnicode, HirKind};

use super::{MAX_BYTES, Regex, class};

/// Each group nests llguidance's expression up to five levels deeper, and it takes 250.
const MAX_GROUP_DEPTH: usize = 40;
const MAX_COUNT: usize = 1 << 20;
/// Folding the case of much of Unicode is as much work as reading this many bytes.
const FOLDING_BYTES: usize = 4096;

pub(super) const TOO_LARGE: &str = "it is too large or intricate";
pub(super) const WORD: [(char, char); 4] = [('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')];
const LINE_END: [(char, char); 3] = [('\n', '\n'), ('\r', '\r'), ('\u{2028}', '\u{2029}')];
const BLANK: &str = "\t\n\x0b\x0c\r \u{a0}\u{1680}\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}\u{feff}";

pub(super) enum Pattern {
    /// A part without assertions.
    Plain(Regex),
    Sequence(Vec<Pattern>),
    Either(Vec<Pattern>),
    Repeat(Box<Pattern>, usize, usize),
    Start,
    End,
    /// With whether it must hold, or must not.
    WordBoundary(bool),
    Ahead(Box<Pattern>, bool),
}

#[derive(Clone, Copy, Default)]
struct Flags {
    any_case: bool,
    dot_is_any: bool,
}

struct Reader<'a> {
    rest: &'a str,
    flags: Flags,
    depth: usize,
    bytes: usize,
}

pub(super) fn parse(source: &str) -> Result<Pattern, String> {
    let mut reader = Reader { rest: source, flags: Flags::default(), depth: 0, bytes: 0 };
    let pattern = reader.options()?;
    if reader.rest.is_empty() { Ok(pattern) } else { Err("it has a `)` that closes nothing".into()) }
}

impl<'a> Reader<'a> {
    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Result<char, String> {
        let mut characters = self.rest.chars();
        let next = characters.next().ok_or("it ends within an escape, or a `[` is never closed")?;
        self.rest = characters.as_str();
        Ok(next)
    }

    /// The text before `end`, which is passed too.
    fn until(&mut self, end: &str) -> Result<&'a str, String> {
        let (text, rest) = self.rest.split_once(end).ok_or_else(|| format!("it lacks a `{end}`"))?;
        self.rest = rest;
        Ok(text)
    }

    fn count_bytes(&mut self, bytes: usize) -> Result<(), String> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES { Err(TOO_LARGE.into()) } else { Ok(()) }
    }

    fn options(&mut self) -> Result<Pattern, String> {
        let (mut plain, mut others) = (Vec::new(), Vec::new());
        loop {
            match self.sequence()? {
                Pattern::Plain(regex) => plain.push(regex),
                other => others.push(other),
            }
            self.count_bytes(1)?;
            if !self.take("|") {
                break;
            }
        }
        let plain = Pattern::Plain(Regex::either(plain));
        Ok(if others.is_empty() { plain } else { Pattern::Either(others.into_iter().chain([plain]).collect()) })
    }

    fn sequence(&mut self) -> Result<Pattern, String> {
        let (mut parts, mut run) = (Vec::new(), Vec::new());
        while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
            self.count_bytes(1)?;
            let atom = self.atom()?;
            match self.repeated(atom)? {
                Pattern::Plain(regex) => run.push(regex),
                other => parts.extend([Pattern::Plain(Regex::sequence(&std::mem::take(&mut run))), other]),
            }
        }
        let last = Pattern::Plain(Regex::sequence(&run));
        Ok(if parts.is_empty() { last } else { Pattern::Sequence(parts.into_iter().chain([last]).collect()) })
    }

    fn repeated(&mut self, atom: Pattern) -> Result<Pattern, String> {
        let Some((least, most)) = self.quantifier() else { return Ok(atom) };
        // A lazy quantifier matches the same texts.
        self.take("?");
        match (atom, most) {
            _ if least > most.unwrap_or(MAX_COUNT) || most > Some(MAX_COUNT) => Err("a count is out of range".into()),
            (Pattern::Plain(regex), _) => Ok(Pattern::Plain(regex.repeat(least, most))),
            (other, Some(most)) => Ok(Pattern::Repeat(other.into(), least, most)),
            (_, None) => Err("no grammar can follow an anchor or a lookahead within `*` or `+`".into()),
        }
    }

    fn quantifier(&mut self) -> Option<(usize, Option<usize>)> {
        let signs = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
        if let Some((_, counts)) = signs.into_iter().find(|(sign, _)| self.take(sign)) {
            return Some(counts);
        }
        // Any other brace stands for itself.
        let inside = self.rest.strip_prefix('{')?;
        let (counts, rest) = inside.split_at(inside.find(|next: char| !next.is_ascii_digit() && next != ',')?);
        let (least, most) = counts.split_once(',').unwrap_or((counts, counts));
        let counts = (least.parse().ok()?, (!most.is_empty()).then(|| most.parse()).transpose().ok()?);
        self.rest = rest.strip_prefix('}')?;
        Some(counts)
    }

    fn atom(&mut self) -> Result<Pattern, String> {
        let characters = match self.next()? {
            '^' => return Ok(Pattern::Start),
            '$' => return Ok(Pattern::End),
            '(' => return self.group(),
            '*' | '+' | '?' => return Err("it has a quantifier with nothing to repeat".into()),
            '\\' if self.take("A") => return Ok(Pattern::Start),
            '\\' if self.take("z") || self.take("Z") => return Ok(Pattern::End),
            '\\' if self.rest.starts_with(['b', 'B']) => return Ok(Pattern::WordBoundary(self.next()? == 'b')),
            '\\' => self.escape().and_then(|characters| self.folded(characters))?,
            '[' => self.brackets()?,
            '.' => negated(class(if self.flags.dot_is_any { &[] } else { &LINE_END }), true),
            other => self.folded(class(&[(other, other)]))?,
        };
        let regex = match single(&characters) {
            Some(character) => Regex::literal(&character.to_string()),
            None => Regex::one_of(&characters),
        };
        self.count_bytes(regex.escaped.len())?;
        Ok(Pattern::Plain(regex))
    }

    fn group(&mut self) -> Result<Pattern, String> {
        let (outer, mut ahead) = (self.flags, None);
        if self.take("?<=") || self.take("?<!") {
            return Err("no grammar can follow a lookbehind".into());
        } else if self.take("?<") || self.take("?P<") {
            self.until(">")?;
        } else if self.take("?") {
            loop {
                match self.next()? {
                    'i' => self.flags.any_case = true,
                    's' => self.flags.dot_is_any = true,
                    'u' => {}
                    // Its flags hold for the rest of the group around it.
                    ')' => return Ok(Pattern::Plain(Regex::literal(""))),
                    sign @ (':' | '=' | '!') => {
                        ahead = (sign != ':').then_some(sign == '=');
                        break;
                    }
                    other => return Err(format!("it has a group with `?{other}`, which is not supported")),
                }
            }
        }
        if self.depth == MAX_GROUP_DEPTH {
            return Err(TOO_LARGE.into());
        }
        self.depth += 1;
        let inner = self.options()?;
        (self.flags, self.depth) = (outer, self.depth - 1);
        match ahead {
            _ if !self.take(")") => Err("it has a `(` that is never closed".into()),
            Some(holds) => Ok(Pattern::Ahead(inner.into(), holds)),
            None => Ok(inner),
        }
    }

    fn brackets(&mut self) -> Result<ClassUnicode, String> {
        let (is_negated, mut ranges) = (self.take("^"), Vec::new());
        while !self.take("]") {
            let mut members = self.member()?;
            if let Some(first) = single(&members).filter(|_| !self.rest.starts_with("-]") && self.take("-")) {
                let last = self.member()?;
                match single(&last) {
                    Some(last) if last < first => return Err(format!("its range {first}-{last} runs backwards")),
                    Some(last) => members = class(&[(first, last)]),
                    None => members.union(&ClassUnicode::new(last.iter().chain(class(&[('-', '-')]).iter()).copied())),
                }
            }
            self.count_bytes(members.ranges().len())?;
            ranges.extend(members.iter().copied());
        }
        Ok(negated(self.folded(ClassUnicode::new(ranges))?, is_negated))
    }

    fn member(&mut self) -> Result<ClassUnicode, String> {
        let posix_name = |rest: &str| {
            rest.strip_prefix(':').is_some_and(|name| name.trim_start_matches(char::is_alphabetic).starts_with(":]"))
        };
        match self.next()? {
            '\\' => self.escape(),
            '[' if posix_name(self.rest) => named_class(&format!("[[{}]]", self.until("]")?)),
            other => Ok(class(&[(other, other)])),
        }
    }

    /// After its backslash.
    fn escape(&mut self) -> Result<ClassUnicode, String> {
        let letter = self.next()?;
        let of = |characters| Ok(negated(characters, letter.is_ascii_uppercase()));
        let character = match letter {
            'd' | 'D' => return of(class(&[('0', '9')])),
            'w' | 'W' => return of(class(&WORD)),
            's' | 'S' => {
                let blanks: Vec<_> = BLANK.chars().map(|one| (one, one)).chain([('\u{2000}', '\u{200a}')]).collect();
                return of(class(&blanks));
            }
            'p' | 'P' => {
                let name = if self.take("{") { self.until("}")?.to_owned() } else { self.next()?.into() };
                return of(named_class(&format!(r"\p{{{name}}}"))?);
            }
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'f' => '\x0c',
            'v' => '\x0b',
            'b' => '\x08',
            '0' if !self.rest.starts_with(|next: char| next.is_ascii_digit()) => '\0',
            'x' => self.code_point(2)?,
            'u' => self.code_point(4)?,
            'U' => self.code_point(8)?,
            '1'..='9' | 'k' => return Err("no grammar can follow a reference to an earlier group".into()),
            _ if letter.is_ascii_alphanumeric() => return Err(format!("its escape \\{letter} is not supported")),
            _ => letter,
        };
        Ok(class(&[(character, character)]))
    }

    fn code_point(&mut self, digits: usize) -> Result<char, String> {
        let mut code = self.hexadecimal(digits)?;
        if (0xD800..0xDC00).contains(&code) && self.take(r"\u") {
            code = 0x10000 + ((code - 0xD800) << 10) + (self.hexadecimal(4)? & 0x3FF);
        }
        char::from_u32(code).ok_or_else(|| format!("U+{code:X} is no character"))
    }

    fn hexadecimal(&mut self, digits: usize) -> Result<u32, String> {
        let text = match self.take("{") {
            true => self.until("}")?.to_owned(),
            false => (0..digits).map(|_| self.next()).collect::<Result<_, _>>()?,
        };
        u32::from_str_radix(&text, 16).map_err(|_| "an escape lacks its hexadecimal digits".into())
    }

    fn folded(&mut self, mut characters: ClassUnicode) -> Result<ClassUnicode, String> {
        if self.flags.any_case {
            self.count_bytes(if characters.is_ascii() || single(&characters).is_some() { 0 } else { FOLDING_BYTES })?;
            characters.case_fold_simple();
        }
        Ok(characters)
    }
}

fn single(characters: &ClassUnicode) -> Option<char> {
    match characters.ranges() {
        [range] if range.start() == range.end() => Some(range.start()),
        _ => None,
    }
}

fn negated(mut characters: ClassUnicode, is_negated: bool) -> ClassUnicode {
    if is_negated {
        characters.negate();
    }
    characters
}

fn named_class(source: &str) -> Result<ClassUnicode, String> {
    match regex_syntax::parse(source).map(|parsed| parsed.into_kind()) {
        Ok(HirKind::Class(Class::Unicode(characters))) => Ok(characters),
        _ => Err(format!("{source:.60} is no known class of characters")),
    }
}
