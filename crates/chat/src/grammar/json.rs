//! The rules for a schema's values in JSON.

use std::collections::HashMap;

use serde_json::Value;

use super::lark::{Definition, Lark, Spelling, containing, literal};
use super::members::Members;
use crate::regular::{Regex, Regular};
use crate::schema::{ANY, ANY_NUMBER, Array, Count, Form, Object, Schema};

/// A character of any string. Half a surrogate pair is none.
const CHARACTER: &str = concat!(
    r#"[^"\\\x00-\x1F]|\\["\\/bfnrt]|\\u(?:[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"#,
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    /// It may be indented.
    Answer,
    Arguments,
    /// Before a closing tag, which no string may spell.
    Before(&'static str),
}

/// Writes the values of any number of schemas in one style.
pub(super) struct Json {
    style: Style,
    /// The rules for opening and closing.
    braces: [String; 2],
    brackets: [String; 2],
    comma: String,
    colon: String,
    any: String,
    pub any_object: String,
}

/// Names the rules of one schema's shapes at once and writes them later, so that nothing recurses.
pub(super) struct Writer<'w, 'm> {
    pub lark: &'w mut Lark<'m>,
    json: &'w Json,
    pub schema: &'w Schema<'w>,
    names: HashMap<usize, String>,
    /// Shapes, with the index of their definition.
    pending: Vec<(usize, usize)>,
}

impl Json {
    pub(super) fn new(lark: &mut Lark, style: Style) -> Self {
        let blank = if style == Style::Answer { r"(?: |\n[ \t]{0,24})?" } else { "" };
        let mut rule = |source: String| lark.rule(&format!("/{source}/"));
        let [braces, brackets] = [[r"\{", r"\}"], [r"\[", r"\]"]]
            .map(|[open, close]| [rule(format!("{open}{blank}")), rule(format!("{blank}{close}"))]);
        let (comma, colon) = (rule(format!(",{}", if blank.is_empty() { " ?" } else { blank })), rule(": ?".into()));
        let index = lark.reserve();
        let any = Definition::Rule.name(index);
        let mut json = Self { style, braces, brackets, comma, colon, any, any_object: String::new() };
        let (string, any) = (json.string(lark, &free_string(Count::default()), Spelling::Raw), &json.any);
        let list =
            |[open, close]: &[String; 2], item: &str| format!("{open} ({item} ({} {item})*)? {close}", json.comma);
        let object = lark.rule(&list(&json.braces, &format!("{string} {} {any}", json.colon)));
        let scalars = Regular::words(["null", "true", "false"]).or(&Regular::new(ANY_NUMBER));
        let scalars = lark.texts(&scalars, Spelling::Raw);
        lark.fill(index, any, &format!("{scalars} | {string} | {object} | {}", list(&json.brackets, any)));
        json.any_object = object;
        json
    }

    fn string(&self, lark: &mut Lark, inside: &Regular, spelling: Spelling) -> String {
        let inside = match self.style {
            Style::Before(tag) => inside.without(&containing(&Regular::literal(tag))),
            _ => inside.clone(),
        };
        let inside = lark.texts(&inside, spelling);
        let terminal = lark.define(Definition::Terminal, &format!(r#""\"" {inside} "\"""#));
        lark.rule(&terminal)
    }

    /// A value's text, in which no closing tag is spelled.
    pub(super) fn spell(&self, value: &Value) -> String {
        match self.style {
            Style::Before(tag) => value.to_string().replace(tag, &tag.replace('/', r"\/")),
            _ => value.to_string(),
        }
    }

    pub(super) fn writer<'w, 'm>(&'w self, lark: &'w mut Lark<'m>, schema: &'w Schema<'w>) -> Writer<'w, 'm> {
        Writer { lark, json: self, schema, names: HashMap::from([(ANY, self.any.clone())]), pending: Vec::new() }
    }

    /// The rule for the schema's values. None if the grammar is full.
    pub(super) fn write(&self, lark: &mut Lark, schema: &Schema) -> Option<String> {
        let mut writer = self.writer(lark, schema);
        let root = writer.value(&schema.root);
        writer.finish().and(root)
    }
}

impl Writer<'_, '_> {
    /// None if the grammar is full.
    pub(super) fn finish(mut self) -> Option<()> {
        while let Some((shape, index)) = self.pending.pop() {
            let body = self.forms(shape)?.join(" | ");
            self.lark.fill(index, &Definition::Rule.name(index), &body);
        }
        (!self.lark.is_full()).then_some(())
    }

    fn value(&mut self, shapes: &[usize]) -> Option<String> {
        let (mut options, mut literals) = (Vec::new(), Vec::new());
        for &shape in shapes {
            match &self.schema.shapes[shape][..] {
                // A long list of constants is one terminal.
                [Form::Literals(values)] if shapes.len() > 1 && values.len() == 1 => literals.push(values[0]),
                _ => options.push(self.shape(shape)?),
            }
        }
        options.extend((!literals.is_empty()).then(|| self.literals(&literals)));
        self.lark.either(options)
    }

    fn shape(&mut self, shape: usize) -> Option<String> {
        if let Some(name) = self.names.get(&shape) {
            return Some(name.clone());
        }
        let name = if self.schema.shapes[shape].iter().any(|form| matches!(form, Form::Array(_) | Form::Object(_))) {
            let index = self.lark.reserve();
            self.pending.push((shape, index));
            Definition::Rule.name(index)
        } else {
            let forms = self.forms(shape)?;
            self.lark.either(forms)?
        };
        self.names.insert(shape, name.clone());
        Some(name)
    }

    fn forms(&mut self, shape: usize) -> Option<Vec<String>> {
        self.schema.shapes[shape].iter().map(|form| self.form(form)).collect()
    }

    /// None if the grammar is full.
    pub(super) fn form(&mut self, form: &Form) -> Option<String> {
        Some(match form {
            _ if self.lark.is_full() => return None,
            Form::Literals(values) => self.literals(values),
            Form::Text(length) => self.json.string(self.lark, &free_string(*length), Spelling::Raw),
            Form::Matching(texts) => self.json.string(self.lark, texts, Spelling::InJsonString),
            Form::Number(numbers) => {
                let body = match &numbers.multiples {
                    Some(schema) => format!("%json {schema}"),
                    None => self.lark.texts(&numbers.texts(), Spelling::Raw),
                };
                self.lark.rule(&body)
            }
            Form::Array(array) => format!("{} {}", self.json.brackets[0], self.items(array)?),
            Form::Object(object) => format!("{} {}", self.json.braces[0], self.members(object)?),
        })
    }

    fn literals(&mut self, values: &[&Value]) -> String {
        let texts = self.lark.texts(&Regular::words(values.iter().map(|value| self.json.spell(value))), Spelling::Raw);
        self.lark.rule(&texts)
    }

    fn members(&mut self, object: &Object) -> Option<String> {
        let (json, mut listed, mut others) = (self.json, Vec::new(), Vec::new());
        for member in &object.members {
            let key = self.lark.rule(&literal(&json.spell(&member.key.into())));
            listed.push((format!("{key} {} {}", json.colon, self.value(&member.value)?), member.is_required));
        }
        for (keys, value) in &object.others {
            // A listed key must not come again in another spelling.
            let key = match keys.is_anything() {
                true => json.string(self.lark, &free_string(Count::default()), Spelling::Raw),
                false => json.string(self.lark, keys, Spelling::InJsonString),
            };
            others.push(format!("{key} {} {}", json.colon, self.value(value)?));
        }
        let (other, leads) = (self.lark.either(others), [String::new(), json.comma.clone()]);
        Members { listed, other, count: object.count, leads, end: json.braces[1].clone() }.write(self.lark)
    }

    /// With the closing bracket.
    fn items(&mut self, array: &Array) -> Option<String> {
        let (Json { comma, brackets: [_, end], .. }, count) = (self.json, array.count);
        let step = |lark: &mut Lark, index: usize, more: Option<String>| {
            let more = more.map(|more| if index == 0 { more } else { format!("{comma} {more}") });
            lark.either(more.into_iter().chain((index >= count.least).then(|| end.clone())))
        };
        let listed = array.first.len().min(count.most.unwrap_or(usize::MAX));
        let more = match &array.distinct {
            _ if !count.allows(listed + 1) => None,
            Some(values) => Some(self.distinct_items(values, count)),
            None => {
                let item = self.value(&array.rest)?;
                let later = Count {
                    least: count.least.saturating_sub(listed + 1),
                    most: count.most.map(|most| most - listed - 1),
                };
                Some(format!("{item} {} {end}", self.lark.repeat(Definition::Rule, &format!("{comma} {item}"), later)))
            }
        };
        let mut rest = step(self.lark, listed, more)?;
        for (index, shapes) in array.first[..listed].iter().enumerate().rev() {
            let more = format!("{} {rest}", self.value(shapes)?);
            rest = step(self.lark, index, Some(more))?;
        }
        Some(rest)
    }

    /// The parameter of these rules has a bit for each value that has come.
    fn distinct_items(&mut self, values: &[&Value], count: Count) -> String {
        let (Json { comma, brackets: [_, end], .. }, indexes) = (self.json, [self.lark.reserve(), self.lark.reserve()]);
        let [item, rest] = indexes.map(|index| Definition::Rule.name(index));
        let option = |(bit, value)| format!("{} {rest}::set_bit({bit}) %if bit_clear({bit})", self.literals(&[value]));
        let options = values.iter().copied().enumerate().map(option).collect::<Vec<_>>().join(" | ");
        let (least, most) = (count.least, count.most.unwrap_or(values.len()));
        let more = format!("{end} %if bit_count_ge(_, {least}) | {comma} {item}::_ %if bit_count_lt(_, {most})");
        self.lark.fill(indexes[0], &format!("{item}::_ "), &options);
        self.lark.fill(indexes[1], &format!("{rest}::_ "), &more);
        format!("{item}::0x0")
    }
}

/// As it stands between its quotes.
fn free_string(length: Count) -> Regular {
    Regex::new(CHARACTER).repeat(length.least, length.most).into()
}
