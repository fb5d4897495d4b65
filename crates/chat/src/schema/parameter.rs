//! How a parameter's text is read in the syntaxes whose strings have no quotes. The parser goes by this, and grammars
//! allow no string that it would take for something else.

use serde_json::{Map, Value};

use super::reader::{Kind, Reader};
use super::{Budget, Flaw, Tool};
use crate::python;

/// From an object or a list to a value in it.
#[derive(Clone, PartialEq)]
pub(crate) enum Step {
    Key(String),
    /// Any of those that the schema does not list.
    OtherKey,
    Item(usize),
}

#[derive(Clone, Default)]
pub(crate) struct Parameter {
    kinds: Vec<Kind>,
    /// What it may be besides, other than strings.
    literals: Vec<Value>,
}

impl Parameter {
    pub(crate) fn read(tool: &Tool, path: &[Step], budget: &Budget) -> Result<Self, Flaw> {
        let (reader, mut parameter) = (Reader::new(&tool.parameters, false, budget), Self::default());
        let mut shapes = reader.shapes(&[&tool.parameters])?;
        for step in path {
            for outer in std::mem::take(&mut shapes) {
                for schemas in within(&outer.parts, step) {
                    shapes.extend(reader.shapes(&schemas)?);
                }
            }
        }
        for shape in shapes {
            parameter.add(reader.kinds(&shape.parts)?, reader.literals(&shape.parts)?.first().copied());
        }
        Ok(if parameter.kinds.is_empty() && parameter.literals.is_empty() { Self::any() } else { parameter })
    }

    pub(crate) fn any() -> Self {
        Self { kinds: Kind::ALL.into(), literals: Vec::new() }
    }

    fn add(&mut self, mut kinds: Vec<Kind>, literals: Option<&[Value]>) {
        if let Some(literals) = literals {
            self.literals.extend(literals.iter().filter(|value| !value.is_string()).cloned());
            kinds.retain(|kind| *kind == Kind::String && literals.iter().any(Value::is_string));
        }
        kinds.retain(|kind| !self.kinds.contains(kind));
        self.kinds.extend(kinds);
    }

    pub(crate) fn may_be(&self, kind: Kind) -> bool {
        self.kinds.contains(&kind) || self.literals.iter().any(|value| Kind::of(value) == kind)
    }

    pub(crate) fn is_string(&self) -> bool {
        self.kinds == [Kind::String] && self.literals.is_empty()
    }

    /// Where lists and objects are tags, the one of the two that an empty text stands for.
    pub(crate) fn without_tags(&self) -> Option<Kind> {
        [Kind::Array, Kind::Object].into_iter().find(|kind| self.may_be(*kind) && !self.may_be(Kind::String))
    }

    /// The JSON that the text stands for, unless it stands for itself.
    pub(crate) fn json<'t>(&self, text: &'t str) -> Option<&'t str> {
        // Templates print these with Python's `str`, and the models have learned that.
        let json = python::word_in_json(text.trim());
        let value: Value = serde_json::from_str(json).ok()?;
        let fits = (!value.is_string() && self.kinds.contains(&Kind::of(&value))) || self.literals.contains(&value);
        (fits || !self.kinds.contains(&Kind::String)).then_some(json)
    }
}

/// The options for a value within one that fits all `parts`. Each is schemas that it fits together.
fn within<'a>(parts: &[&'a Value], step: &Step) -> Vec<Vec<&'a Value>> {
    let each = |keyword| parts.iter().filter_map(move |part| part.get(keyword));
    let listed: Vec<_> = match step {
        Step::Key(key) => each("properties").filter_map(|properties| properties.get(key)).collect(),
        Step::OtherKey => Vec::new(),
        Step::Item(index) => {
            // Older drafts list the first items in `items`.
            let item = |part: &&'a Value| {
                let first = ["prefixItems", "items"].into_iter().find_map(|list| part[list].get(index));
                first.or(part.get("items").filter(|items| !items.is_array())).or(part.get("additionalItems"))
            };
            return vec![parts.iter().filter_map(item).collect()];
        }
    };
    let by_pattern = each("patternProperties").filter_map(Value::as_object).flat_map(Map::values);
    let unlisted = by_pattern.chain(each("additionalProperties"));
    if listed.is_empty() { unlisted.map(|schema| vec![schema]).collect() } else { vec![listed] }
}
