//! Reads one tool call, a character at a time.

use super::json::Json;
use super::object::Object;
use super::pairs::Pairs;
use crate::schema::Tool;
use crate::syntax::{DEEPSEEK_SEPARATOR, Form, KIMI_ARGUMENTS, Syntax, is_name};

/// The most that stands between the start of a call and its arguments.
pub(super) const MAX_HEAD_BYTES: usize = 512;

pub(super) struct Malformed;

/// What is known of a call so far.
#[derive(Clone, Default)]
pub(super) struct Found {
    pub name: Option<String>,
    /// The JSON text that has not been passed on.
    pub arguments: String,
    /// Whether the name and all arguments are known.
    pub complete: bool,
}

#[derive(Clone)]
pub(super) struct Call {
    /// All its text, in case it proves to be no call.
    pub raw: String,
    pub found: Found,
    /// Whether it has been passed on as a call.
    pub announced: bool,
    reader: Reader,
}

#[derive(Clone)]
enum Reader {
    Object(Object),
    Head(String),
    Arguments(Json),
    Pairs(Pairs),
}

impl Call {
    pub(super) fn new(syntax: &Syntax, raw: String) -> Self {
        let reader = match syntax.form {
            Form::Object | Form::List | Form::Bare => Reader::Object(Object::default()),
            Form::Pairs(tags) => Reader::Pairs(Pairs::new(tags, syntax.call[1].trim())),
            _ => Reader::Head(String::new()),
        };
        Self { raw, found: Found::default(), announced: false, reader }
    }

    /// One of which only the arguments follow.
    pub(super) fn named(name: &str, raw: String) -> Self {
        let found = Found { name: Some(name.to_owned()), ..Found::default() };
        Self { raw, found, announced: false, reader: Reader::Arguments(Json::default()) }
    }

    /// Whether the character ends the call. One that gives an error is not taken.
    pub(super) fn feed(&mut self, character: char, syntax: &Syntax, tools: &[Tool]) -> Result<bool, Malformed> {
        let found = &mut self.found;
        let ended = match &mut self.reader {
            Reader::Object(object) => {
                // Without markup, only the name tells a call from an answer in JSON.
                let accepts = |name: &str| match syntax.form {
                    Form::Bare => tools.iter().any(|tool| tool.name == name),
                    _ => is_name(name),
                };
                object.feed(character, found, accepts)?
            }
            Reader::Pairs(pairs) => pairs.feed(character, found, tools)?,
            Reader::Head(head) if character == '{' => {
                found.name = Some(name_in(head, syntax).ok_or(Malformed)?.to_owned());
                self.reader = Reader::Arguments(Json::default());
                return self.feed(character, syntax, tools);
            }
            Reader::Head(head) if head.len() >= MAX_HEAD_BYTES => return Err(Malformed),
            Reader::Head(head) => {
                head.push(character);
                let without_arguments = head.strip_suffix(syntax.call[1]).filter(|_| !syntax.call[1].is_empty());
                if let Some(head) = without_arguments {
                    let name = Some(name_in(head, syntax).ok_or(Malformed)?.to_owned());
                    *found = Found { name, arguments: "{}".into(), complete: true };
                }
                found.complete
            }
            Reader::Arguments(json) if json.depth() == 0 && character.is_whitespace() => false,
            Reader::Arguments(json) => {
                json.feed(character, &mut found.arguments)?;
                found.complete = json.depth() == 0;
                found.complete
            }
        };
        self.raw.push(character);
        Ok(ended)
    }
}

fn name_in<'a>(head: &'a str, syntax: &Syntax) -> Option<&'a str> {
    let head = head.trim();
    let head = head.strip_prefix(syntax.call[0]).unwrap_or(head).trim();
    let name = match syntax.form {
        Form::DeepSeek => head.strip_suffix(DEEPSEEK_SEPARATOR)?,
        Form::DeepSeekFenced => head.split_once(DEEPSEEK_SEPARATOR)?.1.split('`').next()?,
        Form::Kimi => {
            let id = head.strip_suffix(KIMI_ARGUMENTS)?;
            let id = id.strip_prefix("functions.").unwrap_or(id);
            id.rsplit_once(':').map_or(id, |(name, _)| name)
        }
        _ => head.split('[').next()?,
    };
    Some(name.trim()).filter(|name| is_name(name))
}
