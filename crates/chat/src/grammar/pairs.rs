//! The rules for arguments as tagged keys and values, in which strings have no quotes.

use serde_json::Value;

use super::json::{Json, Writer};
use super::lark::{Definition, Lark, Spelling, any_of, containing, literal};
use super::members::Members;
use crate::python;
use crate::regular::Regular;
use crate::schema::{ANY, Array, Budget, Count, Flaw, Form, Kind, Object, Parameter, Schema, Step, Tool};
use crate::syntax::{MAX_NAME_BYTES, Tags};

/// Keys that the parser reads back as they are.
const KEY: &str = r#"[^<>"/\s](?:[^<>"\n]{0,62}[^<>"\s])?"#;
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
/// Where lists and objects are tags too, each level has rules of its own. Deeper ones are written in JSON.
const MAX_NESTING: usize = 4;

pub(super) struct Pairs<'p> {
    tags: &'p Tags,
    json: &'p Json,
    budget: &'p Budget,
    /// The rule for a pair with any key and value, after its lead.
    any_pair: String,
    any_value: String,
}

/// A value's place in a tool's arguments.
#[derive(Clone, Copy)]
struct Place<'a> {
    tool: &'a Tool,
    path: &'a [Step],
}

/// The values that follow one opening tag. A string would swallow the start of a number or a word, so the words and
/// the texts share a terminal.
#[derive(Default)]
struct Values {
    words: Vec<String>,
    texts: Vec<String>,
    /// With their closing tags.
    rules: Vec<String>,
}

impl<'p> Pairs<'p> {
    pub(super) fn new(lark: &mut Lark, tags: &'p Tags, json: &'p Json, budget: &'p Budget) -> Self {
        let index = lark.reserve();
        let mut pairs = Self { tags, json, budget, any_pair: String::new(), any_value: Definition::Rule.name(index) };
        let key = lark.texts(&Regular::new(KEY), Spelling::Raw);
        pairs.any_pair = pairs.pair(lark, &key, &pairs.any_value);
        let texts = pairs.strings(lark, &Regular::anything(), &pairs.markup());
        let mut options = vec![lark.until(&texts, &tags.padding[1], &tags.close)];
        if tags.item.is_some() {
            let ([first, later], pair) = (pairs.leads(lark), &pairs.any_pair);
            options.push(format!("{first} {pair} ({later} {pair})* {}", pairs.close(lark)));
        }
        let opens = any_of(tags.opens.iter().map(|open| pairs.open(lark, open)));
        lark.fill(index, &pairs.any_value, &format!("{opens} {}", any_of(options)));
        pairs
    }

    /// Any arguments, up to the call's closing tag.
    pub(super) fn any(&self, lark: &mut Lark) -> String {
        let ([first, later], pair) = (self.leads(lark), &self.any_pair);
        lark.rule(&format!("({first} {pair} ({later} {pair})*)?"))
    }

    /// The schema's arguments, up to the call's closing tag.
    pub(super) fn write(&self, lark: &mut Lark, tool: &Tool, schema: &Schema) -> Result<String, Flaw> {
        let (mut writer, mut options) = (self.json.writer(lark, schema), Vec::new());
        for form in schema.root.iter().flat_map(|&shape| &schema.shapes[shape]) {
            if let Form::Object(object) = form {
                options.extend(self.members(&mut writer, Place { tool, path: &[] }, object, object.count)?);
            }
        }
        writer.finish().ok_or_else(Flaw::too_large)?;
        let cause = "no arguments that fit it can be written in this model's syntax, whose strings have no quotes";
        lark.either(options).ok_or_else(|| Flaw::whole(cause))
    }

    /// The rules for what stands before the first key, and before each later one.
    fn leads(&self, lark: &mut Lark) -> [String; 2] {
        ["", &self.tags.separator].map(|separator| lark.rule(&lark.loose(&[separator, &self.tags.key_open].concat())))
    }

    fn open(&self, lark: &mut Lark, open: &str) -> String {
        lark.rule(&format!("{} {}", lark.loose(open), literal(&self.tags.padding[0])))
    }

