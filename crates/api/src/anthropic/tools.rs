//! Anthropic's tools, and the blocks of a history that load and withdraw them.

use crate::ApiError;
use crate::content::describe;
use crate::fields::Field;
use crate::request;
use crate::tool_set::{Scope, ToolSet};
use serde_json::{Map, Value};

fn is_run_by_client(tool: &Field) -> bool {
    ["", "custom"].contains(&tool.kind())
}

fn function(tool: &Field) -> Result<Value, ApiError> {
    let fields =
        [("name", "name"), ("description", "description"), ("parameters", "input_schema"), ("strict", "strict")];
    let mut function: Map<_, _> =
        fields.iter().map(|(to, from)| (to.to_string(), tool.get(from).value.clone())).collect();
    let examples = tool.get("input_examples");
    if examples.is_used() {
        let description = tool.get("description").text()?.unwrap_or_default();
        function["description"] = format!("{description}\nExamples of input: {}", examples.value).trim_start().into();
    }
    request::tool(tool, function)
}

pub(super) fn declared(list: &Field) -> Result<ToolSet, ApiError> {
    let (own, built_in): (Vec<_>, Vec<_>) = list.list()?.into_iter().partition(is_run_by_client);
    let functions = own.iter().map(function).collect::<Result<Vec<_>, _>>()?;
    request::check_built_in_tools(&functions, built_in.first())?;
    // Nothing would load a deferred tool that is left to Anthropic's own search.
    let lists_all = built_in.iter().any(|tool| tool.kind().starts_with("tool_search"));
    let mut tool_set = ToolSet::default();
    for (tool, function) in own.iter().zip(functions) {
        tool_set.declare(function, None, lists_all || !tool.get("defer_loading").is_true()?);
    }
    Ok(tool_set)
}

/// What to tell the model, if the block changes the tools.
pub(super) fn change(block: &Field, tool_set: &mut ToolSet) -> Result<Option<String>, ApiError> {
    let named = |name: Field| name.required_text().map(|name| Scope::Tool(name.to_owned()));
    let tool = block.get("tool");
    Ok(Some(match (block.kind(), tool.kind()) {
        ("tool_reference", _) => tool_set.offer(named(block.get("tool_name"))?),
        ("tool_addition", "tool_reference") => tool_set.offer(named(tool.get("name"))?),
        ("tool_addition", "tool_definition") if is_run_by_client(&tool.get("definition")) => {
            tool_set.define(function(&tool.get("definition"))?, None)
        }
        ("tool_removal", "tool_reference") => tool_set.withdraw(named(tool.get("name"))?),
        ("tool_addition" | "tool_removal", _) => describe(block),
        _ => return Ok(None),
    }))
}
