//! The rules for tool calls in each syntax.

use serde_json::{Map, Value};

use super::lark::{ANYTHING, Json, Lark, any_of, literal};
use crate::Error;
use crate::schema::{self, Branch, Tool};
use crate::syntax::{
    CHANNEL, DEEPSEEK_SEPARATOR, Form, KIMI_ARGUMENTS, MESSAGE, MISTRAL_ARGUMENTS, MISTRAL_ID, Syntax, Tags,
};

const MISTRAL_ID_PATTERN: &str = "/[a-zA-Z0-9]{9}/";

/// One to `most` calls, without the syntax's first opener.
pub(super) fn after_opener(lark: &mut Lark, tools: &[&Tool], most: usize) -> Result<String, Error> {
    let Syntax { section, call, separator, openers, .. } = *lark.markup.syntax;
    let bodies = tools.iter().map(|tool| body(lark, tool)).collect::<Result<Vec<_>, _>>()?;
    let body = lark.rule(&format!("{} {}", any_of(bodies), lark.loose(call[1])));
    let start = [section[0], call[0]].concat();
    let start = lark.loose(openers.first().and_then(|opener| start.strip_prefix(opener)).unwrap_or(&start));
    let more = match most - 1 {
        0 => String::new(),
        more => format!("({} {} {body}){{0,{more}}}", lark.loose(separator), lark.loose(call[0])),
    };
    Ok(format!("{start} {body} {more} {}", lark.loose(section[1])))
}

