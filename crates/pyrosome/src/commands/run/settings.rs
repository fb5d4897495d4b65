//! What shapes an answer. The flags of `run` set it, and a chat's `/set` changes it.

use super::RunArgs;
use crate::table::table;
use crate::units;
use anyhow::{Context, Result, anyhow, bail};
use pyrosome_vocab::SamplingFields;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// For a model whose files name none.
const TEMPERATURE: f32 = 0.7;
const MAX_SCHEMA_BYTES: u64 = 4 << 20;
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Think {
    On,
    Off,
    Effort(&'static str),
}

impl FromStr for Think {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().as_str() {
            "" | "on" | "true" | "yes" => Ok(Self::On),
            "off" | "false" | "no" | "none" => Ok(Self::Off),
            word => (EFFORTS.into_iter().find(|&effort| effort == word).map(Self::Effort))
                .ok_or("give on, off, or an effort such as low, medium or high"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    Json,
    Schema(Map<String, Value>),
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("json") {
            return Ok(Self::Json);
        }
        let schema = if text.starts_with('{') { text.to_owned() } else { read_schema(text)? };
        let parsed = serde_json::from_str(schema.trim_start_matches('\u{FEFF}'));
        parsed.map(Self::Schema).map_err(|error| format!("the schema is not a JSON object: {error}"))
    }
}

fn read_schema(path: &str) -> Result<String, String> {
    let mut text = String::new();
    let file = File::open(pyrosome_store::expand_home(path));
    match file.and_then(|file| file.take(MAX_SCHEMA_BYTES + 1).read_to_string(&mut text)) {
        Ok(bytes) if bytes as u64 <= MAX_SCHEMA_BYTES => Ok(text),
        Ok(_) => Err(format!("the schema is larger than {} MiB", MAX_SCHEMA_BYTES >> 20)),
        Err(error) => Err(format!("give json, a JSON schema, or a UTF-8 file that holds one ({error})")),
    }
}

/// The values that a parameter takes.
enum Kind {
    Number(RangeInclusive<f32>),
    /// With the least that is allowed.
    Integer(i64),
    /// -1 is no limit.
    Tokens,
    Text,
}

/// The request's field, Ollama's name if that differs, and the values.
const PARAMETERS: [(&str, Option<&str>, Kind); 11] = [
    ("temperature", None, Kind::Number(SamplingFields::TEMPERATURES)),
    ("top_k", None, Kind::Integer(-1)),
    ("top_p", None, Kind::Number(SamplingFields::PROBABILITIES)),
    ("min_p", None, Kind::Number(SamplingFields::PROBABILITIES)),
    ("repetition_penalty", Some("repeat_penalty"), Kind::Number(SamplingFields::REPETITION_PENALTIES)),
    ("presence_penalty", None, Kind::Number(SamplingFields::ADDED_PENALTIES)),
    ("frequency_penalty", None, Kind::Number(SamplingFields::ADDED_PENALTIES)),
    ("repeat_last_n", None, Kind::Integer(-1)),
    ("seed", None, Kind::Integer(i64::MIN)),
    ("max_tokens", Some("num_predict"), Kind::Tokens),
    ("stop", None, Kind::Text),
];

impl Kind {
    fn parse(&self, text: &str) -> Result<Value> {
        match self {
            Self::Number(range) => {
                let number = text.parse::<f64>().ok().filter(|&number| range.contains(&(number as f32)));
                number
                    .map(Value::from)
                    .with_context(|| format!("give a number from {} to {}", range.start(), range.end()))
            }
            Self::Integer(least) => {
                let number = text.parse::<i64>().ok().filter(|number| number >= least);
                number.map(Value::from).context("give a whole number, such as 40")
            }
            Self::Tokens if text == "-1" => Ok((-1).into()),
            Self::Tokens => units::tokens(text).map(Value::from).map_err(|error| anyhow!(error)),
            Self::Text if text.is_empty() => bail!("give the text that ends an answer"),
            // Quotes let it hold spaces at its ends, or a line break.
            Self::Text => Ok(serde_json::from_str::<String>(text).unwrap_or_else(|_| text.to_owned()).into()),
        }
    }
}

/// What is not set is left to the model.
#[derive(Default)]
pub struct Settings {
    pub system: Option<String>,
    pub think: Option<Think>,
    pub format: Option<Format>,
    pub shows_speed: bool,
    speculates: bool,
    parameters: BTreeMap<&'static str, Value>,
}

impl Settings {
    pub fn of(args: &RunArgs) -> Self {
        // By way of its digits, 0.1 does not become 0.10000000149.
        let temperature = args.temperature.and_then(|value| value.to_string().parse::<f64>().ok());
        let given =
            [("temperature", json!(temperature)), ("seed", json!(args.seed)), ("max_tokens", json!(args.max_tokens))];
        Self {
            system: args.system.clone(),
            think: args.think,
            format: args.format.clone(),
            shows_speed: true,
            speculates: !args.no_speculation,
            parameters: given.into_iter().filter(|(_, value)| !value.is_null()).collect(),
        }
    }

    /// The value `default` leaves it to the model again.
    pub fn set_parameter(&mut self, name: &str, value: &str) -> Result<()> {
        let name = name.to_lowercase().replace('-', "_");
        if ["num_ctx", "context"].contains(&name.as_str()) {
            bail!("the context is fixed when the model loads; leave the chat, and run it with --context");
        }
        let known = PARAMETERS.into_iter().find(|(field, alias, _)| *field == name || *alias == Some(&name));
        let Some((field, _, kind)) = known else {
            bail!("there is no setting \"{name}\"; /help lists the settings");
        };
        if value.eq_ignore_ascii_case("default") {
            self.parameters.remove(field);
        } else {
            self.parameters.insert(field, kind.parse(value).with_context(|| format!("{name} is unchanged"))?);
        }
        Ok(())
    }

    pub fn limits_tokens(&self) -> bool {
        self.parameters.get("max_tokens").is_some_and(Value::is_u64)
    }

    /// A streamed chat completion.
    pub fn request(&self, model: &str, turns: &[Value]) -> Value {
        let system = self.system.iter().map(|text| json!({"role": "system", "content": text}));
        let mut body = json!({
            "model": model, "messages": Value::from_iter(system.chain(turns.iter().cloned())), "stream": true,
            "speculate": self.speculates, "fallback_temperature": TEMPERATURE,
        });
        body["reasoning"] = match self.think {
            None => Value::Null,
            Some(Think::On) => json!({"enabled": true}),
            Some(Think::Off) => json!({"enabled": false}),
            Some(Think::Effort(effort)) => json!({"effort": effort}),
        };
        body["response_format"] = match &self.format {
            None => Value::Null,
            Some(Format::Json) => json!({"type": "json_object"}),
            Some(Format::Schema(schema)) => json!({"type": "json_schema", "json_schema": {"schema": schema}}),
        };
        self.parameters.iter().for_each(|(&field, value)| body[field] = value.clone());
        body
    }

    /// One row for each that is set.
    pub fn table(&self) -> String {
        let think = self.think.map(|think| match think {
            Think::On => "on",
            Think::Off => "off",
            Think::Effort(effort) => effort,
        });
        let format = self.format.as_ref().map(|format| match format {
            Format::Json => "json".to_owned(),
            Format::Schema(schema) => json!(schema).to_string(),
        });
        let system = self.system.as_ref().map(|text| json!(text).to_string());
        let named = [("system", system), ("think", think.map(str::to_owned)), ("format", format)];
        let parameters = self.parameters.iter().map(|(&field, value)| (field, Some(value.to_string())));
        table(named.into_iter().chain(parameters).filter_map(|(name, value)| Some(vec![name.to_owned(), value?])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_read_as_typed_and_a_bad_value_changes_nothing() {
        let mut settings = Settings::default();
        for (name, value) in [("Top-P", "0.9"), ("num_predict", "2K"), ("repeat_penalty", "1.1"), ("stop", r#""\n\n""#)]
        {
            settings.set_parameter(name, value).unwrap();
        }
        for (name, value, cause) in [
            ("top_p", "0,5", "from 0 to 1"),
            ("top_p", "NaN", "from 0 to 1"),
            ("top_k", "-2", "whole number"),
            ("max_tokens", "0", "count of tokens"),
            ("stop", "", "give the text"),
            ("num_ctx", "8192", "--context"),
            ("mirostat", "1", "no setting \"mirostat\""),
        ] {
            let error = format!("{:#}", settings.set_parameter(name, value).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
        settings.set_parameter("repetition_penalty", "Default").unwrap();
        let expected = [("max_tokens", json!(2048)), ("stop", json!("\n\n")), ("top_p", json!(0.9))];
        assert_eq!(settings.parameters, expected.into());
    }

    #[test]
    fn help_names_every_parameter() {
        assert!(PARAMETERS.iter().all(|(field, ..)| super::super::input::HELP.contains(field)));
    }
}
