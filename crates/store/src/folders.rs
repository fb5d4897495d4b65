//! Models in folders that the user keeps. Nothing here writes.

use std::fs;
use std::path::{Path, PathBuf};

use crate::variant::{self, Variant};
use crate::{Error, LocalModel};

/// The model in a GGUF file, a checkpoint folder or a folder of GGUF files.
pub(crate) fn open(path: &Path, tag: Option<&str>) -> Result<LocalModel, Error> {
    if path.is_dir() {
        fs::read_dir(path).map_err(Error::disk(path))?;
        let variant = variant::select(&path.to_string_lossy(), &files(path), tag)?;
        return Ok(LocalModel::new(path, &variant, tag));
    }
    match tag.map(str::to_ascii_uppercase) {
        Some(tag) if !variant::holds_tag(&path.to_string_lossy(), &tag) => {
            Err(Error::TagOnGguf { path: path.to_owned(), tag })
        }
        _ => Ok(LocalModel { path: path.to_owned(), quantize: None }),
    }
}

/// An exact spelling in any folder wins over one in another letter case.
pub(crate) fn find(folders: &[PathBuf], name: &str, tag: Option<&str>) -> Result<Option<LocalModel>, Error> {
    let mut candidates: Vec<(String, PathBuf)> = folders.iter().flat_map(|folder| models(folder)).collect();
    candidates.retain(|(candidate, _)| candidate.to_lowercase() == name.to_lowercase());
    if candidates.iter().any(|(candidate, _)| candidate == name) {
        candidates.retain(|(candidate, _)| candidate == name);
    }
    if candidates.windows(2).any(|pair| pair[0].0 != pair[1].0) {
        let candidates = candidates.into_iter().map(|(candidate, _)| candidate).collect();
        return Err(Error::AmbiguousName { name: name.to_owned(), candidates });
    }
    // Where `NAME.gguf` cannot honour the tag, the folder `NAME` still may.
    candidates.iter().map(|(_, path)| open(path, tag)).reduce(Result::or).transpose()
}

pub(crate) fn list(folder: &Path) -> Vec<String> {
    let names = |(name, path): (String, PathBuf)| match path.is_dir() {
        true => names_of_variants(&name, &files(&path)),
        false => vec![name],
    };
    models(folder).into_iter().flat_map(names).collect()
}

/// A name for each model that `files` hold the weights of.
pub(crate) fn names_of_variants(model: &str, files: &[String]) -> Vec<String> {
    let has_checkpoint = matches!(variant::select(model, files, None), Ok(Variant::Checkpoint))
        && !variant::weight_files(files).is_empty();
    let ggufs = variant::gguf_tags(files).into_iter().map(|tag| format!("{model}:{tag}"));
    has_checkpoint.then(|| model.to_owned()).into_iter().chain(ggufs).collect()
}

/// The sorted names in a folder, none if it cannot be read.
pub(crate) fn entries(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// The sorted names of a folder's files, without broken links.
pub(crate) fn files(folder: &Path) -> Vec<String> {
    entries(folder).into_iter().filter(|name| folder.join(name).is_file()).collect()
}

/// `folder/name`, in the letter case of an existing entry: the hub ignores case in repository names.
pub(crate) fn join_any_case(folder: &Path, name: &str) -> PathBuf {
    let exact = folder.join(name);
    if exact.exists() {
        return exact;
    }
    entries(folder).iter().find(|entry| entry.eq_ignore_ascii_case(name)).map_or(exact, |entry| folder.join(entry))
}

/// The GGUF files and then the subfolders, each with the name that it goes by.
fn models(folder: &Path) -> Vec<(String, PathBuf)> {
    let ggufs = files(folder).into_iter().filter(|file| variant::is_gguf(file));
    let ggufs = ggufs.filter_map(|file| Some((file.rsplit_once('.')?.0.to_owned(), folder.join(&file))));
    let subfolders = entries(folder).into_iter().map(|name| (name.clone(), folder.join(name)));
    ggufs.chain(subfolders.filter(|(_, path)| path.is_dir())).collect()
}