    fn close(&self, lark: &mut Lark) -> String {
        lark.rule(&lark.exact(&[&*self.tags.padding[1], &self.tags.close].concat()))
    }

    fn pair(&self, lark: &mut Lark, key: &str, value: &str) -> String {
        let key = lark.rule(key);
        let again = self.tags.after_key.as_ref().map(|end| format!("{key} {}", lark.rule(&lark.exact(end))));
        format!("{key} {value} {}", again.unwrap_or_default())
    }

    fn members(
        &self,
        writer: &mut Writer,
        place: Place,
        object: &Object,
        count: Count,
    ) -> Result<Option<String>, Flaw> {
        let (mut listed, mut others) = (Vec::new(), Vec::new());
        for member in self.json.in_order(&object.members) {
            let key = member.key;
            let is_readable = key == key.trim()
                && key.len() <= MAX_NAME_BYTES
                && !key.contains(self.tags.key_close())
                && !(self.tags.after_key.is_some() && (key.is_empty() || key.starts_with('/')));
            match self.value(writer, &member.value, place, Step::Key(key.to_owned()))? {
                Some(value) if is_readable => {
                    listed.push((self.pair(writer.lark, &literal(key), &value), member.is_required))
                }
                _ if member.is_required => return Ok(None),
                _ => {}
            }
        }
        for (keys, value) in &object.others {
            let keys = keys.and(&Regular::new(KEY));
            let value = self.value(writer, value, place, Step::OtherKey)?;
            if let (Some(value), Some(true)) = (value, self.budget.has_any(&keys)?) {
                let key = writer.lark.texts(&keys, Spelling::Raw);
                others.push(self.pair(writer.lark, &key, &value));
            }
        }
        let (leads, other) = (self.leads(writer.lark), writer.lark.either(others));
        Ok(Members { listed, other, count, leads, end: writer.lark.rule(&literal("")) }.write(writer.lark))
    }

    /// The texts in which the parser would find markup.
    fn markup(&self) -> Regular {
        let nested = self.tags.item.as_ref().map(|_| &self.tags.key_open);
        let within = containing(&Regular::words([&self.tags.close].into_iter().chain(nested)));
        let escaped = self.tags.escape.iter().map(|[open, _]| Regular::literal(open).then(&Regular::anything()));
        escaped.fold(within, |all, escaped| all.or(&escaped))
    }

    /// A part of a terminal: those of the texts that are not `misread`, and any of them in an escape.
    fn strings(&self, lark: &mut Lark, texts: &Regular, misread: &Regular) -> String {
        let escaped = self.tags.escape.iter().map(|[open, close]| {
            let inside = texts.without(&containing(&Regular::literal(close)));
            Regular::literal(open).then(&inside).then(&Regular::literal(close))
        });
        lark.texts(&escaped.fold(texts.without(misread), |all, escaped| all.or(&escaped)), Spelling::Raw)
    }

