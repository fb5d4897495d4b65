//! The `[models.NAME]` tables.

use super::file::{ConfigFile, Setting};
use crate::args::PlacementArgs;
use crate::units;
use anyhow::Result;
use clap::{CommandFactory, Parser};
use pyrosome_cluster::{KeepAlive, NamedModel, RequestDefaults};
use pyrosome_store::ModelName;
use pyrosome_vocab::SamplingFields;
use std::ops::RangeInclusive;

/// Both bound what a node sends the others with every change of its report.
const MAX_NAMES: usize = 256;
const MAX_TEXT_BYTES: usize = 256 << 10;
/// As in a request.
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;

/// A table's keys. The aliases are the words of a Modelfile.
#[derive(Parser)]
#[command(no_binary_name = true, mut_arg("context", |flag| flag.alias("num-ctx")))]
struct Table {
    #[arg(long, value_parser = ModelName::as_listed)]
    model: Option<ModelName>,
    #[command(flatten)]
    placement: PlacementArgs,
    #[arg(long)]
    keep_alive: Option<KeepAlive>,
    #[arg(long)]
    system: Option<String>,
    #[arg(long, value_parser = within(SamplingFields::TEMPERATURES))]
    temperature: Option<f32>,
    #[arg(long, value_parser = count)]
    top_k: Option<i64>,
    #[arg(long, value_parser = within(SamplingFields::PROBABILITIES))]
    top_p: Option<f32>,
    #[arg(long, value_parser = within(SamplingFields::PROBABILITIES))]
    min_p: Option<f32>,
    #[arg(long, value_parser = within(SamplingFields::ADDED_PENALTIES))]
    presence_penalty: Option<f32>,
    #[arg(long, value_parser = within(SamplingFields::ADDED_PENALTIES))]
    frequency_penalty: Option<f32>,
    #[arg(long, alias = "repeat-penalty", value_parser = within(SamplingFields::REPETITION_PENALTIES))]
    repetition_penalty: Option<f32>,
    #[arg(long, value_parser = count)]
    repeat_last_n: Option<i64>,
    #[arg(long, value_parser = count)]
    seed: Option<i64>,
    #[arg(long, alias = "num-predict", value_parser = token_limit)]
    max_tokens: Option<usize>,
    #[arg(long, value_parser = stop_string)]
    stop: Vec<String>,
}

fn within(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            format!("give a number from {} to {}, with a point and no comma", range.start(), range.end())
        })
    }
}

/// -1 means what it does in a request.
fn count(text: &str) -> Result<i64, &'static str> {
    text.parse().ok().filter(|&count| count >= -1).ok_or("give a whole number from -1 up")
}

fn token_limit(text: &str) -> Result<usize, &'static str> {
    if text == "-1" { Ok(usize::MAX) } else { units::tokens(text) }
}

fn stop_string(text: &str) -> Result<String, String> {
    let is_valid = (1..=MAX_STOP_BYTES).contains(&text.len());
    is_valid.then(|| text.to_owned()).ok_or_else(|| format!("give a text of 1 to {MAX_STOP_BYTES} bytes"))
}

impl Table {
    fn defaults(self) -> RequestDefaults {
        let sampling = SamplingFields {
            temperature: self.temperature,
            top_k: self.top_k.map(|count| count.max(0) as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
            penalty_window: self.repeat_last_n.map(|count| usize::try_from(count).unwrap_or(usize::MAX)),
        };
        RequestDefaults {
            system: self.system.filter(|text| !text.trim().is_empty()),
            sampling,
            seed: self.seed.and_then(|seed| seed.try_into().ok()),
            max_tokens: self.max_tokens.filter(|&tokens| tokens < usize::MAX),
            stop: self.stop,
        }
    }
}

fn entries<'d>(file: &ConfigFile, table: &Setting<'d>) -> Result<Vec<Setting<'d>>> {
    let fault = || table.fault(format!("{} must be a table; start each named model like [models.coder]", table.key));
    Ok(file.settings(table.value.get_ref().as_table().ok_or_else(fault)?))
}

fn read_one(file: &ConfigFile, heading: &Setting, serve: &clap::Command) -> Result<NamedModel> {
    let (name, command, settings) = (heading.key.trim(), Table::command(), entries(file, heading)?);
    let name =
        name.rsplit_once(':').filter(|(_, tag)| tag.eq_ignore_ascii_case("latest")).map_or(name, |(name, _)| name);
    ModelName::parse(name).map_err(|error| heading.fault(error))?;
    for setting in settings.iter().filter(|setting| setting.flag_of(&command).is_none()) {
        if setting.value.get_ref().is_table() {
            let whole = format!("{name}.{}", setting.key);
            return Err(setting.fault(format!("a name with a dot needs quotes, as in [models.{whole:?}]")));
        } else if setting.flag_of(serve).is_some() {
            return Err(setting.fault(format!("{} is the node's setting; move it above the first table", setting.name)));
        }
    }
    let table = Table::try_parse_from(file.as_words(&settings, &command, |_| false)?)?;
    let Some(model) = table.model.clone() else {
        return Err(heading.fault(format!("{name} has no model; add a line like model = \"org/repo:Q4_K_M\"")));
    };
    if table.stop.len() > MAX_STOP_STRINGS {
        return Err(
            heading.fault(format!("{name} has {} stop strings; give {MAX_STOP_STRINGS} at most", table.stop.len()))
        );
    }
    let (options, keep_alive) = (table.placement.options(), table.keep_alive);
    Ok(NamedModel { name: name.to_owned(), model, options, keep_alive, defaults: table.defaults() })
}

/// `tables` are the file's keys `models`, of which each letter case makes one.
pub(super) fn read(file: &ConfigFile, tables: &[Setting], serve: &clap::Command) -> Result<Vec<NamedModel>> {
    let (mut all, mut text_bytes) = (Vec::<NamedModel>::new(), 0);
    for table in tables {
        for heading in entries(file, table)? {
            let named = read_one(file, &heading, serve)?;
            text_bytes += named.defaults.system.iter().chain(&named.defaults.stop).map(String::len).sum::<usize>();
            if all.iter().any(|other| other.is_called(&named.name)) {
                return Err(heading
                    .fault(format!("{} is named twice, since letter case does not count; remove one", named.name)));
            } else if all.len() == MAX_NAMES || text_bytes > MAX_TEXT_BYTES {
                let limits = format!("{MAX_NAMES} named models, with {} KiB of text in all", MAX_TEXT_BYTES >> 10);
                return Err(heading.fault(format!("a node can have {limits}; remove or shorten some")));
            }
            all.push(named);
        }
    }
    Ok(all)
}
