//! Grammars that hold an answer to `tool_choice` and the response format, in the model's own markup.

mod calls;
mod lark;

use serde_json::json;

use self::lark::{ANYTHING, Json, Lark, any_of};
use crate::schema::{self, Tool};
use crate::syntax::{CHANNEL, Form, MESSAGE, Markup};
use crate::{Conversation, Error, ResponseFormat, ToolChoice};

/// Bounds a forced answer.
const MAX_CALLS: usize = 16;

/// The reasoning that comes before the answer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Thinking {
    None,
    Optional,
    /// The prompt has opened it.
    Begun,
}

/// None if the model is free.
pub(crate) fn grammar(
    conversation: &Conversation,
    tools: &[Tool],
    markup: &Markup,
    thinking: Thinking,
) -> Result<Option<String>, Error> {
    let mut lark = Lark::new(markup);
    let choice = &conversation.tool_choice;
    let callable: Vec<&Tool> = match choice {
        ToolChoice::None => Vec::new(),
        ToolChoice::Named(name) => tools.iter().filter(|tool| tool.name == *name).take(1).collect(),
        ToolChoice::Auto | ToolChoice::Required => tools.iter().collect(),
    };
    let several = conversation.parallel_tool_calls && !matches!(choice, ToolChoice::Named(_));
    let most = if several && markup.syntax.allows_several_calls() { MAX_CALLS } else { 1 };
    let is_forced = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
    let schema = match &conversation.response_format {
        ResponseFormat::Text => None,
        ResponseFormat::JsonObject => Some(json!({"type": "object"})),
        ResponseFormat::JsonSchema(schema) => Some(schema.clone()),
    };
    let limits_calls = tools.iter().any(|tool| tool.strict || *choice == ToolChoice::None);
    if !is_forced && schema.is_none() && !limits_calls {
        return Ok(None);
    }

    let opener = markup.syntax.openers.first().copied().unwrap_or_default();
    let calls = (!callable.is_empty()).then(|| calls::after_opener(&mut lark, &callable, most)).transpose()?;
    let mut options = Vec::new();
    if is_forced || schema.is_some() {
        options.extend(calls.map(|calls| format!("{} {calls}", lark.exact(opener))));
        if let Some(mut schema) = schema.filter(|_| !is_forced) {
            schema::close(&mut schema);
            let json = lark.json(schema, Json::Answer);
            options.push(answer(&lark, &json));
        }
    } else {
        let pattern = if markup.syntax.form == Form::Bare { r"/\s*[^{\s](?s:.*)/" } else { ANYTHING };
        let is_harmony = markup.syntax.form == Form::Harmony;
        let text = lark.text(pattern, if is_harmony { markup.syntax.fillers } else { markup.syntax.openers });
        options.push(answer(&lark, &format!("{text}?")));
        options.extend(calls.map(|calls| match opener {
            "" => calls,
            _ => format!("{} {calls}", lark.until(&text, "", opener)),
        }));
    }
    let reasoning = reasoning(&mut lark, thinking);
    Ok(Some(lark.finish(&format!("{reasoning} {}", any_of(options)))))
}

fn answer(lark: &Lark, body: &str) -> String {
    if lark.markup.syntax.form != Form::Harmony {
        return body.to_owned();
    }
    let (channel, kind) = (lark.exact(&format!("{CHANNEL}final")), lark.exact(" <|constrain|>json"));
    format!("{channel} ({kind})? {} {body}", lark.exact(MESSAGE))
}

fn reasoning(lark: &mut Lark, thinking: Thinking) -> String {
    if thinking == Thinking::None {
        return String::new();
    }
    let (open, close, after) = match (lark.markup.syntax.form, lark.markup.think) {
        (Form::Harmony, _) => {
            (lark.exact(&format!("{CHANNEL}analysis{MESSAGE}")), "<|end|>", lark.exact("<|start|>assistant"))
        }
        (_, [open, close]) => (format!("gap {}", lark.exact(open)), close, "gap".to_owned()),
    };
    let text = lark.text(ANYTHING, &[close]);
    let rest = format!("{} {after}", lark.until(&text, "", close));
    if thinking == Thinking::Begun { rest } else { format!("({open} {rest})?") }
}
