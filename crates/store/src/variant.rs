//! Decides from file names alone which files of a repository or folder make the model that a tag names.

use std::fmt;

use pyrosome_planner::size;

use crate::Error;

pub(crate) const CONFIG: &str = "config.json";
/// A checkpoint needs one of these.
pub(crate) const TOKENIZERS: [&str; 2] = ["tokenizer.json", "tiktoken.model"];
pub(crate) const WEIGHT_INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_WEIGHTS: &str = "model.safetensors";
/// More than any tool writes. It bounds the list that one file name can ask for.
const MAX_PARTS: u32 = 9999;
/// Formatting panics at widths past `u16::MAX`.
const MAX_PART_DIGITS: usize = 20;
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const CHECKPOINT_FILES: [&str; 9] = [
    CONFIG,
    "generation_config.json",
    TOKENIZERS[0],
    TOKENIZERS[1],
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    WEIGHT_INDEX,
];

#[derive(Clone, PartialEq)]
pub(crate) enum Variant {
    /// The file, or its first part.
    Gguf(String),
    Checkpoint,
}

/// The GGUF variants that a user may choose from.
#[derive(Debug)]
pub struct Choices {
    pub(crate) variants: Vec<Choice>,
    pub(crate) memory_bytes: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Choice {
    tag: String,
    pub file: String,
    pub bytes: Option<u64>,
}

impl fmt::Display for Choices {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |Choice { tag, bytes, .. }: &Choice| match (*bytes, self.memory_bytes) {
            (None, _) => tag.clone(),
            (Some(bytes), None) => format!("{tag} ({})", size(bytes)),
            // A tenth is left for the KV cache and compute buffers.
            (Some(bytes), Some(memory)) if bytes <= memory - memory / 10 => format!("{tag} ({}, fits)", size(bytes)),
            (Some(bytes), Some(_)) => format!("{tag} ({}, too large)", size(bytes)),
        };
        formatter.write_str(&self.variants.iter().map(describe).collect::<Vec<_>>().join(", "))?;
        let memory = self.memory_bytes.filter(|_| self.variants.iter().any(|choice| choice.bytes.is_some()));
        memory.map_or(Ok(()), |memory| write!(formatter, "; there is {} of memory", size(memory)))
    }
}

impl Variant {
    /// The files that it needs, of those in its repository or folder. Parts are named even if they are missing.
    pub(crate) fn files(&self, all: &[String]) -> Vec<String> {
        match self {
            Self::Gguf(file) => parts(file),
            Self::Checkpoint => {
                let settings = all.iter().map(String::as_str).filter(|file| CHECKPOINT_FILES.contains(file));
                settings.chain(weight_files(all)).map(str::to_owned).collect()
            }
        }
    }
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
        ([file], _) => Ok(Variant::Gguf((*file).to_owned())),
        ([], Some(tag)) if !ggufs.is_empty() => {
            Err(Error::UnknownTag { model, tag: tag.to_owned(), choices: choices(files) })
        }
        ([], _) => Err(Error::NotAModel { model, reason: "it has neither a .gguf file nor config.json" }),
        _ => Err(Error::TagNeeded { model, choices: choices(files) }),
    }
}

/// Each GGUF model among `files`, with a tag that selects it.
fn choices(files: &[String]) -> Choices {
    let ggufs = gguf_models(files);
    let choice = |&file: &&str| {
        let tag = [short_tag(file), stem(file)].into_iter().find(|tag| named_by(&ggufs, tag) == [file]);
        Choice { tag: tag.unwrap_or_else(|| full_tag(file)), file: file.to_owned(), bytes: None }
    };
    Choices { variants: ggufs.iter().map(choice).collect(), memory_bytes: None }
}

/// A name for each model that `files` hold the weights of.
pub(crate) fn names(model: &str, files: &[String]) -> Vec<String> {
    let has_checkpoint =
        matches!(select(model, files, None), Ok(Variant::Checkpoint)) && !weight_files(files).is_empty();
    let ggufs = choices(files).variants.into_iter().map(|choice| format!("{model}:{}", choice.tag));
    has_checkpoint.then(|| model.to_owned()).into_iter().chain(ggufs).collect()
}

/// The one of those names that means `variant`.
pub(crate) fn listed(model: &str, files: &[String], variant: &Variant) -> String {
    let is_it = |choice: &Choice| matches!(variant, Variant::Gguf(file) if *file == choice.file);
    let choice = choices(files).variants.into_iter().find(is_it);
    choice.map_or_else(|| model.to_owned(), |choice| format!("{model}:{}", choice.tag))
}

