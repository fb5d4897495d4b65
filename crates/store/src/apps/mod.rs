//! Models that other programs have downloaded. Nothing here writes to their folders.

mod llama_cpp;
mod ollama;
mod usual;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{io, iter};

pub(crate) use usual::usual_folders;

use crate::found::{Found, Origin};
use crate::hash::fingerprint;
use crate::name::as_word;
use crate::variant::{self, Variant};
use crate::{Error, LocalModel, Location, ModelName, Store, StoreConfig, disk, folders, hub_cache};

/// No manifest or file of settings comes near it.
const MAX_JSON_BYTES: u64 = 1 << 20;

/// A GGUF model that a program's manifest describes.
struct Described {
    /// Without a tag.
    model: String,
    /// Each with the name that a repository would give it. The model's first part comes first.
    files: Vec<(String, PathBuf)>,
    /// Why it cannot run.
    flaw: Option<&'static str>,
    location: Location,
}

/// `None` if it is missing or damaged, as it is while its program writes it.
fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    if disk::size_of_file(path)? > Some(MAX_JSON_BYTES) { Ok(None) } else { disk::read_json(path) }
}

/// exo's `ORG--REPO` folders.
fn exo_repositories(folder: &Path) -> Result<Vec<(String, PathBuf)>, Error> {
    let repository = |name: String| {
        let (owner, repo) = name.split_once("--").filter(|_| !name.starts_with(hub_cache::PREFIX))?;
        Some((format!("{}/{}", as_word(owner), as_word(repo)), folder.join(&name)))
    };
    Ok(disk::list(folder)?.folders.into_iter().filter_map(repository).collect())
}

fn is_usable(found: &Result<Found, Error>) -> bool {
    found.as_ref().map_or(true, hub_cache::has_tokenizer)
}

impl StoreConfig {
    /// Those that may have this program's layout: the user's model folders, and its own.
    fn folders_of(&self, app: Location) -> impl Iterator<Item = &PathBuf> {
        self.model_dirs.iter().chain(self.own_folders_of(app))
    }

    fn own_folders_of(&self, app: Location) -> impl Iterator<Item = &PathBuf> {
        self.app_dirs.iter().filter(move |(own, _)| *own == app).map(|(_, folder)| folder)
    }

    fn described(&self) -> Vec<Result<Described, Error>> {
        let of_ollama = self.folders_of(Location::Ollama).map(|folder| ollama::list(folder));
        let of_llama_cpp = self.folders_of(Location::LlamaCpp).map(|folder| llama_cpp::list(folder));
        let each =
            |all: Result<Vec<_>, _>| all.map_or_else(|error| vec![Err(error)], |all| all.into_iter().map(Ok).collect());
        of_ollama.chain(of_llama_cpp).flat_map(each).collect()
    }
}

/// The first files of those of `all` that are variants of this model.
fn variants_of(model: &str, all: &[Described]) -> Vec<String> {
    let variants = all.iter().filter(|one| one.model.eq_ignore_ascii_case(model));
    variants.map(|one| one.files[0].0.clone()).collect()
}

impl Store {
    /// Every model of other programs, and why some of their files could not be read.
    pub(crate) fn list_in_apps(&self) -> Vec<Result<Found, Error>> {
        let (config, mut all, mut described) = (&self.0.config, Vec::new(), Vec::new());
        for one in config.described() {
            match one {
                Ok(one) => described.push(one),
                Err(error) => all.push(Err(error)),
            }
        }
        all.extend(described.iter().map(|one| self.open_described(one, &described)));
        for folder in config.folders_of(Location::Exo) {
            let models =
                |(repo, path): (String, PathBuf)| Found::all_whole_in(&repo, &path, &Origin::App(Location::Exo));
            match exo_repositories(folder) {
                Ok(repositories) => all.extend(repositories.into_iter().flat_map(models).filter(is_usable)),
                Err(error) => all.push(Err(error)),
            }
        }
        // LM Studio knows only `PUBLISHER/REPOSITORY`, and llama.cpp's other downloads lie loose.
        for (app, is_repository) in [(Location::LmStudio, true), (Location::LlamaCpp, false)] {
            let found = config.own_folders_of(app).flat_map(|folder| folders::list(folder));
            let found = found.filter(|one| one.as_ref().map_or(true, |one| one.listed.contains('/') == is_repository));
            all.extend(found.map(|one| one.map(|one| Found { origin: Origin::App(app), ..one })));
        }
        all
    }

