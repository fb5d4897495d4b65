//! Sets of texts: regular expressions, and their intersections and differences, which llguidance's lexer can follow.

mod assertions;
mod lark;
mod pattern;
mod regex;

use std::rc::Rc;

use llguidance::derivre::{self, RegexAst, RegexBuilder};

pub use self::lark::LarkPatterns;
pub(crate) use self::regex::{Regex, class};

/// Of the expression when it is written out. They bound the recursion and the work on it.
const MAX_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 100;
/// derivre's measure of work, for finding out whether a set is empty.
pub(crate) const MAX_FUEL: u64 = 500_000;

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Regular {
    Plain(Rc<Regex>),
    Joined(Rc<Joined>),
}

#[derive(PartialEq, Eq)]
pub(crate) struct Joined {
    pub operator: Operator,
    pub operands: [Regular; 2],
    bytes: usize,
    depth: usize,
    matches_empty: bool,
    may_be_nothing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operator {
    Then,
    Or,
    And,
    Without,
}

impl From<Regex> for Regular {
    fn from(regex: Regex) -> Self {
        Self::Plain(regex.into())
    }
}

impl Regular {
    /// The texts in which a JSON schema's pattern is found, or why that cannot be said.
    pub(crate) fn containing(pattern: &str) -> Result<Self, String> {
        assertions::resolve(&pattern::parse(pattern)?, true)
    }

    /// The texts that match from their start to their end.
    pub(crate) fn matching(pattern: &str) -> Result<Self, String> {
        assertions::resolve(&pattern::parse(pattern)?, false)
    }

    /// See [`Regex::new`].
    pub(crate) fn new(source: &str) -> Self {
        Regex::new(source).into()
    }

    pub(crate) fn nothing() -> Self {
        Regex::nothing().into()
    }

    pub(crate) fn anything() -> Self {
        Self::of_length(0, None)
    }

    pub(crate) fn of_length(least: usize, most: Option<usize>) -> Self {
        Regex::any_character().repeat(least, most).into()
    }

    pub(crate) fn literal(text: &str) -> Self {
        Regex::literal(text).into()
    }

    pub(crate) fn words(words: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Regex::either(words.into_iter().map(|word| Regex::literal(word.as_ref()))).into()
    }

    pub(crate) fn then(&self, other: &Self) -> Self {
        match (self.is_nothing() || other.is_empty_text(), other.is_nothing() || self.is_empty_text()) {
            (true, _) => self.clone(),
            (_, true) => other.clone(),
            _ => self.join(Operator::Then, other, self.matches_empty() && other.matches_empty()),
        }
    }

    pub(crate) fn or(&self, other: &Self) -> Self {
        match (other.is_nothing() || self == other, self.is_nothing()) {
            (true, _) => self.clone(),
            (_, true) => other.clone(),
            _ => self.join(Operator::Or, other, self.matches_empty() || other.matches_empty()),
        }
    }

    pub(crate) fn and(&self, other: &Self) -> Self {
        match (self.is_nothing() || other.is_anything(), other.is_nothing() || self.is_anything()) {
            (true, _) => self.clone(),
            (_, true) => other.clone(),
            _ => self.join(Operator::And, other, self.matches_empty() && other.matches_empty()),
        }
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        match self.is_nothing() || other.is_nothing() {
            true => self.clone(),
            false => self.join(Operator::Without, other, self.matches_empty() && !other.matches_empty()),
        }
    }

    fn join(&self, operator: Operator, other: &Self, matches_empty: bool) -> Self {
        Self::Joined(Rc::new(Joined {
            operator,
            operands: [self.clone(), other.clone()],
            bytes: self.bytes().saturating_add(other.bytes()),
            depth: self.depth().max(other.depth()) + 1,
            matches_empty,
            may_be_nothing: matches!(operator, Operator::And | Operator::Without)
                || self.may_be_nothing()
                || other.may_be_nothing(),
        }))
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Plain(regex) => regex.escaped.len() + 1,
            Self::Joined(joined) => joined.bytes,
        }
    }

    fn depth(&self) -> usize {
        if let Self::Joined(joined) = self { joined.depth } else { 0 }
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.bytes() > MAX_BYTES || self.depth() > MAX_DEPTH
    }

    fn matches_empty(&self) -> bool {
        match self {
            Self::Plain(regex) => regex.matches_empty,
            Self::Joined(joined) => joined.matches_empty,
        }
    }

    /// Whether only [`Self::automaton`] can tell if any text is in it.
    pub(crate) fn may_be_nothing(&self) -> bool {
        matches!(self, Self::Joined(joined) if joined.may_be_nothing)
    }

    /// Whether it plainly has no text.
    pub(crate) fn is_nothing(&self) -> bool {
        matches!(self, Self::Plain(regex) if regex.is_nothing())
    }

    fn is_empty_text(&self) -> bool {
        matches!(self, Self::Plain(regex) if regex.raw.is_empty())
    }

    pub(crate) fn is_anything(&self) -> bool {
        matches!(self, Self::Plain(regex) if regex.raw == "(?:(?s:.)){0,}")
    }

    /// For raw text. None if that takes too much work.
    pub(crate) fn automaton(&self) -> Option<derivre::Regex> {
        let mut builder = RegexBuilder::new();
        let expression = (!self.is_too_large()).then(|| builder.mk(&self.tree()))?.ok()?;
        builder.into_regex_limited(expression, MAX_FUEL).ok()
    }

    fn tree(&self) -> RegexAst {
        let joined = match self {
            Self::Plain(regex) => return RegexAst::Regex(regex.raw.clone()),
            Self::Joined(joined) => joined,
        };
        let [first, second] = joined.operands.each_ref().map(Self::tree);
        match joined.operator {
            Operator::Then => RegexAst::Concat(vec![first, second]),
            Operator::Or => RegexAst::Or(vec![first, second]),
            Operator::And => RegexAst::And(vec![first, second]),
            Operator::Without => RegexAst::And(vec![first, RegexAst::Not(second.into())]),
        }
    }
}
