//! The rules for arguments as tagged keys and values, in which strings have no quotes.

use serde_json::Value;

use super::json::{Json, Writer};
use super::lark::{Lark, Spelling, containing, literal};
use super::members::Members;
use crate::regular::Regular;
use crate::schema::{ANY, Budget, Count, Flaw, Form, Kind, Object, Parameter, Schema, Tool};
use crate::syntax::{MAX_NAME_BYTES, Tags};

/// Keys that the parser reads back as they are.
const KEY: &str = r"[^<>\s](?:[^<>\n]{0,62}[^<>\s])?";
/// The texts that the parser may take for each kind of value.
const LOOKALIKES: [(Kind, &str); 6] = [
    (Kind::Null, "null|None"),
    (Kind::Boolean, "[tT]rue|[fF]alse"),
    (Kind::Integer, NUMBER),
    (Kind::Fraction, NUMBER),
    (Kind::Array, r"\[(?s:.*)"),
    (Kind::Object, r"\{(?s:.*)"),
];
const NUMBER: &str = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?";

pub(super) struct Pairs<'p> {
    pub tags: &'static Tags,
    pub json: &'p Json,
    pub budget: &'p Budget,
}

impl Pairs<'_> {
    /// Any arguments, up to the call's closing tag.
    pub(super) fn any(&self, lark: &mut Lark) -> String {
        let (key, value) = (lark.texts(&Regular::new(KEY), Spelling::Raw), self.any_value(lark));
        let (pair, [lead, end]) = (self.pair(lark, &key, &value), self.markup(lark));
        lark.rule(&format!("({lead} {pair})* {end}"))
    }

    /// The schema's arguments, up to the call's closing tag.
    pub(super) fn write(&self, lark: &mut Lark, tool: &Tool, schema: &Schema) -> Result<String, Flaw> {
        let (mut writer, mut options) = (self.json.writer(lark, schema), Vec::new());
        for form in schema.root.iter().flat_map(|&shape| &schema.shapes[shape]) {
            if let Form::Object(object) = form {
                options.extend(self.members(&mut writer, tool, object)?);
            }
        }
        writer.finish().ok_or_else(Flaw::too_large)?;
        let cause = "no arguments that fit it can be written in this model's syntax, whose strings have no quotes";
        lark.either(options).ok_or_else(|| Flaw::whole(cause))
    }

    /// The rules for what stands before each pair, and after the last.
    fn markup(&self, lark: &mut Lark) -> [String; 2] {
        [self.tags.key[0], self.tags.end].map(|tag| {
            let body = if tag.is_empty() { literal("") } else { format!("gap {}", lark.exact(tag)) };
            lark.rule(&body)
        })
    }

    fn pair(&self, lark: &mut Lark, key: &str, value: &str) -> String {
        let start = match self.tags.value[0] {
            "" => literal(self.tags.padding),
            open => format!("gap {}", lark.exact(open)),
        };
        let between = format!("{} {start}", lark.exact(self.tags.key[1]));
        format!("{} {} {value}", lark.rule(key), lark.rule(&between))
    }

    fn members(&self, writer: &mut Writer, tool: &Tool, object: &Object) -> Result<Option<String>, Flaw> {
        let (mut listed, mut others) = (Vec::new(), Vec::new());
        for member in &object.members {
            let key = member.key;
            let is_readable = key == key.trim() && key.len() <= MAX_NAME_BYTES && !key.contains(self.tags.key[1]);
            match self.value(writer, &member.value, &Parameter::read(tool, Some(key), self.budget)?)? {
                Some(value) if is_readable => {
                    listed.push((self.pair(writer.lark, &literal(key), &value), member.is_required))
                }
                _ if member.is_required => return Ok(None),
                _ => {}
            }
        }
        for (keys, value) in &object.others {
            let keys = keys.and(&Regular::new(KEY));
            let value = self.value(writer, value, &Parameter::read(tool, None, self.budget)?)?;
            if let (Some(value), Some(true)) = (value, self.budget.has_any(&keys)?) {
                let key = writer.lark.texts(&keys, Spelling::Raw);
                others.push(self.pair(writer.lark, &key, &value));
            }
        }
        let ([lead, end], other) = (self.markup(writer.lark), writer.lark.either(others));
        Ok(Members { listed, other, count: object.count, leads: [lead.clone(), lead], end }.write(writer.lark))
    }

    fn any_value(&self, lark: &mut Lark) -> String {
        let text = lark.texts(&Regular::anything().without(&self.closing()), Spelling::Raw);
        let value = lark.until(&text, self.tags.padding, self.tags.value[1]);
        lark.rule(&value)
    }

    /// The parser ends a value at its closing tag, be that a special token or spelled.
    fn closing(&self) -> Regular {
        containing(&Regular::literal(self.tags.value[1]))
    }

    /// A value with its closing tag. None if none can be written.
    fn value(&self, writer: &mut Writer, shapes: &[usize], parameter: &Parameter) -> Result<Option<String>, Flaw> {
        if shapes == [ANY] {
            return Ok(Some(self.any_value(writer.lark)));
        }
        let (padding, close, schema) = (self.tags.padding, self.tags.value[1], writer.schema);
        let lookalikes = LOOKALIKES.iter().filter(|(kind, _)| parameter.may_be(*kind));
        let misread =
            lookalikes.fold(self.closing(), |all, (_, texts)| all.or(&Regular::new(&format!(r"\s*(?:{texts})\s*"))));
        // A string would swallow the start of a number or a word, so they all share a terminal.
        let (mut words, mut texts, mut options) = (Vec::new(), Vec::new(), Vec::new());
        for form in shapes.iter().flat_map(|&shape| &schema.shapes[shape]) {
            match form {
                _ if writer.lark.is_full() => return Err(Flaw::too_large()),
                Form::Literals(values) => {
                    self.budget.spend(values.len())?;
                    words.extend(values.iter().flat_map(|value| self.spellings(value, parameter)));
                }
                Form::Text(Count { least, most }) => {
                    texts.push(writer.lark.texts(&Regular::of_length(*least, *most).without(&misread), Spelling::Raw));
                }
                Form::Matching(matching) => {
                    let readable = matching.without(&misread);
                    let has_any = self.budget.has_any(&readable)?.ok_or_else(Flaw::too_large)?;
                    texts.extend(has_any.then(|| writer.lark.texts(&readable, Spelling::Raw)));
                }
                Form::Number(numbers) if numbers.multiples.is_none() => {
                    texts.push(writer.lark.texts(&numbers.texts(), Spelling::Raw));
                }
                _ => {
                    let json = writer.form(form).ok_or_else(Flaw::too_large)?;
                    options.push(format!("{json} {}", writer.lark.exact(&[padding, close].concat())));
                }
            }
        }
        let lark = &mut *writer.lark;
        texts.extend((!words.is_empty()).then(|| lark.texts(&Regular::words(words), Spelling::Raw)));
        options.extend((!texts.is_empty()).then(|| lark.until(&texts.join(" | "), padding, close)));
        Ok(lark.either(options))
    }

    fn spellings(&self, value: &Value, parameter: &Parameter) -> Vec<String> {
        let python = match value {
            Value::String(text) if text.contains(self.tags.value[1]) || parameter.json(text).is_some() => {
                return Vec::new();
            }
            Value::String(text) => return vec![text.clone()],
            Value::Null => Some("None"),
            Value::Bool(is_true) => Some(if *is_true { "True" } else { "False" }),
            _ => None,
        };
        python.map(str::to_owned).into_iter().chain([self.json.spell(value)]).collect()
    }
}