    /// A value with its tags, one step within `outer`. None if none can be written.
    fn value(&self, writer: &mut Writer, shapes: &[usize], outer: Place, step: Step) -> Result<Option<String>, Flaw> {
        if shapes == [ANY] {
            return Ok(Some(self.any_value.clone()));
        }
        let (tags, schema, path) = (self.tags, writer.schema, [outer.path, &[step]].concat());
        let (place, parameter) = (Place { path: &path, ..outer }, Parameter::read(outer.tool, &path, self.budget)?);
        let lookalikes = LOOKALIKES.iter().filter(|(kind, _)| !tags.marks_strings() && parameter.may_be(*kind));
        let misread =
            lookalikes.fold(self.markup(), |all, (_, texts)| all.or(&Regular::new(&format!(r"\s*(?:{texts})\s*"))));
        let mut groups: [Values; 6] = Default::default();
        let group = |kind| tags.opens.iter().position(|open| open == tags.open(kind)).unwrap_or_default();
        for form in shapes.iter().flat_map(|&shape| &schema.shapes[shape]) {
            match form {
                _ if writer.lark.is_full() => return Err(Flaw::too_large()),
                Form::Literals(values) => {
                    self.budget.spend(values.len())?;
                    for value in values {
                        groups[group(Kind::of(value))].words.extend(self.spellings(value, &parameter));
                    }
                }
                Form::Text(Count { least, most }) => {
                    groups[0].texts.push(self.strings(writer.lark, &Regular::of_length(*least, *most), &misread));
                }
                Form::Matching(matching) => {
                    let has_any = self.budget.has_any(&matching.without(&misread))?.ok_or_else(Flaw::too_large)?;
                    groups[0].texts.extend(has_any.then(|| self.strings(writer.lark, matching, &misread)));
                }
                Form::Number(numbers) if numbers.multiples.is_none() => {
                    groups[group(Kind::Integer)].texts.push(writer.lark.texts(&numbers.texts(), Spelling::Raw));
                }
                Form::Number(_) | Form::Array(_) | Form::Object(_) => {
                    let kind = match form {
                        Form::Array(_) => Kind::Array,
                        Form::Object(_) => Kind::Object,
                        _ => Kind::Integer,
                    };
                    let json = writer.form(form).ok_or_else(Flaw::too_large)?;
                    let ways = [json].into_iter().chain(self.nested(writer, form, place, &parameter)?);
                    groups[group(kind)].rules.extend(ways.map(|way| format!("{way} {}", self.close(writer.lark))));
                }
            }
        }
        let (lark, mut options) = (&mut *writer.lark, Vec::new());
        for (Values { words, mut texts, mut rules }, open) in groups.into_iter().zip(&tags.opens) {
            texts.extend((!words.is_empty()).then(|| lark.texts(&Regular::words(words), Spelling::Raw)));
            rules.extend((!texts.is_empty()).then(|| lark.until(&texts.join(" | "), &tags.padding[1], &tags.close)));
            options.extend((!rules.is_empty()).then(|| format!("{} {}", self.open(lark, open), any_of(rules))));
        }
        Ok(lark.either(options))
    }

    /// A list or an object as tags. None if the syntax has no such way, or the parser could misread it.
    fn nested(
        &self,
        writer: &mut Writer,
        form: &Form,
        place: Place,
        parameter: &Parameter,
    ) -> Result<Option<String>, Flaw> {
        let Some(item) = self.tags.item.as_ref().filter(|_| place.path.len() <= MAX_NESTING) else { return Ok(None) };
        let readable = |count: Count, kind| {
            let least = count.least.max(usize::from(parameter.without_tags() != Some(kind)));
            Some(Count { least, ..count }).filter(|count| count.is_possible())
        };
        match form {
            Form::Object(object) => {
                let has_item = !object.others.is_empty() || object.members.iter().any(|member| member.key == item);
                match readable(object.count, Kind::Object).filter(|_| !(has_item && parameter.may_be(Kind::Array))) {
                    Some(count) => self.members(writer, place, object, count),
                    None => Ok(None),
                }
            }
            Form::Array(Array { first, rest, count, distinct: None, .. }) if first.is_empty() => {
                let (Some(count), Some(value)) =
                    (readable(*count, Kind::Array), self.value(writer, rest, place, Step::Item(0))?)
                else {
                    return Ok(None);
                };
                let ([lead, _], pair) = (self.leads(writer.lark), self.pair(writer.lark, &literal(item), &value));
                Ok(Some(writer.lark.repeat(Definition::Rule, &format!("{lead} {pair}"), count)))
            }
            _ => Ok(None),
        }
    }

    fn spellings(&self, value: &Value, parameter: &Parameter) -> Vec<String> {
        let Value::String(text) = value else {
            return python::word(value).map(str::to_owned).into_iter().chain([self.json.spell(value)]).collect();
        };
        let Tags { close, escape, key_open, item, .. } = self.tags;
        let is_misread = text.contains(close)
            || (item.is_some() && text.contains(key_open))
            || escape.as_ref().is_some_and(|[open, _]| text.starts_with(open))
            || (!self.tags.marks_strings() && parameter.json(text).is_some());
        let escaped = escape
            .iter()
            .filter(|[_, close]| !text.contains(close))
            .map(|[open, close]| format!("{open}{text}{close}"));
        escaped.chain((!is_misread).then(|| text.clone())).collect()
    }
}
