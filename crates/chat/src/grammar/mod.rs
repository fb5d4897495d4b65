//! Grammars that hold an answer to `tool_choice` and the response format, in the model's own markup.

mod calls;
mod format;
mod gbnf;
mod json;
mod lark;
mod members;
mod pairs;

use std::collections::HashSet;

use self::lark::{Lark, any_of};
use crate::regular::Regular;
use crate::schema::{Budget, Tool};
use crate::syntax::{CHANNEL, Form, HERMES, MESSAGE, Markup};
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
    /// The prompt ends in the midst of the answer's text.
    Over,
}

/// For the completion of raw text, which has no markup. None if the model is free.
pub fn completion_grammar(format: &ResponseFormat) -> Result<Option<String>, Error> {
    let markup = Markup::spelled(&HERMES);
    let mut lark = Lark::new(&markup);
    Ok(format::write(&mut lark, format, None, &Budget::new())?.map(|start| lark.finish(&start)))
}

/// None if the model is free.
pub(crate) fn grammar(
    conversation: &Conversation,
    tools: &[Tool],
    markup: &Markup,
    thinking: Thinking,
) -> Result<Option<String>, Error> {
    let (mut lark, budget, form) = (Lark::new(markup), Budget::new(), markup.syntax.form);
    let (choice, mut names) = (&conversation.tool_choice, HashSet::new());
    let is_chosen = |tool: &&Tool| match choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name == *name,
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    let callable: Vec<&Tool> = tools.iter().filter(is_chosen).filter(|tool| names.insert(&tool.name)).collect();
    let several = conversation.parallel_tool_calls && !matches!(choice, ToolChoice::Named(_));
    let most = if several && markup.syntax.allows_several_calls() { MAX_CALLS } else { 1 };
    let is_forced = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
    let format = if is_forced { &ResponseFormat::Text } else { &conversation.response_format };
    let formatted = format::write(&mut lark, format, Some(markup.think[0]), &budget)?;
    let limits_calls = tools.iter().any(|tool| tool.strict || *choice == ToolChoice::None);
    if !is_forced && formatted.is_none() && !limits_calls {
        return Ok(None);
    }

    let opener = markup.syntax.openers.first().copied().unwrap_or_default();
    // A call without an opener cannot follow text.
    let may_call = !callable.is_empty() && (thinking != Thinking::Over || !opener.is_empty());
    let calls = may_call.then(|| calls::after_opener(&mut lark, &callable, most, &budget)).transpose()?;
    let mut options = Vec::new();
    if is_forced || formatted.is_some() {
        options.extend(calls.map(|calls| format!("{} {calls}", lark.exact(opener))));
        options.extend(formatted.map(|formatted| answer(&lark, &formatted, thinking)));
    } else {
        let texts = match form {
            Form::Bare if thinking != Thinking::Over => Regular::new(r"\s*[^{\s](?s:.*)"),
            _ => Regular::anything(),
        };
        let text = lark.text(&texts, if form == Form::Harmony { markup.syntax.fillers } else { markup.syntax.openers });
        options.push(answer(&lark, &format!("{text}?"), thinking));
        options.extend(calls.map(|calls| match opener {
            "" => calls,
            _ => format!("{} {calls}", lark.until(&text, "", opener)),
        }));
    }
    let reasoning = reasoning(&mut lark, thinking);
    Ok(Some(lark.finish(&format!("{reasoning} {}", any_of(options)))))
}

fn answer(lark: &Lark, body: &str, thinking: Thinking) -> String {
    if lark.markup.syntax.form != Form::Harmony || thinking == Thinking::Over {
        return body.to_owned();
    }
    let (channel, kind) = (lark.exact(&format!("{CHANNEL}final")), lark.exact(" <|constrain|>json"));
    format!("{channel} ({kind})? {} {body}", lark.exact(MESSAGE))
}

fn reasoning(lark: &mut Lark, thinking: Thinking) -> String {
    if matches!(thinking, Thinking::None | Thinking::Over) {
        return String::new();
    }
    let (open, close, after) = match (lark.markup.syntax.form, lark.markup.think) {
        (Form::Harmony, _) => {
            (lark.exact(&format!("{CHANNEL}analysis{MESSAGE}")), "<|end|>", lark.exact("<|start|>assistant"))
        }
        (_, [open, close]) => (format!("gap {}", lark.exact(open)), close, "gap".to_owned()),
    };
    let text = lark.text(&Regular::anything(), &[close]);
    let rest = format!("{} {after}", lark.until(&text, "", close));
    if thinking == Thinking::Begun { rest } else { format!("({open} {rest})?") }
}
