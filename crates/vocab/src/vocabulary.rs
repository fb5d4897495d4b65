use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// All that is needed of a tokenizer, except to encode.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vocabulary {
    pub chat_template: Option<String>,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    /// Every token that ends generation.
    pub end_tokens: Vec<u32>,
    pub(crate) tokens: Vec<Vec<u8>>,
    pub(crate) special: BTreeSet<u32>,
}

impl Vocabulary {
    /// What the token adds to a text, which may be part of a character. Empty for an unknown token.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.tokens.get(token as usize).map_or(&[], Vec::as_slice)
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.contains(&token)
    }

    pub fn special_texts(&self) -> impl Iterator<Item = &str> {
        self.special.iter().filter_map(|&token| str::from_utf8(self.bytes(token)).ok()).filter(|text| !text.is_empty())
    }

    /// One more than the highest token. A model's output may be padded beyond it.
    pub fn size(&self) -> usize {
        self.tokens.len()
    }
}
