//! A JSON schema as the forms that its values may have, for a grammar to follow.
//!
//! llguidance's own reader of schemas cannot serve: it has no lookaheads, takes no bounds beyond 2^63, cannot write
//! a string without quotes, and does not say where a schema fails.

mod builder;
mod exclusive;
mod formats;
mod numbers;
mod objects;
mod parameter;
mod possible;
mod reader;
mod strings;

use std::cell::Cell;

use llguidance::derivre;
use serde_json::Value;

pub(crate) use self::numbers::{ANY_NUMBER, Numbers};
pub(crate) use self::parameter::{Parameter, Step};
pub(crate) use self::reader::Kind;
use crate::Error;
use crate::regular::{MAX_FUEL, Regular};

/// The shape that allows every value.
pub(crate) const ANY: usize = 0;
/// A step takes about a microsecond.
const MAX_STEPS: usize = 600_000;
const FUEL_PER_STEP: u64 = 10;
const BYTES_PER_STEP: usize = 8;

#[derive(Clone)]
pub(crate) struct Tool {
    pub name: String,
    pub parameters: Value,
    /// Whether the client was promised that every call fits the parameters.
    pub strict: bool,
    /// Whether calls are held to a grammar even if nothing else asks for one.
    pub needs_grammar: bool,
}

/// Every form in it can be written to its end.
pub(crate) struct Schema<'a> {
    /// A value has a shape if it has one of its forms.
    pub shapes: Vec<Vec<Form<'a>>>,
    pub root: Shapes,
}

/// The indexes of the shapes that a value may have.
pub(crate) type Shapes = Vec<usize>;

pub(crate) enum Form<'a> {
    Literals(Vec<&'a Value>),
    /// Any string of such a length.
    Text(Count),
    Matching(Regular),
    Number(Numbers),
    Array(Array<'a>),
    Object(Object<'a>),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Count {
    pub least: usize,
    pub most: Option<usize>,
}

pub(crate) struct Array<'a> {
    pub first: Vec<Shapes>,
    pub rest: Shapes,
    pub count: Count,
    /// The schema that has `uniqueItems`.
    unique: Option<&'a Value>,
    /// All that its items may be, if each may come only once.
    pub distinct: Option<Vec<&'a Value>>,
}

pub(crate) struct Object<'a> {
    pub members: Vec<Member<'a>>,
    /// Keys that are not listed, with their values. No key is in two of the sets.
    pub others: Vec<(Regular, Shapes)>,
    pub count: Count,
    /// Whether the schema itself forbids other keys, rather than that none are generated.
    is_closed: bool,
}

pub(crate) struct Member<'a> {
    pub key: &'a str,
    pub value: Shapes,
    pub is_required: bool,
    schema: Option<&'a Value>,
}

/// Why a schema cannot be enforced.
pub(crate) struct Flaw {
    /// A JSON pointer.
    place: String,
    cause: String,
}

/// The work that is left for the schemas of one request, since a few lines of `anyOf` can have a billion shapes.
#[derive(Clone)]
pub(crate) struct Budget(Cell<usize>);

impl Flaw {
    pub(crate) fn whole(cause: &str) -> Self {
        Self { place: "#".into(), cause: cause.into() }
    }

    pub(crate) fn too_large() -> Self {
        Self::whole("it is too large or intricate for a grammar, together with the request's other schemas")
    }

    pub(crate) fn refusal(self, owner: &str, advice: &str) -> Error {
        let Self { place, cause } = self;
        Error::Invalid {
            reason: format!("the schema of {owner} cannot be enforced at {place}: {cause}; change it{advice}"),
        }
    }
}

impl Count {
    pub(crate) fn is_possible(self) -> bool {
        self.allows(self.least)
    }

    /// Whether this many are not too many.
    pub(crate) fn allows(self, count: usize) -> bool {
        self.most.is_none_or(|most| count <= most)
    }

    fn at_most(self, most: usize) -> Self {
        Self { most: Some(self.most.map_or(most, |own| own.min(most))), ..self }
    }
}

impl Budget {
    pub(crate) fn new() -> Self {
        Self(MAX_STEPS.into())
    }

    pub(crate) fn spend(&self, steps: usize) -> Result<(), Flaw> {
        let left = self.0.get().checked_sub(steps);
        self.0.set(left.unwrap_or(0));
        left.map(drop).ok_or_else(Flaw::too_large)
    }

    /// None if it is too intricate.
    fn automaton(&self, texts: &Regular) -> Result<Option<derivre::Regex>, Flaw> {
        self.spend(texts.bytes() / BYTES_PER_STEP)?;
        let automaton = texts.automaton();
        self.spend((automaton.as_ref().map_or(MAX_FUEL, derivre::Regex::cost) / FUEL_PER_STEP) as usize)?;
        Ok(automaton)
    }

    /// Whether any text is among them. None if they are too intricate to tell.
    pub(crate) fn has_any(&self, texts: &Regular) -> Result<Option<bool>, Flaw> {
        if !texts.may_be_nothing() && !texts.is_too_large() {
            return Ok(Some(!texts.is_nothing()));
        }
        Ok(self.automaton(texts)?.map(|mut automaton| !automaton.always_empty()))
    }

    fn matches(&self, automaton: &mut derivre::Regex, text: &str) -> Result<bool, Flaw> {
        let mut state = automaton.initial_state();
        for byte in text.bytes() {
            let before = automaton.cost();
            state = automaton.transition(state, byte);
            self.spend(((automaton.cost() - before) / FUEL_PER_STEP) as usize)?;
        }
        self.spend(1 + text.len() / BYTES_PER_STEP)?;
        Ok(automaton.is_accepting(state))
    }
}
