//! Kimi's `tiktoken.model`, as the byte-level BPE that gives the same tokens.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

use crate::decoder::byte_alphabet;
use crate::settings::Settings;

/// The file holds only ranks. How a text is cut into words is in Python code, which this name stands for.
const KIMI_CLASS: &str = "TikTokenTokenizer";
const RESERVED_TOKENS: u32 = 256;
const MAX_TOKEN_BYTES: usize = 1024;

pub(crate) fn tokenizer(file: &str, settings: &Settings) -> tokenizers::Result<Tokenizer> {
    if settings.class.as_deref() != Some(KIMI_CLASS) {
        return Err("only Kimi's tiktoken.model can be read, and this model needs a tokenizer.json".into());
    }
    let ranks = ranks(file)?;
    let count = u32::try_from(ranks.len())?;
    let mut alphabet = ['\0'; 256];
    byte_alphabet().into_iter().for_each(|(character, byte)| alphabet[usize::from(byte)] = character);
    let spell = |bytes: &[u8]| bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect::<String>();

    // tiktoken joins any two neighbours that make a token, the lowest rank first.
    let mut merges = Vec::new();
    for (token, rank) in &ranks {
        for (left, right) in (1..token.len()).map(|cut| token.split_at(cut)) {
            if let Some(order) = ranks.get(left).and_then(|first| Some((rank, first, ranks.get(right)?))) {
                merges.push((order, (spell(left), spell(right))));
            }
        }
    }
    merges.sort_unstable_by_key(|(order, _)| *order);
    let merges = merges.into_iter().map(|(_, pair)| pair).collect();
    let vocab: Vocab = ranks.iter().map(|(token, &rank)| (spell(token), rank)).collect();
    let mut tokenizer = Tokenizer::new(BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build()?);

    let bytes = ByteLevel::new(false, false, false);
    let words = Split::new(SplitPattern::Regex(word_pattern()), SplitDelimiterBehavior::Isolated, false)?;
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()]))).with_decoder(Some(bytes));
    let added = |id: u32| match settings.added_tokens.iter().find(|(known, _)| *known == id) {
        Some((_, token)) => token.clone(),
        None => AddedToken::from(format!("<|reserved_token_{id}|>"), true),
    };
    tokenizer.add_tokens((count..count + RESERVED_TOKENS).map(added).collect::<Vec<_>>())?;
    Ok(tokenizer)
}

/// Each line has a token in base 64 and its rank. The ranks count from 0.
fn ranks(file: &str) -> Result<HashMap<Vec<u8>, u32>, String> {
    let mut ranks = HashMap::new();
    for (expected, line) in (0..).zip(file.lines().filter(|line| !line.trim().is_empty())) {
        let token = line.split_once(' ').filter(|(_, rank)| rank.trim().parse() == Ok(expected));
        let token = token.and_then(|(token, _)| STANDARD.decode(token).ok());
        if token.is_none_or(|token| token.len() > MAX_TOKEN_BYTES || ranks.insert(token, expected).is_some()) {
            return Err(format!("line {} is not a new token and its rank", expected + 1));
        }
    }
    match (0..=u8::MAX).find(|&byte| !ranks.contains_key(&[byte][..])) {
        Some(byte) => Err(format!("it has no token for the byte {byte}")),
        None => Ok(ranks),
    }
}

fn word_pattern() -> String {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let others = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    format!(r"\p{{Han}}+|{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{others}")
}
