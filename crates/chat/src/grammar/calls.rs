//! The rules for tool calls in each syntax.

use super::json::{Json, Style};
use super::lark::{Lark, any_of, literal};
use super::pairs::Pairs;
use crate::Error;
use crate::schema::{Budget, Flaw, Schema, Tool};
use crate::syntax::{
    CHANNEL, DEEPSEEK_SEPARATOR, Form, KIMI_ARGUMENTS, MESSAGE, MISTRAL_ARGUMENTS, MISTRAL_ID, Syntax,
};

const MISTRAL_ID_PATTERN: &str = "/[a-zA-Z0-9]{9}/";

/// One to `most` calls, without the syntax's first opener.
pub(super) fn after_opener(lark: &mut Lark, tools: &[&Tool], most: usize, budget: &Budget) -> Result<String, Error> {
    let Syntax { section, call, separator, openers, .. } = *lark.markup.syntax;
    let arguments = arguments(lark, tools, budget)?;
    let bodies: Vec<_> = arguments.iter().map(|(tool, arguments)| body(lark, &tool.name, arguments)).collect();
    let body = lark.rule(&format!("{} {}", any_of(bodies), lark.loose(call[1])));
    let start = [section[0], call[0]].concat();
    let start = lark.loose(openers.first().and_then(|opener| start.strip_prefix(opener)).unwrap_or(&start));
    let more = match most - 1 {
        0 => String::new(),
        more => format!("({} {} {body}){{0,{more}}}", lark.loose(separator), lark.loose(call[0])),
    };
    Ok(format!("{start} {body} {more} {}", lark.loose(section[1])))
}

/// The rule for each tool's arguments. A tool that is not strict takes any if its schema cannot be followed.
fn arguments<'t>(lark: &mut Lark, tools: &[&'t Tool], budget: &Budget) -> Result<Vec<(&'t Tool, String)>, Error> {
    let tags = if let Form::Pairs(tags) = lark.markup.syntax.form { Some(tags) } else { None };
    let json = Json::new(lark, tags.map_or(Style::Arguments, |tags| Style::Before(tags.value[1])));
    let pairs = tags.map(|tags| Pairs { tags, json: &json, budget });
    let any = pairs.as_ref().map_or_else(|| json.any_object.clone(), |pairs| pairs.any(lark));
    let write = |lark: &mut Lark, tool: &Tool| {
        let schema = Schema::of_arguments(tool, budget)?;
        match &pairs {
            Some(pairs) => pairs.write(lark, tool, &schema),
            None => json.write(lark, &schema).ok_or_else(Flaw::too_large),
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

/// What all tools share is in rules, since there may be thousands.
fn body(lark: &mut Lark, name: &str, arguments: &str) -> String {
    let exact = |lark: &mut Lark, text: &str| lark.rule(&lark.exact(text));
    let object = |lark: &mut Lark, key: &str, end: &str| {
        format!("{} {arguments} {}", literal(&format!(r#"{{"name": "{name}", "{key}": "#)), lark.rule(end))
    };
    match lark.markup.syntax.form {
        Form::Object => object(lark, "arguments", r#""}""#),
        Form::Bare => object(lark, "parameters", r#""}""#),
        Form::List => object(lark, "arguments", &format!(r#"(", \"id\": \"" {MISTRAL_ID_PATTERN} "\"")? "}}""#)),
        Form::Pairs(tags) => {
            let [open, close] = tags.name.map(|tag| exact(lark, tag));
            format!("{open} {} {close} {arguments}", literal(name))
        }
        Form::Mistral => {
            let [id, separator] = [MISTRAL_ID, MISTRAL_ARGUMENTS].map(|text| lark.exact(text));
            format!("{} {} {arguments}", literal(name), lark.rule(&format!("({id} {MISTRAL_ID_PATTERN})? {separator}")))
        }
        Form::DeepSeek => format!("{} {} {arguments}", literal(name), exact(lark, DEEPSEEK_SEPARATOR)),
        Form::DeepSeekFenced => {
            let [kind, open, close] =
                [&format!("function{DEEPSEEK_SEPARATOR}"), "\n```json\n", "\n```"].map(|text| exact(lark, text));
            format!("{kind} {} {open} {arguments} {close}", literal(name))
        }
        Form::Kimi => {
            let number = lark.rule(&format!("/[0-9]{{1,5}}/ {}", lark.exact(KIMI_ARGUMENTS)));
            format!("{} {number} {arguments}", literal(&format!("functions.{name}:")))
        }
        Form::Harmony => {
            // The model names the recipient after the channel, and its template before.
            let channel = exact(lark, &format!("{CHANNEL}commentary"));
            let recipient = lark.rule(&literal(&format!(" to=functions.{name}")));
            let kind = any_of([" <|constrain|>json", " json"].map(|text| lark.exact(text)));
            let rest = lark.rule(&format!("{kind}? {}", lark.exact(MESSAGE)));
            format!("({channel} {recipient} | {recipient} {channel}) {rest} {arguments}")
        }
    }
}
