//! A body's JSON schema, from the code that reads it. That code is run on an example, and each field that it asks for
//! is noted with the type and range that it demands.

use super::Field;
use crate::{ApiError, lock};
use serde_json::{Value, json};
use std::sync::Mutex;

#[derive(Default)]
pub(super) struct Recorder {
    schema: Mutex<Value>,
    /// The paths of a field and of another that is read in its place.
    aliases: Mutex<Vec<[String; 2]>>,
}

fn schema_at<'s>(root: &'s mut Value, path: &str) -> &'s mut Value {
    let names = path.split(['.', '[']).filter(|name| !name.is_empty());
    names.fold(root, |owner, name| match name.ends_with(']') {
        true => &mut owner["items"],
        false => &mut owner["properties"][name],
    })
}

impl Field<'_> {
    /// Adds keywords to this field's schema, if that is being derived. The first value of each stands.
    pub fn note(&self, keywords: impl FnOnce() -> Value) {
        let Some(recorder) = self.recorder else { return };
        let mut root = lock(&recorder.schema);
        let (schema, mut keywords) = (schema_at(&mut root, &self.path), keywords());
        schema.as_object().into_iter().flatten().for_each(|(name, value)| keywords[name] = value.clone());
        *schema = keywords;
    }

    pub(super) fn note_alias(&self, other: &Self) {
        if let Some(recorder) = self.recorder {
            lock(&recorder.aliases).push([self.path.clone(), other.path.clone()]);
        }
    }
}

/// `read` must accept `example`. The fields without which it does not are required.
pub(crate) fn derive_schema(example: &str, read: impl Fn(&Field) -> Result<(), ApiError>) -> Result<Value, ApiError> {
    let (example, recorder) = (serde_json::from_str::<Value>(example).map_err(ApiError::invalid)?, Recorder::default());
    let run = |body: &Value| read(&Field { recorder: Some(&recorder), ..Field::root(body)? });
    run(&example)?;
    let is_required = |name: &&String| {
        let mut rest = example.clone();
        rest[*name].take();
        run(&rest).is_err()
    };
    let required: Vec<_> =
        example.as_object().into_iter().flat_map(|fields| fields.keys()).filter(is_required).collect();
    let mut schema = lock(&recorder.schema).take();
    for [path, alias] in lock(&recorder.aliases).iter() {
        if *schema_at(&mut schema, alias) == json!({}) {
            *schema_at(&mut schema, alias) = schema_at(&mut schema, path).clone();
        }
    }
    Ok(json!({"type": "object", "required": required, "properties": schema["properties"], "examples": [example]}))
}
