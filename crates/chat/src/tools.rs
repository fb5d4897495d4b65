//! A request's tools: checked, and described for a template that does not list them.

use serde_json::{Value, json};

use crate::schema::Tool;
use crate::syntax::{Syntax, is_name};
use crate::{Conversation, Error, ToolChoice, json};

pub(crate) fn read(conversation: &Conversation) -> Result<Vec<Tool>, Error> {
    let invalid = |reason| Err(Error::Invalid { reason });
    let mut tools = Vec::new();
    for (index, tool) in conversation.tools.iter().enumerate() {
        let function = &tool["function"];
        let Some(name) = function["name"].as_str().filter(|name| is_name(name)) else {
            return invalid(format!("tool {index} needs a name of letters, digits, `_`, `-` and `.`"));
        };
        let parameters = match &function["parameters"] {
            Value::Null => no_parameters(),
            Value::Object(schema) if schema.is_empty() => no_parameters(),
            schema @ Value::Object(_) => schema.clone(),
            _ => return invalid(format!("the parameters of the tool {name} must be a JSON schema")),
        };
        tools.push(Tool { name: name.into(), parameters, strict: function["strict"] == true });
    }
    match &conversation.tool_choice {
        ToolChoice::Required if tools.is_empty() => invalid("tool_choice requires a call; give some tools".into()),
        ToolChoice::Named(name) if !tools.iter().any(|tool| tool.name == *name) => {
            invalid(format!("tool_choice names {name:.100}, which is not among the tools; add it or name another"))
        }
        _ => Ok(tools),
    }
}

fn no_parameters() -> Value {
    json!({"type": "object", "properties": {}})
}

/// Fills in what is optional in the API and not in some templates.
pub(crate) fn make_whole(tool: &mut Value) {
    let function = &mut tool["function"];
    for (key, default) in [("description", json!("")), ("parameters", no_parameters())] {
        if function[key].is_null() {
            function[key] = default;
        }
    }
    if function["parameters"]["properties"].is_null() {
        function["parameters"]["properties"] = json!({});
    }
}

/// Text for the system prompt.
pub(crate) fn instructions(tools: &[Value], syntax: &Syntax) -> String {
    let list = tools.iter().map(json::dumps).collect::<Vec<_>>().join("\n");
    let example = syntax.write(&[("function_name", r#"{"parameter": "value"}"#.into())]).unwrap_or_default();
    format!(
        "# Tools\n\nYou can call these functions:\n<tools>\n{list}\n</tools>\n\nWrite each call like this:\n{example}"
    )
}
