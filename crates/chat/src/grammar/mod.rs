//! Grammars that hold an answer to `tool_choice` and the response format, in the model's own markup.

mod calls;
mod format;
mod gbnf;
mod json;
mod lark;
mod members;
mod pairs;
mod strings;

use std::collections::HashSet;

use self::lark::{Lark, any_of};
use crate::markup::Markup;
use crate::regular::Regular;
use crate::schema::{Budget, Tool};
use crate::syntax::{Syntax, Turn, known};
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
    let markup = Markup::spelled(Syntax { turn: Turn::default(), calls: known::hermes() });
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
    let (mut lark, budget, Syntax { turn, calls: syntax }) = (Lark::new(markup), Budget::new(), &markup.syntax);
    let (choice, mut names) = (&conversation.tool_choice, HashSet::new());
    let is_chosen = |tool: &&Tool| match choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name == *name,
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    let callable: Vec<&Tool> = tools.iter().filter(is_chosen).filter(|tool| names.insert(&tool.name)).collect();
    let several = conversation.parallel_tool_calls && !matches!(choice, ToolChoice::Named(_));
    let most = if several { MAX_CALLS } else { 1 };
    let is_forced = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
    let format = if is_forced { &ResponseFormat::Text } else { &conversation.response_format };
    let formatted = format::write(&mut lark, format, Some(&turn.think[0]), &budget)?;
    let limits_calls = tools.iter().any(|tool| tool.needs_grammar || *choice == ToolChoice::None);
    if !is_forced && formatted.is_none() && !limits_calls {
        return Ok(None);
    }

    let (opener, is_continued) = (syntax.opener(), thinking == Thinking::Over);
    // A call without an opener or a message of its own cannot follow text.
    let may_call = !callable.is_empty() && (!is_continued || !opener.is_empty() || turn.messages.is_some());
    let calls = may_call.then(|| calls::after_opener(&mut lark, &callable, most, &budget)).transpose()?;
    let [open, close] = around_text(&lark, is_continued);
    let mut options = Vec::new();
    if is_forced || formatted.is_some() {
        // Some models write an empty text before their calls, or a line end.
        let gap = if is_forced { "gap" } else { "" };
        let lead = if turn.messages.is_some() { String::new() } else { format!("{open} {close} {gap}") };
        options.extend(calls.map(|calls| format!("{lead} {} {calls}", lark.exact(opener))));
        options.extend(formatted.map(|formatted| format!("{open} {formatted} {close}")));
    } else {
        let is_json_a_call = syntax.is_bare() && !is_continued;
        let texts = if is_json_a_call { Regular::new(r"\s*[^{\s](?s:.*)") } else { Regular::anything() };
        let message_bounds = turn.messages.iter().flat_map(|messages| [&turn.text_close, &messages.start]);
        let markers: Vec<_> = syntax.openers.iter().chain(message_bounds).map(String::as_str).collect();
        let text = lark.text(&texts, &markers);
        options.push(format!("{open} {text}? {close}"));
        if let Some(calls) = calls {
            let mut leads = Vec::new();
            if let Some(messages) = &turn.messages {
                leads.push(format!(
                    "{open} {}",
                    lark.until(&text, "", &[&turn.text_close, &messages.start, opener].concat())
                ));
                leads.extend((!is_continued).then(|| lark.exact(opener)));
            } else if opener.is_empty() {
                leads.push(lark.exact(""));
            } else {
                leads.push(format!("{open} {}", lark.until(&text, "", opener)));
                leads.extend((!close.is_empty()).then(|| format!("{open} {text}? {close} {}", lark.exact(opener))));
            }
            options.push(format!("{} {calls}", any_of(leads)));
        }
    }
    let start = turn.messages.as_ref().filter(|messages| !messages.is_first_begun && !is_continued);
    let start = start.map(|messages| lark.exact(&messages.start)).unwrap_or_default();
    let (reasoning, ending) = (reasoning(&mut lark, thinking), optional(&lark, [&turn.ending]));
    Ok(Some(lark.finish(&format!("{start} {reasoning} {} {ending}", any_of(options)))))
}

/// What may stand before and after the answer's text.
fn around_text(lark: &Lark, is_continued: bool) -> [String; 2] {
    let Turn { text_opens, text_close, messages, .. } = &lark.markup.syntax.turn;
    let open = match messages {
        _ if is_continued => String::new(),
        Some(_) => any_of(text_opens.iter().map(|open| lark.exact(open))),
        None => optional(lark, text_opens),
    };
    [open, optional(lark, messages.is_none().then_some(text_close))]
}

/// One of the tags or none. Those that are spelled could not be told from the text beside them, and are left out.
fn optional<'t>(lark: &Lark, tags: impl IntoIterator<Item = &'t String>) -> String {
    let special: Vec<_> =
        tags.into_iter().filter(|tag| lark.markup.starts_special(tag)).map(|tag| lark.exact(tag)).collect();
    if special.is_empty() { String::new() } else { format!("{}?", any_of(special)) }
}

fn reasoning(lark: &mut Lark, thinking: Thinking) -> String {
    if matches!(thinking, Thinking::None | Thinking::Over) {
        return String::new();
    }
    let Turn { think: [open, close], messages, closes_unopened, .. } = &lark.markup.syntax.turn;
    let (before, after) = match messages {
        Some(messages) => ("", lark.exact(&messages.start)),
        None => ("gap", "gap".to_owned()),
    };
    let text = lark.text(&Regular::anything(), &[close]);
    let (open, rest) = (lark.exact(open), lark.until(&text, "", close));
    match thinking {
        Thinking::Begun => format!("{rest} {after}"),
        _ if *closes_unopened => format!("({before} ({open} {rest} | {}) {after})?", lark.exact(close)),
        _ => format!("({before} {open} {rest} {after})?"),
    }
}
