//! Reads keywords, and multiplies out references, `allOf`, `anyOf` and `oneOf`.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ptr;
use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{Budget, Count, Flaw};

/// Of references and combinations, with no property or item between them.
const MAX_DEPTH: usize = 64;
/// No answer is this long, so a higher limit is none.
const MAX_COUNT: usize = 1 << 24;
const MAX_PLACE_CHARACTERS: usize = 300;

/// The keywords that say something of a value itself. Unknown ones are annotations.
#[rustfmt::skip]
const CONSTRAINTS: [&str; 27] = [
    "type", "const", "enum", "format", "pattern", "contentEncoding", "minLength", "maxLength", "minimum", "maximum",
    "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "items", "prefixItems", "additionalItems", "minItems",
    "maxItems", "uniqueItems", "properties", "required", "additionalProperties", "patternProperties", "propertyNames",
    "minProperties", "maxProperties", "discriminator",
];
#[rustfmt::skip]
const UNSUPPORTED: [&str; 11] = [
    "not", "if", "contains", "contentSchema", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
];

static NULL: LazyLock<Value> = LazyLock::new(|| json!({"type": "null"}));
pub(super) static OBJECT: LazyLock<Value> = LazyLock::new(|| json!({"type": "object"}));

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Null,
    Boolean,
    Integer,
    /// A number that is not whole.
    Fraction,
    String,
    Array,
    Object,
}

impl Kind {
    pub(super) const ALL: [Self; 7] =
        [Self::Null, Self::Boolean, Self::Integer, Self::Fraction, Self::String, Self::Array, Self::Object];

    pub(crate) fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::Integer,
            Value::Number(_) => Self::Fraction,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    /// Schemas for Gemini have these names in capitals.
    fn named(name: &Value) -> Option<&'static [Self]> {
        Some(match name.as_str()?.to_ascii_lowercase().as_str() {
            "null" => &[Self::Null],
            "boolean" => &[Self::Boolean],
            "integer" => &[Self::Integer],
            "number" => &[Self::Integer, Self::Fraction],
            "string" => &[Self::String],
            "array" => &[Self::Array],
            "object" => &[Self::Object],
            _ => return None,
        })
    }
}

/// One way to satisfy a schema.
#[derive(Clone, Default)]
pub(super) struct Shape<'a> {
    /// The schemas whose own keywords all hold.
    pub parts: Vec<&'a Value>,
    /// Schemas with `oneOf`, each with the only one of its options that may hold.
    pub choices: Vec<(&'a Value, usize)>,
}

