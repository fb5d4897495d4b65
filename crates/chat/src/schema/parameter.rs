//! How a parameter's text is read in the syntaxes whose strings have no quotes. The parser goes by this, and grammars
//! allow no string that it would take for something else.

use serde_json::{Map, Value};

use super::reader::{Kind, Reader};
use super::{Budget, Flaw, Tool};

#[derive(Clone, Default)]
pub(crate) struct Parameter {
    kinds: Vec<Kind>,
    /// What it may be besides, other than strings.
    literals: Vec<Value>,
}

impl Parameter {
    /// With no key, it is any of those that the schema does not list.
    pub(crate) fn read(tool: &Tool, key: Option<&str>, budget: &Budget) -> Result<Self, Flaw> {
        let (reader, mut parameter) = (Reader::new(&tool.parameters, false, budget), Self::default());
        for object in reader.shapes(&[&tool.parameters])? {
            let parts = || object.parts.iter();
            let listed: Vec<_> = parts().filter_map(|part| part["properties"].get(key?)).collect();
            let by_pattern = parts().filter_map(|part| part["patternProperties"].as_object()).flat_map(Map::values);
            let unlisted = by_pattern.chain(parts().filter_map(|part| part.get("additionalProperties")));
            let options = if listed.is_empty() { unlisted.map(|schema| vec![schema]).collect() } else { vec![listed] };
            for schemas in options {
                for shape in reader.shapes(&schemas)? {
                    parameter.add(reader.kinds(&shape.parts)?, reader.literals(&shape.parts)?.first().copied());
                }
            }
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

    /// The JSON that the text stands for, unless it stands for itself.
    pub(crate) fn json<'t>(&self, text: &'t str) -> Option<&'t str> {
        // Templates print these with Python's `str`, and the models have learned that.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let value: Value = serde_json::from_str(json).ok()?;
        let fits = (!value.is_string() && self.kinds.contains(&Kind::of(&value))) || self.literals.contains(&value);
        (fits || !self.kinds.contains(&Kind::String)).then_some(json)
    }
}
