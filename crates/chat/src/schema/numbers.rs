//! The numbers that a shape allows, and how they may be written.

use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Value, json};

use super::reader::Reader;
use super::{Flaw, formats};
use crate::regular::{Regex, Regular};

/// Digits are limited, or a model could write them for ever. A larger number needs an exponent.
const MAX_WHOLE: i128 = 10_i128.pow(38) - 1;
const WHOLE: &str = "(?:0|[1-9][0-9]{0,37})";
const MAX_DECIMALS: usize = 30;
const DECIMALS: &str = r"(?:\.[0-9]{1,30})?";
/// None of them is too large for a float.
pub(crate) const ANY_NUMBER: &str =
    r"-?(?:0|[1-9][0-9]{0,37})(?:\.[0-9]{1,30})?(?:[eE](?:-[0-9]{1,3}|\+?[01]?[0-9]{1,2}))?";
/// Beyond this, not every whole number is a float.
const MAX_EXACT: f64 = 9e15;
/// Of a step's digits. llguidance has a state for each remainder.
const MAX_STEP_DIGITS: f64 = 1e5;
const MAX_FRACTIONS: f64 = 1000.0;
const STEP_CHECK_STEPS: usize = 300;

/// All bounds are inclusive.
pub(crate) struct Numbers {
    reals: (f64, f64),
    /// Set if only integers are allowed.
    integers: Option<(i128, i128)>,
    steps: Vec<f64>,
    /// How they may end, if `multipleOf` divides 1.
    endings: Option<Regular>,
    /// With any other `multipleOf`: the same numbers as a schema for llguidance, whose lexer can divide.
    pub multiples: Option<Value>,
}

impl Numbers {
    pub(super) fn limits<'a>(reader: &Reader<'a>, parts: &[&'a Value], is_whole: bool) -> Result<Self, Flaw> {
        // The upper bounds are negated, so that both are lower ones.
        let (mut reals, mut integers, mut steps) = ([f64::NEG_INFINITY; 2], [-MAX_WHOLE; 2], Vec::new());
        for &part in parts {
            let sides = [("minimum", "exclusiveMinimum", 1_i8), ("maximum", "exclusiveMaximum", -1)];
            for (side, (inclusive, exclusive, sign)) in sides.into_iter().enumerate() {
                // In draft 4, the second keyword is a flag for the first.
                let flag = part[exclusive].as_bool();
                let keywords = [(inclusive, flag == Some(true)), (exclusive, true)];
                for (keyword, is_exclusive) in keywords.into_iter().take(if flag.is_some() { 1 } else { 2 }) {
                    let Some(bound) = reader.get(part, keyword, "a number", Value::as_number)? else { continue };
                    let real = bound.as_f64().unwrap_or_default() * f64::from(sign);
                    let exact = bound.as_i128().map(|whole| whole * i128::from(sign));
                    let whole = match is_exclusive {
                        true => exact.unwrap_or(real.floor() as i128).saturating_add(1),
                        false => exact.unwrap_or(real.ceil() as i128),
                    };
                    let is_rounded = exact.is_some() && real.abs() > MAX_EXACT;
                    reals[side] = reals[side].max(if is_exclusive || is_rounded { real.next_up() } else { real });
                    integers[side] = integers[side].max(whole);
                }
            }
            if let Some(range) = part["format"].as_str().and_then(formats::integers) {
                integers = [integers[0].max(*range.start()), integers[1].max(-range.end())];
            }
            let positive = |step: &Value| step.as_f64().filter(|step| *step > 0.0);
            steps.extend(reader.get(part, "multipleOf", "a number above 0", positive)?);
        }
        let integers = is_whole.then_some((integers[0], -integers[1]));
        Ok(Self { reals: (reals[0], -reals[1]), integers, steps, endings: None, multiples: None })
    }

