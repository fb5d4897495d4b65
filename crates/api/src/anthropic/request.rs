//! Anthropic's messages as a conversation.

use crate::ApiError;
use crate::fields::Field;
use crate::messages::Messages;
use crate::question::{self, Prompt};
use pyrosome_chat::{Conversation, Reasoning, ResponseFormat, ToolChoice};
use serde_json::{Map, Value};

/// Claude Code starts its system prompt with this line, whose end changes with each request. It means nothing to the
/// model, and would keep all that follows it out of the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub(super) fn prompt(body: &Field) -> Result<Prompt, ApiError> {
    body.refuse(&["container", "mcp_servers"])?;
    let (mut messages, turns) = (Messages::default(), body.get("messages").list()?);
    if turns.is_empty() {
        return Err(body.get("messages").invalid("is empty; give at least one"));
    }
    add_system(&body.get("system"), &mut messages)?;
    for turn in &turns {
        add_turn(turn, &mut messages)?;
    }
    // An empty last turn of the assistant's starts its answer with nothing.
    messages.0.pop_if(|last| last["role"] == "assistant" && last["content"] == "" && last["tool_calls"].is_null());
    let choice = body.get("tool_choice");
    Prompt::chat(Conversation {
        continue_final_message: messages.end_in_prefill(),
        messages: messages.0,
        tools: tools(&body.get("tools"))?,
        tool_choice: tool_choice(&choice)?,
        parallel_tool_calls: !choice.get("disable_parallel_tool_use").is_true()?,
        response_format: format(&body.get("output_config").get("format").or(body.get("output_format")))?,
        reasoning: reasoning(body)?,
        template_arguments: question::template_arguments(body)?,
    })
}

fn without_billing_header(text: &str) -> &str {
    let start = text.trim_start();
    match start.get(..BILLING_HEADER.len()).is_some_and(|name| name.eq_ignore_ascii_case(BILLING_HEADER)) {
        true => start.split_once('\n').map_or("", |(_, rest)| rest.trim_start_matches(['\r', '\n'])),
        false => text,
    }
}

fn add_system(content: &Field, messages: &mut Messages) -> Result<(), ApiError> {
    let blocks = content.one_or_more().iter().map(Field::content).collect::<Result<Vec<_>, _>>()?;
    let texts: Vec<_> =
        blocks.iter().map(|text| without_billing_header(text)).filter(|text| !text.is_empty()).collect();
    if !texts.is_empty() {
        messages.say("system", &texts.join("\n"));
    }
    Ok(())
}

fn add_turn(turn: &Field, messages: &mut Messages) -> Result<(), ApiError> {
    let (role, content) = (question::role(turn)?, turn.get("content"));
    if !content.is_set() {
        return Err(content.invalid("is missing"));
    }
    if role == "system" {
        return add_system(&content, messages);
    }
    let (mut texts, mut has_results) = (Vec::new(), false);
    for block in content.one_or_more() {
        match block.kind() {
            "thinking" => messages.think(block.get("thinking").required_text()?),
            // Only Anthropic's own models can read it.
            "redacted_thinking" => {}
            "tool_use" => {
                let input = block.get("input").object()?.cloned().unwrap_or_default();
                messages.call(block.get("id").text()?, block.get("name").required_text()?, input.into());
            }
            "tool_result" => {
                let lead = if block.get("is_error").is_true()? { "Error: " } else { "" };
                let id = block.get("tool_use_id").required_text()?;
                messages.result(Some(id), None, &(lead.to_owned() + &texts_of(&block.get("content"))?));
                has_results = true;
            }
            _ => texts.push(text_of(&block)?),
        }
    }
    // Templates want results right after their calls, so text around them comes last.
    if !texts.is_empty() || !has_results {
        messages.say(&role, &texts.join("\n"));
    }
    Ok(())
}

fn texts_of(content: &Field) -> Result<String, ApiError> {
    Ok(content.one_or_more().iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn text_of(block: &Field) -> Result<String, ApiError> {
    let source = block.get("source");
    let text = match (block.kind(), source.kind()) {
        ("tool_reference", _) => return Ok(block.get("tool_name").required_text()?.to_owned()),
        ("document", "text") => source.get("data").content()?,
        ("document", "content") => source.get("content").content()?,
        ("document", _) => return Err(source.unsupported_kind("a document of plain text")),
        ("search_result", _) => block.get("content").content()?,
        _ => return block.content(),
    };
    let headings = [block.get("title").text()?, source.value.as_str(), block.get("context").text()?];
    Ok(headings.into_iter().flatten().chain([text.as_str()]).collect::<Vec<_>>().join("\n"))
}

fn tools(list: &Field) -> Result<Vec<Value>, ApiError> {
    let (own, built_in): (Vec<_>, Vec<_>) =
        list.list()?.into_iter().partition(|tool| ["", "custom"].contains(&tool.kind()));
    let convert = |tool: &Field| {
        let fields =
            [("name", "name"), ("description", "description"), ("parameters", "input_schema"), ("strict", "strict")];
        let function: Map<_, _> =
            fields.iter().map(|(to, from)| (to.to_string(), tool.get(from).value.clone())).collect();
        question::tool(tool, function)
    };
    let tools = own.iter().map(convert).collect::<Result<Vec<_>, _>>()?;
    question::check_built_in_tools(&tools, built_in.first())?;
    Ok(tools)
}

fn tool_choice(choice: &Field) -> Result<ToolChoice, ApiError> {
    choice.object()?;
    match choice.kind() {
        "" | "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "any" => Ok(ToolChoice::Required),
        "tool" => Ok(ToolChoice::Named(choice.get("name").required_text()?.to_owned())),
        _ => Err(choice.unsupported_kind("auto, any, tool or none")),
    }
}

fn format(format: &Field) -> Result<ResponseFormat, ApiError> {
    match format.kind() {
        _ if !format.is_set() => Ok(ResponseFormat::Text),
        "json_schema" => Ok(ResponseFormat::JsonSchema(format.get("schema").required_object()?.clone().into())),
        _ => Err(format.unsupported_kind("json_schema")),
    }
}

/// Thinking is off unless it is asked for. Templates know no budget, so that stands for an effort.
fn reasoning(body: &Field) -> Result<Reasoning, ApiError> {
    let thinking = body.get("thinking");
    thinking.object()?;
    if ["", "disabled"].contains(&thinking.kind()) {
        return Ok(Reasoning { enabled: Some(false), effort: None });
    }
    let by_budget = thinking.get("budget_tokens").integer(0..=i64::MAX)?.map(|budget| match budget {
        ..4096 => "low",
        4096..16_384 => "medium",
        _ => "high",
    });
    let effort = question::reasoning(&body.get("output_config").get("effort"))?.effort;
    Ok(Reasoning { enabled: Some(true), effort: effort.or(by_budget.map(str::to_owned)) })
}
