//! Where other programs keep their models, by the rules and variables of each.

use std::env;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::read_json;
use crate::config::text_variable;
use crate::{Location, expand_home, path_variable};

/// Of the user that Ollama's installer makes for its service on Linux.
const OLLAMA_SERVICE: &str = "/usr/share/ollama/.ollama/models";
const IS_LINUX: bool = cfg!(target_os = "linux");

/// They need not exist. A process without `HOME` gets only those that a variable names.
pub(crate) fn usual_folders() -> Vec<(Location, PathBuf)> {
    let is_off = |text: String| ["0", "OFF", "NO", "FALSE"].contains(&text.to_ascii_uppercase().as_str());
    if text_variable("PYROSOME_OTHER_APPS").is_some_and(is_off) {
        return Vec::new();
    }
    let home = path_variable("HOME");
    let home = home.as_deref();
    let all = [
        (Location::Ollama, ollama(home)),
        (Location::LmStudio, home.map(lm_studio).unwrap_or_default()),
        (Location::LlamaCpp, Vec::from_iter(llama_cpp(home))),
        (Location::Exo, exo(home)),
    ];
    all.into_iter().flat_map(|(app, folders)| folders.into_iter().map(move |folder| (app, folder))).collect()
}

fn ollama(home: Option<&Path>) -> Vec<PathBuf> {
    let usual = |home: &Path| [home.join(".ollama/models")].into_iter().chain(IS_LINUX.then(|| OLLAMA_SERVICE.into()));
    path_variable("OLLAMA_MODELS").map_or_else(|| home.into_iter().flat_map(usual).collect(), |folder| vec![folder])
}

fn lm_studio(home: &Path) -> Vec<PathBuf> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Settings {
        downloads_folder: PathBuf,
    }
    let pointer = std::fs::read_to_string(home.join(".lmstudio-home-pointer")).ok();
    let pointed = pointer.map(|text| PathBuf::from(text.trim())).filter(|path| path.is_absolute());
    let own = pointed.map_or_else(|| vec![home.join(".lmstudio"), home.join(".cache/lm-studio")], |own| vec![own]);
    let models = |own: PathBuf| {
        let settings: Option<Settings> = read_json(&own.join("settings.json")).ok().flatten();
        let chosen = settings.map(|settings| expand_home(settings.downloads_folder)).filter(|path| path.is_absolute());
        chosen.unwrap_or_else(|| own.join("models"))
    };
    own.into_iter().map(models).collect()
}

/// `LLAMA_CACHE` counts as a model folder, since it may have either of llama.cpp's layouts.
fn llama_cpp(home: Option<&Path>) -> Option<PathBuf> {
    let caches = match IS_LINUX {
        true => path_variable("XDG_CACHE_HOME").or(home.map(|home| home.join(".cache"))),
        false => home.map(|home| home.join("Library/Caches")),
    };
    Some(caches?.join("llama.cpp"))
}

fn exo(home: Option<&Path>) -> Vec<PathBuf> {
    let data = match path_variable("EXO_HOME") {
        Some(own) => Some(home.map_or(own.clone(), |home| home.join(own))),
        None if IS_LINUX => {
            path_variable("XDG_DATA_HOME").or(home.map(|home| home.join(".local/share"))).map(|data| data.join("exo"))
        }
        None => home.map(|home| home.join(".exo")),
    };
    let first = path_variable("EXO_DEFAULT_MODELS_DIR").or(data.map(|data| data.join("models")));
    let lists = ["EXO_MODELS_DIRS", "EXO_MODELS_READ_ONLY_DIRS"].map(|name| env::var_os(name).unwrap_or_default());
    let others = lists.iter().flat_map(env::split_paths).filter(|path| !path.as_os_str().is_empty());
    first.into_iter().chain(others.map(expand_home)).collect()
}
