//! Decides from file names alone which files of a repository or folder make the model that a tag names.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

pub(crate) use pyrosome_checkpoint::WEIGHT_INDEX;
use pyrosome_checkpoint::{projector_of, weight_files};
use pyrosome_planner::size;

pub(crate) use pyrosome_checkpoint::{MAX_INDEX_BYTES, SINGLE_WEIGHTS};

use crate::Error;
use crate::name::as_word;

pub(crate) const CONFIG: &str = "config.json";
/// A checkpoint needs one of these.
pub(crate) const TOKENIZERS: [&str; 3] = ["tokenizer.json", "tiktoken.model", TEKKEN];
/// Most of Mistral's checkpoints have the same tokens in a `tokenizer.json`, and then this is not needed.
const TEKKEN: &str = "tekken.json";
const TEMPLATE_FOLDER: &str = "additional_chat_templates";
/// How llama.cpp marks the small models that only draft tokens for the one beside them.
const DRAFT_MARKS: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];
/// Ends the name that a file of Ollama's goes by, whose start is its tag.
const OLLAMA_ENDING: &str = ".ollama.gguf";
/// More than any tool writes. It bounds the list that one file name can ask for.
const MAX_PARTS: u32 = 9999;
/// Formatting panics at widths past `u16::MAX`.
const MAX_PART_DIGITS: usize = 20;
const CHECKPOINT_FILES: [&str; 13] = [
    CONFIG,
    "generation_config.json",
    TOKENIZERS[0],
    TOKENIZERS[1],
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "preprocessor_config.json",
    "processor_config.json",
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
    /// The files that it needs, of `all` in `folder`. Parts are named even if they are missing.
    /// `index` is the content of the weight index, if `needs_index` says so.
    pub(crate) fn files(&self, folder: &Path, all: &[String], index: Option<&[u8]>) -> Result<Vec<String>, Error> {
        if let Self::Gguf(file) = self {
            return Ok(parts(file).into_iter().chain(projector_of(file, all).cloned()).collect());
        }
        let weights = weight_files(all, index)
            .map_err(|problem| pyrosome_checkpoint::Error { path: folder.join(WEIGHT_INDEX), problem })?;
        let is_setting = |file: &&String| match file.split_once('/') {
            Some((TEMPLATE_FOLDER, name)) => name.ends_with(".jinja") && !name.contains('/'),
            Some((folder, name)) => holds_settings(folder) && name == CONFIG,
            None if *file == TEKKEN => !all.iter().any(|other| other == TOKENIZERS[0]),
            None => CHECKPOINT_FILES.contains(&file.as_str()),
        };
        Ok(all.iter().filter(is_setting).cloned().chain(weights).collect())
    }

    pub(crate) fn needs_index(&self, all: &[String]) -> bool {
        let has = |name: &str| all.iter().any(|file| file == name);
        *self == Self::Checkpoint && has(WEIGHT_INDEX) && !has(SINGLE_WEIGHTS)
    }
}

/// `files` are relative paths; `model` names their repository or folder in errors.
pub(crate) fn select(model: &str, files: &[String], tag: Option<&str>) -> Result<Variant, Error> {
    let ggufs = gguf_models(files);
    let candidates = match tag.map(str::to_ascii_uppercase) {
        // Its whole name also picks a file that is no variant.
        Some(tag) => match files.iter().find(|file| is_gguf(file) && is_first_part(file) && full_tag(file) == tag) {
            Some(file) => vec![file.as_str()],
            None => named_by(&ggufs, &tag),
        },
        None => ggufs.clone(),
    };
    let is_checkpoint = has_checkpoint(files) || ggufs.is_empty() && files.iter().any(|file| file == CONFIG);
    if is_checkpoint && (tag.is_none() || candidates.is_empty()) {
        return Ok(Variant::Checkpoint);
    }
    let model = model.to_owned();
    match (candidates.as_slice(), tag) {
        ([file], _) => Ok(Variant::Gguf((*file).to_owned())),
        ([], Some(tag)) if !ggufs.is_empty() => {
            Err(Error::UnknownTag { model, tag: tag.to_owned(), choices: choices(files) })
        }
        ([], _) if files.iter().any(|file| is_gguf(file)) => {
            Err(Error::NotAModel { model, reason: "its .gguf files only accompany a model or are later parts of one" })
        }
        ([], _) => Err(Error::NotAModel { model, reason: "it has neither a .gguf file nor config.json" }),
        _ => Err(Error::TagNeeded { model, choices: choices(files) }),
    }
}