    /// None if there are none.
    pub(super) fn read<'a>(reader: &Reader<'a>, parts: &[&'a Value], is_whole: bool) -> Result<Option<Self>, Flaw> {
        let mut numbers = Self::limits(reader, parts, is_whole)?;
        let (least, most) = numbers.reals;
        let has_reals = least <= most && least < f64::INFINITY && most > f64::NEG_INFINITY;
        if !numbers.integers.map_or(has_reals, |(least, most)| least <= most) {
            return Ok(None);
        }
        numbers.steps.retain(|&step| !is_whole || !is_multiple(1.0, step));
        if let Some(largest) = numbers.steps.iter().copied().reduce(f64::max) {
            reader.budget.spend(STEP_CHECK_STEPS)?;
            let serves_all = numbers.steps.iter().all(|&step| is_multiple(largest, step));
            numbers.endings = endings(largest).filter(|_| serves_all && !is_whole);
            if numbers.endings.is_some() {
                return Ok(reader.budget.has_any(&numbers.texts())?.ok_or_else(Flaw::too_large)?.then_some(numbers));
            }
            numbers.multiples = numbers.multiples_of(largest).filter(|_| serves_all);
            if let Some(step) =
                parts.iter().find_map(|part| part.get("multipleOf")).filter(|_| numbers.multiples.is_none())
            {
                reader
                    .flaw(step, "it has too many digits, or no multiple that a grammar can find within the bounds")?;
            }
        }
        Ok(Some(numbers))
    }

    fn bounds(&self) -> (f64, f64) {
        self.integers.map_or(self.reals, |(least, most)| (least as f64, most as f64))
    }

    pub(super) fn contains(&self, number: f64) -> bool {
        let (least, most) = self.bounds();
        (least..=most).contains(&number)
            && (self.integers.is_none() || number.fract() == 0.0)
            && self.steps.iter().all(|&step| is_multiple(number, step))
    }

    pub(super) fn may_meet(&self, other: &Self) -> bool {
        let (own, other) = (self.bounds(), other.bounds());
        own.0.max(other.0) <= own.1.min(other.1)
    }

    /// llguidance is right only on bounds that are inclusive and exact, so it gets the outermost multiples.
    fn multiples_of(&self, step: f64) -> Option<Value> {
        let decimals = decimals(step);
        let scale = 10_f64.powi(decimals as i32);
        let digits = (step * scale).round();
        if digits > MAX_STEP_DIGITS || decimals > 8 || (self.integers.is_some() && decimals > 0) {
            return None;
        }
        let first = |bound: f64| {
            let near = ((bound / step).floor() - 1.0).max(-(MAX_EXACT / 10.0 / digits).floor());
            (0..4).map(|more| (near + f64::from(more)) * digits / scale).find(|multiple| *multiple >= bound)
        };
        let (least, most) = (first(self.bounds().0)?, 0.0 - first(-self.bounds().1)?);
        let kind = if self.integers.is_some() { "integer" } else { "number" };
        let options = json!({"whitespace_flexible": false});
        let schema =
            json!({"type": kind, "multipleOf": step, "minimum": least, "maximum": most, "x-guidance": options});
        let builder = GrammarBuilder::new(None, ParserLimits::default());
        let is_sound = least <= most && least.abs().max(most.abs()) < MAX_EXACT;
        (is_sound && JsonCompileOptions::default().json_to_llg_with_overrides(builder, schema.clone()).is_ok())
            .then_some(schema)
    }

    /// Their JSON texts, without regard to [`Self::multiples`].
    pub(crate) fn texts(&self) -> Regular {
        self.endings.iter().fold(self.within_bounds(), |texts, endings| texts.and(endings))
    }

    fn within_bounds(&self) -> Regular {
        match (self.integers, self.reals) {
            (Some((least, most)), _) => integers(least, most, &Regular::literal(""), &Regular::literal("-")),
            (None, (f64::NEG_INFINITY, f64::INFINITY)) => Regular::new(ANY_NUMBER),
            (None, (least, most)) => {
                let positive =
                    if most >= 0.0 { magnitudes(least.max(0.0).abs(), most.abs()) } else { Regular::nothing() };
                let negative =
                    if least < 0.0 { magnitudes((-most).max(0.0).abs(), -least) } else { Regular::nothing() };
                positive.or(&Regular::literal("-").then(&negative))
            }
        }
    }
}

fn decimals(number: f64) -> usize {
    number.to_string().split_once('.').map_or(0, |(_, decimals)| decimals.len())
}

