//! The input items of a response, after those of the response before it, as a conversation.

use super::Store;
use super::tools::{INPUT, Origins, Tools, name_in};
use crate::ApiError;
use crate::fields::Field;
use crate::messages::Messages;
use crate::openai::request::{response_format, tool_choice};
use crate::question::{self, Prompt};
use pyrosome_chat::Conversation;
use serde_json::{Value, json};

/// Looking one up parses a stored response.
const MAX_REFERENCES: usize = 4096;

pub(super) struct Input {
    pub prompt: Prompt,
    /// All of them, with references resolved. `instructions` are not among them, and so last for one response.
    pub items: Vec<Value>,
    pub tools: Origins,
}

impl Input {
    pub fn read(body: &Field, store: &Store) -> Result<Self, ApiError> {
        body.refuse(&["conversation", "prompt"])?;
        let previous = body.get("previous_response_id").text()?.filter(|id| !id.is_empty());
        let earlier = previous.map(|id| store.history(id).map_err(|error| error.about("previous_response_id")));
        let mut lists = json!({"earlier": [], "input": []});
        lists["earlier"] = earlier.transpose()?.unwrap_or_default().into();
        lists["input"] = resolve(&body.get("input"), store)?.into();

        let (mut messages, mut tools, root) = (Messages::default(), Tools::default(), Field::root(&lists)?);
        if body.get("instructions").is_used() {
            messages.say("system", &body.get("instructions").content()?);
        }
        tools.add(&body.get("tools"), None)?;
        let items = [root.get("earlier").list()?, root.get("input").list()?].concat();
        if items.is_empty() {
            return Err(body.get("input").invalid("is empty; give a string or at least one item"));
        }
        for item in &items {
            add(item, &mut messages, &mut tools)?;
        }
        let Tools { mut functions, origins, built_in } = tools;
        question::check_built_in_tools(&functions, built_in.as_ref())?;
        let format = body.get("text").get("format");
        let prompt = Prompt::chat(Conversation {
            messages: messages.0,
            tool_choice: tool_choice(&body.get("tool_choice"), &mut functions, name_in)?,
            tools: functions,
            parallel_tool_calls: body.get("parallel_tool_calls").flag()?.unwrap_or(true),
            response_format: response_format(&format, &format.get("schema"))?,
            reasoning: question::reasoning(&body.get("reasoning").get("effort"))?,
            continue_final_message: false,
            template_arguments: question::template_arguments(body)?,
        })?;
        Ok(Self { prompt, items: items.iter().map(|item| item.value.clone()).collect(), tools: origins })
    }
}

fn resolve(input: &Field, store: &Store) -> Result<Vec<Value>, ApiError> {
    if let Some(text) = input.value.as_str() {
        return Ok(vec![question::message("user", text)]);
    }
    let is_reference = |item: &Field| match item.kind() {
        "" => item.get("id").is_set() && !item.get("role").is_set(),
        kind => kind == "item_reference",
    };
    let items = input.list()?;
    if items.iter().filter(|item| is_reference(item)).count() > MAX_REFERENCES {
        return Err(input.invalid(format!("has over {MAX_REFERENCES} references; use previous_response_id")));
    }
    let mut parsed = 0;
    let resolve = |item: &Field| match is_reference(item) {
        true => store.item(item.get("id").required_text()?, &mut parsed),
        false => Ok(item.value.clone()),
    };
    items.iter().map(resolve).collect()
}

fn add<'v>(item: &Field<'v>, messages: &mut Messages, tools: &mut Tools<'v>) -> Result<(), ApiError> {
    let id = item.get("call_id").text()?;
    match item.kind() {
        "message" | "" => messages.say(&question::role(item)?, &item.get("content").content()?),
        "reasoning" => {
            let parts = if item.get("content").is_used() { item.get("content") } else { item.get("summary") };
            for part in parts.list()? {
                messages.think(part.get("text").required_text()?);
            }
        }
        "function_call" => messages.call(id, &name_in(item)?, item.get("arguments").required_text()?.into()),
        "custom_tool_call" => messages.call(id, &name_in(item)?, json!({INPUT: item.get("input").required_text()?})),
        "function_call_output" | "custom_tool_call_output" => {
            messages.result(id, name_in(item).ok().as_deref(), &item.get("output").content()?);
        }
        "additional_tools" => tools.add(&item.get("tools"), None)?,
        _ => return Err(item.unsupported_kind("messages, reasoning, and function or custom calls with their outputs")),
    }
    Ok(())
}