pub(super) struct Reader<'a> {
    root: &'a Value,
    /// Whether what cannot be enforced is refused, or passed over.
    pub strict: bool,
    pub budget: &'a Budget,
    /// Schemas by their `$id`, and by `#` and their `$anchor`.
    names: OnceCell<HashMap<String, &'a Value>>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(root: &'a Value, strict: bool, budget: &'a Budget) -> Self {
        Self { root, strict, budget, names: OnceCell::new() }
    }

    pub(super) fn locate(&self, place: &Value, cause: &str) -> Flaw {
        let place = format!("#{}", pointer(self.root, place).unwrap_or_default());
        Flaw { place: place.chars().take(MAX_PLACE_CHARACTERS).collect(), cause: cause.into() }
    }

    /// Fails if the schema is strict.
    pub(super) fn flaw(&self, place: &Value, cause: &str) -> Result<(), Flaw> {
        if self.strict { Err(self.locate(place, cause)) } else { Ok(()) }
    }

    pub(super) fn get<T>(
        &self,
        schema: &'a Value,
        keyword: &str,
        wanted: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Flaw> {
        let Some(value) = schema.get(keyword).filter(|value| !value.is_null()) else { return Ok(None) };
        let read = read(value);
        if read.is_none() {
            self.flaw(value, &format!("it must be {wanted}"))?;
        }
        Ok(read)
    }

    pub(super) fn count(&self, parts: &[&'a Value], least: &str, most: &str) -> Result<Count, Flaw> {
        let whole = |value: &Value| value.as_f64().filter(|real| *real >= 0.0 && real.fract() == 0.0);
        let mut count = Count::default();
        for part in parts {
            let small = |value| whole(value).filter(|real| *real <= f64::from(u16::MAX));
            count.least =
                count.least.max(self.get(part, least, "a count of up to 65,535", small)?.unwrap_or(0.0) as usize);
            if let Some(most) = self.get(part, most, "a count", whole)?.filter(|most| *most <= MAX_COUNT as f64) {
                count = count.at_most(most as usize);
            }
        }
        Ok(count)
    }

    pub(super) fn kinds(&self, parts: &[&'a Value]) -> Result<Vec<Kind>, Flaw> {
        let read = |names: &Value| {
            let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
            Some(names.iter().map(Kind::named).collect::<Option<Vec<_>>>()?.concat())
        };
        let mut kinds = Kind::ALL.to_vec();
        for part in parts {
            if let Some(named) = self.get(part, "type", "one of JSON's types, or a list of them", read)? {
                self.budget.spend(named.len())?;
                kinds.retain(|kind| named.contains(kind));
            }
        }
        Ok(kinds)
    }

    /// The lists of `const` and `enum`. A value must be in each.
    pub(super) fn literals(&self, parts: &[&'a Value]) -> Result<Vec<&'a [Value]>, Flaw> {
        let mut lists = Vec::new();
        for part in parts {
            lists.extend(part.get("const").map(std::slice::from_ref));
            lists.extend(self.get(part, "enum", "a list", Value::as_array)?.map(Vec::as_slice));
        }
        self.budget.spend(lists.iter().map(|list| list.len()).sum())?;
        Ok(lists)
    }

    /// The ways to satisfy all of the schemas.
    pub(super) fn shapes(&self, schemas: &[&'a Value]) -> Result<Vec<Shape<'a>>, Flaw> {
        schemas.iter().try_fold(vec![Shape::default()], |all, schema| self.both(&all, &self.expand(schema, &[])?))
    }

    fn both(&self, firsts: &[Shape<'a>], seconds: &[Shape<'a>]) -> Result<Vec<Shape<'a>>, Flaw> {
        let mut shapes = Vec::new();
        for (first, second) in firsts.iter().flat_map(|first| seconds.iter().map(move |second| (first, second))) {
            let mut shape = first.clone();
            // Without this, the shapes of a recursive schema's intersections would grow for ever.
            let is_new = |part: &&&Value| !first.parts.iter().any(|known| ptr::eq(*known, **part));
            shape.parts.extend(second.parts.iter().filter(is_new));
            shape.choices.extend(&second.choices);
            self.budget.spend(1 + shape.parts.len() + shape.choices.len())?;
            shapes.push(shape);
        }
        Ok(shapes)
    }

    /// `around` has the schemas that led to this one.
    fn expand(&self, schema: &'a Value, around: &[&'a Value]) -> Result<Vec<Shape<'a>>, Flaw> {
        let mut shapes = vec![Shape::default()];
        let keywords = match schema {
            _ if around.iter().any(|outer| ptr::eq(*outer, schema)) => return Ok(Vec::new()),
            _ if around.len() == MAX_DEPTH => {
                return self.flaw(schema, "its references nest too deeply").map(|()| shapes);
            }
            Value::Bool(allows) => return Ok(if *allows { shapes } else { Vec::new() }),
            Value::Object(keywords) => keywords,
            _ => return self.flaw(schema, "it must be a schema, which is an object").map(|()| shapes),
        };
        self.budget.spend(1 + keywords.len())?;
        for (keyword, value) in keywords.iter().filter(|(keyword, _)| UNSUPPORTED.contains(&keyword.as_str())) {
            match (keyword.as_str(), value == true || value.as_object().is_some_and(|inner| inner.is_empty())) {
                ("not", true) => return Ok(Vec::new()),
                _ => self.flaw(value, "no grammar can follow this keyword")?,
            }
        }
        if keywords.keys().any(|keyword| CONSTRAINTS.contains(&keyword.as_str())) {
            shapes[0].parts.push(schema);
        }
        let around = [around, &[schema]].concat();
        let target = self.get(schema, "$ref", "a place within this schema", |name| self.resolve(name.as_str()?))?;
        let list = |keyword| self.get(schema, keyword, "a list of schemas", Value::as_array);
        for part in target.into_iter().chain(list("allOf")?.into_iter().flatten()) {
            shapes = self.both(&shapes, &self.expand(part, &around)?)?;
        }
        for keyword in ["anyOf", "oneOf"] {
            let Some(options) = list(keyword)? else { continue };
            let mut any = Vec::new();
            for (index, option) in options.iter().enumerate() {
                let choice = (keyword == "oneOf" && self.strict).then_some((schema, index));
                any.extend(self.both(
                    &[Shape { parts: Vec::new(), choices: Vec::from_iter(choice) }],
                    &self.expand(option, &around)?,
                )?);
            }
            shapes = self.both(&shapes, &any)?;
        }
        // OpenAPI's way to allow null.
        shapes.extend((schema["nullable"] == true).then(|| Shape { parts: vec![&*NULL], choices: Vec::new() }));
        Ok(shapes)
    }

    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        let named = |name: &str| {
            let index = || {
                let mut names = HashMap::new();
                gather_names(self.root, &mut names);
                names
            };
            self.names.get_or_init(index).get(name).copied()
        };
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return named(&format!("#{fragment}"));
        }
        let document = if document.is_empty() { self.root } else { named(document)? };
        document.pointer(fragment).or_else(|| document.pointer(&percent_decode_str(fragment).decode_utf8().ok()?))
    }
}

fn gather_names<'a>(value: &'a Value, names: &mut HashMap<String, &'a Value>) {
    names.extend(value["$id"].as_str().map(|id| (id.trim_end_matches('#').to_owned(), value)));
    names.extend(value["$anchor"].as_str().map(|anchor| (format!("#{anchor}"), value)));
    let inner = value.as_object().into_iter().flat_map(|members| members.values());
    inner.chain(value.as_array().into_iter().flatten()).for_each(|inner| gather_names(inner, names));
}

/// The way from `value` to the part of it that is `place` itself.
fn pointer(value: &Value, place: &Value) -> Option<String> {
    match value {
        _ if ptr::eq(value, place) => Some(String::new()),
        Value::Object(members) => members.iter().find_map(|(key, inner)| {
            pointer(inner, place).map(|rest| format!("/{}{rest}", key.replace('~', "~0").replace('/', "~1")))
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| pointer(item, place).map(|rest| format!("/{index}{rest}"))),
        _ => None,
    }
}
