//! How arguments are written: as JSON, as literals, or in tags.

use serde_json::{Deserializer, Value, json};

use crate::probe::{self, PAIRS};
use crate::syntax::lexemes::{self, common_prefix, common_suffix, is_tag, through_last_tag};
use crate::syntax::{Arguments, Literals, Quotes, Tags};

/// The key of a value of each of `Tags::KINDS`.
const KEYS: [&str; 6] = ["probe_string", "probe_number", "probe_boolean", "probe_null", "probe_array", "probe_object"];
const NUMBER: u32 = 7531;
const ITEM: &str = "probe-item";
/// A string that a template may want to escape.
const MARKUP: &str = "probe<markup";
/// Stands for a key that comes again in a closing tag.
const KEY: &str = "\u{fdd5}";

/// The text around the probe's two strings.
struct Sample<'w> {
    before: &'w str,
    keys: [&'w str; 2],
    /// Between the first key and its value.
    open: &'w str,
    between: &'w str,
    after: &'w str,
}

pub(super) fn of_each_kind() -> Value {
    let values = [json!(MARKUP), json!(NUMBER), json!(true), Value::Null, json!([ITEM]), json!({"probe_inner": 1})];
    KEYS.into_iter().zip(values).collect()
}

/// Also returns the text of the first call's arguments. `kinds` has a call with the arguments `of_each_kind`.
pub(super) fn derive<'w>(written: &'w str, kinds: &str) -> Option<(Arguments, &'w str)> {
    let mut pairs = PAIRS;
    pairs.sort_by_key(|[key, _]| written.find(key));
    let [[first_key, first], [second_key, second]] = pairs;
    let (before, rest) = written.split_once(first_key)?;
    if let Some(json) = before.rfind('{').and_then(|start| json(&written[start..])) {
        return Some((if json.contains('\n') { Arguments::IndentedJson } else { Arguments::Json }, json));
    }
    let (open, rest) = rest.split_once(first)?;
    let (between, rest) = rest.split_once(second_key)?;
    let sample = Sample { before, keys: [first_key, second_key], open, between, after: rest.split_once(second)?.1 };
    let (arguments, [lead, tail]) = literals(&sample, kinds).or_else(|| tags(&sample, kinds))?;
    Some((arguments, written.get(before.len() - lead..written.len() - sample.after.len() + tail)?))
}

/// The start of the text, if that is the probe's arguments.
fn json(text: &str) -> Option<&str> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    (values.next()?.ok()? == probe::arguments()).then(|| &text[..values.byte_offset()])
}

/// Also returns how many bytes before the first key and after the last value belong to the arguments.
fn literals(sample: &Sample, kinds: &str) -> Option<(Arguments, [usize; 2])> {
    let assign = kinds.split_once(KEYS[1])?.1.split_once(&NUMBER.to_string())?.0;
    let quote = sample.open.strip_prefix(assign)?;
    let quotes = match quote {
        "'" | "\"" => Quotes::Python,
        _ if is_tag(quote) => Quotes::Marker(quote.into()),
        _ => return None,
    };
    let assign = assign.trim().parse().ok().filter(|assign| [':', '='].contains(assign))?;
    let after = sample.after.strip_prefix(quote)?;
    let encloses = |[open, close]: &[char; 2]| sample.before.ends_with(*open) && after.starts_with(*close);
    let brackets = [['(', ')'], ['{', '}']].into_iter().find(encloses)?;
    Some((Arguments::Literals(Literals { brackets, assign, quotes }), [1, quote.len() + 1]))
}

/// Returns the same as `literals`.
fn tags(sample: &Sample, kinds: &str) -> Option<(Arguments, [usize; 2])> {
    let between = sample.between.replace(sample.keys[0], KEY);
    let whole_close = through_last_tag(common_prefix(&between, &sample.after.replace(sample.keys[1], KEY)));
    lexemes::tags(whole_close).next()?;
    let lead = &between[whole_close.len()..];
    let key_open = common_suffix(sample.before, lead);
    let (open, close) = (sample.open.trim_end(), whole_close.trim_start());
    let padding = [&sample.open[open.len()..], &whole_close[..whole_close.len() - close.len()]];
    let (close, after_key) = close.split_once(KEY).map_or((close, None), |(close, end)| (close, Some(end.to_owned())));
    if key_open.trim().is_empty() || close.is_empty() {
        return None;
    }

    // What stands between the key and the value of this kind, and what follows.
    let open_end = *lexemes::split(open).last()?;
    let of_kind = |key: &str| {
        let rest = kinds.split_once(key)?.1;
        let (open, rest) = rest.split_at(rest.find(open_end)? + open_end.len());
        Some((open, rest.strip_prefix(padding[0]).unwrap_or(rest)))
    };
    let escape = of_kind(KEYS[0]).and_then(|(_, rest)| rest.split_once(close)?.0.trim_end().split_once(MARKUP));
    let item = of_kind(KEYS[4])
        .and_then(|(_, rest)| rest.strip_prefix(key_open)?.split_once(ITEM)?.0.strip_suffix(sample.open));
    let tags = Tags {
        key_open: key_open.into(),
        separator: lead[..lead.len() - key_open.len()].into(),
        opens: KEYS.map(|key| of_kind(key).or(of_kind(KEYS[1])).map_or(open, |(open, _)| open).to_owned()),
        padding: padding.map(str::to_owned),
        close: close.into(),
        escape: escape
            .filter(|(start, end)| !start.is_empty() && !end.is_empty())
            .map(|(start, end)| [start.into(), end.into()]),
        item: item.filter(|_| after_key.is_some()).map(str::to_owned),
        after_key,
        quotes: if kinds.contains(&format!("'{ITEM}'")) { Quotes::Python } else { Quotes::Json },
    };
    Some((Arguments::Tags(tags.into()), [key_open.len(), whole_close.replace(KEY, sample.keys[1]).len()]))
}