pub(crate) fn weight_files(files: &[String]) -> Vec<&str> {
    let mut weights: Vec<&str> =
        files.iter().map(String::as_str).filter(|file| file.ends_with(".safetensors") && !file.contains('/')).collect();
    // Some repositories carry the same weights again under another name, such as `consolidated`.
    if weights.contains(&SINGLE_WEIGHTS) {
        weights = vec![SINGLE_WEIGHTS];
    } else if weights.iter().any(|file| file.starts_with("model")) {
        weights.retain(|file| file.starts_with("model"));
    }
    weights
}

pub(crate) fn is_gguf(file: &str) -> bool {
    file.to_ascii_lowercase().ends_with(".gguf")
}

pub(crate) fn is_weights(file: &str) -> bool {
    is_gguf(file) || file.ends_with(".safetensors")
}

/// Whether the file's name holds the upper-case `tag` as whole words: `F16` is not in `model-BF16.gguf`.
pub(crate) fn holds_tag(file: &str, tag: &str) -> bool {
    let stem = stem(file);
    stem.match_indices(tag).any(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + tag.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_'])) && (after.is_empty() || after.starts_with(['-', '.']))
    })
}

/// Leaves out vision projectors, importance matrices, the shadows that macOS writes, and the later parts of a split file.
fn gguf_models(files: &[String]) -> Vec<&str> {
    let is_model = |file: &&str| {
        let stem = stem(file);
        is_gguf(file)
            && !stem.contains("MMPROJ")
            && !stem.starts_with("IMATRIX")
            && !file.rsplit('/').next().is_some_and(|name| name.starts_with("._"))
            && is_first_part(file)
    };
    files.iter().map(String::as_str).filter(is_model).collect()
}

/// The files that match best: by folder and name, by name, else by quantization, else by any words of the name.
fn named_by<'a>(ggufs: &[&'a str], tag: &str) -> Vec<&'a str> {
    let rules: [fn(&str, &str) -> bool; 4] = [
        |file, tag| full_tag(file) == tag,
        |file, tag| stem(file) == tag,
        |file, tag| short_tag(file) == tag,
        holds_tag,
    ];
    rules
        .iter()
        .map(|rule| ggufs.iter().copied().filter(|file| rule(file, tag)).collect::<Vec<_>>())
        .find(|files| !files.is_empty())
        .unwrap_or_default()
}

/// The quantization in a file's name or else its folder's, or the whole name if they show none.
fn short_tag(file: &str) -> String {
    let is_quantization = |word: &&str| {
        ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"].iter().any(|prefix| {
            word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
        })
    };
    let full = format!("-{}", full_tag(file));
    match full.rsplit(['-', '.']).find(is_quantization) {
        Some(word) if full.contains(&format!("-UD-{word}")) => format!("UD-{word}"),
        Some(word) => word.to_owned(),
        None => stem(file),
    }
}

/// The upper-case path, as a word that a tag can be.
fn full_tag(file: &str) -> String {
    plain_name(file).replace('/', "-").to_ascii_uppercase()
}

/// The upper-case name without its folder, part number and extension.
fn stem(file: &str) -> String {
    plain_name(file.rsplit('/').next().unwrap_or(file)).to_ascii_uppercase()
}

/// The name without part number and extension.
pub(crate) fn plain_name(file: &str) -> &str {
    part(file).map_or_else(|| file.rsplit_once('.').map_or(file, |(name, _)| name), |part| part.name)
}

/// The pieces of `name-00002-of-00003.gguf`.
pub(crate) struct Part<'f> {
    name: &'f str,
    number: &'f str,
    pub count: u32,
    /// All that follows the number.
    rest: &'f str,
}

pub(crate) fn part(file: &str) -> Option<Part<'_>> {
    let (start, count) = file.rsplit_once('.')?.0.rsplit_once("-of-")?;
    let count = count.parse().ok().filter(|count| (1..=MAX_PARTS).contains(count))?;
    let is_number = |text: &str| text.len() <= MAX_PART_DIGITS && text.parse::<u32>().is_ok();
    let (name, number) = start.rsplit_once('-').filter(|&(_, number)| is_number(number))?;
    Some(Part { name, number, count, rest: &file[start.len()..] })
}

pub(crate) fn is_first_part(file: &str) -> bool {
    part(file).is_none_or(|part| part.number.parse() == Ok(1))
}

/// Every part of the GGUF model that `file` belongs to.
pub(crate) fn parts(file: &str) -> Vec<String> {
    let Some(Part { name, number, count, rest }) = part(file) else { return vec![file.to_owned()] };
    (1..=count).map(|index| format!("{name}-{index:0width$}{rest}", width = number.len())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_keep_their_padding_unless_it_is_absurd() {
        assert_eq!(parts("m-002-of-002.gguf"), ["m-001-of-002.gguf", "m-002-of-002.gguf"]);
        let padded = format!("m-{}1-of-2.gguf", "0".repeat(70_000));
        assert_eq!(parts(&padded).len(), 1);
    }
}
