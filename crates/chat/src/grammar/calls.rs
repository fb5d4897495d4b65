//! The rules for tool calls.

use super::json::{Json, Style};
use super::lark::{Lark, any_of};
use super::pairs::Pairs;
use crate::Error;
use crate::schema::{Budget, Flaw, Schema, Tool};
use crate::syntax::known::{CHANNEL, MESSAGE};
use crate::syntax::{Arguments, ID, INDEX, Ids, NAME};

/// One to `most` calls, without the syntax's first opener.
pub(super) fn after_opener(lark: &mut Lark, tools: &[&Tool], most: usize, budget: &Budget) -> Result<String, Error> {
    let calls = &lark.markup.syntax.calls;
    let arguments = arguments(lark, tools, budget)?;
    let bodies: Vec<_> = arguments.iter().map(|(tool, arguments)| body(lark, &tool.name, arguments)).collect();
    let body = lark.rule(&format!("{} {}", any_of(bodies), lark.loose(&calls.call[1])));
    let start = [&*calls.section[0], &calls.call[0]].concat();
    let start = start.strip_prefix(calls.opener()).unwrap_or(&start);
    // Mistral's models may put a space before their list.
    let start = lark.loose(&if start.trim() == "[" { format!("\n{}", start.trim_start()) } else { start.to_owned() });
    let more = match calls.separator.as_ref().filter(|_| most > 1) {
        Some(separator) => {
            format!("({} {} {body}){{0,{}}}", lark.loose(separator), lark.loose(&calls.call[0]), most - 1)
        }
        None => String::new(),
    };
    Ok(format!("{start} {body} {more} {}", lark.loose(&calls.section[1])))
}

/// The rule for each tool's arguments. A tool that is not strict takes any if its schema cannot be followed.
fn arguments<'t>(lark: &mut Lark, tools: &[&'t Tool], budget: &Budget) -> Result<Vec<(&'t Tool, String)>, Error> {
    let calls = &lark.markup.syntax.calls;
    let json = Json::new(lark, Style::of_arguments(calls));
    let pairs =
        if let Arguments::Tags(tags) = &calls.arguments { Some(Pairs::new(lark, tags, &json, budget)) } else { None };
    let any = pairs.as_ref().map_or_else(|| json.any_arguments.clone(), |pairs| pairs.any(lark));
    let write = |lark: &mut Lark, tool: &Tool| {
        let schema = Schema::of_arguments(tool, budget)?;
        match &pairs {
            Some(pairs) => pairs.write(lark, tool, &schema),
            None => json.write_arguments(lark, &schema).ok_or_else(Flaw::too_large),
        }
    };
    let mut rules = Vec::new();
    for &tool in tools.iter().filter(|tool| tool.strict) {
        let refuse = |flaw: Flaw| flaw.refusal(&format!("the strict tool {}", tool.name), ", or set strict to false");
        rules.push((tool, write(lark, tool).map_err(refuse)?));
    }
    let mut has_room = true;
    for &tool in tools.iter().filter(|tool| !tool.strict) {
        let before = lark.size();
        let rule = has_room.then(|| write(lark, tool).ok()).flatten();
        if lark.is_full() {
            has_room = false;
            lark.shrink(before);
        }
        rules.push((tool, rule.filter(|_| has_room).unwrap_or_else(|| any.clone())));
    }
    Ok(rules)
}

fn body(lark: &mut Lark, name: &str, arguments: &str) -> String {
    let syntax = &lark.markup.syntax;
    let [start, end] =
        syntax.calls.envelope.as_ref().map_or(["", ""], |envelope| envelope.text.each_ref().map(|text| &**text));
    let head = [&syntax.calls.head, start].concat();
    // Models need not write an id that follows the name, since the client gets another.
    let id_after_name = head.find(NAME).and_then(|name| Some((name + NAME.len_utf8(), name + head[name..].find(ID)?)));
    let mut head = match id_after_name.filter(|_| start.is_empty()) {
        Some((start, id)) => with_optional(lark, &head, start..id + ID.len_utf8(), name),
        None => filled(lark, &head, name),
    };
    if syntax.turn.has_channels() {
        // The model names the recipient after the channel, and its template before.
        let channel = lark.rule(&lark.exact(&format!("{CHANNEL}commentary")));
        let kind = any_of([" <|constrain|>json", " <|constrain|> json", " json"].map(|text| lark.exact(text)));
        let (recipient, rest) = (lark.rule(&head), lark.rule(&format!("{kind}? {}", lark.exact(MESSAGE))));
        head = format!("({channel} {recipient} | {recipient} {channel}) {rest}");
    }
    let end = match end.rfind('"').filter(|_| end.contains(ID) && !end.contains(NAME)) {
        Some(last) => with_optional(lark, end, 0..last + 1, name),
        None => filled(lark, end, name),
    };
    format!("{head} {arguments} {end}")
}

fn with_optional(lark: &mut Lark, markup: &str, part: std::ops::Range<usize>, name: &str) -> String {
    let parts = [&markup[..part.start], &markup[part.clone()], &markup[part.end..]];
    let [before, part, after] = parts.map(|markup| filled(lark, markup, name));
    format!("{before} ({part})? {after}")
}

/// Markup with its slots. What all tools share is in rules, since there may be thousands.
fn filled(lark: &mut Lark, markup: &str, name: &str) -> String {
    let id = if lark.markup.syntax.calls.ids == Ids::Short { "/[a-zA-Z0-9]{9}/" } else { "/[a-zA-Z0-9_-]{1,64}/" };
    let mut rules = Vec::new();
    for part in markup.split_inclusive([ID, INDEX]) {
        // The lexer never steps back, so a name is one terminal with the text around it.
        for term in lark.terms(part.trim_end_matches([ID, INDEX])) {
            rules.push(if term.contains(NAME) { term.replace(NAME, name) } else { lark.rule(&term) });
        }
        rules.extend(part.ends_with(ID).then(|| lark.rule(id)));
        rules.extend(part.ends_with(INDEX).then(|| lark.rule("/[0-9]{1,5}/")));
    }
    rules.join(" ")
}