    /// A folder that cannot be read is passed over, since the user has not asked for it. `list_in_apps` names it.
    pub(crate) fn find_in_apps(&self, name: &ModelName) -> Result<Option<Found>, Error> {
        let (config, model, tag) = (&self.0.config, name.untagged(), name.tag());
        let described: Vec<_> = config.described().into_iter().flatten().collect();
        // Ollama's own long form, for a model whose name has come to mean a download.
        let own = model.strip_prefix("library/").unwrap_or(&model);
        if let Some(file) = variant::select_gguf(&variants_of(own, &described), tag)
            && let Some(one) =
                described.iter().find(|one| one.model.eq_ignore_ascii_case(own) && one.files[0].0 == file)
        {
            let prefix = &model[..model.len() - own.len()];
            let found = self.open_described(one, &described)?;
            return Ok(Some(Found { listed: format!("{prefix}{}", found.listed), ..found }));
        }
        let of_app = |app, found: Found| Found { origin: Origin::App(app), ..found };
        if !model.contains('/') {
            let folders: Vec<_> = config.own_folders_of(Location::LlamaCpp).cloned().collect();
            return Ok(folders::find(&folders, &model, tag).ok().flatten().map(|one| of_app(Location::LlamaCpp, one)));
        }
        let in_exo = config.folders_of(Location::Exo).filter_map(|folder| exo_repositories(folder).ok()).flatten();
        let in_exo = in_exo.filter(|(repo, _)| repo.eq_ignore_ascii_case(&model)).filter_map(|(repo, path)| {
            Found::whole_in(&repo, &path, tag, Origin::App(Location::Exo)).ok()?.filter(hub_cache::has_tokenizer)
        });
        let in_lm_studio = config.own_folders_of(Location::LmStudio).filter_map(|folder| {
            Some(of_app(Location::LmStudio, folders::find_repository(folder, &model, tag).ok()??))
        });
        Ok(in_exo.chain(in_lm_studio).next())
    }

    fn open_described(&self, one: &Described, all: &[Described]) -> Result<Found, Error> {
        let Described { model, files, flaw, location } = one;
        let listed = variant::listed(model, &variants_of(model, all), &Variant::Gguf(files[0].0.clone()));
        if let Some(reason) = flaw {
            return Err(Error::NotAModel { model: listed, reason });
        }
        let text: Vec<_> = files.iter().filter(|(name, _)| !pyrosome_checkpoint::is_projector(name)).cloned().collect();
        // Where the home is read-only, the model still runs on text.
        let files = if text.is_empty() || text == *files { files.clone() } else { self.link(files).unwrap_or(text) };
        let local = LocalModel { path: files[0].1.clone(), quantize: None };
        Ok(Found { local, listed, files: files.into_iter().collect(), origin: Origin::App(*location) })
    }

    /// A projector is found by its name beside the model's, so the store links to both under such names.
    fn link(&self, files: &[(String, PathBuf)]) -> Result<Vec<(String, PathBuf)>, Error> {
        let folder = self.0.entries.root.join("links").join(fingerprint(format!("{files:?}")));
        for (name, target) in files {
            let link = folder.join(name);
            if !link.is_symlink() {
                self.0.entries.mark_format()?;
                disk::create_parent(&link)?;
                match symlink(target, &link) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                        return Err(Error::disk(&link)(error));
                    }
                    _ => {}
                }
            }
        }
        Ok(files.iter().map(|(name, _)| (name.clone(), folder.join(name))).collect())
    }
}

/// The paths under which a plain model folder would list the same model again.
pub(crate) fn paths_of(found: &Found) -> impl Iterator<Item = PathBuf> {
    iter::once(found.local.path.clone()).chain(found.local.path.read_link())
}
