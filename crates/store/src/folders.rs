//! Models in folders that the user keeps. Nothing here writes.
//!
//! A model folder holds GGUF files, a folder for each model, or, as LM Studio has it, `PUBLISHER/REPOSITORY` folders.

use std::path::{Path, PathBuf};

use crate::disk::{self, files_and_subfolders};
use crate::found::{Found, Origin};
use crate::name::as_word;
use crate::{Error, LocalModel, hub_cache, variant};

/// The model in a GGUF file, a checkpoint folder or a folder of GGUF files.
/// `model` is what the user calls it, without the tag.
pub(crate) fn open(model: &str, path: &Path, tag: Option<&str>) -> Result<Found, Error> {
    if disk::metadata(path)?.is_some_and(|metadata| metadata.is_dir()) {
        // Other subfolders count only where the folder itself has no answer: they may hold other models altogether.
        let own = contents(path)?.files;
        let files = if variant::select(model, &own, tag).is_ok() { own } else { files_and_subfolders(path)? };
        let size_of = |file: &str| disk::known_size(&path.join(file));
        let variant =
            variant::select(&path.to_string_lossy(), &files, tag).map_err(|error| error.with_sizes(size_of))?;
        return Found::in_folder(variant::listed(model, &files, &variant), path, &files, &variant, tag, Origin::Folder);
    }
    match tag.map(str::to_ascii_uppercase) {
        // A bare configuration is enough to plan with.
        quantize if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) => {
            Ok(Found { local: LocalModel { path: path.to_owned(), quantize }, ..Found::lone_file(model, path) })
        }
        Some(tag) if !variant::holds_tag(&path.to_string_lossy(), &tag) => {
            Err(Error::TagOnGguf { path: path.to_owned(), tag })
        }
        _ => Ok(Found::lone_file(model, path)),
    }
}

/// An exact spelling in any folder wins over one in another letter case. A folder that cannot be read is an error
/// unless another has the model.
pub(crate) fn find(folders: &[PathBuf], name: &str, tag: Option<&str>) -> Result<Option<Found>, Error> {
    let (mut candidates, mut unreadable, lowercase) = (Vec::new(), None, name.to_lowercase());
    for folder in folders {
        match named_entries(folder) {
            Ok(entries) => candidates.extend(entries.into_iter().filter(|(own, _)| own.to_lowercase() == lowercase)),
            Err(error) => unreadable = Some(error),
        }
    }
    if candidates.iter().any(|(candidate, _)| candidate == name) {
        candidates.retain(|(candidate, _)| candidate == name);
    }
    if candidates.windows(2).any(|pair| pair[0].0 != pair[1].0) {
        let candidates = candidates.into_iter().map(|(candidate, _)| candidate).collect();
        return Err(Error::AmbiguousName { name: name.to_owned(), candidates });
    }
    // Where `NAME.gguf` cannot honour the tag, the folder `NAME` still may.
    let found = candidates.iter().map(|(name, path)| open(name, path, tag)).reduce(Result::or);
    found.or(unreadable.map(Err)).transpose()
}

/// The whole variant of `PUBLISHER/REPOSITORY` in this model folder.
pub(crate) fn find_repository(folder: &Path, repo: &str, tag: Option<&str>) -> Result<Option<Found>, Error> {
    let (mut path, mut words) = (folder.to_owned(), Vec::new());
    for wanted in repo.to_lowercase().split('/') {
        let inner = disk::list(&path)?.folders.into_iter().find(|name| as_word(name).to_lowercase() == wanted);
        let Some(inner) = inner else { return Ok(None) };
        words.push(as_word(&inner));
        path.push(inner);
    }
    Found::whole_in(&words.join("/"), &path, tag, Origin::Folder)
}

/// Every model in a model folder, and why parts of it could not be read.
pub(crate) fn list(folder: &Path) -> Vec<Result<Found, Error>> {
    let models = |(name, path): (String, PathBuf)| {
        if !path.is_dir() {
            return vec![Ok(Found::lone_file(&name, &path))];
        }
        let Contents { files, others } = match contents(&path) {
            Ok(contents) => contents,
            Err(error) => return vec![Err(error)],
        };
        let repositories = others.iter().filter(|_| path != folder).flat_map(|inner| {
            Found::all_whole_in(&format!("{name}/{}", as_word(inner)), &path.join(inner), &Origin::Folder)
        });
        Found::all_among(&name, &path, &files, &Origin::Folder).into_iter().chain(repositories).collect()
    };
    match named_entries(folder) {
        Ok(entries) => entries.into_iter().flat_map(models).collect(),
        Err(error) => vec![Err(error)],
    }
}

/// A folder seen as one model's.
struct Contents {
    /// With those of the subfolders that belong to it.
    files: Vec<String>,
    others: Vec<String>,
}

fn contents(folder: &Path) -> Result<Contents, Error> {
    let disk::Listing { mut files, folders } = disk::list(folder)?;
    let mut others = Vec::new();
    for inner in folders.into_iter().filter(|name| !name.starts_with('.')) {
        let is_settings = variant::holds_settings(&inner);
        let may_belong = is_settings || variant::is_variant_folder(&inner);
        let inside = if may_belong { disk::list(&folder.join(&inner))?.files } else { Vec::new() };
        // A checkpoint may be named after its type too.
        if !may_belong || !is_settings && inside.iter().any(|file| file == variant::CONFIG) {
            others.push(inner);
        } else {
            files.extend(inside.iter().map(|file| format!("{inner}/{file}")));
        }
    }
    Ok(Contents { files, others })
}

/// The GGUF files, the subfolders, and the folder itself if it is a checkpoint, each with the name that it goes by.
fn named_entries(folder: &Path) -> Result<Vec<(String, PathBuf)>, Error> {
    let disk::Listing { files, folders } = disk::list(folder)?;
    let ggufs = files.iter().filter(|file| variant::is_gguf_model(file));
    let ggufs = ggufs.map(|file| (as_word(variant::plain_name(file)), folder.join(file)));
    let subfolders = folders.iter().filter(|name| !name.starts_with('.') && !name.starts_with(hub_cache::PREFIX));
    let subfolders = subfolders.map(|name| (as_word(name), folder.join(name)));
    let own_name = folder.file_name().filter(|_| variant::has_checkpoint(&files));
    let itself = own_name.map(|name| (as_word(&name.to_string_lossy()), folder.to_owned()));
    Ok(ggufs.chain(subfolders).chain(itself).collect())
}