pub(crate) fn ollama_file(tag: &str) -> String {
    format!("{tag}{OLLAMA_ENDING}")
}

/// `None` unless the file is Ollama's. Only its whole tag means it, since `8b` and `14b` are different models.
pub(crate) fn is_ollama_file_of(file: &str, tag: Option<&str>) -> Option<bool> {
    Some(file.strip_suffix(OLLAMA_ENDING)?.eq_ignore_ascii_case(tag.unwrap_or("latest")))
}

/// The one that `tag` means among the first files of GGUF models, which may be Ollama's.
pub(crate) fn select_gguf(files: &[String], tag: Option<&str>) -> Option<String> {
    let exact = files.iter().find(|file| is_ollama_file_of(file, tag) == Some(true));
    let others: Vec<_> = files.iter().filter(|file| is_ollama_file_of(file, tag).is_none()).cloned().collect();
    exact.cloned().or_else(|| if let Ok(Variant::Gguf(file)) = select("", &others, tag) { Some(file) } else { None })
}

/// The tag for a GGUF file or a variant's folder, from its path alone. It is the short one if the file is called as
/// the repository is, so that an address and `org/repo:TAG` give one name.
pub(crate) fn tag_of_path(repo: &str, path: &str) -> Option<String> {
    if !is_gguf(path) {
        return is_variant_folder(path).then(|| as_word(file_name(path)).to_ascii_uppercase());
    }
    let (short, repo) = (short_tag(path), repo.to_ascii_uppercase());
    let is_usual =
        ['-', '.'].iter().any(|mark| stem(path) == format!("{}{mark}{short}", repo.trim_end_matches("-GGUF")));
    (!pyrosome_checkpoint::is_projector(path)).then(|| if is_usual { short } else { full_tag(path) })
}

/// Each GGUF model among `files`, with a tag that selects it.
fn choices(files: &[String]) -> Choices {
    let ggufs = gguf_models(files);
    let by_spelling = SPELLINGS.map(|spell| {
        let mut named: HashMap<String, Vec<&str>> = HashMap::new();
        for &file in &ggufs {
            named.entry(spell(file)).or_default().push(file);
        }
        named
    });
    let choice = |&file: &&str| {
        let means_it =
            |tag: &String| by_spelling.iter().find_map(|named| named.get(tag)).is_some_and(|all| *all == [file]);
        let tag = [short_tag(file), stem(file)].into_iter().find(means_it);
        Choice { tag: tag.unwrap_or_else(|| full_tag(file)), file: file.to_owned(), bytes: None }
    };
    Choices { variants: ggufs.iter().map(choice).collect(), memory_bytes: None }
}

/// Each model that `files` hold the weights of, with its name.
pub(crate) fn models(model: &str, files: &[String]) -> Vec<(String, Variant)> {
    let named = |Choice { tag, file, .. }| (format!("{model}:{tag}"), Variant::Gguf(file));
    let checkpoint = has_checkpoint(files).then(|| (model.to_owned(), Variant::Checkpoint));
    checkpoint.into_iter().chain(choices(files).variants.into_iter().map(named)).collect()
}

/// The name that means `variant`.
pub(crate) fn listed(model: &str, files: &[String], variant: &Variant) -> String {
    let Variant::Gguf(file) = variant else { return model.to_owned() };
    match file.strip_suffix(OLLAMA_ENDING) {
        Some("latest") => return model.to_owned(),
        Some(tag) => return format!("{model}:{tag}"),
        None => {}
    }
    let choice = choices(files).variants.into_iter().find(|choice| choice.file == *file);
    format!("{model}:{}", choice.map_or_else(|| full_tag(file), |choice| choice.tag))
}

/// About how many files a checkpoint's weights take. Only its index can say for certain.
pub(crate) fn count_weight_files(files: &[String]) -> usize {
    weight_files(files, None).map_or(0, |weights| weights.len())
}

pub(crate) fn has_checkpoint(files: &[String]) -> bool {
    files.iter().any(|file| file == CONFIG) && count_weight_files(files) > 0
}

