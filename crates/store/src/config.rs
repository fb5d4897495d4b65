use std::path::PathBuf;
use std::{env, fs};

use crate::Location;
use crate::apps::usual_folders;

const PUBLIC_HUB: &str = "https://huggingface.co";

/// Where models are looked for. It has no `Debug`, so that the token stays out of logs.
#[derive(Clone)]
pub struct StoreConfig {
    /// Downloads go to `models` in this folder.
    pub home: PathBuf,
    pub model_dirs: Vec<PathBuf>,
    /// Where other programs keep their models. They are only read.
    pub app_dirs: Vec<(Location, PathBuf)>,
    pub offline: bool,
    pub endpoint: String,
    pub token: Option<String>,
    /// The standard Hugging Face cache, which is only read.
    pub hub_cache: Option<PathBuf>,
}

impl StoreConfig {
    /// Takes the hub, the token and the cache from the variables that Hugging Face's own tools read.
    pub fn from_env(home: PathBuf, mut model_dirs: Vec<PathBuf>, offline: bool) -> Self {
        // Without it, llama.cpp shares the Hugging Face cache.
        model_dirs.extend(path_variable("LLAMA_CACHE"));
        let hub_home = path_variable("HF_HOME").or_else(|| {
            let cache = path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
            Some(cache.join("huggingface"))
        });
        let token = text_variable("HF_TOKEN").or_else(|| text_variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            let file = path_variable("HF_TOKEN_PATH").or_else(|| Some(hub_home.as_ref()?.join("token")))?;
            trimmed(&fs::read_to_string(file).ok()?)
        });
        let endpoint = text_variable("HF_ENDPOINT").unwrap_or_else(|| PUBLIC_HUB.to_owned());
        let hub_cache = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let hub_cache = hub_cache.or_else(|| Some(hub_home?.join("hub")));
        let is_true = |text: String| ["1", "ON", "YES", "TRUE"].contains(&text.to_ascii_uppercase().as_str());
        let offline = offline || text_variable("HF_HUB_OFFLINE").is_some_and(is_true);
        Self { home, model_dirs, app_dirs: usual_folders(), offline, endpoint, token, hub_cache }
    }
}

pub(crate) fn text_variable(name: &str) -> Option<String> {
    trimmed(&env::var(name).ok()?)
}

/// An empty one counts as unset.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(expand_home)
}

/// A shell leaves `~` as it is in quotes and after `--flag=`, and a service has no shell. A path that exists as it is
/// written stays so, since it may hold someone's files.
pub fn expand_home(path: impl Into<PathBuf>) -> PathBuf {
    let path = path.into();
    match path.strip_prefix("~").ok().zip(env::home_dir()) {
        Some((rest, home)) if !path.exists() => home.join(rest),
        _ => path,
    }
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
