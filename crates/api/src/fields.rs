//! Reading a request's JSON. Unknown fields are never looked at, `null` is the same as absent, and a refusal names its
//! field.

use crate::ApiError;
use serde_json::{Map, Value};
use std::fmt::Display;
use std::ops::RangeInclusive;

const MAX_QUOTED_CHARACTERS: usize = 80;

#[derive(Clone)]
pub(crate) struct Field<'v> {
    pub value: &'v Value,
    path: String,
}

/// A client's word, short enough for a message.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(MAX_QUOTED_CHARACTERS).collect::<String>())
}

impl<'v> Field<'v> {
    pub fn root(body: &'v Value) -> Result<Self, ApiError> {
        match body {
            Value::Object(_) => Ok(Self { value: body, path: String::new() }),
            _ => Err(ApiError::invalid("the body is not a valid request: it must be a JSON object")),
        }
    }

    pub fn get(&self, name: &str) -> Self {
        let path = if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) };
        Self { value: &self.value[name], path }
    }

    /// This field if it is set, and otherwise the other.
    pub fn or(self, other: Self) -> Self {
        if self.is_set() || !other.is_set() { self } else { other }
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// Whether it is set to something other than `false` or an empty value.
    pub fn is_used(&self) -> bool {
        match self.value {
            Value::Null | Value::Bool(false) => false,
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            _ => true,
        }
    }

    /// Its `type`, or nothing.
    pub fn kind(&self) -> &'v str {
        self.value["type"].as_str().unwrap_or_default()
    }

    pub fn invalid(&self, problem: impl Display) -> ApiError {
        ApiError::invalid(format!("{} {problem}", self.path)).about(&self.path)
    }

    /// For an object whose `type` cannot be honoured.
    pub fn unsupported_kind(&self, supported: &str) -> ApiError {
        self.invalid(format!("has the type {}, which is not supported; use {supported}", quoted(self.kind())))
    }

    /// Refuses the first of these fields that is used.
    pub fn refuse(&self, names: &[&str]) -> Result<(), ApiError> {
        match names.iter().map(|name| self.get(name)).find(Self::is_used) {
            Some(field) => Err(field.invalid("is not supported; leave it out of the request")),
            None => Ok(()),
        }
    }

    fn read<T>(&self, wanted: &str, read: impl FnOnce(&'v Value) -> Option<T>) -> Result<Option<T>, ApiError> {
        self.is_set().then(|| read(self.value).ok_or_else(|| self.invalid(format!("must be {wanted}")))).transpose()
    }

    pub fn text(&self) -> Result<Option<&'v str>, ApiError> {
        self.read("a string", Value::as_str)
    }

    pub fn required_text(&self) -> Result<&'v str, ApiError> {
        self.text()?.ok_or_else(|| self.invalid("is missing"))
    }

    /// A keyword, in whatever case it came.
    pub fn word(&self) -> Result<Option<String>, ApiError> {
        Ok(self.text()?.map(|text| text.trim().to_ascii_lowercase()))
    }

    pub fn flag(&self) -> Result<Option<bool>, ApiError> {
        self.read("true or false", Value::as_bool)
    }

    pub fn is_true(&self) -> Result<bool, ApiError> {
        Ok(self.flag()? == Some(true))
    }

    pub fn is_false(&self) -> Result<bool, ApiError> {
        Ok(self.flag()? == Some(false))
    }

    pub fn object(&self) -> Result<Option<&'v Map<String, Value>>, ApiError> {
        self.read("an object", Value::as_object)
    }

    pub fn required_object(&self) -> Result<&'v Map<String, Value>, ApiError> {
        self.object()?.ok_or_else(|| self.invalid("is missing"))
    }

    /// Empty if the field is absent.
    pub fn list(&self) -> Result<Vec<Self>, ApiError> {
        let items = self.read("a list", Value::as_array)?.into_iter().flatten().enumerate();
        Ok(items.map(|(index, value)| Self { value, path: format!("{}[{index}]", self.path) }).collect())
    }

    /// The items of a list, or the value alone.
    pub fn one_or_more(&self) -> Vec<Self> {
        self.list().unwrap_or_else(|_| vec![self.clone()])
    }

    fn within<T: PartialOrd + Display>(&self, value: T, range: RangeInclusive<T>) -> Result<T, ApiError> {
        if range.contains(&value) {
            return Ok(value);
        }
        Err(self.invalid(format!("is {value}, but must be from {} to {}", range.start(), range.end())))
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        self.read("a number", Value::as_f64)?.map(|value| self.within(value as f32, range)).transpose()
    }

    /// Takes `8.0` too, which some JSON libraries write.
    pub fn integer(&self, range: RangeInclusive<i64>) -> Result<Option<i64>, ApiError> {
        let whole = |value: &Value| {
            value.as_i64().or_else(|| value.as_f64().filter(|real| real.fract() == 0.0).map(|real| real as i64))
        };
        self.read("a whole number", whole)?.map(|value| self.within(value, range)).transpose()
    }

    pub fn tokens(&self) -> Result<Vec<u32>, ApiError> {
        let token = |value: &Value| u32::try_from(value.as_u64()?).ok();
        Ok(self.read("a list of token ids", |value| value.as_array()?.iter().map(token).collect())?.unwrap_or_default())
    }

    /// A string, or the texts of a list of parts, each on a line of its own.
    pub fn content(&self) -> Result<String, ApiError> {
        let text = |part: &Self| match part.kind() {
            "" if part.value.is_string() => part.required_text(),
            "text" | "input_text" | "output_text" => part.get("text").required_text(),
            "refusal" => part.get("refusal").required_text(),
            _ => Err(part.unsupported_kind("text")),
        };
        Ok(self.one_or_more().iter().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"))
    }
}
