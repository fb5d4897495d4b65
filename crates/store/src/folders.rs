//! Models in folders that the user keeps. Nothing here writes.

use std::fs;
use std::path::{Path, PathBuf};

use crate::found::{Found, Origin};
use crate::{Error, LocalModel, disk, variant};

/// The model in a GGUF file, a checkpoint folder or a folder of GGUF files.
/// `model` is what the user calls it, without the tag.
pub(crate) fn open(model: &str, path: &Path, tag: Option<&str>) -> Result<Found, Error> {
    if path.is_dir() {
        fs::read_dir(path).map_err(Error::disk(path))?;
        let mut own = files(path);
        own.extend(path.join(variant::TOOL_TEMPLATE).is_file().then(|| variant::TOOL_TEMPLATE.to_owned()));
        // Subfolders count only where the folder itself has no answer: they may hold other models altogether.
        let files = if variant::select(model, &own, tag).is_ok() { own } else { files_and_subfolders(path) };
        let size_of = |file: &str| disk::size_of_file(&path.join(file));
        let variant =
            variant::select(&path.to_string_lossy(), &files, tag).map_err(|error| error.with_sizes(size_of))?;
        return Ok(Found::in_folder(model, path, &files, &variant, tag, Origin::Folder));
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

/// An exact spelling in any folder wins over one in another letter case.
pub(crate) fn find(folders: &[PathBuf], name: &str, tag: Option<&str>) -> Result<Option<Found>, Error> {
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
    candidates.iter().map(|(name, path)| open(name, path, tag)).reduce(Result::or).transpose()
}

pub(crate) fn list(folder: &Path) -> Vec<String> {
    let names = |(name, path): (String, PathBuf)| match path.is_dir() {
        true => variant::names(&name, &files_and_subfolders(&path)),
        false => vec![name],
    };
    models(folder).into_iter().flat_map(names).collect()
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

/// GGUF repositories may keep each variant in a subfolder.
pub(crate) fn files_and_subfolders(folder: &Path) -> Vec<String> {
    let mut all = files(folder);
    for inner in entries(folder).iter().filter(|name| !name.starts_with('.')) {
        all.extend(files(&folder.join(inner)).iter().map(|file| format!("{inner}/{file}")));
    }
    all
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
    let ggufs = files(folder).into_iter().filter(|file| variant::is_gguf(file) && variant::is_first_part(file));
    let ggufs = ggufs.map(|file| (variant::plain_name(&file).to_owned(), folder.join(&file)));
    let subfolders = entries(folder).into_iter().map(|name| (name.clone(), folder.join(name)));
    ggufs.chain(subfolders.filter(|(_, path)| path.is_dir())).collect()
}
