//! Writes the rules of a grammar in llguidance's Lark syntax.

use std::collections::HashMap;

use serde_json::Value;

use crate::markup::Markup;
use crate::regular::{Operator, Regular};
use crate::schema::Count;

/// With room to spare for the names of 2,048 tools: the engine takes 4 MiB, and llguidance 65,535 symbols.
const MAX_BYTES: usize = 1 << 20;
const MAX_SYMBOLS: usize = 40_000;
/// llguidance writes a counted repetition with up to this many symbols for each bit of the count.
const SYMBOLS_PER_BIT: usize = 4;
/// An intersection or a difference is no symbol, but takes about as long to compile as this many.
const SYMBOLS_PER_OPERATION: usize = 3;

pub(super) struct Lark<'a> {
    pub markup: &'a Markup,
    definitions: Vec<String>,
    /// The index of each definition that can be used again, by its kind and body.
    known: HashMap<(Definition, String), usize>,
    size: Size,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Definition {
    Rule,
    /// Text that the lexer reads in one go. It takes the longest that it can, and never steps back.
    Terminal,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    definitions: usize,
    symbols: usize,
    bytes: usize,
}

/// How a text stands in the answer.
#[derive(Clone, Copy)]
pub(super) enum Spelling {
    Raw,
    InJsonString,
}

impl Definition {
    pub(super) fn name(self, index: usize) -> String {
        format!("{}{index}", if self == Self::Rule { 'r' } else { 'T' })
    }
}

impl<'a> Lark<'a> {
    pub(super) fn new(markup: &'a Markup) -> Self {
        Self { markup, definitions: Vec::new(), known: HashMap::new(), size: Size::default() }
    }

    pub(super) fn is_full(&self) -> bool {
        self.size.bytes > MAX_BYTES || self.size.symbols > MAX_SYMBOLS
    }

    pub(super) fn size(&self) -> Size {
        self.size
    }

    /// Forgets what was defined since it had this size.
    pub(super) fn shrink(&mut self, size: Size) {
        if size.definitions < self.definitions.len() {
            self.definitions.truncate(size.definitions);
            self.known.retain(|_, index| *index < size.definitions);
        }
        self.size = size;
    }

    /// White space is bounded everywhere, or a model could write it for ever.
    pub(super) fn finish(self, start: &str) -> String {
        format!("{}\nstart: {start}\ngap: /[ \\n]{{1,2}}/?\n", self.definitions.join("\n"))
    }

    /// The index for a definition that must be named before its body is known.
    pub(super) fn reserve(&mut self) -> usize {
        self.definitions.push(String::new());
        self.size.definitions += 1;
        self.definitions.len() - 1
    }

    /// `head` is its name, with any parameter.
    pub(super) fn fill(&mut self, index: usize, head: &str, body: &str) {
        self.definitions[index] = format!("{head}: {body}");
        self.size.bytes += self.definitions[index].len();
        self.size.symbols += usize::from(head.starts_with('r'));
    }

    /// Returns its name.
    pub(super) fn define(&mut self, kind: Definition, body: &str) -> String {
        let key = (kind, body.to_owned());
        if let Some(&index) = self.known.get(&key) {
            return kind.name(index);
        }
        let index = self.reserve();
        self.fill(index, &kind.name(index), body);
        self.known.insert(key, index);
        kind.name(index)
    }

    /// Each mention of a terminal is a symbol of its own, so one that is used often belongs in a rule.
    pub(super) fn rule(&mut self, body: &str) -> String {
        self.define(Definition::Rule, body)
    }

    /// None if there is no option.
    pub(super) fn either(&mut self, options: impl IntoIterator<Item = String>) -> Option<String> {
        let options: Vec<_> = options.into_iter().collect();
        match &options[..] {
            [] => None,
            [name] if name.starts_with('r') && !name.contains(' ') => Some(name.clone()),
            _ => Some(self.rule(&options.join(" | "))),
        }
    }

