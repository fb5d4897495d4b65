//! A request's tools: checked, and described for a template that does not list them.

use serde_json::{Map, Value, json};

use crate::schema::Tool;
use crate::syntax::{Syntax, is_name};
use crate::{Conversation, Error, ToolChoice, json};

/// A key beside a tool's `function`, for parameters that hold in place of those that the model is shown. Unless the
/// tool is strict, they hold as far as they can be enforced.
pub const HIDDEN_PARAMETERS: &str = "hidden_parameters";

/// The tool as the model sees it.
pub fn shown_tool(tool: &Value) -> Value {
    let Some(fields) = tool.as_object() else { return tool.clone() };
    fields.iter().filter(|(key, _)| *key != HIDDEN_PARAMETERS).map(|(key, value)| (key, value.clone())).collect()
}

pub(crate) fn read(conversation: &Conversation) -> Result<Vec<Tool>, Error> {
    let invalid = |reason| Err(Error::Invalid { reason });
    let mut tools = Vec::new();
    for (index, tool) in conversation.tools.iter().enumerate() {
        let function = &tool["function"];
        let Some(name) = function["name"].as_str().filter(|name| is_name(name)) else {
            return invalid(format!("tool {index} needs a name of letters, digits, `_`, `-` and `.`"));
        };
        let (hidden, strict) = (tool.get(HIDDEN_PARAMETERS), function["strict"] == true);
        let parameters = match hidden.unwrap_or(&function["parameters"]) {
            Value::Null => no_arguments(),
            Value::Object(schema) if schema.is_empty() => no_arguments(),
            schema @ Value::Object(_) => schema.clone(),
            _ => return invalid(format!("the parameters of the tool {name} must be a JSON schema")),
        };
        tools.push(Tool { name: name.into(), parameters, strict, needs_grammar: strict || hidden.is_some() });
    }
    match &conversation.tool_choice {
        ToolChoice::Required if tools.is_empty() => invalid("tool_choice requires a call; give some tools".into()),
        ToolChoice::Named(name) if !tools.iter().any(|tool| tool.name == *name) => {
            invalid(format!("tool_choice names {name:.100}, which is not among the tools; add it or name another"))
        }
        _ => Ok(tools),
    }
}

fn no_arguments() -> Value {
    json!({"additionalProperties": false})
}

/// Fills in what is optional in the API and not in some templates.
pub(crate) fn make_whole(tool: &mut Value) {
    let function = &mut tool["function"];
    for (key, default) in [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))] {
        if function[key].is_null() {
            function[key] = default;
        }
    }
    if function["parameters"]["properties"].is_null() {
        function["parameters"]["properties"] = json!({});
    }
}

/// The tool with only a type and a description for each parameter, which any template can write. All else that the
/// schema says goes into the descriptions.
pub(crate) fn simplified(tool: &Value) -> Value {
    fn described(description: &Value, rest: &Value) -> String {
        let rest = rest.as_object().filter(|rest| !rest.is_empty()).map(|_| format!("Schema: {}", json::dumps(rest)));
        description.as_str().into_iter().chain(rest.as_deref()).collect::<Vec<_>>().join(" ")
    }
    let take = |schema: &mut Value, key: &str| {
        schema.as_object_mut().and_then(|own| own.shift_remove(key)).unwrap_or_default()
    };
    let property = |(key, mut schema): (String, Value)| {
        let kind = if schema["type"].is_string() { take(&mut schema, "type") } else { "any".into() };
        (key, json!({"type": kind, "description": described(&take(&mut schema, "description"), &schema)}))
    };
    let (function, mut rest) = (&tool["function"], tool["function"]["parameters"].clone());
    let [_, properties, required] = ["type", "properties", "required"].map(|key| take(&mut rest, key));
    let properties: Map<_, _> = properties.as_object().cloned().into_iter().flatten().map(property).collect();
    let required: Vec<_> = required.as_array().into_iter().flatten().filter(|key| key.is_string()).collect();
    json!({"type": "function", "function": {
        "name": function["name"], "description": described(&function["description"], &rest),
        "parameters": {"type": "object", "properties": properties, "required": required},
    }})
}

/// Text for the system prompt.
pub(crate) fn instructions(tools: &[Value], syntax: &Syntax) -> String {
    let list = tools.iter().map(json::dumps).collect::<Vec<_>>().join("\n");
    let example = syntax.write(&[("function_name", &json!({"parameter": "value"}))]);
    format!(
        "# Tools\n\nYou can call these functions:\n<tools>\n{list}\n</tools>\n\nWrite each call like this:\n{example}"
    )
}
