//! The rules for a schema's values in JSON, and in the notations that differ from it only in their spelling.

use std::collections::HashMap;

use serde_json::Value;

use super::lark::{Definition, Lark, Spelling, literal};
use super::members::Members;
use super::strings::{Strings, Texts};
use crate::python;
use crate::regular::Regular;
use crate::schema::{ANY, ANY_NUMBER, Array, Count, Form, Member, Object, Schema};
use crate::syntax::{Arguments, CallSyntax, Literals, Quotes};

/// Keys that need no quotes where keys are bare.
const BARE_KEY: &str = r"[a-zA-Z_][a-zA-Z0-9_.-]{0,63}";

#[derive(Default)]
pub(super) struct Style {
    may_indent: bool,
    sorts_keys: bool,
    strings: Strings,
    /// Some if the outermost object has bare keys and punctuation of its own.
    outermost: Option<Literals>,
}

/// Writes the values of any number of schemas in one style.
pub(super) struct Json {
    style: Style,
    objects: Punctuation,
    outermost: Option<Punctuation>,
    /// The rules for opening and closing.
    brackets: [String; 2],
    comma: String,
    any: String,
    pub any_object: String,
    pub any_arguments: String,
}

/// The rules for that of an object.
struct Punctuation {
    braces: [String; 2],
    colon: String,
    has_bare_keys: bool,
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

impl Style {
    pub(super) fn of_answers() -> Self {
        Self { may_indent: true, ..Self::default() }
    }

    pub(super) fn of_arguments(calls: &CallSyntax) -> Self {
        let style = Self { sorts_keys: calls.sorts_keys, ..Self::default() };
        match &calls.arguments {
            Arguments::Json => style,
            Arguments::IndentedJson => Self { may_indent: true, ..style },
            Arguments::Literals(literals) => {
                let strings = Strings { quotes: literals.quotes.clone(), closing_tag: None };
                Self { strings, outermost: Some(literals.clone()), ..style }
            }
            Arguments::Tags(tags) => Self {
                strings: Strings { quotes: tags.quotes.clone(), closing_tag: Some(tags.close.clone()) },
                ..style
            },
        }
    }
}

impl Json {
    pub(super) fn new(lark: &mut Lark, style: Style) -> Self {
        let blank = if style.may_indent { r"(?: |\n[ \t]{0,24})?" } else { "" };
        let mut rule = |source: String| lark.rule(&format!("/{source}/"));
        let [braces, brackets] = [[r"\{", r"\}"], [r"\[", r"\]"]]
            .map(|[open, close]| [rule(format!("{open}{blank}")), rule(format!("{blank}{close}"))]);
        let (comma, colon) = (rule(format!(",{}", if blank.is_empty() { " ?" } else { blank })), rule(": ?".into()));
        let objects = Punctuation { braces, colon, has_bare_keys: matches!(style.strings.quotes, Quotes::Marker(_)) };
        let outermost = style.outermost.as_ref().map(|Literals { brackets, assign, .. }| Punctuation {
            braces: brackets.map(|bracket| rule(format!(r"\{bracket}"))),
            colon: rule(format!("{assign} ?")),
            has_bare_keys: true,
        });
        let index = lark.reserve();
        let (any, any_object, any_arguments) = (Definition::Rule.name(index), String::new(), String::new());
        let mut json = Self { style, objects, outermost, brackets, comma, any, any_object, any_arguments };
        let (string, any) = (json.style.strings.write(lark, Texts::Any(Count::default())), &json.any);
        let list =
            |[open, close]: &[String; 2], item: &str| format!("{open} ({item} ({} {item})*)? {close}", json.comma);
        let objects = [&json.objects, json.outermost.as_ref().unwrap_or(&json.objects)].map(|punctuation| {
            let key = json.other_key(lark, &Regular::anything(), punctuation);
            lark.rule(&list(&punctuation.braces, &format!("{key} {} {any}", punctuation.colon)))
        });
        let words = [Value::Null, true.into(), false.into()].into_iter().flat_map(|word| json.spellings(&word));
        let scalars = lark.texts(&Regular::words(words).or(&Regular::new(ANY_NUMBER)), Spelling::Raw);
        lark.fill(index, any, &format!("{scalars} | {string} | {} | {}", objects[0], list(&json.brackets, any)));
        [json.any_object, json.any_arguments] = objects;
        json
    }

    /// A value's text in JSON, in which no closing tag is spelled.
    pub(super) fn spell(&self, value: &Value) -> String {
        match &self.style.strings.closing_tag {
            Some(tag) => value.to_string().replace(tag, &tag.replace('/', r"\/")),
            None => value.to_string(),
        }
    }