/// Whether a checkpoint's subfolder is that of its templates, or says how sentence-transformers pools its vectors.
pub(crate) fn holds_settings(folder: &str) -> bool {
    folder == TEMPLATE_FOLDER || folder.ends_with("_Pooling")
}

/// Whether a subfolder is named as repositories name that of one GGUF variant.
pub(crate) fn is_variant_folder(folder: &str) -> bool {
    folder.to_ascii_uppercase().rsplit(['-', '.']).next().is_some_and(is_quantization)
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

/// Not a vision projector, an importance matrix, a draft, a shadow that macOS writes, or a later part of a split file.
pub(crate) fn is_gguf_model(file: &str) -> bool {
    let (name, stem) = (file_name(file).to_ascii_lowercase(), stem(file));
    // A quantization that was made with such a matrix may say so too.
    let is_matrix = stem.starts_with("IMATRIX") || stem.ends_with("IMATRIX") && short_tag(&name) == stem;
    let is_companion = is_matrix || stem.contains("MMPROJ") || DRAFT_MARKS.iter().any(|mark| name.starts_with(mark));
    is_gguf(file) && !is_companion && !name.starts_with('.') && is_first_part(file)
}

/// A mark further on in a name means a draft only beside a model without one: whole models have it too.
fn gguf_models(files: &[String]) -> Vec<&str> {
    let mut models: Vec<&str> = files.iter().map(String::as_str).filter(|file| is_gguf_model(file)).collect();
    let is_unmarked = |file: &&str| !DRAFT_MARKS.iter().any(|mark| file_name(file).contains(mark));
    if models.iter().any(is_unmarked) {
        models.retain(is_unmarked);
    }
    models
}

/// By folder and name, by name, and by quantization.
const SPELLINGS: [fn(&str) -> String; 3] = [full_tag, stem, short_tag];

/// The files that match best: by the first spelling that does, or else by any words of the name.
fn named_by<'a>(ggufs: &[&'a str], tag: &str) -> Vec<&'a str> {
    let matching = |is_it: &dyn Fn(&str) -> bool| ggufs.iter().copied().filter(|file| is_it(file)).collect::<Vec<_>>();
    let mut spelled = SPELLINGS.iter().map(|spell| matching(&|file| spell(file) == tag));
    spelled.find(|files| !files.is_empty()).unwrap_or_else(|| matching(&|file| holds_tag(file, tag)))
}

pub(crate) fn is_quantization(word: &str) -> bool {
    ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"].iter().any(|prefix| {
        word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
    })
}

/// The quantization in a file's name or else its folder's, or the whole name if they show none.
fn short_tag(file: &str) -> String {
    let full = format!("-{}", full_tag(file));
    match full.rsplit(['-', '.']).find(|word| is_quantization(word)) {
        Some(word) if full.contains(&format!("-UD-{word}")) => format!("UD-{word}"),
        Some(word) => word.to_owned(),
        None => stem(file),
    }
}

/// The upper-case path, as a word that a tag can be.
fn full_tag(file: &str) -> String {
    as_word(&plain_name(file).replace('/', "-")).to_ascii_uppercase()
}

/// The upper-case name without its folder, part number and extension.
fn stem(file: &str) -> String {
    as_word(plain_name(file_name(file))).to_ascii_uppercase()
}

fn file_name(file: &str) -> &str {
    file.rsplit('/').next().unwrap_or(file)
}

/// The name without part number and extension.
pub(crate) fn plain_name(file: &str) -> &str {
    part(file).map_or_else(|| file.rsplit_once('.').map_or(file, |(name, _)| name), |part| part.name)
}

/// The pieces of `name-00002-of-00003.gguf`.
struct Part<'f> {
    name: &'f str,
    number: &'f str,
    count: u32,
    /// All that follows the number.
    rest: &'f str,
}

fn part(file: &str) -> Option<Part<'_>> {
    let (start, count) = file.rsplit_once('.')?.0.rsplit_once("-of-")?;
    let count = count.parse().ok().filter(|count| (1..=MAX_PARTS).contains(count))?;
    let is_number = |text: &str| text.len() <= MAX_PART_DIGITS && text.parse::<u32>().is_ok();
    let (name, number) = start.rsplit_once('-').filter(|&(_, number)| is_number(number))?;
    Some(Part { name, number, count, rest: &file[start.len()..] })
}

fn is_first_part(file: &str) -> bool {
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
