//! `config.toml`: the flags of `serve` as keys, and named models as tables. Every command reads it, and the command line
//! overrides it flag by flag.

mod file;
mod named;
#[cfg(test)]
mod tests;

use crate::args::{Cli, Command, ServeArgs};
use crate::environment;
use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{Arg, CommandFactory, Parser};
use file::{ConfigFile, Setting};
use pyrosome_cluster::NamedModel;
use pyrosome_store::{Store, StoreConfig, expand_home};
use reqwest::Url;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

/// Giving either on the command line overrides both.
const EITHER: [&str; 2] = ["api_key", "no_auth"];
/// All that a private node takes from the file by itself. The rest is for the node that others can reach.
const PRIVATE: [&str; 3] = ["models_dir", "device", "offline"];

pub struct Config {
    pub serve: ServeArgs,
    pub named_models: Vec<NamedModel>,
}

pub fn default_path() -> Result<PathBuf> {
    Ok(environment::home()?.join("config.toml"))
}

/// What a plain `pyrosome serve` would run with.
pub fn read() -> Result<Config> {
    load(None, vec!["pyrosome".into(), "serve".into()])
}

/// The arguments of `serve` with the file's settings added.
pub fn complete(given: &ServeArgs) -> Result<Config> {
    load(given.config.as_deref(), std::env::args_os().collect())
}

/// This machine's store, for a command that asks no node. Its flags replace the settings.
pub fn store(models_dir: &[PathBuf], offline: bool) -> Result<Store> {
    let serve = read()?.serve;
    let folders = if models_dir.is_empty() { serve.models_dir } else { models_dir.to_vec() };
    Ok(Store::new(StoreConfig::from_env(environment::home()?, folders, offline || serve.offline))?)
}

/// As this machine's file has it.
pub fn named_model(name: &str) -> Result<Option<NamedModel>> {
    Ok(read()?.named_models.into_iter().find(|named| named.is_called(name)))
}

impl Config {
    /// Where this machine reaches its own node.
    pub fn url(&self) -> Result<Url> {
        let host = match self.serve.host {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            host => host,
        };
        Ok(Url::parse(&format!("http://{}", SocketAddr::new(host, self.serve.port)))?)
    }

    /// The key is for this machine's node, and goes to no other.
    pub fn api_key_for(&self, url: &Url) -> Option<String> {
        let host = url.host_str().and_then(|host| crate::units::host(host).ok())?;
        let is_own =
            (host.is_loopback() || host == self.serve.host) && url.port_or_known_default() == Some(self.serve.port);
        self.serve.api_key.first().filter(|_| is_own).cloned()
    }
}

fn load(given: Option<&Path>, words: Vec<OsString>) -> Result<Config> {
    let path = std::path::absolute(given.map_or_else(default_path, |path| Ok(expand_home(path)))?)?;
    let file = ConfigFile::read(&path, given.is_some());
    file.and_then(|file| combine(&file, words)).with_context(|| format!("{} cannot be used", path.display()))
}

fn combine(file: &ConfigFile, mut words: Vec<OsString>) -> Result<Config> {
    let (command, document) = (Cli::command(), file.parse()?);
    let matches = command.clone().try_get_matches_from(&words)?;
    let (serve, given) =
        command.find_subcommand("serve").zip(matches.subcommand_matches("serve")).context("not serve")?;
    let is_given = |id: &str| given.value_source(id) == Some(ValueSource::CommandLine);
    let is_overridden = |flag: &Arg| {
        let id = flag.get_id().as_str();
        is_given(id)
            || EITHER.contains(&id) && EITHER.into_iter().any(is_given)
            || given.get_flag("private") && !PRIVATE.contains(&id)
    };
    let (tables, settings): (Vec<_>, Vec<_>) =
        file.settings(&document).into_iter().partition(|setting: &Setting| setting.name == "models");
    words.extend(file.as_words(&settings, serve, is_overridden)?);
    let named_models = named::read(file, &tables, serve)?;
    match Cli::try_parse_from(words)?.command {
        Command::Serve(serve) => Ok(Config { serve, named_models }),
        _ => bail!("not serve"),
    }
}