    fn spellings(&self, value: &Value) -> Vec<String> {
        let python = python::word(value).filter(|_| self.style.strings.quotes != Quotes::Json);
        [self.spell(value)].into_iter().chain(python.map(str::to_owned)).collect()
    }

    fn key(&self, lark: &mut Lark, key: &str, punctuation: &Punctuation) -> String {
        let is_bare = !key.is_empty()
            && key.len() <= 64
            && key.chars().all(|letter| letter.is_alphanumeric() || "_.-".contains(letter));
        match &self.style.strings.quotes {
            _ if punctuation.has_bare_keys && is_bare => lark.rule(&literal(key)),
            Quotes::Json => lark.rule(&literal(&self.spell(&key.into()))),
            _ => self.style.strings.write(lark, Texts::Among(&Regular::literal(key))),
        }
    }

    fn other_key(&self, lark: &mut Lark, keys: &Regular, punctuation: &Punctuation) -> String {
        // A listed key must not come again in another spelling.
        let texts = if keys.is_anything() { Texts::Any(Count::default()) } else { Texts::Among(keys) };
        let quoted = self.style.strings.write(lark, texts);
        if !punctuation.has_bare_keys {
            return quoted;
        }
        let bare = lark.texts(&keys.and(&Regular::new(BARE_KEY)), Spelling::Raw);
        lark.rule(&format!("{bare} | {quoted}"))
    }

    /// In the order in which the model writes them.
    pub(super) fn in_order<'m, 'a>(&self, members: &'m [Member<'a>]) -> Vec<&'m Member<'a>> {
        let mut members: Vec<_> = members.iter().collect();
        if self.style.sorts_keys {
            members.sort_by_cached_key(|member| member.key.to_lowercase());
        }
        members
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

    /// The same for a call's arguments.
    pub(super) fn write_arguments(&self, lark: &mut Lark, schema: &Schema) -> Option<String> {
        let Some(punctuation) = &self.outermost else { return self.write(lark, schema) };
        let (mut writer, mut options) = (self.writer(lark, schema), Vec::new());
        for form in schema.root.iter().flat_map(|&shape| &schema.shapes[shape]) {
            if let Form::Object(object) = form {
                options.push(writer.object(object, punctuation)?);
            }
        }
        writer.finish().and(lark.either(options))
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
            Form::Text(length) => self.json.style.strings.write(self.lark, Texts::Any(*length)),
            Form::Matching(texts) => self.json.style.strings.write(self.lark, Texts::Among(texts)),
            Form::Number(numbers) => {
                let body = match &numbers.multiples {
                    Some(schema) => format!("%json {schema}"),
                    None => self.lark.texts(&numbers.texts(), Spelling::Raw),
                };
                self.lark.rule(&body)
            }
            Form::Array(array) => format!("{} {}", self.json.brackets[0], self.items(array)?),
            Form::Object(object) => self.object(object, &self.json.objects)?,
        })
    }

    /// The parser takes a constant list or object as JSON in every notation.
    fn literals(&mut self, values: &[&Value]) -> String {
        let (json, strings) = (self.json, &self.json.style.strings);
        let words = Regular::words(values.iter().flat_map(|value| json.spellings(value)));
        let mut options = vec![self.lark.texts(&words, Spelling::Raw)];
        let texts: Vec<_> = values.iter().filter_map(|value| value.as_str()).collect();
        if strings.quotes != Quotes::Json && !texts.is_empty() {
            options.push(strings.write(self.lark, Texts::Among(&Regular::words(texts))));
        }
        self.lark.rule(&options.join(" | "))
    }

    fn object(&mut self, object: &Object, punctuation: &Punctuation) -> Option<String> {
        let (json, mut listed, mut others) = (self.json, Vec::new(), Vec::new());
        let Punctuation { braces: [open, end], colon, .. } = punctuation;
        for member in json.in_order(&object.members) {
            let key = json.key(self.lark, member.key, punctuation);
            listed.push((format!("{key} {colon} {}", self.value(&member.value)?), member.is_required));
        }
        for (keys, value) in &object.others {
            others.push(format!("{} {colon} {}", json.other_key(self.lark, keys, punctuation), self.value(value)?));
        }
        let (other, leads) = (self.lark.either(others), [String::new(), json.comma.clone()]);
        let members = Members { listed, other, count: object.count, leads, end: end.clone() }.write(self.lark)?;
        Some(format!("{open} {members}"))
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