fn body(lark: &mut Lark, tool: &Tool) -> Result<String, Error> {
    let mut tool = tool.clone();
    schema::close(&mut tool.parameters);
    let (name, form) = (&tool.name, lark.markup.syntax.form);
    if let Form::Pairs(tags) = form {
        return pairs(lark, &tool, tags);
    }
    // Arguments are an object even if the schema does not say so.
    tool.parameters["type"] = "object".into();
    let arguments = lark.json(tool.parameters, Json::Arguments);
    let object = |key: &str| format!("{} {arguments}", literal(&format!(r#"{{"name": "{name}", "{key}": "#)));
    Ok(match form {
        Form::Object | Form::Pairs(_) => format!(r#"{} "}}""#, object("arguments")),
        Form::Bare => format!(r#"{} "}}""#, object("parameters")),
        Form::List => format!(r#"{} (", \"id\": \"" {MISTRAL_ID_PATTERN} "\"")? "}}""#, object("arguments")),
        Form::Mistral => {
            let [name, id, separator] = [name, MISTRAL_ID, MISTRAL_ARGUMENTS].map(|text| lark.exact(text));
            format!("{name} ({id} {MISTRAL_ID_PATTERN})? {separator} {arguments}")
        }
        Form::DeepSeek => format!("{} {arguments}", lark.exact(&format!("{name}{DEEPSEEK_SEPARATOR}"))),
        Form::DeepSeekFenced => {
            let head = lark.exact(&format!("function{DEEPSEEK_SEPARATOR}{name}\n```json\n"));
            format!(r#"{head} {arguments} "\n```""#)
        }
        Form::Kimi => {
            let id = literal(&format!("functions.{name}:"));
            format!("{id} /[0-9]{{1,5}}/ {} {arguments}", lark.exact(KIMI_ARGUMENTS))
        }
        Form::Harmony => {
            // The model names the recipient after the channel, and its template before.
            let (channel, recipient) = (format!("{CHANNEL}commentary"), format!(" to=functions.{name}"));
            let header = any_of(
                [[&channel, &recipient], [&recipient, &channel]]
                    .map(|[first, second]| lark.exact(&format!("{first}{second}"))),
            );
            let kind = any_of([" <|constrain|>json", " json"].map(|text| lark.exact(text)));
            format!("{header} {kind}? {} {arguments}", lark.exact(MESSAGE))
        }
    })
}

/// The parameters come in the order of the schema, as they do in JSON.
fn pairs(lark: &mut Lark, tool: &Tool, tags: &Tags) -> Result<String, Error> {
    let mut shapes = Vec::new();
    for shape in tool.shapes() {
        let required: Vec<&str> =
            shape["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let listed = shape["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        let unlisted = required.iter().copied().filter(|key| shape["properties"].get(key).is_none());
        let mut pairs = vec![literal("")];
        for key in listed.chain(unlisted) {
            let branches = schema::branches(&shape["properties"][key], &tool.parameters);
            let mut values = Vec::new();
            for branch in &branches {
                lark.check_size()?;
                values.push(value(lark, branch, &tool.parameters, tags));
            }
            let start = match tags.value[0] {
                "" => literal(tags.padding),
                open => format!("gap {}", lark.exact(open)),
            };
            let [open, close] = tags.key.map(|tag| lark.exact(tag));
            let pair = lark.rule(&format!("gap {open} {} {close} {start} {}", literal(key), any_of(values)));
            pairs.push(if required.contains(&key) { pair } else { pair + "?" });
        }
        shapes.push(pairs.join(" "));
    }
    let shapes = if shapes.is_empty() { String::new() } else { any_of(shapes) };
    let end = if tags.end.is_empty() { String::new() } else { format!("gap {}", lark.exact(tags.end)) };
    let [open, close] = tags.name.map(|tag| lark.exact(tag));
    Ok(format!("{open} {} {close} {shapes} {end}", literal(&tool.name)))
}

/// A value and its closing tag.
fn value(lark: &mut Lark, branch: &Branch, root: &Value, tags: &Tags) -> String {
    let close = tags.value[1];
    let words = |words: &[&str]| any_of(words.iter().map(|word| literal(word)));
    let value = match branch {
        Branch::Literal(Value::String(text)) => literal(text),
        Branch::Literal(Value::Null) | Branch::Typed("null", _) => words(&["null", "None"]),
        Branch::Literal(other) => literal(&other.to_string()),
        Branch::Typed("boolean", _) => words(&["true", "false", "True", "False"]),
        Branch::Typed("string", _) | Branch::Any => {
            let pattern = if let Branch::Typed(_, schema) = branch { string_pattern(schema) } else { ANYTHING.into() };
            let text = lark.text(&pattern, &[close]);
            return lark.until(&text, tags.padding, close);
        }
        Branch::Typed(kind, schema) => {
            let mut schema = (*schema).clone();
            schema["type"] = (*kind).into();
            lark.json(schema::standalone(schema, root), Json::Arguments)
        }
    };
    format!("{value} {}", lark.exact(&[tags.padding, close].concat()))
}

fn string_pattern(schema: &Value) -> String {
    let bound = |key: &str| schema[key].as_u64().map(|bound| bound.to_string());
    let length = match (bound("minLength"), bound("maxLength")) {
        (None, None) => ANYTHING.to_owned(),
        (least, most) => format!("/(?s:.{{{},{}}})/", least.as_deref().unwrap_or("0"), most.unwrap_or_default()),
    };
    let Some(pattern) = schema["pattern"].as_str() else { return length };
    // A schema's pattern matches anywhere unless it is anchored, and a grammar's matches the whole.
    let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
    let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (after, pattern) = anchored.map_or(("(?s:.*)", pattern), |rest| ("", rest));
    let mut converted = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match (character, (character == '\\').then(|| characters.next()).flatten()) {
            ('/', _) | (_, Some('/')) => converted.push_str(r"\x2F"),
            ('\n', _) | (_, Some('\n')) => converted.push_str(r"\n"),
            (_, Some('d')) => converted.push_str("[0-9]"),
            (_, Some('w')) => converted.push_str("[0-9A-Za-z_]"),
            ('\\', None) => converted.push_str(r"\\"),
            (_, escaped) => converted.extend([character].into_iter().chain(escaped)),
        }
    }
    format!("{length} & /{before}(?:{converted}){after}/")
}
