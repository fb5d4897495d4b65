//! The tools of a response as plain functions. Models know neither namespaces nor tools that take free text.

use crate::ApiError;
use crate::fields::Field;
use crate::request;
use pyrosome_chat::LarkPatterns;
use serde_json::{Value, json};
use std::collections::HashMap;

/// The one parameter of a custom tool.
pub(super) const INPUT: &str = "input";

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub(super) struct Origin {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// By the name that the model sees.
pub(super) type Origins = HashMap<String, Origin>;

#[derive(Default)]
pub(super) struct Tools {
    pub functions: Vec<Value>,
    pub origins: Origins,
}

/// The name that the model sees. `functions` is the namespace of tools that have none.
fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace.filter(|namespace| !["", "functions"].contains(namespace)) {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.to_owned(),
    }
}

/// The name that the model sees, from a call or from a choice of tool.
pub(super) fn name_in(reference: &Field) -> Result<String, ApiError> {
    let name = reference.get("name").or(reference.get("function").get("name"));
    Ok(flat_name(reference.get("namespace").text()?, name.required_text()?))
}

fn custom_parameters(tool: &Field, patterns: &mut LarkPatterns) -> Result<Value, ApiError> {
    let (format, mut description) = (tool.get("format"), "The tool's whole input, as plain text".to_owned());
    let mut input = json!({"type": "string"});
    if let Some(definition) = format.get("definition").text()? {
        let syntax = format.get("syntax").text()?.unwrap_or_default();
        description += &format!(" that follows this {syntax} grammar:\n{definition}");
        let refuse = |cause| format.get("definition").invalid(format!("cannot be enforced: {cause:.200}"));
        let pattern = match format.get("syntax").choice(&[("lark", true), ("regex", false)])? {
            Some(false) => definition.to_owned(),
            _ => patterns.write(definition).map_err(refuse)?,
        };
        input["pattern"] = format!("^(?:{pattern})$").into();
    }
    input["description"] = description.into();
    Ok(json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT], "additionalProperties": false}))
}

impl Tools {
    pub fn add(&mut self, list: &Field, namespace: Option<&str>, patterns: &mut LarkPatterns) -> Result<(), ApiError> {
        for tool in list.list()? {
            match tool.kind() {
                "function" => self.add_one(&tool.get("function").or(tool.clone()), namespace, None)?,
                "custom" => self.add_one(&tool, namespace, Some(custom_parameters(&tool, patterns)?))?,
                "namespace" => self.add(&tool.get("tools"), Some(tool.get("name").required_text()?), patterns)?,
                "" => return Err(tool.get("type").invalid("is missing")),
                // OpenAI's own servers would run it.
                _ => {}
            }
        }
        Ok(())
    }

    /// The first tool of a name stands, so that one that every turn repeats leaves the prompt as it is.
    fn add_one(
        &mut self,
        tool: &Field,
        namespace: Option<&str>,
        custom_parameters: Option<Value>,
    ) -> Result<(), ApiError> {
        let name = tool.get("name").required_text()?;
        let (flat, mut function) = (flat_name(namespace, name), tool.required_object()?.clone());
        if self.origins.contains_key(&flat) {
            return Ok(());
        }
        function.insert("name".to_owned(), flat.as_str().into());
        let is_custom = custom_parameters.is_some();
        if let Some(parameters) = custom_parameters {
            function.shift_remove("format");
            if parameters["properties"][INPUT].get("pattern").is_some() {
                function.insert("strict".to_owned(), true.into());
            }
            function.insert("parameters".to_owned(), parameters);
        }
        self.functions.push(request::tool(tool, function)?);
        self.origins.insert(flat, Origin { namespace: namespace.map(str::to_owned), name: name.to_owned(), is_custom });
        Ok(())
    }
}
