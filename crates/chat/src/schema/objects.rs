//! The objects that a shape allows.

use std::collections::HashSet;

use llguidance::derivre;
use serde_json::{Map, Value};

use super::builder::{Builder, MAX_WAYS};
use super::reader::Kind;
use super::{ANY, Count, Flaw, Form, Member, Object};
use crate::regular::Regular;

/// Each set of other keys excludes the keys of all the rest.
const MAX_PATTERNS: usize = 32;
const TOO_INTRICATE: &str = "the keys that it allows are too intricate";

/// What one schema says of an object's values.
struct Values<'a> {
    listed: Option<&'a Map<String, Value>>,
    /// Each with its index among the object's patterns.
    by_pattern: Vec<(usize, &'a Value)>,
    additional: Option<&'a Value>,
}

impl<'a> Values<'a> {
    /// For a key that matches these patterns, and that is known unless it is not listed anywhere.
    fn schemas(&self, key: Option<&str>, patterns: &[usize]) -> Vec<&'a Value> {
        let matching = self.by_pattern.iter().filter(|(index, _)| patterns.contains(index)).map(|(_, schema)| *schema);
        let found: Vec<_> = key.and_then(|key| self.listed?.get(key)).into_iter().chain(matching).collect();
        if found.is_empty() { Vec::from_iter(self.additional) } else { found }
    }
}

/// A set of keys.
struct Keys<'a> {
    source: &'a str,
    texts: Regular,
    automaton: derivre::Regex,
}

