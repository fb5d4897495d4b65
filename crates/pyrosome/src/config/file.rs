//! TOML as people save it, turned into the words of a command line, so that a key and its flag cannot differ. Each
//! mistake is named with its line.

use anyhow::{Error, Result, anyhow, bail, ensure};
use clap::error::ContextKind;
use clap::{Arg, ArgAction};
use pyrosome_store::expand_home;
use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;
const NOT_SETTINGS: [&str; 3] = ["config", "private", "help"];
/// These stay as they were written, even if they look like a number.
const TEXTS: [&str; 9] = ["name", "api-key", "default-model", "models-dir", "model", "draft", "on", "system", "stop"];
const QUOTES: [char; 5] = ['“', '”', '„', '‘', '’'];

pub(super) struct ConfigFile {
    path: PathBuf,
    text: String,
}

/// A key with its value.
pub(super) struct Setting<'d> {
    pub key: &'d str,
    /// As a flag is spelt.
    pub name: String,
    pub line: usize,
    pub value: &'d Spanned<DeValue<'d>>,
}

impl Setting<'_> {
    pub fn fault(&self, problem: impl Display) -> Error {
        anyhow!("line {}: {problem}", self.line)
    }

    pub fn flag_of<'c>(&self, command: &'c clap::Command) -> Option<&'c Arg> {
        let mut flags = flags(command);
        flags.find(|flag| {
            flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()).any(|name| name == self.name)
        })
    }
}

fn flags(command: &clap::Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| !NOT_SETTINGS.contains(&flag.get_id().as_str()))
}

impl ConfigFile {
    /// An absent one is empty, unless the user has named it.
    pub fn read(path: &Path, must_exist: bool) -> Result<Self> {
        let mut bytes = Vec::new();
        match File::open(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) && !must_exist => {}
            file => _ = file?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?,
        }
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
        match str::from_utf8(&bytes) {
            Ok(text) => Ok(Self::new(path, text)),
            Err(error) => bail!("line {} is not UTF-8 text; save it as UTF-8", line_at(&bytes, error.valid_up_to())),
        }
    }

    /// A text of several lines must not depend on the editor's line ends.
    pub fn new(path: &Path, text: &str) -> Self {
        Self { path: path.to_owned(), text: text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n") }
    }

    pub fn parse(&self) -> Result<DeTable<'_>> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let line = line_at(self.text.as_bytes(), error.span().map_or(0, |span| span.start));
            let fix = match self.text.lines().nth(line - 1).unwrap_or_default() {
                text if text.contains(QUOTES) => "use straight quotes, as in memory = \"8G\"",
                text if text.trim_start().starts_with('[') => {
                    "start each named model once, like [models.coder] or [models.\"coder:fast\"]"
                }
                _ => "write each setting once, like memory = \"8G\" or offline = true",
            };
            anyhow!("line {line}: {}; {fix}", error.message().trim())
        })
    }

    /// In the order of the file.
    pub fn settings<'d>(&self, table: &'d DeTable<'d>) -> Vec<Setting<'d>> {
        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(key, _)| key.span().start);
        let (mut line, mut counted) = (1, 0);
        let setting = |(key, value): (&'d Spanned<toml::de::DeString<'d>>, _)| {
            let (start, key) = (key.span().start, &**key.get_ref());
            (line, counted) = (line + line_at(&self.text.as_bytes()[counted..], start - counted) - 1, start);
            Setting { key, name: key.trim().to_lowercase().replace(['_', ' '], "-"), line, value }
        };
        entries.into_iter().map(setting).collect()
    }

    /// The flags of `command` that the settings stand for, which it is known to accept.
    pub fn as_words(
        &self,
        settings: &[Setting],
        command: &clap::Command,
        is_overridden: impl Fn(&Arg) -> bool,
    ) -> Result<Vec<OsString>> {
        let (mut words, mut seen) = (Vec::new(), Vec::new());
        for setting in settings {
            let Some(flag) = setting.flag_of(command) else {
                let known = Vec::from_iter(flags(command).filter_map(Arg::get_long)).join(", ");
                let table =
                    if setting.value.get_ref().is_table() { ", or start a table like [models.coder]" } else { "" };
                return Err(setting.fault(format!("{:?} is no setting; choose from {known}{table}", setting.key)));
            };
            let name = flag.get_long().unwrap_or_default();
            if seen.contains(&name) {
                return Err(setting.fault(format!("it sets {name} twice; remove one")));
            }
            seen.push(name);
            if !is_overridden(flag) {
                words.extend(self.words_of(name, flag, setting.value).map_err(|error| setting.fault(error))?);
                // With those before it, so that the later of two that conflict is named too.
                let checked = command.clone().no_binary_name(true).try_get_matches_from(&words);
                checked.map_err(|error| setting.fault(refusal(&error, name, command)))?;
            }
        }
        Ok(words)
    }

    fn words_of(&self, name: &str, flag: &Arg, value: &Spanned<DeValue>) -> Result<Vec<OsString>> {
        let word = |value: &Spanned<DeValue>| {
            let written = match value.get_ref() {
                DeValue::String(text) => text.to_string(),
                DeValue::Integer(number) if !TEXTS.contains(&name) => {
                    i128::from_str_radix(number.as_str(), number.radix()).unwrap_or(i128::MAX).to_string()
                }
                DeValue::Integer(_) | DeValue::Float(_) => self.text[value.span()].to_owned(),
                _ => bail!("{name} takes a string or a number"),
            };
            let text: OsString = match name {
                "models-dir" => self.beside(&written).into(),
                "model" | "draft" if written.trim().starts_with(['/', '~', '.']) => self.beside(written.trim()).into(),
                "system" | "stop" => written.into(),
                _ => written.trim().into(),
            };
            Ok(OsString::from_iter([format!("--{name}=").into(), text]))
        };
        match (flag.get_action(), value.get_ref()) {
            (ArgAction::SetTrue, DeValue::Boolean(is_set)) => {
                Ok(Vec::from_iter(is_set.then(|| format!("--{name}").into())))
            }
            (ArgAction::SetTrue, _) => bail!("{name} takes true or false"),
            (ArgAction::Append, DeValue::Array(values)) => values.iter().map(word).collect(),
            _ => Ok(vec![word(value)?]),
        }
    }

    /// A service's working folder means nothing to its user.
    fn beside(&self, path: &str) -> PathBuf {
        self.path.with_file_name("").join(expand_home(path)).components().collect()
    }
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// On one line, and with the key where a named model has no such flag.
fn refusal(error: &clap::Error, name: &str, command: &clap::Command) -> String {
    match (error.get(ContextKind::InvalidValue), std::error::Error::source(error)) {
        (Some(value), Some(fix)) if command.get_name() != "serve" => {
            format!("{name} cannot be {:?}: {fix}", value.to_string().chars().take(80).collect::<String>())
        }
        _ => error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned(),
    }
}