/// The multiples of a step such as 0.01 or 0.25. llguidance would demand 1.50 where a model writes 1.5.
fn endings(step: f64) -> Option<Regular> {
    let places = decimals(step);
    let fractions = match step.to_string().trim_start_matches(['0', '.']) {
        _ if places == 0 || places > MAX_DECIMALS || !is_multiple(1.0, step) => return None,
        "1" => format!("[0-9]{{1,{places}}}"),
        _ if step < 1.0 / MAX_FRACTIONS => return None,
        _ => {
            let fraction =
                |times: usize| format!("{:.places$}", times as f64 * step)[2..].trim_end_matches('0').to_owned();
            (1..(1.0 / step).round() as usize).map(fraction).chain(["0".into()]).collect::<Vec<_>>().join("|")
        }
    };
    Some(Regular::new(&format!(r"-?[0-9]+(?:\.(?:{fractions})0*)?")))
}

fn is_multiple(number: f64, step: f64) -> bool {
    let times = number / step;
    (times - times.round()).abs() <= times.abs() * 4.0 * f64::EPSILON
}

fn integers(least: i128, most: i128, plus: &Regular, minus: &Regular) -> Regular {
    let digits = |least: i128, most: i128| match least <= most {
        true => between(WHOLE, &least.to_string(), (most < MAX_WHOLE).then(|| most.to_string()).as_deref()),
        false => Regular::nothing(),
    };
    plus.then(&digits(least.max(0), most)).or(&minus.then(&digits((-most).max(1), -least)))
}

/// Numbers without a sign, with an exponent or without.
fn magnitudes(least: f64, most: f64) -> Regular {
    let upper = (most < MAX_WHOLE as f64).then(|| most.to_string());
    let plain = match least < MAX_WHOLE as f64 {
        true => between(&format!("{WHOLE}{DECIMALS}"), &least.to_string(), upper.as_deref()),
        false => Regular::nothing(),
    };
    if most == 0.0 {
        return plain;
    }
    let [(first_digits, first), (last_digits, last)] =
        [least.max(1e-300_f64.min(most)), most.min(1e300_f64.max(least))].map(|bound| {
            let text = format!("{bound:e}");
            let (digits, exponent) = text.split_once('e').unwrap_or_default();
            (digits.to_owned(), exponent.parse::<i128>().unwrap_or_default())
        });
    let (plus, minus) = (Regex::new(r"\+|\+?0").repeat(0, Some(1)).into(), Regular::new("-0?"));
    let decades = |least: &str, most: Option<&str>, first, last| {
        let digits = between(&format!("[1-9]{DECIMALS}"), least, most);
        digits.then(&Regular::new("[eE]")).then(&integers(first, last, &plus, &minus))
    };
    if first == last {
        return plain.or(&decades(&first_digits, Some(&last_digits), first, last));
    }
    let ends = decades(&first_digits, None, first, first).or(&decades("0", Some(&last_digits), last, last));
    plain.or(&ends).or(&decades("0", None, first + 1, last - 1))
}

/// The numbers of this syntax within the bounds, which are decimals without a sign.
fn between(syntax: &str, least: &str, most: Option<&str>) -> Regular {
    let all = Regular::new(syntax);
    let from = if least == "0" { all } else { all.and(&above(least, true)) };
    most.map_or(from.clone(), |most| from.without(&above(most, false)))
}

fn above(bound: &str, or_equal: bool) -> Regular {
    const REST: &str = r"(?:\.[0-9]*)?";
    let (whole, all_decimals) = bound.split_once('.').unwrap_or((bound, ""));
    let decimals = &all_decimals[..all_decimals.len().min(MAX_DECIMALS)];
    let mut options = vec![format!("[0-9]{{{},}}{REST}", whole.len() + 1)];
    let higher = |digits: &str, index: usize| {
        let next = char::from(digits.as_bytes()[index] + 1);
        next.is_ascii_digit().then(|| format!("{}[{next}-9]", &digits[..index]))
    };
    for index in 0..whole.len() {
        options.extend(higher(whole, index).map(|start| format!("{start}[0-9]{{{}}}{REST}", whole.len() - index - 1)));
    }
    options.extend(
        (0..decimals.len()).filter_map(|index| higher(decimals, index)).map(|start| format!(r"{whole}\.{start}[0-9]*")),
    );
    options.push(match or_equal && decimals == all_decimals {
        true if decimals.is_empty() => format!("{whole}{REST}"),
        true => format!(r"{whole}\.{decimals}[0-9]*"),
        false => format!(r"{whole}\.{decimals}0*[1-9][0-9]*"),
    });
    Regular::new(&options.join("|"))
}
