//! Gives each shape of a schema its forms. A shape that is met again is the same one, so recursion ends.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::Value;

use super::reader::{Kind, OBJECT, Reader, Shape};
use super::{ANY, Array, Budget, Flaw, Form, Numbers, Schema, Shapes, Tool};

/// llguidance's work for a token grows with the square of the ways on from one place.
pub(super) const MAX_WAYS: usize = 1000;
/// More would not fit a grammar.
const MAX_SHAPES: usize = 20_000;
/// llguidance remembers which items have come in the bits of one word.
const MAX_DISTINCT: usize = 63;
#[rustfmt::skip]
const STRUCTURE: [&str; 12] = [
    "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "properties", "required", "additionalProperties",
    "patternProperties", "propertyNames", "minProperties", "maxProperties",
];

static NULL: Value = Value::Null;
static BOOLEANS: [Value; 2] = [Value::Bool(true), Value::Bool(false)];

type Identity = (Vec<*const Value>, Vec<(*const Value, usize)>);

pub(super) struct Builder<'a> {
    pub reader: Reader<'a>,
    pub shapes: Vec<Shape<'a>>,
    /// Those of the first shapes. The others wait their turn.
    pub forms: Vec<Vec<Form<'a>>>,
    indexes: HashMap<Identity, usize>,
}

impl<'a> Schema<'a> {
    pub(crate) fn of_answer(schema: &'a Value, budget: &'a Budget) -> Result<Self, Flaw> {
        Builder::build(Reader::new(schema, true, budget), &[schema])
    }

    /// Unless the tool is strict, what cannot be enforced is passed over.
    pub(crate) fn of_arguments(tool: &'a Tool, budget: &'a Budget) -> Result<Self, Flaw> {
        Builder::build(Reader::new(&tool.parameters, tool.strict, budget), &[&tool.parameters, &OBJECT])
    }
}