impl<'a> Builder<'a> {
    pub(super) fn object(&mut self, parts: &[&'a Value]) -> Result<Object<'a>, Flaw> {
        let (budget, mut patterns) = (self.reader.budget, Vec::new());
        let values = parts.iter().map(|part| self.values(part, &mut patterns)).collect::<Result<Vec<_>, _>>()?;
        let schemas =
            |key, patterns: &[usize]| Vec::from_iter(values.iter().flat_map(|own| own.schemas(key, patterns)));
        let (mut names, named) = self.names(parts)?;
        let required = self.required(parts)?;
        let listed: Vec<&str> =
            values.iter().flat_map(|own| own.listed).flat_map(Map::keys).map(String::as_str).collect();

        let (is_required, mut seen, mut members) = (HashSet::<_>::from_iter(&required), HashSet::new(), Vec::new());
        for &key in listed.iter().chain(named.iter().flatten()).chain(&required).filter(|key| seen.insert(**key)) {
            budget.spend(parts.len())?;
            let mut matching = Vec::new();
            for (index, pattern) in patterns.iter_mut().enumerate() {
                matching.extend(budget.matches(&mut pattern.automaton, key)?.then_some(index));
            }
            let is_allowed = names.as_mut().map_or(Ok(true), |names| budget.matches(&mut names.automaton, key))?;
            let schemas = schemas(Some(key), &matching);
            let value = if is_allowed { self.value(&schemas)? } else { Vec::new() };
            members.push(Member {
                key,
                value,
                is_required: is_required.contains(&key),
                schema: schemas.first().copied(),
            });
        }

        let mut count = self.reader.count(parts, "minProperties", "maxProperties")?;
        // A schema that lists keys and does not mention others allows any, but nobody wants a model to invent them.
        let wants_unlisted = values.iter().any(|own| own.additional.is_some())
            || names.is_some()
            || (patterns.is_empty() && (listed.is_empty() || members.len() < count.least));
        let mut others = Vec::new();
        let sets = (0..patterns.len()).map(Some).chain(wants_unlisted.then_some(None));
        for index in sets.filter(|_| named.is_none()) {
            let value = self.value(&schemas(None, index.as_slice()))?;
            if value.is_empty() {
                continue;
            }
            let mut keys = names.as_ref().map_or_else(Regular::anything, |names| names.texts.clone());
            for (other, pattern) in patterns.iter().enumerate() {
                keys = if Some(other) == index { keys.and(&pattern.texts) } else { keys.without(&pattern.texts) };
            }
            let is_free = keys.is_anything();
            keys = keys.without(&Regular::words(members.iter().map(|member| member.key)));
            match if is_free { Some(true) } else { budget.has_any(&keys)? } {
                Some(has_any) => others.extend(has_any.then_some((keys, value))),
                None => self.reader.flaw(parts[0], TOO_INTRICATE)?,
            }
        }

        // A grammar cannot tell whether two keys of the model's own are the same.
        if let Some(least) = parts.iter().find_map(|part| part.get("minProperties"))
            && !others.is_empty()
            && count.least > members.len() + 1
        {
            self.reader.flaw(least, "a grammar cannot count on more than one key that is not listed")?;
            count.least = 0;
        }
        let optional = members.iter().filter(|member| !member.is_required).count();
        if optional > MAX_WAYS {
            self.reader
                .flaw(parts[0], &format!("it has {optional} optional properties, and the limit is {MAX_WAYS}"))?;
            let others = vec![(Regular::anything(), vec![ANY])];
            return Ok(Object { members: Vec::new(), others, count: Count::default(), is_closed: false });
        }
        let is_closed =
            values.iter().any(|own| own.by_pattern.is_empty() && own.additional.is_some_and(|all| all == false));
        Ok(Object { members, others, count, is_closed })
    }

    fn values(&self, schema: &'a Value, patterns: &mut Vec<Keys<'a>>) -> Result<Values<'a>, Flaw> {
        let (reader, mut by_pattern) = (&self.reader, Vec::new());
        let mut additional = schema.get("additionalProperties").filter(|additional| !additional.is_null());
        for (source, inner) in
            reader.get(schema, "patternProperties", "an object", Value::as_object)?.into_iter().flatten()
        {
            let known = patterns.iter().position(|known| known.source == source);
            let index = known.unwrap_or(patterns.len());
            if known.is_none() && index < MAX_PATTERNS {
                let texts = reader.pattern(source, inner)?;
                patterns.extend(texts.map(|texts| self.keys(source, texts)).transpose()?.flatten());
            }
            if index < patterns.len() {
                by_pattern.push((index, inner));
            } else {
                reader.flaw(inner, TOO_INTRICATE)?;
                additional = Some(&Value::Bool(true));
            }
        }
        Ok(Values { listed: reader.get(schema, "properties", "an object", Value::as_object)?, by_pattern, additional })
    }

    fn keys(&self, source: &'a str, texts: Regular) -> Result<Option<Keys<'a>>, Flaw> {
        Ok(self.reader.budget.automaton(&texts)?.map(|automaton| Keys { source, texts, automaton }))
    }

    /// The keys that `propertyNames` allows, and the list of them if it has one.
    fn names(&self, parts: &[&'a Value]) -> Result<(Option<Keys<'a>>, Option<Vec<&'a str>>), Flaw> {
        let schemas: Vec<_> = parts.iter().filter_map(|part| part.get("propertyNames")).collect();
        let Some(&place) = schemas.first() else { return Ok((None, None)) };
        let (mut words, mut texts) = (Vec::new(), Regular::nothing());
        for shape in self.reader.shapes(&schemas)? {
            if let Some((holder, _)) = shape.choices.first() {
                self.reader.flaw(&holder["oneOf"], "it is not supported for keys")?;
            }
            if let Some(values) = self.listed_values(&shape.parts)? {
                words.extend(values.into_iter().filter_map(Value::as_str));
            } else if self.reader.kinds(&shape.parts)?.contains(&Kind::String) && !texts.is_too_large() {
                texts = texts.or(&match self.reader.strings(&shape.parts)? {
                    Some(Form::Text(length)) => Regular::of_length(length.least, length.most),
                    Some(Form::Matching(matching)) => matching,
                    _ => Regular::nothing(),
                });
            }
        }
        let is_list = texts.is_nothing() && words.len() <= MAX_WAYS;
        match self.keys("", texts.or(&Regular::words(&words)))? {
            Some(keys) => Ok((Some(keys), is_list.then_some(words))),
            None => self.reader.flaw(place, TOO_INTRICATE).map(|()| (None, None)),
        }
    }

    fn required(&self, parts: &[&'a Value]) -> Result<Vec<&'a str>, Flaw> {
        let (read, mut required) = (|keys: &'a Value| keys.as_array()?.iter().map(Value::as_str).collect(), Vec::new());
        for &part in parts {
            required.extend::<Vec<_>>(self.reader.get(part, "required", "a list of keys", read)?.unwrap_or_default());
            // pydantic needs the tag of a union even where it has a default.
            required.extend(part["discriminator"]["propertyName"].as_str());
        }
        self.reader.budget.spend(required.len())?;
        Ok(required)
    }
}
