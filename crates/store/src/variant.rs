//! Decides from file names alone which files of a repository or folder make the model that a tag names.

use crate::Error;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const WEIGHT_INDEX: &str = "model.safetensors.index.json";
const CHECKPOINT_FILES: [&str; 7] = [
    CONFIG,
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHT_INDEX,
];

pub(crate) enum Variant {
    Gguf(String),
    Checkpoint,
}

/// `files` are relative paths; `model` names their repository or folder in errors.
pub(crate) fn select(model: &str, files: &[String], tag: Option<&str>) -> Result<Variant, Error> {
    let ggufs = gguf_models(files);
    let candidates = match tag {
        Some(tag) => named_by(&ggufs, &tag.to_ascii_uppercase()),
        None => ggufs.clone(),
    };
    let has_config = files.iter().any(|file| file == CONFIG);
    let is_checkpoint = has_config && (ggufs.is_empty() || !weight_files(files).is_empty());
    if is_checkpoint && (tag.is_none() || candidates.is_empty()) {
        return Ok(Variant::Checkpoint);
    }
    let model = model.to_owned();
    match (candidates.as_slice(), tag) {
        ([file], _) if part_number(file).is_some() => Err(Error::SplitGguf { file: (*file).to_owned() }),
        ([file], _) => Ok(Variant::Gguf((*file).to_owned())),
        ([], Some(tag)) if !ggufs.is_empty() => {
            Err(Error::UnknownTag { model, tag: tag.to_owned(), variants: gguf_tags(files) })
        }
        ([], _) => Err(Error::NotAModel { model, reason: "it has neither a .gguf file nor config.json" }),
        _ => Err(Error::TagNeeded { model, variants: gguf_tags(files) }),
    }
}

/// For each GGUF model among `files`, a tag that selects it.
pub(crate) fn gguf_tags(files: &[String]) -> Vec<String> {
    let ggufs = gguf_models(files);
    let unique_tag = |file: &&str| {
        let short = short_tag(file);
        if named_by(&ggufs, &short).len() == 1 { short } else { stem(file) }
    };
    ggufs.iter().map(unique_tag).collect()
}

pub(crate) fn checkpoint_files(files: &[String]) -> Vec<&str> {
    let settings = files.iter().map(String::as_str).filter(|file| CHECKPOINT_FILES.contains(file));
    settings.chain(weight_files(files)).collect()
}

pub(crate) fn weight_files(files: &[String]) -> Vec<&str> {
    let mut weights: Vec<&str> =
        files.iter().map(String::as_str).filter(|file| file.ends_with(".safetensors") && !file.contains('/')).collect();
    // Some repositories carry the same weights again under another name, such as `consolidated`.
    if weights.iter().any(|file| file.starts_with("model")) {
        weights.retain(|file| file.starts_with("model"));
    }
    weights
}

pub(crate) fn is_gguf(file: &str) -> bool {
    file.to_ascii_lowercase().ends_with(".gguf")
}

/// Whether the file's name holds the upper-case `tag` as whole words: `F16` is not in `model-BF16.gguf`.
pub(crate) fn holds_tag(file: &str, tag: &str) -> bool {
    let stem = stem(file);
    stem.match_indices(tag).any(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + tag.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_'])) && (after.is_empty() || after.starts_with(['-', '.']))
    })
}

/// Leaves out vision projectors, importance matrices and the later parts of a split file.
fn gguf_models(files: &[String]) -> Vec<&str> {
    let is_model = |file: &&str| {
        let stem = stem(file);
        is_gguf(file)
            && !stem.contains("MMPROJ")
            && !stem.starts_with("IMATRIX")
            && part_number(file).is_none_or(|number| number == 1)
    };
    files.iter().map(String::as_str).filter(is_model).collect()
}

/// The files that match best: by whole name, else by quantization, else by any words of the name.
fn named_by<'a>(ggufs: &[&'a str], tag: &str) -> Vec<&'a str> {
    let rules: [fn(&str, &str) -> bool; 3] =
        [|file, tag| stem(file) == tag, |file, tag| short_tag(file) == tag, holds_tag];
    rules
        .iter()
        .map(|rule| ggufs.iter().copied().filter(|file| rule(file, tag)).collect::<Vec<_>>())
        .find(|files| !files.is_empty())
        .unwrap_or_default()
}

/// The quantization in a file's name, or the whole name if it shows none.
fn short_tag(file: &str) -> String {
    let is_quantization = |word: &&str| {
        ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"].iter().any(|prefix| {
            word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
        })
    };
    let stem = stem(file);
    match stem.rsplit(['-', '.']).find(is_quantization) {
        Some(word) if stem.contains(&format!("-UD-{word}")) => format!("UD-{word}"),
        Some(word) => word.to_owned(),
        None => stem.clone(),
    }
}

/// The upper-case name without its folder and extension.
fn stem(file: &str) -> String {
    let name = file.rsplit('/').next().unwrap_or(file);
    name.rsplit_once('.').map_or(name, |(stem, _)| stem).to_ascii_uppercase()
}

/// The 2 of `name-00002-of-00003.gguf`.
pub(crate) fn part_number(file: &str) -> Option<u32> {
    let stem = stem(file);
    let (start, count) = stem.rsplit_once("-OF-")?;
    count.parse::<u32>().ok().filter(|count| *count > 1)?;
    start.rsplit('-').next()?.parse().ok()
}
