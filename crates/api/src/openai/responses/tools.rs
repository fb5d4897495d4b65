//! The tools of a response as plain functions. Models know neither namespaces nor tools that take free text.

use crate::ApiError;
use crate::fields::Field;
use crate::request;
use pyrosome_chat::{HIDDEN_PARAMETERS, LarkPatterns};
use serde_json::{Map, Value, json};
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

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Request,
    /// Every later turn repeats it, so to refuse a grammar there would end the session.
    History,
}

pub(super) struct Tools {
    pub functions: Vec<Value>,
    pub origins: Origins,
    source: Source,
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

fn custom_parameters(format: &Field) -> Result<Value, ApiError> {
    let mut description = "The tool's whole input, as plain text".to_owned();
    if let Some(definition) = format.get("definition").text()? {
        let syntax = format.get("syntax").text()?.unwrap_or_default();
        description += &format!(" that follows this {syntax} grammar:\n{definition}");
    }
    let input = json!({"type": "string", "description": description});
    Ok(json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT], "additionalProperties": false}))
}

fn input_pattern(format: &Field, patterns: &mut LarkPatterns) -> Result<Option<String>, ApiError> {
    let Some(definition) = format.get("definition").text()? else { return Ok(None) };
    let refuse = |cause| format.get("definition").invalid(format!("cannot be enforced: {cause:.200}"));
    let pattern = match format.get("syntax").choice(&[("lark", true), ("regex", false)])? {
        Some(false) => definition.to_owned(),
        _ => patterns.write(definition).map_err(refuse)?,
    };
    Ok(Some(format!("^(?:{pattern})$")))
}

impl Tools {
    pub fn new(source: Source) -> Self {
        Self { functions: Vec::new(), origins: Origins::new(), source }
    }

    pub fn add(&mut self, list: &Field, namespace: Option<&str>, patterns: &mut LarkPatterns) -> Result<(), ApiError> {
        for tool in list.list()? {
            match tool.kind() {
                "function" => {
                    let tool = tool.get("function").or(tool.clone());
                    self.add_one(&tool, namespace, tool.required_object()?.clone(), None)?;
                }
                "custom" => self.add_custom(&tool, namespace, patterns)?,
                "namespace" => self.add(&tool.get("tools"), Some(tool.get("name").required_text()?), patterns)?,
                "" => return Err(tool.get("type").invalid("is missing")),
                // OpenAI's own servers would run it.
                _ => {}
            }
        }
        Ok(())
    }

    /// The model reads the grammar in the description. Its pattern may be vast, and is hidden.
    fn add_custom(
        &mut self,
        tool: &Field,
        namespace: Option<&str>,
        patterns: &mut LarkPatterns,
    ) -> Result<(), ApiError> {
        let (format, mut function) = (tool.get("format"), tool.required_object()?.clone());
        let parameters = custom_parameters(&format)?;
        let pattern = match self.source {
            Source::Request => input_pattern(&format, patterns)?,
            Source::History => input_pattern(&format, patterns).unwrap_or_default(),
        };
        let hidden = pattern.map(|pattern| {
            let mut hidden = parameters.clone();
            hidden["properties"][INPUT]["pattern"] = pattern.into();
            hidden
        });
        function.retain(|key, _| key != "format" && key != "strict");
        if hidden.is_some() && self.source == Source::Request {
            function.insert("strict".to_owned(), true.into());
        }
        function.insert("parameters".to_owned(), parameters);
        self.add_one(tool, namespace, function, hidden)
    }

    /// The first tool of a name stands, so that one that every turn repeats leaves the prompt as it is.
    fn add_one(
        &mut self,
        tool: &Field,
        namespace: Option<&str>,
        mut function: Map<String, Value>,
        hidden_parameters: Option<Value>,
    ) -> Result<(), ApiError> {
        let (name, is_custom) = (tool.get("name").required_text()?, tool.kind() == "custom");
        let flat = flat_name(namespace, name);
        if self.origins.contains_key(&flat) {
            return Ok(());
        }
        function.insert("name".to_owned(), flat.as_str().into());
        let mut function = request::tool(tool, function)?;
        if let Some(parameters) = hidden_parameters {
            function[HIDDEN_PARAMETERS] = parameters;
        }
        self.functions.push(function);
        self.origins.insert(flat, Origin { namespace: namespace.map(str::to_owned), name: name.to_owned(), is_custom });
        Ok(())
    }
}