impl<'a> Builder<'a> {
    fn build(reader: Reader<'a>, schemas: &[&'a Value]) -> Result<Schema<'a>, Flaw> {
        let indexes = HashMap::from([(Identity::default(), ANY)]);
        let mut builder = Self { reader, shapes: vec![Shape::default()], forms: Vec::new(), indexes };
        let (root, mut options) = (builder.value(schemas)?, HashMap::new());
        while let Some(Shape { parts, choices }) = builder.shapes.get(builder.forms.len()).cloned() {
            let forms = builder.forms_of(&parts)?;
            builder.forms.push(forms);
            for (holder, _) in choices {
                if !options.contains_key(&ptr::from_ref(holder)) {
                    let listed = holder["oneOf"].as_array().into_iter().flatten();
                    let each = listed.map(|option| builder.value(&[option])).collect::<Result<Vec<_>, _>>()?;
                    options.extend([(ptr::from_ref(holder), each)]);
                }
            }
        }
        builder.check_exclusive(&options)?;
        builder.find_distinct_items()?;
        builder.keep_possible(root)
    }

    /// The shapes of a value that fits all of the schemas.
    pub(super) fn value(&mut self, schemas: &[&'a Value]) -> Result<Shapes, Flaw> {
        let shapes = self.reader.shapes(schemas)?;
        if self.shapes.len() > MAX_SHAPES {
            return Err(Flaw::too_large());
        }
        let is_structure = |shape: &&Shape| shape.parts.iter().any(|part| structure_in(part).is_some());
        if shapes.iter().filter(is_structure).count() > MAX_WAYS {
            let cause = format!("it has more than {MAX_WAYS} kinds of objects and arrays");
            return Err(self.reader.locate(schemas[0], &cause));
        }
        let index = |shape: Shape<'a>| {
            let parts = shape.parts.iter().copied().map(ptr::from_ref).collect();
            let choices = shape.choices.iter().map(|&(holder, index)| (ptr::from_ref(holder), index)).collect();
            *self.indexes.entry((parts, choices)).or_insert_with(|| {
                self.shapes.push(shape);
                self.shapes.len() - 1
            })
        };
        let mut indexes: Shapes = shapes.into_iter().map(index).collect();
        indexes.sort_unstable();
        indexes.dedup();
        Ok(if indexes.contains(&ANY) { vec![ANY] } else { indexes })
    }

    fn forms_of(&mut self, parts: &[&'a Value]) -> Result<Vec<Form<'a>>, Flaw> {
        self.reader.budget.spend(4 * parts.len())?;
        if let Some(values) = self.listed_values(parts)? {
            return Ok(Vec::from_iter((!values.is_empty()).then_some(Form::Literals(values))));
        }
        let (kinds, mut forms) = (self.reader.kinds(parts)?, Vec::new());
        for kind in &kinds {
            forms.extend(match kind {
                Kind::Null => Some(Form::Literals(vec![&NULL])),
                Kind::Boolean => Some(Form::Literals(BOOLEANS.iter().collect())),
                Kind::Integer => {
                    Numbers::read(&self.reader, parts, !kinds.contains(&Kind::Fraction))?.map(Form::Number)
                }
                Kind::Fraction => None,
                Kind::String => self.reader.strings(parts)?,
                Kind::Array => Some(Form::Array(self.array(parts)?)),
                Kind::Object => Some(Form::Object(self.object(parts)?)),
            });
        }
        Ok(forms)
    }

    /// Those of `const` and `enum` that fit the other keywords. None if there is neither.
    pub(super) fn listed_values(&self, parts: &[&'a Value]) -> Result<Option<Vec<&'a Value>>, Flaw> {
        let (reader, lists) = (&self.reader, self.reader.literals(parts)?);
        let Some((first, others)) = lists.split_first() else { return Ok(None) };
        let others: Vec<HashSet<_>> = others.iter().map(|list| list.iter().map(canonical).collect()).collect();
        let (kinds, numbers) = (reader.kinds(parts)?, Numbers::limits(reader, parts, false)?);
        let fits = |value: &&Value| {
            kinds.contains(&Kind::of(value))
                && others.iter().all(|list| list.contains(&canonical(value)))
                && value.as_f64().is_none_or(|number| numbers.contains(number))
        };
        let values = reader.fitting_strings(parts, first.iter().filter(fits).collect())?;
        if let Some(keyword) = parts.iter().find_map(|part| structure_in(part))
            && values.iter().any(|value| value.is_array() || value.is_object())
        {
            reader.flaw(keyword, "it cannot be checked against the objects or arrays of `enum` or `const`")?;
        }
        Ok(Some(values))
    }

    fn array(&mut self, parts: &[&'a Value]) -> Result<Array<'a>, Flaw> {
        let (mut lists, mut unique) = (Vec::new(), None);
        for &part in parts {
            // Until 2020, `items` could be what `prefixItems` is now.
            let [first, rest] =
                if part["items"].is_array() { ["items", "additionalItems"] } else { ["prefixItems", "items"] };
            let first = self.reader.get(part, first, "a list of schemas", Value::as_array)?;
            lists.push((first.map_or(&[][..], Vec::as_slice), part.get(rest).filter(|rest| !rest.is_null())));
            unique = unique.or(self
                .reader
                .get(part, "uniqueItems", "true or false", Value::as_bool)?
                .filter(|is| *is)
                .map(|_| part));
        }
        let length = lists.iter().map(|(first, _)| first.len()).max().unwrap_or(0);
        let mut item = |index: usize| {
            self.value(&Vec::from_iter(lists.iter().filter_map(|(first, rest)| first.get(index).or(*rest))))
        };
        let (first, rest) = ((0..length).map(&mut item).collect::<Result<_, _>>()?, item(length)?);
        Ok(Array { first, rest, count: self.reader.count(parts, "minItems", "maxItems")?, unique, distinct: None })
    }

    fn find_distinct_items(&mut self) -> Result<(), Flaw> {
        for shape in 0..self.forms.len() {
            for position in 0..self.forms[shape].len() {
                let Form::Array(array) = &self.forms[shape][position] else { continue };
                let Some(holder) = array.unique.filter(|_| array.count.allows(2)) else { continue };
                let lists = array.rest.iter().flat_map(|&item| &self.forms[item]).map(|form| match form {
                    Form::Literals(values) if values.len() <= MAX_DISTINCT && array.first.is_empty() => {
                        Some(&values[..])
                    }
                    _ => None,
                });
                let (mut distinct, mut seen) =
                    (lists.collect::<Option<Vec<_>>>().map(|lists| lists.concat()), HashSet::new());
                distinct.iter_mut().for_each(|values| values.retain(|value| seen.insert(canonical(value))));
                self.reader.budget.spend(seen.len())?;
                match (distinct.filter(|values| values.len() <= MAX_DISTINCT), &mut self.forms[shape][position]) {
                    (Some(values), Form::Array(array)) => {
                        (array.count, array.distinct) = (array.count.at_most(values.len()), Some(values));
                    }
                    _ => {
                        let cause =
                            format!("a grammar can keep items distinct only in an enum of up to {MAX_DISTINCT}");
                        self.reader.flaw(&holder["uniqueItems"], &cause)?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn structure_in(schema: &Value) -> Option<&Value> {
    schema.as_object()?.iter().find(|(keyword, _)| STRUCTURE.contains(&keyword.as_str())).map(|(_, value)| value)
}

/// The same text for values that JSON Schema takes as equal.
pub(super) fn canonical(value: &Value) -> String {
    match value {
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(items) => format!("[{}]", items.iter().map(canonical).collect::<Vec<_>>().join(",")),
        Value::Object(members) => {
            let mut members: Vec<_> =
                members.iter().map(|(key, value)| format!("{key:?}:{}", canonical(value))).collect();
            members.sort();
            format!("{{{}}}", members.join(","))
        }
        other => other.to_string(),
    }
}