    pub(super) fn repeat(&mut self, kind: Definition, item: &str, count: Count) -> String {
        let (Count { least, most }, before) = (count, self.definitions.len());
        let name = match most {
            Some(0) => return literal(""),
            _ => self.define(
                kind,
                &format!("({item}){{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default()),
            ),
        };
        if kind == Definition::Rule && self.definitions.len() > before {
            self.size.symbols += SYMBOLS_PER_BIT * (most.unwrap_or(least) + 1).ilog2() as usize;
        }
        name
    }

    /// A part of a terminal, or a terminal.
    pub(super) fn texts(&mut self, texts: &Regular, spelling: Spelling) -> String {
        let joined = match (texts, spelling) {
            (Regular::Joined(joined), _) => joined,
            (Regular::Plain(regex), _) if regex.raw.is_empty() => return literal(""),
            (Regular::Plain(regex), Spelling::Raw) => return format!("/{}/", regex.raw),
            (Regular::Plain(regex), Spelling::InJsonString) => return format!("/{}/", regex.escaped),
        };
        let [first, second] = joined.operands.each_ref().map(|operand| self.texts(operand, spelling));
        let (sign, symbols) = match joined.operator {
            Operator::Then => (" ", 0),
            Operator::Or => (" | ", 0),
            Operator::And => (" & ", SYMBOLS_PER_OPERATION),
            Operator::Without => (" & ~", SYMBOLS_PER_OPERATION),
        };
        let before = self.definitions.len();
        let name = self.define(Definition::Terminal, &[&first, sign, &second].concat());
        self.size.symbols += symbols * (self.definitions.len() - before);
        name
    }

    /// Markup, in which white space with a line end stands for a little white space or none.
    pub(super) fn loose(&self, text: &str) -> String {
        if text.is_empty() { literal("") } else { self.terms(text).join(" ") }
    }

    /// The same, as its terminals and special tokens.
    pub(super) fn terms(&self, mut text: &str) -> Vec<String> {
        let mut terms = Vec::new();
        while let Some((line, rest)) = text.split_once('\n') {
            let (line, rest) = (line.trim_end(), rest.trim_start());
            let blank = text.len() - line.len() - rest.len();
            terms.extend(self.exact_terms(line));
            terms.push(if blank > 2 { format!(r"/[ \t\n]{{1,{blank}}}/?") } else { "gap".into() });
            text = rest;
        }
        terms.extend(self.exact_terms(text));
        terms
    }

    /// Markup, with its special tokens by id.
    pub(super) fn exact(&self, text: &str) -> String {
        if text.is_empty() { literal("") } else { self.exact_terms(text).join(" ") }
    }

    fn exact_terms(&self, mut text: &str) -> Vec<String> {
        let mut terms = Vec::new();
        while let Some((start, special, id)) = self.markup.first_special(text) {
            terms.extend((start > 0).then(|| literal(&text[..start])).into_iter().chain([format!("<[{id}]>")]));
            text = &text[start + special.len()..];
        }
        terms.extend((!text.is_empty()).then(|| literal(text)));
        terms
    }

    /// A terminal for those of the texts that spell none of the markers.
    pub(super) fn text(&mut self, texts: &Regular, markers: &[&str]) -> String {
        let is_spelled = |marker: &&&str| !marker.is_empty() && self.markup.first_special(marker).is_none();
        let spelled: Vec<_> = markers.iter().filter(is_spelled).collect();
        self.texts(&texts.without(&containing(&Regular::words(spelled))), Spelling::Raw)
    }

    /// A terminal's text, `padding` and then `marker`. The lexer never steps back, so up to the first special token
    /// they are one terminal.
    pub(super) fn until(&mut self, text: &str, padding: &str, marker: &str) -> String {
        let (spelled, rest) =
            marker.split_at(self.markup.first_special(marker).map_or(marker.len(), |(start, ..)| start));
        let terminal =
            self.define(Definition::Terminal, &format!("({text}) {}", literal(&[padding, spelled].concat())));
        format!("{terminal} {}", self.exact(rest))
    }
}

pub(super) fn containing(texts: &Regular) -> Regular {
    Regular::anything().then(&texts.then(&Regular::anything()))
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(super) fn any_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}
