//! Names that leave the repository or the quantization to Pyrosome, and the names nearest to a mistyped one.

use crate::name::AUTO;
use crate::{ModelName, variant};

const MAX_SUGGESTIONS: usize = 3;
/// Comparing takes time for each letter.
const MAX_TYPED: usize = 200;
/// Words of Ollama's tags that say what every model of the table is anyway.
const IMPLIED: [&str; 2] = ["instruct", "it"];

/// Each short name with its repository.
pub fn short_names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = include_str!("short_names.txt").lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| line.split_once(' ')).map(|(name, repo)| (name, repo.trim()))
}

fn family(short: &str) -> &str {
    short.split_once(':').map_or(short, |(family, _)| family)
}

/// What a short name such as `qwen3:8b`, or `org/repo:auto`, stands for.
#[derive(Clone, Debug, PartialEq)]
pub struct Shorthand {
    /// In lower case.
    pub name: String,
    pub repo: String,
    /// The quantization, if the name has one.
    pub tag: Option<String>,
}

impl Shorthand {
    pub fn of(model: &ModelName) -> Option<Self> {
        let name = model.to_string().to_lowercase();
        let (own, tag) = match model {
            ModelName::Hub { repo, tag: Some(tag) } if tag == AUTO => {
                return Some(Self { name, repo: repo.clone(), tag: None });
            }
            ModelName::Named { .. } => name.split_once(':').unwrap_or((&name, "")),
            _ => return None,
        };
        let sizes: Vec<_> = short_names().filter(|(short, _)| family(short) == own).collect();
        let mut words: Vec<_> = tag.split('-').filter(|word| !word.is_empty() && !IMPLIED.contains(word)).collect();
        let sized =
            sizes.iter().find(|(short, _)| short.split_once(':').is_some_and(|(_, size)| words.first() == Some(&size)));
        let (_, repo) = sized.inspect(|_| _ = words.remove(0)).or(sizes.first())?;
        // `30b-a3b` also counts the active parameters.
        words.retain(|word| !(word.starts_with('a') && repo.to_lowercase().split('-').any(|own| own == *word)));
        let tag = words.join("-").to_ascii_uppercase().replace("FP16", "F16");
        let is_known = tag.is_empty() || variant::is_quantization(tag.strip_prefix("UD-").unwrap_or(&tag));
        is_known.then(|| Self {
            name: name.clone(),
            repo: repo.to_string(),
            tag: Some(tag).filter(|tag| !tag.is_empty()),
        })
    }
}

/// Letters and digits only, so that `Llama-3.2` and `llama3.2` are the same.
fn plain(text: &str) -> String {
    text.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The short names in which, or in whose repositories, every word occurs.
pub fn short_names_with(words: &str) -> Vec<&'static str> {
    let has_all = |text: &str| words.split_whitespace().all(|word| plain(text).contains(&plain(word)));
    let mut found: Vec<_> = short_names().filter(|(name, repo)| has_all(name) || has_all(repo)).collect();
    found.sort_by_key(|(name, _)| (plain(family(name)) != plain(words), !has_all(name)));
    found.into_iter().map(|(name, _)| name).collect()
}

/// `; did you mean ...?` with the nearest of `known` and of the table, or the sizes that a short name has.
/// Empty if nothing is near.
pub fn suggestion(typed: &str, known: &[String]) -> String {
    let in_typed_form = |(name, repo)| match (typed.contains('/'), typed.contains(':')) {
        (true, _) => repo,
        (false, true) => name,
        (false, false) => family(name),
    };
    let table = short_names().map(in_typed_form);
    suggestion_among(typed, &Vec::from_iter(known.iter().map(String::as_str).chain(table)))
}

/// The same without the table.
pub fn suggestion_among(typed: &str, candidates: &[&str]) -> String {
    let typed: String = typed.to_lowercase().chars().take(MAX_TYPED).collect();
    let is_other = |name: &&&str| name.to_lowercase() != typed;
    let tags = candidates.iter().filter(|name| name.contains(':') && family(name).to_lowercase() == family(&typed));
    let mut nearest: Vec<&str> = tags.filter(is_other).copied().collect();
    // The repositories beside one that is spelt right are other models.
    if nearest.is_empty() && !short_names().any(|(_, repo)| repo.to_lowercase() == family(&typed)) {
        let distance = |name: &str| {
            let without_owner = name.split_once('/').filter(|_| !typed.contains('/')).map_or(name, |(_, rest)| rest);
            let pairs = [(without_owner, &typed[..]), (family(without_owner), family(&typed))];
            let [whole, untagged] = pairs.map(|(name, typed)| strsim::damerau_levenshtein(&plain(name), &plain(typed)));
            let (start, length) = (plain(family(&typed)), plain(family(&typed)).chars().count());
            let is_begun = length >= 4 && plain(without_owner).starts_with(&start);
            (whole.min(untagged) <= (length / 4).clamp(1, 3) && length > 2 || is_begun).then_some(whole)
        };
        let mut near: Vec<_> = candidates.iter().filter_map(|name| Some((distance(name)?, *name))).collect();
        near.retain(|(_, name)| ![&typed, family(&typed)].contains(&name.to_lowercase().as_str()));
        near.sort_by_key(|(distance, _)| *distance);
        nearest = distinct(near.into_iter().map(|(_, name)| name));
        nearest.truncate(MAX_SUGGESTIONS);
    }
    match &distinct(nearest.into_iter())[..] {
        [] => String::new(),
        [one] => format!("; did you mean {one}?"),
        [others @ .., last] => format!("; did you mean {} or {last}?", others.join(", ")),
    }
}

fn distinct<'n>(names: impl Iterator<Item = &'n str>) -> Vec<&'n str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(name.to_lowercase())).collect()
}
