//! What parsers and grammars need to know of a JSON schema.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

/// Bounds the work on a schema with very many alternatives.
const MAX_VISITS: usize = 256;
const MAX_BRANCHES: usize = 1 << 16;

#[derive(Clone)]
pub(crate) struct Tool {
    pub name: String,
    pub parameters: Value,
    /// Whether every call must fit the parameters, and not only a forced one.
    pub strict: bool,
}

/// One of the things that a schema allows.
pub(crate) enum Branch<'a> {
    Literal(&'a Value),
    /// The name of a type, and the schema that constrains it.
    Typed(&'a str, &'a Value),
    Any,
}

pub(crate) fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<Branch<'a>> {
    let (mut found, mut pending, mut seen) = (Vec::new(), vec![schema], HashSet::new());
    for _ in 0..MAX_VISITS {
        let Some(schema) = pending.pop() else { break };
        if !seen.insert(std::ptr::from_ref(schema)) {
            continue;
        }
        let list = |key: &str| schema.get(key).and_then(Value::as_array);
        if let Some(value) = schema.get("const") {
            found.push(Branch::Literal(value));
        } else if let Some(values) = list("enum") {
            found.extend(values.iter().map(Branch::Literal));
        } else if let Some(kind) = schema["type"].as_str() {
            found.push(Branch::Typed(kind, schema));
        } else if let Some(kinds) = list("type") {
            found.extend(
                kinds.iter().filter_map(Value::as_str).take(MAX_VISITS).map(|kind| Branch::Typed(kind, schema)),
            );
        } else if schema.get("properties").is_some() {
            found.push(Branch::Typed("object", schema));
        } else if let Some(target) = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)) {
            pending.push(target);
        } else if let Some(options) = list("anyOf").or(list("oneOf")) {
            pending.extend(options.iter().rev());
        } else if let Some(first) = list("allOf").and_then(|parts| parts.first()) {
            pending.push(first);
        } else {
            found.push(Branch::Any);
        }
    }
    if found.is_empty() { vec![Branch::Any] } else { found }
}

impl Tool {
    /// The schemas of the objects that its arguments may be.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = &Value> {
        branches(&self.parameters, &self.parameters).into_iter().filter_map(|branch| match branch {
            Branch::Typed("object", schema) => Some(schema),
            _ => None,
        })
    }

    pub(crate) fn parameter(&self, key: &str) -> Vec<Branch<'_>> {
        let schemas = self.shapes().filter_map(|shape| shape["properties"].get(key));
        let found: Vec<_> = schemas.flat_map(|schema| branches(schema, &self.parameters)).take(MAX_BRANCHES).collect();
        if found.is_empty() { vec![Branch::Any] } else { found }
    }
}

/// A part of `root` as a schema of its own, in which references still lead to their targets.
pub(crate) fn standalone(mut part: Value, root: &Value) -> Value {
    fn redirect(schema: &mut Value) -> bool {
        let target = schema["$ref"].as_str().and_then(|path| Some(format!("#/$defs/root{}", path.strip_prefix('#')?)));
        let mut found = target.map(|target| schema["$ref"] = target.into()).is_some();
        subschemas(schema).into_iter().for_each(|inner| found |= redirect(inner));
        found
    }
    if redirect(&mut part) {
        let mut root = root.clone();
        redirect(&mut root);
        root.as_object_mut().and_then(|root| root.shift_remove("$id"));
        part["$defs"] = json!({"root": root});
    }
    part
}

/// Forbids unlisted properties where a schema lists some and does not mention others. Such a schema allows any, but
/// nobody wants a model to invent them, and it could go on for ever.
pub(crate) fn close(schema: &mut Value) {
    fn close_each(schema: &mut Value) {
        subschemas(schema).into_iter().for_each(close_each);
        let Some(listed) = schema["properties"].as_object() else { return };
        let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let others = ["additionalProperties", "patternProperties", "minProperties"];
        if required.into_iter().all(|key| listed.contains_key(key)) && !has_any(schema, &others) {
            schema["additionalProperties"] = false.into();
        }
    }
    /// Whether some object gets its properties from several schemas.
    fn combines(schema: &mut Value) -> bool {
        schema["allOf"].as_array().is_some_and(|parts| parts.len() > 1)
            || (has_any(schema, &["properties"]) && has_any(schema, &["allOf", "anyOf", "oneOf", "$ref"]))
            || subschemas(schema).into_iter().any(combines)
    }
    if !combines(schema) {
        close_each(schema);
    }
}

fn has_any(schema: &Value, keys: &[&str]) -> bool {
    keys.iter().any(|key| schema.get(key).is_some())
}

fn subschemas(schema: &mut Value) -> Vec<&mut Value> {
    let mut found = Vec::new();
    for (key, value) in schema.as_object_mut().into_iter().flat_map(Map::iter_mut) {
        match (key.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                found.extend(named.values_mut());
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(listed)) => found.extend(listed),
            ("items" | "additionalItems" | "additionalProperties", single) => found.push(single),
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_that_is_reached_twice_counts_once() {
        let schema = json!({
            "anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/size"}, {"$ref": "#/$defs/size"}],
            "$defs": {"size": {"enum": [1, 2]}},
        });
        assert!(matches!(branches(&schema, &schema)[..], [Branch::Literal(_), Branch::Literal(_)]));
    }
}
