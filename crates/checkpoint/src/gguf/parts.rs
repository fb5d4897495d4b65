//! A GGUF model in several files, named `NAME-00001-of-00003.gguf` and so on. Only the first has the model's keys.

use super::header::{self, Header, Value};
use crate::error::quoted;
use crate::files::is_absent;
use crate::{Error, Files, Problem};
use std::path::{Path, PathBuf};

const MAX_PARTS: usize = 1 << 12;

/// The stem, number and count in the name of a part.
fn parse(path: &Path) -> Option<(&str, usize, usize)> {
    let (rest, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let digits = |text: &str| text.parse().ok().filter(|_| text.len() == 5);
    Some((stem, digits(number)?, digits(count)?))
}

fn sibling(path: &Path, stem: &str, number: usize, count: usize) -> PathBuf {
    let extension = path.extension().unwrap_or_default().display();
    path.with_file_name(format!("{stem}-{number:05}-of-{count:05}.{extension}"))
}

/// The path that libllama must be given: that of the first part, if `path` is named like a part.
pub fn first_gguf_part(path: &Path) -> PathBuf {
    parse(path).map_or_else(|| path.to_owned(), |(stem, _, count)| sibling(path, stem, 1, count))
}

fn count(header: &Header, key: &str) -> Option<usize> {
    match header.values.get(key) {
        Some(&Value::Integer(count)) => count.try_into().ok(),
        _ => None,
    }
}

/// The keys of the model that `path` is all or part of, the tensors of all its files, and those files.
pub(super) fn read(files: &dyn Files, path: &Path) -> Result<(Header, Vec<PathBuf>), Error> {
    let given = header::read(files, path).map_err(|problem| problem.at(path))?;
    let parts = match count(&given, "split.count") {
        None | Some(..2) => return Ok((given, vec![path.to_owned()])),
        Some(parts @ ..=MAX_PARTS) => parts,
        Some(parts) => {
            return Err(Problem::Corrupt(format!("it claims {parts} parts, and the limit is {MAX_PARTS}")).at(path));
        }
    };
    let Some((stem, ..)) = parse(path).filter(|&(_, number, count)| count == parts && (1..=parts).contains(&number))
    else {
        let number = count(&given, "split.no").unwrap_or(0).saturating_add(1);
        return Err(Problem::Incomplete(format!(
            "it is part {number} of {parts}, and only a name that ends in -{number:05}-of-{parts:05}.gguf leads to the \
             others"
        ))
        .at(path));
    };
    let paths: Vec<_> = (1..=parts).map(|number| sibling(path, stem, number, parts)).collect();
    let missing: Vec<_> = paths.iter().filter(|part| is_absent(files, part)).collect();
    if !missing.is_empty() {
        return Err(Problem::missing(&missing, parts).at(path));
    }

    let tensors = count(&given, "split.tensors.count");
    let (mut given, mut whole) = (Some(given), Header::default());
    for (index, part) in paths.iter().enumerate() {
        let corrupt = |reason| Err(Problem::Corrupt(reason).at(part));
        let header = match given.take_if(|_| part == path) {
            Some(header) => header,
            None => header::read(files, part).map_err(|problem| problem.at(part))?,
        };
        let claims = ["split.no", "split.count", "split.tensors.count"].map(|key| count(&header, key));
        if claims != [Some(index), Some(parts), tensors] {
            return corrupt(format!("its header does not say that it is part {} of this model's {parts}", index + 1));
        }
        for (name, mut entry) in header.entries {
            entry.file = index;
            if whole.entries.contains_key(&name) {
                return corrupt(format!("an earlier part has its tensor {} too", quoted(&name)));
            }
            whole.entries.insert(name, entry);
        }
        if whole.entries.len() as u64 > header::MAX_TENSORS {
            return corrupt(format!("its parts list more than {} tensors", header::MAX_TENSORS));
        }
        if index == 0 {
            whole.values = header.values;
        }
    }
    if let Some(tensors) = tensors.filter(|&tensors| tensors != whole.entries.len()) {
        let found = whole.entries.len();
        return Err(Problem::Corrupt(format!("its parts hold {found} tensors, and it claims {tensors}")).at(path));
    }
    Ok((whole, paths))
}
